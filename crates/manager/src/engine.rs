//! The process's cards, and what they have in common. The other modules add the engine's methods.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use ebbtide_cuda::sys::CUdevice;
use ebbtide_cuda::{Context, Driver};

use crate::budget::{DefaultLimit, NO_LIMIT};
use crate::card::Card;
use crate::contexts::Contexts;
use crate::driver_pools::ExplicitPools;
use crate::gate::{Gate, Pass};
use crate::giveback::Background;
use crate::lanes::SLOTS;
use crate::neighbours::Neighbourhood;
use crate::sync::Mutex;
use crate::{Error, Options, process};

/// How many cards one process can have pools on.
pub const MAX_CARDS: usize = 64;

/// The pools of one process.
pub struct Engine {
    pub(crate) driver: &'static Driver,
    pub(crate) options: Options,
    pub(crate) gate: Gate,
    pub(crate) contexts: Contexts,
    pub(crate) background: Background,
    pub(crate) this: Weak<Self>,
    pub(crate) default_limit: DefaultLimit,
    pub(crate) neighbourhood: OnceLock<Neighbourhood>,
    /// Held while a request spills, since all twins draw on one allowance.
    pub(crate) spilling: Mutex<()>,
    pub(crate) explicit_pools: ExplicitPools,
    /// Each card, and after it its twin for spilled blocks.
    cards: [OnceLock<Box<Card>>; 2 * MAX_CARDS],
    /// How many of those are, or come before one that is, in use.
    card_count: AtomicUsize,
    /// A guess at each stream's card. The card's own table has the last word.
    pub(crate) homes: [AtomicU8; SLOTS],
}

impl Engine {
    /// Makes no driver call, and starts no thread.
    pub fn new(driver: &'static Driver, options: Options) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            driver,
            options,
            gate: Gate::default(),
            contexts: Contexts::default(),
            background: Background::default(),
            this: this.clone(),
            default_limit: DefaultLimit::new(options.limit),
            neighbourhood: OnceLock::new(),
            spilling: Mutex::new(()),
            explicit_pools: ExplicitPools::default(),
            cards: std::array::from_fn(|_| OnceLock::new()),
            card_count: AtomicUsize::new(0),
            homes: std::array::from_fn(|_| AtomicU8::new(0)),
        })
    }

    /// The driver that it calls.
    #[inline]
    pub fn driver(&self) -> &'static Driver {
        self.driver
    }

    /// The calling thread's context and its card.
    pub fn current(&self) -> Result<(Context, usize), Error> {
        if !process::is_running() {
            return Err(Error::Stopped);
        }
        let context = self.driver.current_context().ok_or(Error::NoContext)?;
        Ok((context, self.contexts.note(self.driver, context)? as usize))
    }

    /// The right to fence, unless a capture is under way or the process is ending.
    pub(crate) fn pass(&self) -> Option<Pass<'_>> {
        process::is_running().then(|| self.gate.pass()).flatten()
    }

    /// Frees for anyone what the streams have finished with, and drops lanes that are of no more use.
    pub(crate) fn settle_lanes(&self, card: &Card) {
        if let Some(pass) = self.pass() {
            let _relaxed = self.driver.relax();
            for lane in card.pending_lanes(None) {
                lane.settle(card, &pass);
            }
            card.sweep_lanes(&pass);
        }
    }

    #[inline]
    pub(crate) fn card_in_use(&self, index: usize) -> Option<&Card> {
        self.cards
            .get(index.checked_mul(2)?)?
            .get()
            .map(|card| &**card)
    }

    /// Twins too.
    #[inline]
    pub(crate) fn cards_in_use(&self) -> impl Iterator<Item = &Card> {
        let slots = &self.cards[..self.card_count.load(Ordering::Acquire)];
        slots
            .iter()
            .filter_map(|slot| slot.get().map(|card| &**card))
    }

    /// A card and its twin, where they are in use.
    pub(crate) fn card_and_twin(&self, index: usize) -> impl Iterator<Item = &Card> {
        self.cards_in_use()
            .filter(move |card| card.index() == index)
    }

    pub(crate) fn device_cards(&self) -> impl Iterator<Item = &Card> {
        self.cards_in_use().filter(|card| !card.is_twin())
    }

    pub(crate) fn twin_in_use(&self, card: &Card) -> Option<&Card> {
        self.cards[2 * card.index() + 1].get().map(|twin| &**twin)
    }

    pub(crate) fn twin(&self, card: &Card, most_bytes: u64) -> &Card {
        // The card's pager keeps its peers from changing until the twin is there to be told.
        let _pager = card.pager.lock();
        self.twin_in_use(card)
            .unwrap_or_else(|| self.put(2 * card.index() + 1, card.twin(most_bytes)))
    }

    fn put(&self, slot: usize, card: Card) -> &Card {
        self.card_count.fetch_max(slot + 1, Ordering::Release);
        self.cards[slot].get_or_init(|| Box::new(card))
    }

    /// Takes a card into use, if it is not yet.
    pub(crate) fn card(&self, index: usize) -> Result<&Card, Error> {
        if process::is_fork() {
            return Err(Error::Stopped);
        }
        if let Some(card) = self.card_in_use(index) {
            return Ok(card);
        }
        let count = self.driver.device_count()?.min(MAX_CARDS);
        if index >= count {
            return Err(Error::NoSuchCard { card: index, count });
        }
        process::watch();
        let mut card = Card::new(self.driver, index as CUdevice, &self.options)?;
        card.explicit_pools = self.explicit_pools.clone();
        // Locked until the card is in place, so that it misses no change.
        let limit = self.default_limit.size.lock();
        let limit_bytes = limit.map_or(NO_LIMIT, |size| size.of(card.total_bytes));
        card.budget
            .limit_bytes
            .store(limit_bytes, Ordering::Relaxed);
        Ok(self.put(2 * index, card))
    }

    /// The card or twin whose range has `address`, and the offset in it.
    #[inline]
    pub(crate) fn owner_of(&self, address: u64) -> Result<(&Card, u64), Error> {
        if process::is_fork() {
            return Err(Error::Stopped);
        }
        let owner = self
            .cards_in_use()
            .find_map(|card| Some((card, card.range.get()?.offset_of(address)?)));
        owner.ok_or(Error::Foreign(address))
    }
}
