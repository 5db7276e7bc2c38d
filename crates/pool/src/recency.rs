//! When a page was last named, and when it is likely to be named again.
//!
//! Time is the mebibytes that calls have named so far, which goes roughly with the GPU's time.

/// A page's longest wait is forgotten after this many much shorter ones in a row. So a loop with up to
/// this many kernels for each array leaves its pages where they are. With more, an exchange pays.
const REMEMBERED_NAMINGS: u8 = 16;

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
    was_named: bool,
}

impl Recency {
    /// That of a page under a new block.
    pub fn new(now: u64) -> Self {
        Self {
            named_at: now,
            ..Self::default()
        }
    }

    /// Notes a call that lasts from `start` to `end`. Returns false if it has been noted already.
    pub fn name(&mut self, start: u64, end: u64) -> bool {
        if self.named_at == end {
            return false;
        }
        let wait = start - self.named_at;
        (self.named_before_at, self.named_at) = (self.named_at, end);
        // The wait since the allocation says nothing of how the block is used.
        if !std::mem::replace(&mut self.was_named, true) {
            return true;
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
        self.was_named && self.named_at.abs_diff(other.named_before_at) <= distance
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

    /// Whether this page should leave the card for `other`, which a call that began at `start` has
    /// just named. `other` must have been named twice since this one was. And this one must be
    /// overdue, or else unnamed for very many of the other's turns.
    pub fn yields_to(&self, other: &Self, start: u64) -> bool {
        let idle = start.saturating_sub(self.named_at);
        let turn = (other.period + other.named_at.saturating_sub(start)).max(1);
        self.named_at < other.named_before_at
            && (idle > self.period + self.period / 2 || idle / turn > REMEMBERED_NAMINGS.into())
    }
}
