//! The table of PyTorch's live blocks. PyTorch's own work between two blocks evicts a table from the
//! processor's caches, so changes wait in a short list, and in a batch their misses overlap.

use std::collections::HashMap;

use ebbtide_os::SpinLock;
use ebbtide_sites::SiteId;
use foldhash::fast::FixedState;
use parking_lot::Mutex;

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

pub struct Blocks {
    /// In order. The list grows past a batch only while the table is being read or swept.
    changes: SpinLock<Vec<(u64, Inner)>>,
    table: Mutex<Table>,
}

struct Table {
    /// A freed block keeps its entry, since its address soon comes back. Every change then takes the
    /// same branches, which the processor predicts.
    by_address: HashMap<u64, Inner, FixedState>,
    sweep_above: usize,
    /// The changes that are being applied. At other times it is empty.
    batch: Vec<(u64, Inner)>,
}

impl Blocks {
    pub const fn new() -> Self {
        Self {
            changes: SpinLock::new(Vec::new()),
            table: Mutex::new(Table {
                by_address: HashMap::with_hasher(FixedState::with_seed(0)),
                sweep_above: 0,
                batch: Vec::new(),
            }),
        }
    }

    #[inline]
    pub fn insert(&self, address: u64, block: Inner) {
        let mut changes = self.changes.lock();
        changes.push((address, block));
        if changes.len() >= BATCH
            && let Some(mut table) = self.table.try_lock()
        {
            // Applying them may sweep the whole table, which other threads must not wait for.
            std::mem::swap(&mut *changes, &mut table.batch);
            drop(changes);
            table.apply();
        }
    }

    #[inline]
    pub fn remove(&self, address: u64) {
        self.insert(address, Inner::GONE);
    }

    /// Allocations do not wait for this scan.
    pub fn on(&self, card: u32) -> Vec<(u64, Inner)> {
        let mut table = self.table.lock();
        std::mem::swap(&mut *self.changes.lock(), &mut table.batch);
        table.apply();
        let all = table.by_address.iter().map(|(&at, &block)| (at, block));
        all.filter(|(_, block)| block.bytes > 0 && block.card == card)
            .collect()
    }
}

impl Table {
    #[cold]
    #[inline(never)]
    fn apply(&mut self) {
        for (address, block) in self.batch.drain(..) {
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
            let blocks = Blocks::new();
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
        let blocks = Blocks::new();
        blocks.insert(0, kept);
        for address in 1..100_000 {
            blocks.insert(512 * address, kept);
            blocks.remove(512 * address);
        }
        assert_eq!(blocks.on(0), [(0, kept)]);
        assert!(blocks.table.lock().by_address.len() < 2 * SPARE_ENTRIES);
    }
}
