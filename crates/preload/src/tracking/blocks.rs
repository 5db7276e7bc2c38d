//! The blocks that need more remembering than the pool does: those that the driver serves, which we
//! count, and pooled ones from `cuMemAlloc`, which end with their context.

use std::collections::{BTreeMap, btree_map};

use ebbtide_cuda::sys::{CUDA_SUCCESS, CUresult};
use ebbtide_cuda::{Context, Stream};
use ebbtide_manager::{Card, Engine, Free};
use ebbtide_sites::SiteId;
use parking_lot::Mutex;

use super::{Found, Source, events, scan};

#[derive(Clone, Copy)]
pub enum Entry {
    Pooled(Context),
    Forwarded {
        card: &'static Card,
        bytes: u64,
        /// The context that it ends with. A stream-ordered block has none.
        context: Option<Context>,
        site: SiteId,
    },
    /// Allocated through the C ABI during a capture, where the memory is the graph's, or at exit.
    Uncounted,
}

impl Entry {
    pub fn context(self) -> Option<Context> {
        match self {
            Self::Pooled(context) => Some(context),
            Self::Forwarded { context, .. } => context,
            Self::Uncounted => None,
        }
    }

    fn count(self) {
        if let Self::Forwarded { card, bytes, .. } = self {
            card.meter().add_forwarded(bytes);
        }
    }

    fn uncount(self) {
        if let Self::Forwarded { card, bytes, .. } = self {
            card.meter().remove_forwarded(bytes);
        }
    }
}

#[derive(Default)]
pub struct Blocks(Mutex<BTreeMap<u64, Entry>>);

impl Blocks {
    pub fn insert(&self, address: u64, entry: Entry) {
        entry.count();
        // An entry that is still there was freed by a way that we do not see.
        let stale = self.0.lock().insert(address, entry);
        stale.into_iter().for_each(Entry::uncount);
    }

    /// Counts a block from before the hooks came, if it `is_there` still, and returns its address.
    pub fn adopt(&self, address: u64, entry: Entry, is_there: impl Fn() -> bool) -> Option<u64> {
        let mut entries = self.0.lock();
        (!entries.contains_key(&address) && is_there()).then(|| {
            entry.count();
            entries.insert(address, entry);
            address
        })
    }

    /// `rename` gets each forwarded block's address, size and site, and returns its new site.
    pub fn rename(&self, rename: impl Fn(u64, u64, SiteId) -> SiteId) {
        self.each(|address, entry| {
            if let Entry::Forwarded { bytes, site, .. } = entry {
                *site = rename(address, *bytes, *site);
            }
        });
    }

    fn each(&self, visit: impl FnMut(u64, &mut Entry)) {
        scan(&self.0, |entries| entries, visit);
    }

    pub fn get(&self, address: u64) -> Option<Entry> {
        self.0.lock().get(&address).copied()
    }

    /// The blocks that the driver serves on a card.
    pub fn forwarded_on(&self, wanted: usize) -> Vec<Found> {
        let found = |address, entry| match entry {
            Entry::Forwarded {
                card,
                bytes,
                context,
                site,
            } if card.device().index() == wanted => Some(Found {
                name: address,
                address,
                bytes,
                site,
                synchronous: context.is_some(),
                source: Source::Driver,
            }),
            _ => None,
        };
        let mut all = Vec::new();
        self.each(|address, entry| all.extend(found(address, *entry)));
        all
    }

    /// Runs `free`. The entry is out of the table meanwhile, because another thread may be given the
    /// same address before `free` returns.
    pub fn free(
        &self,
        address: u64,
        stream: Stream,
        free: impl FnOnce(Option<Entry>) -> CUresult,
    ) -> CUresult {
        let entry = self.0.lock().remove(&address);
        let result = events::freeing(address, stream, || free(entry), |&it| it == CUDA_SUCCESS);
        match entry {
            Some(entry) if result == CUDA_SUCCESS => entry.uncount(),
            Some(entry) => drop(self.0.lock().insert(address, entry)),
            None if result == CUDA_SUCCESS => _ = self.forget_adopted(address),
            None => {}
        }
        result
    }

    /// A block from before the hooks may have been found and counted while it was being freed.
    /// Says whether there was one.
    pub fn forget_adopted(&self, address: u64) -> bool {
        let mut entries = self.0.lock();
        let is_adopted = matches!(entries.get(&address),
            Some(Entry::Forwarded { site, .. }) if ebbtide_sites::is_earlier(*site));
        if is_adopted {
            (entries.remove(&address).into_iter()).for_each(Entry::uncount);
        }
        is_adopted
    }

    /// A pooled block from `cuMemAlloc` was freed on a stream. Its address may be another's already.
    #[cold]
    pub fn forget_pooled(&self, engine: &Engine, address: u64) {
        let mut entries = self.0.lock();
        if !(engine.block_at(address)).is_ok_and(|it| it.address == address && !it.ordered) {
            entries.remove(&address);
        }
    }

    /// Frees what the driver frees, or would have freed, with a context.
    pub fn end_context(&self, engine: &Engine, context: Context) {
        let ends = |entry: &Entry| entry.context() == Some(context);
        let mut addresses = Vec::new();
        self.each(|address, entry| addresses.extend(ends(entry).then_some(address)));
        for address in addresses {
            // The driver may have given the address to another context since.
            let entry = match self.0.lock().entry(address) {
                btree_map::Entry::Occupied(it) if ends(it.get()) => it.remove(),
                _ => continue,
            };
            events::freed(address);
            entry.uncount();
            if let Entry::Pooled(_) = entry {
                let _ = engine.free(address, Free::Deferred);
            }
        }
    }
}
