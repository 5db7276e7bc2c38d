//! The pool's account.

use crate::Pool;
use crate::free::Owner;
use crate::zone::Span;

/// The figures that cost nothing to read. All of them include forwarded memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Allocated and not yet freed, as asked for.
    pub live_bytes: u64,
    /// Taken from the driver.
    pub held_bytes: u64,
    /// The part of both that the driver serves itself.
    pub forwarded_bytes: u64,
    /// The most that was ever live.
    pub peak_live_bytes: u64,
    /// The most that was ever held.
    pub peak_held_bytes: u64,
    /// How many blocks were ever allocated or forwarded.
    pub allocations: u64,
}

impl Pool {
    /// The running figures.
    pub fn usage(&self) -> Usage {
        Usage {
            live_bytes: self.live_bytes,
            held_bytes: self.space.held_bytes() + self.forwarded_bytes,
            forwarded_bytes: self.forwarded_bytes,
            peak_live_bytes: self.peak_live_bytes,
            peak_held_bytes: self.peak_held_bytes,
            allocations: self.allocations,
        }
    }

    /// Freed, but the GPU may still be using it.
    pub fn pending_bytes(&self) -> u64 {
        let recent = self.lanes.iter().flat_map(|lane| &lane.recent).flat_map(|recent| recent.iter());
        let merged = self.lane_ids().flat_map(|lane| self.free.of(Some(lane), 0));
        recent.chain(merged).map(|span| span.bytes).sum()
    }

    /// Free for anyone, on pages that no live block pins.
    pub fn cached_bytes(&mut self) -> u64 {
        self.lane_ids().for_each(|lane| self.flush_lane(lane));
        self.space.pages().filter_map(|page| self.settled_bytes_if_free(page)).sum()
    }

    fn settled_bytes_if_free(&self, page: Span) -> Option<u64> {
        let (mut offset, mut settled) = (page.offset, 0);
        let mut ranges = self.free.from(offset);
        while offset < page.end() {
            let (range, owner) = ranges.next().filter(|(range, _)| range.offset <= offset)?;
            let end = range.end().min(page.end());
            if owner == Owner::Anyone {
                settled += end - offset;
            }
            offset = end;
        }
        Some(settled)
    }

    /// Counts memory that the driver serves itself, so that the peaks are those of the sum.
    pub fn add_forwarded(&mut self, bytes: u64) {
        self.forwarded_bytes += bytes;
        self.live_bytes += bytes;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
        self.allocations += 1;
        self.note_held();
    }

    /// Undoes [`Self::add_forwarded`].
    pub fn remove_forwarded(&mut self, bytes: u64) {
        self.forwarded_bytes -= bytes;
        self.live_bytes -= bytes;
    }

    pub(crate) fn note_held(&mut self) {
        self.peak_held_bytes = self.peak_held_bytes.max(self.usage().held_bytes);
    }
}
