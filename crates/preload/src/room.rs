//! The ladder for calls that go to the driver: when it or the limit refuses, give back what we
//! cache, and ask again.

use ebbtide_cuda::sys::{self, CUresult};
use ebbtide_manager::process;
use ebbtide_sites::SiteId;

use crate::failure::{self, Told};
use crate::hooks::Call;
use crate::journal::Birth;
use crate::keeper;
use crate::state::State;

/// A request of the program's.
#[derive(Clone, Copy)]
pub struct Asked {
    pub bytes: u64,
    /// The most that the driver may take for it.
    pub most_bytes: u64,
    pub site: SiteId,
}

impl Asked {
    pub fn exactly(bytes: u64, site: SiteId) -> Self {
        Self {
            bytes,
            most_bytes: bytes,
            site,
        }
    }
}

/// Forwards a call that needs `bytes`, or an unknown amount if 0, on the card that `card` names.
#[inline(always)]
pub fn forward(
    call: &Call<impl Fn() -> CUresult>,
    bytes: u64,
    card: impl FnOnce() -> Option<usize>,
) -> CUresult {
    match call.forward() {
        sys::CUDA_ERROR_OUT_OF_MEMORY => {
            climb(call, Asked::exactly(bytes, ebbtide_sites::here()), card())
        }
        result => result,
    }
}

#[cold]
fn climb(call: &Call<impl Fn() -> CUresult>, asked: Asked, card: Option<usize>) -> CUresult {
    let mut result = sys::CUDA_ERROR_OUT_OF_MEMORY;
    if let Some(card) = card {
        call.state.engine.make_room(card, asked.most_bytes, || {
            result = call.forward();
            result != sys::CUDA_ERROR_OUT_OF_MEMORY
        });
        if result == sys::CUDA_ERROR_OUT_OF_MEMORY {
            failure::note(call.state, card, asked.bytes, asked.site, Told::Nothing);
        }
    }
    result
}

/// Forwards a call that may need some memory on the current context's card.
#[inline(always)]
pub fn unseen(call: &Call<impl Fn() -> CUresult>) -> CUresult {
    forward(call, 0, || {
        call.state.engine.current().ok().map(|(_, card)| card)
    })
}

/// Forwards a request on `card`, if the limit admits it. If it succeeds, `count` notes it before anyone
/// else is admitted. `report` comes after that, since naming a site may read debug information.
pub fn counted(
    call: &Call<impl Fn() -> CUresult>,
    asked: Asked,
    card: Option<usize>,
    count: impl Fn(usize) -> Birth,
    report: fn(&'static State, Birth),
) -> CUresult {
    let (engine, bytes) = (&call.state.engine, asked.most_bytes);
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
            let birth = count(card);
            drop(promise);
            report(call.state, birth);
        }
        result
    };
    keeper::without_ticks(|| match attempt() {
        sys::CUDA_ERROR_OUT_OF_MEMORY => climb(&call.with(attempt), asked, Some(card)),
        result => result,
    })
}
