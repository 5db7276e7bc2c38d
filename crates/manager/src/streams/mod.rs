//! A heap: the blocks in one range of addresses, and the fences after which their memory may be
//! used again. This is the fast path: under the hooks, a warm allocation or free takes one lock.

mod addresses;
mod arena;
mod context_fence;
mod fences;
mod graph_inputs;
mod switches;
mod table;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use ebbtide_cuda::{Context, Driver, Event, Reservation, Stream};
use ebbtide_pool::{ArenaId, Block as Entry, Pool, Span, Usage};
use foldhash::HashMap;

pub(crate) use self::arena::Arena;
use self::arena::Fence;
use self::context_fence::ContextFences;
pub(crate) use self::graph_inputs::GraphId;
pub use self::graph_inputs::Keeper;
use self::graph_inputs::Kept;
use self::switches::Switches;
use self::table::{ArenaTable, Route};
use crate::contexts::{Contexts, StreamKey};
use crate::device::Device;
use crate::error::Error;
use crate::request::{self, Allocation, Block, Free, Request};
use crate::sync::{Mutex, SpinLock};

/// A lazy arena is fenced once its frees pass this fraction of the card.
const UNFENCED_SHARE: u64 = 64;

/// On cache lines of its own, so that threads which wait for it can read the heap's other fields.
#[repr(C, align(64))]
struct State {
    pool: Pool,
    arenas: ArenaTable,
    /// By offset, for the few live blocks that have any.
    notes: HashMap<u64, Notes>,
    kept: Vec<Kept>,
    /// See [`Heap::with_graph_input`].
    being_read: Vec<Span>,
    switches: Switches,
}

#[derive(Default)]
struct Notes {
    /// Set once the program has asked for it.
    buffer_id: Option<u64>,
    /// The graphs that point into the block, in order.
    graphs: Vec<GraphId>,
}

impl State {
    #[inline(always)]
    fn free(&mut self, offset: u64, arena: Option<ArenaId>) -> Option<Entry> {
        let arena = self.forget_notes(offset).or(arena);
        self.pool.free(offset, arena)
    }

    /// Returns the arena that the block must be freed on, if a graph points into it.
    #[inline(always)]
    fn forget_notes(&mut self, offset: u64) -> Option<ArenaId> {
        #[inline(never)]
        fn forget(state: &mut State, offset: u64) -> Option<ArenaId> {
            let notes = state.notes.remove(&offset)?;
            state.arena_for(offset, notes.graphs)
        }
        (!self.notes.is_empty()).then(|| forget(self, offset))?
    }

    fn ordering_of(&self, entry: Entry) -> Option<request::Ordering> {
        self.arenas.ordering_of(entry.arena?)
    }
}

/// What each call reads comes first, here and in the parts, so that it takes few cache lines.
#[repr(C)]
pub(crate) struct Heap {
    /// Reserved at the first pooled request, so a program that is only counted loses no addresses.
    range: OnceLock<Reservation>,
    /// The card's size. Only a request that spills can be larger.
    most_bytes: u64,
    card: usize,
    /// The arena of frees that no stream orders. Only a context fence settles it.
    deferred: ArenaId,
    contexts: Arc<Contexts>,
    state: SpinLock<State>,
    context_fences: Mutex<ContextFences>,
    /// See [`Heap::advance_home_fence`].
    home_fences: Mutex<ContextFences>,
    created_at: Instant,
    device: Arc<Device>,
}

impl Heap {
    pub fn new(device: Arc<Device>, contexts: Arc<Contexts>) -> Self {
        let most_bytes = device.total_bytes();
        let mut pool = Pool::new(addresses::wanted_bytes(most_bytes));
        Self {
            deferred: pool.add_arena(),
            state: SpinLock::new(State {
                pool,
                arenas: ArenaTable::new(),
                notes: HashMap::default(),
                kept: Vec::new(),
                being_read: Vec::new(),
                switches: Switches::default(),
            }),
            range: OnceLock::new(),
            most_bytes,
            card: device.index(),
            context_fences: Mutex::default(),
            home_fences: Mutex::default(),
            created_at: Instant::now(),
            device,
            contexts,
        }
    }

