//! Measures what the driver holds for the process beyond our blocks: its context, and whatever is
//! unexplained.
//!
//! NVML has the process's own figure, except where it knows processes by other ids, as in many
//! containers. Then all that is in use on the card is taken as ours, up to what a context can
//! plausibly be and what the driver's pools cache. That is exact alone on a card, and errs on the
//! safe side beside others.

mod overhead;
mod sources;

use std::sync::Arc;

use ebbtide_pool::GRANULE;

pub use self::overhead::{Cause, ContextOverhead};
use self::overhead::{GROWTH_BYTES, UNSEEN_BYTES};
pub use self::sources::{Source, Sources};
use crate::device::Device;
use crate::streams::Heap;
use crate::sync::Mutex;

/// What is known of a card beyond the pool. Reading it enters no context.
#[derive(Clone, Debug)]
pub struct Reading {
    /// What all processes leave of it, by NVML.
    pub free_bytes: Option<u64>,
    /// The process's figure, by NVML.
    pub driver_bytes: Option<u64>,
    /// What the pool and forwarded requests have taken, with the driver's rounding of large ones.
    pub held_bytes: u64,
    /// The context.
    pub overhead: ContextOverhead,
}

#[derive(Default)]
struct State {
    /// The context and whatever is unexplained.
    context_bytes: u64,
    /// What the card had in use beyond what we held, at that measurement. While this figure stands,
    /// NVML is not asked again.
    measured_at: Option<u64>,
    overhead: ContextOverhead,
    sources: Sources,
    /// What the driver has added to the forwarded blocks, in rounding them up.
    rounding_bytes: u64,
}

/// The process's memory on one card that is not in the pool.
pub struct Meter {
    device: Arc<Device>,
    heap: Arc<Heap>,
    state: Mutex<State>,
}

/// Blocks of up to half a granule share one, and others have whole ones.
fn rounding(bytes: u64) -> u64 {
    if bytes > GRANULE / 2 {
        bytes.next_multiple_of(GRANULE) - bytes
    } else {
        0
    }
}

impl Meter {
    pub(crate) fn new(device: Arc<Device>, heap: Arc<Heap>) -> Self {
        Self {
            device,
            heap,
            state: Mutex::default(),
        }
    }

    fn held_bytes(&self) -> u64 {
        self.heap.usage().card_bytes()
    }

    /// Counts a block that the driver serves itself.
    pub fn add_forwarded(&self, bytes: u64) {
        self.state.lock().rounding_bytes += rounding(bytes);
        self.heap.with_pool(|pool| pool.add_forwarded(bytes));
    }

    /// Undoes [`Self::add_forwarded`].
    pub fn remove_forwarded(&self, bytes: u64) {
        self.heap.with_pool(|pool| pool.remove_forwarded(bytes));
        self.state.lock().rounding_bytes -= rounding(bytes);
    }

    /// The next measurement asks NVML, even if the card's free memory has not moved.
    pub(crate) fn invalidate(&self) {
        self.state.lock().measured_at = None;
    }

    /// The card's last context has ended.
    pub(crate) fn forget_contexts(&self) {
        let state = &mut *self.state.lock();
        (state.context_bytes, state.measured_at, state.overhead) = Default::default();
        state.sources = Sources::default();
    }

    /// What the driver holds for the process beyond our blocks. It is measured anew only if the
    /// current context is on the card.
    pub(crate) fn context_bytes(&self) -> u64 {
        let state = &mut *self.state.lock();
        let read = || {
            let held = self.held_bytes();
            let free = ebbtide_os::process::is_running().then(|| self.device.free_bytes())??;
            Some((held, self.device.total_bytes().saturating_sub(free + held)))
        };
        if let Some((held, beyond)) = read().filter(|it| state.measured_at != Some(it.1)) {
            // A figure that cannot be ours belongs to a process outside the container with our id.
            let own = (self.device.process_bytes())
                .and_then(|own| own.checked_sub(held))
                .filter(|&own| own <= beyond + GROWTH_BYTES);
            let plausible = match state.overhead.of(Cause::Creation) {
                0 => UNSEEN_BYTES,
                bytes => bytes + GROWTH_BYTES,
            };
            state.context_bytes = own.unwrap_or_else(|| match plausible + state.rounding_bytes {
                most if beyond <= most => beyond,
                most => beyond.min(most + self.device.pools().cached_bytes()),
            });
            state.measured_at = (read() == Some((held, beyond))).then_some(beyond);
        }
        state.context_bytes
    }

