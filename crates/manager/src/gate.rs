//! The gate that keeps our fences out of graph captures and out of context destruction. A fence in
//! a capture invalidates it, and one on a dying context reads freed memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ebbtide_cuda::Context;

use crate::lanes::StreamKey;
use crate::sync::{
    Condvar, Mutex,
    thread::{self, ThreadId},
};

/// How long closing the gate waits for a [`Loan`].
const LOAN_PATIENCE: Duration = Duration::from_secs(2);

struct Capture {
    stream: StreamKey,
    context: Option<Context>,
    thread: ThreadId,
}

#[derive(Default)]
struct State {
    passes: usize,
    loans: usize,
    closures: usize,
    captures: Vec<Capture>,
}

impl State {
    fn is_open(&self) -> bool {
        self.closures == 0 && self.captures.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Gate {
    state: Mutex<State>,
    drained: Condvar,
    /// Mirrors whether `captures` has anything, for the fast path.
    capturing: AtomicBool,
    ever_captured: AtomicBool,
}

/// The right to record and query fences.
pub(crate) struct Pass<'g>(&'g Gate);

/// A pass for code that may need a lock, such as the GIL, which whoever closes the gate holds. So it
/// is waited for with a deadline.
pub(crate) struct Loan<'g>(&'g Gate);

/// While it lives, there is no pass.
pub(crate) struct Closure<'g>(&'g Gate);

impl Gate {
    /// Never waits: a capture may last for ever.
    pub fn pass(&self) -> Option<Pass<'_>> {
        let mut state = self.state.lock();
        let open = state.is_open();
        state.passes += usize::from(open);
        open.then(|| Pass(self))
    }

    pub fn lend(&self) -> Option<Loan<'_>> {
        let mut state = self.state.lock();
        let open = state.is_open();
        state.loans += usize::from(open);
        open.then(|| Loan(self))
    }

    pub fn note_capture(&self) {
        self.ever_captured.store(true, Ordering::Relaxed);
    }

    pub fn ever_captured(&self) -> bool {
        self.ever_captured.load(Ordering::Relaxed)
    }

    /// Waits for the passes that are out.
    pub fn close(&self) -> Closure<'_> {
        let mut state = self.state.lock();
        state.closures += 1;
        self.drained
            .wait_while(&mut state, |state| state.passes > 0);
        self.drained
            .wait_while_for(&mut state, |state| state.loans > 0, LOAN_PATIENCE);
        Closure(self)
    }

    /// Whether any stream is being captured.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.capturing.load(Ordering::Acquire)
    }

    /// Whether waiting for a pass would be waiting for oneself.
    pub fn is_capturing_here(&self) -> bool {
        self.is_capturing()
            && self
                .state
                .lock()
                .captures
                .iter()
                .any(|capture| capture.thread == thread::current().id())
    }

    pub fn end_capture(&self, stream: StreamKey) {
        self.change_captures(|captures| captures.retain(|capture| capture.stream != stream));
    }

    pub fn end_captures_in(&self, context: Context) {
        self.change_captures(|captures| {
            captures.retain(|capture| capture.context != Some(context))
        });
    }

    fn change_captures(&self, change: impl FnOnce(&mut Vec<Capture>)) {
        let mut state = self.state.lock();
        change(&mut state.captures);
        self.capturing
            .store(!state.captures.is_empty(), Ordering::Release);
    }
}

impl Closure<'_> {
    /// Keeps the gate closed until the capture ends.
    pub fn into_capture(self, stream: StreamKey, context: Option<Context>) {
        self.0.note_capture();
        self.0.change_captures(|captures| {
            captures.push(Capture {
                stream,
                context,
                thread: thread::current().id(),
            })
        });
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.passes -= 1;
        if state.passes == 0 {
            self.0.drained.notify_all();
        }
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.state.lock().loans -= 1;
        self.0.drained.notify_all();
    }
}

impl Drop for Closure<'_> {
    fn drop(&mut self) {
        self.0.state.lock().closures -= 1;
    }
}
