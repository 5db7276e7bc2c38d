//! The context, by cause. The driver takes memory for itself unseen, but only inside certain calls,
//! so each of those is weighed. What no such moment accounts for stays unexplained.

use crate::card::Card;
use crate::meter::{GROWTH_BYTES, UNSEEN_BYTES, driver_bytes, used_bytes};
use crate::{Engine, process};

/// A kind of call inside which the driver takes, or gives up, memory of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Making a context.
    Creation,
    /// Loading code, or first asking about a kernel, which loads it.
    Modules,
    /// A kernel's first launch, which loads it and may enlarge its threads' local memory.
    Launches,
    /// Making streams.
    Streams,
    /// Instantiating a graph, and its first launch.
    Graphs,
    /// Texture and surface arrays.
    Arrays,
    /// The stack, heap and print buffer sizes.
    Limits,
    /// Pinning host memory, which takes page tables on the card.
    Pinning,
}

impl Cause {
    const ALL: [Self; 8] = [
        Self::Creation,
        Self::Modules,
        Self::Launches,
        Self::Streams,
        Self::Graphs,
        Self::Arrays,
        Self::Limits,
        Self::Pinning,
    ];

    fn plausible_bytes(self) -> u64 {
        match self {
            Self::Creation => UNSEEN_BYTES,
            _ => GROWTH_BYTES,
        }
    }

    /// How the account names it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Creation => "context creation",
            Self::Modules => "module loads",
            Self::Launches => "first launches",
            Self::Streams => "streams",
            Self::Graphs => "graphs",
            Self::Arrays => "arrays",
            Self::Limits => "context limits",
            Self::Pinning => "pinned host memory",
        }
    }
}

/// What each cause has taken on one card.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moments([u64; Cause::ALL.len()]);

impl Moments {
    /// The context.
    pub fn total_bytes(&self) -> u64 {
        self.0.iter().sum()
    }

    /// The causes that have taken anything.
    pub fn iter(&self) -> impl Iterator<Item = (Cause, u64)> {
        (Cause::ALL.into_iter().zip(self.0)).filter(|&(_, bytes)| bytes > 0)
    }

    pub(crate) fn of(&self, cause: Cause) -> u64 {
        self.0[cause as usize]
    }

    /// Memory may go under another cause than it came: a module's, for one, at a first launch.
    fn change(&mut self, cause: Cause, bytes: i64) {
        self.0[cause as usize] += bytes.max(0) as u64;
        let mut owed = bytes.min(0).unsigned_abs();
        for cause in [cause, Cause::Launches, Cause::Modules] {
            let paid = owed.min(self.0[cause as usize]);
            self.0[cause as usize] -= paid;
            owed -= paid;
        }
    }
}

fn held_bytes(card: &Card) -> i64 {
    card.usage().held_bytes as i64
}

impl Engine {
    /// Wraps a call that may create a context.
    pub fn weigh_context<T>(&self, card: usize, create: impl FnOnce() -> T) -> T {
        let Some(card) = process::is_running()
            .then(|| self.card(card).ok())
            .flatten()
        else {
            return create();
        };
        let read = || (driver_bytes(card), used_bytes(card), held_bytes(card));
        let contexts = || {
            (
                self.driver.primary_is_active(card.device).ok(),
                self.driver.current_context(),
            )
        };
        let (known, before, created) = (contexts(), read(), create());
        // Only the first retain of the primary context makes it. Any other context is made current.
        if contexts() != known {
            let after = read();
            // A process with no context is not listed. Where it never is, the card's figure must do.
            let figures = after.0.map(|own| (before.0.unwrap_or(0), own));
            if let Some((from, to)) = figures.or(before.1.zip(after.1)) {
                let cost = (to as i64 - after.2) - (from as i64 - before.2);
                self.charge(card, Cause::Creation, cost.max(0));
            }
        }
        created
    }

    /// Wraps a call in the current context. It costs two free-memory queries, which a capture allows.
    pub fn weigh<T>(&self, cause: Cause, call: impl FnOnce() -> T) -> T {
        let Ok(card) = self.current().and_then(|(_, card)| self.card(card)) else {
            return call();
        };
        let beyond_held = || {
            let _relaxed = self.driver.relax();
            Some(-(card.free_bytes()? as i64) - held_bytes(card))
        };
        let (before, outcome, after) = (beyond_held(), call(), beyond_held());
        if let Some(change) = after.zip(before).map(|(after, before)| after - before)
            && change != 0
        {
            self.charge(card, cause, change);
        }
        outcome
    }

    /// Other threads and processes move the figures too, so a change counts only as far as the
    /// process's own figure bears it out.
    fn charge(&self, card: &Card, cause: Cause, change: i64) {
        let cached_bytes = self.cached_by_driver(card.index()) as i64;
        let own = driver_bytes(card).map(|own| own as i64 - held_bytes(card) - cached_bytes);
        let meter = &mut *card.budget.meter.lock();
        let known = (meter.rounding_bytes + meter.moments.total_bytes()) as i64;
        // With no such figure, a change that the cause cannot plausibly have made is a neighbour's.
        let room = cause
            .plausible_bytes()
            .saturating_sub(meter.moments.of(cause)) as i64;
        let gap = own.map_or(change.min(room), |own| own - known);
        meter
            .moments
            .change(cause, change.clamp(gap.min(0), gap.max(0)));
    }
}
