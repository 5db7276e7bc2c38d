//! Bounds the memory of a program that frees arrays in no stream's order, as Numba's do.
//!
//! Such a block can be reused only after a context fence, so a host that runs ahead of the GPU would
//! grow the pool by every array that it drops. A *paced* request may grow it by a little while
//! pending memory could have served: that is the *overdraft*. Past that, it waits for the fence.

use std::time::Duration;

use ebbtide_pool::Pool;

use crate::card::Card;
use crate::contexts::{Contexts, Deadline};
use crate::error::Error;
use crate::request::{Allocation, Request};
use crate::sync::Mutex;

/// A fence starts once this much has been freed, so that it is over by the time the memory is wanted.
const UNFENCED_BYTES: u64 = 16 << 20;
const OVERDRAFT_BYTES: u64 = 96 << 20;
/// A kernel may be spinning until the host gets on. Each time-out doubles the overdraft's limit.
const TIMEOUT: Duration = Duration::from_secs(5);

/// One card's.
#[derive(Default)]
pub(crate) struct Pacer(Mutex<Overdraft>);

#[derive(Clone, Copy, Default)]
struct Overdraft {
    bytes: u64,
    /// The limit since a wait timed out, or 0.
    raised_limit_bytes: u64,
}

impl Overdraft {
    /// `None` if the request is within the limit: a loop that waited would do so at every step.
    /// Otherwise, whether it must wait for a busy GPU too. However large arrays are, there is room for
    /// one more, or the GPU would idle between steps.
    fn calls_for_a_wait(self, bytes: u64) -> Option<bool> {
        (self.bytes + bytes > OVERDRAFT_BYTES.max(self.raised_limit_bytes))
            .then_some(self.bytes >= bytes / 2)
    }
}

impl Pacer {
    pub fn is_fence_due(card: &Card) -> bool {
        card.heap().with_deferred(Pool::unfenced_bytes) >= UNFENCED_BYTES
    }

    /// Places a synchronous request in memory that a fence frees, or else calls `grow`.
    pub fn allocate(
        &self,
        contexts: &Contexts,
        card: &Card,
        request: &Request,
        grow: impl FnOnce() -> Result<Allocation, Error>,
    ) -> Result<Allocation, Error> {
        let heap = card.heap();
        let could_serve = || heap.with_deferred(Pool::pending_bytes_on) >= request.bytes;
        let relaxed = contexts.driver().relax();
        let advance = || (contexts.fence_guard()).map(|guard| heap.advance_fence(&guard));
        if heap.with_deferred(Pool::has_pending) {
            advance();
        }
        let mut placed = heap.allocate(request, None);
        // Nothing can be fenced during a capture.
        if placed.is_none()
            && could_serve()
            && !contexts.is_capturing()
            && let Some(must_wait) = self.overdraft(card).calls_for_a_wait(request.bytes)
        {
            let mut deadline = match must_wait {
                true => Deadline::after(TIMEOUT),
                false => Deadline::for_an_idle_gpu(),
            };
            let wanted = heap.with_pool(|pool| pool.now());
            let is_fenced = || heap.with_pool(|pool| pool.fenced() >= wanted);
            while placed.is_none() && !is_fenced() && deadline.pause(contexts) {
                // A faulted context is for the program's own next call to report.
                match must_wait {
                    true if heap.advance_fence_by(&deadline).is_err() => break,
                    true => {}
                    false => _ = advance(),
                }
                placed = heap.allocate(request, None);
            }
            if must_wait {
                let (timed_out, overdraft) = (deadline.remaining().is_zero(), &mut *self.0.lock());
                overdraft.raised_limit_bytes =
                    u64::from(timed_out) * 2 * (overdraft.bytes + request.bytes);
            }
        }
        drop(relaxed);
        if let Some(allocation) = placed {
            return Ok(allocation);
        }
        let (is_overdraft, held_bytes) = (could_serve(), heap.usage().held_bytes);
        let allocation = grow()?;
        if is_overdraft {
            let grown_bytes = heap.usage().held_bytes.saturating_sub(held_bytes);
            self.0.lock().bytes += grown_bytes;
        }
        Ok(allocation)
    }

    /// What has since been released, or become live, is no longer part of it.
    fn overdraft(&self, card: &Card) -> Overdraft {
        let (usage, overdraft) = (card.heap().usage(), &mut *self.0.lock());
        overdraft.bytes = overdraft.bytes.min(usage.held_bytes - usage.live_bytes);
        *overdraft
    }
}
