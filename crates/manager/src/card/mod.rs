//! One card: its parts, put together, and its statistics.

mod registry;
mod sharing;
mod trim;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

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
use crate::paging::{HostAllowance, Moved, PageTable};
use crate::request::Block;
use crate::streams::{Heap, Keeper};
use crate::sync::Mutex;

/// What the process has on one card.
pub struct Card {
    heap: Arc<Heap>,
    device: Arc<Device>,
    contexts: Arc<Contexts>,
    meter: Arc<Meter>,
    budget: Arc<Budget>,
    pages: PageTable,
    /// The statistics of moves. Its other figures are zero.
    moves: Mutex<Stats>,
    /// A trim gave up waiting for the GPU, and the background thread is to finish it.
    trim_owed: AtomicBool,
}

impl Card {
    fn open(
        (contexts, allowance): (&Arc<Contexts>, &Arc<HostAllowance>),
        index: usize,
        options: &Options,
    ) -> Result<Self, Error> {
        let device = Arc::new(Device::open(contexts.driver(), index)?);
        let heap = Arc::new(Heap::new(device.clone(), contexts.clone()));
        let meter = Arc::new(Meter::new(device.clone(), heap.clone()));
        let budget = Arc::new(Budget::new(
            (device.clone(), contexts.clone()),
            (heap.clone(), meter.clone()),
            options,
        ));
        Ok(Self {
            pages: PageTable::new(device.clone(), budget.clone(), allowance.clone()),
            heap,
            moves: Mutex::default(),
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

    /// The figures that cost nothing to read. They include spilled blocks.
    pub fn usage(&self) -> Usage {
        self.heap.usage()
    }

    /// How much of these addresses of a pooled block is on the host now.
    pub fn spilled_bytes_in(&self, addresses: Range<u64>) -> u64 {
        let offset = (self.heap.range()).and_then(|range| range.offset_of(addresses.start));
        let bytes = addresses.end - addresses.start;
        offset.map_or(0, |at| {
            self.heap.with_pool(|pool| pool.host_bytes_in(at, bytes))
        })
    }

    /// How much more could go to the host.
    pub(crate) fn host_room_bytes(&self) -> u64 {
        self.pages.host_room_bytes(self.usage().host_bytes)
    }

    /// Notes that the card lacks `bytes` on top of what is on the host.
    pub(crate) fn note_shortfall(&self, bytes: u64) {
        let (host_bytes, moves) = (self.usage().host_bytes, &mut *self.moves.lock());
        moves.shortfall_bytes = moves.shortfall_bytes.max(host_bytes + bytes);
        moves.peak_spilled_bytes = moves.peak_spilled_bytes.max(host_bytes);
    }

    pub(crate) fn moved_out_bytes(&self) -> u64 {
        self.moves.lock().moved_out_bytes
    }

    pub(crate) fn note_moves(&self, moved: Moved, time: Duration) {
        let (host_bytes, moves) = (self.usage().host_bytes, &mut *self.moves.lock());
        moves.peak_spilled_bytes = moves.peak_spilled_bytes.max(host_bytes);
        moves.moved_out_bytes += moved.out_bytes;
        moves.moved_back_bytes += moved.back_bytes;
        moves.compacted_bytes += moved.compacted_bytes;
        moves.moving_ns += time.as_nanos() as u64;
    }

    /// Its account, after a look at which pending frees have finished.
    pub(crate) fn stats(&self) -> Stats {
        self.heap.settle();
        let mut stats = Stats::default();
        // Under the lock, since pages in the middle of a move would count as stranded.
        let usage = self.budget.measured(|_| {
            stats = *self.moves.lock();
            stats.context_bytes = self.meter.context_bytes();
            self.heap.with_pool(|pool| {
                (stats.cached_bytes, stats.pending_bytes) =
                    (pool.cached_bytes(), pool.pending_bytes());
                if pool.usage().host_bytes > 0 {
                    stats.pending_bytes -= pool.pending_host_bytes();
                    stats.spilled_bytes = pool.spilled_bytes();
                }
                pool.usage()
            })
        });
        stats.live_bytes = usage.live_bytes - stats.spilled_bytes;
        stats.held_bytes = usage.card_bytes();
        stats.stranded_bytes =
            stats.held_bytes - stats.live_bytes - stats.pending_bytes - stats.cached_bytes;
        stats.forwarded_bytes = usage.forwarded_bytes;
        stats.peak_live_bytes = usage.peak_live_bytes;
        stats.peak_held_bytes = usage.peak_held_bytes;
        stats.driver_calls = self.pages.driver_calls();
        stats.peak_spilled_bytes = stats.peak_spilled_bytes.max(usage.host_bytes);
        stats.limit_bytes = self.budget.limit_bytes();
        stats
    }

    /// Only `spilled_bytes` and the figures of page moves. It makes no driver call, and does not wait
    /// for a move.
    pub fn moves(&self) -> Stats {
        let mut stats = *self.moves.lock();
        stats.spilled_bytes = self.heap.with_pool(|pool| pool.spilled_bytes());
        stats.peak_spilled_bytes = stats.peak_spilled_bytes.max(stats.spilled_bytes);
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
        self.heap.with_pool(restart);
    }

    /// Shows `visit` each pooled block that stays live throughout. Requests go on meanwhile.
    pub fn each_block(&self, mut visit: impl FnMut(Block)) {
        self.heap.each_block(&mut visit);
    }

    /// Lets the card `peer` read and write pooled memory, now and as the pool grows.
    pub fn allow_peer(&self, peer: usize) -> Result<(), Error> {
        Ok(self.pages.allow(peer as CUdevice, &self.heap)?)
    }

    /// Whether the card `peer` can read and write pooled memory.
    pub fn is_accessible_from(&self, peer: usize) -> bool {
        self.pages.is_accessible_from(peer as CUdevice)
    }

    /// Lets go of the freed blocks that graphs point into, of one framework or of all. Says whether
    /// there were any.
    pub fn release_graph_inputs(&self, of: Option<Keeper>) -> bool {
        self.heap.release_graph_inputs(of)
    }

    /// Lets go of all that CuPy's graphs keep, on the streams that have captured too.
    pub fn release_private(&self) {
        self.heap.release_private();
    }
}
