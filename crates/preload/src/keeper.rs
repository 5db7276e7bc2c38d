//! The thread that runs the Python package's keeper, which empties the frameworks' caches.
//!
//! A hook may be running under a framework's lock, so it never takes the GIL. It asks this thread,
//! and waits with a deadline.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use ebbtide_bridge::{EXPLAIN, Keeper, SHORT, SHORT_INSIDE_TORCH, TICK};
use ebbtide_ledger::account::Account;
use ebbtide_manager::{LADDER_PATIENCE, process, tick_for};
use parking_lot::{Condvar, Mutex};

use crate::{recorder, state};

/// How long the keeper gets to take the GIL. If the asking thread holds it, this is wasted.
const START_PATIENCE: Duration = Duration::from_secs(1);

/// Enough for a search of the heap, which bounds itself.
const EXPLAIN_PATIENCE: Duration = Duration::from_secs(4);

/// A tick takes the GIL from a program at work, to learn only that it is not quiet. So of the ticks
/// that follow newly queued work, one in so many runs, for the caches that must go even then.
const BUSY_TICKS: u32 = 4;

struct Desk {
    keeper: Option<Keeper>,
    has_context: bool,
    spawned: bool,
    thread: Option<ThreadId>,
    calling: bool,
    /// Requests are numbered. One call of the keeper answers all that were made before it began.
    asked: u64,
    taken: u64,
    started: u64,
    answered: u64,
    /// How many of the threads that wait are inside PyTorch's allocator.
    inside_torch: usize,
    /// Whether someone waits for the account with its holders, and the keeper's answer.
    explain: bool,
    explanation: Option<Option<Account>>,
}

static DESK: Mutex<Desk> = Mutex::new(Desk {
    keeper: None,
    has_context: false,
    spawned: false,
    thread: None,
    calling: false,
    asked: 0,
    taken: 0,
    started: 0,
    answered: 0,
    inside_torch: 0,
    explain: false,
    explanation: None,
});
static CHANGED: Condvar = Condvar::new();
static EVER_SET: AtomicBool = AtomicBool::new(false);
static ALLOCATING: AtomicUsize = AtomicUsize::new(0);
static WORKED: AtomicBool = AtomicBool::new(false);

/// The program has queued work on a stream.
#[inline]
pub fn note_work() {
    // Reading first leaves the line shared among threads that launch at once.
    if !WORKED.load(Ordering::Relaxed) {
        WORKED.store(true, Ordering::Relaxed);
    }
}

/// Keeps ticks away while the driver allocates or frees. A tick reads PyTorch's figures under its lock, and
/// would be stuck there, holding the GIL, while that call waits for the GPU or the keeper.
pub fn without_ticks<T>(call: impl FnOnce() -> T) -> T {
    struct Allocating;
    impl Drop for Allocating {
        fn drop(&mut self) {
            ALLOCATING.fetch_sub(1, Ordering::SeqCst);
        }
    }
    ALLOCATING.fetch_add(1, Ordering::SeqCst);
    let _allocating = Allocating;
    call()
}

impl Desk {
    /// Whether there is a keeper that the calling thread can wait for.
    fn is_served(&self) -> bool {
        self.keeper.is_some() && self.spawned && self.thread != Some(thread::current().id())
    }

    /// In a capture there is nothing that the keeper may do, and any Python code, a finaliser for
    /// one, could invalidate it.
    fn is_due(&self) -> bool {
        let capturing = state::built().is_some_and(|state| state.engine.is_capturing());
        !capturing && (self.answered < self.taken || ALLOCATING.load(Ordering::SeqCst) == 0)
    }
}

fn change(change: impl FnOnce(&mut Desk)) {
    if process::is_fork() {
        return;
    }
    let mut desk = DESK.lock();
    change(&mut desk);
    let due =
        desk.keeper.is_some() && desk.has_context && !std::mem::replace(&mut desk.spawned, true);
    drop(desk);
    if due
        && process::without_signals(|| {
            thread::Builder::new()
                .name("ebbtide-keeper".into())
                .spawn(serve)
        })
        .is_err()
    {
        DESK.lock().spawned = false;
    }
}

/// The keeper is taken away as Python exits. That waits for a call that is under way.
pub extern "C" fn set(keeper: Option<Keeper>) {
    EVER_SET.fetch_or(keeper.is_some(), Ordering::Relaxed);
    change(|desk| desk.keeper = keeper);
    if keeper.is_none() && !process::is_fork() {
        ebbtide_sites::python_is_ending();
        recorder::exiting();
        CHANGED.wait_while_for(&mut DESK.lock(), |desk| desk.calling, LADDER_PATIENCE);
    }
}

