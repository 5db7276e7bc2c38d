//! The allowance of host memory, which all cards draw on.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use ebbtide_os::host_available_bytes;
use ebbtide_os::process::say;
use ebbtide_settings::{Bytes, Size};

use crate::card::{Card, Cards};
use crate::error::Error;
use crate::options::Demand;
use crate::streams::Heap;
use crate::sync::Mutex;

/// Host memory that is left for the program itself.
const HOST_MARGIN_BYTES: u64 = 256 << 20;
/// While a program spills, garbage is collected at most once in this many times a collection's cost.
const COLLECTION_SPACING: u32 = 50;
const LEAST_COLLECTION_SPACING: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    size: Option<Size>,
    /// Whether a request has spilled since the last garbage collection.
    spilled: bool,
    next_collection_at: Option<Instant>,
}

/// How much may spill to host memory.
pub struct Spill {
    cards: Arc<Cards>,
    state: Mutex<State>,
    /// Held while a request spills.
    spilling: Mutex<()>,
}

impl Spill {
    pub(super) fn new(cards: Arc<Cards>) -> Self {
        Self {
            cards,
            state: Mutex::default(),
            spilling: Mutex::default(),
        }
    }

    /// Sets the most host memory that blocks may spill to.
    pub fn allow(&self, size: Option<Size>) {
        self.state.lock().size = size;
    }

    /// That size for this card.
    pub fn allowed_bytes(&self, card: &Card) -> Option<u64> {
        (self.state.lock().size).map(|size| size.of(card.device().total_bytes()))
    }

    /// Whether the program has been spilling since a garbage collection that is still recent.
    pub(super) fn is_under_way(&self) -> bool {
        let state = self.state.lock();
        state.spilled && (state.next_collection_at).is_some_and(|at| Instant::now() < at)
    }

    /// Runs a stage, and notes the cost of a garbage collection.
    pub(super) fn run_timed(&self, demand: Demand, give_back: impl FnOnce() -> bool) -> bool {
        let (began, freed) = (Instant::now(), give_back());
        if demand == Demand::Garbage {
            let spacing = (began.elapsed() * COLLECTION_SPACING).max(LEAST_COLLECTION_SPACING);
            let state = &mut *self.state.lock();
            (state.spilled, state.next_collection_at) = (false, Some(Instant::now() + spacing));
        }
        freed
    }

    /// Lets `serve` try in the card's host heap, which may hold what it is told. Says whether it did.
    pub(super) fn within_allowance(
        &self,
        card: &Card,
        serve: impl FnOnce(&Heap, u64) -> Result<bool, Error>,
    ) -> bool {
        let Some(size) = self.state.lock().size else {
            return false;
        };
        let heap = card.host_heap(size.of(card.device().total_bytes()));
        let _alone = self.spilling.lock();
        let spilled: u64 = self.cards.iter().map(|it| it.host_usage().held_bytes).sum();
        let room = heap.most_bytes().saturating_sub(spilled);
        let room = room.min(host_available_bytes().saturating_sub(HOST_MARGIN_BYTES));

        static SAID: [Once; 2] = [const { Once::new() }; 2];
        let served = serve(heap, heap.usage().held_bytes + room);
        match &served {
            Ok(false) => {}
            Ok(true) => SAID[0].call_once(|| {
                say(format_args!(
                    "GPU {} is full, so blocks spill to host memory, up to {}; kernels that use \
                     them run slower",
                    card.device().index(),
                    Bytes(heap.most_bytes())
                ))
            }),
            Err(error @ Error::Driver(_)) => SAID[1].call_once(|| {
                say(format_args!(
                    "cannot spill to host memory, which needs driver 535 (CUDA 12.2) or later: {error}"
                ))
            }),
            Err(error) => SAID[1].call_once(|| say(format_args!("cannot spill: {error}"))),
        }
        self.state.lock().spilled |= served == Ok(true);
        served == Ok(true)
    }
}
