//! Where every allocation and free is reported. Unless there is a recording, or a failure waits to be
//! recovered from, that costs one load.

use std::sync::atomic::{AtomicU8, Ordering};

use ebbtide_cuda::Stream;
use ebbtide_sites::SiteId;

use crate::recorder;
use crate::state::State;

const RECORDING: u8 = 1;
/// No request has succeeded since the last one failed.
const SHORT: u8 = 2;

static ATTENTION: AtomicU8 = AtomicU8::new(0);

/// A block that has come to life.
#[derive(Clone, Copy)]
pub struct Birth {
    /// A pooled block's card is looked up only if it is wanted.
    pub card: Option<usize>,
    pub address: u64,
    pub bytes: u64,
    pub stream: Stream,
    pub site: SiteId,
}

impl Birth {
    #[inline]
    pub fn pooled(address: u64, bytes: u64, stream: Stream, site: SiteId) -> Self {
        Self {
            card: None,
            address,
            bytes,
            stream,
            site,
        }
    }

    #[inline]
    pub fn on(card: usize, address: u64, bytes: u64, stream: Stream, site: SiteId) -> Self {
        Self {
            card: Some(card),
            address,
            bytes,
            stream,
            site,
        }
    }
}

#[inline]
pub fn allocated(state: &'static State, birth: Birth) {
    #[cold]
    fn attend(state: &'static State, birth: Birth) {
        if is_short() {
            ATTENTION.fetch_and(!SHORT, Ordering::Relaxed);
        }
        if is_recording() {
            recorder::allocated(state, birth);
        }
    }
    if wants_births() {
        attend(state, birth);
    }
}

#[inline]
pub fn wants_births() -> bool {
    ATTENTION.load(Ordering::Relaxed) != 0
}

/// Comes before the free itself, after which another thread may be given the address.
#[inline]
pub fn freeing(address: u64, stream: Stream) {
    if is_recording() {
        recorder::freeing(address, stream);
    }
}

#[inline]
pub fn is_recording() -> bool {
    ATTENTION.load(Ordering::Relaxed) & RECORDING != 0
}

pub fn set_recording(on: bool) {
    if on {
        ATTENTION.fetch_or(RECORDING, Ordering::Relaxed);
    } else {
        ATTENTION.fetch_and(!RECORDING, Ordering::Relaxed);
    }
}

pub fn is_short() -> bool {
    ATTENTION.load(Ordering::Relaxed) & SHORT != 0
}

pub fn note_short() {
    ATTENTION.fetch_or(SHORT, Ordering::Relaxed);
}
