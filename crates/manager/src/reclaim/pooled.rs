//! A pooled request that no free range serves: it takes what other streams have finished with, or
//! else more pages.

use std::sync::Arc;
use std::time::Duration;

use ebbtide_cuda::{Context, Reservation, Stream};
use ebbtide_pool::{Growth, Pool};

use super::{Refused, STAGE_TIMEOUT};
use crate::card::Card;
use crate::contexts::{Contexts, Deadline, StreamKey};
use crate::error::Error;
use crate::limits::Locked;
use crate::moving::MOST_UNUSABLE_BYTES;
use crate::paging::Refusal;
use crate::request::{Allocation, Ordering, Request};
use crate::streams::{Arena, Heap};

pub(crate) struct Pooled<'a> {
    pub contexts: &'a Contexts,
    pub card: &'a Card,
    /// The most that may spill.
    pub host_bytes: u64,
    pub context: Context,
    pub request: Request,
    pub key: Option<StreamKey>,
    /// `None` for as long as it lacks memory.
    pub answer: Option<Result<Allocation, Error>>,
}

/// One try at the request.
struct Attempt<'a> {
    card: &'a Card,
    heap: &'a Heap,
    range: &'a Reservation,
    arena: Option<Arc<Arena>>,
    request: ebbtide_pool::Request,
    /// If host pages may make up what the card lacks: the most to take of the card.
    spills_beyond_bytes: Option<u64>,
}

impl Attempt<'_> {
    fn grow(&self, locked: &Locked<'_>, growth: Growth) -> Result<u64, Refusal> {
        let card_bytes = || match self.spills_beyond_bytes {
            Some(bytes) => bytes.min(locked.shortage(0).free_bytes),
            None => locked.room().0,
        };
        let growth = self
            .spills_beyond_bytes
            .map_or(growth, |_| Growth::Spilling);
        let heap = (self.heap, self.range);
        (self.card.pages()).serve(locked, heap, self.request, growth, card_bytes)
    }

    /// Never waits, and makes no stream wait: that would tie together work that the program left free.
    fn without_waiting(&self) -> Result<Option<u64>, Error> {
        let (heap, request) = (self.heap, self.request);
        let placed = heap.with_pool(|pool| pool.allocate(request)).or_else(|| {
            (!heap.with_pool(|pool| pool.prefers_growth(request)))
                .then(|| heap.reuse_finished(request))?
        });
        match placed.map_or_else(|| self.grow(&self.card.budget().lock(), Growth::Ample), Ok) {
            Err(Refusal::Driver(error)) => Err(error.into()),
            placed => Ok(placed.ok()),
        }
    }

    /// Tries with what has finished. Then `stream` waits for other streams in turn and takes their
    /// pending memory, as the driver's own pool would make it.
    fn with_pending(&self, contexts: &Contexts, stream: Option<Stream>) -> Result<u64, Refusal> {
        // Held throughout, so that two threads that are short do not take from each other for ever.
        let locked = self.card.budget().lock();
        self.heap.settle();
        let mut served = self.grow(&locked, Growth::Least);
        let (Some(own), Some(stream)) = (&self.arena, stream) else {
            return served;
        };
        for other in self.heap.fullest_arenas(own.id()) {
            if matches!(served, Ok(_) | Err(Refusal::Driver(_))) {
                break;
            }
            let guard = contexts.fence_guard();
            if guard.is_some_and(|guard| other.transfer(self.heap, own, stream, &guard)) {
                served = self.grow(&locked, Growth::Least);
            }
        }
        served
    }

    /// Polls until the request fits, nothing more is pending, or time is up.
    fn waiting(
        &self,
        contexts: &Contexts,
        stream: Option<Stream>,
        deadline: &mut Deadline,
    ) -> Result<Option<u64>, Error> {
        let (pages, mut released) = (self.card.pages(), false);
        loop {
            match self.with_pending(contexts, stream) {
                Ok(offset) => return Ok(Some(offset)),
                Err(Refusal::Driver(error)) => return Err(error.into()),
                Err(Refusal::Memory { pending: false }) => return Ok(None),
                Err(Refusal::Addresses { pending: false }) if released => {
                    return Err(Error::NoAddresses(self.card.device().index()));
                }
                Err(Refusal::AddressLimit) if released => return Ok(None),
                Err(Refusal::Addresses { pending: false } | Refusal::AddressLimit) => {
                    // Free pages hold addresses, and may be all that divides two unmapped stretches.
                    self.card.trim_heap(0, deadline)?;
                    released = true;
                    continue;
                }
                Err(_) => {}
            }
            self.heap.advance_fence_by(deadline)?;
            pages.unmap_retired(
                &self.card.budget().lock(),
                (self.heap, self.range),
                usize::MAX,
            )?;
            if !deadline.pause(contexts) {
                return Ok(None);
            }
        }
    }
}

