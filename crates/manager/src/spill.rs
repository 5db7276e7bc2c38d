//! The ladder's last rung. Each card has a twin pool whose pages are host memory that the card
//! reaches over the link. The twin is only ever asked after the card has refused, and keeps nothing.

use std::sync::Once;
use std::sync::atomic::Ordering;

use ebbtide_settings::Bytes;

use crate::card::Card;
use crate::process::say;
use crate::{Engine, Error, host_available_bytes};

/// Host memory that is left for the program itself.
const HOST_MARGIN_BYTES: u64 = 256 << 20;

impl Engine {
    /// Lets `serve` try on `card`'s twin, within what may still be spilled.
    pub(crate) fn spill(
        &self,
        card: &Card,
        serve: impl FnOnce(&Card) -> Result<u64, Error>,
    ) -> Option<u64> {
        let most_bytes = self.options.spill?.of(card.total_bytes);
        let twin = self.twin(card, most_bytes);
        let _alone = self.spilling.lock();
        let held = |card: &Card| card.usage().held_bytes;
        let spilled: u64 = self
            .cards_in_use()
            .filter(|card| card.is_twin())
            .map(held)
            .sum();
        let room = most_bytes
            .saturating_sub(spilled)
            .min(host_available_bytes().saturating_sub(HOST_MARGIN_BYTES));
        twin.budget
            .capacity_bytes
            .store(held(twin) + room, Ordering::Relaxed);

        let address = serve(twin).inspect_err(explain_failure).ok()?;
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            say(format_args!(
                "GPU {} is full, so blocks spill to host memory, up to {}; kernels that use them \
                 run slower",
                card.index(),
                Bytes(most_bytes)
            ))
        });
        Some(address)
    }
}

/// The program sees only the card's own refusal, so any other cause is said here.
fn explain_failure(error: &Error) {
    if let Error::Driver(error) = error {
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            say(format_args!(
                "cannot spill to host memory, which needs driver 535 (CUDA 12.2) or later: {error}"
            ))
        });
    }
}
