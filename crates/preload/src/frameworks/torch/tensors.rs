//! Who serves a request of PyTorch's: the pool, or else the native allocator.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ebbtide_cuda::Stream;
use ebbtide_manager::{Allocation, Block, Demand, Error, Frameworks, Free, MAX_CARDS, Ordering};
use ebbtide_os::process;
use ebbtide_settings::PoolMode;

use super::c10::PoolId;
use super::choices::{self, Reason};
use super::native::{Native, This};
use super::refusal::{self, Growth};
use super::{private, probe, stats, uses, watcher};
use crate::frameworks::python;
use crate::hooks::alloc;
use crate::report::failure::Told;
use crate::state::{self, State};
use crate::tracking::events::{self, AllocEvent};

/// Runs code of ours that calls none of PyTorch's. `None` after a panic.
#[inline(always)]
pub fn guarded<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// `None` if the card has no primary context.
pub fn in_primary_context<T>(state: &State, card: usize, work: impl FnOnce() -> T) -> Option<T> {
    let driver = state.engine.driver();
    let _entered = driver.enter(driver.active_primary(card as _).ok()??).ok()?;
    Some(work())
}

/// A stream as PyTorch names it.
pub fn handle_of(stream: Stream) -> u64 {
    stream.as_raw() as u64 * u64::from(stream != Stream::LEGACY)
}

pub fn set_fraction(card: usize, fraction: f64) {
    let card = state::get()
        .ok()
        .and_then(|it| it.engine.cards().open(card).ok());
    if let Some(device) = card.map(|card| card.device()) {
        let cap_bytes = (fraction < 1.0).then(|| (fraction * device.total_bytes() as f64) as u64);
        stats::set_cap(device.index(), cap_bytes);
    }
}

/// # Safety
/// `this` must be PyTorch's allocator.
pub unsafe fn empty_the_native_cache(native: &Native, this: This, pool: PoolId) {
    // SAFETY: the caller's promise. Only cards that have passed the probe are read.
    unsafe {
        (native.empty_cache)(this, pool);
        stats::note_emptied(|card| probe::read_stats(native, this, card));
    }
}

/// Reaches the frameworks from a request that holds no allocator's lock, so garbage can be collected.
struct Unlocked;

impl Frameworks for Unlocked {
    fn give_back(&self, demand: Demand) -> bool {
        python::give_back_unlocked(demand)
    }
}

/// Who serves a request.
pub enum Answer {
    Pooled(u64),
    Native(Growth),
}

#[derive(Clone, Copy)]
pub struct Request {
    pub native: &'static Native,
    pub this: This,
    pub state: &'static State,
    pub bytes: u64,
    pub card: usize,
    pub stream: Stream,
}

impl Request {
    /// `None` if we have nothing to do with it.
    #[inline(always)]
    pub fn on_current_stream(native: &'static Native, this: This, bytes: usize) -> Option<Self> {
        // PyTorch has its own answers for an empty request, and for one of an exbibyte.
        if !(1..1 << 60).contains(&bytes) || Reason::SwitchedOff.holds() || !process::is_running() {
            return None;
        }
        let (card, stream) = native.c10.current();
        (card < MAX_CARDS).then_some(Self {
            native,
            this,
            state: state::get().ok()?,
            bytes: bytes as u64,
            card,
            stream,
        })
    }

    pub fn serve(self, natively: &dyn Fn() -> u64) -> u64 {
        match self.try_the_pool() {
            Answer::Pooled(address) => address,
            Answer::Native(growth) => self.natively(growth, natively),
        }
    }

    #[inline(always)]
    pub fn try_the_pool(self) -> Answer {
        if (choices::want_native(self.native) || !stats::is_plain(self.card))
            && let Some(growth) = self.reason_to_go_native()
        {
            return Answer::Native(growth);
        }
        let site = ebbtide_sites::in_pytorchs_cache(self.bytes);
        let cached = guarded(
            #[inline(always)]
            || {
                uses::poll(self.state);
                self.state
                    .engine
                    .allocate_cached(self.for_the_pool(site))
                    .ok()?
            },
        );
        let address = match cached
            .flatten()
            .map_or_else(|| self.grow_the_pool(site), Ok)
        {
            Ok(block) => block.address,
            Err(growth) => return Answer::Native(growth),
        };
        let totals = stats::allocated(self.card, self.bytes);
        let event = AllocEvent::on(
            self.card,
            address,
            stats::rounded(self.bytes),
            self.stream,
            site,
        );
        guarded(|| events::allocated(self.state, event));
        watcher::tell_profiler(self.card, address, self.bytes as i64, totals);
        Answer::Pooled(address)
    }

