//! What the process does when another asks. All of it runs on the control socket's threads.

use std::sync::atomic::Ordering;
use std::time::Duration;

use ebbtide_control::protocol::{Offer, Trimmed};

use crate::card::Card;
use crate::{Engine, Error, Stats, process};

/// What is known of a card without asking the driver.
pub struct Tally {
    /// Its ordinal.
    pub card: usize,
    /// Its UUID.
    pub uuid: String,
    /// Its size.
    pub total_bytes: u64,
    /// Its account, with no context measured.
    pub stats: Stats,
}

impl Engine {
    /// Each card in use. It makes no driver call.
    pub fn tallies(&self) -> Vec<Tally> {
        let tally = |card: &Card| {
            Some(Tally {
                card: card.index(),
                uuid: card.budget.uuid.get()?.clone(),
                total_bytes: card.total_bytes,
                stats: self.account(card, 0),
            })
        };
        self.device_cards().filter_map(tally).collect()
    }

    fn card_named(&self, uuid: &str) -> Option<&Card> {
        let is_it = |card: &&Card| {
            self.driver
                .device_uuid(card.device)
                .is_ok_and(|it| it == uuid)
        };
        self.device_cards().find(is_it)
    }

    /// A thread that is short may hold the lock that emptying a cache needs, while it waits for the
    /// very process that asks. Its own ladder empties the caches anyway.
    fn may_empty_caches(&self) -> bool {
        (self.neighbourhood()).is_none_or(|it| it.climbing.load(Ordering::SeqCst) == 0)
    }

    /// The most that [`Self::give`] could release on a card.
    pub fn offer(&self, uuid: &str) -> Result<Offer, Error> {
        let _turn = process::background_turn().ok_or(Error::Stopped)?;
        let _relaxed = self.driver.relax()?;
        let Some(card) = self.card_named(uuid) else {
            return Ok(Offer::default());
        };
        self.settle_share(card);
        let (usage, may_release) = {
            // Pages on their way out are then either still here, or already free on the card.
            let _pager = card.pager.lock();
            card.with_pool(|pool| (pool.usage(), pool.may_release()))
        };
        let driver_bytes = self.outside_captures(|| card.driver_cached_bytes());
        let pool_bytes = may_release.then(|| usage.held_bytes - usage.live_bytes);
        Ok(Offer {
            pools_bytes: pool_bytes.unwrap_or(0) + driver_bytes.unwrap_or(0),
            // A framework's cache is made of blocks that no stream orders.
            caches_bytes: usage.live_bytes - usage.ordered_bytes,
            short: !self.may_empty_caches(),
        })
    }

    /// Gives back what is free on one card, or on all, with the frameworks' `caches` or without.
    pub fn give(
        &self,
        uuid: Option<&str>,
        caches: bool,
        patience: Duration,
    ) -> Result<Trimmed, Error> {
        let turn = || process::background_turn().ok_or(Error::Stopped);
        let card = match turn().map(|_turn| uuid.map(|uuid| self.card_named(uuid)))? {
            Some(None) => return Ok(Trimmed::default()),
            named => named.flatten().map(Card::index),
        };
        let sum = |figure: &dyn Fn(&Card) -> u64| -> u64 {
            let cards = self.device_cards();
            let cards = cards.filter(|each| card.is_none_or(|card| card == each.index()));
            cards.map(figure).sum()
        };
        let forwarded_bytes = || sum(&|card| card.usage().forwarded_bytes);
        let before = forwarded_bytes();
        // With no turn, since exit need not wait for Python.
        let emptied = caches && self.may_empty_caches() && (self.options.empty_caches)();
        let emptied_bytes = emptied.then(|| before.saturating_sub(forwarded_bytes()));

        let _turn = turn()?;
        Ok(Trimmed {
            released_bytes: self.trim(card, patience)? + emptied_bytes.unwrap_or(0),
            pending_bytes: sum(&|card| match card.trim_owed.load(Ordering::Relaxed) {
                true => card.with_pool(|pool| pool.pending_bytes()),
                false => 0,
            }),
        })
    }
}
