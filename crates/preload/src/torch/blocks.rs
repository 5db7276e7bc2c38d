//! The table of PyTorch's live blocks. PyTorch's own work between two blocks drives a table out of the
//! processor's caches, so changes wait in a short list, and in a batch their misses overlap.

use std::collections::HashMap;

use ebbtide_sites::SiteId;
use foldhash::fast::FixedState;

const BATCH: usize = 128;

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

pub struct Blocks {
    changes: [(u64, Inner); BATCH],
    change_count: usize,
    by_address: HashMap<u64, Inner, FixedState>,
}

impl Blocks {
    pub const fn new() -> Self {
        Self {
            changes: [(0, Inner::GONE); BATCH],
            change_count: 0,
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
        all.filter(|(_, block)| block.card == card).collect()
    }

    #[inline(never)]
    fn catch_up(&mut self) {
        for &(address, block) in &self.changes[..std::mem::take(&mut self.change_count)] {
            if block.bytes == 0 {
                self.by_address.remove(&address);
            } else {
                self.by_address.insert(address, block);
            }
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
}
