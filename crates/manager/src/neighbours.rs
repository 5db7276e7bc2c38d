//! The other processes on a card: asking them for room, and sharing a limit with them.
//!
//! An engine has no neighbours until it is told to meet them. Cards are named to others by UUID,
//! since each process numbers them in its own way.

mod answering;
mod asking;
mod share;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use ebbtide_settings::SharedLimit;

pub use self::answering::Tally;
pub use self::share::ContextClaim;
pub(crate) use self::share::{Claim, Share};
use crate::card::Card;
use crate::sync::Mutex;
use crate::{Engine, Error};

pub(crate) struct Neighbourhood {
    shared_limits: Vec<SharedLimit>,
    on_use: fn(),
    /// How many threads are on the ladder.
    climbing: AtomicUsize,
    /// When a request last waited long for the neighbours, in vain.
    gave_up_at: Mutex<Option<Instant>>,
}

/// Marks the process as short of memory itself.
pub(crate) struct Climbing<'e>(&'e AtomicUsize);

impl Drop for Climbing<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Engine {
    /// From now on the ladder asks the user's other processes, and `shared_limits` bind. `on_use` is
    /// called, again and again, once the process has memory that others might ask about. This opens
    /// nothing.
    pub fn meet_neighbours(&self, shared_limits: &[SharedLimit], on_use: fn()) {
        self.default_limit.note_limit(!shared_limits.is_empty());
        self.neighbourhood.get_or_init(|| Neighbourhood {
            shared_limits: shared_limits.to_vec(),
            on_use,
            climbing: AtomicUsize::new(0),
            gave_up_at: Mutex::new(None),
        });
    }

    fn neighbourhood(&self) -> Option<&Neighbourhood> {
        self.neighbourhood.get()
    }

    /// Must come before memory is taken on a card, or its room is read. It runs on the program's own
    /// thread, so that a process with no hooks makes its driver call there.
    pub(crate) fn introduce(&self, card: &Card) {
        let Some(neighbourhood) = self.neighbourhood() else {
            return;
        };
        if card.budget.uuid.get().is_none()
            && let Ok(uuid) = self.driver.device_uuid(card.device)
        {
            card.join(&neighbourhood.shared_limits, &uuid);
            card.budget.uuid.get_or_init(|| uuid);
        }
    }

    /// A card, with the limits that it shares in force.
    pub(crate) fn introduced(&self, index: usize) -> Result<&Card, Error> {
        self.card(index).inspect(|card| self.introduce(card))
    }

    /// The process has memory on the card, or is about to.
    pub(crate) fn note_use(&self, card: &Card) {
        self.introduce(card);
        self.neighbourhood().inspect(|it| (it.on_use)());
    }

    pub(crate) fn climbing(&self) -> Option<Climbing<'_>> {
        let climbing = &self.neighbourhood()?.climbing;
        climbing.fetch_add(1, Ordering::SeqCst);
        Some(Climbing(climbing))
    }
}
