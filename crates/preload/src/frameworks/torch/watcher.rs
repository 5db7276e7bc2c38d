//! The blocks inside the native allocator's segments. It tells PyTorch's profiler of each one through
//! a function that we hook. That costs far less than its memory history, and leaves the history to
//! the user. The name spells out the signature, so a version that changes it is simply not hooked.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use ebbtide_cuda::Stream;
use ebbtide_detour::{Detour, Threads};
use ebbtide_os::process;
use ebbtide_sites::SiteId;
use parking_lot::Mutex;

use super::LIBRARY;
use super::blocks::{Blocks, Inner};
use super::c10::{CUDA, Device, REPORT, cast};
use super::choices::Reason;
use super::stats::{self, Totals};
use super::tensors::guarded;
use crate::report::snapshot;
use crate::state;
use crate::tracking::events::{self, AllocEvent};

type Report = unsafe extern "C-unwind" fn(u64, i64, usize, usize, Device);

static ORIGINAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
static BLOCKS: Blocks = Blocks::new();
static HEARD: AtomicBool = AtomicBool::new(false);
/// The live blocks whose segments are in the pool, as under `--pool all` or in a `MemPool` that has
/// its own allocator. A segment's first block has its address, and must not be taken for it.
static IN_THE_POOL: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
static ANY_IN_THE_POOL: AtomicBool = AtomicBool::new(false);

/// For an address in the pool: whether it is that of a block in one of the native allocator's segments.
#[inline(always)]
pub fn is_native_block(address: u64) -> bool {
    ANY_IN_THE_POOL.load(Ordering::Relaxed) && IN_THE_POOL.lock().contains(&address)
}

#[cold]
fn note_in_the_pool(address: u64, is_live: bool) {
    let mut blocks = IN_THE_POOL.lock();
    match is_live {
        true => blocks.insert(address),
        false => blocks.remove(&address),
    };
    ANY_IN_THE_POOL.store(!blocks.is_empty(), Ordering::Relaxed);
}

/// Whether a block that no stream orders is a piece of the cache, whose contents we know.
pub fn is_segment(site: SiteId) -> bool {
    // With caching off, a tensor is a block of the driver's, and is not reported.
    HEARD.load(Ordering::Relaxed)
        && !Reason::Uncached.holds()
        && ebbtide_sites::is_allocator_of(site, LIBRARY)
}

/// The live blocks on a card, by address.
pub fn blocks(card: usize) -> Vec<(u64, Inner)> {
    BLOCKS.on(card as u32)
}

/// Hooks the library that defines [`REPORT`]. If that fails, PyTorch is counted by its segments.
pub fn hook_profiler(library: *mut c_void, threads: Threads) {
    // SAFETY: the handle is open, and the symbol's name gives its signature, which is the hook's.
    let _ = unsafe {
        let detour = Detour {
            target: libc::dlsym(library, REPORT.as_ptr()),
            hook: report as *const c_void,
            original: &ORIGINAL,
        };
        ebbtide_detour::install(&[detour], threads)
    };
}

/// Counts blocks that were live before the hook came, each an address and a size.
pub fn add_earlier(card: usize, blocks: &[[u64; 2]]) {
    (!blocks.is_empty()).then(|| super::stats::note_earlier_tensors(card));
    let (site, card) = (ebbtide_sites::earlier(Some(LIBRARY)), card as u32);
    let known: foldhash::HashMap<_, _> = BLOCKS.on(card).into_iter().collect();
    for &[address, bytes] in blocks.iter().filter(|it| !known.contains_key(&it[0])) {
        BLOCKS.insert(address, Inner { bytes, site, card });
    }
    HEARD.store(true, Ordering::Relaxed);
}

pub fn is_hooked() -> bool {
    !ORIGINAL.load(Ordering::Relaxed).is_null()
}

/// A negative size is a free.
///
/// # Safety
/// As for PyTorch's own, which may throw.
unsafe extern "C-unwind" fn report(at: u64, bytes: i64, live: usize, held: usize, on: Device) {
    let mut totals = (live, held);
    if on.kind == CUDA && !process::is_fork() && !Reason::SwitchedOff.holds() {
        guarded(|| {
            if state::built().is_some_and(|state| state.engine.cards().at(at).is_some()) {
                note_in_the_pool(at, bytes > 0);
            }
            if process::is_running() {
                note(at, bytes, on.card());
            }
            totals = stats::native_changed(on.card(), bytes, totals);
        });
    }
    // SAFETY: `ORIGINAL` is set before this can run, and these are its caller's arguments.
    unsafe { cast::<Report>(ORIGINAL.load(Ordering::Relaxed))(at, bytes, totals.0, totals.1, on) }
}

/// Reports a pooled block as the native allocator would its own. It may throw.
#[inline(always)]
pub fn tell_profiler(card: usize, address: u64, bytes: i64, (live, held): Totals) {
    let bytes = stats::rounded(bytes.unsigned_abs()) as i64 * bytes.signum();
    // SAFETY: nothing is pooled unless `ORIGINAL` is set, and it only keeps the address as a name.
    unsafe {
        let original = cast::<Report>(ORIGINAL.load(Ordering::Relaxed));
        original(address, bytes, live, held, Device::cuda(card))
    }
}

#[inline]
fn note(address: u64, bytes: i64, card: usize) {
    if !(HEARD.load(Ordering::Relaxed) || first_block(address, bytes, card)) {
        return;
    }
    if bytes <= 0 {
        BLOCKS.remove(address);
        return events::freed(address);
    }
    let (bytes, site) = (bytes as u64, ebbtide_sites::in_pytorchs_cache(bytes as u64));
    let block = Inner {
        bytes,
        site,
        card: card as u32,
    };
    BLOCKS.insert(address, block);
    crate::frameworks::note_activity();
    if events::wants_allocations()
        && let Some(state) = state::built()
    {
        events::allocated(
            state,
            AllocEvent::on(card, address, bytes, Stream::LEGACY, site),
        );
    }
}

/// Says whether the report comes from the caching allocator: another's blocks are counted already.
#[cold]
fn first_block(address: u64, bytes: i64, card: usize) -> bool {
    let Some(state) = state::built().filter(|_| bytes > 0) else {
        return false;
    };
    let ordered = state
        .engine
        .block_at(address)
        .is_ok_and(|block| block.ordered)
        || state
            .blocks
            .get(address)
            .is_some_and(|entry| entry.context().is_none());
    if !ordered
        && !HEARD.swap(true, Ordering::Relaxed)
        && events::is_recording()
        && let Some(card) = state.engine.cards().get(card)
    {
        // Until now its segments were recorded as blocks.
        snapshot::each_block(state, card)
            .into_iter()
            .filter(|block| block.synchronous && is_segment(block.site))
            .for_each(|block| events::freed(block.name));
    }
    !ordered
}
