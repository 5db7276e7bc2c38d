//! Decides when to hold extra memory instead of moving pages, which takes the calling thread's time.
//!
//! While memory is not short, the pool may always hold a little *slack* above the peak of live memory.
//! More has to be earned: a loop can make the pool move the same pages, or poll the same streams, in
//! every iteration. While that takes a noticeable share of the program's time the pool earns a budget,
//! which it spends on new pages until the loop needs neither.

use std::ops::Range;
use std::time::Duration;

use crate::{GRANULE, Usage};

/// Slack is at most the peak divided by this.
const SLACK_DIVISOR: u64 = 64;
/// With what it has earned, the pool holds at most the peak divided by this above that peak.
const EARNED_DIVISOR: u64 = 24;
/// For a small pool that would be too little to help. It may have this, less an eighth of its peak.
const SMALL_POOL_EARNED_BYTES: u64 = 256 << 20;
/// For this long after a shortage there is no slack.
const SHORT_FOR: Duration = Duration::from_secs(10);

/// A pool that grows again after a release takes up to this much in large steps.
const REGROWTH_BYTES: u64 = 512 << 20;

// About what the driver takes. Times are not measured, so that a thread that stalls earns nothing.
pub(crate) const PLAN_COST: Duration = Duration::from_micros(60);
pub(crate) const PAGE_COST: Duration = Duration::from_micros(45);
pub(crate) const BORROW_COST: Duration = Duration::from_micros(8);
/// Costs are forgiven at the rate of the program's time divided by this.
const FORGIVEN_DIVISOR: u32 = 64;
/// Only what piles up above this earns a budget, so a burst of moves earns nothing.
const COST_THRESHOLD: Duration = Duration::from_millis(40);
/// Each microsecond above it earns the peak divided by this, and at least a kibibyte.
const EARNING_DIVISOR: u64 = 4 << 20;

#[derive(Default)]
pub(crate) struct Headroom {
    time: Duration,
    short_until: Duration,
    cost: Duration,
    budget_bytes: u64,
    /// Once pages have been released, the all-time peak no longer says what the program needs.
    recent_peak_bytes: Option<u64>,
    /// What the pool held after the latest run of releases, up to what it held before.
    released: Range<u64>,
    has_planned_since_release: bool,
}

impl Headroom {
    pub fn set_time(&mut self, time: Duration) {
        let elapsed = time.saturating_sub(self.time);
        self.cost = self.cost.saturating_sub(elapsed / FORGIVEN_DIVISOR);
        self.time += elapsed;
    }

    pub fn note_cost(&mut self, cost: Duration, usage: &Usage) {
        let cost = self.cost + cost;
        self.cost = cost.min(COST_THRESHOLD);
        let rate = (self.peak_bytes(usage) / EARNING_DIVISOR).max(1024);
        self.budget_bytes += (cost - self.cost).as_micros() as u64 * rate;
    }

    pub fn note_shortage(&mut self) {
        (self.short_until, self.cost, self.budget_bytes) =
            (self.time + SHORT_FOR, Duration::ZERO, 0);
    }

    /// Idle pages mean that the program has changed phase, so its history no longer applies.
    pub fn note_release(&mut self, bytes: u64, usage: &Usage) {
        if std::mem::take(&mut self.has_planned_since_release) {
            self.released.end = usage.held_bytes + bytes;
        }
        self.released.start = usage.held_bytes;
        (self.cost, self.budget_bytes) = (Duration::ZERO, 0);
        self.recent_peak_bytes = Some(usage.held_bytes);
    }

    pub fn note_plan(&mut self, live_bytes: u64) {
        self.has_planned_since_release = true;
        self.recent_peak_bytes = self.recent_peak_bytes.map(|peak| peak.max(live_bytes));
    }

    fn peak_bytes(&self, usage: &Usage) -> u64 {
        (usage.peak_live_bytes).min(self.recent_peak_bytes.unwrap_or(u64::MAX))
    }

    /// How much released memory the pool has yet to take back, once it has begun to. A server that
    /// wakes asks for the same again, with a client waiting. One block alone is no sign of that.
    pub fn regrowth_bytes(&self, usage: &Usage) -> u64 {
        let Range { start, end } = self.released;
        let lacking_bytes = (end.min(start + REGROWTH_BYTES)).saturating_sub(usage.held_bytes);
        lacking_bytes * u64::from(usage.held_bytes > start + GRANULE)
    }

    pub fn is_short(&self) -> bool {
        self.time < self.short_until
    }

    /// Whether `bytes` more are within the slack.
    pub fn has_slack_for(&self, bytes: u64, usage: &Usage) -> bool {
        let peak = self.peak_bytes(usage);
        !self.is_short() && usage.held_bytes + bytes <= peak + peak / SLACK_DIVISOR
    }

    /// Whether they have been earned.
    pub fn has_earned(&self, bytes: u64, usage: &Usage) -> bool {
        let peak = self.peak_bytes(usage);
        let most_bytes =
            (peak / EARNED_DIVISOR).max(SMALL_POOL_EARNED_BYTES.saturating_sub(peak / 8));
        bytes <= self.budget_bytes && usage.held_bytes + bytes <= peak + most_bytes
    }

    pub fn spend(&mut self, bytes: u64) {
        self.budget_bytes = self.budget_bytes.saturating_sub(bytes);
    }
}
