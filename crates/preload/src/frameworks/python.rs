//! Calls the Python package, which empties the frameworks' caches and finds what keeps blocks alive.
//!
//! A hook may be running under a framework's lock, so it never takes the GIL. It asks a helper
//! thread, and waits with a deadline. The exception is a thread that the package has vouched for.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use ebbtide_bridge::{Callback, Task};
use ebbtide_ledger::account::Account;
use ebbtide_manager::{Demand, STAGE_TIMEOUT};
use ebbtide_os::process;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::searches;
use crate::state;
use crate::tracking::recorder;

/// How long the helper gets to take the GIL. If the asking thread holds it, this is wasted.
const START_TIMEOUT: Duration = Duration::from_secs(1);
/// Enough for a search of the heap, which bounds itself.
const EXPLAIN_TIMEOUT: Duration = Duration::from_secs(8);

struct RequestQueue {
    callback: Option<Callback>,
    has_context: bool,
    spawned: bool,
    thread: Option<ThreadId>,
    calling: bool,
    /// Requests for room are numbered. One call answers all that were made before it began.
    asked: u64,
    /// The last one that the helper has taken on, has got the GIL for, and has finished.
    taken: u64,
    started: u64,
    answered: u64,
    /// Whether a request that the helper has not yet taken on wants garbage collected too.
    collect: bool,
    /// How many of the threads that wait are inside PyTorch's allocator.
    inside_torch: usize,
    /// How many trims are under way, which want pinned host memory back too.
    trims: usize,
    /// What the idle policy has asked for, and whether the last such call did all that it was asked.
    background: Option<Demand>,
    background_done: bool,
    /// Whether someone waits for the account with its holders, and Python's answer.
    explain: bool,
    explanation: Option<Option<Account>>,
}

static QUEUE: Mutex<RequestQueue> = Mutex::new(RequestQueue {
    callback: None,
    has_context: false,
    spawned: false,
    thread: None,
    calling: false,
    asked: 0,
    taken: 0,
    started: 0,
    answered: 0,
    collect: false,
    inside_torch: 0,
    trims: 0,
    background: None,
    background_done: false,
    explain: false,
    explanation: None,
});
static CHANGED: Condvar = Condvar::new();
static EVER_SET: AtomicBool = AtomicBool::new(false);
static IN_THE_DRIVER: AtomicUsize = AtomicUsize::new(0);

thread_local!(static ON_THIS_THREAD: Cell<Option<Callback>> = const { Cell::new(None) });

/// While it is set, the calling thread holds no framework's lock, and makes the calls itself. It can
/// then also collect garbage, whose finalisers may need any lock. Returns the one before.
pub extern "C" fn on_this_thread(callback: Option<Callback>) -> Option<Callback> {
    ON_THIS_THREAD.replace(callback)
}

/// Keeps background calls away while the driver allocates or frees. They read PyTorch's figures under
/// its lock, and would be stuck there with the GIL while that call waits for the GPU or for Python.
pub fn while_in_the_driver<T>(call: impl FnOnce() -> T) -> T {
    struct Inside;
    impl Drop for Inside {
        fn drop(&mut self) {
            IN_THE_DRIVER.fetch_sub(1, Ordering::SeqCst);
        }
    }
    IN_THE_DRIVER.fetch_add(1, Ordering::SeqCst);
    let _inside = Inside;
    call()
}

impl RequestQueue {
    /// Whether there is a helper that the calling thread can wait for.
    fn is_served(&self) -> bool {
        self.callback.is_some() && self.spawned && self.thread != Some(thread::current().id())
    }

    /// In a capture there is nothing that Python may do, and any of its code, a finaliser for one,
    /// could invalidate it.
    fn may_call(&self) -> bool {
        let capturing = state::built().is_some_and(|it| it.engine.contexts().is_capturing());
        !capturing && (self.answered < self.taken || IN_THE_DRIVER.load(Ordering::SeqCst) == 0)
    }

