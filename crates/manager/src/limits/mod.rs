//! How much more a process may take of a card. Limits are enforced where memory is taken from the
//! driver, so a request that the pool has cached costs nothing more.

mod shared;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use ebbtide_control::Quota;
use ebbtide_os::process;
use ebbtide_pool::GRANULE;
use ebbtide_settings::{SharedLimit, Size};

use self::shared::SharedLimits;
pub(crate) use self::shared::Standing;
use crate::accounting::Meter;
use crate::contexts::Contexts;
use crate::device::Device;
use crate::error::Shortage;
use crate::options::Options;
use crate::streams::Heap;
use crate::sync::{Mutex, MutexGuard};

/// The value of `limit_bytes` where there is no limit.
pub const NO_LIMIT: u64 = u64::MAX;

/// The bounds on the process's memory on one card.
pub struct Budget {
    device: Arc<Device>,
    contexts: Arc<Contexts>,
    heap: Arc<Heap>,
    meter: Arc<Meter>,
    /// While it is held, nobody else takes or releases pages, or is admitted to the driver.
    lock: Mutex<()>,
    /// The most that the process may have on the card, its context included.
    limit_bytes: AtomicU64,
    /// The most that may be held.
    capacity_bytes: u64,
    /// Its lock comes after every other.
    shared: OnceLock<Mutex<SharedLimits>>,
}

/// The budget, locked.
pub(crate) struct Locked<'b> {
    budget: &'b Budget,
    guard: MutexGuard<'b, ()>,
}

/// Room that no other process can take. Once dropped, it counts as taken until the next recount.
pub(crate) struct Claim<'b> {
    budget: &'b Budget,
    bytes: u64,
}

/// Keeps everyone else from taking memory on the card until a forwarded request has been counted.
pub struct Admission<'b> {
    claim: Option<Claim<'b>>,
    locked: Locked<'b>,
}

impl Budget {
    pub(crate) fn new(
        (device, contexts): (Arc<Device>, Arc<Contexts>),
        (heap, meter): (Arc<Heap>, Arc<Meter>),
        options: &Options,
    ) -> Self {
        let budget = Self {
            device,
            contexts,
            heap,
            meter,
            lock: Mutex::default(),
            limit_bytes: NO_LIMIT.into(),
            capacity_bytes: options.capacity_bytes.unwrap_or(NO_LIMIT),
            shared: OnceLock::new(),
        };
        for limit in &options.shared_limits {
            budget.join(limit, |shared, part| shared.inherited.push(part));
        }
        budget
    }

    fn join(&self, limit: &SharedLimit, add: impl FnOnce(&mut SharedLimits, (u64, Quota))) {
        let bytes = limit.size.of(self.device.total_bytes());
        let quota = Quota::new(&limit.name, self.device.uuid());
        add(
            &mut self.shared.get_or_init(Mutex::default).lock(),
            (bytes, quota),
        );
    }

    /// Shares a limit with the process's children. Its name must be the same at every call.
    pub(crate) fn share(&self, limit: &SharedLimit) {
        self.join(limit, |shared, (bytes, quota)| {
            shared.own.get_or_insert((bytes, quota)).0 = bytes;
        });
    }

    fn with_shared<T>(&self, action: impl FnOnce(&mut SharedLimits, u64) -> T) -> Option<T> {
        let limit_bytes = self.limit_bytes();
        Some(action(&mut self.shared.get()?.lock(), limit_bytes))
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.shared.get().is_some()
    }

    /// The process's own limit, or [`NO_LIMIT`].
    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes.load(Ordering::Relaxed)
    }

    /// The limits that the process has inherited go on binding.
    pub(crate) fn set_limit(&self, size: Option<Size>) {
        let bytes = size.map_or(NO_LIMIT, |size| size.of(self.device.total_bytes()));
        let most_bytes = self.with_shared(|shared, _| shared.least_inherited_bytes());
        (self.limit_bytes).store(bytes.min(most_bytes.unwrap_or(NO_LIMIT)), Ordering::Relaxed);
    }

    pub(crate) fn lock(&self) -> Locked<'_> {
        Locked {
            budget: self,
            guard: self.lock.lock(),
        }
    }

    /// Runs `action` under the lock, and in a context in which the card can be measured.
    pub(crate) fn measured<T>(&self, action: impl FnOnce(&Locked<'_>) -> T) -> T {
        let _relaxed = process::is_running().then(|| self.device.driver().relax());
        self.contexts.on_card(&self.device, || action(&self.lock()))
    }

    /// The figures for a request of `asked_bytes`.
    pub fn shortage(&self, asked_bytes: u64) -> Shortage {
        self.measured(|locked| locked.shortage(asked_bytes))
    }

    /// Admits a request that is to go to the driver, which takes whole granules.
    pub fn admit(&self, bytes: u64) -> Option<Admission<'_>> {
        let locked = self.lock();
        let bytes = bytes.checked_next_multiple_of(GRANULE)?;
        let claim = (bytes <= locked.room().0).then(|| self.claim(bytes))??;
        Some(Admission {
            claim: Some(claim),
            locked,
        })
    }

    /// What the limit leaves, and the limit, where there is one. It counts no cache as free.
    pub fn under_limit(&self) -> Option<(u64, u64)> {
        let limit_bytes = Some(self.limit_bytes()).filter(|&bytes| bytes != NO_LIMIT)?;
        // An outer run's limit may leave the least, though an inner one is the lowest.
        let (room, bound) = self.lock().room();
        Some((room, bound.min(limit_bytes)))
    }

    /// What the process has on the card, and its limit, if it is past that.
    pub(crate) fn excess(&self) -> Option<(u64, u64)> {
        let limit_bytes = Some(self.limit_bytes()).filter(|&bytes| bytes != NO_LIMIT)?;
        let used_bytes = self.measured(|locked| locked.used_bytes());
        (used_bytes > limit_bytes).then_some((used_bytes, limit_bytes))
    }

    /// Claims room under the shared limits. `None` if the others have left too little.
    pub(crate) fn claim(&self, bytes: u64) -> Option<Claim<'_>> {
        let granted = self.with_shared(|shared, own| bytes == 0 || shared.claim(bytes, own));
        (granted != Some(false)).then(|| Claim {
            budget: self,
            // Nothing was claimed with no shared limit, though one may be joined before the drop.
            bytes: granted.map_or(0, |_| bytes),
        })
    }

    /// The same for a context, less what another thread that is creating it has claimed already.
    pub(crate) fn claim_context(&self, bytes: u64) -> Option<Claim<'_>> {
        let bytes = self.with_shared(|shared, own| {
            // An estimate must not keep out a process that is alone under its limit.
            let bytes = bytes.min(shared.least_inherited_bytes());
            let bytes = bytes.min(shared.own.as_ref().map_or(NO_LIMIT, |it| it.0.max(own)));
            let bytes = bytes.saturating_sub(shared.counted_bytes + shared.claimed_bytes);
            (bytes == 0 || shared.claim(bytes, own)).then_some(bytes)
        });
        Some(Claim {
            bytes: bytes.unwrap_or(Some(0))?,
            budget: self,
        })
    }

    /// Brings the figure that others see up to date, and says how each shared limit stands.
    pub(crate) fn publish(&self) -> Vec<Standing> {
        if !self.is_shared() || !process::is_running() {
            return Vec::new();
        }
        let has_context = || self.contexts.any_on(self.device.index()).is_some();
        self.measured(|locked| locked.recount_as(|| !has_context() || self.device.is_current()))
    }

    /// What all had together and their limit, if this process has grown past it since the last call.
    pub(crate) fn take_overrun(&self) -> Option<(u64, u64)> {
        self.with_shared(|shared, _| shared.overrun.take())?
    }
}

