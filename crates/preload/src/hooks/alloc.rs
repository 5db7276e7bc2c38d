//! The allocation and free calls: which go to the pool, and which to the driver. Whatever the pool
//! cannot take on, the driver gets, and then succeeds or fails as it would without us.

use std::sync::Once;
use std::time::Instant;

use ebbtide_cuda::sys::{self, CUdeviceptr, CUmemoryPool, CUresult};
use ebbtide_cuda::{Context, DriverPool, Stream};
use ebbtide_manager::{Card, Error, Frameworks, Free, Ordering, Request};
use ebbtide_os::process::say;
use ebbtide_settings::PoolMode;
use ebbtide_sites::SiteId;

use super::forward::{self, Asked};
use super::{Call, checkpoint, out_of_line};
use crate::frameworks::AnyThread;
use crate::frameworks::torch::{self, Growth};
use crate::report::failure::{self, Told};
use crate::state::State;
use crate::tracking::blocks::Entry;
use crate::tracking::events::{self, AllocEvent};

/// The driver's pools grow in steps of this size, so a request may take that much more.
const DRIVER_POOL_STEP: u64 = 32 << 20;

/// # Safety
/// `out` must be the call's output, here and below.
#[inline]
pub unsafe fn on_stream(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut CUdeviceptr,
    bytes: usize,
    stream: Stream,
) -> CUresult {
    let state = call.state;
    if state.default_pools.ever_replaced() {
        let card = state.engine.contexts().card_of_stream(stream).ok();
        if card.is_none_or(|card| state.default_pools.is_replaced(card)) {
            // SAFETY: the caller's promise.
            return unsafe { forward_ordered(call, out, bytes as u64, card, stream) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { pool_or_forward(call, out, bytes as u64, None, stream) }
}

#[inline]
pub unsafe fn from_pool(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut CUdeviceptr,
    bytes: usize,
    pool: CUmemoryPool,
    stream: Stream,
) -> CUresult {
    let engine = &call.state.engine;
    if let Some(card) = call.state.default_pools.card_of(engine, pool) {
        // SAFETY: the caller's promise.
        return unsafe { pool_or_forward(call, out, bytes as u64, Some(card), stream) };
    }
    // SAFETY: the handle is only compared.
    let pool = unsafe { DriverPool::from_raw(pool) };
    let mut cards = engine.cards().iter().map(Card::device);
    match cards.find(|device| device.pools().contains(pool)) {
        // SAFETY: the caller's promise.
        Some(device) => unsafe {
            forward_ordered(call, out, bytes as u64, Some(device.index()), stream)
        },
        // SAFETY: the caller's promise.
        None => unsafe { from_unknown_pool(call, out, bytes as u64, pool, stream) },
    }
}

/// The pool's memory is the host's, or managed, or the pool is older than the hooks. Only a block
/// can tell which.
#[cold]
unsafe fn from_unknown_pool(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut CUdeviceptr,
    bytes: u64,
    pool: DriverPool,
    stream: Stream,
) -> CUresult {
    let (engine, result) = (&call.state.engine, forward::with_retry(call));
    // SAFETY: the caller's promise. `out` is read only after the driver has written through it.
    unsafe {
        if result == sys::CUDA_SUCCESS
            && engine.contexts().card_of_stream(stream).is_ok()
            && let Some(block) = engine.driver().device_memory_at(*out)
            && let Ok(card) = engine.cards().open(block.card)
        {
            // It is asked for again, so that it is admitted and counted.
            card.device().pools().add(pool);
            let _ = engine.driver().cuMemFreeAsync(*out, stream.as_raw());
            return forward_ordered(call, out, bytes, Some(block.card), stream);
        }
        checkpoint::note_if_managed(result, out)
    }
}

#[inline]
unsafe fn pool_or_forward(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut CUdeviceptr,
    bytes: u64,
    card: Option<usize>,
    stream: Stream,
) -> CUresult {
    if call.state.pool() != PoolMode::None && bytes > 0 && !out.is_null() {
        match stream_ordered(call.state, card, bytes, stream, Told::Nothing) {
            Ok(address) => {
                // SAFETY: the caller's promise, and it is not null.
                unsafe { *out = address };
                return sys::CUDA_SUCCESS;
            }
            Err(Error::OutOfMemory(_)) => return sys::CUDA_ERROR_OUT_OF_MEMORY,
            Err(_) => {}
        }
    }
    // SAFETY: the caller's promise.
    unsafe { forward_ordered(call, out, bytes, card, stream) }
}

/// Asks the pool for a stream-ordered block.
#[inline(always)]
pub fn stream_ordered(
    state: &'static State,
    card: Option<usize>,
    bytes: u64,
    stream: Stream,
    told: Told,
) -> Result<u64, Error> {
    let site = ebbtide_sites::here_for(bytes);
    let request = Request {
        bytes,
        ordering: Ordering::StreamOrdered(stream),
        card,
        site,
    };
    let block = pooled(state, request, &AnyThread(Some(site)), told)?;
    events::allocated(
        state,
        AllocEvent::on(block.card, block.address, bytes, stream, site),
    );
    Ok(block.address)
}

/// Asks the pool, and notes a failure.
#[inline(always)]
pub fn pooled(
    state: &'static State,
    request: Request,
    frameworks: &dyn Frameworks,
    told: Told,
) -> Result<ebbtide_manager::Allocation, Error> {
    (state.engine.allocate(request, frameworks))
        .inspect_err(|error| refused(state, error, request.site, told))
}

#[cold]
pub fn refused(state: &'static State, error: &Error, site: SiteId, told: Told) {
    match error {
        Error::OutOfMemory(shortage) => failure::note(state, shortage, site, told, Instant::now()),
        Error::NoAddresses(_) => {
            static SAID: Once = Once::new();
            SAID.call_once(|| say(format_args!("{error}; the driver serves what does not fit")));
        }
        _ => {}
    }
}

/// Reports a block that no stream orders, unless the blocks inside it are reported instead.
pub fn note_synchronous(state: &'static State, event: AllocEvent) {
    torch::note_forwarded(state, event.site);
    if !(events::is_recording() && torch::is_segment(event.site)) {
        events::allocated(state, event);
    }
}

/// Forwards a stream-ordered request, and counts it unless it goes into a graph.
#[inline(never)]
pub unsafe fn forward_ordered(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut CUdeviceptr,
    bytes: u64,
    card: Option<usize>,
    stream: Stream,
) -> CUresult {
    let home = call.state.engine.contexts().card_of_stream(stream).ok();
    let site = ebbtide_sites::here();
    let asked = Asked {
        bytes,
        most_bytes: bytes.saturating_add(DRIVER_POOL_STEP * u64::from(bytes > 0)),
        site,
    };
    let count = |card| {
        // SAFETY: the driver has just written through it.
        let address = unsafe { *out };
        count_forwarded(call.state, card, (address, bytes), None, stream, site)
    };
    forward::counted(
        call,
        asked,
        home.map(|home| card.unwrap_or(home)),
        count,
        events::allocated,
    )
}

/// Counts a block that the driver has served. A synchronous one ends with its `context`.
fn count_forwarded(
    state: &State,
    card: &'static Card,
    (address, bytes): (u64, u64),
    context: Option<Context>,
    stream: Stream,
    site: SiteId,
) -> AllocEvent {
    (state.blocks).insert(
        address,
        Entry::Forwarded {
            card,
            bytes,
            context,
            site,
        },
    );
    AllocEvent::on(card.device().index(), address, bytes, stream, site)
}

pub unsafe fn synchronous(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut CUdeviceptr,
    bytes: usize,
) -> CUresult {
    let (state, contexts, bytes) = (call.state, call.state.engine.contexts(), bytes as u64);
    if torch::exceeds_the_fraction(bytes) {
        return sys::CUDA_ERROR_OUT_OF_MEMORY;
    }
    // In a capture the driver refuses some of these, and the program must see that. It refuses none in
    // relaxed mode. No page can move then, so on a full card only the pool's host pages can serve.
    let may_spill = || {
        state.engine.reclaimer().spill().is_allowed()
            && (state.engine.driver().relax()).is_ok_and(|relaxed| relaxed.was_so())
    };
    let site = ebbtide_sites::here();
    let is_for_the_pool = match state.pool() {
        PoolMode::All => true,
        // RMM's buffers stay synchronous, since its programs may rely on a free that waits.
        PoolMode::Auto => ebbtide_sites::is_rmm_buffer(site),
        PoolMode::None => false,
    };
    if is_for_the_pool
        && torch::growth() == Growth::Unlimited
        && (bytes > 0 && !out.is_null() && (!contexts.is_capturing() || may_spill()))
        && let Ok((context, _)) = contexts.current()
    {
        let request = Request {
            site,
            ..Request::new(bytes, Ordering::Synchronous)
        };
        match pooled(state, request, &AnyThread(Some(site)), Told::Nothing) {
            Ok(block) => {
                let event = AllocEvent::on(block.card, block.address, bytes, Stream::LEGACY, site);
                note_synchronous(state, event);
                state.blocks.insert(block.address, Entry::Pooled(context));
                // SAFETY: the caller's promise, and it is not null.
                unsafe { *out = block.address };
                return sys::CUDA_SUCCESS;
            }
            Err(Error::OutOfMemory(_)) => return sys::CUDA_ERROR_OUT_OF_MEMORY,
            Err(_) => {}
        }
    }
    // SAFETY: read only after the driver has written through it.
    forward_synchronous(call, bytes, site, || (unsafe { *out }, bytes))
}

/// What the driver rounds a row up to.
const PITCH_UNIT: usize = 512;

/// The pitch is the driver's to choose, so this is never pooled.
pub unsafe fn pitched(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut CUdeviceptr,
    pitch: *mut usize,
    width: usize,
    height: usize,
) -> CUresult {
    let row_bytes = width.checked_next_multiple_of(PITCH_UNIT).unwrap_or(width);
    // SAFETY: both are read only after the driver has written through them.
    let outcome = || unsafe { (*out, (*pitch * height) as u64) };
    let asked_bytes = row_bytes.saturating_mul(height) as u64;
    forward_synchronous(call, asked_bytes, ebbtide_sites::here(), outcome)
}

/// `outcome` gives the block's address and size, once the driver has served it.
fn forward_synchronous(
    call: &Call<impl Fn() -> CUresult>,
    asked_bytes: u64,
    site: SiteId,
    outcome: impl Fn() -> (u64, u64),
) -> CUresult {
    let (context, card) = call.state.engine.contexts().current().ok().unzip();
    let count = |card| count_forwarded(call.state, card, outcome(), context, Stream::LEGACY, site);
    forward::counted(
        call,
        Asked::exactly(asked_bytes, site),
        card,
        count,
        note_synchronous,
    )
}

/// Frees a pooled block of either kind in `stream`'s order.
#[inline(always)]
pub fn free_pooled(state: &State, address: u64, stream: Stream) -> Result<(), Error> {
    // Only the flag leaves the closure: a whole block would be written in pieces and read whole.
    let was_ordered = events::freeing(
        address,
        stream,
        #[inline(always)]
        || Ok((state.engine.free(address, Free::StreamOrdered(stream))?).ordered),
        Result::<bool, Error>::is_ok,
    );
    if !was_ordered? {
        state.blocks.forget_pooled(&state.engine, address);
    }
    Ok(())
}

#[inline]
pub fn free_on_stream(
    call: &Call<impl Fn() -> CUresult>,
    address: CUdeviceptr,
    stream: Stream,
) -> CUresult {
    match free_pooled(call.state, address, stream) {
        Ok(()) => sys::CUDA_SUCCESS,
        Err(Error::Foreign(_)) => {
            out_of_line(|| call.state.blocks.free(address, stream, |_| call.forward()))
        }
        Err(error) => refusal(&error),
    }
}

/// `cuMemFree` waits for the GPU if the block came from `cuMemAlloc`, and not if it is stream-ordered.
pub fn free(call: &Call<impl Fn() -> CUresult>, address: CUdeviceptr) -> CUresult {
    call.state.blocks.free(address, Stream::LEGACY, |entry| {
        let when = match entry {
            Some(Entry::Pooled(context)) => Free::Synchronous(context),
            _ => Free::Deferred,
        };
        match call.state.engine.free(address, when) {
            Ok(_) => sys::CUDA_SUCCESS,
            Err(Error::Foreign(_)) => call.forward(),
            Err(error) => refusal(&error),
        }
    })
}

/// What the driver answers in the same situation.
#[cold]
pub fn refusal(error: &Error) -> CUresult {
    match error {
        Error::Driver(error) => error.code,
        Error::OutOfMemory(_) => sys::CUDA_ERROR_OUT_OF_MEMORY,
        Error::NoContext => sys::CUDA_ERROR_INVALID_CONTEXT,
        Error::NotLive(_) => {
            // Few programs check the result of a free.
            static SAID: Once = Once::new();
            SAID.call_once(|| say(format_args!("a free failed: {error}")));
            sys::CUDA_ERROR_INVALID_VALUE
        }
        _ => sys::CUDA_ERROR_INVALID_VALUE,
    }
}
