//! The host memory that the program has pinned. It belongs to no card, and counts towards no limit.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use ebbtide_cuda::sys::{CUDA_SUCCESS, CUresult};
use ebbtide_cuda::{Context, PinnedBlock};
use ebbtide_sites::SiteId;
use parking_lot::Mutex;

use super::scan;

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// The driver has allocated it, so it is plain memory.
    Allocated,
    /// It may be a device's registers, which a read can change.
    Unknown,
}

type Entry = (PinnedBlock, SiteId, Origin);

#[derive(Default)]
pub struct Pinned {
    /// By address.
    blocks: Mutex<BTreeMap<u64, Entry>>,
    /// Their sum, which a fork can read too.
    bytes: AtomicU64,
}

impl Pinned {
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn bytes_at(&self, addresses: &[u64]) -> u64 {
        let blocks = self.blocks.lock();
        let found = addresses.iter().filter_map(|address| blocks.get(address));
        found.map(|(block, ..)| block.bytes).sum()
    }

    /// Shows `read` the block that contains an address, if it is plain memory. No free begins meanwhile.
    pub fn with_block_at(&self, address: u64, read: impl FnOnce(&PinnedBlock)) {
        let blocks = self.blocks.lock();
        let before = blocks.range(..=address).next_back().map(|it| it.1);
        let before = before
            .filter(|it| it.2 == Origin::Allocated)
            .map(|it| &it.0);
        if let Some(block) = before.filter(|it| address - it.address < it.bytes) {
            read(block);
        }
    }

    /// The size and site of each block.
    pub fn all(&self) -> Vec<(u64, SiteId)> {
        let mut all = Vec::new();
        scan(&self.blocks, |it| it, |_, it| all.push((it.0.bytes, it.1)));
        all
    }

    pub fn insert(&self, block: PinnedBlock, origin: Origin, site: SiteId) {
        self.bytes.fetch_add(block.bytes, Ordering::Relaxed);
        let stale = self
            .blocks
            .lock()
            .insert(block.address, (block, site, origin));
        self.uncount(stale);
    }

    /// Counts a block from before the hooks came, if it `is_there` still.
    pub fn adopt(&self, block: PinnedBlock, is_there: impl Fn() -> bool) {
        let mut blocks = self.blocks.lock();
        if !blocks.contains_key(&block.address) && is_there() {
            self.bytes.fetch_add(block.bytes, Ordering::Relaxed);
            blocks.insert(
                block.address,
                (block, ebbtide_sites::earlier(None), Origin::Unknown),
            );
        }
    }

    fn uncount(&self, entries: impl IntoIterator<Item = Entry>) {
        let bytes = entries.into_iter().map(|(block, ..)| block.bytes).sum();
        self.bytes.fetch_sub(bytes, Ordering::Relaxed);
    }

    /// Runs `free`. The entry is out of the table meanwhile, because another thread may be given the
    /// same address before `free` returns.
    pub fn free(&self, address: u64, free: impl FnOnce() -> CUresult) -> CUresult {
        let entry = self.blocks.lock().remove(&address);
        let (result, mut blocks) = (free(), self.blocks.lock());
        if result != CUDA_SUCCESS {
            blocks.extend(entry.map(|entry| (address, entry)));
            return result;
        }
        self.uncount(entry);
        // It may have been adopted while it was being freed.
        if (blocks.get(&address)).is_some_and(|&(_, site, _)| ebbtide_sites::is_earlier(site)) {
            self.uncount(blocks.remove(&address));
        }
        result
    }

    /// The driver frees or unpins a block with the context that pinned it.
    pub fn end_context(&self, context: Context) {
        self.blocks.lock().retain(|_, entry| {
            let ends = entry.0.context == context;
            self.uncount(ends.then_some(*entry));
            !ends
        });
    }
}
