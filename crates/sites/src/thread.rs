//! What each thread remembers of its own stacks.

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering;

use crate::cache::Usual;
use crate::pace::Pace;
use crate::{SiteId, WHOLE_STACKS, native, python};

pub struct Memory {
    /// Whether these are whole stacks.
    pub whole: bool,
    pub native: native::Paths,
    pace: Pace,
    pub usual: Usual,
    pub python: python::Stacks,
}

/// PyTorch rounds a block up to this.
const SCALAR_BYTES: u64 = 512;

impl Memory {
    /// `native`, with its Python lines if a block of `bytes` is to have them.
    #[inline]
    pub fn with_lines(&mut self, native: SiteId, bytes: u64) -> Option<SiteId> {
        // The first gradient of a backward pass is a scalar, and names the whole pass.
        let begins_pass =
            |python: &mut python::Stacks| bytes <= SCALAR_BYTES && python.begins_backward();
        if self.whole || self.pace.affords(bytes) || begins_pass(&mut self.python) {
            let site = self.python.site(native, self.whole);
            self.pace.spend(bytes, self.python.links_followed());
            site
        } else {
            self.python.end_backward();
            Some(native)
        }
    }
}

/// Stands in the slot while its memory is in use, and for good after a panic.
const IN_USE: *mut Memory = ptr::dangling_mut();

thread_local! {
    // Registering a Rust destructor would wait for any `dlopen` under way, so a key's does the job.
    static SLOT: Cell<*mut Memory> = const { Cell::new(ptr::null_mut()) };
}

/// `None` also on re-entry, as from a signal handler or from a `malloc` that takes GPU memory.
#[inline]
pub fn with<T>(work: impl FnOnce(&mut Memory) -> Option<T>) -> Option<T> {
    let slot = SLOT.with(ptr::from_ref);
    // SAFETY: a thread-local with no destructor lasts as long as its thread.
    let slot = unsafe { &*slot };
    let mut memory = slot.replace(IN_USE);
    if memory == IN_USE {
        return None;
    }
    let whole = WHOLE_STACKS.load(Ordering::Relaxed);
    catch_unwind(AssertUnwindSafe(|| {
        // SAFETY: the slot holds null or a box of this thread's, and now nobody else can reach it.
        let result = unsafe {
            if memory.is_null() || (*memory).whole != whole {
                memory = renew(memory, whole);
            }
            work(&mut *memory)
        };
        slot.set(memory);
        result
    }))
    .ok()?
}

/// # Safety
/// `old` must be null, or this thread's memory.
#[cold]
unsafe fn renew(old: *mut Memory, whole: bool) -> *mut Memory {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let new = Box::into_raw(Box::new(Memory {
        whole,
        native: native::Paths::default(),
        pace: Pace::new(),
        usual: Usual::default(),
        python: python::Stacks::new(),
    }));
    // SAFETY: `old` came from this function, and the key owns `new` in its place.
    unsafe {
        let key = KEY.get_or_init(|| {
            let mut key = 0;
            (libc::pthread_key_create(&mut key, Some(release)) == 0).then_some(key)
        });
        if let Some(key) = *key {
            libc::pthread_setspecific(key, new.cast());
        }
        if !old.is_null() {
            drop(Box::from_raw(old));
        }
    }
    new
}

/// If a later destructor allocates, the key is set again, and this runs again.
unsafe extern "C" fn release(memory: *mut c_void) {
    SLOT.set(ptr::null_mut());
    // SAFETY: the key's value is the box that `renew` made, and the slot no longer leads to it.
    drop(unsafe { Box::from_raw(memory.cast::<Memory>()) });
}
