//! The gate that keeps the program's threads out of the driver while live pages move.
//!
//! A hook holds a [`Pass`] for the driver call alone, and never while it reclaims. So the threads
//! that want to close the gate hold none, and do not wait for each other's.
//!
//! A pass touches one cache line: the slot that its thread's identity hashes to. A thread needs no
//! registration, and leaves nothing behind. One whose slot is taken goes on a locked list.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
// Not parking_lot's, whose first wait takes the loader's lock. A constructor may hold that at the gate.
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ebbtide_os::arch::thread_identity;
use ebbtide_os::process;

const SLOT_BITS: u32 = 7;
const NOBODY: usize = 0;
const POLL_PERIOD: Duration = Duration::from_micros(20);
/// How long the gate holds a thread up once exit has begun. The mover may hang in a dying driver.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

#[repr(align(64))]
struct Slot {
    holder: AtomicUsize,
    // Each slot has its own copy of these, so that a hook reads no second line.
    is_closed: AtomicBool,
    is_naming: AtomicBool,
}

struct State {
    /// The thread that has closed the gate, or is closing it.
    closer: usize,
    /// The holders of passes that have no slot.
    listed: Vec<usize>,
    /// Threads that wait for a pass. They all get theirs before the gate closes again.
    waiting: usize,
    is_stopped: bool,
}

/// Stops the program from submitting work and from querying pointers.
pub struct LaunchGate {
    slots: [Slot; 1 << SLOT_BITS],
    state: Mutex<State>,
    opened: Condvar,
}

enum Entry<'g> {
    Slot(&'g Slot),
    Listed(&'g LaunchGate),
    /// The thread is inside another pass, or has closed the gate itself, or no page can move any more.
    Exempt,
}

/// No page moves while this lives. It stays on its thread.
pub struct Pass<'g>(Entry<'g>, PhantomData<*const ()>);

/// No other thread has a pass while this lives. It stays on its thread, whose own calls go through.
pub struct Closed<'g>(&'g LaunchGate, PhantomData<*const ()>);

impl Default for LaunchGate {
    fn default() -> Self {
        Self::new()
    }
}

impl LaunchGate {
    /// An open gate.
    pub const fn new() -> Self {
        Self {
            slots: [const {
                Slot {
                    holder: AtomicUsize::new(NOBODY),
                    is_closed: AtomicBool::new(false),
                    is_naming: AtomicBool::new(false),
                }
            }; 1 << SLOT_BITS],
            state: Mutex::new(State {
                closer: NOBODY,
                listed: Vec::new(),
                waiting: 0,
                is_stopped: false,
            }),
            opened: Condvar::new(),
        }
    }

