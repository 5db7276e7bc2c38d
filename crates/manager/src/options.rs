//! What an engine is built with.

use std::time::Duration;

use ebbtide_settings::Size;

/// What the engine is told of the program's own driver calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight {
    /// Hooks report each capture, and the end of each stream and context.
    Hooked,
    /// Nothing. Each call then asks the driver about its stream, and each free records an event.
    Blind,
}

/// How an engine behaves.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// What it is told.
    pub sight: Sight,
    /// How long a quiet process keeps its free pages. With none, there is no background thread.
    pub keep: Option<Duration>,
    /// The most that each card's pool may hold.
    pub capacity_bytes: Option<u64>,
    /// The most that the process may have on each card, until it is set anew.
    pub limit: Option<Size>,
    /// The most host memory that blocks may spill to.
    pub spill: Option<Size>,
    /// Empties the frameworks' caches, within a deadline, and says whether it may have freed any.
    pub empty_caches: fn() -> bool,
    /// Whether network cards must be able to reach pooled memory, as they can `cuMemAlloc`'s. It
    /// makes page work a fifth slower.
    pub rdma: bool,
}

impl Options {
    /// No background thread, no bounds and no spilling.
    pub fn new(sight: Sight) -> Self {
        Self {
            sight,
            keep: None,
            capacity_bytes: None,
            limit: None,
            spill: None,
            empty_caches: || false,
            rdma: false,
        }
    }
}
