//! For callers that empty caches other than the pool's, which is safe only while the GPU is idle.

use std::time::Duration;

use ebbtide_cuda::sys::CUdevice;

use crate::card::Card;
use crate::ladder::Waiting;
use crate::{Engine, Error, MAX_CARDS, Sight, process};

impl Engine {
    /// Takes up each card on which the process has a context. It starts no driver.
    pub(crate) fn find_contexts(&self) {
        self.notice_resets();
        for index in 0..self.driver.device_count().unwrap_or(0).min(MAX_CARDS) {
            // Without hooks, nobody has told us of the contexts that other libraries made.
            if self.options.sight == Sight::Blind
                && let Ok(Some(context)) = self.driver.active_primary(index as CUdevice)
            {
                self.note_context(context);
            }
            if self.contexts.any_on(index as CUdevice) {
                let _ = self.card(index);
            }
        }
    }

    /// Fences every context, and says whether that completed within `patience`.
    pub fn wait_until_idle(&self, patience: Duration) -> Result<bool, Error> {
        if !process::is_running() {
            return Err(Error::Stopped);
        }
        self.find_contexts();
        let mut waiting = Waiting::new(patience);
        for card in self.device_cards() {
            if !self.fence_card(card, &mut waiting, |_| true)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the hooks have seen a capture begin, and not yet end.
    pub fn is_capturing(&self) -> bool {
        self.gate.is_capturing()
    }

    /// Runs `action` so that no capture begins meanwhile, unless one is under way.
    pub fn outside_captures<T>(&self, action: impl FnOnce() -> T) -> Option<T> {
        let _loan = process::is_running().then(|| self.gate.lend()).flatten()?;
        Some(action())
    }

    /// Runs `action` with a context of the card current, if the process has one that is safe to enter.
    pub(crate) fn in_a_context<T>(&self, card: &Card, action: impl FnOnce() -> T) -> T {
        // A loan and not a pass, because `action` may take the pager's lock.
        let loan = (process::is_running() && self.driver.current_device() != Ok(card.device))
            .then(|| self.gate.lend())
            .flatten();
        let context = loan
            .as_ref()
            .and_then(|_| self.contexts.on(card.device).pop());
        let _entered = context.map(|context| self.driver.enter(context));
        action()
    }
}
