//! Telling a leak by the ages of one stack's blocks.
//!
//! In a loop that a library runs, all blocks have the same line, and its level swings with each batch
//! by far more than a leak adds. But when the loop ends, a sound stack's blocks are all young, or all
//! from the start. Only a leak has left some from every part of the run.

use std::cmp;

use super::tally::Amount;
use super::trend::LATE_RATE;

/// The time from a line's first request to its last is cut into this many.
pub const WINDOWS: usize = 32;
/// A leak that began late must have lasted this many.
const FEWEST_WINDOWS: usize = WINDOWS / 4;
/// A block that lasts this many is no temporary.
const OLD_WINDOWS: usize = FEWEST_WINDOWS / 2;

/// One stack's blocks, up to its line's last request.
#[derive(Clone, Default)]
pub struct Ages {
    /// Those that are live, by the window in which they were allocated.
    kept: [Amount; WINDOWS],
    /// The most that was live in each window.
    highest: [u64; WINDOWS],
    /// Old blocks that were freed, as by a cache that evicts or a list that each epoch clears.
    evicted_bytes: u64,
}

impl Ages {
    pub fn allocate(&mut self, window: usize, bytes: u64, live_bytes: u64) {
        self.kept[window].add(bytes);
        self.highest[window] = self.highest[window].max(live_bytes);
    }

    pub fn free(&mut self, born: usize, window: usize, bytes: u64) {
        self.kept[born].remove(bytes);
        if window >= born + OLD_WINDOWS {
            self.evicted_bytes = self.evicted_bytes.saturating_add(bytes);
        }
    }

    pub fn highest(&self) -> &[u64] {
        &self.highest
    }

    /// The blocks that were left behind. The first window also has what is made only once, and the
    /// last what is still in use, so neither counts for more than the largest of the others.
    pub fn left_behind(&self) -> Amount {
        let [first, middle @ .., last] = self.kept;
        let largest = middle
            .into_iter()
            .max_by_key(|it| it.bytes)
            .unwrap_or_default();
        let ends = [first, last].map(|it| cmp::min_by_key(it, largest, |it| it.bytes));
        middle.into_iter().chain(ends).sum()
    }

    /// Whether blocks were left behind steadily, and to the end.
    pub fn leaks(&self) -> bool {
        let [_, middle @ .., _] = &self.kept;
        let leaking = &middle[middle.iter().take_while(|it| it.bytes == 0).count()..];
        let third = |index: usize| {
            let part = &leaking[leaking.len() * index / 3..leaking.len() * (index + 1) / 3];
            part.iter().map(|it| it.bytes).sum::<u64>() as f64 / part.len().max(1) as f64
        };
        let rates = [0, 1, 2].map(third);
        leaking.len() >= FEWEST_WINDOWS
            && rates[1] > 0.0
            && rates[2] >= rates.iter().sum::<f64>() / 3.0 * LATE_RATE
            && self.evicted_bytes <= self.left_behind().bytes / 8
    }
}
