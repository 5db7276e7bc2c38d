//! How pending memory becomes usable by every stream. The caller always ends an epoch, then records
//! a CUDA event, and reports the epoch once that event has completed.

use crate::free::Owner;
use crate::{ArenaId, Pool};

/// An epoch: a value of a counter that advances at each fence. A fence covers the frees of its own
/// epoch and of all earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(u64);

impl Epoch {
    /// Earlier than every free.
    pub const NEVER: Self = Self(0);
    pub(crate) const FIRST: Self = Self(1);
}

impl Pool {
    fn end_epoch(&mut self) -> Epoch {
        let epoch = self.now;
        self.now = Epoch(epoch.0 + 1);
        epoch
    }

    /// Whether anything freed on `arena` still awaits a fence.
    pub fn has_pending(&self, arena: ArenaId) -> bool {
        self.pending_bytes_on(arena) > 0
    }

    /// How much is pending on `arena`.
    pub fn pending_bytes_on(&self, arena: ArenaId) -> u64 {
        self.arenas[arena.index()].cache.bytes() + self.free.pending_bytes(arena)
    }

    /// Roughly how many of those bytes were freed since its last fence began. Takes constant time.
    #[inline]
    pub fn unfenced_bytes(&self, arena: ArenaId) -> u64 {
        self.arenas[arena.index()].unfenced_bytes
    }

    /// Whether any arena other than `own`, private ones apart, has pending frees.
    pub fn has_pending_besides(&self, own: Option<ArenaId>) -> bool {
        self.active_arenas(false)
            .any(|arena| Some(arena) != own && self.has_pending(arena))
    }

    /// Ends the current epoch for `arena` and returns it. Call it before recording the event.
    pub fn close_epoch(&mut self, arena: ArenaId) -> Epoch {
        self.flush_arena(arena);
        let epoch = self.end_epoch();
        self.arenas[arena.index()].begin_epoch(self.now);
        epoch
    }

    /// Reports that the fence for `epoch` on `arena` has completed. What it covers becomes shared.
    pub fn settle(&mut self, arena: ArenaId, epoch: Epoch) {
        self.free.transfer(arena, epoch, Owner::Shared, &self.space);
    }

    /// Reports that `receiver`'s stream now waits for the fence for `epoch` on `arena`. What that
    /// fence covers becomes pending on `receiver`.
    pub fn adopt(&mut self, arena: ArenaId, epoch: Epoch, receiver: ArenaId) {
        if receiver != arena {
            let receiver = self.owner(Some(receiver));
            self.free.transfer(arena, epoch, receiver, &self.space);
        }
    }

    /// Transfers the pending memory of a private arena to `receiver`.
    pub fn give_up(&mut self, arena: ArenaId, receiver: ArenaId) {
        // A graph may have used this memory until now, however long ago it was freed.
        let epoch = self.close_epoch(arena);
        for (span, _) in self.free.pending_on(arena) {
            self.space.touch(span, self.now);
        }
        self.adopt(arena, epoch, receiver);
    }

    /// Flushes the active arenas, and returns them.
    pub(crate) fn flush_all(&mut self) -> Vec<ArenaId> {
        let arenas: Vec<_> = (self.active_arenas(false).chain(self.active_arenas(true))).collect();
        arenas.iter().for_each(|&arena| self.flush_arena(arena));
        arenas
    }

    /// Ends the current epoch for all arenas and returns it. Call it before recording a context
    /// fence on every context that can reach the pool.
    pub fn close_all_epochs(&mut self) -> Epoch {
        let arenas = self.flush_all();
        let epoch = self.end_epoch();
        for arena in arenas {
            self.arenas[arena.index()].begin_epoch(self.now);
        }
        epoch
    }

    /// Reports that the context fence for `epoch` has completed. Memory freed up to then becomes
    /// shared, and may be unmapped.
    pub fn settle_all(&mut self, epoch: Epoch) {
        for arena in self.active_arenas(false).collect::<Vec<_>>() {
            self.settle(arena, epoch);
            if !self.has_pending(arena) {
                self.set_active(arena, false);
            }
        }
        self.fenced = self.fenced.max(epoch);
    }

    /// The latest epoch given to [`Self::settle_all`].
    pub fn fenced(&self) -> Epoch {
        self.fenced
    }

    /// The current epoch. It includes every free so far, and no fence begun so far covers it.
    pub fn now(&self) -> Epoch {
        self.now
    }
}