    #[inline(always)]
    fn slot(&self, thread: usize) -> &Slot {
        &self.slots[thread.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - SLOT_BITS)]
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until the gate is open. Passes nest, and the inner one must end first.
    #[inline(always)]
    pub fn pass(&self) -> Pass<'_> {
        let this = thread_identity();
        let slot = self.slot(this);
        // A closer writes and reads these two in the other order, so one of us sees the other.
        let taken =
            (slot.holder).compare_exchange(NOBODY, this, Ordering::SeqCst, Ordering::Relaxed);
        if taken.is_ok() {
            if !slot.is_closed.load(Ordering::SeqCst) {
                return Pass(Entry::Slot(slot), PhantomData);
            }
            slot.holder.store(NOBODY, Ordering::Release);
        }
        Pass(self.enter_slowly(this), PhantomData)
    }

    #[cold]
    fn enter_slowly(&self, this: usize) -> Entry<'_> {
        // A fork may have copied a closed gate, but not the thread that would open it.
        if self.slot(this).holder.load(Ordering::Relaxed) == this || process::is_fork() {
            return Entry::Exempt;
        }
        let mut state = self.state();
        if state.closer == this || state.listed.contains(&this) {
            return Entry::Exempt;
        }
        state.waiting += 1;
        let mut is_last_wait = false;
        while state.closer != NOBODY && !is_last_wait {
            is_last_wait = !process::is_running();
            let is_closed = |state: &mut State| state.closer != NOBODY;
            let waited = self
                .opened
                .wait_timeout_while(state, EXIT_TIMEOUT, is_closed);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.waiting -= 1;
        state.listed.push(this);
        Entry::Listed(self)
    }

    #[cold]
    fn unlist(&self) {
        let this = thread_identity();
        self.state().listed.retain(|&holder| holder != this);
    }

    /// Stops new passes, and waits for the others to end. A pass may last for ever, as in a copy
    /// behind a kernel that spins, so at the `timeout` this gives up and reopens the gate.
    ///
    /// It gives up at once if moves are stopped, at exit, in a fork, and on a thread that has closed
    /// the gate already. It does so too on a thread that holds a pass: the driver is then in the
    /// middle of a call, and has called one of its own functions.
    pub fn close(&self, timeout: Duration) -> Option<Closed<'_>> {
        let (this, began) = (thread_identity(), Instant::now());
        let pause = || (began.elapsed() < timeout).then(|| thread::sleep(POLL_PERIOD));
        let closed = loop {
            let mut state = process::is_running().then(|| self.state())?;
            let has_pass = self.slot(this).holder.load(Ordering::Relaxed) == this
                || state.listed.contains(&this);
            if state.is_stopped || state.closer == this || has_pass {
                return None;
            }
            if state.closer == NOBODY && state.waiting == 0 {
                state.closer = this;
                self.mark_slots(true);
                break Closed(self, PhantomData);
            }
            drop(state);
            pause()?;
        };
        // A slot that has been seen empty is only ever taken for a look at `is_closed`.
        for slot in &self.slots {
            while slot.holder.load(Ordering::SeqCst) != NOBODY {
                pause()?;
            }
        }
        while !self.state().listed.is_empty() {
            pause()?;
        }
        let is_stopped = self.state().is_stopped;
        (!is_stopped && process::is_running()).then_some(closed)
    }

    fn mark_slots(&self, is_closed: bool) {
        (self.slots.iter()).for_each(|slot| slot.is_closed.store(is_closed, Ordering::SeqCst));
    }

    /// The same as [`crate::Engine::is_naming`], from the cache line that a pass needs anyway.
    #[inline(always)]
    pub fn is_naming(&self) -> bool {
        (self.slot(thread_identity()).is_naming).load(Ordering::Relaxed)
    }

    /// `is_naming` is asked under a lock, so that the latest answer is the one that stays.
    pub(crate) fn publish_naming(&self, is_naming: impl FnOnce() -> bool) {
        let (_state, is_naming) = (self.state(), is_naming());
        if self.is_naming() != is_naming {
            (self.slots.iter()).for_each(|slot| slot.is_naming.store(is_naming, Ordering::Relaxed));
        }
    }

    /// Waits for a move under way, and lets no other begin. This is for a program that can reach
    /// its memory by a call that takes no pass.
    pub fn stop_moves(&self) {
        if !process::is_fork() {
            let _pass = self.pass();
            self.state().is_stopped = true;
        }
    }

    /// Whether [`Self::stop_moves`] has been called.
    pub fn are_moves_stopped(&self) -> bool {
        process::is_fork() || self.state().is_stopped
    }
}

