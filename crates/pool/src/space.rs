//! What is mapped where, and when each address was last in use.

use std::collections::BTreeMap;

use crate::Mark;
use crate::zone::{GRANULE, Layout, Span, Zone};

pub(crate) struct Space {
    layout: Layout,
    /// Each page's size, by the offset at which blocks use it.
    pages: BTreeMap<u64, u64>,
    /// The old addresses of moved pages: still mapped, and of no use until they are unmapped.
    retired: BTreeMap<u64, u64>,
    /// The length of each unmapped stretch, by its offset. Neighbours are merged.
    holes: BTreeMap<u64, u64>,
    /// For each granule of each zone, the time of the last free that touched it.
    used_at: [Vec<Mark>; 2],
    page_bytes: [u64; 2],
}

fn span((&offset, &bytes): (&u64, &u64)) -> Span {
    Span::new(offset, bytes)
}

impl Space {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            pages: BTreeMap::new(),
            retired: BTreeMap::new(),
            holes: Zone::BOTH
                .map(|zone| layout.span(zone))
                .into_iter()
                .map(|all| (all.offset, all.bytes))
                .collect(),
            used_at: Default::default(),
            page_bytes: [0; 2],
        }
    }

    pub fn page_bytes(&self, zone: Zone) -> u64 {
        self.page_bytes[zone as usize]
    }

    pub fn held_bytes(&self) -> u64 {
        self.page_bytes.iter().sum()
    }

    pub fn pages(&self) -> impl Iterator<Item = Span> {
        self.pages.iter().map(span)
    }

    pub fn retired(&self) -> impl Iterator<Item = Span> {
        self.retired.iter().map(span)
    }

    /// The pages that lie wholly inside `range`.
    pub fn pages_in(&self, range: Span) -> impl DoubleEndedIterator<Item = Span> {
        self.pages
            .range(range.offset..range.end())
            .map(span)
            .filter(move |page| page.end() <= range.end())
    }

    pub fn holes(&self, zone: Zone) -> impl Iterator<Item = Span> {
        let all = self.layout.span(zone);
        self.holes.range(all.offset..all.end()).map(span)
    }

    pub fn room_after(&self, offset: u64) -> u64 {
        self.holes.get(&offset).copied().unwrap_or(0)
    }

    pub fn room_before(&self, offset: u64) -> u64 {
        self.holes
            .range(..offset)
            .next_back()
            .map(span)
            .filter(|hole| hole.end() == offset)
            .map_or(0, |hole| hole.bytes)
    }

    fn granules(&self, range: Span) -> (usize, std::ops::Range<usize>) {
        let zone = self.layout.zone_at(range.offset);
        let start = range.offset - self.layout.span(zone).offset;
        (
            zone as usize,
            (start / GRANULE) as usize..(start + range.bytes).div_ceil(GRANULE) as usize,
        )
    }

    pub fn touch(&mut self, range: Span, now: Mark) {
        let (zone, granules) = self.granules(range);
        self.used_at[zone][granules].fill(now);
    }

    pub fn used_at(&self, range: Span) -> Mark {
        let (zone, granules) = self.granules(range);
        self.used_at[zone][granules]
            .iter()
            .copied()
            .max()
            .unwrap_or(Mark::NEVER)
    }

    /// Notes that `range`, which was in a hole, is mapped.
    pub fn fill(&mut self, range: Span, now: Mark) {
        let hole = self
            .holes
            .range(..=range.offset)
            .next_back()
            .map(span)
            .expect("a mapped range was in a hole");
        self.holes.remove(&hole.offset);
        for rest in [
            Span::between(hole.offset, range.offset),
            Span::between(range.end(), hole.end()),
        ] {
            if rest.bytes > 0 {
                self.holes.insert(rest.offset, rest.bytes);
            }
        }
        let (zone, granules) = self.granules(range);
        let used_at = &mut self.used_at[zone];
        used_at.resize(used_at.len().max(granules.end), Mark::NEVER);
        self.touch(range, now);
    }

    /// Notes that `range`, a retired address or a removed page, is unmapped.
    pub fn vacate(&mut self, range: Span) {
        self.retired.remove(&range.offset);
        let before = self.room_before(range.offset);
        let after = self.holes.remove(&range.end()).unwrap_or(0);
        self.holes
            .insert(range.offset - before, before + range.bytes + after);
    }

    pub fn add_page(&mut self, page: Span) {
        self.pages.insert(page.offset, page.bytes);
        self.page_bytes[self.layout.zone_at(page.offset) as usize] += page.bytes;
    }

    pub fn remove_page(&mut self, page: Span) {
        self.pages.remove(&page.offset);
        self.page_bytes[self.layout.zone_at(page.offset) as usize] -= page.bytes;
    }

    pub fn retire(&mut self, range: Span) {
        self.retired.insert(range.offset, range.bytes);
    }
}
