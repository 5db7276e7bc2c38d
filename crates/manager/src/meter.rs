//! Measures what the driver holds for the process beyond what we count: its context.
//!
//! NVML has the process's own figure, except where it knows processes by other ids, as in many
//! containers. Then all that is in use on the card is taken as ours, up to what a context can
//! plausibly be. That is exact alone on a card, and errs on the safe side beside others.

use std::sync::OnceLock;

use ebbtide_cuda::Driver;
use ebbtide_cuda::sys::CUdevice;
use ebbtide_pool::GRANULE;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::{Device, Nvml};

use crate::Engine;
use crate::card::Card;

/// What is allowed for modules and the like, on top of what creating the contexts was seen to cost.
const GROWTH_BYTES: u64 = 256 << 20;
/// What is allowed in all where that was not seen.
const UNSEEN_BYTES: u64 = 1 << 30;

/// By UUID, since NVML numbers the cards in its own way.
fn device(driver: &Driver, device: CUdevice) -> Option<Device<'static>> {
    static NVML: OnceLock<Option<Nvml>> = OnceLock::new();
    if NVML.get().is_none() {
        // Not inside the cell's lock, since this takes the loader's.
        let _ = NVML.set(
            Nvml::builder()
                .lib_path("libnvidia-ml.so.1".as_ref())
                .init()
                .ok(),
        );
    }
    NVML.get()?
        .as_ref()?
        .device_by_uuid(driver.device_uuid(device).ok()?)
        .ok()
}

fn process_bytes(device: &Device<'_>) -> Option<u64> {
    let processes = device.running_compute_processes().ok()?;
    match processes
        .into_iter()
        .find(|process| process.pid == std::process::id())?
        .used_gpu_memory
    {
        UsedGpuMemory::Used(bytes) => Some(bytes),
        UsedGpuMemory::Unavailable => None,
    }
}

/// Blocks of up to half a granule share one, and others have whole ones.
fn rounding(bytes: u64) -> u64 {
    if bytes > GRANULE / 2 {
        bytes.next_multiple_of(GRANULE) - bytes
    } else {
        0
    }
}

#[derive(Default)]
pub(crate) struct Meter {
    context_bytes: u64,
    /// What the card had in use beyond what we held, then. While that stands, so does the context.
    measured_at: Option<u64>,
    creation_bytes: Option<u64>,
    /// What the driver has added to the forwarded blocks, in rounding them up.
    rounding_bytes: u64,
}

impl Meter {
    pub fn context_bytes(&self) -> u64 {
        self.context_bytes
    }

    pub fn add_forwarded(&mut self, bytes: u64) {
        self.rounding_bytes += rounding(bytes);
    }

    pub fn remove_forwarded(&mut self, bytes: u64) {
        self.rounding_bytes -= rounding(bytes);
    }

    /// The card's last context has ended.
    pub fn forget_contexts(&mut self) {
        (self.context_bytes, self.measured_at, self.creation_bytes) = (0, None, None);
    }

    /// Does nothing unless the current context is on the card.
    pub fn measure(&mut self, card: &Card) {
        let read = || {
            let held = card.with_pool(|pool| pool.usage().held_bytes);
            Some((
                held,
                card.total_bytes.saturating_sub(card.free_bytes()? + held),
            ))
        };
        let Some((held, beyond)) = read().filter(|&(_, beyond)| self.measured_at != Some(beyond))
        else {
            return;
        };
        let own = device(card.driver, card.device).and_then(|device| process_bytes(&device));
        // A figure that cannot be ours belongs to a process outside the container with the same id.
        let own = own
            .and_then(|own| own.checked_sub(held))
            .filter(|&own| own <= beyond + GROWTH_BYTES);
        let plausible = self
            .creation_bytes
            .map_or(UNSEEN_BYTES, |bytes| bytes + GROWTH_BYTES);
        self.context_bytes = own.unwrap_or(beyond.min(plausible + self.rounding_bytes));
        self.measured_at = (read() == Some((held, beyond))).then_some(beyond);
    }
}

impl Engine {
    /// Wraps a call that may create a context, to see what that costs.
    pub fn weigh_context<T>(&self, card: usize, create: impl FnOnce() -> T) -> T {
        let Some(card) = self
            .may_be_limited()
            .then(|| self.card(card).ok())
            .flatten()
        else {
            return create();
        };
        let used = || Some(device(self.driver, card.device)?.memory_info().ok()?.used);
        let (before, created, after) = (used(), create(), used());
        if let Some(cost) = after
            .zip(before)
            .and_then(|(after, before)| after.checked_sub(before))
            .filter(|&cost| cost > 0)
        {
            *card.budget.meter.lock().creation_bytes.get_or_insert(0) += cost;
        }
        created
    }
}