    #[inline(always)]
    fn for_the_pool(self, site: u32) -> ebbtide_manager::Request {
        ebbtide_manager::Request {
            bytes: self.bytes,
            ordering: Ordering::Tensor(self.stream),
            card: Some(self.card),
            site,
        }
    }

    /// For a card's first tensor, one under a memory fraction, and one that is not for the pool.
    #[cold]
    fn reason_to_go_native(self) -> Option<Growth> {
        let (native, contexts) = (self.native, self.state.engine.contexts());
        let is_on = self.state.pool() != PoolMode::None && contexts.are_hooked();
        // SAFETY: this is the allocator that PyTorch has called.
        let may_start = is_on
            && !choices::want_native(native)
            && !stats::is_probed(self.card)
            && !contexts.is_capturing()
            && unsafe { (native.is_initialized)(self.this) };
        if may_start {
            choices::catch_up(native, self.this);
            (!choices::want_native(native)).then(|| probe::run(self));
        }
        let is_pooled = is_on && !choices::want_native(native) && stats::is_probed(self.card);
        // Holes can keep a process at its fraction for good, and only the native allocator can use them.
        if stats::earlier_free_bytes(self.card) >= self.bytes
            && !stats::fits_the_cap(self.card, self.bytes, is_pooled)
        {
            return Some(Growth::WithinFraction);
        }
        match self.fits_its_fraction(is_pooled) {
            true => (!is_pooled).then_some(Growth::Unlimited),
            false => Some(Growth::WithinFraction),
        }
    }

    /// The native allocator keeps to the fraction too, but counts only its own blocks.
    fn fits_its_fraction(self, is_pooled: bool) -> bool {
        let fits = || stats::fits_the_cap(self.card, self.bytes, is_pooled);
        if fits() || self.state.engine.contexts().is_capturing() {
            return fits();
        }
        let emptied = || {
            stats::doubt_reserved(self.card);
            // SAFETY: this is the allocator that PyTorch has called.
            unsafe { empty_the_native_cache(self.native, self.this, PoolId::default()) };
            fits()
        };
        emptied() || (guarded(|| Unlocked.give_back(Demand::Garbage)) == Some(true) && emptied())
    }

    /// After a late `install()` most of a card can be holes in segments that earlier tensors pin. Once
    /// those exceed the room that would be left, large tensors go there, and leave that to small ones.
    /// If the hole is another stream's, the native allocator grows as it would without us.
    fn is_better_in_a_hole(self) -> bool {
        let (engine, holes_bytes) = (&self.state.engine, stats::earlier_free_bytes(self.card));
        // A new native segment could not spill.
        if !(stats::SMALL_BYTES + 1..=holes_bytes).contains(&self.bytes)
            || engine.reclaimer().spill().is_allowed()
        {
            return false;
        }
        // With 0 it would start from the card's free memory.
        let (mut largest_bytes, wanted_bytes) = (1, self.bytes + holes_bytes);
        // SAFETY: this is the allocator that PyTorch has called.
        unsafe { (self.native.cache_info)(self.this, self.card as i8, &mut largest_bytes) };
        let is_short = || (engine.available_bytes(self.card)).is_ok_and(|it| it < wanted_bytes);
        largest_bytes as u64 >= self.bytes
            && (!stats::fits_the_cap(self.card, wanted_bytes, true)
                || guarded(is_short) == Some(true))
    }

    #[cold]
    fn grow_the_pool(self, site: u32) -> Result<Allocation, Growth> {
        if self.is_better_in_a_hole() {
            return Err(Growth::Unlimited);
        }
        let request = self.for_the_pool(site);
        let ask = || {
            let answer = self.state.engine.allocate(request, &Unlocked);
            answer.inspect_err(|error| alloc::refused(self.state, error, site, Told::Figures))
        };
        let answer = guarded(|| match ask() {
            // A thread gets a context only with its first call of the runtime that needs one.
            Err(Error::NoContext) => in_primary_context(self.state, self.card, ask),
            answer => Some(answer),
        });
        match answer.flatten() {
            Some(Ok(block)) => {
                stats::note_reserved(self.state, self.card, self.bytes);
                Ok(block)
            }
            Some(Err(Error::OutOfMemory(_))) => Err(Growth::WithoutReclaim),
            // As in another library's capture, the native allocator does what it would without us.
            _ => Err(Growth::Unlimited),
        }
    }

