//! Decides what may be unmapped. `cuMemUnmap` does not wait for kernels, so an address qualifies
//! only once a context fence that began after its last free has completed.

use crate::free::Owner;
use crate::zone::{Span, Zone};
use crate::{Epoch, Pool};

impl Pool {
    /// The old addresses of moved pages, and the retired host pages, that may be unmapped now.
    pub fn unmappable(&self) -> impl Iterator<Item = Span> {
        self.space
            .retired()
            .map_while(|(used_at, span)| (used_at <= self.fenced).then_some(span))
    }

    /// Whether any moved page's old address is still mapped.
    pub fn has_retired(&self) -> bool {
        self.space.retired().next().is_some()
    }

    /// Reports that an address from [`Self::unmappable`] has been unmapped.
    pub fn unmapped(&mut self, span: Span) {
        self.retired_host_pages.remove(&span);
        self.space.set_unmapped(span);
    }

    /// Whether some page may be wholly free, now or after a fence. False positives are possible.
    pub fn may_release(&self) -> bool {
        let has_page = |zone| !(self.free.runs_with_pages(zone, None, 1, &self.space)).is_empty();
        Zone::BOTH.into_iter().any(has_page) || self.has_pending_besides(None)
    }

    /// Takes out of the pool at most `count` wholly free pages that have not been used after
    /// `unused_since`. Pass each to [`Self::released`] or [`Self::kept`]. Only one plan or release
    /// may be in progress at a time.
    pub fn take_idle_pages(&mut self, unused_since: Epoch, count: usize) -> Vec<Span> {
        let cutoff = unused_since.min(self.fenced);
        let (mut pages, mut has_searched) = (Vec::new(), false);
        while pages.len() < count {
            match self.idle_pages.pop() {
                Some(page) if self.is_idle(page, cutoff) => {
                    self.free.carve(page, &self.space, |_, _| ());
                    pages.push(page);
                }
                Some(_) => {}
                None if has_searched => break,
                None => (self.idle_pages, has_searched) = (self.find_idle_pages(cutoff), true),
            }
        }
        pages
    }

    /// The last is to be released first: the highest page of the shortest run, since blocks are
    /// placed from the bottom up.
    fn find_idle_pages(&self, cutoff: Epoch) -> Vec<Span> {
        let runs = (Zone::BOTH.into_iter())
            .flat_map(|zone| (self.free).runs_with_pages(zone, None, u64::MAX, &self.space));
        let pages = runs.rev().flat_map(|run| self.space.pages_in(run));
        (pages.filter(|&page| self.space.used_at(page) <= cutoff)).collect()
    }

    /// Since the search, the page may have been used, moved or replaced by one of another size.
    fn is_idle(&self, page: Span, cutoff: Epoch) -> bool {
        let ranges = self.free.zone(self.layout.zone_at(page.offset));
        (ranges.run_at(page.offset, None)).is_some_and(|run| page.end() <= run.end())
            && self.space.pages_in(page).next() == Some(page)
            && self.space.used_at(page) <= cutoff
    }

    /// Reports that a page from [`Self::take_idle_pages`] has been unmapped and released.
    pub fn released(&mut self, page: Span) {
        self.space.remove_page(page);
        self.space.set_unmapped(page);
        self.update_held();
        self.headroom.note_release(page.bytes, &self.usage);
        self.peak_run_count = 0;
    }

    /// Returns a page from [`Self::take_idle_pages`] to the pool.
    pub fn kept(&mut self, page: Span) {
        self.free.insert(page, Owner::Shared, &self.space);
    }
}
