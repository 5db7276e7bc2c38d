//! Mapped free ranges, by address and by size, and who may use each.

use crate::sorted::Sorted;
use crate::zone::{GRANULE, Layout, Span, Zone};
use crate::{LaneId, Mark};

/// Who may use a free range. Neighbours merge only if their owners are equal, so that a range which
/// a lane keeps reusing never holds back older frees beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Anyone,
    /// The lane alone, until a fence with this mark or a later one has completed.
    Lane(LaneId, Mark),
}

impl Owner {
    pub fn lane(self) -> Option<LaneId> {
        match self {
            Self::Anyone => None,
            Self::Lane(lane, _) => Some(lane),
        }
    }

    fn admits(self, lane: Option<LaneId>) -> bool {
        self == Self::Anyone || self.lane() == lane
    }
}

/// One owner's ranges in one zone, as (size, offset): the first that is large enough is the best
/// fit at the lowest address.
type BySize = Sorted<(u64, u64), ()>;

/// How many ranges and lanes one call may look at.
const WALK_LIMIT: usize = 256;

pub(crate) struct FreeRanges {
    layout: Layout,
    /// Keyed by end, because a block is cut from a range's start: the key then stays.
    by_end: Sorted<u64, (u64, Owner)>,
    /// First what anyone may use, then each lane's.
    by_size: Vec<[BySize; 2]>,
}

fn slot(lane: Option<LaneId>) -> usize {
    lane.map_or(0, |lane| lane.index() + 1)
}

