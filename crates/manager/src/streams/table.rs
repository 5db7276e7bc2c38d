//! From a stream to its arena in one heap.

use std::collections::HashMap;
use std::sync::Arc;

use ebbtide_cuda::Context;
use ebbtide_pool::{ArenaId, Pool};

use super::arena::{Arena, Fence};
use crate::contexts::{SLOTS, StreamKey};
use crate::request::Ordering;

/// What the fast path needs to know of an arena.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub arena: ArenaId,
    /// Whether the stream's context is on this card.
    pub at_home: bool,
    /// Whether a free on it needs no driver call.
    pub lazy: bool,
}

pub(super) struct ArenaTable {
    hints: [Option<(StreamKey, Route)>; SLOTS],
    open: HashMap<StreamKey, Arc<Arena>>,
    /// Arenas that no stream leads to, until nothing is pending in them.
    closed: Vec<Arc<Arena>>,
    /// That of each arena's blocks, by index, for as long as they live.
    orderings: Vec<Option<Ordering>>,
    count_after_sweep: usize,
    /// Whether there has ever been an affine one.
    pub has_had_affine: bool,
}

impl ArenaTable {
    pub fn new() -> Self {
        Self {
            hints: [None; SLOTS],
            open: HashMap::new(),
            closed: Vec::new(),
            orderings: Vec::new(),
            count_after_sweep: 0,
            has_had_affine: false,
        }
    }

    #[inline(always)]
    pub fn route(&mut self, key: StreamKey) -> Option<Route> {
        match self.hints[key.slot()] {
            Some((hinted, route)) if hinted == key => Some(route),
            _ => self.refresh_hint(key),
        }
    }

    /// Call whenever an arena's route has changed.
    #[cold]
    pub fn refresh_hint(&mut self, key: StreamKey) -> Option<Route> {
        let route = self.open.get(&key).map(|arena| arena.route());
        self.hints[key.slot()] = route.map(|route| (key, route));
        route
    }

    pub fn get(&self, key: StreamKey) -> Option<Arc<Arena>> {
        self.open.get(&key).cloned()
    }

    pub fn ordering_of(&self, arena: ArenaId) -> Option<Ordering> {
        *self.orderings.get(arena.index())?
    }

    pub fn add(
        &mut self,
        pool: &mut Pool,
        (key, ordering): (StreamKey, Ordering),
        (context, at_home): (Context, bool),
        fence: Fence,
    ) -> Arc<Arena> {
        let id = pool.add_arena();
        self.has_had_affine |= ordering.is_affine();
        (self.orderings).resize(self.orderings.len().max(id.index() + 1), None);
        self.orderings[id.index()] = Some(ordering);
        if fence.event.is_some() {
            pool.require_named_frees(id);
        }
        let arena = Arc::new(Arena::new(id, context, at_home, fence));
        self.open.insert(key, arena.clone());
        arena
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Arena>> {
        self.open.values().chain(&self.closed)
    }

    /// Takes an arena out of use, as when its stream is gone and the handle may soon name another.
    pub fn close(&mut self, key: StreamKey) {
        self.closed.extend(self.open.remove(&key));
        self.refresh_hint(key);
    }

    /// Closes a context's arenas, and returns them with those of it that were closed before.
    pub fn close_all_in(&mut self, context: Context) -> Vec<Arc<Arena>> {
        let ended = self.open.extract_if(|_, arena| arena.context == context);
        self.closed.extend(ended.map(|(_, arena)| arena));
        self.hints = [None; SLOTS];
        let ended = self.closed.iter().filter(|arena| arena.context == context);
        ended.cloned().collect()
    }

    /// True each time that the arenas have doubled, so that sweeping costs little for each of them.
    pub fn is_crowded(&self) -> bool {
        self.open.len() + self.closed.len() >= 2 * self.count_after_sweep + 32
    }

    /// Removes the arenas that hold nothing and whose streams are, or may be, gone. The caller drops
    /// them outside the lock, since that destroys their events.
    pub fn sweep(&mut self, pool: &mut Pool) -> Vec<Arc<Arena>> {
        let mut remove = |arena: &Arc<Arena>| {
            // Stream-affine blocks must come back to their arena, which may yet become private.
            let ordering = self.orderings[arena.id.index()];
            let awaits_blocks =
                !matches!(ordering, Some(Ordering::StreamOrdered(_))) && pool.has_live(arena.id);
            // Whoever has another reference may be about to use the arena's id.
            Arc::strong_count(arena) == 1 && !awaits_blocks && pool.remove_arena(arena.id)
        };
        let mut swept: Vec<_> = self.closed.extract_if(.., |arena| remove(arena)).collect();
        if self.is_crowded() {
            let idle = (self.open).extract_if(|_, arena| arena.is_dispensable() && remove(arena));
            swept.extend(idle.map(|(_, arena)| arena));
            self.hints = [None; SLOTS];
            self.count_after_sweep = self.open.len() + self.closed.len();
        }
        swept
    }
}
