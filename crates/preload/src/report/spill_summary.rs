//! The line at exit that says what spilling has cost.

use std::sync::Once;

use ebbtide_ledger::Moves;
use ebbtide_os::process::{self, say};

use crate::state;
use crate::tracking::events;

/// Call once the process may spill.
pub fn print_at_exit() {
    static WATCHING: Once = Once::new();
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    WATCHING.call_once(|| _ = unsafe { libc::atexit(print) });
}

extern "C" fn print() {
    // After a request that failed, nobody knows how much the program would have needed.
    let Some(state) = state::built().filter(|_| !process::is_fork() && !events::is_short()) else {
        return;
    };
    let rank = state.rank.map(|rank| format!(" (rank {rank})"));
    for card in state.engine.cards().iter() {
        let moves = Moves::from(&card.moves());
        if moves.has_spilled() {
            let (index, rank) = (card.device().index(), rank.as_deref().unwrap_or_default());
            say(format_args!("GPU {index}{rank}: {moves}"));
        }
    }
}