impl FreeRanges {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            by_end: Sorted::default(),
            by_size: vec![Default::default()],
        }
    }

    pub fn add_lane(&mut self) {
        self.by_size.push(Default::default());
    }

    fn sizes(&mut self, span: Span, owner: Owner) -> &mut BySize {
        &mut self.by_size[slot(owner.lane())][self.layout.zone_at(span.offset) as usize]
    }

    fn link(&mut self, span: Span, owner: Owner) {
        if span.bytes > 0 {
            self.by_end.insert(span.end(), (span.offset, owner));
            self.sizes(span, owner)
                .insert((span.bytes, span.offset), ());
        }
    }

    fn unlink(&mut self, span: Span, owner: Owner) {
        self.by_end.remove(span.end());
        self.sizes(span, owner).remove((span.bytes, span.offset));
    }

    /// The ranges that end after `offset`, in order.
    pub fn from(&self, offset: u64) -> impl Iterator<Item = (Span, Owner)> {
        self.by_end
            .from(offset + 1)
            .map(|(end, (start, owner))| (Span::between(start, end), owner))
    }

    pub fn insert(&mut self, span: Span, owner: Owner) {
        let (mut before, mut after) = (None, None);
        for (end, (start, other)) in self.by_end.from(span.offset).take(2) {
            if other == owner && end == span.offset {
                before = Some(Span::between(start, end));
            } else if other == owner && start == span.end() {
                after = Some(Span::between(start, end));
            }
        }
        if let Some(before) = before {
            self.unlink(before, owner);
        }
        if let Some(after) = after {
            self.sizes(after, owner).remove((after.bytes, after.offset));
        }
        self.link(
            Span::between(before.unwrap_or(span).offset, after.unwrap_or(span).end()),
            owner,
        );
    }

    /// Cuts `bytes` from the smallest single range that `lane` may use.
    pub fn take_best(&mut self, bytes: u64, zone: Zone, lane: Option<LaneId>) -> Option<u64> {
        let best = |lane| {
            let (range, ()) = self.by_size[slot(lane)][zone as usize]
                .from((bytes, 0))
                .next()?;
            Some(range)
        };
        let own = lane.and_then(|_| best(lane));
        let (_, offset) = own.into_iter().chain(best(None)).min()?;
        self.carve(Span::new(offset, bytes), |_, _| ());
        Some(offset)
    }

    /// Cuts `bytes` from the smallest run of neighbouring ranges that `lane` may use.
    pub fn take_best_run(&mut self, bytes: u64, zone: Zone, lane: Option<LaneId>) -> Option<u64> {
        // The best single range may be a piece of a longer run, and a block in the middle of that
        // costs page moves later. So large ranges are walked, while they are few.
        let count = |slot: usize| self.by_size[slot][zone as usize].len();
        let few = zone == Zone::Large
            && (0..self.by_size.len().min(WALK_LIMIT))
                .map(count)
                .sum::<usize>()
                + self.by_size.len()
                < WALK_LIMIT;
        let run = if few {
            self.walk_for_best(bytes, lane)
        } else if let Some(offset) = self.take_best(bytes, zone, lane) {
            return Some(offset);
        } else {
            self.runs(zone, lane)
                .into_iter()
                .filter(|run| run.bytes >= bytes)
                .min_by_key(|run| run.bytes)
        }?;
        self.carve(Span::new(run.offset, bytes), |_, _| ());
        Some(run.offset)
    }

    fn walk_for_best(&self, bytes: u64, lane: Option<LaneId>) -> Option<Span> {
        let (mut best, mut run) = (None::<Span>, Span::new(0, 0));
        // No later run can beat one that fits exactly.
        let mut is_exact = |run: Span| {
            if run.bytes >= bytes && best.is_none_or(|best| run.bytes < best.bytes) {
                best = Some(run);
            }
            run.bytes == bytes
        };
        let found = self
            .from(self.layout.large_start)
            .filter(|(_, owner)| owner.admits(lane))
            .any(|(range, _)| {
                if range.offset == run.end() {
                    run.bytes += range.bytes;
                    return false;
                }
                is_exact(std::mem::replace(&mut run, range))
            });
        if !found {
            is_exact(run);
        }
        best
    }

    /// Removes `span`, all of which must be free, and reports each piece with its owner.
    pub fn carve(&mut self, span: Span, mut taken: impl FnMut(Span, Owner)) {
        let mut offset = span.offset;
        while offset < span.end() {
            let (range, owner) = self
                .from(offset)
                .next()
                .filter(|(range, _)| range.offset <= offset)
                .expect("a carved span is free");
            let end = range.end().min(span.end());
            if end == range.end() {
                self.unlink(range, owner);
            } else {
                self.sizes(range, owner).remove((range.bytes, range.offset));
                self.link(Span::between(end, range.end()), owner);
            }
            self.link(Span::between(range.offset, offset), owner);
            taken(Span::between(offset, end), owner);
            offset = end;
        }
    }

    /// The longest stretches of neighbouring ranges that `lane` may use, in order of address.
    pub fn runs(&self, zone: Zone, lane: Option<LaneId>) -> Vec<Span> {
        // The small zone can hold a million crumbs. Only those that may cover a page, or lie where
        // the zone grows, are worth a look.
        let (smallest, top) = match zone {
            Zone::Small => (GRANULE / 4, self.by_end.before(self.layout.large_start)),
            Zone::Large => (0, None),
        };
        let mut seeds: Vec<u64> = top
            .filter(|(_, (_, owner))| owner.admits(lane))
            .map(|(_, (start, _))| start)
            .into_iter()
            .collect();
        for slot in std::iter::once(0).chain(lane.map(|_| slot(lane))) {
            seeds.extend(
                self.by_size[slot][zone as usize]
                    .from((smallest, 0))
                    .map(|((_, offset), ())| offset),
            );
        }
        seeds.sort_unstable();

        let mut runs: Vec<Span> = Vec::new();
        for seed in seeds {
            if runs.last().is_some_and(|run| seed < run.end()) {
                continue;
            }
            let (mut start, mut end) = (seed, seed);
            while let Some((before, _)) = self
                .by_end
                .get(start)
                .filter(|(_, owner)| owner.admits(lane))
            {
                start = before;
            }
            for (range, owner) in self.from(seed) {
                if range.offset != end || !owner.admits(lane) {
                    break;
                }
                end = range.end();
            }
            runs.push(Span::between(start, end));
        }
        runs
    }

    /// The ranges of at least `bytes` that are pending on `lane`, or with no lane those of anyone.
    pub fn of(&self, lane: Option<LaneId>, bytes: u64) -> impl Iterator<Item = Span> {
        let sizes = self.by_size[slot(lane)]
            .iter()
            .flat_map(move |sizes| sizes.from((bytes, 0)));
        sizes.map(|((bytes, offset), ())| Span::new(offset, bytes))
    }

    /// Gives `heir` what `lane` freed up to `mark`.
    pub fn hand_over(&mut self, lane: LaneId, mark: Mark, heir: Owner) {
        for span in self.of(Some(lane), 0).collect::<Vec<_>>() {
            let (_, owner) = self.by_end.get(span.end()).expect("the indexes agree");
            if matches!(owner, Owner::Lane(_, generation) if generation <= mark) {
                self.unlink(span, owner);
                self.insert(span, heir);
            }
        }
    }
}
