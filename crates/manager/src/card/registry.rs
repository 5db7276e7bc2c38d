//! The cards that the process has used.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use ebbtide_cuda::Context;
use ebbtide_cuda::sys::CUdevice;
use ebbtide_os::process;
use ebbtide_settings::{SharedLimit, Size};

use super::Card;
use crate::contexts::Contexts;
use crate::error::Error;
use crate::exports::Exports;
use crate::options::Options;
use crate::paging::HostAllowance;
use crate::streams::Heap;
use crate::sync::Mutex;

/// How many cards one process can have pools on.
pub const MAX_CARDS: usize = 64;

/// The limits of a card that is opened from now on.
struct Defaults {
    limit: Option<Size>,
    shared: Option<SharedLimit>,
}

/// The cards that the process has used. Each is opened at its first use.
#[repr(C, align(64))]
pub struct Cards {
    /// How many of `cards` are, or come before one that is, open.
    count: AtomicUsize,
    /// Each with its heap, which the fast path then reaches without reading the card.
    cards: [OnceLock<(Box<Card>, Arc<Heap>)>; MAX_CARDS],
    pub(super) contexts: Arc<Contexts>,
    pub(super) exports: Exports,
    allowance: Arc<HostAllowance>,
    options: Options,
    defaults: Mutex<Defaults>,
    ever_limited: AtomicBool,
}

impl Cards {
    pub(crate) fn new(contexts: Arc<Contexts>, options: Options) -> Self {
        Self {
            cards: std::array::from_fn(|_| OnceLock::new()),
            count: AtomicUsize::new(0),
            contexts,
            exports: Exports::default(),
            allowance: Arc::new(HostAllowance::new(options.host_available_bytes)),
            defaults: Mutex::new(Defaults {
                limit: options.limit,
                shared: None,
            }),
            ever_limited: (options.limit.is_some() || !options.shared_limits.is_empty()).into(),
            options,
        }
    }

    /// A card, if it is open. This makes no driver call.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&Card> {
        self.cards.get(index)?.get().map(|(card, _)| &**card)
    }

    /// The same for its heap.
    #[inline]
    pub(crate) fn heap(&self, index: usize) -> Option<&Heap> {
        self.cards.get(index)?.get().map(|(_, heap)| &**heap)
    }

    /// Those that are open.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Card> {
        (0..self.count.load(Ordering::Acquire)).filter_map(|index| self.get(index))
    }

    /// Those on which the process has a context or memory.
    pub fn in_use(&self) -> impl Iterator<Item = &Card> {
        self.iter().filter(|card| {
            self.contexts.any_on(card.device.index()).is_some() || card.usage().held_bytes > 0
        })
    }

    pub(crate) fn heaps(&self) -> impl Iterator<Item = &Heap> {
        self.iter().map(Card::heap)
    }

    pub(crate) fn allowance(&self) -> &HostAllowance {
        &self.allowance
    }

    /// A card, which is opened if need be.
    pub fn open(&self, index: usize) -> Result<&Card, Error> {
        if process::is_fork() {
            return Err(Error::Stopped);
        }
        if let Some(card) = self.get(index) {
            return Ok(card);
        }
        let count = self.contexts.driver().device_count()?.min(MAX_CARDS);
        if index >= count {
            return Err(Error::NoSuchCard { card: index, count });
        }
        process::watch();
        let card = Card::open((&self.contexts, &self.allowance), index, &self.options)?;
        // Locked until the card is in place, so that it misses no change.
        let defaults = self.defaults.lock();
        card.budget.set_limit(defaults.limit);
        defaults.shared.iter().for_each(|it| card.budget.share(it));
        self.count.fetch_max(index + 1, Ordering::Release);
        let heap = card.heap.clone();
        Ok(&self.cards[index].get_or_init(|| (Box::new(card), heap)).0)
    }

    /// The card of the calling thread's context.
    pub fn current(&self) -> Result<&Card, Error> {
        self.open(self.contexts.current()?.1)
    }

    /// The heap whose range has `address`, and the offset in it.
    #[inline(always)]
    pub(crate) fn heap_at(&self, address: u64) -> Result<(&Heap, u64), Error> {
        if process::is_fork() {
            return Err(Error::Stopped);
        }
        let mut on_cards = (0..self.count.load(Ordering::Acquire)).filter_map(|it| self.heap(it));
        (on_cards.find_map(|heap| Some((heap, heap.range()?.offset_of(address)?))))
            .ok_or(Error::Foreign(address))
    }

    /// The card whose pool has `address`, live or not.
    pub fn at(&self, address: u64) -> Option<&Card> {
        self.get(self.heap_at(address).ok()?.0.card())
    }

    /// Forgets a context that has ended, with its events. Fences must be excluded.
    pub(crate) fn forget_context(&self, context: Context) {
        self.contexts.forget(context);
        for card in self.iter() {
            card.heap.forget_context(context);
            if self.contexts.any_on(card.device.index()).is_none() {
                card.meter.forget_contexts();
                card.release_graph_inputs(None);
            }
        }
    }

    /// Without hooks, this must come before any use of an event from an earlier call.
    pub(crate) fn forget_reset_contexts(&self) {
        if !self.contexts.ended_unseen().is_empty() {
            let _exclusive = self.contexts.exclude_use();
            // Asked again, since another thread may have forgotten it and noted its successor.
            let ended = self.contexts.ended_unseen();
            ended.into_iter().for_each(|it| self.forget_context(it));
        }
    }

    /// Opens each card whose primary context was made without our seeing it. It starts no driver.
    pub fn find_contexts(&self) {
        let driver = self.contexts.driver();
        self.forget_reset_contexts();
        for index in 0..driver.device_count().unwrap_or(0).min(MAX_CARDS) {
            if let Ok(Some(context)) = driver.active_primary(index as CUdevice) {
                let _ = self
                    .contexts
                    .card_of(context)
                    .and_then(|card| self.open(card));
            }
        }
    }

    /// Whether any card has, or has had, a limit. If not, forwarded requests need no admission.
    #[inline]
    pub fn may_be_limited(&self) -> bool {
        self.ever_limited.load(Ordering::Relaxed)
    }

    /// Sets the limit of one card or of all, and returns the open ones among those.
    pub(crate) fn set_limit(
        &self,
        card: Option<usize>,
        size: Option<Size>,
    ) -> Result<Vec<&Card>, Error> {
        let cards = match card {
            Some(card) => vec![self.open(card)?],
            None if process::is_fork() => return Err(Error::Stopped),
            None => {
                self.defaults.lock().limit = size;
                self.iter().collect()
            }
        };
        self.ever_limited
            .fetch_or(size.is_some(), Ordering::Relaxed);
        cards.iter().for_each(|card| card.budget.set_limit(size));
        Ok(cards)
    }

    /// Makes a limit bind this process together with the children that are given its name, which
    /// must be the same at every call. A higher limit of the process's own overrides it here.
    pub fn share_limit(&self, limit: SharedLimit) {
        self.defaults.lock().shared = Some(limit.clone());
        self.iter().for_each(|card| card.budget.share(&limit));
    }
}
