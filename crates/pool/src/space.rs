//! What is mapped where, and when each address was last in use.

use std::collections::{BTreeMap, BTreeSet};

use crate::Epoch;
use crate::recency::Recency;
use crate::steps::Counted;
use crate::zone::{GRANULE, Layout, Span, Zone};

/// What a page is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// The card's own memory.
    Card,
    /// Pinned host memory, which the card reaches over the link.
    Host,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Page {
    pub span: Span,
    pub location: Location,
    pub recency: Recency,
}

pub(crate) struct AddressSpace {
    layout: Layout,
    /// Each page's size, by the offset at which blocks use it.
    pages: BTreeMap<u64, u64>,
    /// The old addresses of moved pages, which stay mapped until a context fence. They are ordered
    /// by last use, so those that may be unmapped come first.
    retired: BTreeSet<(Epoch, Span)>,
    /// The length of each gap, by its offset. Adjacent gaps are merged.
    gaps: BTreeMap<u64, u64>,
    /// The same for each zone, as length and offset.
    gaps_by_size: [BTreeSet<(u64, u64)>; 2],
    /// For each granule of each zone, the epoch of the last free that touched it.
    used_at: [Vec<Epoch>; 2],
    /// For each granule of each zone, how many granules of its page precede it. Zero with no page.
    index_in_page: [Vec<u8>; 2],
    /// The same pages, in no order.
    records: Vec<Page>,
    /// For each granule of each zone, one more than its page's index there. Zero with no page.
    record_at: [Vec<u32>; 2],
    page_bytes: [u64; 2],
    host_bytes: u64,
}

fn span((&offset, &bytes): (&u64, &u64)) -> Span {
    Span::new(offset, bytes)
}

impl AddressSpace {
    pub fn new(layout: Layout) -> Self {
        let mut space = Self {
            layout,
            pages: BTreeMap::new(),
            retired: BTreeSet::new(),
            gaps: BTreeMap::new(),
            gaps_by_size: Default::default(),
            used_at: Default::default(),
            index_in_page: Default::default(),
            records: Vec::new(),
            record_at: Default::default(),
            page_bytes: [0; 2],
            host_bytes: 0,
        };
        for zone in Zone::BOTH {
            space.add_gap(layout.span(zone));
        }
        space
    }

    pub fn page_bytes(&self, zone: Zone) -> u64 {
        self.page_bytes[zone as usize]
    }

    pub fn held_bytes(&self) -> u64 {
        self.page_bytes.iter().sum()
    }

    /// The part of that which is on the host.
    #[inline]
    pub fn host_bytes(&self) -> u64 {
        self.host_bytes
    }

    fn record_index(&self, offset: u64) -> Option<usize> {
        let (zone, granules) = self.granules(Span::new(offset, 1));
        (*self.record_at[zone].get(granules.start)? as usize).checked_sub(1)
    }

    /// The page that has `offset`, in constant time.
    pub fn page_at(&self, offset: u64) -> Option<&Page> {
        Some(&self.records[self.record_index(offset)?])
    }

    /// The pages that overlap `range`, up to the first address that has none.
    pub fn pages_under(&self, range: Span) -> impl Iterator<Item = &Page> {
        let next = |page: &&Page| self.page_at(page.span.end());
        std::iter::successors(self.page_at(range.offset), next)
            .take_while(move |page| page.span.offset < range.end())
    }

    /// Lets `change` alter the recency of each of those.
    pub fn change_pages_under(&mut self, range: Span, mut change: impl FnMut(&mut Page)) {
        let mut offset = range.offset;
        while let Some(index) = self.record_index(offset).filter(|_| offset < range.end()) {
            change(&mut self.records[index]);
            offset = self.records[index].span.end();
        }
    }

    /// In no order.
    pub fn pages_at(&self, location: Location) -> impl Iterator<Item = &Page> {
        (self.records.iter()).filter(move |page| page.location == location)
    }

    #[cfg(test)]
    pub fn pages(&self) -> impl Iterator<Item = Span> {
        self.pages.iter().map(span).counted()
    }

    /// Each retired address with its last use, oldest first.
    pub fn retired(&self) -> impl Iterator<Item = (Epoch, Span)> {
        self.retired.iter().copied().counted()
    }

    /// The pages that lie wholly inside `range`.
    pub fn pages_in(&self, range: Span) -> impl DoubleEndedIterator<Item = Span> {
        self.pages
            .range(range.offset..range.end())
            .map(span)
            .counted()
            .filter(move |page| page.end() <= range.end())
    }

    /// The total size of [`Self::pages_in`] for a mapped `range`, in constant time.
    #[inline]
    pub fn whole_page_bytes(&self, range: Span) -> u64 {
        if range.bytes < GRANULE {
            return 0;
        }
        let zone = self.layout.zone_at(range.offset);
        let start = range.offset - self.layout.span(zone).offset;
        let places = &self.index_in_page[zone as usize];
        let place = |granule: u64| places.get(granule as usize).map_or(0, |&it| u64::from(it));
        let end = (start + range.bytes) / GRANULE;
        let end = end - place(end);
        let first = (start.div_ceil(GRANULE)..end).find(|&granule| place(granule) == 0);
        first.map_or(0, |first| (end - first) * GRANULE)
    }

