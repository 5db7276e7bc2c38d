//! Blocks that a graph points into. A framework's own cache keeps a freed block mapped, so a program
//! may replay a graph whose input it has dropped. Here such a block is freed on a private arena that no
//! stream leads to, where it stays mapped and counts as pending.

use ebbtide_pool::{ArenaId, Block, Span};

use super::{Heap, State};
use crate::request::Ordering;

/// Stands for what one graph points into. It is never used again.
pub(crate) type GraphId = u64;

/// The frameworks whose programs count on that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keeper {
    /// Its blocks are [`Ordering::Tensor`].
    Torch,
    /// Its blocks are [`Ordering::StreamAffine`].
    Cupy,
}

/// The freed blocks of one framework that the same graphs point into.
pub(super) struct Kept {
    keeper: Keeper,
    graphs: Vec<GraphId>,
    arena: ArenaId,
}

impl State {
    fn keeper_of(&self, arena: ArenaId) -> Option<Keeper> {
        match self.arenas.ordering_of(arena)? {
            Ordering::Tensor(_) => Some(Keeper::Torch),
            Ordering::StreamAffine(_) => Some(Keeper::Cupy),
            _ => None,
        }
    }

    /// Whether a block has been freed while it is being read, and so must be kept a moment longer.
    pub(super) fn is_reading_a_freed_block(&self) -> bool {
        let is_live = |read: &Span| {
            (self.pool.block_at(read.offset))
                .is_some_and(|it| Span::new(it.offset, it.bytes) == *read)
        };
        !self.being_read.iter().all(is_live)
    }

    fn add_to_graph(&mut self, offset: u64, graph: GraphId) -> Option<(Block, bool)> {
        let block = self.pool.block_at(offset)?;
        let has_keeper = block.arena.is_some_and(|it| self.keeper_of(it).is_some());
        if has_keeper {
            let graphs = &mut self.notes.entry(block.offset).or_default().graphs;
            if let Err(index) = graphs.binary_search(&graph) {
                graphs.insert(index, graph);
            }
        }
        Some((block, has_keeper))
    }

    /// The arena for a block that `graphs` point into, unless its own will do.
    pub(super) fn arena_for(&mut self, offset: u64, graphs: Vec<GraphId>) -> Option<ArenaId> {
        let own = self.pool.block_at(offset)?.arena?;
        // A stream that has captured keeps its frees mapped already, and its capture must reuse them.
        if graphs.is_empty() || self.pool.is_private(own) {
            return None;
        }
        let keeper = self.keeper_of(own)?;
        if let Some(kept) = (self.kept.iter()).find(|it| it.keeper == keeper && it.graphs == graphs)
        {
            return Some(kept.arena);
        }
        let arena = self.pool.add_arena();
        self.pool.set_private(arena, true);
        self.kept.push(Kept {
            keeper,
            graphs,
            arena,
        });
        Some(arena)
    }

    fn release_kept(&mut self, receiver: ArenaId, goes: impl FnMut(&mut Kept) -> bool) -> bool {
        let released = self.kept.extract_if(.., goes).map(|Kept { arena, .. }| {
            self.pool.give_up(arena, receiver);
            self.pool.set_private(arena, false);
            self.pool.remove_arena(arena);
        });
        released.count() > 0
    }
}

impl Heap {
    /// Notes that `graph` points at `offset`. Returns the live block that is there, and whether
    /// `graph` will keep it.
    pub fn add_to_graph(&self, offset: u64, graph: GraphId) -> Option<(Block, bool)> {
        self.state.lock().add_to_graph(offset, graph)
    }

    /// Gives `read` the size of the framework's block that starts at `offset`. `graph` must last until
    /// it returns, and the block then stays mapped that long.
    pub fn with_graph_input<T>(
        &self,
        offset: u64,
        graph: GraphId,
        read: impl FnOnce(u64) -> T,
    ) -> Option<T> {
        let mut state = self.state.lock();
        state
            .pool
            .block_at(offset)
            .filter(|it| it.offset == offset)?;
        let (block, _) = state.add_to_graph(offset, graph).filter(|it| it.1)?;
        let span = Span::new(offset, block.bytes);
        state.being_read.push(span);
        drop(state);
        let outcome = read(block.bytes);
        let being_read = &mut self.state.lock().being_read;
        being_read.extract_if(.., |it| *it == span).next();
        Some(outcome)
    }

    pub fn has_had_keepers(&self) -> bool {
        self.state.lock().arenas.has_had_affine
    }

    /// `graph` no longer points into the block that starts at `offset`, if that is still live.
    pub fn remove_from_graph(&self, offset: u64, graph: GraphId) {
        let notes = &mut self.state.lock().notes;
        if let Some(of_block) = notes.get_mut(&offset) {
            of_block.graphs.retain(|&it| it != graph);
            if of_block.graphs.is_empty() && of_block.buffer_id.is_none() {
                notes.remove(&offset);
            }
        }
    }

    /// Lets go of the freed blocks that only `graph` has kept.
    pub fn end_graph(&self, graph: GraphId) {
        self.state.lock().release_kept(self.deferred, |kept| {
            kept.graphs.retain(|&it| it != graph);
            kept.graphs.is_empty()
        });
    }

    /// Lets go of the freed blocks that graphs keep, of one framework or of all. Says whether there were any.
    pub fn release_graph_inputs(&self, of: Option<Keeper>) -> bool {
        let goes = |kept: &mut Kept| of.is_none_or(|keeper| keeper == kept.keeper);
        let mut state = self.state.lock();
        !state.is_reading_a_freed_block() && state.release_kept(self.deferred, goes)
    }
}
