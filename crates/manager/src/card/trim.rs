//! Giving a card's free memory back to the driver.

use std::sync::atomic::Ordering;
use std::time::Duration;

use ebbtide_os::process;
use ebbtide_pool::Pool;

use super::Card;
use crate::contexts::Deadline;
use crate::error::Error;

impl Card {
    /// Releases every free page, and empties the driver's pools. Returns how much left the card.
    pub(crate) fn trim(&self, deadline: &mut Deadline) -> Result<u64, Error> {
        let released_bytes = self.trim_heap(0, deadline)?;
        self.pages.release_host_cache(process::is_running);
        Ok(released_bytes + self.trim_driver_pools(deadline)?)
    }

    /// Releases free pages down to `keep_bytes` reserved, without waiting for the GPU.
    pub fn trim_to(&self, keep_bytes: u64) {
        if process::is_running() {
            let _ = self.trim_heap(keep_bytes, &mut Deadline::after(Duration::ZERO));
        }
    }

    pub(crate) fn trim_heap(&self, keep_bytes: u64, deadline: &mut Deadline) -> Result<u64, Error> {
        let (heap, _relaxed) = (self.heap(), self.device.driver().relax());
        heap.with_timed_pool(Pool::note_shortage);
        if !heap.wait_for_fence(deadline, |pool| pool.may_release() || pool.has_retired())? {
            self.trim_owed.fetch_or(keep_bytes == 0, Ordering::Relaxed);
        }
        let fenced = heap.with_pool(|pool| pool.fenced());
        let released_bytes = (self.pages).release(heap, fenced, keep_bytes, process::is_running);
        self.budget.publish();
        Ok(released_bytes)
    }

    pub(crate) fn trim_driver_pools(&self, deadline: &mut Deadline) -> Result<u64, Error> {
        let before = self.device.pools().cached_bytes();
        if before == 0 {
            return Ok(0);
        }
        // The driver lets go only of frees that a synchronisation has shown it to be complete. A
        // context fence does not count as one, but it shows that one is likely to be quick.
        if self.heap.wait_for_fence(deadline, |_| true)? {
            self.contexts.synchronize(deadline);
        }
        let released_bytes = before.saturating_sub(self.device.pools().trim());
        self.budget.publish();
        Ok(released_bytes)
    }

    /// Whether the background thread has a trim to finish.
    pub(crate) fn is_trim_owed(&self) -> bool {
        self.trim_owed.load(Ordering::Relaxed)
    }

    pub(crate) fn set_trim_owed(&self, owed: bool) {
        self.trim_owed.store(owed, Ordering::Relaxed);
    }
}
