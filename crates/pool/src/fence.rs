//! How pending memory becomes anyone's. The order is always the same: take a mark, then record the
//! fence, then report the mark once the fence has completed.

use crate::free::Owner;
use crate::{LaneId, Pool};

/// A moment in the pool's life. It covers the frees made before it was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

impl Mark {
    /// Covers nothing.
    pub const NEVER: Self = Self(0);
    pub(crate) const FIRST: Self = Self(1);
}

impl Pool {
    fn tick(&mut self) -> Mark {
        let mark = self.now;
        self.now = Mark(mark.0 + 1);
        mark
    }

    /// Whether anything freed on `lane` still awaits a fence.
    pub fn has_pending(&self, lane: LaneId) -> bool {
        let recent = &self.lanes[lane.index()].recent;
        recent.iter().any(|recent| recent.iter().next().is_some()) || self.free.has_any_of(lane)
    }

    /// How much is pending on `lane`.
    pub fn pending_bytes_on(&self, lane: LaneId) -> u64 {
        let recent = self.lanes[lane.index()]
            .recent
            .iter()
            .flat_map(|recent| recent.iter());
        recent
            .chain(self.free.of(Some(lane), 0))
            .map(|span| span.bytes)
            .sum()
    }

    /// About how much of that no mark covers yet. It costs nothing to read.
    #[inline]
    pub fn unmarked_bytes(&self, lane: LaneId) -> u64 {
        self.lanes[lane.index()].unmarked_bytes
    }

    /// Whether any lane but `own` has something pending that a fence would settle.
    pub fn has_pending_besides(&self, own: Option<LaneId>) -> bool {
        self.public_lanes()
            .any(|lane| Some(lane) != own && self.has_pending(lane))
    }

    /// Takes a mark for a fence on `lane`.
    pub fn mark(&mut self, lane: LaneId) -> Mark {
        self.flush_lane(lane);
        let mark = self.tick();
        self.lanes[lane.index()].begin_generation(self.now);
        mark
    }

    /// The fence on `lane` for `mark` has completed.
    pub fn settle(&mut self, lane: LaneId, mark: Mark) {
        self.free.hand_over(lane, mark, Owner::Anyone);
    }

    /// Later work on `heir` waits for the fence on `lane` for `mark`, so `heir` may use what it covers.
    pub fn adopt(&mut self, lane: LaneId, mark: Mark, heir: LaneId) {
        if heir != lane {
            self.free.hand_over(lane, mark, self.owner(Some(heir)));
        }
    }

    /// What is freed on a private lane stays where it is mapped, for that lane alone: no
    /// context-wide fence settles it, and no plan moves it.
    pub fn set_private(&mut self, lane: LaneId, private: bool) {
        self.lanes[lane.index()].private = private;
    }

    /// Makes what private lanes keep pending on `heir` instead.
    pub fn give_up_private(&mut self, heir: LaneId) {
        for lane in self.lane_ids() {
            if self.lanes[lane.index()].private {
                // It has been in use until now, however long ago it was freed.
                let mark = self.mark(lane);
                self.free
                    .of(Some(lane), 0)
                    .for_each(|span| self.space.touch(span, self.now));
                self.adopt(lane, mark, heir);
            }
        }
    }

    /// Takes a mark for a fence on every context that can reach the pool.
    pub fn mark_all(&mut self) -> Mark {
        self.lane_ids().for_each(|lane| self.flush_lane(lane));
        let mark = self.tick();
        self.lanes
            .iter_mut()
            .for_each(|lane| lane.begin_generation(self.now));
        mark
    }

    /// The context-wide fence for `mark` has completed: addresses freed before it may be unmapped.
    pub fn settle_all(&mut self, mark: Mark) {
        for lane in self.public_lanes().collect::<Vec<_>>() {
            self.settle(lane, mark);
        }
        self.fenced = self.fenced.max(mark);
    }

    /// The last mark given to [`Self::settle_all`].
    pub fn fenced(&self) -> Mark {
        self.fenced
    }

    /// A mark that covers every free so far. Only a fence whose mark is taken later reaches it.
    pub fn now(&self) -> Mark {
        self.now
    }
}
