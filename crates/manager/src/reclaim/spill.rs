//! Whether blocks may be in host memory, and what the reclaim sequence does differently while they are.

use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use ebbtide_os::process::{self, say};
use ebbtide_settings::{Bytes, Size};

use crate::card::{Card, Cards};
use crate::error::Error;
use crate::moving::Mover;
use crate::options::Demand;
use crate::sync::Mutex;

/// While a program spills, garbage is collected at most once in this many times a collection's cost.
const COLLECTION_SPACING: u32 = 50;
const LEAST_COLLECTION_SPACING: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    /// Whether a request has spilled since the last garbage collection.
    spilled: bool,
    next_collection_at: Option<Instant>,
}

/// How much may spill to host memory.
pub struct Spill {
    cards: Arc<Cards>,
    mover: Arc<Mover>,
    state: Mutex<State>,
}

impl Spill {
    pub(super) fn new(cards: Arc<Cards>, mover: Arc<Mover>) -> Self {
        Self {
            cards,
            mover,
            state: Mutex::default(),
        }
    }

    /// Sets the most host memory that blocks may spill to.
    pub fn allow(&self, size: Option<Size>) {
        self.cards.allowance().set(size);
        for card in self.cards.iter().take_while(|_| process::is_running()) {
            self.mover.decide_naming(card);
        }
    }

    /// Whether there is such a size.
    pub fn is_allowed(&self) -> bool {
        self.cards.allowance().is_given()
    }

    /// That size for this card.
    pub fn allowed_bytes(&self, card: &Card) -> Option<u64> {
        let allowance = self.cards.allowance();
        allowance.is_given().then(|| allowance.bytes(card.device()))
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

    /// Lets `serve` answer a request of `bytes` with the help of host memory. Says whether it did.
    pub(super) fn run(
        &self,
        card: &Card,
        bytes: u64,
        serve: impl FnOnce() -> Result<bool, Error>,
    ) -> bool {
        if !self.is_allowed() {
            return false;
        }
        let others = || (self.cards.iter()).filter(|other| !std::ptr::eq(*other, card));
        if others().next().is_some() && card.host_room_bytes() < bytes {
            others().for_each(|other| other.pages().release_host_cache(process::is_running));
        }
        static SAID: [Once; 2] = [const { Once::new() }; 2];
        let served = serve();
        match &served {
            Ok(true) if card.usage().host_bytes > 0 => SAID[0].call_once(|| {
                say(format_args!(
                    "GPU {} is full, so blocks spill to host memory, up to {}; those that were \
                     used longest ago go first, and come back when they are used again",
                    card.device().index(),
                    Bytes(self.cards.allowance().bytes(card.device()))
                ))
            }),
            Ok(_) => {}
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
