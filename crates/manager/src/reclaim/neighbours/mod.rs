//! The user's other processes on a card: what we ask of them, and how we answer them.

mod asking;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use ebbtide_control::protocol::{Offer, Trimmed};
use ebbtide_os::process::{self, say};
use ebbtide_settings::Bytes;

use self::asking::{MARGIN_BYTES, Want};
use crate::card::{Card, Cards};
use crate::contexts::{Contexts, Deadline};
use crate::error::Error;
use crate::limits::Claim;
use crate::moving::{Mover, Wait};
use crate::options::{Demand, Frameworks, Options};
use crate::sync::Mutex;

/// An idle process's GPU work has finished, so it need not wait longer than this to be sure.
const IDLE_TIMEOUT: Duration = Duration::from_millis(500);

/// The user's other managed processes.
pub struct Neighbours {
    contexts: Arc<Contexts>,
    cards: Arc<Cards>,
    frameworks: &'static dyn Frameworks,
    mover: Arc<Mover>,
    may_ask: bool,
    /// Whether this process is idle, as of the background thread's last look.
    idle: AtomicBool,
    /// How many of our own threads are in the reclaim sequence.
    short: AtomicUsize,
    timed_out_at: Mutex<Option<Instant>>,
}

/// Marks the process as short of memory itself.
pub(super) struct Short<'n>(&'n AtomicUsize);

impl Drop for Short<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Neighbours {
    pub(super) fn new(
        contexts: Arc<Contexts>,
        cards: Arc<Cards>,
        mover: Arc<Mover>,
        options: &Options,
    ) -> Self {
        Self {
            contexts,
            cards,
            frameworks: options.frameworks,
            mover,
            idle: AtomicBool::new(false),
            may_ask: options.asks_neighbours,
            short: AtomicUsize::new(0),
            timed_out_at: Mutex::new(None),
        }
    }