/// Whether this is a Python program with the package attached. It takes no lock.
pub fn is_set() -> bool {
    EVER_SET.load(Ordering::Relaxed)
}

/// Whether there is a keeper to empty any caches.
pub fn is_present() -> bool {
    process::is_running() && DESK.lock().is_served()
}

pub fn note_context() {
    change(|desk| desk.has_context = true);
}

fn serve() {
    extern "C" fn started() -> bool {
        let mut desk = DESK.lock();
        desk.started = desk.taken;
        CHANGED.notify_all();
        // Asked again, since the GIL may have come from a thread that was on its way to the driver.
        desk.is_due()
    }
    let tick = tick_for(state::settings().0.keep);
    let relaxed = state::built().map(|state| state.engine.driver().relax());
    let mut desk = DESK.lock();
    desk.thread = Some(thread::current().id());
    let mut busy_ticks = 0;
    while process::is_running() {
        CHANGED.wait_while_for(
            &mut desk,
            |desk| desk.asked == desk.taken && (!desk.explain || desk.inside_torch > 0),
            tick,
        );
        let reason = match (desk.asked > desk.taken, desk.inside_torch) {
            (_, 1..) => SHORT_INSIDE_TORCH,
            (true, 0) => SHORT,
            (false, 0) if std::mem::take(&mut desk.explain) => EXPLAIN,
            (false, 0) => TICK,
        };
        desk.taken = desk.asked;
        if reason == TICK && WORKED.swap(false, Ordering::Relaxed) {
            busy_ticks = (busy_ticks + 1) % BUSY_TICKS;
            if busy_ticks != 0 {
                continue;
            }
        }

        if let Some(keeper) = desk
            .keeper
            .filter(|_| desk.is_due() && process::is_running())
        {
            desk.calling = true;
            parking_lot::MutexGuard::unlocked(&mut desk, || keeper(reason, started));
            desk.calling = false;
        }
        (desk.started, desk.answered) = (desk.taken, desk.taken);
        CHANGED.notify_all();
    }
    // The process is exiting, so the mode is not restored.
    std::mem::forget(relaxed);
}

/// The account with its holders, if the keeper gives it in time. It lets a request pass while the
/// program is inside an allocation or a capture, so it is asked again.
pub fn explain() -> Option<Account> {
    static ASKING: Mutex<()> = Mutex::new(());
    let deadline = Instant::now() + EXPLAIN_PATIENCE;
    let _alone = process::is_running().then(|| ASKING.try_lock_until(deadline))??;
    let mut desk = DESK.lock();
    desk.explanation = None;
    while desk.explanation.is_none() && desk.is_served() && Instant::now() < deadline {
        if !desk.calling {
            desk.explain = true;
            CHANGED.notify_all();
        }
        let pause = Duration::from_millis(20);
        CHANGED.wait_while_for(&mut desk, |desk| desk.explanation.is_none(), pause);
    }
    desk.explain = false;
    desk.explanation.take().flatten()
}

pub fn answer(account: Option<Account>) {
    change(|desk| desk.explanation = Some(account));
    CHANGED.notify_all();
}

/// Asks the keeper to make room, and says whether it ran.
pub fn empty_caches() -> bool {
    if !is_present() {
        return false;
    }
    let inside_torch = usize::from(is_inside_torch());
    let mut desk = DESK.lock();
    desk.asked += 1;
    desk.inside_torch += inside_torch;
    let ticket = desk.asked;
    CHANGED.notify_all();
    CHANGED.wait_while_for(&mut desk, |desk| desk.started < ticket, START_PATIENCE);
    let started = desk.started >= ticket;
    CHANGED.wait_while_for(
        &mut desk,
        |desk| started && desk.answered < ticket,
        LADDER_PATIENCE,
    );
    desk.inside_torch -= inside_torch;
    started
}

/// Whether the library of PyTorch's allocator is on the calling thread's stack.
fn is_inside_torch() -> bool {
    let mut frames = [std::ptr::null_mut(); 48];
    // SAFETY: the loader writes within the lengths given, and its names are C strings.
    unsafe {
        let count = libc::backtrace(frames.as_mut_ptr(), frames.len() as i32);
        frames[..count as usize].iter().any(|&frame| {
            let mut found: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(frame, &mut found) != 0
                && !found.dli_fname.is_null()
                && CStr::from_ptr(found.dli_fname)
                    .to_string_lossy()
                    .contains("libc10_cuda")
        })
    }
}
