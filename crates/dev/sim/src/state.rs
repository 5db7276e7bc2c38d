//! The driver's state, its lock, and the admission of calls to it.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use ebbtide_os::process::say;
use ebbtide_os::stdio;

use crate::checkpoint::ProcessStatus;
use crate::code::{NO_DEVICE, NOT_INITIALIZED, NOT_PERMITTED, NOT_SUPPORTED, Result, require};
use crate::share::{self, Share};
use crate::store::{Span, Store};
use crate::stream::StreamPoint;
use crate::{
    abi, capture, context, device, driver_files, event, graph, inject, kernel, memory, page, pool,
    settings, stream, thread, work,
};

/// A context, stream, event, pool, graph or page, as the program knows it.
pub type Handle = usize;

pub struct State {
    pub share: Share,
    pub store: Arc<Store>,
    /// The stores of other processes, for as long as anything is imported from them.
    pub foreign_stores: Vec<Weak<Store>>,
    pub cards: Vec<device::Device>,
    pub threads: BTreeMap<thread::Id, thread::Thread>,
    pub contexts: BTreeMap<Handle, context::Context>,
    pub streams: stream::Streams,
    pub events: BTreeMap<Handle, event::Event>,
    pub captures: BTreeMap<Handle, capture::Capture>,
    pub graphs: BTreeMap<Handle, graph::Graph>,
    pub code: BTreeMap<Handle, kernel::Code>,
    pub graph_blocks: Vec<Arc<u64>>,
    /// All that device work can reach, by first address.
    pub regions: BTreeMap<u64, memory::Region>,
    pub reservations: BTreeMap<u64, Span>,
    pub pages: BTreeMap<Handle, page::Page>,
    pub pools: BTreeMap<Handle, pool::Pool>,
    last_handle: Handle,
}

impl State {
    fn new() -> std::result::Result<Self, String> {
        settings::check_driver_version()?;
        let share = Share::new()?;
        driver_files::open(&share.cards)
            .map_err(|error| format!("EBBTIDE_SIM_DEVICES: {error}"))?;
        inject::plan_from_environment()?;
        let store = Store::new().map_err(|error| format!("cannot create its memory: {error}"))?;
        OWN.get_or_init(|| share.own());
        let mut state = Self {
            streams: stream::Streams::default(),
            share,
            store: Arc::new(store),
            foreign_stores: Vec::new(),
            cards: Vec::new(),
            threads: BTreeMap::new(),
            contexts: BTreeMap::new(),
            events: BTreeMap::new(),
            captures: BTreeMap::new(),
            graphs: BTreeMap::new(),
            code: BTreeMap::new(),
            graph_blocks: Vec::new(),
            regions: BTreeMap::new(),
            reservations: BTreeMap::new(),
            pages: BTreeMap::new(),
            pools: BTreeMap::new(),
            last_handle: 0x10_0000,
        };
        for device in 0..state.share.cards.len() {
            let (primary, pool) = (state.new_handle(), state.create_pool(device));
            state.cards.push(device::Device {
                primary,
                default_pool: pool,
                current_pool: pool,
                ..Default::default()
            });
        }
        Ok(state)
    }

    /// A value that no other handle has had, aligned like the pointers of a real driver.
    pub fn new_handle(&mut self) -> Handle {
        self.last_handle += 16;
        self.last_handle
    }
}

static STATE: OnceLock<Option<Mutex<State>>> = OnceLock::new();
/// This process's status. It is outside the state's lock, so that a call which waits for a checkpoint
/// to end does not hold that lock.
pub static OWN: OnceLock<&'static ProcessStatus> = OnceLock::new();
/// Signalled whenever a stream finishes a piece of work.
pub static PROGRESS: Condvar = Condvar::new();
static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this is the child of a process that had started the driver.
pub fn is_forked() -> bool {
    FORKED.load(Relaxed)
}

pub fn watch_forks() {
    extern "C" fn after_fork() {
        FORKED.store(true, Relaxed);
        if !driver_files::are_open() {
            share::leave_after_fork();
        }
    }
    // SAFETY: the handler is async-signal-safe, and this library is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(after_fork)) };
}

/// `cuInit`.
pub fn start() -> Result {
    require(!is_forked(), NOT_INITIALIZED)?;
    let state = STATE.get_or_init(|| {
        let state = stdio::above_standard(State::new);
        let state = state.inspect_err(|complaint| say(format_args!("simulated card: {complaint}")));
        state.ok().map(Mutex::new)
    });
    inject::admit("cuInit")?;
    require(state.is_some(), NO_DEVICE)
}

/// Admits a call that needs no state. These are neither counted nor failed on purpose.
pub fn stateless(_symbol: &'static str, _since: c_int) -> Result {
    Ok(())
}

/// Admits a call to the started driver.
///
/// Out of line, so that each entry point keeps its own name in its code: the optimiser would
/// otherwise be free to give two of them one address.
#[inline(never)]
pub fn started(symbol: &'static str, since: c_int) -> Result<Call> {
    require(!is_forked() && STATE.get().is_some(), NOT_INITIALIZED)?;
    require(since <= settings::driver_version(), NOT_SUPPORTED)?;
    require(!work::is_worker(), NOT_PERMITTED)?;
    inject::admit(symbol)?;
    if let Some(own) = OWN.get() {
        own.wait_until_running();
    }
    let mut call = lock()?;
    call.per_thread = abi::is_per_thread(symbol);
    Ok(call)
}

pub fn lock() -> Result<Call> {
    require(!is_forked(), NOT_INITIALIZED)?;
    let state = STATE.get().and_then(Option::as_ref);
    let guard = state.ok_or(NOT_INITIALIZED)?.lock();
    Ok(Call {
        guard: Some(guard.unwrap_or_else(PoisonError::into_inner)),
        per_thread: false,
    })
}

/// The locked state, for the length of one call.
pub struct Call {
    /// `None` only inside [`Self::wait`].
    guard: Option<MutexGuard<'static, State>>,
    /// Whether a null stream means the calling thread's own.
    pub per_thread: bool,
}

impl Call {
    /// Waits for work with the lock released, so anything looked up before may be gone after.
    pub fn wait(&mut self, marks: &[StreamPoint]) {
        self.guard = self.guard.take().map(|guard| {
            PROGRESS
                .wait_while(guard, |state| !state.streams.reached(marks))
                .unwrap_or_else(PoisonError::into_inner)
        });
    }
}

impl Deref for Call {
    type Target = State;

    fn deref(&self) -> &State {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut State {
        self.guard.as_mut().expect("the lock is held")
    }
}