impl Drop for Pass<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.0 {
            Entry::Slot(slot) => slot.holder.store(NOBODY, Ordering::Release),
            Entry::Listed(gate) => gate.unlist(),
            Entry::Exempt => {}
        }
    }
}

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state();
        self.0.mark_slots(false);
        state.closer = NOBODY;
        self.0.opened.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);
    const SHORT: Duration = Duration::from_millis(5);

    fn wait_until(condition: impl Fn() -> bool) {
        let began = Instant::now();
        while !condition() {
            assert!(began.elapsed() < LONG);
            thread::sleep(POLL_PERIOD);
        }
    }

    fn closes_elsewhere(gate: &LaunchGate, timeout: Duration) -> bool {
        thread::scope(|scope| {
            scope
                .spawn(|| gate.close(timeout).is_some())
                .join()
                .unwrap()
        })
    }

    #[test]
    fn a_pass_outlasts_the_timeout_and_the_gate_reopens() {
        let gate = LaunchGate::new();
        let pass = gate.pass();
        drop(gate.pass());
        assert!(!closes_elsewhere(&gate, SHORT));
        drop(pass);
        assert!(matches!(gate.pass().0, Entry::Slot(_)));
        assert!(closes_elsewhere(&gate, Duration::ZERO));
    }

    #[test]
    fn every_pass_counts_when_threads_outnumber_the_slots() {
        let (gate, threads) = (LaunchGate::new(), 2 << SLOT_BITS);
        let (entered, may_leave) = (Barrier::new(threads + 1), Barrier::new(2));
        let has_stayed = AtomicBool::new(false);
        thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    let pass = gate.pass();
                    entered.wait();
                    if matches!(pass.0, Entry::Listed(_))
                        && !has_stayed.swap(true, Ordering::SeqCst)
                    {
                        may_leave.wait();
                    }
                });
            }
            entered.wait();
            let is_empty = |slot: &Slot| slot.holder.load(Ordering::SeqCst) == NOBODY;
            wait_until(|| gate.slots.iter().all(is_empty) && gate.state().listed.len() == 1);
            let has_closed = gate.close(SHORT).is_some();
            may_leave.wait();
            assert!(!has_closed && gate.close(LONG).is_some());
        });
    }

    #[test]
    fn a_nested_pass_does_not_wait_for_a_closer_that_waits_for_the_outer_one() {
        let gate = LaunchGate::new();
        thread::scope(|scope| {
            let outer = gate.pass();
            let closer = scope.spawn(|| gate.close(LONG).is_some());
            wait_until(|| gate.state().closer != NOBODY);
            drop(gate.pass());
            drop(outer);
            assert!(closer.join().unwrap());
        });
    }

    #[test]
    fn no_thread_waits_for_itself() {
        let gate = LaunchGate::new();
        let pass = gate.pass();
        assert!(gate.close(Duration::MAX).is_none());
        drop(pass);
        let _closed = gate.close(Duration::ZERO).unwrap();
        drop(gate.pass());
        assert!(gate.close(Duration::MAX).is_none());
        assert!(!closes_elsewhere(&gate, SHORT));
    }

    #[test]
    fn a_thread_that_waits_gets_through_between_two_closings() {
        let (gate, has_passed) = (LaunchGate::new(), AtomicBool::new(false));
        thread::scope(|scope| {
            let closed = gate.close(LONG);
            scope.spawn(|| {
                let _pass = gate.pass();
                has_passed.store(true, Ordering::SeqCst);
            });
            wait_until(|| gate.state().waiting == 1);
            assert!(!has_passed.load(Ordering::SeqCst));
            drop(closed);
            let _closed = gate.close(LONG).unwrap();
            assert!(has_passed.load(Ordering::SeqCst));
        });
    }

    #[test]
    fn stopping_waits_for_the_move_under_way_and_lasts() {
        let gate = LaunchGate::new();
        thread::scope(|scope| {
            let closed = gate.close(LONG);
            scope.spawn(|| gate.stop_moves());
            wait_until(|| gate.state().waiting == 1);
            assert!(!gate.are_moves_stopped());
            drop(closed);
        });
        assert!(gate.are_moves_stopped() && gate.close(Duration::MAX).is_none());
    }

    #[test]
    fn stopping_inside_a_pass_stops_a_closer_that_waits_for_it() {
        let gate = LaunchGate::new();
        thread::scope(|scope| {
            let pass = gate.pass();
            let closer = scope.spawn(|| gate.close(LONG).is_some());
            wait_until(|| gate.state().closer != NOBODY);
            gate.stop_moves();
            drop(pass);
            assert!(!closer.join().unwrap());
        });
    }

    #[test]
    fn passes_and_closers_exclude_each_other() {
        let gate = LaunchGate::new();
        let [inside, moving, moves] = [const { AtomicUsize::new(0) }; 3];
        let began = Instant::now();
        let goes_on = || moves.load(Ordering::SeqCst) < 200 && began.elapsed() < LONG;
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    while goes_on() {
                        let _pass = gate.pass();
                        inside.fetch_add(1, Ordering::SeqCst);
                        thread::sleep(POLL_PERIOD);
                        assert_eq!(moving.load(Ordering::SeqCst), 0);
                        inside.fetch_sub(1, Ordering::SeqCst);
                    }
                });
            }
            for _ in 0..2 {
                scope.spawn(|| {
                    while goes_on() {
                        let _closed = gate.close(LONG).unwrap();
                        assert_eq!(moving.fetch_add(1, Ordering::SeqCst), 0);
                        assert_eq!(inside.load(Ordering::SeqCst), 0);
                        thread::sleep(POLL_PERIOD);
                        moving.fetch_sub(1, Ordering::SeqCst);
                        moves.fetch_add(1, Ordering::SeqCst);
                    }
                });
            }
        });
    }
}
