//! Questions whose answers the pool or the limit changes. For a pooled address, the driver would
//! answer for the page, or for the whole range.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Once;

use ebbtide_cuda::sys::{self, CUdeviceptr, CUresult};
use ebbtide_manager::process::say;

use crate::hooks::Call;

/// # Safety
/// The arguments must be those of the call, here and below.
pub unsafe fn address_range(
    call: &Call<impl Fn() -> CUresult>,
    base: *mut CUdeviceptr,
    bytes: *mut usize,
    address: CUdeviceptr,
) -> CUresult {
    let result = call.forward();
    if let Some(block) = call
        .state
        .engine
        .block_at(address)
        .filter(|_| result == sys::CUDA_SUCCESS)
    {
        // SAFETY: each output is null, or the driver has just written through it.
        let (base, bytes) = unsafe { (base.as_mut(), bytes.as_mut()) };
        if let Some(base) = base {
            *base = block.address;
        }
        if let Some(bytes) = bytes {
            *bytes = block.bytes as usize;
        }
    }
    result
}

pub unsafe fn attributes(
    call: &Call<impl Fn() -> CUresult>,
    count: c_uint,
    attributes: *const c_int,
    values: *const *mut c_void,
    address: CUdeviceptr,
) -> CUresult {
    let (result, state) = (call.forward(), call.state);
    let Some(block) = state
        .engine
        .block_at(address)
        .filter(|_| result == sys::CUDA_SUCCESS)
    else {
        return result;
    };
    for index in 0..count as usize {
        // SAFETY: the driver has just read both lists.
        let (attribute, value) = unsafe { (*attributes.add(index), *values.add(index)) };
        let answer = match attribute {
            sys::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR => Some(block.address),
            sys::CU_POINTER_ATTRIBUTE_RANGE_SIZE => Some(block.bytes),
            sys::CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE if block.ordered => state
                .default_pools
                .handle(&state.engine, block.card)
                .map(|pool| pool as u64),
            sys::CU_POINTER_ATTRIBUTE_CONTEXT => state
                .direct
                .get(block.address)
                .and_then(|entry| entry.context())
                .map(|context| context.as_raw() as u64),
            _ => None,
        };
        if let Some(answer) = answer.filter(|_| !value.is_null()) {
            // SAFETY: each of these attributes is 64 bits wide.
            unsafe { value.cast::<u64>().write_unaligned(answer) };
        }
    }
    result
}

/// Answers within the limit. Caches do not count as free, since programs add those themselves.
pub unsafe fn free_memory(
    call: &Call<impl Fn() -> CUresult>,
    free: *mut usize,
    total: *mut usize,
) -> CUresult {
    let (result, engine) = (call.forward(), &call.state.engine);
    if result == sys::CUDA_SUCCESS
        && engine.may_be_limited()
        && let Some((room, limit)) = engine
            .current()
            .ok()
            .and_then(|(_, card)| engine.under_limit(card))
    {
        for (figure, bound) in [(free, room), (total, limit)] {
            // SAFETY: each output is null, or the driver has just written through it.
            if let Some(figure) = unsafe { figure.as_mut() } {
                *figure = (*figure).min(bound as usize);
            }
        }
    }
    result
}

pub fn ipc_handle(call: &Call<impl Fn() -> CUresult>, address: CUdeviceptr) -> CUresult {
    let result = call.forward();
    if result != sys::CUDA_SUCCESS && call.state.engine.block_at(address).is_some() {
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            say("a pooled block cannot be shared through legacy CUDA IPC; run with --pool none")
        });
    }
    result
}
