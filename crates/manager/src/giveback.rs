//! The background thread that returns free pages to the driver.
//!
//! A process is quiet when its GPU work has finished and it has allocated nothing for `keep`. Then
//! all free pages go. While it is busy, only those unused for ten times as long go, so that a slow
//! loop does not pay at each step.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ebbtide_pool::Mark;
use ebbtide_settings::MAX_DURATION;

use crate::card::Card;
use crate::sync::{
    Mutex,
    thread::{self, JoinHandle},
};
use crate::{Engine, process, round};

const BUSY_FACTOR: u32 = 10;

/// How often to look at a process whose free memory is kept for `keep`.
pub fn tick_for(keep: Duration) -> Duration {
    (keep / 8).clamp(Duration::from_millis(10), Duration::from_millis(250))
}

#[derive(Default)]
pub(crate) struct Background {
    thread: Mutex<Option<JoinHandle<()>>>,
    stopping: AtomicBool,
}

/// What the thread remembers of one card.
struct Watch {
    allocations: u64,
    active_at: Instant,
    /// Marks and when they were current, oldest first: the pool itself has no clock.
    history: VecDeque<(Instant, Mark)>,
    /// The latest mark that has grown old enough for a busy process.
    aged: Mark,
}

impl Watch {
    fn new() -> Self {
        Self {
            allocations: 0,
            active_at: Instant::now(),
            history: VecDeque::new(),
            aged: Mark::NEVER,
        }
    }

    /// Takes the marks that are `age` old out of the history.
    fn let_age(&mut self, now: Instant, age: Duration) {
        while let Some(&(_, mark)) = self.history.front().filter(|&&(at, _)| now - at >= age) {
            self.aged = mark;
            self.history.pop_front();
        }
    }
}

/// The other way to fence a context blocks, which would hold the gate for as long as a kernel runs.
fn explain_keeping() {
    static SAID: Once = Once::new();
    SAID.call_once(|| {
        process::say(
            "giving back in the background needs driver 555 (CUDA 12.5) or later; with this one, \
             free memory goes back at a trim, or when a managed program runs short",
        )
    });
}

impl Engine {
    pub(crate) fn start_background(&self) {
        let Some(keep) = self.options.keep else {
            return;
        };
        // Spawning takes the loader's lock, which another allocating thread may hold: never wait here.
        let Some(mut thread) = self.background.thread.try_lock() else {
            return;
        };
        if let (None, Some(engine)) = (&*thread, self.this.upgrade()) {
            let builder = thread::Builder::new().name("ebbtide".into());
            // With no thread to be had, the ladder and trims still work, and the next growth tries again.
            *thread =
                process::without_signals(|| builder.spawn(move || engine.give_back(keep))).ok();
        }
    }

    /// Stops the background thread, waits for the GPU, and gives back what is free.
    pub fn close(&self) {
        if !process::is_running() {
            return;
        }
        self.background.stopping.store(true, Ordering::Relaxed);
        if let Some(thread) = self.background.thread.lock().take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
        let _ = self.trim(None, MAX_DURATION);
    }

    fn give_back(&self, keep: Duration) {
        let tick = tick_for(keep);
        let mut watches: HashMap<(usize, bool), Watch> = HashMap::new();
        loop {
            thread::park_timeout(tick);
            let Some(_turn) = process::background_turn()
                .filter(|_| !self.background.stopping.load(Ordering::Relaxed))
            else {
                return;
            };
            for card in self.cards_in_use() {
                let watch = watches
                    .entry((card.index(), card.is_twin()))
                    .or_insert_with(Watch::new);
                if catch_unwind(AssertUnwindSafe(|| self.visit(card, watch, keep))).is_err() {
                    return;
                }
            }
        }
    }

    fn visit(&self, card: &Card, watch: &mut Watch, keep: Duration) {
        // Host pages are not cached.
        let keep = if card.is_twin() { Duration::ZERO } else { keep };
        self.police_limit(card);
        let now = Instant::now();
        let (allocations, may_release, has_retired) = card.with_pool(|pool| {
            (
                pool.usage().allocations,
                pool.may_release(),
                pool.has_retired(),
            )
        });
        let allocating = std::mem::replace(&mut watch.allocations, allocations) != allocations;
        let owed = card.trim_owed.load(Ordering::Relaxed);
        if allocating {
            watch.active_at = now;
        }
        if !may_release && !has_retired && !card.pager.lock().owes_releases() {
            card.trim_owed.store(false, Ordering::Relaxed);
            return;
        }
        self.notice_resets();

        // A round empties every lane's recent frees, so a busy program gets few of them.
        let overdue = watch.history.back().is_none_or(|&(at, _)| now - at >= keep);
        let due = !allocating || has_retired || owed || overdue;
        let Some(pass) = self.pass() else {
            watch.active_at = now;
            return;
        };
        let Ok(_relaxed) = self.driver.relax() else {
            return;
        };
        let advanced = if due {
            self.advance_round(card, &pass)
        } else {
            self.poll_round(card, &pass)
        };
        card.sweep_lanes(&pass);
        drop(pass);
        // An error is a faulted context, or a driver with no context-wide fence. Nothing is unmapped.
        let Ok(idle) = advanced.inspect_err(|error| {
            if round::is_missing(error) && now - watch.active_at >= keep {
                explain_keeping();
            }
        }) else {
            return;
        };
        if !idle {
            watch.active_at = now;
        }

        let fenced = card.with_pool(|pool| pool.fenced());
        if overdue {
            watch.history.push_back((now, fenced));
        }
        watch.let_age(now, keep * BUSY_FACTOR);
        let running = || process::is_running() && !self.background.stopping.load(Ordering::Relaxed);
        if owed {
            card.trim_owed.store(!idle, Ordering::Relaxed);
            card.release(fenced, 0, running);
        } else if now - watch.active_at >= keep {
            card.release(fenced, 0, || {
                running() && card.usage().allocations == allocations
            });
        }
        card.release(watch.aged, 0, running);
        self.settle_share(card);
    }
}
