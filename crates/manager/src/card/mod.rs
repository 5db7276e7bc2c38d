//! One card: its parts, put together, and its statistics.

mod registry;
mod sharing;
mod trim;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use ebbtide_cuda::sys::CUdevice;
use ebbtide_ledger::Stats;
use ebbtide_pool::{GRANULE, Pool, Usage};

pub use self::registry::{Cards, MAX_CARDS};
use crate::accounting::Meter;
use crate::contexts::Contexts;
use crate::device::Device;
use crate::error::Error;
use crate::limits::Budget;
use crate::options::Options;
use crate::paging::PageTable;
use crate::request::{Block, Location};
use crate::streams::{Heap, Keeper};

/// What the process has on one card.
pub struct Card {
    heap: Arc<Heap>,
    /// For blocks that have spilled. It is asked only after the card has refused, and keeps nothing.
    host_heap: OnceLock<Heap>,
    device: Arc<Device>,
    contexts: Arc<Contexts>,
    meter: Arc<Meter>,
    budget: Arc<Budget>,
    pages: PageTable,
    /// A trim gave up waiting for the GPU, and the background thread is to finish it.
    trim_owed: AtomicBool,
}

impl Card {
    fn open(contexts: &Arc<Contexts>, index: usize, options: &Options) -> Result<Self, Error> {
        let device = Arc::new(Device::open(contexts.driver(), index)?);
        let total_bytes = device.total_bytes();
        let heap = Arc::new(Heap::new(
            device.clone(),
            contexts.clone(),
            Location::Card,
            total_bytes,
        ));
        let meter = Arc::new(Meter::new(device.clone(), heap.clone()));
        let budget = Arc::new(Budget::new(
            (device.clone(), contexts.clone()),
            (heap.clone(), meter.clone()),
            options,
        ));
        Ok(Self {
            pages: PageTable::new(device.clone(), budget.clone()),
            heap,
            host_heap: OnceLock::new(),
            device,
            contexts: contexts.clone(),
            meter,
            budget,
            trim_owed: AtomicBool::new(false),
        })
    }

    /// What the driver says of it.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What is on it outside the pool.
    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    /// Its limits.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    pub(crate) fn pages(&self) -> &PageTable {
        &self.pages
    }

    #[inline]
    pub(crate) fn heap(&self) -> &Heap {
        &self.heap
    }

    /// The heap of host memory, which is made for `most_bytes` if need be.
    pub(crate) fn host_heap(&self, most_bytes: u64) -> &Heap {
        let (device, contexts) = (self.device.clone(), self.contexts.clone());
        let most_bytes = most_bytes.min(4 << 40);
        (self.host_heap).get_or_init(|| Heap::new(device, contexts, Location::Host, most_bytes))
    }

    /// The card's heap, and then the host's if there is one.
    #[inline]
    pub(crate) fn heaps(&self) -> impl Iterator<Item = &Heap> {
        std::iter::once(self.heap()).chain(self.host_heap.get())
    }

    pub(crate) fn host_usage(&self) -> Usage {
        self.host_heap.get().map(Heap::usage).unwrap_or_default()
    }

    /// The figures that cost nothing to read, with those of spilled blocks added.
    pub fn usage(&self) -> Usage {
        self.heap.usage() + self.host_usage()
    }

    /// Its account, after a look at which pending frees have finished.
    pub(crate) fn stats(&self) -> Stats {
        self.heap.settle();
        let mut stats = self.moves();
        // Under the lock, since pages in the middle of a move would count as stranded.
        let usage = self.budget.measured(|_| {
            stats.context_bytes = self.meter.context_bytes();
            self.heap.with_pool(|pool| {
                (stats.cached_bytes, stats.pending_bytes) =
                    (pool.cached_bytes(), pool.pending_bytes());
                pool.usage()
            })
        });
        stats.live_bytes = usage.live_bytes;
        stats.held_bytes = usage.held_bytes;
        stats.stranded_bytes =
            usage.held_bytes - usage.live_bytes - stats.pending_bytes - stats.cached_bytes;
        stats.forwarded_bytes = usage.forwarded_bytes;
        stats.peak_live_bytes = usage.peak_live_bytes;
        stats.peak_held_bytes = usage.peak_held_bytes;
        stats.driver_calls = self.pages.driver_calls();
        stats.limit_bytes = self.budget.limit_bytes();
        stats
    }

    /// Only `spilled_bytes` and the figures of page moves. It makes no driver call, and does not wait
    /// for a move.
    pub fn moves(&self) -> Stats {
        let mut stats = Stats::default();
        stats.spilled_bytes = self.host_usage().live_bytes;
        stats
    }

    /// About the most that one request could get, counting what our pool and the driver's cache.
    pub(crate) fn available_bytes(&self) -> u64 {
        let (stats, free_bytes) = (self.stats(), self.budget.shortage(0).free_bytes);
        let cached_bytes = stats.cached_bytes + self.device.pools().cached_bytes();
        free_bytes / GRANULE * GRANULE + cached_bytes + stats.pending_bytes
    }

    /// Lowers one of the pool's peaks to the present figure.
    pub fn restart_peak(&self, restart: fn(&mut Pool)) {
        self.heaps().for_each(|heap| heap.with_pool(restart));
    }

    /// Shows `visit` each pooled block that stays live throughout. Requests go on meanwhile.
    pub fn each_block(&self, mut visit: impl FnMut(Block)) {
        self.heaps().for_each(|heap| heap.each_block(&mut visit));
    }

    /// Lets the card `peer` read and write pooled memory, now and as the pool grows.
    pub fn allow_peer(&self, peer: usize) -> Result<(), Error> {
        Ok(self.pages.allow(peer as CUdevice, self.heaps())?)
    }

    /// Whether the card `peer` can read and write pooled memory.
    pub fn is_accessible_from(&self, peer: usize) -> bool {
        self.pages.is_accessible_from(peer as CUdevice)
    }

    /// Lets go of the freed blocks that graphs point into, of one framework or of all. Says whether
    /// there were any.
    pub fn release_graph_inputs(&self, of: Option<Keeper>) -> bool {
        (self.heaps()).fold(false, |any, heap| heap.release_graph_inputs(of) | any)
    }

    /// Lets go of all that CuPy's graphs keep, on the streams that have captured too.
    pub fn release_private(&self) {
        self.heaps().for_each(Heap::release_private);
    }
}
