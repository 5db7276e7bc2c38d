//! The limit. It is enforced where memory is taken from the driver, against the context as last
//! measured, so a request that the pool has cached costs nothing more.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ebbtide_pool::GRANULE;
use ebbtide_settings::{Bytes, Size};
use parking_lot::{Mutex, MutexGuard};

use crate::card::Card;
use crate::meter::Meter;
use crate::pager::Pager;
use crate::process::say;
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
}

pub(crate) struct Budget {
    /// The most that the process may have on the card, its context included.
    pub limit_bytes: AtomicU64,
    /// The most that may be held.
    pub capacity_bytes: AtomicU64,
    pub meter: Mutex<Meter>,
    over: AtomicBool,
}

impl Budget {
    pub fn new(limit_bytes: u64, capacity_bytes: u64) -> Self {
        Self {
            limit_bytes: limit_bytes.into(),
            capacity_bytes: capacity_bytes.into(),
            meter: Mutex::default(),
            over: false.into(),
        }
    }
}

/// Keeps everyone else from taking memory on the card until a forwarded request has been counted.
pub struct Promise<'e>(#[expect(dead_code, reason = "held for its drop")] MutexGuard<'e, Pager>);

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

    /// How much more may be taken from the driver, and the bound that says so.
    pub(crate) fn room(&self) -> (u64, u64) {
        // Read first: a block that the driver frees meanwhile must not drop out of both figures.
        let held = self.with_pool(|pool| pool.usage().held_bytes);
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
        let usage = self.with_pool(|pool| pool.usage());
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

    /// Sets or lifts the limit of one card, or of all. Live memory past it stays, and the rest goes.
    pub fn set_limit(&self, card: Option<usize>, size: Option<Size>) -> Result<(), Error> {
        match card {
            Some(card) => _ = self.card(card)?,
            None if crate::process::is_fork() => return Err(Error::Stopped),
            None => *self.default_limit.size.lock() = size,
        }
        self.default_limit
            .ever_set
            .fetch_or(size.is_some(), Ordering::Relaxed);
        for each in self
            .device_cards()
            .filter(|each| card.is_none_or(|card| card == each.index()))
        {
            let bytes = size.map_or(NO_LIMIT, |size| size.of(each.total_bytes));
            each.budget.limit_bytes.store(bytes, Ordering::Relaxed);
            if self.excess(each).is_some() {
                self.trim(Some(each.index()), TRIM_PATIENCE)?;
            }
        }
        Ok(())
    }

    /// Admits a request that is to go to the driver, which takes whole granules. `None` is a refusal.
    pub fn promise(&self, card: usize, bytes: u64) -> Result<Option<Promise<'_>>, Error> {
        let card = self.card(card)?;
        self.start_background();
        let pager = card.pager.lock();
        let taken = bytes.checked_next_multiple_of(GRANULE);
        Ok(taken
            .is_some_and(|taken| taken <= card.room().0)
            .then(|| Promise(pager)))
    }

    /// What the limit leaves, and the limit, where there is one. It counts no cache as free.
    pub fn under_limit(&self, card: usize) -> Option<(u64, u64)> {
        let card = self
            .card(card)
            .ok()
            .filter(|card| card.limit_bytes().is_some())?;
        let _pager = card.pager.lock();
        Some(card.room())
    }

    /// About the most that one request could get, counting the pool's own free pages.
    pub fn available(&self, card: usize) -> Result<u64, Error> {
        let stats = self.stats(card)?;
        let card = self.card(card)?;
        let free_bytes = self.in_a_context(card, || card.shortage(0).free_bytes);
        Ok(free_bytes / GRANULE * GRANULE + stats.cached_bytes + stats.pending_bytes)
    }

    /// What the process has on the card, and the limit, if that is passed.
    fn excess(&self, card: &Card) -> Option<(u64, u64)> {
        let limit = card.limit_bytes()?;
        let used = self.in_a_context(card, || {
            let _pager = card.pager.lock();
            card.context_bytes() + card.with_pool(|pool| pool.usage().held_bytes)
        });
        (used > limit).then_some((used, limit))
    }

    /// Modules, graphs and kernels' local memory grow unseen. Past the limit, that causes a trim.
    pub(crate) fn police_limit(&self, card: &Card) {
        let excess = self.excess(card);
        let was_over = card.budget.over.swap(excess.is_some(), Ordering::Relaxed);
        let Some((used, limit)) = excess else { return };
        card.trim_owed.store(true, Ordering::Relaxed);
        if !was_over {
            static SAID: std::sync::Once = std::sync::Once::new();
            SAID.call_once(|| {
                say(format_args!(
                    "the process has {} on GPU {}, past its limit of {}; giving back what is free",
                    Bytes(used),
                    card.index(),
                    Bytes(limit)
                ))
            });
            (self.options.empty_caches)();
        }
    }
}
