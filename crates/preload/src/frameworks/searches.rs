//! Python's searches for holders. One keeps the arrays that it has met, which the program may have
//! dropped since. So a request that lacks room ends it, and waits for it to let go.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, ThreadId};
use std::time::Duration;

use ebbtide_os::process;
use parking_lot::{Condvar, Mutex};

/// A search ends far sooner, unless it needs a lock that the waiting thread has.
const END_TIMEOUT: Duration = Duration::from_secs(3);

static SEARCHING: Mutex<Vec<ThreadId>> = Mutex::new(Vec::new());
static ENDED: Condvar = Condvar::new();
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// Notes that the calling thread begins or ends a search.
pub fn note(begins: bool) {
    if process::is_fork() {
        return;
    }
    let (mut threads, own) = (SEARCHING.lock(), thread::current().id());
    threads.retain(|&it| it != own);
    threads.extend(begins.then_some(own));
    ENDED.notify_all();
}

/// A search asks this every few milliseconds.
pub fn must_end() -> bool {
    WAITING.load(Ordering::Relaxed) > 0 && !process::is_fork()
}

/// Ends those of other threads, which need the GIL for that. Says whether there were any.
pub fn end(holds_the_gil: fn() -> bool) -> bool {
    if process::is_fork() {
        return false;
    }
    let has_others = |all: &mut Vec<_>| all.iter().any(|&it| it != thread::current().id());
    let is_searched = has_others(&mut SEARCHING.lock());
    if !is_searched || holds_the_gil() {
        return false;
    }
    WAITING.fetch_add(1, Ordering::Relaxed);
    ENDED.wait_while_for(&mut SEARCHING.lock(), has_others, END_TIMEOUT);
    WAITING.fetch_sub(1, Ordering::Relaxed);
    true
}
