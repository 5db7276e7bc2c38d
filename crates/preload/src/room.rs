//! The ladder for calls that go to the driver: when it refuses, give back what we cache, and ask again.

use ebbtide_cuda::sys::{self, CUmemAllocationProp, CUresult};

use crate::hooks::Call;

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

/// # Safety
/// The arguments must be those of the call.
pub unsafe fn for_page(
    call: &Call<impl Fn() -> CUresult>,
    bytes: usize,
    properties: *const CUmemAllocationProp,
) -> CUresult {
    forward(call, bytes as u64, || {
        // SAFETY: the driver has read the properties by the time that it runs out of memory.
        unsafe { properties.as_ref() }?.location.card()
    })
}
