//! Decides around which calls the context's memory is measured. That costs about 20 µs, so a call
//! that programs repeat is measured only the first time for each kernel, module or graph.

use std::ffi::{CStr, c_void};
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ebbtide_cuda::Stream;
use ebbtide_cuda::sys::{CUDA_SUCCESS, CUresult};
use ebbtide_manager::{Cause, Engine, Source};
use ebbtide_os::process;
use foldhash::quality::FixedState;
use parking_lot::Mutex;

use super::{Call, forward, kernel_names, launch_fast_path, operands};

/// Far above the kernels of a large program. Once they are used up, the rest is unexplained.
const SLOTS: usize = 1 << 16;
const PROBES: usize = 16;
/// A context starts with this much local memory for each thread.
const DEFAULT_STACK_BYTES: u64 = 1024;
/// Above the threads that any card can run at once.
const MOST_RESIDENT_THREADS: u64 = 1 << 20;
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
    measured_for(call, cause, Subject::Unknown, forward)
}

/// What a call is about.
#[derive(Clone, Copy)]
enum Subject<'n> {
    Unknown,
    Named(&'n CStr),
    /// A kernel's, or else one with no name.
    Handle(*mut c_void),
}

fn measured_for(
    call: &Call<impl Fn() -> CUresult>,
    cause: Cause,
    subject: Subject,
    forward: impl FnOnce() -> CUresult,
) -> CUresult {
    let engine = &call.state.engine;
    let source = |&result: &CUresult, bytes| {
        let has_launched = cause == Cause::Launches && result == CUDA_SUCCESS;
        source(engine, subject, has_launched.then_some(bytes))
    };
    match engine.cards().current() {
        Ok(card) => card.meter().measure(cause, forward, source),
        Err(_) => forward(),
    }
}

/// Names a call that has taken memory. `launch_bytes` is how much, if it launched a kernel.
fn source(engine: &Engine, subject: Subject, launch_bytes: Option<u64>) -> Source {
    let (name, local_bytes) = match subject {
        Subject::Unknown => (None, None),
        Subject::Named(name) => (Some(name.to_string_lossy().into()), None),
        Subject::Handle(handle) => {
            let kernel = kernel_names::get(handle);
            let local_bytes = kernel
                .as_ref()
                .zip(launch_bytes)
                .and_then(|(kernel, bytes)| {
                    let _relaxed = engine.driver().relax();
                    // SAFETY: the program has just launched it, and got it from a call for that kind.
                    let each = unsafe { engine.driver().local_bytes(handle, kernel.kind) }?;
                    (each > DEFAULT_STACK_BYTES && bytes <= each * MOST_RESIDENT_THREADS)
                        .then_some(each)
                });
            (kernel.map(|it| it.name), local_bytes)
        }
    };
    Source {
        site: ebbtide_sites::here(),
        name,
        local_bytes,
    }
}

/// Measures a call that loads the file or the kernel of that name.
pub fn load(call: &Call<impl Fn() -> CUresult>, name: Option<&CStr>) -> CUresult {
    let subject = name.map_or(Subject::Unknown, Subject::Named);
    measured_for(call, Cause::Modules, subject, || forward::with_retry(call))
}

/// Measures a call that may need memory.
pub fn measure(call: &Call<impl Fn() -> CUresult>, cause: Cause) -> CUresult {
    measured(call, cause, || forward::with_retry(call))
}

/// Measures a call that no room on the card would help.
pub fn measure_only(call: &Call<impl Fn() -> CUresult>, cause: Cause) -> CUresult {
    measured(call, cause, || call.forward())
}

pub fn unload(call: &Call<impl Fn() -> CUresult>, owner: *mut c_void) -> CUresult {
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
    kernel_names::forget(owner);
    measure_only(call, Cause::Modules)
}

/// Measures a question about a kernel or a module, the first of which may load it.
pub fn lookup(call: &Call<impl Fn() -> CUresult>, handle: *mut c_void) -> CUresult {
    by_handle(call, Cause::Modules, handle, &|| forward::with_retry(call))
}

/// The same for a search by name.
pub fn search(
    call: &Call<impl Fn() -> CUresult>,
    owner: *mut c_void,
    name: Option<&CStr>,
) -> CUresult {
    match is_first(&call.state.engine, Cause::Modules, (owner, name)) {
        Some(true) => load(call, name),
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
        Some(true) => measured_for(call, cause, Subject::Handle(handle), forward),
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
