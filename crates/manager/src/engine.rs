//! The entry point: it owns the parts, and leads each request through them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use ebbtide_cuda::{Driver, Stream};
use ebbtide_ledger::Stats;
use ebbtide_os::process;
use ebbtide_pool::Work;
use ebbtide_settings::{MAX_DURATION, Size};

use crate::card::{Card, Cards, MAX_CARDS};
use crate::contexts::{Contexts, Deadline, SLOTS, StreamKey};
use crate::error::Error;
use crate::graphs::Graphs;
use crate::imports::Imports;
use crate::lifecycle::Lifecycle;
use crate::options::{Frameworks, Options};
use crate::reclaim::{IdleThread, Pacer, Pooled, Reclaimer, TRIM_TIMEOUT};
use crate::request::{Allocation, Block, Free, Ordering, Request};

/// The pools of one process.
pub struct Engine {
    contexts: Arc<Contexts>,
    cards: Arc<Cards>,
    imports: Imports,
    graphs: Graphs,
    reclaimer: Reclaimer,
    idle: IdleThread,
    pacers: [Pacer; MAX_CARDS],
    /// A guess at each stream's card. The card's own table has the last word.
    homes: [AtomicU8; SLOTS],
}

impl Engine {
    /// Makes no driver call, and starts no thread.
    pub fn new(driver: &'static Driver, options: Options) -> Self {
        let contexts = Arc::new(Contexts::new(driver, options.hooked));
        let cards = Arc::new(Cards::new(contexts.clone(), options.clone()));
        let reclaimer = Reclaimer::new(contexts.clone(), cards.clone(), &options);
        let helpers = (reclaimer.neighbours().clone(), reclaimer.mover().clone());
        Self {
            idle: IdleThread::new(contexts.clone(), cards.clone(), helpers, &options),
            imports: Imports::new(contexts.clone(), cards.clone()),
            graphs: Graphs::new(contexts.clone(), cards.clone(), &options),
            contexts,
            cards,
            reclaimer,
            pacers: std::array::from_fn(|_| Pacer::default()),
            homes: std::array::from_fn(|_| AtomicU8::new(0)),
        }
    }

