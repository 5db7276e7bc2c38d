//! The table of PyTorch's live blocks. PyTorch's own work between two blocks drives a table out of the
//! processor's caches, so changes wait in a short list, and in a batch their misses overlap.

use std::collections::HashMap;

use ebbtide_sites::SiteId;
use foldhash::fast::FixedState;

const BATCH: usize = 128;
/// Freed blocks are swept out once they outnumber the live ones by this many.
const SPARE_ENTRIES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inner {
    pub bytes: u64,
    pub site: SiteId,
    pub card: u32,
}

impl Inner {
    /// Stands for a free, since no block is empty.
    const GONE: Self = Self {
        bytes: 0,
        site: 0,
        card: 0,
    };
}

/// The count comes first, to share a cache line with the lock around it.
#[repr(C)]
pub struct Blocks {
    change_count: usize,
    changes: [(u64, Inner); BATCH],
    /// A freed block keeps its entry, since its address soon comes back. Every change is then the same
    /// steps, which the processor can foresee.
    by_address: HashMap<u64, Inner, FixedState>,
    sweep_above: usize,
}

impl Blocks {
    pub const fn new() -> Self {
        Self {
            changes: [(0, Inner::GONE); BATCH],
            change_count: 0,
            sweep_above: 0,
            by_address: HashMap::with_hasher(FixedState::with_seed(0)),
        }
    }

    #[inline]
    pub fn insert(&mut self, address: u64, block: Inner) {
        self.changes[self.change_count] = (address, block);
        self.change_count += 1;
        if self.change_count == BATCH {
            self.catch_up();
        }
    }

    #[inline]
    pub fn remove(&mut self, address: u64) {
        self.insert(address, Inner::GONE);
    }

    pub fn on(&mut self, card: u32) -> Vec<(u64, Inner)> {
        self.catch_up();
        let all = self.by_address.iter().map(|(&at, &block)| (at, block));
        all.filter(|(_, block)| block.bytes > 0 && block.card == card)
            .collect()
    }

    #[cold]
    #[inline(never)]
    fn catch_up(&mut self) {
        for &(address, block) in &self.changes[..std::mem::take(&mut self.change_count)] {
            self.by_address.insert(address, block);
        }
        if self.by_address.len() > self.sweep_above {
            self.by_address.retain(|_, block| block.bytes > 0);
            self.sweep_above = 2 * self.by_address.len() + SPARE_ENTRIES;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_take_effect_in_order_wherever_a_batch_ends() {
        let block = |bytes, card| Inner {
            bytes,
            site: 7,
            card,
        };
        for rounds in 1..2 * BATCH as u64 {
            let mut blocks = Blocks::new();
            blocks.insert(512, block(1, 1));
            for round in 1..=rounds {
                blocks.remove(1024);
                blocks.insert(1024, block(round, 0));
                blocks.remove(4096);
            }
            assert_eq!(blocks.on(0), [(1024, block(rounds, 0))]);
            blocks.remove(1024);
            assert_eq!(blocks.on(0), []);
            assert_eq!(blocks.on(1), [(512, block(1, 1))]);
        }
    }

    #[test]
    fn freed_addresses_do_not_pile_up() {
        let kept = Inner {
            bytes: 512,
            site: 7,
            card: 0,
        };
        let mut blocks = Blocks::new();
        blocks.insert(0, kept);
        for address in 1..100_000 {
            blocks.insert(512 * address, kept);
            blocks.remove(512 * address);
        }
        assert_eq!(blocks.on(0), [(0, kept)]);
        assert!(blocks.by_address.len() < 2 * SPARE_ENTRIES);
    }
}
