//! The ladder for calls that go to the driver: when it or the limit refuses, give back what we cache, and ask again.

use ebbtide_cuda::sys::{self, CUresult};
use ebbtide_manager::process;

use crate::hooks::Call;
use crate::keeper;

/// Forwards a call that needs `bytes`, or an unknown amount if 0, on the card that `card` names.
#[inline]
pub fn forward(
    call: &Call<impl Fn() -> CUresult>,
    bytes: u64,
    card: impl FnOnce() -> Option<usize>,
) -> CUresult {
    let mut result = call.forward();
    if result == sys::CUDA_ERROR_OUT_OF_MEMORY
        && let Some(card) = card()
    {
        call.state.engine.make_room(card, bytes, || {
            result = call.forward();
            result != sys::CUDA_ERROR_OUT_OF_MEMORY
        });
    }
    result
}

/// Forwards a call that may need some memory on the current context's card.
#[inline]
pub fn unseen(call: &Call<impl Fn() -> CUresult>) -> CUresult {
    forward(call, 0, || {
        call.state.engine.current().ok().map(|(_, card)| card)
    })
}

/// Forwards a request for `bytes` on `card`, if the limit admits it, and has `count` note it.
pub fn counted(
    call: &Call<impl Fn() -> CUresult>,
    bytes: u64,
    card: Option<usize>,
    count: impl Fn(usize),
) -> CUresult {
    let engine = &call.state.engine;
    let Some(card) = card.filter(|_| bytes > 0 && process::is_running()) else {
        return call.forward();
    };
    let attempt = || {
        // A card that we cannot open is the driver's to complain of.
        let promise = engine
            .may_be_limited()
            .then(|| engine.promise(card, bytes).ok())
            .flatten();
        let result = if let Some(None) = promise {
            sys::CUDA_ERROR_OUT_OF_MEMORY
        } else {
            call.forward()
        };
        if result == sys::CUDA_SUCCESS {
            count(card);
        }
        result
    };
    keeper::without_ticks(|| forward(&call.with(attempt), bytes, || Some(card)))
}