    fn next_task(&mut self) -> Option<Task> {
        let is_asked = std::mem::replace(&mut self.taken, self.asked) < self.asked;
        let collect = std::mem::take(&mut self.collect);
        match (is_asked, self.inside_torch > 0) {
            (true, true) => Some(Task::CachesOutsideTorch),
            (true, false) if collect => Some(Task::GiveBack(Demand::Garbage)),
            (true, false) if self.trims > 0 => Some(Task::Trim),
            (true, false) => Some(Task::GiveBack(Demand::Caches)),
            // PyTorch's lock is held, so not even its figures can be read.
            (false, true) => None,
            (false, false) if std::mem::take(&mut self.explain) => Some(Task::Explain),
            (false, false) => self.background.take().map(Task::GiveBack),
        }
    }
}

fn change(change: impl FnOnce(&mut RequestQueue)) {
    if process::is_fork() {
        return;
    }
    let mut queue = QUEUE.lock();
    change(&mut queue);
    CHANGED.notify_all();
    let is_needed = queue.callback.is_some() && queue.has_context;
    if is_needed && !std::mem::replace(&mut queue.spawned, true) {
        drop(queue);
        if !process::spawn(c"ebbtide-python", serve) {
            QUEUE.lock().spawned = false;
        }
        state::built().inspect(|state| state.engine.start_background());
    }
}

/// The callback is taken away as Python exits. That waits for a call that is under way.
pub extern "C" fn set_helper(callback: Option<Callback>) {
    EVER_SET.fetch_or(callback.is_some(), Ordering::Relaxed);
    change(|queue| queue.callback = callback);
    if callback.is_none() && !process::is_fork() {
        ebbtide_sites::python_is_ending();
        recorder::exiting();
        searches::end(|| false);
        CHANGED.wait_while_for(&mut QUEUE.lock(), |queue| queue.calling, STAGE_TIMEOUT);
    }
}

/// Whether this is a Python program with the package attached. It takes no lock.
pub fn is_set() -> bool {
    EVER_SET.load(Ordering::Relaxed)
}

pub fn has_helper() -> bool {
    process::is_running() && QUEUE.lock().is_served()
}

pub fn note_context() {
    change(|queue| queue.has_context = true);
}

fn serve() {
    extern "C" fn started() -> bool {
        let mut queue = QUEUE.lock();
        queue.started = queue.taken;
        CHANGED.notify_all();
        // Asked again, since the GIL may have come from a thread that was on its way to the driver.
        queue.may_call()
    }
    // Never restored, since the thread ends only as the process exits.
    std::mem::forget(state::built().map(|state| state.engine.driver().relax()));
    let mut queue = QUEUE.lock();
    queue.thread = Some(thread::current().id());
    while process::is_running() {
        let Some(task) = queue.next_task() else {
            CHANGED.wait(&mut queue);
            continue;
        };
        if let Some(callback) = queue.callback.filter(|_| queue.may_call()) {
            queue.calling = true;
            let done = MutexGuard::unlocked(&mut queue, || callback(task, started));
            queue.calling = false;
            queue.background_done =
                done && matches!(task, Task::GiveBack(Demand::Idle | Demand::Busy));
        }
        (queue.started, queue.answered) = (queue.taken, queue.taken);
        CHANGED.notify_all();
    }
}

/// The account with its holders, if Python gives it in time. The helper drops a request that comes
/// during an allocation or a capture, so it is asked again.
pub fn explain() -> Option<Account> {
    static ASKING: Mutex<()> = Mutex::new(());
    let deadline = Instant::now() + EXPLAIN_TIMEOUT;
    let _alone = process::is_running().then(|| ASKING.try_lock_until(deadline))??;
    let mut queue = QUEUE.lock();
    queue.explanation = None;
    while queue.explanation.is_none() && queue.is_served() && Instant::now() < deadline {
        if !queue.calling {
            queue.explain = true;
            CHANGED.notify_all();
        }
        let pause = Duration::from_millis(20);
        CHANGED.wait_while_for(&mut queue, |queue| queue.explanation.is_none(), pause);
    }
    queue.explain = false;
    queue.explanation.take().flatten()
}