    pub(super) fn mark_short(&self) -> Short<'_> {
        self.short.fetch_add(1, Ordering::SeqCst);
        Short(&self.short)
    }

    /// A thread that is short may hold the lock that emptying a cache needs, while it waits for the
    /// very process that asks. Its own reclaim empties the caches anyway.
    pub(crate) fn is_short(&self) -> bool {
        self.short.load(Ordering::SeqCst) > 0
    }

    pub(super) fn set_idle(&self, is_idle: bool) {
        self.idle.store(is_idle, Ordering::Relaxed);
    }

    fn is_busy(&self) -> bool {
        !self.idle.load(Ordering::Relaxed) || self.is_short()
    }

    fn may_ask(&self) -> bool {
        self.may_ask && process::is_running()
    }

    /// Asks for room for `bytes`, or an unknown amount if 0, until `retry` says that there is.
    pub(super) fn ask(&self, card: &Card, bytes: u64, retry: impl FnMut() -> bool) -> bool {
        let (uuid, wants) = (card.device().uuid(), || wants(card, bytes, 0));
        self.may_ask() && asking::ask(uuid, &self.timed_out_at, wants, retry)
    }

    /// The same of those who share a limit, for memory that the driver has not been asked for. A
    /// context cannot spill, so even a busy one makes way.
    pub(super) fn ask_siblings(
        &self,
        card: &Card,
        bytes: u64,
        retry: impl FnMut() -> bool,
    ) -> bool {
        let wants = || {
            let wants = card.budget().publish().into_iter().map(|standing| Want {
                missing_bytes: bytes.saturating_sub(standing.left_bytes()),
                from: Some(standing.others.pids),
                even_if_busy: true,
            });
            Some(wants.collect())
        };
        self.may_ask() && asking::ask(card.device().uuid(), &self.timed_out_at, wants, retry)
    }

    /// Whether their free memory and `more_bytes` of our own could together be enough.
    pub(super) fn could_help(&self, card: &Card, bytes: u64, more_bytes: u64) -> bool {
        let wants = || wants(card, bytes, more_bytes);
        self.may_ask() && asking::sufficient_offers(card.device().uuid(), wants).is_some()
    }

    /// Claims room under the shared limits for the process's first context on a card. `None`, which
    /// is explained on standard error, means that the others have left none, even when asked.
    pub(crate) fn admit_context<'c>(&self, card: &'c Card) -> Option<Claim<'c>> {
        // A context's size is known only afterwards. It goes with the number of multiprocessors, which
        // goes roughly with the card's memory: 526 MiB on an H100 or an H200.
        let (budget, bytes) = (
            card.budget(),
            (card.device().total_bytes() / 64).min(640 << 20),
        );
        let mut claim = budget.claim_context(bytes);
        if claim.is_none() {
            self.ask_siblings(card, bytes.min(budget.limit_bytes()), || {
                claim = budget.claim_context(bytes);
                claim.is_some()
            });
        }
        let standings = claim.is_none().then(|| budget.publish());
        if let Some(tightest) = standings.iter().flatten().min_by_key(|it| it.left_bytes()) {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                say(format_args!(
                    "no room for a context on GPU {}: it takes about {}, and the run's other \
                     processes have {} of their limit of {}; start fewer at once, or raise --limit",
                    card.device().index(),
                    Bytes(bytes),
                    Bytes(tightest.others.taken_bytes),
                    Bytes(tightest.limit_bytes),
                ))
            });
        }
        claim
    }

    /// The most that [`Self::give`] and [`Self::make_way`] could release on a card.
    pub fn offer(&self, uuid: &str) -> Result<Offer, Error> {
        self.cards.finish_deferred_frees();
        let offer = |card: &Card| {
            card.budget().publish();
            let (usage, may_release) = {
                // Pages on their way out are then either still here, or already free on the card.
                let _locked = card.budget().lock();
                card.heap().with_pool(|it| (it.usage(), it.may_release()))
            };
            let driver_bytes =
                (self.contexts).outside_captures(|| card.device().pools().cached_bytes());
            let pool_bytes = may_release.then(|| usage.held_bytes - usage.live_bytes);
            // A framework's cache is made of blocks that no stream orders.
            let caches_bytes =
                (self.frameworks.exist()).then(|| usage.live_bytes - usage.ordered_bytes);
            Offer {
                pools_bytes: pool_bytes.unwrap_or(0) + driver_bytes.unwrap_or(0),
                caches_bytes: caches_bytes.unwrap_or(0),
                movable_bytes: self.mover.evictable_bytes(card),
                busy: self.is_busy(),
                short: self.is_short(),
            }
        };
        let card = self.cards.iter().find(|card| card.device().uuid() == uuid);
        process::in_background(|| card.map(offer).unwrap_or_default()).ok_or(Error::Stopped)
    }

    /// Gives back what is free on one card, or on all, with the frameworks' `caches` or without.
    pub fn give(
        &self,
        uuid: Option<&str>,
        caches: bool,
        timeout: Duration,
    ) -> Result<Trimmed, Error> {
        self.cards.finish_deferred_frees();
        let named = |card: &&Card| uuid.is_none_or(|uuid| uuid == card.device().uuid());
        let cards: Vec<_> = self.cards.iter().filter(named).collect();
        let forwarded_bytes = || -> u64 { cards.iter().map(|it| it.usage().forwarded_bytes).sum() };
        let before = forwarded_bytes();
        // Not `in_background`, since exit need not wait for Python.
        let emptied = caches
            && !cards.is_empty()
            && !self.is_short()
            && self.frameworks.give_back(Demand::Caches);
        let mut trimmed = Trimmed::default();
        if emptied {
            trimmed.released_bytes = before.saturating_sub(forwarded_bytes());
        }
        let mut deadline = Deadline::after(timeout);
        for card in cards {
            let trim = process::in_background(|| card.trim(&mut deadline));
            trimmed.released_bytes += trim.ok_or(Error::Stopped)??;
            if card.is_trim_owed() {
                trimmed.pending_bytes += card.heap().with_pool(|pool| pool.pending_bytes());
            }
        }
        Ok(trimmed)
    }

    /// Frees `bytes` of one card, or of each, by moving the coldest live pages to the host. Only a
    /// process that may spill does, and only while it is idle, unless asked `even_if_busy`.
    pub fn make_way(&self, uuid: Option<&str>, bytes: u64, even_if_busy: bool) -> Trimmed {
        let named = |card: &&Card| uuid.is_none_or(|uuid| uuid == card.device().uuid());
        let make_way = |card| {
            let mut deadline = Deadline::after(IDLE_TIMEOUT);
            let wait = match even_if_busy {
                true => Wait::Briefly,
                false => Wait::Until(&mut deadline),
            };
            process::in_background(|| self.mover.make_way(card, bytes, wait))
        };
        let cards = (self.cards.iter().filter(named)).filter(|_| even_if_busy || !self.is_busy());
        Trimmed {
            released_bytes: cards.filter_map(make_way).sum(),
            ..Trimmed::default()
        }
    }
}

/// The bounds that may be why `bytes`, or an unknown amount if 0, was refused. Our own pools' free
/// memory counts as room, and so does `more_bytes`. `None` means that no neighbour could help.
fn wants(card: &Card, bytes: u64, more_bytes: u64) -> Option<Vec<Want>> {
    if bytes > card.device().total_bytes() {
        return None;
    }
    let (own_room, standings, free_bytes) =
        (card.budget()).measured(|it| (it.own_room().0, it.recount(), card.device().free_bytes()));
    let (usage, cached_bytes) = (card.heap()).with_pool(|pool| (pool.usage(), pool.cached_bytes()));
    let spare_bytes =
        usage.held_bytes - usage.live_bytes + card.device().pools().cached_bytes() + more_bytes;
    let missing = |left_bytes: u64| bytes.saturating_sub(left_bytes.saturating_add(spare_bytes));
    if missing(own_room) > 0 {
        return None;
    }
    let is_close = |left_bytes: u64| left_bytes.saturating_add(cached_bytes) < bytes + MARGIN_BYTES;
    // No limit refuses a request of unknown size.
    let limits = (standings.into_iter()).filter(|it| bytes > 0 && is_close(it.left_bytes()));
    let limits = limits.map(|standing| Want {
        missing_bytes: missing(standing.left_bytes()),
        from: Some(standing.others.pids),
        even_if_busy: false,
    });
    let whole_card = (bytes == 0 || free_bytes.is_none_or(is_close)).then(|| Want {
        missing_bytes: free_bytes.map_or(0, missing),
        from: None,
        even_if_busy: false,
    });
    Some(limits.chain(whole_card).collect())
}