impl Pooled<'_> {
    /// The first try, which is all that a request needs while there is memory to spare.
    pub fn try_without_waiting(&mut self) -> bool {
        let is_affine = self.request.ordering.is_affine();
        self.attempt(None, |it| {
            is_affine.then(|| it.heap.fence_at_a_switch(it.request));
            it.without_waiting()
        })
    }

    /// Lets `place` find an offset. Says whether the request has its answer, even an error.
    fn attempt(
        &mut self,
        spills_beyond_bytes: Option<u64>,
        place: impl FnOnce(&Attempt<'_>) -> Result<Option<u64>, Error>,
    ) -> bool {
        let (heap, bytes) = (self.card.heap(), self.request.bytes);
        let allocate = || {
            if bytes > self.card.device().total_bytes() && spills_beyond_bytes.is_none() {
                return Ok(None);
            }
            let arena = match (self.request.ordering, self.key) {
                (Ordering::StreamOrdered(stream), Some(key)) => {
                    Some(heap.ordered_arena(stream, key)?)
                }
                (Ordering::StreamAffine(stream), Some(key)) => {
                    let arena = heap.affine_arena(self.context, key, self.request.ordering);
                    self.contexts
                        .is_captured_affine(stream)?
                        .then(|| heap.make_private(key));
                    Some(arena)
                }
                (ordering @ Ordering::Tensor(_), Some(key)) => {
                    Some(heap.affine_arena(self.context, key, ordering))
                }
                _ => None,
            };
            let driver = self.contexts.driver();
            // Only a thread with a context can ask how much is free.
            let _in_context = (driver.relax(), driver.enter(self.context)?);
            let attempt = Attempt {
                card: self.card,
                heap,
                range: heap.reserve(self.host_bytes)?,
                request: ebbtide_pool::Request {
                    bytes,
                    arena: arena.as_ref().map(|arena| arena.id()),
                },
                arena,
                spills_beyond_bytes,
            };
            let complete = |offset| heap.complete(&self.request, offset);
            Ok(place(&attempt)?.map(complete))
        };
        self.answer = allocate().transpose();
        self.answer.is_some()
    }

    /// The request's stream, if it may be made to wait for another.
    fn ordered_stream(&self) -> Option<Stream> {
        match self.request.ordering {
            Ordering::StreamOrdered(stream) => Some(stream),
            _ => None,
        }
    }
}

impl Refused for Pooled<'_> {
    /// Free pages need not be released for it, since a plan moves them.
    fn retry(&mut self, deadline: &mut Deadline) -> bool {
        let (contexts, stream) = (self.contexts, self.ordered_stream());
        self.attempt(None, |it| it.waiting(contexts, stream, deadline))
    }

    fn can_go_on_host(&self) -> bool {
        true
    }

    fn retry_on_host(&mut self) -> Result<bool, Error> {
        let (contexts, stream, card) = (self.contexts, self.ordered_stream(), self.card);
        let could_fit =
            (card.budget().shortage(self.request.bytes)).could_fit(card.host_room_bytes());
        // The driver may refuse what it reports as free. Then less of the card is asked for, or none.
        let free_bytes = card.budget().shortage(0).free_bytes;
        let tries = [
            (u64::MAX, Duration::ZERO),
            (
                free_bytes.saturating_sub(MOST_UNUSABLE_BYTES),
                Duration::ZERO,
            ),
            (0, Duration::ZERO),
            (u64::MAX, STAGE_TIMEOUT),
        ];
        for (card_bytes, timeout) in tries.into_iter().filter(|_| could_fit) {
            let mut deadline = Deadline::after(timeout);
            if self.attempt(Some(card_bytes), |it| {
                it.waiting(contexts, stream, &mut deadline)
            }) {
                break;
            }
        }
        // The program is to see the card's own refusal, whatever the host's was.
        if let Some(Err(error)) = self.answer.take_if(|answer| answer.is_err()) {
            return Err(error);
        }
        self.answer.is_some().then(|| card.note_shortfall(0));
        Ok(self.answer.is_some())
    }

    fn waits_for_a_busy_gpu(&self) -> bool {
        match self.request.ordering {
            Ordering::Tensor(_) => true,
            Ordering::Synchronous => self.card.heap().with_deferred(Pool::has_pending),
            _ => false,
        }
    }

    fn may_take_graph_memory(&self) -> bool {
        match self.request.ordering {
            Ordering::StreamAffine(stream) => self.contexts.is_captured_affine(stream) == Ok(false),
            _ => false,
        }
    }
}