    #[cold]
    pub fn natively(self, growth: Growth, natively: &dyn Fn() -> u64) -> u64 {
        if growth == Growth::Unlimited {
            guarded(|| self.collect_garbage_if_short());
        }
        let address = refusal::within(growth, self, natively);
        let contexts = self.state.engine.contexts();
        if Reason::PrivatePool.holds() || contexts.is_capturing() {
            let is_captured = contexts.is_capturing()
                && !self.stream.is_default()
                && contexts.is_captured(self.stream) == Ok(true);
            private::note_block(self.card, address..address + self.bytes, is_captured);
        }
        address
    }

    /// Once the native allocator has its lock, no finaliser can free a tensor.
    fn collect_garbage_if_short(self) {
        let engine = &self.state.engine;
        let needed_bytes = self
            .bytes
            .saturating_sub(stats::native_free_bytes(self.card));
        if needed_bytes > stats::SMALL_BYTES
            && self.state.pool() != PoolMode::None
            && !engine.contexts().is_capturing()
            && engine.contexts().any_on(self.card).is_some()
            && (engine.available_bytes(self.card)).is_ok_and(|bytes| bytes < needed_bytes)
        {
            Unlocked.give_back(Demand::Garbage);
        }
    }
}

/// The pooled tensor that starts at `address`, and its stream.
pub fn find(address: u64) -> Option<(Block, Stream)> {
    let block = state::built()?.engine.block_at(address).ok()?;
    let Some(Ordering::Tensor(stream)) = block.ordering else {
        return None;
    };
    (block.address == address && !watcher::is_native_block(address)).then_some((block, stream))
}

/// Says whether the block was ours to free.
#[inline(always)]
pub fn free(address: u64) -> bool {
    // A fork may have inherited any lock, and its parent's memory is not its own to free.
    if process::is_fork() {
        return true;
    }
    let Some(state) = state::built().filter(|_| !watcher::is_native_block(address)) else {
        return false;
    };
    let freed = guarded(
        #[inline(always)]
        || {
            if let Some(block) = uses::hold_back(state, address) {
                return Some((block.card, block.bytes));
            }
            let stream = (events::is_recording().then(|| find(address)).flatten())
                .map_or(Stream::LEGACY, |(_, stream)| stream);
            events::freeing(
                address,
                stream,
                #[inline(always)]
                || {
                    let block = state.engine.free(address, Free::InOwnOrder).ok()?;
                    Some((block.card, block.bytes))
                },
                Option::is_some,
            )
        },
    );
    let Some((card, bytes)) = freed.flatten() else {
        return false;
    };
    watcher::tell_profiler(card, address, -(bytes as i64), stats::freed(card, bytes));
    true
}

/// For PyTorch's snapshot: each card's pooled blocks, and the free memory that counts as reserved.
#[derive(serde::Serialize)]
pub struct PooledTensors {
    card: usize,
    free_bytes: u64,
    /// Address, requested size, stream, and whether it has been freed and waits for other streams.
    blocks: Vec<(u64, u64, u64, bool)>,
}

pub fn pooled_tensors(state: &State) -> Vec<PooledTensors> {
    let of_card = |card: &ebbtide_manager::Card| {
        let (index, mut blocks) = (card.device().index(), Vec::new());
        let waiting = uses::waiting_on(index);
        card.each_block(|block| {
            if let Some(Ordering::Tensor(stream)) = block.ordering
                && !state.engine.cards().exports().is_freed(block.address)
            {
                let waits = waiting.contains_key(&block.address);
                blocks.push((block.address, block.bytes, handle_of(stream), waits));
            }
        });
        PooledTensors {
            card: index,
            free_bytes: stats::free_in_the_pool_bytes(state, index),
            blocks,
        }
    };
    let cards = state.engine.cards().iter();
    let used = cards.filter(|card| stats::is_probed(card.device().index()));
    used.map(of_card).collect()
}
