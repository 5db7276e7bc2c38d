//! Exports for tests: the figures that NVML would give, and memory that no allocation call shows.

use std::ffi::c_int;

use crate::abi::Out;
use crate::code::Code;
use crate::state;

/// What this process has of a card, what all processes have, and its size. Any may be null.
#[unsafe(no_mangle)]
extern "C" fn ebbtide_sim_usage(
    device: c_int,
    process_bytes: Out<u64>,
    used_bytes: Out<u64>,
    total_bytes: Out<u64>,
) -> Code {
    let answer = state::lock().and_then(|call| {
        let device = call.device(device)?;
        let capacity = call.share.capacities()[device];
        process_bytes.offer(call.share.own_bytes(device));
        used_bytes.offer(capacity - call.share.free_bytes(device));
        total_bytes.offer(capacity);
        Ok(())
    });
    answer.err().unwrap_or(0)
}

/// Takes memory until the process ends, as a module or a kernel's local memory does.
#[unsafe(no_mangle)]
extern "C" fn ebbtide_sim_take_unseen(device: c_int, bytes: u64) -> Code {
    let answer = state::lock().and_then(|mut call| {
        let device = call.device(device)?;
        call.charge(device, bytes)
    });
    answer.err().unwrap_or(0)
}
