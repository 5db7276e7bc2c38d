//! The mapped free ranges of both zones, and the choice among them.

pub(crate) use crate::ranges::Owner;
use crate::ranges::Ranges;
use crate::zone::{GRANULE, Layout, Span, Zone};
use crate::{LaneId, Mark};

/// How many ranges and lanes one call may look at.
const WALK_LIMIT: usize = 256;

/// The small zone is always indexed by size. The large one is walked while its ranges are few, and an
/// index would then double the cost of a call for nothing.
pub(crate) struct FreeRanges {
    layout: Layout,
    zones: [Ranges; 2],
    lane_count: usize,
}

impl FreeRanges {
    pub fn new(layout: Layout) -> Self {
        let mut zones: [Ranges; 2] = Default::default();
        zones[Zone::Small as usize].index(0);
        Self {
            layout,
            zones,
            lane_count: 0,
        }
    }

    pub fn add_lane(&mut self) {
        self.lane_count += 1;
        for ranges in self.zones.iter_mut().filter(|ranges| ranges.is_indexed()) {
            ranges.index(self.lane_count);
        }
        self.review_index();
    }

    #[inline]
    fn large_load(&self) -> usize {
        self.zones[Zone::Large as usize].len() + self.lane_count + 1
    }

    /// The index outlasts the need for it by a good way, so that it is seldom built.
    #[inline]
    fn review_index(&mut self) {
        let load = self.large_load();
        let large = &mut self.zones[Zone::Large as usize];
        if !large.is_indexed() && load >= WALK_LIMIT {
            large.index(self.lane_count);
        } else if large.is_indexed() && load < WALK_LIMIT / 2 {
            large.drop_index();
        }
    }

    #[inline]
    fn zone_of(&mut self, span: Span) -> &mut Ranges {
        &mut self.zones[self.layout.zone_at(span.offset) as usize]
    }

    /// The ranges that end after `offset`, in order.
    pub fn from(&self, offset: u64) -> impl Iterator<Item = (Span, Owner)> {
        (self.zones.iter()).flat_map(move |ranges| ranges.from(offset))
    }

    pub fn insert(&mut self, span: Span, owner: Owner) {
        self.zone_of(span).insert(span, owner);
        self.review_index();
    }

    /// Removes `span`, all of which must be free, and reports each piece with its owner.
    pub fn carve(&mut self, span: Span, taken: impl FnMut(Span, Owner)) {
        self.zone_of(span).carve(span, taken);
        self.review_index();
    }

    fn take(&mut self, offset: u64, bytes: u64) -> u64 {
        self.carve(Span::new(offset, bytes), |_, _| ());
        offset
    }

    /// Cuts `bytes` from the smallest single range that `lane` may use. The zone must be indexed.
    pub fn take_best(&mut self, bytes: u64, zone: Zone, lane: Option<LaneId>) -> Option<u64> {
        let best = |lane| self.zones[zone as usize].indexed(lane, bytes).next();
        let own = lane.and_then(|_| best(lane));
        let fits = own.into_iter().chain(best(None));
        let range = fits.min_by_key(|range| (range.bytes, range.offset))?;
        Some(self.take(range.offset, bytes))
    }

    /// Cuts `bytes` from the smallest run of neighbouring ranges that `lane` may use.
    pub fn take_best_run(&mut self, bytes: u64, zone: Zone, lane: Option<LaneId>) -> Option<u64> {
        // The best single range may be a piece of a longer run, and a block in the middle of that
        // costs page moves later. So large ranges are walked, while they are few.
        let run = if zone == Zone::Large && self.large_load() < WALK_LIMIT {
            self.walk_for_best(bytes, lane)
        } else if let Some(offset) = self.take_best(bytes, zone, lane) {
            return Some(offset);
        } else {
            self.runs(zone, lane)
                .into_iter()
                .filter(|run| run.bytes >= bytes)
                .min_by_key(|run| run.bytes)
        }?;
        Some(self.take(run.offset, bytes))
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
        let found = self.zones[Zone::Large as usize]
            .all()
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

    /// The longest stretches of neighbouring ranges that `lane` may use, in order of address.
    pub fn runs(&self, zone: Zone, lane: Option<LaneId>) -> Vec<Span> {
        let ranges = &self.zones[zone as usize];
        let usable = |range: Option<(Span, Owner)>| {
            range.and_then(|(span, owner)| owner.admits(lane).then_some(span))
        };
        // The small zone can hold a million crumbs. Only those that may cover a page, or lie where
        // the zone grows, are worth a look.
        let (smallest, top) = match zone {
            Zone::Small => (GRANULE / 4, usable(ranges.last())),
            Zone::Large => (0, None),
        };
        let holders = std::iter::once(None).chain(lane.map(Some));
        let seeds = holders.flat_map(|holder| ranges.of(holder, smallest));
        let mut seeds: Vec<u64> = seeds.chain(top).map(|span| span.offset).collect();
        seeds.sort_unstable();

        let mut runs: Vec<Span> = Vec::new();
        for seed in seeds {
            if runs.last().is_some_and(|run| seed < run.end()) {
                continue;
            }
            let (mut start, mut end) = (seed, seed);
            while let Some(before) = usable(ranges.ending_at(start)) {
                start = before.offset;
            }
            for (range, owner) in ranges.from(seed) {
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
    /// In each zone the smallest come first.
    pub fn of(&self, lane: Option<LaneId>, bytes: u64) -> impl Iterator<Item = Span> {
        (self.zones.iter()).flat_map(move |ranges| ranges.of(lane, bytes))
    }

    pub fn has_any_of(&self, lane: LaneId) -> bool {
        self.zones.iter().any(|ranges| ranges.has_any_of(lane))
    }

    /// Gives `heir` what `lane` freed up to `mark`.
    pub fn hand_over(&mut self, lane: LaneId, mark: Mark, heir: Owner) {
        for span in self.of(Some(lane), 0).collect::<Vec<_>>() {
            let ranges = self.zone_of(span);
            let (_, owner) = ranges.ending_at(span.end()).expect("the indexes agree");
            if matches!(owner, Owner::Lane(_, generation) if generation <= mark) {
                ranges.carve(span, |_, _| ());
                ranges.insert(span, heir);
            }
        }
        self.review_index();
    }
}