    fn driver(&self) -> &'static Driver {
        self.device.driver()
    }

    pub fn card(&self) -> usize {
        self.card
    }

    /// `action` must be quick, and must not call the driver.
    pub fn with_pool<T>(&self, action: impl FnOnce(&mut Pool) -> T) -> T {
        action(&mut self.state.lock().pool)
    }

    /// The same for a question about the frees that no stream orders.
    pub fn with_deferred<T>(&self, ask: fn(&Pool, ArenaId) -> T) -> T {
        self.with_pool(|pool| ask(pool, self.deferred))
    }

    /// The same for an action that needs the time.
    pub fn with_timed_pool<T>(&self, action: impl FnOnce(&mut Pool) -> T) -> T {
        let time = self.created_at.elapsed();
        self.with_pool(|pool| {
            pool.set_time(time);
            action(pool)
        })
    }

    pub fn usage(&self) -> Usage {
        self.with_pool(|pool| pool.usage())
    }

    #[inline]
    pub fn range(&self) -> Option<&Reservation> {
        self.range.get()
    }

    /// Reserves the range, if that is still to do, for the card and `host_bytes` more.
    pub fn reserve(&self, host_bytes: u64) -> Result<&Reservation, Error> {
        if let Some(range) = self.range() {
            return Ok(range);
        }
        if !self.device.can_map() {
            return Err(Error::Unsupported(self.card));
        }
        match addresses::reserve(self.driver(), self.most_bytes.saturating_add(host_bytes)) {
            Ok(range) => {
                let mut state = self.state.lock();
                let mut spare = Some(range);
                let range = self.range.get_or_init(|| {
                    let range = spare.take().expect("it is taken once");
                    state.pool.set_address_bytes(range.bytes());
                    range
                });
                // Another thread's range has won, and freeing ours is a driver call.
                drop(state);
                Ok(range)
            }
            Err(error) if error.is_out_of_memory() => Err(Error::NoAddresses(self.card)),
            Err(error) => Err(error.into()),
        }
    }

    /// Places a block in mapped memory that the stream `key` may use at once, or with no key, that
    /// all streams may. It makes no driver call.
    ///
    /// This and `free` are always inlined: a request or a result that crosses a call in memory is
    /// written in pieces and read whole, which stalls for longer than the work takes.
    #[inline(always)]
    pub fn allocate(&self, request: &Request, key: Option<StreamKey>) -> Option<Allocation> {
        let (range, bytes) = (self.range()?, request.bytes);
        if !(1..=self.most_bytes).contains(&bytes) {
            return None;
        }
        let state = &mut *self.state.lock();
        let arena = match key {
            Some(key) => (state.arenas.route(key))
                .filter(|route| route.at_home || request.card.is_some())
                .map(|route| Some(route.arena))?,
            None => None,
        };
        let wanted = ebbtide_pool::Request { bytes, arena };
        if request.ordering.is_affine() && state.switches.call_for_a_fence(&state.pool, wanted) {
            return None;
        }
        let offset = state.pool.allocate_for(wanted, request.site)?;
        Some(Allocation {
            address: range.base() + offset,
            card: self.card,
        })
    }

    /// Completes a request whose block was placed at `offset` by another way.
    pub fn complete(&self, request: &Request, offset: u64) -> Allocation {
        self.with_pool(|pool| pool.tag(offset, request.site));
        Allocation {
            address: self.range().map_or(0, Reservation::base) + offset,
            card: self.card,
        }
    }

    /// Frees the block at `offset`. If its stream has no arena yet, `on_new_stream` is called first.
    #[inline(always)]
    pub fn free(
        &self,
        (address, offset): (u64, u64),
        when: Free,
        on_new_stream: impl FnOnce(Stream),
    ) -> Result<Block, Error> {
        let block = match when {
            Free::StreamOrdered(stream) => self.free_on_stream(offset, stream, on_new_stream)?,
            Free::InOwnOrder => {
                let state = &mut *self.state.lock();
                match state.forget_notes(offset) {
                    None => state.pool.free_on_own_arena(offset, self.deferred),
                    kept => state.pool.free(offset, kept),
                }
            }
            Free::Deferred => self.state.lock().free(offset, Some(self.deferred)),
            Free::Synchronous(context) => {
                let finished = self.wait_for(context)? && self.contexts.all() == [context];
                let arena = (!finished).then_some(self.deferred);
                self.state.lock().free(offset, arena)
            }
        };
        let block = block.ok_or(Error::NotLive(address))?;
        Ok(self.describe(address - offset, block, None))
    }

    /// A lazy arena's free makes no driver call, and is kept short. All others are out of line.
    #[inline(always)]
    fn free_on_stream(
        &self,
        offset: u64,
        stream: Stream,
        on_new_stream: impl FnOnce(Stream),
    ) -> Result<Option<Entry>, Error> {
        let key = match self.contexts.key_outside_capture(stream) {
            Err(Error::Stopped) => return Ok(self.free_with_an_event(offset, None)),
            key => key?,
        };
        let mut state = self.state.lock();
        let route = state.arenas.route(key);
        let Some(Route { arena, .. }) = route.filter(|route| route.lazy) else {
            drop(state);
            route.is_none().then(|| on_new_stream(stream));
            return Ok(self.free_with_an_event(offset, Some((stream, key))));
        };
        let block = state.free(offset, Some(arena));
        let much = state.pool.unfenced_bytes(arena) > self.most_bytes / UNFENCED_SHARE;
        drop(state);
        if much {
            self.fence_early(key);
        }
        Ok(block)
    }

    /// Where the stream cannot be fenced, a context fence will do: the free itself never fails.
    #[inline(never)]
    fn free_with_an_event(&self, offset: u64, on: Option<(Stream, StreamKey)>) -> Option<Entry> {
        let recorded = on.and_then(|(stream, key)| self.record_free(stream, key));
        let arena = recorded.as_ref().map_or(self.deferred, |it| it.id);
        self.state.lock().free(offset, Some(arena))
    }

    /// Returns the stream's arena, once its event covers a free that is made now.
    fn record_free(&self, stream: Stream, key: StreamKey) -> Option<Arc<Arena>> {
        let arena = self.ordered_arena(stream, key).ok();
        arena.filter(|arena| arena.record_free(self, stream).is_ok())
    }

    /// The arena of a stream's stream-ordered blocks, which is made if need be.
    pub fn ordered_arena(&self, stream: Stream, key: StreamKey) -> Result<Arc<Arena>, Error> {
        if let Some(arena) = self.state.lock().arenas.get(key) {
            return Ok(arena);
        }
        if self.state.lock().arenas.is_crowded() {
            self.settle();
        }
        let context = self.driver().stream_context(stream)?;
        let at_home = self.contexts.card_of(context)? == self.card;
        let blocking = !stream.is_default() && self.driver().stream_is_blocking(stream)?;
        let event = Some(Arc::new(Event::new(self.driver(), context)?));

        let state = &mut *self.state.lock();
        if let Some(arena) = state.arenas.get(key) {
            return Ok(arena);
        }
        // Between the legacy stream and the blocking ones, a free is a barrier that a program may rely
        // on, so its event cannot wait. And no other thread can name a per-thread stream.
        let lazy = self.contexts.are_hooked()
            && stream != Stream::PER_THREAD
            && !blocking
            && !(stream == Stream::LEGACY && self.contexts.has_blocking_streams(context));
        let fence = Fence {
            event,
            lazy_on: lazy.then_some(stream),
            awaited: None,
        };
        Ok((state.arenas).add(
            &mut state.pool,
            (key, request::Ordering::StreamOrdered(stream)),
            (context, at_home),
            fence,
        ))
    }

    /// The same for its stream-affine blocks or tensors. It has no event, so the stream is never touched.
    pub fn affine_arena(
        &self,
        context: Context,
        key: StreamKey,
        ordering: request::Ordering,
    ) -> Arc<Arena> {
        let State { pool, arenas, .. } = &mut *self.state.lock();
        (arenas.get(key))
            .unwrap_or_else(|| arenas.add(pool, (key, ordering), (context, true), Fence::default()))
    }

    /// A graph goes on using the blocks that were freed while it was captured. So the affine arena
    /// of a stream that has captured is *private*: what is freed in it stays mapped, for it alone.
    pub fn make_private(&self, key: StreamKey) {
        let State { pool, arenas, .. } = &mut *self.state.lock();
        (arenas.route(key)).inspect(|route| pool.set_private(route.arena, true));
    }

    /// Lets go of the stream-affine blocks that are kept for graphs. An arena stays private for what is
    /// freed later.
    pub fn release_private(&self) {
        self.release_graph_inputs(Some(Keeper::Cupy));
        let state = &mut *self.state.lock();
        for arena in state.arenas.all().map(|arena| arena.id) {
            if state.pool.is_private(arena) && !state.is_reading_a_freed_block() {
                state.pool.give_up(arena, self.deferred);
            }
        }
    }

    #[inline]
    fn describe(&self, base: u64, block: Entry, ordering: Option<request::Ordering>) -> Block {
        Block {
            card: self.card,
            address: base + block.offset,
            bytes: block.bytes,
            ordered: block.arena.is_some(),
            ordering,
            site: block.site,
        }
    }

    /// The live block that contains `offset`.
    pub fn block_at(&self, offset: u64) -> Option<Block> {
        let (base, state) = (self.range()?.base(), self.state.lock());
        let entry = state.pool.block_at(offset)?;
        Some(self.describe(base, entry, state.ordering_of(entry)))
    }

    /// A number for that block which no other allocation in the process ever has.
    pub fn buffer_id(&self, offset: u64) -> Option<u64> {
        /// Far above the driver's own, which count from 0.
        static NEXT: AtomicU64 = AtomicU64::new(1 << 62);
        let state = &mut *self.state.lock();
        let notes = state.notes.entry(state.pool.block_at(offset)?.offset);
        let next = || NEXT.fetch_add(1, Ordering::Relaxed);
        Some(*notes.or_default().buffer_id.get_or_insert_with(next))
    }

    /// Shows `visit` each block that stays live throughout. The lock is held for one short batch at
    /// a time, and never during `visit`.
    pub fn each_block(&self, visit: &mut dyn FnMut(Block)) {
        let Some(range) = self.range() else { return };
        let (mut scan, mut entries) = (ebbtide_pool::Scan::default(), Vec::new());
        loop {
            let state = self.state.lock();
            if !state.pool.scan(&mut scan) {
                return;
            }
            entries.extend(scan.blocks().iter().map(|&it| (it, state.ordering_of(it))));
            drop(state);
            for (entry, ordering) in entries.drain(..) {
                visit(self.describe(range.base(), entry, ordering));
            }
        }
    }
}
