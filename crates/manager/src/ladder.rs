//! What is tried, in order, for a request that no free range serves: frees that have finished on
//! other streams, then more pages, and when those are refused, the ladder.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_cuda::{Context, Reservation, Stream};
use ebbtide_pool::{Growth, Pool, Request};

use crate::card::Card;
use crate::lane::Lane;
use crate::pager::Refusal;
use crate::sync::thread;
use crate::{Engine, Error, Shortage, Sight, process};

/// How long a request waits for the GPU to finish with pending memory before it fails.
pub const LADDER_PATIENCE: Duration = Duration::from_secs(10);

/// How long it waits where another has lately waited that long in vain.
const SECOND_PATIENCE: Duration = Duration::from_millis(100);

/// The lane of a request, and its stream if that may be made to wait for another.
type Order = Option<(Arc<Lane>, Option<Stream>)>;

/// Which of the later rungs are climbed, after the pool has done what it can alone.
#[derive(Clone, Copy, Debug)]
pub struct Rungs {
    /// Emptying the frameworks' caches.
    pub caches: bool,
    /// Asking the neighbours, and then host memory.
    pub spill: bool,
}

impl Rungs {
    /// The whole ladder.
    pub const ALL: Self = Self {
        caches: true,
        spill: true,
    };
}

/// Paces a polling loop.
pub(crate) struct Waiting {
    deadline: Instant,
    pause: Duration,
}

impl Waiting {
    pub fn new(patience: Duration) -> Self {
        Self {
            deadline: Instant::now() + patience,
            pause: Duration::from_micros(20),
        }
    }

    /// Sleeps a little, or says that it is time to give up.
    pub fn goes_on(&mut self, engine: &Engine) -> bool {
        let hopeful = Instant::now() < self.deadline
            && process::is_running()
            && !engine.gate.is_capturing_here();
        if hopeful {
            thread::sleep(self.pause);
            self.pause = (self.pause * 2).min(Duration::from_millis(1));
        }
        hopeful
    }
}

impl Engine {
    /// Serves a request from `context`, and returns its address. `order` finds its lane in a pool.
    pub(crate) fn climb(
        &self,
        card: &Card,
        context: Context,
        bytes: u64,
        rungs: Rungs,
        order: impl Fn(&Card) -> Result<Order, Error>,
    ) -> Result<u64, Error> {
        let attempt = |card: &Card| self.find_room(card, context, bytes, &order(card)?);
        self.note_use(card);
        let mut outcome = attempt(card);
        let short = |outcome: &Result<u64, Error>| matches!(outcome, Err(Error::OutOfMemory(_)));
        if short(&outcome) {
            let (_entered, _climbing) = (self.driver.enter(context)?, self.climbing());
            let emptied =
                rungs.caches && self.could_ever_fit(card, bytes) && (self.options.empty_caches)();
            let relaxed = self.driver.relax();
            let trimmed = bytes <= card.total_bytes
                && self
                    .trim_driver_pools(card, &mut Waiting::new(LADDER_PATIENCE))
                    .is_ok_and(|bytes| bytes > 0);
            drop(relaxed);
            if emptied || trimmed {
                outcome = attempt(card);
            }
            if short(&outcome) && rungs.spill {
                self.ask_neighbours(card, bytes, || {
                    outcome = attempt(card);
                    !short(&outcome)
                });
            }
        }
        if short(&outcome) && rungs.spill {
            return self.spill(card, attempt).map_or(outcome, Ok);
        }
        outcome
    }

    /// What one pool can do alone.
    fn find_room(
        &self,
        card: &Card,
        context: Context,
        bytes: u64,
        order: &Order,
    ) -> Result<u64, Error> {
        assert!(bytes > 0, "callers answer empty requests themselves");
        let range = card.reserve()?;
        let request = Request {
            bytes,
            lane: order.as_ref().map(|(lane, _)| lane.id),
        };
        let possible = bytes <= card.total_bytes;
        if let Some(offset) = possible.then(|| card.place(request)).flatten() {
            return Ok(range.base() + offset);
        }

        let _relaxed = self.driver.relax();
        // Only a current context can say how much is free.
        let _entered = self.driver.enter(context)?;
        let mut offset = None;
        if possible {
            self.start_background();
            offset = match self.reuse_finished(card, request) {
                Some(offset) => Some(offset),
                None => self.grow(card, range, request, order)?,
            };
        }
        offset
            .map(|offset| range.base() + offset)
            .ok_or_else(|| Error::OutOfMemory(Box::new(card.shortage(bytes))))
    }

    /// Polls the other streams. Making one stream wait for another would tie together work that the
    /// program left free, so that is kept for when memory is short.
    fn reuse_finished(&self, card: &Card, request: Request) -> Option<u64> {
        if card.with_pool(|pool| pool.prefers_growth(request)) {
            return None;
        }
        let pass = self.pass()?;
        let lanes = card.pending_lanes(request.lane);
        let offset = lanes
            .iter()
            .filter(|lane| lane.settle(card, &pass))
            .find_map(|_| card.place(request))
            .or_else(|| {
                // Unhooked, a round could invalidate a capture, but so would the plain free that a
                // request with no lane stands in for.
                let allowed = self.options.sight == Sight::Hooked || request.lane.is_none();
                let due = allowed
                    && (lanes.iter().any(|lane| lane.is_loose())
                        || card.with_pool(|pool| pool.has_pending(card.unordered)));
                due.then(|| self.advance_round(card, &pass))?.ok()?;
                card.place(request)
            })?;
        card.with_pool(Pool::note_borrow);
        Some(offset)
    }

