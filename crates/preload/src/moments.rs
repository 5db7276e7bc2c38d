//! Decides which of the program's calls are weighed for the context. Weighing costs about 20 µs, so a
//! call that programs repeat is weighed only the first time for each kernel, module or graph.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use ebbtide_cuda::Context;
use ebbtide_cuda::sys::CUresult;
use ebbtide_manager::{Cause, Engine, process};
use foldhash::quality::FixedState;
use parking_lot::Mutex;

use crate::hooks::Call;
use crate::room;

/// Far above the kernels of a large program. Once they are used up, the rest is unexplained.
const SLOTS: usize = 1 << 16;
const PROBES: usize = 16;
const LEAST_EPOCH: Duration = Duration::from_secs(5);

/// The hashes of the calls that have been weighed. It is never locked.
static SEEN: [AtomicU64; SLOTS] = [const { AtomicU64::new(0) }; SLOTS];
/// Counts unloads, after which a kernel's handle may be another's.
static EPOCH: AtomicU64 = AtomicU64::new(0);
/// The latest of [`SEEN`], in few enough lines to stay in the processor's cache while a framework works.
static LATEST: [AtomicU32; 256] = [const { AtomicU32::new(0) }; 256];
/// Until a process has a second context, the driver need not be asked which is current.
static SEVERAL_CONTEXTS: AtomicBool = AtomicBool::new(false);

pub fn note_context(context: Context) {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    let handle = context.as_raw() as usize;
    if ![0, handle].contains(&LAST.swap(handle, Ordering::Relaxed)) {
        SEVERAL_CONTEXTS.store(true, Ordering::Relaxed);
    }
}

/// Weighs a call that may need memory.
pub fn each(call: &Call<impl Fn() -> CUresult>, cause: Cause) -> CUresult {
    call.state.engine.weigh(cause, || room::unseen(call))
}

/// Weighs a call that no room on the card would help.
pub fn only(call: &Call<impl Fn() -> CUresult>, cause: Cause) -> CUresult {
    call.state.engine.weigh(cause, || call.forward())
}

pub fn unload(call: &Call<impl Fn() -> CUresult>) -> CUresult {
    // Each new epoch has every kernel weighed again, which a loop that unloads must not pay for.
    static BEGAN: Mutex<Option<Instant>> = Mutex::new(None);
    if let Some(mut began) = BEGAN.try_lock()
        && began.is_none_or(|began| began.elapsed() >= LEAST_EPOCH)
    {
        *began = Some(Instant::now());
        EPOCH.fetch_add(1, Ordering::Relaxed);
    }
    only(call, Cause::Modules)
}

/// Weighs a question about a kernel or a module, the first of which may load it.
#[inline(always)]
pub fn lookup(call: &Call<impl Fn() -> CUresult>, handle: *mut std::ffi::c_void) -> CUresult {
    first(call, Cause::Modules, handle, room::unseen)
}

/// Runs `forward`, and weighs it if `subject` is new to the current context.
#[inline(always)]
pub fn first<F: Fn() -> CUresult>(
    call: &Call<F>,
    cause: Cause,
    subject: impl std::hash::Hash,
    forward: impl Fn(&Call<F>) -> CUresult,
) -> CUresult {
    let engine = &call.state.engine;
    let several = SEVERAL_CONTEXTS.load(Ordering::Relaxed) && process::is_running();
    let context = several.then(|| engine.driver().current_context());
    let age = engine.contexts_ended() + EPOCH.load(Ordering::Relaxed);
    let hash = FixedState::default().hash_one((cause as u8, subject, context, age));
    let (latest, mark) = latest_of(hash);
    if latest.load(Ordering::Relaxed) == mark {
        return forward(call);
    }
    weigh_if_new(engine, cause, hash, &|| forward(call))
}

#[inline(always)]
fn latest_of(hash: u64) -> (&'static AtomicU32, u32) {
    (&LATEST[hash as usize % LATEST.len()], (hash >> 32) as u32)
}

#[cold]
fn weigh_if_new(engine: &Engine, cause: Cause, hash: u64, call: &dyn Fn() -> CUresult) -> CUresult {
    // With no context there is nothing to load into, so the call that does is still to come.
    if !process::is_running() || engine.driver().current_context().is_none() {
        return call();
    }
    let (latest, mark) = latest_of(hash);
    latest.store(mark, Ordering::Relaxed);
    if is_new(hash) {
        engine.weigh(cause, call)
    } else {
        call()
    }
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
