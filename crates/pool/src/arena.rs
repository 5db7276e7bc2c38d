//! A stream arena: what the pool keeps for one stream.

use crate::cache::Cache;
use crate::free::Owner;
use crate::live::MAX_ARENAS;
use crate::steps::Counted;
use crate::{Epoch, Pool};

/// Identifies a stream arena. The id is reused after [`Pool::remove_arena`], once the blocks that
/// were allocated on it are freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ArenaId(pub(crate) u32);

impl ArenaId {
    /// A dense index, for tables kept beside the pool.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A call that its cache serves reads one cache line of it, and the head of one list.
#[repr(C, align(64))]
pub(crate) struct Arena {
    /// The epoch that frees on this arena are stamped with, until its next fence.
    pub epoch: Epoch,
    /// Bytes freed since its last fence began, less the bytes allocated since.
    pub unfenced_bytes: u64,
    /// How many blocks that were allocated on it are live.
    pub live_count: u64,
    /// It has been removed, and its id waits for those blocks.
    pub removed: bool,
    /// See [`Pool::require_named_frees`].
    pub needs_naming: bool,
    pub private: bool,
    /// Whether it is in `Pool::active_arenas`.
    pub active: bool,
    pub cache: Cache,
}

impl Arena {
    pub fn begin_epoch(&mut self, now: Epoch) {
        (self.epoch, self.unfenced_bytes) = (now, 0);
    }
}

impl Pool {
    /// Adds an arena.
    pub fn add_arena(&mut self) -> ArenaId {
        let id = self.unused_arena_ids.pop().unwrap_or_else(|| {
            assert!(self.arenas.len() < MAX_ARENAS as usize);
            self.arenas.push(Arena {
                cache: Cache::EMPTY,
                epoch: self.now,
                unfenced_bytes: 0,
                live_count: 0,
                removed: false,
                needs_naming: false,
                private: false,
                active: false,
            });
            self.free.add_arena();
            ArenaId(self.arenas.len() as u32 - 1)
        });
        let state = &mut self.arenas[id.index()];
        (state.removed, state.needs_naming) = (false, false);
        state.begin_epoch(self.now);
        id
    }

    /// Removes an arena, unless it is private or has pending frees. Returns whether it did.
    pub fn remove_arena(&mut self, arena: ArenaId) -> bool {
        let empty = !self.has_pending(arena) && !self.arenas[arena.index()].private;
        if empty {
            // Its id may come to stand for another stream.
            (self.retired_host_pages).retain(|_, owner| *owner != Some(arena));
            self.arenas[arena.index()].removed = true;
            self.recycle_if_unused(arena);
        }
        empty
    }

    #[cold]
    pub(crate) fn recycle_if_unused(&mut self, arena: ArenaId) {
        if !self.has_live(arena) {
            self.unused_arena_ids.push(arena);
        }
    }

    /// Whether any block that was allocated on `arena` is live.
    pub fn has_live(&self, arena: ArenaId) -> bool {
        self.arenas[arena.index()].live_count > 0
    }

    /// Keeps [`Self::free_on_own_arena`] out of `arena`, whose fences cover only the frees that name it.
    pub fn require_named_frees(&mut self, arena: ArenaId) {
        self.arenas[arena.index()].needs_naming = true;
    }

    /// Memory freed on a private arena stays mapped at its address, for that arena alone, as a
    /// captured graph needs. No context fence makes it shared, and no plan moves its pages.
    pub fn set_private(&mut self, arena: ArenaId, private: bool) {
        let was_private = std::mem::replace(&mut self.arenas[arena.index()].private, private);
        if self.active_arenas.remove(&(was_private, arena)) {
            self.active_arenas.insert((private, arena));
        }
    }

    /// See [`Self::set_private`].
    pub fn is_private(&self, arena: ArenaId) -> bool {
        self.arenas[arena.index()].private
    }

    /// The owner for a range that is being freed on `arena` now. It activates the arena.
    #[inline]
    pub(crate) fn owner(&mut self, arena: Option<ArenaId>) -> Owner {
        let Some(arena) = arena else {
            return Owner::Shared;
        };
        if !self.arenas[arena.index()].active {
            self.set_active(arena, true);
        }
        Owner::Arena(arena, self.arenas[arena.index()].epoch)
    }

    #[cold]
    pub(crate) fn set_active(&mut self, arena: ArenaId, active: bool) {
        let state = &mut self.arenas[arena.index()];
        state.active = active;
        if active {
            // Context fences did not advance its epoch while it was inactive.
            state.epoch = self.now;
            self.active_arenas.insert((state.private, arena));
        } else {
            state.unfenced_bytes = 0;
            self.active_arenas.remove(&(state.private, arena));
        }
    }

    /// The active arenas that are private, or those that are not.
    pub(crate) fn active_arenas(&self, private: bool) -> impl Iterator<Item = ArenaId> {
        let keys = (private, ArenaId(0))..=(private, ArenaId(u32::MAX));
        (self.active_arenas.range(keys).map(|&(_, arena)| arena)).counted()
    }

    /// Deactivates the idle arenas that [`Self::has_pending_besides`] would otherwise visit at
    /// every call before it finds a busy one.
    pub(crate) fn deactivate_idle_arenas(&mut self, own: Option<ArenaId>) {
        let others = self
            .active_arenas(false)
            .filter(|&arena| Some(arena) != own);
        let idle: Vec<_> = others
            .take_while(|&arena| !self.has_pending(arena))
            .collect();
        (idle.into_iter()).for_each(|arena| self.set_active(arena, false));
    }
}
