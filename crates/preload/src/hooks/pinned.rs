//! The calls that pin host memory, and those that free or unpin it.

use ebbtide_cuda::PinnedBlock;
use ebbtide_cuda::sys::{CUDA_SUCCESS, CUresult};
use ebbtide_manager::Cause;

use super::{Call, overhead};
use crate::tracking::pinned::Origin;

/// `address` gives the block's, once the driver has pinned it.
pub fn pin(
    call: &Call<impl Fn() -> CUresult>,
    bytes: usize,
    origin: Origin,
    address: impl FnOnce() -> u64,
) -> CUresult {
    // The card needs page tables for it.
    let result = overhead::measure_only(call, Cause::Pinning);
    if result == CUDA_SUCCESS
        && bytes > 0
        && let Some(context) = call.state.engine.driver().current_context()
    {
        let block = PinnedBlock {
            address: address(),
            bytes: bytes as u64,
            context,
        };
        call.state
            .pinned
            .insert(block, origin, ebbtide_sites::here());
    }
    result
}

pub fn unpin(call: &Call<impl Fn() -> CUresult>, address: u64) -> CUresult {
    (call.state.pinned).free(address, || overhead::measure_only(call, Cause::Pinning))
}
