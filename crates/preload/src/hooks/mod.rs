//! What happens in each driver call that we hook. `table.rs` lists them.

pub mod alloc;
mod checkpoint;
mod copies;
mod copy_nodes;
mod forward;
mod graphs;
mod ipc;
mod kernel_names;
mod launch_fast_path;
mod lifecycle;
mod naming;
mod operands;
mod overhead;
mod pages;
mod pinned;
mod pins;
mod pools;
mod queries;
mod table;
mod unknown;

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use ebbtide_cuda::Stream;
use ebbtide_cuda::sys::{self, CUresult, CUstream};
use ebbtide_detour::{Detour, Error, Threads};
use ebbtide_manager::{Card, LaunchGate};
use ebbtide_os::process;

pub use self::checkpoint::features;
pub use self::graphs::watch_captures;
pub use self::lifecycle::{ContextHandles, find_context, find_contexts};
use self::operands::Operands;
pub use self::pools::DefaultPools;
use crate::state::{self, State};

/// One of the driver's functions.
struct Hook {
    name: &'static str,
    ours: fn() -> *const c_void,
    /// Leads to the driver's own code, once the hook is installed.
    original: &'static AtomicPtr<c_void>,
    /// Whether all is right without it, as long as no live page moves.
    is_only_for_moves: bool,
}

impl Hook {
    /// Without the NUL at its end.
    fn name(&self) -> &'static str {
        self.name.trim_end_matches('\0')
    }
}

/// Not in the state, so that a hook finds it without reading a pointer.
pub static LAUNCH_GATE: LaunchGate = LaunchGate::new();

/// By the address of the driver's function. Where two names share one, they share a hook.
static INSTALLED: OnceLock<BTreeMap<usize, &'static Hook>> = OnceLock::new();

/// Hooks each function of the table that this driver has.
pub fn install(driver: *mut c_void, threads: Threads) -> Result<(), Error> {
    // SAFETY: the handle is open, and the name ends in a NUL.
    let find = |hook: &Hook| unsafe { libc::dlsym(driver, hook.name.as_ptr().cast()) } as usize;
    let known = table::HOOKS
        .iter()
        .chain(table::SUBMISSIONS)
        .chain(table::GATED);
    let names: Vec<_> = known.clone().map(Hook::name).collect();
    let inside = known.clone().map(find).find(|&it| it != 0);
    // SAFETY: the driver stays loaded.
    let unknown = inside.map(|address| unsafe { unknown::hooks(address, &names) });
    let hooks = known.chain(unknown.into_iter().flatten()).rev();
    let found: BTreeMap<_, _> = (hooks.map(|it| (find(it), it)).filter(|it| it.0 != 0)).collect();
    let found = INSTALLED.get_or_init(|| found);
    let detour = |(&target, hook): (&usize, &&'static Hook)| Detour {
        target: target as *mut c_void,
        hook: (hook.ours)(),
        original: hook.original,
    };
    let mut detours: Vec<_> = found.iter().map(detour).collect();
    // SAFETY: it takes no argument. What we failed to find is not the program's business.
    unsafe { libc::dlerror() };
    loop {
        // SAFETY: each hook has its target's signature, which `test_cuda_header.py` checks.
        match unsafe { ebbtide_detour::install(&detours, threads) } {
            Err(Error::Target { target, .. }) if found[&target].is_only_for_moves => {
                LAUNCH_GATE.stop_moves();
                detours.retain(|detour| detour.target as usize != target);
            }
            outcome => return outcome,
        }
    }
}

/// `dlsym`, except that it leads past our hooks.
///
/// # Safety
/// As for `dlsym` with the driver's handle.
pub unsafe extern "C" fn unhooked(driver: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the caller's promise.
    let found = unsafe { libc::dlsym(driver, name) };
    let hook = INSTALLED.get().and_then(|all| all.get(&(found as usize)));
    let original = hook.map(|hook| hook.original.load(Ordering::Acquire));
    original.filter(|it| !it.is_null()).unwrap_or(found)
}

/// Does for a card that was in use before the hooks came what they would have done.
pub fn adopt_card(state: &'static State, card: &Card) {
    pools::adopt_card(state, card);
    let context = state.engine.contexts().any_on(card.device().index());
    context.inspect(|&context| lifecycle::note_context(state, context));
}

/// One call of the program's, in the hands of its handler.
pub struct Call<F> {
    pub state: &'static State,
    default_stream: Stream,
    operands: Operands,
    real: F,
}

impl<F: Fn() -> CUresult> Call<F> {
    /// For a call that queues no work.
    #[inline]
    pub fn new(state: &'static State, default_stream: Stream, real: F) -> Self {
        let operands = Operands::Nothing;
        Self {
            state,
            default_stream,
            operands,
            real,
        }
    }

    /// The same call, with `real` in the driver's place.
    fn with<G: Fn() -> CUresult>(&self, real: G) -> Call<G> {
        Call {
            state: self.state,
            default_stream: self.default_stream,
            operands: self.operands,
            real,
        }
    }

    /// Makes the call on the driver, with the program's arguments.
    #[inline]
    fn forward(&self) -> CUresult {
        (self.real)()
    }

    /// The call's stream. A per-thread stream is never created, so this is where we first see it.
    ///
    /// # Safety
    /// `raw` must be this call's stream argument, or null if it has none.
    #[inline]
    unsafe fn stream(&self, raw: CUstream) -> Stream {
        // SAFETY: the program vouches for its stream to the driver, and so to us.
        let stream = unsafe { Stream::from_raw(raw, self.default_stream) };
        if stream == Stream::PER_THREAD && process::is_running() {
            out_of_line(|| self.state.engine.lifecycle().note_per_thread_stream());
        }
        stream
    }
}

/// # Safety
/// `operands` must be those of the call that `real` makes.
#[inline]
unsafe fn enter<F: Fn() -> CUresult>(
    default_stream: Stream,
    operands: Operands,
    real: F,
    handler: impl FnOnce(Call<F>) -> CUresult,
) -> CUresult {
    let guarded = || match state::built().or_else(|| out_of_line(|| state::get().ok())) {
        Some(state) if !process::is_fork() && state.engine.contexts().are_hooked() => {
            handler(Call {
                state,
                default_stream,
                operands,
                real,
            })
        }
        _ => out_of_line(real),
    };
    catch_unwind(AssertUnwindSafe(guarded)).unwrap_or(sys::CUDA_ERROR_UNKNOWN)
}

/// What the driver returned from a call of our own.
pub fn code(outcome: Result<(), ebbtide_cuda::Error>) -> CUresult {
    outcome.map_or_else(|error| error.code, |()| sys::CUDA_SUCCESS)
}

/// Keeps rare work out of the code that every call has to fetch.
#[cold]
#[inline(never)]
fn out_of_line<T>(work: impl FnOnce() -> T) -> T {
    work()
}
