//! Pages of host memory: how many there may be, and a cache of them. Creating one takes several times
//! as long as filling it, and mapping one over half as long.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use ebbtide_cuda::{Error, Page, Reservation};
use ebbtide_pool::{GRANULE, Location, MAX_PAGE_BYTES};
use ebbtide_settings::Size;
use foldhash::HashMap;

use super::source::PageSource;
use super::{TRIES, retry};
use crate::device::Device;
use crate::sync::Mutex;

/// Host memory that is left for the program itself.
const MARGIN_BYTES: u64 = 256 << 20;

/// The allowance of host memory, which all cards draw on.
pub(crate) struct HostAllowance {
    size: Mutex<Option<Size>>,
    /// Mirrors whether there is one.
    is_given: AtomicBool,
    /// All host pages that exist.
    taken_bytes: AtomicU64,
    available_bytes: fn() -> u64,
}

impl HostAllowance {
    pub fn new(available_bytes: fn() -> u64) -> Self {
        Self {
            size: Mutex::default(),
            is_given: AtomicBool::new(false),
            taken_bytes: AtomicU64::new(0),
            available_bytes,
        }
    }

    pub fn set(&self, size: Option<Size>) {
        *self.size.lock() = size;
        self.is_given.store(size.is_some(), Relaxed);
    }

    pub fn is_given(&self) -> bool {
        self.is_given.load(Relaxed)
    }

    /// Its size, which may be a share of the card that asks.
    pub fn bytes(&self, device: &Device) -> u64 {
        let size = self.is_given().then(|| *self.size.lock()).flatten();
        size.map_or(0, |size| size.of(device.total_bytes()))
    }
}

/// What a host page is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stay {
    /// To hold blocks, within the allowance.
    Lasting,
    /// To hold them for a moment during a compaction, which needs no allowance.
    Brief,
}

/// One card's host pages.
pub(super) struct HostPages {
    pub source: PageSource,
    device: Arc<Device>,
    allowance: Arc<HostAllowance>,
    /// By size in granules, less one.
    cached: [Vec<Page>; (MAX_PAGE_BYTES / GRANULE) as usize],
    /// The pages that have been in the cache, by their id. Each gets its home when it is next filled.
    homes: HashMap<u64, Option<Reservation>>,
    /// All that exist, cached or not.
    taken_bytes: u64,
    /// What the machine and the cgroup leave. It is read once for each batch of pages.
    available_bytes: Option<u64>,
}

fn class(bytes: u64) -> usize {
    (bytes / GRANULE - 1) as usize
}

impl HostPages {
    pub fn new(device: Arc<Device>, allowance: Arc<HostAllowance>) -> Self {
        Self {
            source: PageSource::new(device.clone(), Location::Host),
            device,
            allowance,
            cached: Default::default(),
            homes: HashMap::default(),
            taken_bytes: 0,
            available_bytes: None,
        }
    }

    pub fn begin_batch(&mut self) {
        self.available_bytes = None;
    }

    fn available_bytes(&mut self) -> &mut u64 {
        let read = self.allowance.available_bytes;
        (self.available_bytes).get_or_insert_with(|| read().saturating_sub(MARGIN_BYTES))
    }

    pub fn taken_bytes(&self) -> u64 {
        self.taken_bytes
    }

    pub fn cached_bytes(&self) -> u64 {
        self.cached.iter().flatten().map(Page::bytes).sum()
    }

    /// How much more may be created.
    pub fn unused_bytes(&mut self) -> u64 {
        let taken_bytes = self.allowance.taken_bytes.load(Relaxed);
        match (self.allowance.bytes(&self.device)).saturating_sub(taken_bytes) {
            0 => 0,
            left_bytes => left_bytes.min(*self.available_bytes()) / GRANULE * GRANULE,
        }
    }

    /// `None` if the allowance, the cgroup or the machine has no room.
    pub fn take(&mut self, bytes: u64, stay: Stay) -> Result<Option<Page>, Error> {
        if let Some(page) = self.cached[class(bytes)].pop() {
            return Ok(Some(page));
        }
        let most_bytes = match stay {
            Stay::Lasting => self.allowance.bytes(&self.device),
            Stay::Brief => u64::MAX,
        };
        let claim = |taken: u64| Some(taken + bytes).filter(|&sum| sum <= most_bytes);
        while *self.available_bytes() < bytes
            || (self
                .allowance
                .taken_bytes
                .fetch_update(Relaxed, Relaxed, claim))
            .is_err()
        {
            // Cached pages of other sizes make way.
            if !self.release_one() {
                return Ok(None);
            }
        }
        match self.source.create(bytes) {
            Ok(page) => {
                self.taken_bytes += bytes;
                *self.available_bytes() -= bytes;
                Ok(Some(page))
            }
            Err(error) => {
                self.allowance.taken_bytes.fetch_sub(bytes, Relaxed);
                error.is_out_of_memory().then_some(None).ok_or(error)
            }
        }
    }

    /// An address at which a page that is used again and again stays mapped, for copies. One that is
    /// used once has none, since a mapping takes a 512th of its size from the card.
    pub fn home(&mut self, page: &Page) -> Option<u64> {
        let home = self.homes.get_mut(&page.id())?;
        if home.is_none() {
            let range = Reservation::new(self.device.driver(), page.bytes()).ok()?;
            range.map(0, page).ok()?;
            if range
                .allow(0, page.bytes(), &[self.device.handle()])
                .is_err()
            {
                let _ = retry(TRIES, || range.unmap(0, page.bytes()));
                return None;
            }
            *home = Some(range);
        }
        home.as_ref().map(Reservation::base)
    }

    /// The same, if it has one already.
    pub fn present_home(&self, page: &Page) -> Option<u64> {
        self.homes.get(&page.id())?.as_ref().map(Reservation::base)
    }

    /// Takes back a page that no block uses, and keeps it if the allowance permits.
    pub fn put(&mut self, page: Page) {
        self.homes.entry(page.id()).or_default();
        self.cached[class(page.bytes())].push(page);
        let most_bytes = self.allowance.bytes(&self.device);
        while self.allowance.taken_bytes.load(Relaxed) > most_bytes && self.release_one() {}
    }

    /// Releases a cached page, and says whether it could.
    pub fn release_one(&mut self) -> bool {
        let fullest = self.cached.iter_mut().max_by_key(|pages| pages.len());
        let Some(page) = fullest.and_then(Vec::pop) else {
            return false;
        };
        let bytes = page.bytes();
        if let Err(page) = self.release(page) {
            self.cached[class(bytes)].push(page);
            return false;
        }
        self.taken_bytes -= bytes;
        self.allowance.taken_bytes.fetch_sub(bytes, Relaxed);
        self.available_bytes = self.available_bytes.map(|it| it.saturating_add(bytes));
        true
    }

    fn release(&mut self, page: Page) -> Result<(), Page> {
        let home = self.homes.get(&page.id()).and_then(Option::as_ref);
        if home.is_some_and(|home| home.unmap(0, page.bytes()).is_err()) {
            return Err(page);
        }
        self.homes.remove(&page.id());
        page.release()
    }
}
