//! The lock that keeps our fences out of graph captures and out of context destruction. A fence in
//! a capture invalidates it, and one on a dying context reads freed memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ebbtide_cuda::{Context, Stream};

use super::StreamKey;
use crate::sync::thread::{self, ThreadId};
use crate::sync::{Condvar, Mutex};

/// How long an exclusive guard waits for a [`Purpose::Timed`] guard.
const TIMED_GUARD_TIMEOUT: Duration = Duration::from_secs(2);

/// What a guard is held for, which decides who waits for it.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// Recording and querying fences, which never blocks. Everyone waits.
    Fence,
    /// Work that may block on whoever wants it exclusively, as on the GIL. They wait with a timeout.
    Timed,
    /// Using a context in ways that a capture which begins meanwhile allows. Only the end of a
    /// context waits.
    Context,
}

pub(super) struct Capture {
    pub key: StreamKey,
    pub context: Option<Context>,
    pub thread: ThreadId,
    /// Set if it began before the hooks came. The stream may then be one that has only joined the
    /// capture, so no call that ends the capture will name it.
    pub found_on: Option<Stream>,
}

#[derive(Default)]
struct State {
    /// By purpose.
    guards: [usize; 3],
    exclusive: usize,
    captures: Vec<Capture>,
    /// Captures that we have not seen begin may be under way.
    searching: bool,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct FenceLock {
    /// Mirrors whether any capture may be under way, for the fast path.
    capturing: AtomicBool,
    state: Mutex<State>,
    released: Condvar,
}

/// The right to fence.
pub(crate) struct Guard<'g>(&'g FenceLock, Purpose);

/// Keeps all other guards out.
pub(crate) struct ExclusiveGuard<'g>(&'g FenceLock);

impl FenceLock {
    /// Never waits, since a capture may last for ever.
    pub fn enter(&self, purpose: Purpose) -> Option<Guard<'_>> {
        self.enter_if(purpose, |it| it.captures.is_empty() && !it.searching)
    }

    pub fn enter_beside_captures(&self) -> Option<Guard<'_>> {
        self.enter_if(Purpose::Context, |_| true)
    }

    fn enter_if(&self, purpose: Purpose, allowed: fn(&State) -> bool) -> Option<Guard<'_>> {
        let mut state = self.state.lock();
        let open = state.exclusive == 0 && allowed(&state);
        state.guards[purpose as usize] += usize::from(open);
        open.then(|| Guard(self, purpose))
    }

    pub fn exclude(&self, ends_a_context: bool) -> ExclusiveGuard<'_> {
        let held = |state: &State, purpose: Purpose| state.guards[purpose as usize] > 0;
        let mut state = self.state.lock();
        state.exclusive += 1;
        self.released.wait_while(&mut state, |state| {
            held(state, Purpose::Fence) || (ends_a_context && held(state, Purpose::Context))
        });
        let timed = |state: &mut State| held(state, Purpose::Timed);
        self.released
            .wait_while_for(&mut state, timed, TIMED_GUARD_TIMEOUT);
        ExclusiveGuard(self)
    }

    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.capturing.load(Ordering::Acquire)
    }

    /// Whether waiting for a guard would be waiting for oneself.
    pub fn is_capturing_here(&self) -> bool {
        let here = |capture: &Capture| capture.thread == thread::current().id();
        self.is_capturing() && self.state.lock().captures.iter().any(here)
    }

    pub fn is_searching(&self) -> bool {
        self.state.lock().searching
    }

    pub fn set_searching(&self, searching: bool) {
        self.state.lock().searching = searching;
        self.with_captures(|_| ());
    }

    pub fn with_captures<T>(&self, action: impl FnOnce(&mut Vec<Capture>) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = action(&mut state.captures);
        let capturing = state.searching || !state.captures.is_empty();
        self.capturing.store(capturing, Ordering::Release);
        outcome
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let count = &mut self.0.state.lock().guards[self.1 as usize];
        *count -= 1;
        if *count == 0 {
            self.0.released.notify_all();
        }
    }
}

impl Drop for ExclusiveGuard<'_> {
    fn drop(&mut self) {
        self.0.state.lock().exclusive -= 1;
    }
}
