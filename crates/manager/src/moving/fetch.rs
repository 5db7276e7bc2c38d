//! Having some addresses on the card for the length of one call, whatever tiering would choose.

use std::ops::Range;
use std::time::Duration;

use ebbtide_pool::{Exchange, Span};

use super::{MOST_UNUSABLE_BYTES, Mover, SPINNING_AFTER, Wait};
use crate::card::Card;
use crate::contexts::Deadline;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(PartialEq)]
enum Next {
    /// The pages have come to the card, or may at another try.
    CheckAgain,
    GiveUp,
}

/// Those of `ranges` that are in a card's pool, and the host pages under them.
fn pages_under(card: &Card, ranges: &[Range<u64>]) -> (Vec<Span>, Vec<Span>) {
    let spans = Vec::from_iter(ranges.iter().filter_map(|range| {
        let offset = card.heap().range()?.offset_of(range.start)?;
        Some(Span::new(
            offset,
            (range.end - range.start).min(u64::MAX - offset),
        ))
    }));
    let on_host = card.heap().with_pool(|pool| pool.host_pages_under(&spans));
    (spans, on_host)
}

impl Mover {
    /// Whether any part of `ranges` is on the host.
    pub fn is_on_host(&self, ranges: &[Range<u64>]) -> bool {
        let has_some = |card: &Card| card.usage().host_bytes > 0;
        (self.cards.iter()).any(|card| has_some(card) && !pages_under(card, ranges).1.is_empty())
    }

    /// Runs `call` once no part of `ranges` is on the host, or else once that has proved impossible. It
    /// is told whether they are on the card, and then holds a pass of the launch gate.
    pub fn with_on_card<T>(&self, ranges: &[Range<u64>], call: impl FnOnce(bool) -> T) -> T {
        let mut deadline = Deadline::after(TIMEOUT);
        loop {
            let pass = self.gate.map(|gate| gate.pass());
            if !self.is_on_host(ranges) {
                return call(true);
            }
            drop(pass);
            // Another thread may send the pages away again, or capture for a moment.
            let mut may_come = |card: &Card| {
                let fetch = || self.fetch(card, ranges, &mut deadline);
                self.contexts.on_card(card.device(), fetch) != Next::GiveUp
            };
            if !self.cards.iter().all(&mut may_come) || !deadline.pause(&self.contexts) {
                return call(false);
            }
        }
    }

    fn fetch(&self, card: &Card, ranges: &[Range<u64>], deadline: &mut Deadline) -> Next {
        let wanted = pages_under(card, ranges).1;
        if wanted.is_empty() {
            return Next::CheckAgain;
        }
        if !wanted.iter().all(|&page| self.can_move(card, page))
            || self.gate.is_none_or(|gate| gate.are_moves_stopped())
            || self.stalled_for() >= Some(SPINNING_AFTER)
        {
            return Next::GiveUp;
        }
        let moved = self.with_gpu_stopped(card, Wait::Until(deadline), |remapper| {
            // The driver may refuse the last of what it reports as free.
            for margin_bytes in [0, MOST_UNUSABLE_BYTES] {
                let host_bytes = Span::total_bytes(&pages_under(card, ranges).1);
                let wanted_bytes = host_bytes + margin_bytes * u64::from(host_bytes > 0);
                let missing =
                    remapper.release_free(wanted_bytes.saturating_sub(remapper.room_bytes()));
                // Read again, since a page whose block has been freed may just have been released.
                let ((spans, mut back), mut victims) =
                    (pages_under(card, ranges), self.victims(card));
                back.retain(|&page| self.can_move(card, page));
                let is_other = |page| spans.iter().all(|it| it.overlap_bytes(page) == 0);
                victims.retain(|page| missing > 0 && is_other(page));
                if victims.bytes() >= missing {
                    let out = victims.evict(missing).out;
                    remapper.exchange(Exchange { out, back });
                }
            }
        });
        match moved {
            Some(moved) if moved.back_bytes == 0 && !pages_under(card, ranges).1.is_empty() => {
                Next::GiveUp
            }
            _ => Next::CheckAgain,
        }
    }
}