    /// Asks NVML.
    pub fn reading(&self) -> Reading {
        let (overhead, rounding_bytes) = {
            let state = self.state.lock();
            (state.overhead, state.rounding_bytes)
        };
        let (before, own, after) = (
            self.held_bytes(),
            self.device.process_bytes(),
            self.held_bytes(),
        );
        let total_bytes = self.device.total_bytes();
        Reading {
            free_bytes: (self.device.used_bytes()).map(|used| total_bytes.saturating_sub(used)),
            // A figure that cannot be ours belongs to a process outside the container with our id.
            driver_bytes: own.filter(|&own| own >= before.min(after) / 2),
            held_bytes: after + rounding_bytes,
            overhead,
        }
    }

    /// The calls that made the context grow.
    pub fn sources(&self) -> Sources {
        self.state.lock().sources.clone()
    }

    /// Measures a call that creates a context.
    pub(crate) fn measure_creation<T>(&self, call: impl FnOnce() -> Option<T>) -> Option<T> {
        let device = &self.device;
        let read = || {
            (
                device.process_bytes(),
                device.used_bytes(),
                self.held_bytes() as i64,
            )
        };
        let (before, outcome) = (read(), call());
        if outcome.is_some() {
            let after = read();
            // A process with no context is not listed. Where it never is, the card's figure must do.
            let figures = after.0.map(|own| (before.0.unwrap_or(0), own));
            if let Some((from, to)) = figures.or(before.1.zip(after.1)) {
                let cost = (to as i64 - after.2) - (from as i64 - before.2);
                self.charge(Cause::Creation, cost.max(0), None);
            }
        }
        outcome
    }

    /// Measures a call in the current context. It costs two free-memory queries, which a capture allows.
    /// If the call takes memory, `source` gets its outcome and the amount, with no lock held.
    pub fn measure<T>(
        &self,
        cause: Cause,
        call: impl FnOnce() -> T,
        source: impl FnOnce(&T, u64) -> Source,
    ) -> T {
        let beyond_held = || {
            let _relaxed = self.device.driver().relax();
            Some(-((self.device.free_bytes()? + self.held_bytes()) as i64))
        };
        let (before, outcome, after) = (beyond_held(), call(), beyond_held());
        if let Some(change) = after.zip(before).map(|(after, before)| after - before)
            && change != 0
        {
            let source = (change > 0).then(|| source(&outcome, change as u64));
            self.charge(cause, change, source);
        }
        outcome
    }

    /// For hooks that come late, once the earlier blocks are counted: the rest is the context's.
    pub fn measure_earlier(&self) {
        if let Some(own) = self.reading().driver_bytes {
            self.charge(Cause::Earlier, own as i64, None);
        }
    }

    /// Other threads and processes move the card's figures too, so a change counts only as far as
    /// the process's own figure bears it out.
    fn charge(&self, cause: Cause, change: i64, source: Option<Source>) {
        let cached_bytes = self.device.pools().cached_bytes();
        let own = self.device.process_bytes();
        let own = own.map(|own| own as i64 - (self.held_bytes() + cached_bytes) as i64);
        let state = &mut *self.state.lock();
        let known = (state.rounding_bytes + state.overhead.total_bytes()) as i64;
        // With no such figure, a change that the cause cannot plausibly have made is a neighbour's.
        let room = (cause.plausible_bytes()).saturating_sub(state.overhead.of(cause)) as i64;
        let gap = own.map_or(change.min(room), |own| own - known);
        let (before, change) = (state.overhead, change.clamp(gap.min(0), gap.max(0)));
        state.overhead.change(cause, change);
        if let Some(source) = source.filter(|_| change > 0) {
            state.sources.add(cause, source, change as u64);
        }
        for (cause, bytes) in before.iter() {
            (state.sources).remove(cause, bytes.saturating_sub(state.overhead.of(cause)));
        }
    }
}