    fn grow(
        &self,
        card: &Card,
        range: &Reservation,
        request: Request,
        order: &Order,
    ) -> Result<Option<u64>, Error> {
        match card.pager.lock().serve(card, range, request, Growth::Ample) {
            Ok(offset) => return Ok(Some(offset)),
            Err(Refusal::Driver(error)) => return Err(error.into()),
            Err(Refusal::Short { .. }) => {}
        }
        // Rung 1: pending frees. Free pages need no rung here, since a plan moves them.
        // A request comes back here after each later rung, and does not sit out the same wait again.
        let tired = card
            .gave_up_at
            .lock()
            .is_some_and(|at| at.elapsed() < LADDER_PATIENCE);
        let mut waiting = Waiting::new(if tired {
            SECOND_PATIENCE
        } else {
            LADDER_PATIENCE
        });
        while could_fit(&card.shortage(request.bytes), 0) {
            match self.take_pending(card, range, request, order) {
                Ok(offset) => return Ok(Some(offset)),
                Err(Refusal::Driver(error)) => return Err(error.into()),
                Err(Refusal::Short { hopeful: false }) => break,
                Err(Refusal::Short { hopeful: true }) => {}
            }
            if let Some(pass) = self.pass() {
                self.advance_round_or_wait(card, &pass)?;
            }
            card.pager.lock().unmap_retired(card, range, usize::MAX)?;
            if !waiting.goes_on(self) {
                if !tired && Instant::now() >= waiting.deadline {
                    *card.gave_up_at.lock() = Some(Instant::now());
                }
                break;
            }
        }
        Ok(None)
    }

    /// Tries with what has finished, and then, for a request on a stream, with each other stream's
    /// pending memory in turn: the stream waits for it, as the driver's own pool would make it.
    fn take_pending(
        &self,
        card: &Card,
        range: &Reservation,
        request: Request,
        order: &Order,
    ) -> Result<u64, Refusal> {
        // Held throughout, so that two short threads do not take from each other for ever.
        let mut pager = card.pager.lock();
        self.settle_lanes(card);
        let mut served = pager.serve(card, range, request, Growth::Least);
        let &Some((ref heir, Some(stream))) = order else {
            return served;
        };
        // The fullest first, so that the stream waits for as few others as can be.
        let pending_bytes = |lane: &Lane| card.with_pool(|pool| pool.pending_bytes_on(lane.id));
        let mut lanes = card.pending_lanes(request.lane);

        lanes.sort_by_cached_key(|lane| Reverse(pending_bytes(lane)));
        for lane in lanes {
            if !matches!(served, Err(Refusal::Short { .. })) {
                break;
            }
            if self
                .pass()
                .is_some_and(|pass| lane.bequeath(card, heir, stream, &pass))
            {
                served = pager.serve(card, range, request, Growth::Least);
            }
        }
        served
    }

    /// Climbs the ladder for a request that the driver or the limit has refused: `retry` says whether
    /// it has now been answered. `bytes` is its size, or 0 if that is unknown.
    pub fn make_room(&self, card: usize, bytes: u64, mut retry: impl FnMut() -> bool) {
        let Some(card) = process::is_running()
            .then(|| self.introduced(card).ok())
            .flatten()
        else {
            return;
        };
        let _climbing = self.climbing();
        let mut trim_and_retry = |waiting: &mut Waiting| {
            let relaxed = self.driver.relax();
            let _ = self.trim_all_of(card, waiting);
            drop(relaxed);
            // The background thread may have released pages since the refusal, so a retry is due
            // even if the trim has found nothing.
            retry()
        };
        let own = |card: &Card| could_fit(&card.shortage(bytes), card.driver_cached_bytes());
        // First what needs no waiting, then the pending frees too.
        let mut waited = false;
        let answered = [Duration::ZERO, LADDER_PATIENCE]
            .into_iter()
            .any(|patience| {
                waited = own(card);
                waited && trim_and_retry(&mut Waiting::new(patience))
            })
            || (self.could_ever_fit(card, bytes)
                && (self.options.empty_caches)()
                && trim_and_retry(&mut Waiting::new(LADDER_PATIENCE)));
        if !answered {
            // Our own free pages may be needed on top of theirs.
            let mut waiting = Waiting::new(if waited {
                Duration::ZERO
            } else {
                LADDER_PATIENCE
            });
            self.ask_neighbours(card, bytes, || trim_and_retry(&mut waiting));
        }
    }

    /// A request that could never fit fails at once, and disturbs no one. For all that we know,
    /// whatever the driver serves is in some framework's cache.
    fn could_ever_fit(&self, card: &Card, bytes: u64) -> bool {
        let forwarded_bytes = card.usage().forwarded_bytes;
        could_fit(&card.shortage(bytes), forwarded_bytes)
            || self.could_fit_with_neighbours(card, bytes, forwarded_bytes)
    }
}

/// Whether a request would fit with all of the pool's free memory in hand, and `more_bytes`.
fn could_fit(shortage: &Shortage, more_bytes: u64) -> bool {
    shortage.asked_bytes
        <= shortage.free_bytes + (shortage.held_bytes - shortage.live_bytes) + more_bytes
}
