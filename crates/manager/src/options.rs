//! What an engine is built with.

use std::time::Duration;

use ebbtide_settings::{SharedLimit, Size};

use crate::launch_gate::LaunchGate;

/// What the frameworks are asked to give back.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// Their caches, for a request that is short of memory.
    Caches,
    /// What only Python's garbage holds, for the same reason.
    Garbage,
    /// What the requesting thread keeps live to save time, such as FFT plans.
    WorkAreas,
    /// Their caches, because the process is idle.
    Idle,
    /// The caches that are never reused, because the process has been busy for long.
    Busy,
}

/// The libraries in the process that cache memory themselves. No lock is held during these calls.
pub trait Frameworks: Sync {
    /// Whether there are any.
    fn exist(&self) -> bool {
        false
    }

    /// Whether the program has launched a kernel, or allocated from such a cache, since the last call.
    fn were_active(&self) -> bool {
        false
    }

    /// What the program has freed on a card, but they keep allocated until the GPU is done with it.
    fn pending_bytes(&self, _card: usize) -> u64 {
        0
    }

    /// Frees what has become free of that, waiting at most `timeout` for any. Says whether there was.
    fn finish_a_free(&self, _card: usize, _timeout: Duration) -> bool {
        false
    }

    /// Says whether anything may have been freed. It returns within a deadline.
    fn give_back(&self, demand: Demand) -> bool;
}

/// For a program that has none.
pub struct NoFrameworks;

impl Frameworks for NoFrameworks {
    fn give_back(&self, _: Demand) -> bool {
        false
    }
}

/// How an engine behaves. The default has no hooks, background thread, bounds or neighbours.
#[derive(Clone)]
pub struct Options {
    /// Whether [`crate::Lifecycle`] hears of each capture, and of the end of each stream and
    /// context. If not, each call asks the driver about its stream, and each free records an event.
    pub hooked: bool,
    /// The gate at which each of the program's driver calls takes a pass. With none, no live page moves.
    pub launch_gate: Option<&'static LaunchGate>,
    /// How long an idle process keeps its free pages. With none, there is no background thread.
    pub keep: Option<Duration>,
    /// The most that each card's pool may hold.
    pub capacity_bytes: Option<u64>,
    /// The most that the process may have on each card, until it is set anew.
    pub limit: Option<Size>,
    /// The limits that it shares with other processes.
    pub shared_limits: Vec<SharedLimit>,
    /// Whether a request that is short asks the user's other processes for room.
    pub asks_neighbours: bool,
    /// Whom the background thread and the neighbours ask for cached memory.
    pub frameworks: &'static dyn Frameworks,
    /// Says how much host memory the machine and the cgroup leave.
    pub host_available_bytes: fn() -> u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            hooked: false,
            launch_gate: None,
            keep: None,
            capacity_bytes: None,
            limit: None,
            shared_limits: Vec::new(),
            asks_neighbours: false,
            frameworks: &NoFrameworks,
            host_available_bytes: ebbtide_os::host_available_bytes,
        }
    }
}
