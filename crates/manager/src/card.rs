//! One card's pool, and what surrounds it.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use ebbtide_cuda::sys::{self, CUdevice};
use ebbtide_cuda::{Driver, Reservation};
use ebbtide_pool::{GRANULE, LaneId, Pool, Request, Usage};

use crate::budget::{Budget, NO_LIMIT};
use crate::driver_pools::ExplicitPools;
use crate::lane::Lane;
use crate::lanes::Lanes;
use crate::pager::Pager;
use crate::round::Round;
use crate::sync::{Mutex, SpinLock};
use crate::{Error, Options};

pub(crate) struct State {
    pub pool: Pool,
    pub lanes: Lanes,
    /// This card and its peers. It changes only under the pager's lock.
    pub devices_with_access: Vec<CUdevice>,
}

/// What a pool's pages are made of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backing {
    Device { rdma: bool },
    Host,
}

pub(crate) struct Card {
    pub driver: &'static Driver,
    pub device: CUdevice,
    pub total_bytes: u64,
    pub budget: Budget,
    pub backing: Backing,
    pub state: SpinLock<State>,
    /// The lane of frees that no stream orders. Only a round settles it.
    pub unordered: LaneId,
    pub round: Mutex<Round>,
    pub pager: Mutex<Pager>,
    /// Reserved at the first pooled request: a program that is only counted loses no addresses.
    pub range: OnceLock<Reservation>,
    /// Calls that create, map, give access to, unmap or release a page.
    pub driver_calls: AtomicU64,
    /// A trim gave up waiting for the GPU, and the background thread is to finish it.
    pub trim_owed: AtomicBool,
    /// When a request last waited for the GPU in vain.
    pub gave_up_at: Mutex<Option<Instant>>,
    /// The engine's own list.
    pub explicit_pools: ExplicitPools,
    can_map: bool,
}

/// Addresses cost nothing, and a moved page's old one stays in use until the GPU catches up.
fn address_bytes(total_bytes: u64) -> u64 {
    (total_bytes.min(1 << 40).next_multiple_of(GRANULE) * 32).clamp(256 << 30, 8 << 40)
}

impl Card {
    pub fn new(
        driver: &'static Driver,
        device: CUdevice,
        options: &Options,
    ) -> Result<Self, Error> {
        let total_bytes = driver.total_bytes(device)?;
        let can_map = driver.device_has(
            device,
            sys::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        )? && GRANULE.is_multiple_of(driver.granularity(device)?);
        let rdma = options.rdma
            && driver.device_has(
                device,
                sys::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
            )?;
        let mut card = Self::empty(
            driver,
            device,
            total_bytes,
            Backing::Device { rdma },
            vec![device],
        );
        card.can_map = can_map;
        card.budget = Budget::new(NO_LIMIT, options.capacity_bytes.unwrap_or(NO_LIMIT));
        Ok(card)
    }

    /// A pool of at most `most_bytes` of host memory, which this card and its peers can reach.
    pub fn twin(&self, most_bytes: u64) -> Self {
        let devices = self.state.lock().devices_with_access.clone();
        Self::empty(
            self.driver,
            self.device,
            most_bytes.min(4 << 40),
            Backing::Host,
            devices,
        )
    }

    fn empty(
        driver: &'static Driver,
        device: CUdevice,
        total_bytes: u64,
        backing: Backing,
        devices_with_access: Vec<CUdevice>,
    ) -> Self {
        let mut pool = Pool::new(address_bytes(total_bytes));
        Self {
            driver,
            device,
            total_bytes,
            budget: Budget::new(NO_LIMIT, NO_LIMIT),
            backing,
            unordered: pool.add_lane(),
            state: SpinLock::new(State {
                pool,
                lanes: Lanes::default(),
                devices_with_access,
            }),
            round: Mutex::default(),
            pager: Mutex::default(),
            range: OnceLock::new(),
            driver_calls: AtomicU64::new(0),
            trim_owed: AtomicBool::new(false),
            gave_up_at: Mutex::new(None),
            explicit_pools: ExplicitPools::default(),
            can_map: true,
        }
    }

    pub fn is_twin(&self) -> bool {
        self.backing == Backing::Host
    }

    pub fn index(&self) -> usize {
        self.device as usize
    }

    pub fn with_pool<T>(&self, action: impl FnOnce(&mut Pool) -> T) -> T {
        action(&mut self.state.lock().pool)
    }

    pub fn usage(&self) -> Usage {
        self.with_pool(|pool| pool.usage())
    }

    /// The driver's figure, if the current context is on this card.
    pub fn free_bytes(&self) -> Option<u64> {
        (!self.is_twin() && self.driver.current_device() == Ok(self.device))
            .then(|| self.driver.free_bytes().ok())
            .flatten()
    }

    pub fn reserve(&self) -> Result<&Reservation, Error> {
        if let Some(range) = self.range.get() {
            return Ok(range);
        }
        if !self.can_map {
            return Err(Error::Unsupported(self.index()));
        }
        let range = Reservation::new(self.driver, address_bytes(self.total_bytes))?;
        Ok(self.range.get_or_init(|| range))
    }

    pub fn place(&self, request: Request) -> Option<u64> {
        self.with_pool(|pool| pool.allocate(request))
    }

    /// The lanes that have something pending, other than `own`.
    pub fn pending_lanes(&self, own: Option<LaneId>) -> Vec<Arc<Lane>> {
        let state = self.state.lock();
        state
            .lanes
            .all()
            .filter(|lane| Some(lane.id) != own && state.pool.has_pending(lane.id))
            .cloned()
            .collect()
    }

    /// The pass keeps the lanes' contexts alive while their events are destroyed.
    pub fn sweep_lanes(&self, _pass: &crate::gate::Pass<'_>) {
        let crowd: Vec<_> = {
            let lanes = &self.state.lock().lanes;
            let all = lanes.all().filter(|_| lanes.is_crowded());
            all.filter(|lane| !lane.route().lazy).cloned().collect()
        };
        for lane in crowd {
            lane.has_caught_up();
        }
        let swept = {
            let state = &mut *self.state.lock();
            state.lanes.sweep(&mut state.pool)
        };
        drop(swept);
    }
}
