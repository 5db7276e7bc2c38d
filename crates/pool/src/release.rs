//! What may be unmapped. The driver does not wait for kernels, so an address qualifies only once a
//! context-wide fence has followed its last free.

use crate::free::Owner;
use crate::zone::{GRANULE, Span};
use crate::{Mark, Pool};

impl Pool {
    /// The old addresses of moved pages that may be unmapped now.
    pub fn unmappable(&self) -> impl Iterator<Item = Span> {
        self.space
            .retired()
            .filter(|&span| self.space.used_at(span) <= self.fenced)
    }

    /// Whether any moved page's old address is still mapped.
    pub fn has_retired(&self) -> bool {
        self.space.retired().next().is_some()
    }

    /// An address from [`Self::unmappable`] is unmapped.
    pub fn unmapped(&mut self, span: Span) {
        self.space.vacate(span);
    }

    /// Whether some page might be wholly free, now or after a fence. It errs towards yes.
    pub fn may_release(&self) -> bool {
        self.free
            .of(None, GRANULE)
            .any(|range| self.space.pages_in(range).next().is_some())
            || self.has_pending_besides(None)
    }

    /// Sets aside at most `count` wholly free pages that nobody has used since `unused_since`. Each
    /// goes to [`Self::released`] or [`Self::kept`]. Plans and releases must take turns.
    pub fn take_idle_pages(&mut self, unused_since: Mark, count: usize) -> Vec<Span> {
        let cutoff = unused_since.min(self.fenced);
        // From the top down, since blocks are placed from the bottom up.
        let free_pages = self
            .free
            .of(None, GRANULE)
            .flat_map(|range| self.space.pages_in(range).rev());
        let pages: Vec<Span> = free_pages
            .filter(|&page| self.space.used_at(page) <= cutoff)
            .take(count)
            .collect();
        for &page in &pages {
            self.free.carve(page, |_, _| ());
        }
        pages
    }

    /// A page that was set aside is unmapped, and no longer the pool's.
    pub fn released(&mut self, page: Span) {
        self.space.remove_page(page);
        self.space.vacate(page);
        // What was learnt of the program's habits was learnt of a phase that is over.
        (self.slack, self.most_runs) = Default::default();
        self.note_held();
    }

    /// A page that was set aside stays.
    pub fn kept(&mut self, page: Span) {
        self.free.insert(page, Owner::Anyone);
    }
}
