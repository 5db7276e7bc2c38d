//! Making room on a card: by compaction, and by moving the coldest pages to the host.

use ebbtide_pool::{GRANULE, Span, Victims};

use super::{Mover, Wait};
use crate::card::Card;

/// What may be done for room.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Means {
    Compaction,
    /// Compaction too, where the host has too little room.
    Eviction,
}

impl Mover {
    pub(super) fn victims(&self, card: &Card) -> Victims {
        let mut victims = card.heap().with_pool(|pool| pool.victims());
        victims.retain(|page| self.can_move(card, page));
        victims
    }

    /// The most that could go to the host now, wholly free pages apart.
    pub fn evictable_bytes(&self, card: &Card) -> u64 {
        let gate = self.gate().filter(|_| self.cards.allowance().is_given());
        match gate.map_or(0, |_| card.host_room_bytes()) {
            0 => 0,
            room_bytes => room_bytes.min(self.victims(card).bytes()),
        }
    }

    /// Each with how much compaction would free.
    fn compactable_pages(&self, card: &Card) -> Vec<(Span, u64)> {
        let mut pages = card.heap().with_pool(|pool| pool.compactable_pages());
        pages.retain(|&(page, bytes)| bytes < page.bytes && self.can_move(card, page));
        pages
    }

    /// Frees enough of the card for a request of `bytes`, and if it can `more_bytes`. If it could not
    /// free enough, it disturbs nothing. Says whether the request is worth another try.
    pub fn make_room(
        &self,
        card: &Card,
        (bytes, more_bytes): (u64, u64),
        means: Means,
        wait: Wait<'_>,
    ) -> bool {
        let (Some(_), Some(bytes)) = (self.gate(), bytes.checked_next_multiple_of(GRANULE)) else {
            return false;
        };
        let excess_bytes = (card.budget().excess()).map_or(0, |(used, limit)| used - limit);
        let needed_bytes = bytes.saturating_add(excess_bytes);
        let free_bytes = card.budget().shortage(bytes).free_bytes
            + card.heap().with_pool(|pool| pool.free_card_bytes());
        let evictable_bytes = match means {
            Means::Compaction => 0,
            Means::Eviction => self.evictable_bytes(card),
        };
        let compacts = evictable_bytes == 0 || free_bytes + evictable_bytes < needed_bytes;
        let stranded = compacts.then(|| self.compactable_pages(card));
        let gain_bytes = evictable_bytes + stranded.iter().flatten().map(|it| it.1).sum::<u64>();
        if gain_bytes == 0 || free_bytes + gain_bytes < needed_bytes {
            return false;
        }

        let mut had_room = false;
        let moved = self.with_gpu_stopped(card, wait, |remapper| {
            // A request of unknown size has been refused with the room that there is.
            let known_bytes = if bytes > 0 { remapper.room_bytes() } else { 0 };
            let mut missing = (needed_bytes + more_bytes).saturating_sub(known_bytes);
            missing = remapper.release_free(missing);
            had_room = missing == 0;
            if compacts {
                let pages = self.compactable_pages(card).into_iter().map(|it| it.0);
                missing = remapper.compact(pages, missing);
            }
            if missing > 0 && evictable_bytes > 0 {
                card.note_shortfall(missing);
                remapper.exchange(self.victims(card).evict(missing));
            }
        });
        moved
            .is_some_and(|it| had_room || it.out_bytes + it.compacted_bytes + it.released_bytes > 0)
    }

    /// Frees `bytes` of the card for another process, as far as the host has room. Returns how much.
    pub fn make_way(&self, card: &Card, bytes: u64, wait: Wait<'_>) -> u64 {
        if bytes == 0 || self.evictable_bytes(card) == 0 {
            return 0;
        }
        let moved = self.with_gpu_stopped(card, wait, |remapper| {
            let missing = remapper.release_free(bytes);
            if missing > 0 {
                remapper.exchange(self.victims(card).evict(missing));
            }
        });
        moved.map_or(0, |moved| moved.out_bytes + moved.released_bytes)
    }
}
