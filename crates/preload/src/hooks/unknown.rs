//! The calls of a driver that is newer than the table. Their signatures are unknown, so they cannot
//! hold a pass of the launch gate. The first use of one that may reach pooled memory stops all moves.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Once, OnceLock};

use ebbtide_os::Image;
use ebbtide_os::process::{self, say};

use super::{Hook, LAUNCH_GATE};

static FOUND: OnceLock<Vec<Hook>> = OnceLock::new();

/// A hook for each such function that the library with `address` exports.
///
/// # Safety
/// That library must stay loaded.
pub(super) unsafe fn hooks(address: usize, known: &[&str]) -> &'static [Hook] {
    // SAFETY: the caller's promise.
    let image = unsafe { Image::at(address) };
    let names = image.iter().flat_map(Image::exported_names);
    let names: Vec<_> = names.filter_map(|it: &CStr| it.to_str().ok()).collect();
    let hook = |name: &&str| Hook {
        name: format!("{name}\0").leak(),
        ours: || stop_moves_first as *const c_void,
        original: Box::leak(Box::new(AtomicPtr::default())),
        is_only_for_moves: true,
    };
    let per_thread: Vec<_> = names
        .iter()
        .filter_map(|it| Some(it.split_once("_pt")?.0))
        .collect();
    let is_suspect =
        |name: &&&str| !known.contains(name) && may_reach_memory(name, known, &per_thread);
    FOUND.get_or_init(|| names.iter().filter(is_suspect).map(hook).collect())
}

/// Goes by the driver's habits of naming. Whatever queues work has a variant for per-thread streams.
fn may_reach_memory(name: &str, known: &[&str], with_a_variant: &[&str]) -> bool {
    const WORK: [&str; 6] = ["Launch", "Memcpy", "Memset", "Cpy", "BindAddr", "_pt"];
    const NO_WORK: [&str; 3] = ["Get", "IsCapturing", "UpdateCapture"];
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    let is_known = |(base, _)| known.iter().any(|it| it.split('_').next() == Some(base));
    // The debugger's exports, which begin with "cudbg", include variables.
    (name.strip_prefix("cu")).is_some_and(|rest| rest.starts_with(char::is_uppercase))
        && (name.split_once("_v").is_some_and(is_known)
            || (!has(&NO_WORK) && (has(&WORK) || with_a_variant.contains(&name))))
}

ebbtide_os::before_any_call! {
    /// Stands in for a function of any signature.
    fn stop_moves_first => stop_moves
}

extern "C" fn stop_moves(original: *mut c_void) {
    static SAID: Once = Once::new();
    LAUNCH_GATE.stop_moves();
    let mut hooks = FOUND.get().into_iter().flatten();
    if !SAID.is_completed()
        && !process::is_fork()
        && let Some(hook) = hooks.find(|it| it.original.load(Ordering::Relaxed) == original)
    {
        SAID.call_once(|| {
            say(format_args!(
                "the program has called {}, which this release does not know; live pages no longer \
                 move, to compact or to spill",
                hook.name()
            ))
        });
    }
}
