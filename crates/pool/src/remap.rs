//! Replacing the memory under live blocks, at the same addresses: to compact a page that is partly
//! free, or to take one between the card and the host.

use std::cmp::Reverse;

use crate::Pool;
use crate::free::Owner;
use crate::space::{Location, Page};
use crate::zone::{GRANULE, Span};

/// A page, and the new pages that are to replace it. What they leave out is out of the pool until this
/// is given to [`Pool::commit_remap`] or [`Pool::abort_remap`].
#[derive(Debug)]
#[must_use]
pub struct Remap {
    page: Span,
    holes: Vec<Span>,
}

impl Remap {
    /// Replaces a whole page by one of the same size.
    pub fn whole(page: Span) -> Self {
        let holes = Vec::new();
        Self { page, holes }
    }

    /// The old page.
    pub fn page(&self) -> Span {
        self.page
    }

    /// How much smaller the new pages are.
    pub fn freed_bytes(&self) -> u64 {
        Span::total_bytes(&self.holes)
    }

    /// The new pages, in order.
    pub fn parts(&self) -> Vec<Span> {
        let starts = [self.page.offset].into_iter();
        let starts = starts.chain(self.holes.iter().map(|hole| hole.end()));
        let ends = (self.holes.iter().map(|hole| hole.offset)).chain([self.page.end()]);
        let parts = starts
            .zip(ends)
            .map(|(start, end)| Span::between(start, end));
        parts.filter(|part| part.bytes > 0).collect()
    }
}

impl Pool {
    /// While pages are being remapped, a free does not retire host pages. Call this before and after.
    /// It excludes plans and releases, but for [`Self::take_idle_pages`] of the caller's own.
    pub fn set_remapping(&mut self, is_remapping: bool) {
        self.is_remapping = is_remapping;
        self.retire_free_host_pages();
    }

    /// The card's pages that have whole granules free, now or after a fence, with how much. Those with
    /// the least to copy for what they free come first.
    pub fn compactable_pages(&mut self) -> Vec<(Span, u64)> {
        self.flush_all();
        let is_private = |owner: Owner| (owner.arena()).is_some_and(|it| self.is_private(it));
        let pages = self.space.pages_at(Location::Card).map(|page| {
            let holes = self.holes_in(page.span, |owner| !is_private(owner));
            (page.span, Span::total_bytes(&holes))
        });
        let mut pages: Vec<_> = pages.filter(|&(_, bytes)| bytes > 0).collect();
        pages.sort_unstable_by_key(|&(page, bytes)| (Reverse(bytes * 1024 / page.bytes), page));
        pages
    }

    pub(crate) fn free_ranges_in(&self, page: Span) -> impl Iterator<Item = (Span, Owner)> {
        let ranges = self.free.from(page.offset);
        let ranges = ranges.take_while(move |(range, _)| range.offset < page.end());
        ranges.map(move |(range, owner)| (range.overlap(page), owner))
    }

    /// The free granules of a page whose owners are `allowed`.
    fn holes_in(&self, page: Span, allowed: impl Fn(Owner) -> bool) -> Vec<Span> {
        let ranges = self.free_ranges_in(page).filter(|it| allowed(it.1));
        let granules = |run: Span| {
            let start = run.offset.next_multiple_of(GRANULE);
            let end = run.end() / GRANULE * GRANULE;
            (start < end).then(|| Span::between(start, end))
        };
        let runs = Span::joined(ranges.map(|(range, _)| range));
        runs.into_iter().filter_map(granules).collect()
    }

    /// Begins to compact a page, unless it is gone or has no granule that is free for all. The GPU must
    /// be idle, and stay so.
    pub fn begin_compaction(&mut self, page: Span) -> Option<Remap> {
        self.space
            .page_at(page.offset)
            .filter(|it| it.span == page)?;
        let holes = self.holes_in(page, |owner| owner == Owner::Shared);
        for &hole in &holes {
            self.free.carve(hole, &self.space, |_, _| ());
        }
        (!holes.is_empty()).then_some(Remap { page, holes })
    }

    /// Reports that the parts are mapped, to pages at `location`, and that the old page is not.
    pub fn commit_remap(&mut self, remap: Remap, location: Location) {
        // The indexes of free ranges know which of them contain whole pages.
        let ranges: Vec<_> = self.free_ranges_in(remap.page).collect();
        for &(range, _) in &ranges {
            self.free.carve(range, &self.space, |_, _| ());
        }
        let old = self.space.remove_page(remap.page);
        for span in remap.parts() {
            self.space.add_page(Page {
                span,
                location,
                ..old
            });
        }
        (remap.holes.iter()).for_each(|&hole| self.space.set_unmapped(hole));
        for (range, owner) in ranges {
            self.free.insert(range, owner, &self.space);
        }
        self.update_held();
    }

    /// Reports that the old page is where it was.
    pub fn abort_remap(&mut self, remap: Remap) {
        remap.holes.into_iter().for_each(|hole| self.kept(hole));
    }
}
