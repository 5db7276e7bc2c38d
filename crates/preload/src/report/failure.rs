//! Requests that found no room. Only the program knows whether one is fatal, so the account is taken
//! at once, while the blocks are still live, and the report waits for the program's end.

use std::sync::Once;
use std::time::{Duration, Instant};

use ebbtide_ledger::account::{Detail, Failure, Figures};
use ebbtide_manager::Shortage;
use ebbtide_os::process::{self, say};
use ebbtide_settings::PoolMode;
use ebbtide_sites::SiteId;
use parking_lot::Mutex;

use super::{account, exit_report};
use crate::frameworks::{python, torch};
use crate::state::State;
use crate::tracking::events;

const REPEAT_WITHIN: Duration = Duration::from_secs(1);

static LAST: Mutex<Option<(Failure, Instant)>> = Mutex::new(None);

/// What the caller is told by other means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Told {
    /// A driver call returns a bare code.
    Nothing,
    /// The C ABI and the adapters give the figures.
    Figures,
}

/// A request that was made at `began` has found no room, even after reclaim.
#[cold]
pub fn note(state: &'static State, shortage: &Shortage, site: SiteId, told: Told, began: Instant) {
    let (card, bytes) = (shortage.card, shortage.asked_bytes);
    if !process::is_running() {
        return;
    }
    let mut failure = Failure {
        card,
        asked_bytes: bytes,
        free_bytes: shortage.free_bytes,
        total_bytes: shortage.total_bytes,
        limited: shortage.limited,
        spill_bytes: spill_bytes(state, card),
        asked_by: account::origin(site),
        account: account::take(state, Detail::Sites),
        ..Failure::default()
    };
    // Where the thread has no context on the card, only NVML knows what others hold.
    let free_bytes = match failure.on_card() {
        Some(account) => account.free_bytes,
        None => (state.engine.cards().get(card))
            .and_then(|card| card.meter().reading().free_bytes)
            // The first context was refused, so without NVML the best guess is that nothing is free.
            .or((bytes == 0).then_some(0)),
    };
    failure.free_bytes = failure.free_bytes.min(free_bytes.unwrap_or(u64::MAX));
    failure.advice = advice(&failure);
    // Frameworks ask again by themselves before they give up, and that is still one failure. PyTorch
    // first empties its own cache, after which there may be none.
    let is_repeat = events::is_short()
        && (LAST.lock().as_ref()).is_some_and(|(last, at)| {
            (last.card, last.asked_bytes, &last.asked_by) == (card, bytes, &failure.asked_by)
                && began.duration_since(*at) < REPEAT_WITHIN
        });
    let will_recover = torch::is_segment(site)
        && (1..=of_torch(&failure).cached_bytes).contains(&failure.missing_bytes());
    if !will_recover {
        if !is_repeat {
            events::failed(state, card, bytes, site);
        }
        events::note_short();
    }
    exit_report::prepare(&failure.to_string());
    // Python's frameworks try again by themselves, and raise an error with figures if that fails too.
    if told == Told::Nothing && !python::is_set() {
        static SAID: Once = Once::new();
        let hint = match lacks_addresses(&failure) {
            true => "; ulimit -v leaves too few addresses",
            false => "",
        };
        SAID.call_once(|| say(format_args!("{}{hint}", failure.summary())));
    }
    *LAST.lock() = Some((failure, Instant::now()));
}

pub fn last() -> Option<Failure> {
    (!process::is_fork()).then(|| Some(LAST.lock().clone()?.0))?
}

/// Only pooled blocks can spill, and `--spill` does not override what has turned pooling off.
fn spill_bytes(state: &State, card: usize) -> Option<u64> {
    let card =
        (state.engine.cards().get(card)).filter(|_| state.settings.pool != PoolMode::None)?;
    Some((state.engine.reclaimer().spill().allowed_bytes(card)).unwrap_or(0))
}

fn of_torch(failure: &Failure) -> Figures {
    let libraries = failure.on_card().map_or(&[][..], |card| &card.libraries);
    let in_torch = libraries.iter().find(|each| each.library == torch::LIBRARY);
    in_torch.map(|each| each.figures).unwrap_or_default()
}

fn lacks_addresses(failure: &Failure) -> bool {
    failure.missing_bytes() == 0 && ebbtide_os::addresses_left_bytes() < failure.asked_bytes
}

fn advice(failure: &Failure) -> Vec<String> {
    let mut advice = Vec::new();
    if lacks_addresses(failure) {
        advice.push("The card has room. Raise the limit on virtual memory (ulimit -v).".into());
    }
    if ebbtide_sites::nvidia_fortran_is_loaded() {
        advice.push(
            "NVIDIA's Fortran runtime may keep deallocated arrays for reuse. Setting \
             NVCOMPILER_ACC_MEM_MANAGE=0 may stop that (unconfirmed)."
                .into(),
        );
    }
    advice
}
