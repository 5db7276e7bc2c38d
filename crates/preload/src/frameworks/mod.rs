//! The frameworks in the process, which cache memory themselves.

pub mod python;
pub mod searches;
pub mod torch;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ebbtide_manager::{Demand, Frameworks};
use ebbtide_sites::SiteId;

static ACTIVE: AtomicBool = AtomicBool::new(false);

/// The program has launched a kernel, or allocated from a framework's cache.
#[inline]
pub fn note_activity() {
    // Reading first leaves the cache line shared among threads that launch at once.
    if !ACTIVE.load(Ordering::Relaxed) {
        ACTIVE.store(true, Ordering::Relaxed);
    }
}

/// Reaches the frameworks from any thread, whatever locks it holds. It has the call site of the
/// request that is short, if there is one.
pub struct AnyThread(pub Option<SiteId>);

impl Frameworks for AnyThread {
    fn exist(&self) -> bool {
        python::has_helper()
    }

    fn were_active(&self) -> bool {
        ACTIVE.swap(false, Ordering::Relaxed)
    }

    fn pending_bytes(&self, card: usize) -> u64 {
        torch::pending_bytes(card)
    }

    fn finish_a_free(&self, card: usize, timeout: Duration) -> bool {
        torch::finish_a_free(card, timeout)
    }

    fn give_back(&self, demand: Demand) -> bool {
        let in_torch = |site| ebbtide_sites::is_allocator_of(site, torch::LIBRARY);
        python::give_back(demand, self.0.is_some_and(in_torch))
    }
}
