//! The blocks that need more remembering than the pool does: those that the driver serves, which we
//! count, and pooled ones from `cuMemAlloc`, which end with their context.

use ebbtide_cuda::{Context, Stream};
use ebbtide_manager::Engine;
use ebbtide_sites::SiteId;
use foldhash::HashMap;
use parking_lot::Mutex;

use crate::census::{Found, Source};
use crate::journal;

#[derive(Clone, Copy)]
pub enum Entry {
    Pooled(Context),
    Forwarded {
        card: usize,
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

    fn uncount(self, engine: &Engine) {
        if let Self::Forwarded { card, bytes, .. } = self {
            engine.remove_forwarded(card, bytes);
        }
    }
}

#[derive(Default)]
pub struct Direct(Mutex<HashMap<u64, Entry>>);

impl Direct {
    pub fn insert(&self, engine: &Engine, address: u64, entry: Entry) {
        if let Entry::Forwarded { card, bytes, .. } = entry
            && engine.add_forwarded(card, bytes).is_err()
        {
            return;
        }
        // An entry that is still there was freed by a way that we do not see.
        let stale = self.0.lock().insert(address, entry);
        stale.into_iter().for_each(|entry| entry.uncount(engine));
    }

    pub fn get(&self, address: u64) -> Option<Entry> {
        self.0.lock().get(&address).copied()
    }

    /// The blocks that the driver serves on a card.
    pub fn forwarded_on(&self, wanted: usize) -> Vec<Found> {
        let found = |(&address, entry): (&u64, &Entry)| match *entry {
            Entry::Forwarded {
                card,
                bytes,
                context,
                site,
            } if card == wanted => Some(Found {
                name: address,
                address,
                bytes,
                site,
                plain: context.is_some(),
                source: Source::Driver,
            }),
            _ => None,
        };
        self.0.lock().iter().filter_map(found).collect()
    }

    /// Runs `free`, which says whether it freed the block. The entry is out of the table meanwhile,
    /// because another thread may be given the same address before `free` returns.
    pub fn free(&self, engine: &Engine, address: u64, free: impl FnOnce(Option<Entry>) -> bool) {
        let entry = self.0.lock().remove(&address);
        match (free(entry), entry) {
            (true, Some(entry)) => entry.uncount(engine),
            (false, Some(entry)) => drop(self.0.lock().insert(address, entry)),
            (_, None) => {}
        }
    }

    /// A pooled block from `cuMemAlloc` was freed on a stream. Its address may be another's already.
    #[cold]
    pub fn forget_pooled(&self, engine: &Engine, address: u64) {
        let mut entries = self.0.lock();
        if !engine
            .block_at(address)
            .is_some_and(|block| block.address == address && !block.ordered)
        {
            entries.remove(&address);
        }
    }

    /// Frees what the driver frees, or would have freed, with a context.
    pub fn end_context(&self, engine: &Engine, context: Context) {
        let ended: Vec<_> = self
            .0
            .lock()
            .extract_if(|_, entry| entry.context() == Some(context))
            .collect();
        for (address, entry) in ended {
            journal::freeing(address, Stream::LEGACY);
            entry.uncount(engine);
            if let Entry::Pooled(_) = entry {
                let _ = engine.free_unordered(address);
            }
        }
    }
}