    /// The gaps whose length is in `lengths`, shortest first.
    pub fn gaps(
        &self,
        zone: Zone,
        lengths: std::ops::Range<u64>,
    ) -> impl DoubleEndedIterator<Item = Span> {
        let gaps = self.gaps_by_size[zone as usize].range((lengths.start, 0)..(lengths.end, 0));
        (gaps.map(|&(bytes, offset)| Span::new(offset, bytes))).counted()
    }

    fn add_gap(&mut self, gap: Span) {
        self.gaps.insert(gap.offset, gap.bytes);
        let zone = self.layout.zone_at(gap.offset);
        self.gaps_by_size[zone as usize].insert((gap.bytes, gap.offset));
    }

    /// Removes the gap that starts at `offset`, if there is one, and returns its length.
    fn remove_gap(&mut self, offset: u64) -> u64 {
        let bytes = self.gaps.remove(&offset).unwrap_or(0);
        self.gaps_by_size[self.layout.zone_at(offset) as usize].remove(&(bytes, offset));
        bytes
    }

    pub fn gap_bytes_after(&self, offset: u64) -> u64 {
        self.gaps.get(&offset).copied().unwrap_or(0)
    }

    /// The last gap that starts before `offset`.
    fn gap_before(&self, offset: u64) -> Option<Span> {
        self.gaps.range(..offset).next_back().map(span)
    }

    pub fn gap_bytes_before(&self, offset: u64) -> u64 {
        self.gap_before(offset)
            .filter(|gap| gap.end() == offset)
            .map_or(0, |gap| gap.bytes)
    }

    fn granules(&self, range: Span) -> (usize, std::ops::Range<usize>) {
        let zone = self.layout.zone_at(range.offset);
        let start = range.offset - self.layout.span(zone).offset;
        (
            zone as usize,
            (start / GRANULE) as usize..(start + range.bytes).div_ceil(GRANULE) as usize,
        )
    }

    pub fn touch(&mut self, range: Span, now: Epoch) {
        let (zone, granules) = self.granules(range);
        self.used_at[zone][granules].fill(now);
    }

    pub fn used_at(&self, range: Span) -> Epoch {
        let (zone, granules) = self.granules(range);
        self.used_at[zone][granules]
            .iter()
            .copied()
            .max()
            .unwrap_or(Epoch::NEVER)
    }

    /// Records that `range`, which was in a gap, is mapped.
    pub fn set_mapped(&mut self, range: Span, now: Epoch) {
        let gap = self
            .gap_before(range.offset + 1)
            .expect("a mapped range was in a gap");
        self.remove_gap(gap.offset);
        gap.without(range).for_each(|rest| self.add_gap(rest));
        let (zone, granules) = self.granules(range);
        let len = self.used_at[zone].len().max(granules.end);
        self.used_at[zone].resize(len, Epoch::NEVER);
        self.index_in_page[zone].resize(len, 0);
        self.record_at[zone].resize(len, 0);
        self.touch(range, now);
    }

    /// Records that `range`, a retired address or a removed page, is unmapped.
    pub fn set_unmapped(&mut self, range: Span) {
        self.unretire(range);
        let start = range.offset - self.gap_bytes_before(range.offset);
        let bytes = self.remove_gap(start) + range.bytes + self.remove_gap(range.end());
        self.add_gap(Span::new(start, bytes));
    }

    pub fn add_page(&mut self, page: Page) {
        let span = page.span;
        self.pages.insert(span.offset, span.bytes);
        self.records.push(page);
        self.set_record(span, self.records.len());
        let (zone, granules) = self.granules(span);
        self.page_bytes[zone] += span.bytes;
        self.host_bytes += span.bytes * u64::from(page.location == Location::Host);
        for (entry, place) in self.index_in_page[zone][granules].iter_mut().zip(0..) {
            *entry = place;
        }
    }

    pub fn remove_page(&mut self, span: Span) -> Page {
        self.pages.remove(&span.offset);
        let index = self.record_index(span.offset).expect("a page is there");
        let page = self.records.swap_remove(index);
        self.set_record(span, 0);
        if let Some(swapped) = self.records.get(index) {
            self.set_record(swapped.span, index + 1);
        }
        let (zone, granules) = self.granules(span);
        self.page_bytes[zone] -= span.bytes;
        self.host_bytes -= span.bytes * u64::from(page.location == Location::Host);
        self.index_in_page[zone][granules].fill(0);
        page
    }

    fn set_record(&mut self, page: Span, entry: usize) {
        let (zone, granules) = self.granules(page);
        self.record_at[zone][granules].fill(entry as u32);
    }

    /// Undoes [`Self::retire`].
    pub fn unretire(&mut self, range: Span) {
        self.retired.remove(&(self.used_at(range), range));
    }

    /// No free touches a retired address, so its key stays valid until it is unmapped.
    pub fn retire(&mut self, range: Span) {
        self.retired.insert((self.used_at(range), range));
    }
}
