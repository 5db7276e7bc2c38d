//! A request that the pool has refused goes to the native allocator, so that it is PyTorch that
//! fails: with its own exception and words, after its observers, and counted in its statistics.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use ebbtide_detour::Detour;
use ebbtide_settings::Bytes;

use super::c10::{CppString, Exports, cast};
use super::tensors::{self, Request};
use super::{probe, stats};
use crate::state;

/// How far the native allocator may go for a new segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Growth {
    /// As far as any caller of the driver.
    Unlimited,
    /// The reclaim sequence has just failed. Only what the native cache lets go of can help.
    WithoutReclaim,
    /// The request would exceed the memory fraction. A hole may serve it. A new segment may only if
    /// the native cache has released enough.
    WithinFraction,
}

thread_local! {
    /// The native request that this thread is making.
    static UNDER_WAY: Cell<Option<(Growth, Request)>> = const { Cell::new(None) };
}

/// For the hook of `cuMemAlloc`.
pub fn growth() -> Growth {
    UNDER_WAY
        .get()
        .map_or(Growth::Unlimited, |(growth, _)| growth)
}

/// Whether a segment of `bytes` is to be refused. The native allocator counts only its own.
pub fn exceeds_the_fraction(bytes: u64) -> bool {
    let Some((Growth::WithinFraction, it)) = UNDER_WAY.get() else {
        return false;
    };
    // SAFETY: this is the allocator that PyTorch has called, and its lock is recursive.
    let words = unsafe { probe::read_stats(it.native, it.this, it.card) };
    stats::note_segments(it.card, &words);
    !stats::fits_the_cap(it.card, bytes, true)
}

pub fn within(growth: Growth, request: Request, serve: &dyn Fn() -> u64) -> u64 {
    struct Restore(Option<(Growth, Request)>);
    impl Drop for Restore {
        fn drop(&mut self) {
            UNDER_WAY.set(self.0);
        }
    }
    let _restore = Restore(UNDER_WAY.replace(Some((growth, request))));
    serve()
}

/// `c10::SourceLocation`, with words to spare. It is passed on the stack.
#[repr(C)]
struct Location([usize; 6]);

static NEW_ERROR: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

pub fn detour(c10: &Exports) -> Detour<'static> {
    Detour {
        target: c10.new_error,
        hook: new_error as *const c_void,
        original: &NEW_ERROR,
    }
}

/// # Safety
/// As for the constructor of `c10::Error`, which owns `text`.
unsafe extern "C-unwind" fn new_error(error: *mut c_void, at: Location, text: *mut CppString) {
    type Original = unsafe extern "C-unwind" fn(*mut c_void, Location, *mut CppString);
    // SAFETY: the caller's promise, and `NEW_ERROR` is set before this can run.
    unsafe {
        if let Some((_, Request { native, card, .. })) = UNDER_WAY.get() {
            let original = CStr::from_ptr((*text).text).to_string_lossy();
            if let Some(corrected) = tensors::guarded(|| corrected(&original, card)).flatten() {
                (native.c10.assign)(text, corrected.as_ptr(), corrected.len());
            }
        }
        cast::<Original>(NEW_ERROR.load(Ordering::Relaxed))(error, at, text)
    }
}

/// The native message ends with figures that lack the pooled blocks, and with advice on its cache.
fn corrected(message: &str, card: usize) -> Option<String> {
    const FIGURES: &str = "Of the allocated memory ";
    let (start, _) = message
        .split_once(FIGURES)
        .filter(|_| stats::is_probed(card))?;
    let (live_bytes, reserved_bytes) = stats::totals(state::built()?, card);
    Some(format!(
        "{start}{FIGURES}{} is allocated by PyTorch, and {} is reserved by PyTorch but unallocated.",
        Bytes(live_bytes),
        Bytes(reserved_bytes - live_bytes),
    ))
}
