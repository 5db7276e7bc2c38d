//! The kernels and graphs whose calls need nothing more of us, and go straight to the driver.
//!
//! A framework's own work between two launches drives our code out of the processor's caches and its
//! branch tables. So what counts is how few lines and jumps a hook takes, and this is one look at one table.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use ebbtide_cuda::{Context, Stream};
use ebbtide_manager::Cause;

use crate::keeper;

const SLOT_BITS: u32 = 10;

/// One that another has pushed out takes the long way once more.
static KEYS: [AtomicUsize; 1 << SLOT_BITS] = [const { AtomicUsize::new(0) }; 1 << SLOT_BITS];
/// A kernel's handle is the same in every context, and each has its first launch.
static SEVERAL_CONTEXTS: AtomicBool = AtomicBool::new(false);

#[inline(always)]
fn slot(cause: Cause, handle: *mut c_void) -> (&'static AtomicUsize, usize) {
    let key = (handle as usize) << 4 | (cause as usize + 1);
    let index = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SLOT_BITS);
    (&KEYS[index], key)
}

#[inline(always)]
fn is_known(cause: Cause, handle: *mut c_void) -> bool {
    let (slot, key) = slot(cause, handle);
    slot.load(Ordering::Relaxed) == key
}

/// Whether a question about this kernel is routine.
#[inline(always)]
pub fn lookup(handle: *mut c_void) -> bool {
    is_known(Cause::Modules, handle)
}

/// Whether a launch is routine. One on a per-thread stream never is, since it may be that stream's first.
#[inline(always)]
pub fn launch(cause: Cause, handle: *mut c_void, stream: Stream) -> bool {
    keeper::note_work();
    is_known(cause, handle) && stream != Stream::PER_THREAD
}

/// A call of this kind for `handle` has been weighed in the current context.
pub fn note(cause: Cause, handle: *mut c_void) {
    if !SEVERAL_CONTEXTS.load(Ordering::Relaxed) {
        let (slot, key) = slot(cause, handle);
        slot.store(key, Ordering::SeqCst);
        // A second context may have come meanwhile, and cleared the table before that store.
        if SEVERAL_CONTEXTS.load(Ordering::SeqCst) {
            slot.store(0, Ordering::Relaxed);
        }
    }
}

/// Call when a handle may need loading again, or may have become another's. A call that races with this
/// goes unweighed at worst.
pub fn forget() {
    KEYS.iter().for_each(|slot| slot.store(0, Ordering::SeqCst));
}

pub fn note_context(context: Context) {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    let handle = context.as_raw() as usize;
    if ![0, handle].contains(&LAST.swap(handle, Ordering::Relaxed))
        && !SEVERAL_CONTEXTS.swap(true, Ordering::SeqCst)
    {
        forget();
    }
}
