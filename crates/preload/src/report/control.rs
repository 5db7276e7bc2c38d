//! The control socket, through which commands and the user's other processes reach this one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ebbtide_control::Descriptor;
use ebbtide_control::protocol::{Features, Offer, Pages, Reason, Refusal, Trimmed};
use ebbtide_control::server::{self, Service};
use ebbtide_ledger::account::{Account, Detail};
use ebbtide_manager::Error;
use ebbtide_os::process::{self, say};

use super::account;
use crate::frameworks::python;
use crate::state::State;
use crate::{hooks, load};

/// Starts listening, unless that is done. Only a hooked process may: its threads call the driver.
pub fn start(state: &'static State) {
    static LISTENING: AtomicBool = AtomicBool::new(false);
    if !LISTENING.swap(true, Ordering::Relaxed)
        && let Err(error) = process::without_signals(|| server::start(state))
    {
        say(format_args!(
            "no control socket, so `why`, `trim` and other programs cannot reach this one: {error}"
        ));
    }
}

fn unable(error: impl ToString) -> Refusal {
    Refusal::new(Reason::Unable, error)
}

impl Service for State {
    fn account(&self, detail: Detail) -> Result<Account, Refusal> {
        let account = process::in_background(|| {
            let _relaxed = self.engine.driver().relax();
            account::take(self, detail)
        });
        account.ok_or_else(|| unable(Error::Stopped))
    }

    fn features(&self) -> Features {
        hooks::features(&self.engine)
    }

    fn offer(&self, uuid: &str) -> Result<Offer, Refusal> {
        (self.engine.reclaimer().neighbours().offer(uuid)).map_err(unable)
    }

    fn trim(
        &self,
        uuid: Option<&str>,
        caches: bool,
        timeout: Duration,
    ) -> Result<Trimmed, Refusal> {
        let neighbours = self.engine.reclaimer().neighbours();
        let give = || neighbours.give(uuid, caches, timeout).map_err(unable);
        let pinned_bytes = self.pinned.bytes();
        let mut trimmed = match uuid {
            // A neighbour wants room on its card, which host memory does not give.
            Some(_) => give(),
            None => python::with_pinned_caches(give),
        }?;
        trimmed.unpinned_bytes = pinned_bytes.saturating_sub(self.pinned.bytes());
        process::in_background(|| load::forget_freed(self));
        Ok(trimmed)
    }

    fn make_way(&self, uuid: Option<&str>, bytes: u64, even_if_busy: bool) -> Trimmed {
        (self.engine.reclaimer().neighbours()).make_way(uuid, bytes, even_if_busy)
    }

    fn pages(&self, serial: u32, skip_bytes: u64) -> Result<(Pages, Vec<Descriptor>), Refusal> {
        let pages = process::in_background(|| self.engine.cards().export_pages(serial, skip_bytes));
        pages
            .ok_or_else(|| unable("it is exiting"))?
            .map_err(unable)
    }
}