impl Locked<'_> {
    /// Unlocks so that a thread which is waiting goes next.
    pub fn yield_to_waiters(self) {
        MutexGuard::unlock_fair(self.guard);
    }

    /// What the process has on the card.
    fn used_bytes(&self) -> u64 {
        // Read first, as in `own_room`.
        self.budget.heap.usage().card_bytes() + self.budget.meter.context_bytes()
    }

    /// How much more may be taken from the driver, and the bound that says so.
    pub fn room(&self) -> (u64, u64) {
        self.room_under(&self.recount())
    }

    fn room_under(&self, standings: &[Standing]) -> (u64, u64) {
        let shared = standings.iter().map(|it| (it.left_bytes(), it.limit_bytes));
        shared.fold(self.own_room(), Ord::min)
    }

    /// The same, were the process alone under its limits.
    pub fn own_room(&self) -> (u64, u64) {
        let budget = self.budget;
        // Read first: a block that the driver frees meanwhile must not drop out of both figures.
        let held = budget.heap.usage().card_bytes();
        let by_limit = match budget.limit_bytes() {
            NO_LIMIT => (NO_LIMIT, NO_LIMIT),
            limit => (limit.saturating_sub(budget.meter.context_bytes()), limit),
        };
        let (most_held, bound) = by_limit.min((budget.capacity_bytes, budget.capacity_bytes));
        (most_held.saturating_sub(held), bound)
    }

    /// Measures the process, tells the others, and says how each shared limit stands.
    pub fn recount(&self) -> Vec<Standing> {
        self.recount_as(|| self.budget.device.is_current())
    }

    fn recount_as(&self, exact: impl FnOnce() -> bool) -> Vec<Standing> {
        let budget = self.budget;
        let Some(shared) = budget.shared.get() else {
            return Vec::new();
        };
        // The meter trusts its last figure while the card's free memory stands still. But another
        // process can shrink by just as much as the driver's pool has kept of our frees.
        let forwarded_bytes = budget.heap.usage().forwarded_bytes;
        if std::mem::replace(&mut shared.lock().forwarded_bytes, forwarded_bytes) != forwarded_bytes
        {
            budget.meter.invalidate();
        }
        let (used_bytes, exact) = (self.used_bytes(), exact());
        shared
            .lock()
            .recount(used_bytes, exact, budget.limit_bytes())
    }

    pub fn shortage(&self, asked_bytes: u64) -> Shortage {
        let (device, standings) = (&self.budget.device, self.recount());
        let ((room, bound), usage) = (self.room_under(&standings), self.budget.heap.usage());
        let on_card = device.free_bytes();
        let on_card = on_card.unwrap_or(device.total_bytes().saturating_sub(usage.card_bytes()));
        let limited = room < on_card;
        let binding = (standings.iter()).find(|it| limited && it.limit_bytes == bound);
        Shortage {
            card: device.index(),
            asked_bytes,
            free_bytes: room.min(on_card),
            total_bytes: if limited { bound } else { device.total_bytes() },
            limited,
            siblings_bytes: binding.map_or(0, |it| it.others.taken_bytes),
            live_bytes: usage.live_bytes.saturating_sub(usage.host_bytes),
            held_bytes: usage.card_bytes(),
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.budget.with_shared(|shared, _| {
            shared.claimed_bytes -= self.bytes;
            shared.counted_bytes += self.bytes;
        });
    }
}

impl Drop for Admission<'_> {
    /// The request may have failed, or cost less than was claimed.
    fn drop(&mut self) {
        self.claim = None;
        self.locked.recount();
    }
}
