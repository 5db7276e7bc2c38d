//! The lock around a card's state, and around PyTorch's blocks. As a rule it is held for some tens of
//! nanoseconds, and never across a driver call, so waking a sleeper on each release would cost many
//! times the work. Waiters back off instead, which also leaves the data in the cache of the thread that
//! is making progress.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{hint, thread};

use parking_lot::lock_api::{self, GuardNoSend, RawMutex};

/// A lock for what takes some tens of nanoseconds.
pub type SpinLock<T> = lock_api::Mutex<RawSpinLock, T>;

pub struct RawSpinLock(AtomicBool);

impl RawSpinLock {
    #[cold]
    fn wait(&self) {
        for attempt in 0u32.. {
            match attempt {
                // Steeply, since a try that wins against a busy thread moves all the data to this processor.
                0..3 => (0..8 << (3 * attempt)).for_each(|_| hint::spin_loop()),
                // The holder may have lost its processor, and may need ours.
                _ => thread::sleep(Duration::from_micros(20)),
            }
            if !self.0.load(Ordering::Relaxed) && self.try_lock() {
                return;
            }
        }
    }
}

// SAFETY: only the thread whose swap found `false` holds the lock, and acquire pairs with release.
unsafe impl RawMutex for RawSpinLock {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.0.swap(true, Ordering::Acquire)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.0.store(false, Ordering::Release);
    }
}
