//! Rations the reading of Python's frames, which under a deep model costs a third of a microsecond. A loop
//! of tiny operations would feel that, and its small blocks are the ones that matter least.

use std::time::{Duration, Instant};

/// Blocks of this size or more always get their line.
const LARGE_BYTES: u64 = 1 << 20;
/// Enough for a model's parameters, or a data set's pieces, all at once.
const BURST: u32 = 20_000;
const INTERVAL: Duration = Duration::from_micros(500);
/// A block uses up one more of the allowance for each so many links between it and the user's line.
const LINKS_A_BLOCK: u32 = 6;
/// The clock is read once in so many refusals.
const CLOCK_EVERY: u32 = 32;

/// One thread's allowance of small blocks.
pub struct Pace {
    credit: u32,
    refusals: u32,
    credited_at: Instant,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            credit: BURST,
            refusals: 0,
            credited_at: Instant::now(),
        }
    }

    #[inline]
    pub fn affords(&mut self, bytes: u64) -> bool {
        if bytes >= LARGE_BYTES {
            return true;
        }
        if self.credit == 0 {
            if self.refusals.is_multiple_of(CLOCK_EVERY) {
                self.earn(Instant::now());
            }
            if self.credit == 0 {
                self.refusals = self.refusals.wrapping_add(1);
                return false;
            }
        }
        true
    }

    /// Charges for a block that has been afforded, and whose walk has followed so many `links`.
    #[inline]
    pub fn spend(&mut self, bytes: u64, links: u32) {
        if bytes < LARGE_BYTES {
            self.credit = self.credit.saturating_sub(1 + links / LINKS_A_BLOCK);
        }
    }

    /// Credit comes in lots, so that the clock is not read for each block.
    #[cold]
    fn earn(&mut self, now: Instant) {
        let earned = (now - self.credited_at).as_micros() / INTERVAL.as_micros();
        if earned >= CLOCK_EVERY.into() {
            (self.credit, self.credited_at) = (earned.min(BURST.into()) as u32, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No time passes for it.
    fn frozen() -> (Pace, Instant) {
        let mut pace = Pace::new();
        pace.credited_at = Instant::now() + Duration::from_secs(3600);
        let later = pace.credited_at;
        (pace, later)
    }

    fn afforded(pace: &mut Pace, bytes: u64, links: u32) -> u32 {
        let mut ask = || pace.affords(bytes).then(|| pace.spend(bytes, links));
        (0..2 * BURST).filter_map(|_| ask()).count() as u32
    }

    #[test]
    fn only_small_blocks_in_a_hurry_go_without() {
        let (mut pace, later) = frozen();
        assert_eq!(afforded(&mut pace, LARGE_BYTES, 40), 2 * BURST);
        assert_eq!(afforded(&mut pace, 4096, 1), BURST);
        assert_eq!(afforded(&mut pace, LARGE_BYTES, 40), 2 * BURST);

        pace.earn(later + 100 * INTERVAL);
        assert_eq!(afforded(&mut pace, 4096, 1), 100);
    }

    #[test]
    fn a_long_walk_uses_up_more() {
        assert_eq!(
            afforded(&mut frozen().0, 4096, 3 * LINKS_A_BLOCK),
            BURST / 4
        );
    }
}
