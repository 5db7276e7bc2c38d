//! What must hold after every call, and the figures that the pool must report.

use crate::Usage;

use super::steps::Pick;
use super::world::World;

#[derive(Default)]
pub struct Account {
    pub allocations: u64,
    forwarded: Vec<u64>,
    /// The figures at the last check, for their peaks.
    last: Usage,
}

impl World {
    pub fn add_forwarded(&mut self, bytes: u64) {
        self.pool.add_forwarded(bytes);
        self.account.forwarded.push(bytes);
        self.account.allocations += 1;
    }

    pub fn remove_forwarded(&mut self, pick: Pick) {
        let forwarded = &mut self.account.forwarded;
        if let Some(index) = pick.checked_rem(forwarded.len()) {
            self.pool.remove_forwarded(forwarded.swap_remove(index));
        }
    }

    pub fn restart_peaks(&mut self) {
        self.pool.restart_ordered_peak();
        self.pool.restart_reserved_peak();
        self.account.last.peak_ordered_bytes = 0;
        self.account.last.peak_reserved_bytes = 0;
    }

    /// Changes nothing in the pool, and holds during a plan or a release too.
    pub fn check(&mut self) {
        self.check_blocks();
        self.check_usage();
        assert_eq!(self.pool.has_retired(), self.memory.has_retired());
        for span in self.pool.unmappable() {
            self.memory.assert_may_unmap(span, true, self.order.fenced);
        }
    }

    fn check_blocks(&self) {
        let spans = || self.live.iter().map(|live| live.span);
        let mut extents: Vec<_> = (self.live.iter())
            .flat_map(|it| self.memory.extents(it.padded))
            .collect();
        extents.sort_unstable();
        for pair in extents.windows(2) {
            assert!(!pair[0].overlaps(pair[1]), "live blocks share {pair:?}");
        }

        let edges = spans().flat_map(|it| [it.offset, it.end() - 1, it.end()]);
        let freed = self.freed_offsets.last().copied();
        for offset in edges.chain(freed).chain([self.address_bytes - 1]) {
            let mut live = self.live.iter();
            let owner = live.find(|it| (it.span.offset..it.span.end()).contains(&offset));
            assert_eq!(self.pool.block_at(offset), owner.map(|live| live.block()));
        }
    }

    fn check_usage(&mut self) {
        let forwarded_bytes: u64 = self.account.forwarded.iter().sum();
        let live_bytes = forwarded_bytes + self.live.iter().map(|it| it.span.bytes).sum::<u64>();
        let held_bytes = forwarded_bytes + self.memory.pages().map(|it| it.bytes).sum::<u64>();
        let ordered = self.live.iter().filter(|live| live.arena.is_some());
        let ordered_bytes: u64 = ordered.map(|live| live.span.bytes).sum();
        let reserved_bytes = held_bytes - live_bytes + ordered_bytes;
        let (usage, last) = (self.pool.usage(), self.account.last);
        let expected = Usage {
            host_bytes: 0,
            live_bytes,
            held_bytes,
            forwarded_bytes,
            ordered_bytes,
            allocations: self.account.allocations,
            peak_live_bytes: last.peak_live_bytes.max(live_bytes),
            peak_held_bytes: last.peak_held_bytes.max(held_bytes),
            peak_ordered_bytes: last.peak_ordered_bytes.max(ordered_bytes),
            peak_reserved_bytes: last.peak_reserved_bytes.max(reserved_bytes),
        };
        assert_eq!(usage, expected);
        assert_eq!(usage.reserved_bytes(), reserved_bytes);
        assert!(live_bytes + self.pool.pending_bytes() <= held_bytes);
        self.account.last = expected;
    }

    /// A step of its own, since counting changes the pool's state, which could hide a fault.
    pub fn check_cached(&mut self) {
        let (pending_bytes, cached_bytes) = (self.pool.pending_bytes(), self.pool.cached_bytes());
        let (usage, unpinned_bytes) = (self.pool.usage(), self.unpinned_bytes());
        assert!(pending_bytes >= self.order.pending_bytes());
        assert!(usage.live_bytes + pending_bytes + cached_bytes <= usage.held_bytes);
        assert!(cached_bytes <= unpinned_bytes && unpinned_bytes <= cached_bytes + pending_bytes);
        assert!(unpinned_bytes == 0 || self.pool.may_release());
    }
}
