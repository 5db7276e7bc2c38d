//! When to start a context fence ahead of need, for a program that goes from stream to stream.
//!
//! What is freed in stream-affine order passes to another stream only after a context fence. One
//! that starts when that stream runs out also covers its own work, and so is never over in time:
//! each stream would come to hold its own peak. So a fence starts as soon as the program switches.

use ebbtide_pool::{ArenaId, Pool, Request};

/// Smaller requests are not looked at, so that they stay fast.
const LEAST_REQUEST_BYTES: u64 = 1 << 20;
/// A fence empties the arenas' caches, so it must free at least this much, and a 64th of the pool.
const LEAST_FREED_BYTES: u64 = 16 << 20;
const LEAST_FREED_DIVISOR: u64 = 64;

#[derive(Default)]
pub(super) struct Switches {
    /// The arena of the last stream-affine request.
    last: Option<ArenaId>,
    is_fence_due: bool,
}

impl Switches {
    /// Notes a stream-affine request, and says whether a fence should start before it is served.
    #[inline(always)]
    pub fn call_for_a_fence(&mut self, pool: &Pool, request: Request) -> bool {
        if request.bytes < LEAST_REQUEST_BYTES {
            return false;
        }
        if let Some(left) = std::mem::replace(&mut self.last, request.arena)
            && Some(left) != request.arena
        {
            let least_bytes =
                (pool.usage().held_bytes / LEAST_FREED_DIVISOR).max(LEAST_FREED_BYTES);
            self.is_fence_due |= pool.unfenced_bytes(left) >= least_bytes;
        }
        self.is_fence_due
    }

    /// The same for the caller that starts the fence.
    pub fn take_fence(&mut self, pool: &Pool, request: Request) -> bool {
        self.call_for_a_fence(pool, request) && std::mem::take(&mut self.is_fence_due)
    }
}
