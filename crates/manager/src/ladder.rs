//! What is tried, in order, for a request that no free range serves: frees that have finished on
//! other streams, then more pages, and when those are refused, the ladder.

use std::cmp::Reverse;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use ebbtide_cuda::{Context, Reservation, Stream};
use ebbtide_pool::{Growth, Pool, Request};

use crate::card::Card;
use crate::lane::Lane;
use crate::pager::Refusal;
use crate::{Engine, Error, Shortage, Sight, process};

/// How long a request waits for the GPU to finish with pending memory before it fails.
pub const LADDER_PATIENCE: Duration = Duration::from_secs(10);
/// How long a trim waits for the GPU before it leaves the rest to the background thread.
pub const TRIM_PATIENCE: Duration = Duration::from_secs(5);

/// The lane and the stream of a stream-ordered request.
type Order<'l> = Option<(&'l Lane, Stream)>;

/// Paces a polling loop.
struct Waiting {
    deadline: Instant,
    pause: Duration,
}

impl Waiting {
    fn new(patience: Duration) -> Self {
        Self {
            deadline: Instant::now() + patience,
            pause: Duration::from_micros(20),
        }
    }

    /// Sleeps a little, or says that it is time to give up.
    fn goes_on(&mut self, engine: &Engine) -> bool {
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
    /// Serves a request from `context`, and returns its address.
    pub(crate) fn find_room(
        &self,
        card: &Card,
        context: Context,
        bytes: u64,
        order: Order<'_>,
    ) -> Result<u64, Error> {
        assert!(bytes > 0, "callers answer empty requests themselves");
        let range = card.reserve()?;
        let request = Request {
            bytes,
            lane: order.map(|(lane, _)| lane.id),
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
            .ok_or_else(|| Error::OutOfMemory(Box::new(shortage(card, bytes))))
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
                let due = self.options.sight == Sight::Hooked
                    && card.with_pool(|pool| pool.has_pending(card.unordered));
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
        order: Order<'_>,
    ) -> Result<Option<u64>, Error> {
        match card.pager.lock().serve(card, range, request, Growth::Ample) {
            Ok(offset) => return Ok(Some(offset)),
            Err(Refusal::Driver(error)) => return Err(error.into()),
            Err(Refusal::Short { .. }) => {}
        }
        // Rung 1: pending frees. Free pages need no rung here, since a plan moves them.
        let mut waiting = Waiting::new(LADDER_PATIENCE);
        while could_fit(&shortage(card, request.bytes)) {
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
        order: Order<'_>,
    ) -> Result<u64, Refusal> {
        // Held throughout, so that two short threads do not take from each other for ever.
        let mut pager = card.pager.lock();
        self.settle_lanes(card);
        let mut served = pager.serve(card, range, request, Growth::Least);
        let Some((heir, stream)) = order else {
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

    /// Climbs the ladder for a request that the driver has refused: `retry` says whether it has now
    /// been answered. `bytes` is its size, or 0 if that is unknown.
    pub fn make_room(&self, card: usize, bytes: u64, mut retry: impl FnMut() -> bool) {
        let Some(card) = self
            .card_in_use(card)
            .filter(|card| card.range.get().is_some() && process::is_running())
        else {
            return;
        };
        // First what needs no waiting, then the pending frees too. The background thread may have
        // released pages since the refusal, so a retry is due even if a trim finds nothing.
        for patience in [Duration::ZERO, LADDER_PATIENCE] {
            if !could_fit(&shortage(card, bytes)) {
                return;
            }
            let _ = self.trim_card(card, 0, patience);
            if retry() {
                return;
            }
        }
    }

    /// Releases every free page of one card, or of all, and returns how much that was. It waits for
    /// the GPU for at most `patience`.
    pub fn trim(&self, card: Option<usize>, patience: Duration) -> Result<u64, Error> {
        if !process::is_running() {
            return Err(Error::Stopped);
        }
        self.notice_resets();
        let deadline = Instant::now() + patience;
        let cards = self
            .cards_in_use()
            .filter(|each| card.is_none_or(|card| card == each.index()));
        cards
            .map(|card| self.trim_card(card, 0, deadline.saturating_duration_since(Instant::now())))
            .sum()
    }

    /// Releases a card's free pages down to `keep_bytes` reserved, without waiting for the GPU.
    pub fn trim_to(&self, card: usize, keep_bytes: u64) {
        if let Some(card) = self.card_in_use(card).filter(|_| process::is_running()) {
            let _ = self.trim_card(card, keep_bytes, Duration::ZERO);
        }
    }

    fn trim_card(&self, card: &Card, keep_bytes: u64, patience: Duration) -> Result<u64, Error> {
        let _relaxed = self.driver.relax();
        let wanted = card.with_pool(|pool| pool.now());
        let mut waiting = Waiting::new(patience);
        while card
            .with_pool(|pool| pool.fenced() < wanted && (pool.may_release() || pool.has_retired()))
        {
            let idle = self
                .pass()
                .map(|pass| self.advance_round_or_wait(card, &pass))
                .transpose()?;
            if idle != Some(true) && !waiting.goes_on(self) {
                card.trim_owed.fetch_or(keep_bytes == 0, Ordering::Relaxed);
                break;
            }
        }
        Ok(card.release(
            wanted.max(card.with_pool(|pool| pool.fenced())),
            keep_bytes,
            process::is_running,
        ))
    }
}

fn shortage(card: &Card, asked_bytes: u64) -> Shortage {
    // Under the pager, what is held and what is free cannot change between the two readings.
    let _pager = card.pager.lock();
    let usage = card.with_pool(|pool| pool.usage());
    let on_card = card
        .free_bytes()
        .unwrap_or(card.total_bytes.saturating_sub(usage.held_bytes));
    let limit = card
        .limit_bytes
        .filter(|limit| limit.saturating_sub(usage.held_bytes) < on_card);
    Shortage {
        card: card.index(),
        asked_bytes,
        free_bytes: limit.map_or(on_card, |limit| limit.saturating_sub(usage.held_bytes)),
        total_bytes: limit.unwrap_or(card.total_bytes),
        limited: limit.is_some(),
        live_bytes: usage.live_bytes,
        held_bytes: usage.held_bytes,
    }
}

/// A request that would not fit even with all free memory in hand fails at once, and disturbs no one.
fn could_fit(shortage: &Shortage) -> bool {
    shortage.asked_bytes <= shortage.free_bytes + (shortage.held_bytes - shortage.live_bytes)
}
