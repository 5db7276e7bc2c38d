//! Decides around which calls the context's memory is measured. That costs about 20 µs, so a call
//! that programs repeat is measured only the first time for each kernel, module or graph.

use std::ffi::c_void;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ebbtide_cuda::Stream;
use ebbtide_cuda::sys::CUresult;
use ebbtide_manager::{Cause, Engine};
use ebbtide_os::process;
use foldhash::quality::FixedState;
use parking_lot::Mutex;

use super::{Call, forward, launch_fast_path, operands};

/// Far above the kernels of a large program. Once they are used up, the rest is unexplained.
const SLOTS: usize = 1 << 16;
const PROBES: usize = 16;
const LEAST_EPOCH: Duration = Duration::from_secs(5);

/// The hashes of the calls that have been measured. It is never locked.
static SEEN: [AtomicU64; SLOTS] = [const { AtomicU64::new(0) }; SLOTS];
/// Counts unloads, after which a kernel's handle may be another's.
static EPOCH: AtomicU64 = AtomicU64::new(0);

/// Measures `forward`, which makes the call.
pub fn measured(
    call: &Call<impl Fn() -> CUresult>,
    cause: Cause,
    forward: impl FnOnce() -> CUresult,
) -> CUresult {
    match call.state.engine.cards().current() {
        Ok(card) => card.meter().measure(cause, forward),
        Err(_) => forward(),
    }
}

/// Measures a call that may need memory.
pub fn measure(call: &Call<impl Fn() -> CUresult>, cause: Cause) -> CUresult {
    measured(call, cause, || forward::with_retry(call))
}

/// Measures a call that no room on the card would help.
pub fn measure_only(call: &Call<impl Fn() -> CUresult>, cause: Cause) -> CUresult {
    measured(call, cause, || call.forward())
}

pub fn unload(call: &Call<impl Fn() -> CUresult>) -> CUresult {
    // Each new epoch has every kernel measured again, which a loop that unloads must not pay for.
    static BEGAN: Mutex<Option<Instant>> = Mutex::new(None);
    if let Some(mut began) = BEGAN.try_lock()
        && began.is_none_or(|began| began.elapsed() >= LEAST_EPOCH)
    {
        *began = Some(Instant::now());
        EPOCH.fetch_add(1, Ordering::Relaxed);
        launch_fast_path::clear();
    }
    operands::forget_kernels();
    measure_only(call, Cause::Modules)
}

/// Measures a question about a kernel or a module, the first of which may load it.
pub fn lookup(call: &Call<impl Fn() -> CUresult>, handle: *mut c_void) -> CUresult {
    by_handle(call, Cause::Modules, handle, &|| forward::with_retry(call))
}

/// The same for a search by name.
pub fn search(call: &Call<impl Fn() -> CUresult>, subject: impl Hash) -> CUresult {
    match is_first(&call.state.engine, Cause::Modules, subject) {
        Some(true) => measure(call, Cause::Modules),
        _ => forward::with_retry(call),
    }
}

/// Measures the first launch of a kernel or a graph.
pub fn launch(
    call: &Call<impl Fn() -> CUresult>,
    cause: Cause,
    handle: *mut c_void,
    stream: Stream,
) -> CUresult {
    by_handle(call, cause, handle, &|| forward::submit(call, stream))
}

fn by_handle(
    call: &Call<impl Fn() -> CUresult>,
    cause: Cause,
    handle: *mut c_void,
    forward: &dyn Fn() -> CUresult,
) -> CUresult {
    let is_first = is_first(&call.state.engine, cause, handle);
    if is_first.is_some() {
        launch_fast_path::add(cause, handle);
    }
    match is_first {
        Some(true) => measured(call, cause, forward),
        _ => forward(),
    }
}

/// Whether `subject` is new to the current context. With no context there is nothing to load into, so
/// the call that does is still to come.
fn is_first(engine: &Engine, cause: Cause, subject: impl Hash) -> Option<bool> {
    let context = process::is_running().then(|| engine.driver().current_context())??;
    let age = engine.contexts().ended() + EPOCH.load(Ordering::Relaxed);
    let hash = FixedState::default().hash_one((cause as u8, subject, context, age));
    Some(is_new(hash))
}

/// A slot holds a hash in its upper bits and its epoch in the lower, so stale ones are used again.
fn is_new(hash: u64) -> bool {
    const EPOCH_BITS: u64 = 0xFF_FFFF;
    let epoch = EPOCH.load(Ordering::Relaxed) % EPOCH_BITS + 1;
    let entry = hash & !EPOCH_BITS | epoch;
    for probe in 0..PROBES {
        let slot = &SEEN[(hash as usize % SLOTS + probe) % SLOTS];
        let found = slot.load(Ordering::Relaxed);
        if found == entry {
            return false;
        }
        if found & EPOCH_BITS != epoch {
            slot.store(entry, Ordering::Relaxed);
            return true;
        }
    }
    false
}