pub fn answer(account: Option<Account>) {
    change(|queue| queue.explanation = Some(account));
}

extern "C" fn at_once() -> bool {
    true
}

fn holds_the_gil() -> bool {
    // SAFETY: any thread may call that function while Python runs, and the name is a C string.
    unsafe {
        let check = libc::dlsym(libc::RTLD_DEFAULT, c"PyGILState_Check".as_ptr());
        let check = std::mem::transmute::<*mut c_void, Option<extern "C" fn() -> c_int>>(check);
        check.is_some_and(|check| check() != 0)
    }
}

/// Says whether a search may have let go of anything. With the GIL, `collect_garbage` does this.
fn end_searches(demand: Demand) -> bool {
    matches!(demand, Demand::Caches | Demand::Garbage) && searches::end(holds_the_gil)
}

/// As [`give_back`], for a thread that holds no allocator's lock, though it may hold others. So it
/// never waits for the GIL, but if it has that already, the helper could not run.
pub fn give_back_unlocked(demand: Demand) -> bool {
    let capturing = state::built().is_some_and(|it| it.engine.contexts().is_capturing());
    let callback = (has_helper() && !capturing).then(|| QUEUE.lock().callback);
    let has_ended = end_searches(demand);
    let has_run = match (callback.flatten(), demand) {
        (Some(callback), Demand::Caches | Demand::Garbage) if holds_the_gil() => {
            callback(Task::GiveBack(demand), at_once)
        }
        (Some(_), Demand::Caches | Demand::Garbage) => ask_the_helper(demand, false),
        _ => false,
    };
    has_ended || has_run
}

/// See [`ebbtide_manager::Frameworks::give_back`].
pub fn give_back(demand: Demand, inside_torch: bool) -> bool {
    // A search could not free a tensor while PyTorch's lock is held.
    let has_ended = !inside_torch && end_searches(demand);
    call_or_ask(demand, inside_torch) || has_ended
}

fn call_or_ask(demand: Demand, inside_torch: bool) -> bool {
    if let Some(callback) = ON_THIS_THREAD.get().filter(|_| !inside_torch) {
        // The promise does not cover requests that finalisers and frameworks make meanwhile.
        on_this_thread(None);
        let freed = callback(Task::GiveBack(demand), at_once);
        on_this_thread(Some(callback));
        return freed;
    }
    match demand {
        _ if !has_helper() => false,
        Demand::Caches => ask_the_helper(demand, inside_torch),
        Demand::Garbage | Demand::WorkAreas => false,
        // The idle thread must not wait for the GIL, so it learns the outcome at its next tick.
        Demand::Idle | Demand::Busy => {
            let mut queue = QUEUE.lock();
            let done = std::mem::take(&mut queue.background_done);
            queue.background = (!(done && demand == Demand::Busy)).then_some(demand);
            CHANGED.notify_all();
            done
        }
    }
}

/// During `trim`, a request to empty the caches covers those of pinned host memory.
pub fn with_pinned_caches<T>(trim: impl FnOnce() -> T) -> T {
    QUEUE.lock().trims += 1;
    let outcome = trim();
    QUEUE.lock().trims -= 1;
    outcome
}

/// Says whether the helper has run.
fn ask_the_helper(demand: Demand, inside_torch: bool) -> bool {
    let mut queue = QUEUE.lock();
    queue.collect |= demand == Demand::Garbage;
    queue.asked += 1;
    queue.inside_torch += usize::from(inside_torch);
    let ticket = queue.asked;
    CHANGED.notify_all();
    CHANGED.wait_while_for(&mut queue, |queue| queue.started < ticket, START_TIMEOUT);
    let started = queue.started >= ticket;
    let is_running = |queue: &mut RequestQueue| started && queue.answered < ticket;
    CHANGED.wait_while_for(&mut queue, is_running, STAGE_TIMEOUT);
    queue.inside_torch -= usize::from(inside_torch);
    started
}
