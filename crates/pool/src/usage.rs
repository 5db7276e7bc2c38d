//! The pool's statistics.

use crate::free::Owner;
use crate::space::Location;
use crate::zone::{Span, Zone};
use crate::{Pool, cache};

/// Counters that take constant time to read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Usage {
    // Those that each call changes come first.
    /// Allocated and not yet freed, as asked for.
    pub live_bytes: u64,
    /// The most that was ever live.
    pub peak_live_bytes: u64,
    /// How many blocks were ever allocated or forwarded.
    pub allocations: u64,
    /// The live bytes that were allocated in stream order.
    pub ordered_bytes: u64,
    /// Their peak since [`Pool::restart_ordered_peak`].
    pub peak_ordered_bytes: u64,
    /// Taken from the driver, on the card or on the host.
    pub held_bytes: u64,
    /// The part of that which is on the host.
    pub host_bytes: u64,
    /// The part of live and held memory that the driver allocated itself.
    pub forwarded_bytes: u64,
    /// The most that was ever held on the card.
    pub peak_held_bytes: u64,
    /// The peak of [`Self::reserved_bytes`] since [`Pool::restart_reserved_peak`].
    pub peak_reserved_bytes: u64,
}

impl Usage {
    /// What is held on the card.
    pub fn card_bytes(&self) -> u64 {
        self.held_bytes - self.host_bytes
    }

    /// Held memory, less the live blocks that were not allocated in stream order.
    pub fn reserved_bytes(&self) -> u64 {
        self.held_bytes - (self.live_bytes - self.ordered_bytes)
    }

    #[inline]
    pub(crate) fn count(&mut self, bytes: u64, ordered: bool) {
        self.live_bytes += bytes;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
        self.allocations += 1;
        if ordered {
            self.ordered_bytes += bytes;
            self.peak_ordered_bytes = self.peak_ordered_bytes.max(self.ordered_bytes);
        }
    }

    #[inline]
    pub(crate) fn uncount(&mut self, bytes: u64, ordered: bool) {
        self.live_bytes -= bytes;
        if ordered {
            self.ordered_bytes -= bytes;
        }
    }
}

impl Pool {
    /// The current counters.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// Lowers `peak_ordered_bytes` to the present figure.
    pub fn restart_ordered_peak(&mut self) {
        self.usage.peak_ordered_bytes = self.usage.ordered_bytes;
    }

    /// Lowers `peak_reserved_bytes` to the present figure.
    pub fn restart_reserved_peak(&mut self) {
        self.usage.peak_reserved_bytes = self.usage.reserved_bytes();
    }

    /// Freed, but the GPU may still be using it.
    pub fn pending_bytes(&self) -> u64 {
        (self.active_arenas.iter())
            .map(|&(_, arena)| self.pending_bytes_on(arena))
            .sum()
    }

    /// The part of that which is on host pages. It visits every page.
    pub fn pending_host_bytes(&mut self) -> u64 {
        self.flush_all();
        let pages = self.space.pages_at(Location::Host);
        let ranges = pages.flat_map(|page| self.free_ranges_in(page.span));
        let pending = ranges.filter(|&(_, owner)| owner != Owner::Shared);
        pending.map(|(range, _)| range.bytes).sum()
    }

    /// Free for any stream, on pages of the card that no live block pins. It visits every page.
    pub fn cached_bytes(&mut self) -> u64 {
        self.flush_all();
        let pages = self.space.pages_at(Location::Card);
        (pages.filter_map(|page| self.shared_bytes_if_free(page.span))).sum()
    }

    fn shared_bytes_if_free(&self, page: Span) -> Option<u64> {
        let (mut offset, mut shared) = (page.offset, 0);
        let mut ranges = self.free.from(offset);
        while offset < page.end() {
            let (range, owner) = ranges.next().filter(|(range, _)| range.offset <= offset)?;
            let end = range.end().min(page.end());
            if owner == Owner::Shared {
                shared += end - offset;
            }
            offset = end;
        }
        Some(shared)
    }

    /// Counts memory that the driver allocated itself, so that the peaks cover both kinds together.
    pub fn add_forwarded(&mut self, bytes: u64) {
        self.usage.forwarded_bytes += bytes;
        self.usage.count(bytes, false);
        self.update_held();
    }

    /// Undoes [`Self::add_forwarded`].
    pub fn remove_forwarded(&mut self, bytes: u64) {
        self.usage.forwarded_bytes -= bytes;
        self.usage.uncount(bytes, false);
        self.update_held();
    }

    #[inline(never)]
    pub(crate) fn update_held(&mut self) {
        self.pads = cache::may_pad(self.space.page_bytes(Zone::Small), self.space.held_bytes());
        let usage = &mut self.usage;
        usage.held_bytes = self.space.held_bytes() + usage.forwarded_bytes;
        usage.host_bytes = self.space.host_bytes();
        usage.peak_held_bytes = usage.peak_held_bytes.max(usage.card_bytes());
        usage.peak_reserved_bytes = usage.peak_reserved_bytes.max(usage.reserved_bytes());
    }
}
