//! The limit. It is enforced where memory is taken from the driver, against the context as last
//! measured, so a request that the pool has cached costs nothing more.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ebbtide_pool::GRANULE;
use ebbtide_settings::{Bytes, Size};

use crate::card::Card;
use crate::meter::Meter;
use crate::neighbours::{Claim, Share};
use crate::pager::Pager;
use crate::process::say;
use crate::sync::{Mutex, MutexGuard};
use crate::{Engine, Error, Shortage, TRIM_PATIENCE};

/// The value of `limit_bytes` where there is no limit.
pub const NO_LIMIT: u64 = u64::MAX;

/// The limit of cards that are not in use yet.
pub(crate) struct DefaultLimit {
    pub size: Mutex<Option<Size>>,
    /// Spares forwarded calls all of this, in a process that has never had a limit.
    ever_set: AtomicBool,
}

impl DefaultLimit {
    pub fn new(size: Option<Size>) -> Self {
        Self {
            size: Mutex::new(size),
            ever_set: AtomicBool::new(size.is_some()),
        }
    }

    pub fn note_limit(&self, is_set: bool) {
        self.ever_set.fetch_or(is_set, Ordering::Relaxed);
    }
}

pub(crate) struct Budget {
    /// The most that the process may have on the card, its context included.
    pub limit_bytes: AtomicU64,
    /// The most that may be held.
    pub capacity_bytes: AtomicU64,
    pub meter: Mutex<Meter>,
    /// The card's name among processes.
    pub uuid: OnceLock<String>,
    /// Where the process shares a limit. Its lock comes after every other.
    pub share: OnceLock<Mutex<Share>>,
    /// Whether the process was past its limit at the last look.
    over: AtomicBool,
}

impl Budget {
    pub fn new(limit_bytes: u64, capacity_bytes: u64) -> Self {
        Self {
            limit_bytes: limit_bytes.into(),
            capacity_bytes: capacity_bytes.into(),
            meter: Mutex::default(),
            uuid: OnceLock::new(),
            share: OnceLock::new(),
            over: false.into(),
        }
    }
}

/// Keeps everyone else from taking memory on the card until a forwarded request has been counted.
pub struct Promise<'e> {
    card: &'e Card,
    claim: Option<Claim<'e>>,
    _pager: MutexGuard<'e, Pager>,
}

impl Drop for Promise<'_> {
    /// The request may have failed, or cost less than was claimed.
    fn drop(&mut self) {
        self.claim = None;
        self.card.recount();
    }
}

/// These need the pager's lock, under which what is held cannot grow.
impl Card {
    pub(crate) fn limit_bytes(&self) -> Option<u64> {
        Some(self.budget.limit_bytes.load(Ordering::Relaxed)).filter(|&limit| limit != NO_LIMIT)
    }

    pub(crate) fn context_bytes(&self) -> u64 {
        let mut meter = self.budget.meter.lock();
        meter.measure(self);
        meter.context_bytes()
    }

    /// What the process has on the card.
    pub(crate) fn used_bytes(&self) -> u64 {
        // Read first, as in `own_room`.
        self.usage().held_bytes + self.context_bytes()
    }

    /// How much more may be taken from the driver, and the bound that says so.
    pub(crate) fn room(&self) -> (u64, u64) {
        let shared = self.recount().into_iter();
        (shared.map(|it| (it.left_bytes(), it.limit_bytes))).fold(self.own_room(), Ord::min)
    }

    /// The same, were the process alone under its limits.
    pub(crate) fn own_room(&self) -> (u64, u64) {
        // Read first: a block that the driver frees meanwhile must not drop out of both figures.
        let held = self.usage().held_bytes;
        let limit = self
            .limit_bytes()
            .map(|limit| (limit.saturating_sub(self.context_bytes()), limit));
        let capacity = self.budget.capacity_bytes.load(Ordering::Relaxed);
        let (most_held, bound) = limit
            .unwrap_or((NO_LIMIT, NO_LIMIT))
            .min((capacity, capacity));
        (most_held.saturating_sub(held), bound)
    }

    /// Takes the pager's lock itself.
    pub(crate) fn shortage(&self, asked_bytes: u64) -> Shortage {
        let _pager = self.pager.lock();
        let (room, bound) = self.room();
        let binding = (self.recount().into_iter()).find(|it| it.limit_bytes == bound);
        let usage = self.usage();
        let on_card = self
            .free_bytes()
            .unwrap_or(self.total_bytes.saturating_sub(usage.held_bytes));
        let limited = room < on_card;
        Shortage {
            card: self.index(),
            asked_bytes,
            free_bytes: room.min(on_card),
            total_bytes: if limited { bound } else { self.total_bytes },
            limited,
            siblings_bytes: (binding.filter(|_| limited)).map_or(0, |it| it.others.taken_bytes),
            live_bytes: usage.live_bytes,
            held_bytes: usage.held_bytes,
        }
    }
}

