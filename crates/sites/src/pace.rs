//! Rations the reading of Python's frames, which under a deep model costs half a microsecond. A loop of
//! tiny operations would feel that, and its small blocks are the ones that matter least.

use std::time::{Duration, Instant};

/// Blocks of this size or more always get their line.
const LARGE_BYTES: u64 = 1 << 20;
/// Enough for a model's parameters, or a data set's pieces, all at once.
const BURST: u32 = 20_000;
const INTERVAL: Duration = Duration::from_micros(500);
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
        self.credit -= 1;
        true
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

    #[test]
    fn only_small_blocks_in_a_hurry_go_without() {
        let mut pace = Pace::new();
        // No time passes for it.
        let later = Instant::now() + Duration::from_secs(3600);
        pace.credited_at = later;
        assert!((0..BURST).all(|_| pace.affords(4096)));
        assert!(!pace.affords(4096));
        assert!(pace.affords(LARGE_BYTES));

        pace.earn(later + 100 * INTERVAL);
        assert_eq!((0..1000).filter(|_| pace.affords(4096)).count(), 100);
    }
}
