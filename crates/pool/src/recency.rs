//! When a page was last named, and when it is likely to be named again.
//!
//! Time is the mebibytes that calls have named so far, which goes roughly with the GPU's time.

use std::cmp::Reverse;

use crate::zone::GRANULE;

/// A way to the card and back costs about as much as using a page on the host this many times.
const PAYING_NAMINGS: u8 = 3;
/// A page's longest wait is forgotten after this many much shorter ones in a row. So a loop with up to
/// this many kernels for each array leaves its pages where they are. With more, an exchange pays.
const REMEMBERED_NAMINGS: u8 = 16;
/// A page looks abandoned once it is this many times older than another's longest wait.
const ABANDONED_PERIODS: u64 = 4;

/// One page's namings. A *wait* is the time between the end of one and the start of the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Recency {
    /// When the last naming ended.
    pub named_at: u64,
    /// The same for the one before.
    pub named_before_at: u64,
    /// The longest recent wait.
    pub period: u64,
    /// The longest wait since that one, and how many there were.
    shorter: (u64, u8),
    /// If the longest wait has come twice, how many shorter ones lay between.
    burst: Option<u8>,
    /// Whether the latest wait of any length came close to the period, as in a loop with a fixed order.
    is_regular: bool,
    /// The most nodes of one graph that have named it, or 1 if only other calls have. It never falls,
    /// so graphs that rank two pages differently do not swap them again and again.
    pub uses: u8,
}

impl Recency {
    /// That of a page under a new block.
    pub fn new(now: u64) -> Self {
        Self {
            named_at: now,
            ..Self::default()
        }
    }

    /// Notes a call that lasts from `start` to `end`, of which `uses` nodes name the page. Returns false
    /// if it has been noted already.
    pub fn name(&mut self, start: u64, end: u64, uses: usize) -> bool {
        let was_named = self.uses > 0;
        self.uses = self.uses.max(uses.try_into().unwrap_or(u8::MAX));
        if self.named_at == end {
            return false;
        }
        let wait = start - self.named_at;
        (self.named_before_at, self.named_at) = (self.named_at, end);
        // The wait since the allocation says nothing of how the block is used.
        if !was_named {
            return true;
        }
        if wait > self.period / 8 {
            self.is_regular = wait.abs_diff(self.period) <= self.period / 16;
        }
        let (longest, count) = std::mem::take(&mut self.shorter);
        if wait >= self.period - self.period / 4 {
            self.burst = (wait - wait / 4 <= self.period).then_some(count);
            self.period = self.period.max(wait);
        } else if count + 1 < REMEMBERED_NAMINGS {
            self.shorter = (longest.max(wait), count + 1);
        } else {
            (self.period, self.burst) = (longest.max(wait), None);
        }
        true
    }

    /// Whether this page's last naming came soon after, or soon before, the last but one of `other`.
    pub fn was_named_near(&self, other: &Self, distance: u64) -> bool {
        self.uses > 0 && self.named_at.abs_diff(other.named_before_at) <= distance
    }

    /// How long from `now` the page is likely to stay unnamed: as long as it has been, unless it is
    /// known to be at the start of a long wait, as an optimiser's state is after each step.
    pub fn expected_wait(&self, now: u64) -> u64 {
        let idle = now - self.named_at;
        match self.burst == Some(self.shorter.1) {
            true => idle.max(self.period.saturating_sub(idle)),
            false => idle,
        }
    }

    /// Of the pages that yield to `other`, those with the highest rank go first. They are the oldest of
    /// the pages that are far older than its longest wait. After those come the latest, since a program
    /// that has begun a loop will need them last. Those that are named along with it come last of all.
    pub fn rank_against(&self, other: &Self) -> impl Ord + use<> {
        let age = other.named_at.saturating_sub(self.named_at);
        (
            (age / ABANDONED_PERIODS > other.period).then_some(age),
            (age > 0).then_some(self.named_at),
            Reverse(self.uses),
        )
    }

    /// Whether it is known to be named too few times, before its next long wait, to pay for a way to the
    /// card and back.
    pub fn is_passing(&self) -> bool {
        let left = self
            .burst
            .and_then(|burst| (burst + 1).checked_sub(self.shorter.1));
        left.is_some_and(|left| (1..PAYING_NAMINGS).contains(&left))
    }

    /// Whether recency cannot tell the two apart, and at least twice as many nodes use `other`. A
    /// training step that is one graph names a weight and its optimiser's state alike, but only the
    /// weight is in matrix products, which are slowest on the host.
    pub fn is_used_less_than(&self, other: &Self) -> bool {
        // A new block, or one that other calls name too, has another period. It would soon come back.
        // But a period that has come only once is likely the wait after the block was filled.
        let is_in_step = self.period == other.period
            || self.burst.is_none() && (other.burst.is_none() || other.period < self.period);
        (self.named_at, self.named_before_at) == (other.named_at, other.named_before_at)
            && is_in_step
            && (1..=other.uses / 2).contains(&self.uses)
    }

    /// Whether the program seems to have left this page behind for `other`, which a call that began at
    /// `start` has just named. `other` must have been named twice since this one was. And this one must
    /// be overdue, or else unnamed for very many of the other's turns.
    pub fn is_colder_than(&self, other: &Self, start: u64) -> bool {
        let idle = start.saturating_sub(self.named_at);
        let turn = (other.period + other.named_at.saturating_sub(start)).max(1);
        let grace = self.period / if self.is_regular { 8 } else { 1 };
        self.named_at < other.named_before_at
            && (idle > self.period + grace || idle / turn > REMEMBERED_NAMINGS.into())
    }
}

/// The most that was live since any past time.
#[derive(Default)]
pub(crate) struct Peaks {
    /// Times that rise, with granules that fall.
    steps: Vec<(u64, u64)>,
}

impl Peaks {
    pub fn note(&mut self, time: u64, live_bytes: u64) {
        let granules = live_bytes / GRANULE;
        while self.steps.pop_if(|step| step.1 <= granules).is_some() {}
        self.steps.push((time, granules));
    }

    pub fn bytes_after(&self, time: u64) -> u64 {
        let first = self.steps.partition_point(|step| step.0 <= time);
        self.steps.get(first).map_or(0, |step| step.1 * GRANULE)
    }
}
