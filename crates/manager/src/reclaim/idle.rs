//! The idle policy, and the background thread that applies it to our pool and the frameworks' caches.
//!
//! A process is *idle* once its GPU work has finished, and it has neither allocated nor launched a
//! kernel for `keep`. Then all free memory goes back. While it is busy, only what has been unused for
//! ten times as long goes, so that a slow loop does not pay at each step.

use std::collections::{HashMap, HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use ebbtide_os::process::{self, say};
use ebbtide_pool::Epoch;
use ebbtide_settings::Bytes;

use super::Neighbours;
use crate::card::{Card, Cards};
use crate::contexts::Contexts;
use crate::moving::Mover;
use crate::options::{Demand, Frameworks, Options};
use crate::sync::Mutex;
use crate::sync::thread::{self, JoinHandle};

const BUSY_FACTOR: u32 = 10;
/// However long a process keeps its free pages, it makes way once it has been idle for this long.
const MAKE_WAY_AFTER: Duration = Duration::from_secs(1);
/// Kernels may reach a block through pointers in device memory, and then nothing names it. So once a
/// busy process has had room for this long, everything comes back.
const BRING_BACK_AFTER: Duration = Duration::from_secs(2);

pub(crate) struct IdleThread {
    /// `None` where there is to be no thread.
    policy: Option<Arc<Policy>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Policy {
    keep: Duration,
    contexts: Arc<Contexts>,
    cards: Arc<Cards>,
    neighbours: Arc<Neighbours>,
    mover: Arc<Mover>,
    frameworks: &'static dyn Frameworks,
    stopping: AtomicBool,
}

/// What the thread remembers between ticks.
struct History {
    allocations: u64,
    /// Whether the program has allocated or launched since the last tick.
    active: bool,
    /// When it last had, or the GPU was last seen busy.
    busy_at: Instant,
    /// Whether the last fence failed, so that nothing shows when the GPU is idle.
    blind: bool,
    /// When the frameworks last gave anything back unasked by a request.
    caches_emptied_at: Instant,
    /// By card.
    ages: HashMap<usize, Ages>,
    on_host: HashMap<usize, OnHost>,
    past_their_limit: HashSet<usize>,
}

/// What is known of a card's host pages.
#[derive(Default)]
struct OnHost {
    moved_out_bytes: u64,
    /// When that figure last changed.
    moved_at: Option<Instant>,
    /// Since when the process has been at work with room on the card for them all.
    has_room_since: Option<Instant>,
}

/// When each of a heap's epochs was fenced, oldest first. The pool itself has no clock.
#[derive(Default)]
struct Ages {
    fenced: VecDeque<(Instant, Epoch)>,
    /// The latest epoch that is old enough to be released in a busy process.
    expired: Option<Epoch>,
}

impl IdleThread {
    pub fn new(
        contexts: Arc<Contexts>,
        cards: Arc<Cards>,
        (neighbours, mover): (Arc<Neighbours>, Arc<Mover>),
        options: &Options,
    ) -> Self {
        let policy = options.keep.map(|keep| Policy {
            keep,
            contexts,
            cards,
            neighbours,
            mover,
            frameworks: options.frameworks,
            stopping: AtomicBool::new(false),
        });
        Self {
            policy: policy.map(Arc::new),
            thread: Mutex::default(),
        }
    }

    pub fn start(&self) {
        // Spawning takes the loader's lock, which another allocating thread may hold: never wait here.
        if let (Some(policy), Some(mut thread)) = (&self.policy, self.thread.try_lock())
            && thread.is_none()
        {
            let (policy, builder) = (
                policy.clone(),
                thread::Builder::new().name("ebbtide".into()),
            );
            // With no thread to be had, reclaim and trims still work, and the next call tries again.
            *thread = process::without_signals(|| builder.spawn(move || policy.run())).ok();
        }
    }

    pub fn stop(&self) {
        if let (Some(policy), Some(thread)) = (&self.policy, self.thread.lock().take()) {
            policy.stopping.store(true, Ordering::Relaxed);
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Policy {
    fn goes_on(&self) -> bool {
        process::is_running() && !self.stopping.load(Ordering::Relaxed)
    }

    fn run(&self) {
        let period = (self.keep / 8).clamp(Duration::from_millis(10), Duration::from_millis(250));
        let mut history = History {
            allocations: 0,
            active: true,
            busy_at: Instant::now(),
            blind: false,
            caches_emptied_at: Instant::now(),
            ages: HashMap::new(),
            on_host: HashMap::new(),
            past_their_limit: HashSet::new(),
        };
        let mut tick = || catch_unwind(AssertUnwindSafe(|| self.tick(&mut history))).is_ok();
        loop {
            thread::park_timeout(period);
            if !self.goes_on() || process::in_background(&mut tick) != Some(true) {
                return;
            }
        }
    }

    fn allocations(&self) -> u64 {
        self.cards.heaps().map(|it| it.usage().allocations).sum()
    }

    fn tick(&self, history: &mut History) {
        let (now, allocations) = (Instant::now(), self.allocations());
        history.active = self.frameworks.were_active() | (history.allocations != allocations);
        history.allocations = allocations;
        if history.active {
            history.busy_at = now;
        }
        self.cards.forget_reset_contexts();
        self.cards.finish_deferred_frees();
        for card in self.cards.iter() {
            (self.frameworks).finish_a_free(card.device().index(), Duration::ZERO);
            self.enforce_limit(card, history);
            let owed = card.is_trim_owed();
            let finished = self.release_pages(card, owed, history, now);
            self.tend_host_pages(card, owed, history, now);
            if owed && finished {
                card.set_trim_owed(false);
            }
        }
        let is_idle = now - history.busy_at >= self.keep.min(MAKE_WAY_AFTER);
        self.neighbours.set_idle(is_idle && !history.active);
        if history.blind || !self.frameworks.exist() {
            return;
        }
        let is_due = |since: Instant, age: Duration| now.duration_since(since) >= age;
        let emptied = if !history.active && is_due(history.busy_at, self.keep) {
            self.frameworks.give_back(Demand::Idle)
        } else {
            is_due(history.caches_emptied_at, self.keep * BUSY_FACTOR)
                && self.frameworks.give_back(Demand::Busy)
        };
        if emptied {
            history.caches_emptied_at = now;
        }
    }

    /// Looks at the GPU, and releases what the policy allows. Returns false if a trim is still owed.
    fn release_pages(&self, card: &Card, owed: bool, history: &mut History, now: Instant) -> bool {
        let (heap, keep) = (card.heap(), self.keep);
        let (may_release, has_retired) = heap.with_pool(|it| (it.may_release(), it.has_retired()));
        let has_work = may_release || has_retired || card.pages().owes_releases();
        // The frameworks' caches are emptied only once a fence has shown the GPU to be idle.
        if !has_work && (history.active || !self.frameworks.exist()) {
            return true;
        }
        let ages = history.ages.entry(card.device().index()).or_default();
        // A context fence empties every arena's cache, so a busy program gets few.
        let overdue = ages.fenced.back().is_none_or(|&(at, _)| now - at >= keep);
        let due = !history.active || has_retired || owed || overdue;
        let (Some(guard), Ok(_relaxed)) =
            (self.contexts.fence_guard(), self.contexts.driver().relax())
        else {
            history.busy_at = now;
            return false;
        };
        let advanced = match due {
            true => heap.advance_fence(&guard),
            false => heap.poll_fence(&guard),
        };
        heap.sweep(&guard);
        drop(guard);
        history.blind = if due {
            advanced.is_err()
        } else {
            history.blind
        };
        let idle = match advanced {
            Ok(idle) => idle,
            // A faulted context, or a driver with no context fence. Nothing may be unmapped.
            Err(error) => {
                if has_work && error.is_not_supported() && now - history.busy_at >= keep {
                    explain_old_driver();
                }
                return false;
            }
        };
        if !idle {
            history.busy_at = now;
        }

        let fenced = heap.with_pool(|pool| pool.fenced());
        ages.fenced.extend(overdue.then_some((now, fenced)));
        while let Some(&(_, epoch)) =
            (ages.fenced.front()).filter(|it| now - it.0 >= keep * BUSY_FACTOR)
        {
            ages.expired = Some(epoch);
            ages.fenced.pop_front();
        }
        if has_work {
            if owed || now - history.busy_at >= keep {
                let still_idle = || owed || self.allocations() == history.allocations;
                (card.pages()).release(heap, fenced, 0, || self.goes_on() && still_idle());
            }
            let expired = ages.expired.unwrap_or(Epoch::NEVER);
            card.pages().release(heap, expired, 0, || self.goes_on());
            card.budget().publish();
        }
        idle || !has_work
    }

    /// Brings back what no call will name, and lets cached host pages go as free pages do.
    fn tend_host_pages(&self, card: &Card, owed: bool, history: &mut History, now: Instant) {
        self.mover.decide_naming(card);
        let on_host = history.on_host.entry(card.device().index()).or_default();
        let moved_out_bytes = card.moved_out_bytes();
        if std::mem::replace(&mut on_host.moved_out_bytes, moved_out_bytes) != moved_out_bytes {
            (on_host.moved_at, on_host.has_room_since) = (Some(now), None);
        }
        let is_idle = !history.active && now - history.busy_at >= self.keep.min(MAKE_WAY_AFTER);
        let has_room = !is_idle && self.mover.has_room_for_all(card);
        on_host.has_room_since = has_room.then(|| on_host.has_room_since.unwrap_or(now));
        let has_lasted = |since: Instant| history.active && now - since >= BRING_BACK_AFTER;
        // With no allowance, only a compaction that has lost its room leaves pages on the host.
        let is_due =
            on_host.has_room_since.is_some_and(has_lasted) || !self.cards.allowance().is_given();
        if is_due && !self.neighbours.is_short() {
            self.mover.bring_all_back(card);
        }
        let is_unused = (on_host.moved_at).is_none_or(|at| now - at >= self.keep * BUSY_FACTOR);
        if owed || is_unused || (is_idle && now - history.busy_at >= self.keep) {
            card.pages().release_host_cache(|| self.goes_on());
        }
    }

    /// Modules, graphs and kernels' local memory grow unseen. Past the limit, that causes a trim.
    fn enforce_limit(&self, card: &Card, history: &mut History) {
        let (budget, index) = (card.budget(), card.device().index());
        budget.publish();
        let excess = budget.excess();
        let was_past = history.past_their_limit.remove(&index);
        history.past_their_limit.extend(excess.map(|_| index));
        let (who, whose, (used, limit)) = match (excess, budget.take_overrun()) {
            (Some(own), _) => ("the process has", "its", own),
            (None, Some(shared)) => ("the run's processes have", "their", shared),
            (None, None) => return,
        };
        card.set_trim_owed(true);
        if was_past {
            return;
        }
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            say(format_args!(
                "{who} {} on GPU {index}, {} past {whose} limit of {}; giving back what is free",
                Bytes(used),
                Bytes(used.saturating_sub(limit)),
                Bytes(limit)
            ))
        });
        self.frameworks.give_back(Demand::Caches);
        if excess.is_none() {
            let is_within = || !budget.publish().iter().any(|it| it.is_exceeded());
            self.neighbours.ask_siblings(card, 0, is_within);
        }
    }
}

/// The other way to fence a context blocks, which would hold up captures while a kernel runs.
fn explain_old_driver() {
    static SAID: Once = Once::new();
    SAID.call_once(|| {
        say(
            "giving back in the background needs driver 555 (CUDA 12.5) or later; with this one, \
             free memory goes back at a trim, or when a managed program runs short",
        )
    });
}
