//! The host memory that the program has pinned. It belongs to no card, and counts towards no limit.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use ebbtide_cuda::sys::{CUDA_SUCCESS, CUresult};
use ebbtide_cuda::{Context, PinnedBlock};
use ebbtide_sites::SiteId;
use parking_lot::Mutex;

use super::scan;

#[derive(Default)]
pub struct Pinned {
    /// By address.
    blocks: Mutex<BTreeMap<u64, (PinnedBlock, SiteId)>>,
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
        found.map(|(block, _)| block.bytes).sum()
    }

    /// The size and site of each block.
    pub fn all(&self) -> Vec<(u64, SiteId)> {
        let mut all = Vec::new();
        scan(&self.blocks, |it| it, |_, it| all.push((it.0.bytes, it.1)));
        all
    }

    pub fn insert(&self, block: PinnedBlock, site: SiteId) {
        self.bytes.fetch_add(block.bytes, Ordering::Relaxed);
        let stale = self.blocks.lock().insert(block.address, (block, site));
        self.uncount(stale);
    }

    /// Counts a block from before the hooks came, if it `is_there` still.
    pub fn adopt(&self, block: PinnedBlock, is_there: impl Fn() -> bool) {
        let mut blocks = self.blocks.lock();
        if !blocks.contains_key(&block.address) && is_there() {
            self.bytes.fetch_add(block.bytes, Ordering::Relaxed);
            blocks.insert(block.address, (block, ebbtide_sites::earlier(None)));
        }
    }

    fn uncount(&self, entries: impl IntoIterator<Item = (PinnedBlock, SiteId)>) {
        let bytes = entries.into_iter().map(|(block, _)| block.bytes).sum();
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
        if (blocks.get(&address)).is_some_and(|&(_, site)| ebbtide_sites::is_earlier(site)) {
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