    /// The driver that it calls.
    #[inline]
    pub fn driver(&self) -> &'static Driver {
        self.contexts.driver()
    }

    /// The process's contexts and captures.
    #[inline]
    pub fn contexts(&self) -> &Contexts {
        &self.contexts
    }

    /// The process's cards.
    #[inline]
    pub fn cards(&self) -> &Cards {
        &self.cards
    }

    /// The blocks of other processes that this one has open.
    #[inline]
    pub fn imports(&self) -> &Imports {
        &self.imports
    }

    /// The program's graphs.
    pub fn graphs(&self) -> &Graphs {
        &self.graphs
    }

    /// What finds room for a request.
    pub fn reclaimer(&self) -> &Reclaimer {
        &self.reclaimer
    }

    /// Where hooks report the program's calls.
    pub fn lifecycle(&self) -> Lifecycle<'_> {
        Lifecycle {
            contexts: &self.contexts,
            cards: &self.cards,
            imports: &self.imports,
            reclaimer: &self.reclaimer,
            idle: &self.idle,
        }
    }

    /// Whether [`Self::name`] wants to hear of the program's launches and copies. That is so only in a
    /// process that may spill, while memory is short or something is on the host.
    #[inline]
    pub fn is_naming(&self) -> bool {
        self.reclaimer.mover().is_naming()
    }

    /// Notes that one call is about to use the blocks that its `words` point into. Any word may be no
    /// pointer. Pages may move, so the caller must hold no pass of the launch gate, and no lock of ours.
    pub fn name(&self, work: Work, words: &[u64]) {
        // Captured work uses nothing until its graph is launched, which names the same blocks.
        if self.contexts().is_capturing_here() {
            return;
        }
        // Room that one thread has made for its request is not for pages to come back to.
        let may_move = !self.reclaimer.neighbours().is_short();
        self.reclaimer.mover().name(work, words, may_move);
    }

    /// Whether any of these addresses are pooled, and on the host.
    pub fn is_on_host(&self, ranges: &[Range<u64>]) -> bool {
        self.reclaimer.mover().is_on_host(ranges)
    }

    /// Runs `call` while none of them are, if they can be brought back, and tells it which. The caller must
    /// hold no pass of the launch gate, and no lock of ours.
    pub fn with_on_card<T>(&self, ranges: &[Range<u64>], call: impl FnOnce(bool) -> T) -> T {
        self.reclaimer.mover().with_on_card(ranges, call)
    }

    /// Allocates a pooled block. If memory is short, it reclaims some, from `frameworks` too.
    #[inline(always)]
    pub fn allocate(
        &self,
        request: Request,
        frameworks: &dyn Frameworks,
    ) -> Result<Allocation, Error> {
        match self.allocate_cached(request)? {
            Some(allocation) => Ok(allocation),
            // In pieces, so that the fast path can keep the request in registers.
            None => {
                let (bytes, site) = (request.bytes, request.site);
                self.allocate_slowly((bytes, site), request.ordering, request.card, frameworks)
            }
        }
    }

    /// The first step of that alone, which makes no call that can wait.
    #[inline(always)]
    pub fn allocate_cached(&self, request: Request) -> Result<Option<Allocation>, Error> {
        let (key, home) = self.route(request.ordering, request.card)?;
        let heap = self.cards.heap(request.card.unwrap_or(home));
        Ok(heap.and_then(|heap| heap.allocate(&request, key)))
    }

    /// Like [`Self::allocate`], for a synchronous request on the current card, from a program whose
    /// frees do not wait for the GPU. It may wait instead, so that pending memory stays small.
    pub fn allocate_paced(
        &self,
        request: Request,
        frameworks: &dyn Frameworks,
    ) -> Result<Allocation, Error> {
        let (index, grow) = (self.contexts.current()?.1, || {
            self.allocate(request, frameworks)
        });
        match self.cards.get(index) {
            Some(card) => self.pacers[index].allocate(&self.contexts, card, &request, grow),
            None => grow(),
        }
    }

    /// The first step of that alone, which makes no call that can wait.
    pub fn allocate_paced_cached(&self, request: Request) -> Result<Option<Allocation>, Error> {
        match self.cards.get(self.contexts.current()?.1) {
            Some(card) if !Pacer::is_fence_due(card) => self.allocate_cached(request),
            _ => Ok(None),
        }
    }

    /// The key of a request's arena, and its likely card.
    #[inline(always)]
    fn route(
        &self,
        ordering: Ordering,
        card: Option<usize>,
    ) -> Result<(Option<StreamKey>, usize), Error> {
        match ordering {
            Ordering::StreamOrdered(stream) | Ordering::Tensor(stream) => {
                let mut key = self.contexts.key_outside_capture(stream)?;
                if matches!(ordering, Ordering::Tensor(_)) {
                    key = key.of_tensors();
                }
                let guess = || self.homes[key.slot()].load(Relaxed).into();
                Ok((Some(key), card.unwrap_or_else(guess)))
            }
            Ordering::StreamAffine(stream) => {
                let (context, card) = self.contexts.current()?;
                let key = StreamKey::of(context, stream).affine();
                // A stream can also join a capture that began on another.
                if self.contexts.is_captured_affine(stream)? {
                    self.cards.heaps().for_each(|heap| heap.make_private(key));
                }
                Ok((Some(key), card))
            }
            Ordering::Synchronous => Ok((None, self.contexts.current()?.1)),
        }
    }

    #[cold]
    fn allocate_slowly(
        &self,
        (bytes, site): (u64, u32),
        ordering: Ordering,
        card: Option<usize>,
        frameworks: &dyn Frameworks,
    ) -> Result<Allocation, Error> {
        assert!(bytes > 0, "callers answer empty requests themselves");
        let request = Request {
            bytes,
            ordering,
            card,
            site,
        };
        self.cards.forget_reset_contexts();
        self.cards.finish_deferred_frees();
        let (key, _) = self.route(request.ordering, request.card)?;
        let context = match request.ordering {
            Ordering::StreamOrdered(stream) => {
                self.note_stream(stream);
                self.driver().stream_context(stream)?
            }
            Ordering::Tensor(stream) => self.driver().stream_context(stream)?,
            _ => self.contexts.current()?.0,
        };
        let home = self.contexts.card_of(context)?;
        key.inspect(|key| self.homes[key.slot()].store(home as u8, Relaxed));
        let card = self.cards.open(request.card.unwrap_or(home))?;
        self.idle.start();
        let mut pooled = Pooled {
            contexts: &self.contexts,
            card,
            host_bytes: self.cards.allowance().bytes(card.device()),
            context,
            request,
            key,
            answer: None,
        };
        if !pooled.try_without_waiting() {
            (self.reclaimer).reclaim(card, request.bytes, frameworks, &mut pooled);
        }
        self.reclaimer.mover().note_growth(card);
        let shortage = || Box::new(card.budget().shortage(request.bytes));
        (pooled.answer).unwrap_or_else(|| Err(Error::OutOfMemory(shortage())))
    }

    fn note_stream(&self, stream: Stream) {
        if stream == Stream::PER_THREAD {
            self.lifecycle().note_per_thread_stream();
        }
    }

    /// Frees a pooled block. One that another process has open stays until that has closed it.
    #[inline(always)]
    pub fn free(&self, address: u64, when: Free) -> Result<Block, Error> {
        let (heap, offset) = self.cards.heap_at(address)?;
        if !self.cards.exports().is_empty()
            && let Some(block) = self.cards.defer_free(heap, address, when)?
        {
            return Ok(block);
        }
        heap.free((address, offset), when, |stream| {
            self.cards.forget_reset_contexts();
            self.note_stream(stream);
        })
    }

    /// The live block that contains `address`. [`Error::NotLive`] means free memory in a pool.
    pub fn block_at(&self, address: u64) -> Result<Block, Error> {
        let (heap, offset) = self.cards.heap_at(address)?;
        (heap.block_at(offset))
            .filter(|block| !self.cards.exports().is_freed(block.address))
            .ok_or(Error::NotLive(address))
    }

    /// A number for that block which no other allocation in the process ever has.
    pub fn buffer_id(&self, address: u64) -> Option<u64> {
        let (heap, offset) = self.cards.heap_at(address).ok()?;
        self.block_at(address)
            .ok()
            .and_then(|_| heap.buffer_id(offset))
    }

    /// Sets `SYNC_MEMOPS` on the pooled or imported block that contains `address`.
    pub fn set_sync_memops(&self, address: u64, on: bool) -> Result<(), Error> {
        let enable = |card| {
            if on {
                self.cards.enable_sync_memops(card)
            } else {
                Ok(())
            }
        };
        match self.block_at(address) {
            Err(Error::Foreign(_)) => {
                enable(self.imports.block_at(address)?.card)?;
                self.imports.set_sync_memops(address, on);
            }
            block => {
                let block = block?;
                enable(block.card)?;
                self.cards.exports().set_sync_memops(block, on);
                // The block is about to be registered, and a move under way has not seen it pinned.
                self.cards.open(block.card)?.pages().wait_for_moves();
            }
        }
        Ok(())
    }

    /// Nobody tells us when an importer closes a block, nor without hooks of other libraries' contexts.
    fn catch_up(&self) -> Result<(), Error> {
        if !process::is_running() {
            return Err(Error::Stopped);
        }
        if !self.contexts.are_hooked() {
            self.cards.find_contexts();
        }
        self.cards.finish_deferred_frees();
        Ok(())
    }

    fn up_to_date(&self, card: usize) -> Result<&Card, Error> {
        let card = self.cards.open(card)?;
        if self.catch_up().is_ok() {
            (self.reclaimer).finish_frees(card, &Deadline::after(Duration::ZERO));
        }
        Ok(card)
    }

    /// A card's account.
    pub fn stats(&self, card: usize) -> Result<Stats, Error> {
        Ok(self.up_to_date(card)?.stats())
    }

    /// About the most that one request could get, counting the pools' free pages.
    pub fn available_bytes(&self, card: usize) -> Result<u64, Error> {
        Ok(self.up_to_date(card)?.available_bytes())
    }

    /// Releases every free page, and empties the driver's own pools. Returns how much that was. It
    /// waits for the GPU for at most `timeout`.
    pub fn trim(&self, timeout: Duration) -> Result<u64, Error> {
        self.catch_up()?;
        let mut deadline = Deadline::after(timeout);
        let trim = |card| {
            self.reclaimer.finish_frees(card, &deadline);
            card.trim(&mut deadline)
        };
        self.cards.iter().map(trim).sum()
    }

    /// Fences every context, and says whether that completed within `timeout`.
    pub fn wait_until_idle(&self, timeout: Duration) -> Result<bool, Error> {
        self.catch_up()?;
        let wait =
            |card: &Card| (card.heap()).wait_for_fence(&mut Deadline::after(timeout), |_| true);
        self.cards.iter().next().map_or(Ok(true), wait)
    }

    /// Sets or lifts the limit of one card, or of all. Live memory past it stays, and the rest goes.
    /// It is the process's own, and those that it has inherited go on binding.
    pub fn set_limit(&self, card: Option<usize>, size: Option<Size>) -> Result<(), Error> {
        for card in self.cards.set_limit(card, size)? {
            if self.catch_up().is_ok() && card.budget().excess().is_some() {
                card.trim(&mut Deadline::after(TRIM_TIMEOUT))?;
            }
        }
        Ok(())
    }

    /// Starts the background thread, if there is to be one. The pool's first growth does so too.
    pub fn start_background(&self) {
        self.idle.start();
    }

    /// Stops the background thread, waits for the GPU, and gives back what is free.
    pub fn close(&self) {
        if process::is_running() {
            self.idle.stop();
            let _ = self.trim(MAX_DURATION);
        }
    }
}