impl Engine {
    /// Whether any card has, or has had, a limit.
    #[inline]
    pub fn may_be_limited(&self) -> bool {
        self.default_limit.ever_set.load(Ordering::Relaxed)
    }

    /// Whether a card has a limit now. It measures nothing.
    pub fn has_limit(&self, card: usize) -> bool {
        self.may_be_limited() && self.card(card).is_ok_and(|it| it.limit_bytes().is_some())
    }

    /// Sets or lifts the limit of one card, or of all. Live memory past it stays, and the rest goes.
    /// It is the process's own, and those that it shares go on binding.
    pub fn set_limit(&self, card: Option<usize>, size: Option<Size>) -> Result<(), Error> {
        match card {
            Some(card) => _ = self.card(card)?,
            None if crate::process::is_fork() => return Err(Error::Stopped),
            None => *self.default_limit.size.lock() = size,
        }
        self.default_limit.note_limit(size.is_some());
        for each in self
            .device_cards()
            .filter(|each| card.is_none_or(|card| card == each.index()))
        {
            self.introduce(each);
            let bytes = size.map_or(NO_LIMIT, |size| size.of(each.total_bytes));
            let bytes = bytes.min(each.least_shared_limit());
            each.budget.limit_bytes.store(bytes, Ordering::Relaxed);
            if self.excess(each).is_some() {
                self.trim(Some(each.index()), TRIM_PATIENCE)?;
            }
        }
        Ok(())
    }

    /// Admits a request that is to go to the driver, which takes whole granules. `None` is a refusal.
    pub fn promise(&self, card: usize, bytes: u64) -> Result<Option<Promise<'_>>, Error> {
        let card = self.introduced(card)?;
        self.start_background();
        let pager = card.pager.lock();
        let taken = bytes.checked_next_multiple_of(GRANULE);
        let claim = (taken.filter(|&taken| taken <= card.room().0)).and_then(|it| card.claim(it));
        Ok(claim.map(|claim| Promise {
            card,
            claim: Some(claim),
            _pager: pager,
        }))
    }

    /// What the limit leaves, and the limit, where there is one. It counts no cache as free.
    pub fn under_limit(&self, card: usize) -> Option<(u64, u64)> {
        let card = self
            .introduced(card)
            .ok()
            .filter(|card| card.limit_bytes().is_some())?;
        let _pager = card.pager.lock();
        // An outer run's limit may leave the least, though an inner one is the lowest.
        let (room, bound) = card.room();
        Some((room, bound.min(card.limit_bytes()?)))
    }

    /// About the most that one request could get, counting the pool's own free pages.
    pub fn available(&self, card: usize) -> Result<u64, Error> {
        let stats = self.stats(card)?;
        let card = self.introduced(card)?;
        let free_bytes = self.in_a_context(card, || card.shortage(0).free_bytes);
        Ok(free_bytes / GRANULE * GRANULE + stats.cached_bytes + stats.pending_bytes)
    }

    /// What the process has on the card, and the limit, if that is passed.
    fn excess(&self, card: &Card) -> Option<(u64, u64)> {
        let limit = card.limit_bytes()?;
        let used = self.in_a_context(card, || {
            let _pager = card.pager.lock();
            card.used_bytes()
        });
        (used > limit).then_some((used, limit))
    }

    /// Modules, graphs and kernels' local memory grow unseen. Past the limit, that causes a trim.
    pub(crate) fn police_limit(&self, card: &Card) {
        self.settle_share(card);
        let excess = self.excess(card);
        let was_over = card.budget.over.swap(excess.is_some(), Ordering::Relaxed);
        let (who, whose, (used, limit)) = match (excess, card.take_overrun()) {
            (Some(own), _) => ("the process has", "its", own),
            (None, Some(shared)) => ("the run's processes have", "their", shared),
            (None, None) => return,
        };
        card.trim_owed.store(true, Ordering::Relaxed);
        if !was_over {
            static SAID: std::sync::Once = std::sync::Once::new();
            SAID.call_once(|| {
                say(format_args!(
                    "{who} {} on GPU {}, {} past {whose} limit of {}; giving back what is free",
                    Bytes(used),
                    card.index(),
                    Bytes(used.saturating_sub(limit)),
                    Bytes(limit)
                ))
            });
            (self.options.empty_caches)();
            if excess.is_none() {
                self.ask_siblings(card, 0, || !self.is_past_a_shared_limit(card));
            }
        }
    }

    fn is_past_a_shared_limit(&self, card: &Card) -> bool {
        (self.settle_share(card).iter()).any(|it| it.taken_bytes > it.limit_bytes)
    }
}
