//! Where every allocation and free is reported. Unless there is a recording, or a failure waits to be
//! recovered from, that costs one load.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU8, Ordering};

use ebbtide_cuda::Stream;
use ebbtide_sites::SiteId;
use parking_lot::Mutex;

use super::{recorder, watch};
use crate::state::State;

const TO_A_FILE: u8 = 1;
/// No request has succeeded since the last one failed.
const SHORT: u8 = 2;
const WATCHING: u8 = 4;

static FLAGS: AtomicU8 = AtomicU8::new(0);
/// How many requests have failed on each card.
static FAILURES: Mutex<BTreeMap<usize, u64>> = Mutex::new(BTreeMap::new());

/// A block that has been allocated.
#[derive(Clone, Copy)]
pub struct AllocEvent {
    pub card: usize,
    pub address: u64,
    pub bytes: u64,
    pub stream: Stream,
    pub site: SiteId,
}

impl AllocEvent {
    #[inline]
    pub fn on(card: usize, address: u64, bytes: u64, stream: Stream, site: SiteId) -> Self {
        Self {
            card,
            address,
            bytes,
            stream,
            site,
        }
    }
}

#[inline]
pub fn allocated(state: &'static State, event: AllocEvent) {
    #[cold]
    fn report(state: &'static State, event: AllocEvent) {
        if is_short() {
            FLAGS.fetch_and(!SHORT, Ordering::Relaxed);
        }
        if is_recording_to_a_file() {
            recorder::allocated(state, event);
        }
        watch::allocated(event);
    }
    if wants_allocations() {
        report(state, event);
    }
}

#[inline]
pub fn wants_allocations() -> bool {
    FLAGS.load(Ordering::Relaxed) != 0
}

/// Runs `free`, and reports it if it `succeeded`.
#[inline(always)]
pub fn freeing<T>(
    address: u64,
    stream: Stream,
    free: impl FnOnce() -> T,
    succeeded: impl FnOnce(&T) -> bool,
) -> T {
    #[cold]
    fn begin(address: u64, stream: Stream) {
        recorder::begin_free(address, stream);
        watch::begin_free(address);
    }
    #[cold]
    fn end(address: u64, succeeded: bool) {
        recorder::end_free(address, succeeded);
        watch::end_free(address, succeeded);
    }
    let recording = is_recording();
    if recording {
        begin(address, stream);
    }
    let outcome = free();
    if recording {
        end(address, succeeded(&outcome));
    }
    outcome
}

/// Reports a free that cannot be refused. Call it before another thread can be given the address.
#[inline]
pub fn freed(address: u64) {
    freeing(address, Stream::LEGACY, || (), |()| true);
}

/// To a file, or for a watch.
#[inline]
pub fn is_recording() -> bool {
    FLAGS.load(Ordering::Relaxed) & (TO_A_FILE | WATCHING) != 0
}

pub fn is_recording_to_a_file() -> bool {
    FLAGS.load(Ordering::Relaxed) & TO_A_FILE != 0
}

pub fn is_watching() -> bool {
    FLAGS.load(Ordering::Relaxed) & WATCHING != 0
}

pub fn set_recording(on: bool) {
    set(TO_A_FILE, on);
}

pub fn set_watching(on: bool) {
    set(WATCHING, on);
}

fn set(flag: u8, on: bool) {
    if on {
        FLAGS.fetch_or(flag, Ordering::Relaxed);
    } else {
        FLAGS.fetch_and(!flag, Ordering::Relaxed);
    }
}

/// Reports a request that found no room.
pub fn failed(state: &'static State, card: usize, bytes: u64, site: SiteId) {
    *FAILURES.lock().entry(card).or_default() += 1;
    recorder::failed(state, card, bytes, site);
}

pub fn failures_on(card: usize) -> u64 {
    FAILURES.lock().get(&card).copied().unwrap_or(0)
}

pub fn is_short() -> bool {
    FLAGS.load(Ordering::Relaxed) & SHORT != 0
}

pub fn note_short() {
    FLAGS.fetch_or(SHORT, Ordering::Relaxed);
}
