//! When holding a little more is cheaper than reshuffling.
//!
//! A pool that grows only when it must has no room to spare, so a loop can make it move the same
//! pages, or borrow from the same lanes, for ever. Reshuffling that keeps recurring earns slack, and
//! the pool spends that on new pages instead, until the loop settles.

use crate::Usage;

/// A move costs about this many times as much as borrowing another lane's finished frees.
const MOVE: u64 = 1024;
const BORROW: u64 = MOVE / 16;
/// Each allocation forgives one unit, and this much is tolerated besides, so that a program which
/// reshuffles now and then earns nothing.
const TOLERATED: u64 = 256 * MOVE;
const BYTES_FOR_EACH_UNIT: u64 = 128;
/// Slack never takes the pool further past its peak of live memory than this, or an eighth of it.
const MOST_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(crate) struct Slack {
    effort: u64,
    allocations: u64,
    earned_bytes: u64,
}

impl Slack {
    fn note(&mut self, effort: u64, usage: &Usage) {
        let forgiven =
            usage.allocations - std::mem::replace(&mut self.allocations, usage.allocations);
        let effort = self.effort.saturating_sub(forgiven) + effort;
        self.effort = effort.min(TOLERATED);
        self.earned_bytes += (effort - self.effort) * BYTES_FOR_EACH_UNIT;
    }

    pub fn note_move(&mut self, usage: &Usage) {
        self.note(MOVE, usage);
    }

    pub fn note_borrow(&mut self, usage: &Usage) {
        self.note(BORROW, usage);
    }

    pub fn affords(&self, bytes: u64, usage: &Usage) -> bool {
        let most_held = usage.peak_live_bytes + MOST_BYTES.max(usage.peak_live_bytes / 8);
        bytes <= self.earned_bytes && usage.held_bytes + bytes <= most_held
    }

    pub fn spend(&mut self, bytes: u64) {
        self.earned_bytes = self.earned_bytes.saturating_sub(bytes);
    }
}
