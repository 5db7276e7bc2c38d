//! Each card's account.

use std::sync::atomic::Ordering;

use ebbtide_pool::Usage;

use crate::card::Card;
use crate::{Engine, Error, process};

/// One card's account.
// The `ebbtide` crate has the C ABI fill this in, so the layout is that of `ebbtide_stats`.
// `crates/preload/tests/header.rs` checks that.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Allocated and not yet freed, as asked for.
    pub live_bytes: u64,
    /// Freed, but the GPU may still be using it.
    pub pending_bytes: u64,
    /// Free, and kept for reuse.
    pub cached_bytes: u64,
    /// Free, but on a page that a live block pins.
    pub stranded_bytes: u64,
    /// Taken from the driver: the four above together.
    pub held_bytes: u64,
    /// The part of `live_bytes` that the driver serves itself.
    pub forwarded_bytes: u64,
    /// The most that was ever live.
    pub peak_live_bytes: u64,
    /// The most that was ever held.
    pub peak_held_bytes: u64,
    /// Calls made to create, map, give access to, unmap or release pages.
    pub driver_calls: u64,
    /// Live in host memory, and part of no figure above.
    pub spilled_bytes: u64,
    /// What the driver has taken for the process beyond `held_bytes`, as last measured.
    pub context_bytes: u64,
    /// The most that held and context may be together, or `u64::MAX`.
    pub limit_bytes: u64,
}

/// One of the peaks that a program can reset on the default memory pool.
#[derive(Clone, Copy, Debug)]
pub enum Peak {
    /// Of stream-ordered live memory.
    Used,
    /// Of what is held for it.
    Reserved,
}

impl Engine {
    /// A card's account, after a look at which pending frees have finished.
    pub fn stats(&self, card: usize) -> Result<Stats, Error> {
        let card = self.card(card)?;
        if process::is_running() {
            self.find_contexts();
            self.settle_lanes(card);
        }
        let context_bytes = self.in_a_context(card, || {
            let _pager = card.pager.lock();
            if process::is_running() {
                card.context_bytes()
            } else {
                card.budget.meter.lock().context_bytes()
            }
        });
        Ok(self.account(card, context_bytes))
    }

    /// The account as it stands. It makes no driver call.
    pub(crate) fn account(&self, card: &Card, context_bytes: u64) -> Stats {
        let spilled_bytes = self
            .twin_in_use(card)
            .map_or(0, |twin| twin.usage().live_bytes);
        // Pages that are in the middle of a move would otherwise count as stranded.
        let _pager = card.pager.lock();
        let (usage, cached_bytes, pending_bytes) =
            card.with_pool(|pool| (pool.usage(), pool.cached_bytes(), pool.pending_bytes()));
        Stats {
            live_bytes: usage.live_bytes,
            pending_bytes,
            cached_bytes,
            stranded_bytes: usage.held_bytes - usage.live_bytes - pending_bytes - cached_bytes,
            held_bytes: usage.held_bytes,
            forwarded_bytes: usage.forwarded_bytes,
            peak_live_bytes: usage.peak_live_bytes,
            peak_held_bytes: usage.peak_held_bytes,
            driver_calls: card.driver_calls.load(Ordering::Relaxed),
            spilled_bytes,
            context_bytes,
            limit_bytes: card.budget.limit_bytes.load(Ordering::Relaxed),
        }
    }

    /// The figures of a card that cost nothing to read, with those of its spilled blocks added.
    pub fn usage(&self, card: usize) -> Usage {
        let pools = self.card_and_twin(card);
        pools.fold(Usage::default(), |sum, card| sum + card.usage())
    }

    /// Lowers a peak to the present figure.
    pub fn restart_peak(&self, card: usize, peak: Peak) {
        for card in self.card_and_twin(card) {
            card.with_pool(|pool| match peak {
                Peak::Used => pool.restart_ordered_peak(),
                Peak::Reserved => pool.restart_reserved_peak(),
            });
        }
    }

    /// Counts memory that the driver serves itself.
    pub fn add_forwarded(&self, card: usize, bytes: u64) -> Result<(), Error> {
        let card = self.card(card)?;
        card.budget.meter.lock().add_forwarded(bytes);
        card.with_pool(|pool| pool.add_forwarded(bytes));
        Ok(())
    }

    /// Undoes [`Self::add_forwarded`].
    pub fn remove_forwarded(&self, card: usize, bytes: u64) {
        if let Some(card) = self.card_in_use(card) {
            card.with_pool(|pool| pool.remove_forwarded(bytes));
            card.budget.meter.lock().remove_forwarded(bytes);
        }
    }
}
