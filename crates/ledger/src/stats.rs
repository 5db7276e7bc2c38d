//! The one definition of a card's statistics, for Rust, C and Python.

/// One card's account. Later versions only append fields.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Allocated and not yet freed, as asked for.
    pub live_bytes: u64,
    /// Freed, but the GPU may still be using it.
    pub pending_bytes: u64,
    /// Free, and kept for reuse.
    pub cached_bytes: u64,
    /// Free, but on a page that a live block pins.
    pub stranded_bytes: u64,
    /// Taken from the driver: the four above together.
    pub held_bytes: u64,
    /// The part of `live_bytes` that the driver serves itself.
    pub forwarded_bytes: u64,
    /// The most that was ever live.
    pub peak_live_bytes: u64,
    /// The most that was ever held.
    pub peak_held_bytes: u64,
    /// Calls made to create, map, give access to, unmap or release pages.
    pub driver_calls: u64,
    /// Live in host memory, and part of no figure above.
    pub spilled_bytes: u64,
    /// What the driver has taken for the process beyond `held_bytes`, as last measured.
    pub context_bytes: u64,
    /// The most that held and context may be together, or all ones where there is no limit.
    pub limit_bytes: u64,
    /// Host memory that the whole process has pinned, as the hooks see it. It is part of no figure above.
    pub pinned_bytes: u64,
    /// The most that host pages ever held for blocks.
    pub peak_spilled_bytes: u64,
    /// Copied from the card to the host, to make room.
    pub moved_out_bytes: u64,
    /// Copied from the host back to the card.
    pub moved_back_bytes: u64,
    /// Stranded memory that compaction has freed.
    pub compacted_bytes: u64,
    /// How long the program's GPU work was held up while pages moved.
    pub moving_ns: u64,
    /// How much more of the card, or of its limit, the program needed at most to spill nothing.
    pub shortfall_bytes: u64,
}
