//! What a watch has seen, by card and line.

use std::collections::BTreeSet;

use ebbtide_ledger::account::Line;

use super::account;
use super::snapshot::{Snapshot, Totals};
use crate::tracking::watch::{self, Amount, Share};

#[derive(serde::Serialize)]
pub struct WatchedCard {
    card: usize,
    at_peak: Vec<Line>,
    live: Vec<Line>,
}

pub fn cards() -> Vec<WatchedCard> {
    let shares = watch::shares();
    let lines = |card: usize, amount: fn(&Share) -> Amount| {
        let mut snapshot = Snapshot::default();
        for share in shares.iter().filter(|share| share.card == card) {
            let Amount { bytes, blocks } = amount(share);
            if blocks > 0 {
                let totals = Totals {
                    live_bytes: bytes,
                    spilled_bytes: 0,
                    blocks,
                };
                snapshot.sites.insert(share.site, totals);
            }
        }
        account::lines(&snapshot).0
    };
    let watched = |card| WatchedCard {
        card,
        at_peak: lines(card, |share| share.at_peak),
        live: lines(card, |share| share.live),
    };
    let cards = BTreeSet::from_iter(shares.iter().map(|share| share.card));
    cards.into_iter().map(watched).collect()
}
