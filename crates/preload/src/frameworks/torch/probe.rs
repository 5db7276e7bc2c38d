//! The self-test. A signature says nothing of a type's layout, so before a card's first tensor is
//! pooled, one block of the native allocator's shows where PyTorch keeps each field.

use std::mem::MaybeUninit;
use std::slice;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::ReentrantMutex;

use super::c10::{DataPtr, Device, PoolId, StreamInfo};
use super::choices::Reason;
use super::native::{Native, This};
use super::stats::{self, Layout};
use super::tensors::{self, Request};
use super::{UNSUPPORTED, slots, watcher};

/// Less than any block, so that it never raises a peak, and unlike any other figure.
const ASKED_BYTES: u64 = 333;
/// A thread that frees an earlier tensor meanwhile spoils a try.
const TRIES: usize = 5;
const IDLE_TIMEOUT: Duration = Duration::from_millis(200);
/// Several times the size of any result.
const ROOM_WORDS: usize = 512;

static LAYOUT: OnceLock<Layout> = OnceLock::new();

pub fn layout() -> Option<Layout> {
    LAYOUT.get().copied()
}

pub fn passed() -> bool {
    LAYOUT.get().is_some()
}

/// Starts counting on the request's card, or else finds that this PyTorch cannot be pooled. The
/// allocator must be initialised, and no capture under way.
pub fn run(request: Request) {
    // Re-entrant, since an observer of PyTorch's failures may allocate.
    static PROBING: ReentrantMutex<()> = ReentrantMutex::new(());
    let (native, this, card) = (request.native, request.this, request.card);
    let _alone = PROBING.lock();
    if stats::is_probed(card) || Reason::Unsupported.holds() {
        return;
    }
    // SAFETY: `this` is the allocator that PyTorch has called, and the card is its current one.
    unsafe {
        let found = (watcher::is_hooked()).then(|| (0..TRIES).find_map(|_| try_once(request)));
        let layout = match found.flatten() {
            Some(Probed::Layout(layout)) => layout,
            Some(Probed::InAPrivatePool) => return,
            None => {
                UNSUPPORTED.get_or_init(|| "its allocator has failed the self-test".into());
                return Reason::Unsupported.set(true);
            }
        };
        LAYOUT.get_or_init(|| layout);
        tensors::set_fraction(card, (native.fraction)(this, card as i8));
        stats::start(card, &read_stats(native, this, card));
    }
}

/// From 2.13 the result owns a small table of the private pools, which is never freed.
///
/// # Safety
/// `this` must be PyTorch's allocator, initialised, and the card one of its own.
pub unsafe fn read_stats(native: &Native, this: This, card: usize) -> [i64; ROOM_WORDS] {
    let mut words = [0; ROOM_WORDS];
    // SAFETY: the caller's promise, and there is room for the result.
    unsafe { (native.stats)(words.as_mut_ptr(), this, card as i8) };
    words
}

/// Calls a method whose result should be a `T`, with room for much more. `None` if it is larger.
unsafe fn result_of<T>(method: impl FnOnce(*mut T)) -> Option<T> {
    let mut room = [const { MaybeUninit::<T>::zeroed() }; 16];
    method(room.as_mut_ptr().cast());
    // SAFETY: the rest was zeroed, and the caller promises that any bytes make a `T`.
    unsafe {
        let rest = slice::from_raw_parts(room[1..].as_ptr().cast::<u8>(), 15 * size_of::<T>());
        (rest.iter().all(|&byte| byte == 0)).then(|| room[0].assume_init_read())
    }
}

enum Probed {
    Layout(Layout),
    /// The hooks have come while a `MemPool` takes requests. A later request tries again.
    InAPrivatePool,
}

unsafe fn try_once(request: Request) -> Option<Probed> {
    let (native, this, card) = (request.native, request.this, request.card);
    // SAFETY: as in `run`. The block is freed only if it is what it should be.
    unsafe {
        let before = read_stats(native, this, card);
        let block = result_of(|out| _ = (native.allocate)(out, this, ASKED_BYTES as usize))?;
        let after = read_stats(native, this, card);
        let expected = DataPtr {
            data: block.data,
            deleter: native.deleter,
            context: block.data,
            device: Device::cuda(card),
        };
        if block != expected {
            return None;
        }
        let in_private_pool = native.stream_info.map_or(Some(0), |info| {
            let info = result_of::<StreamInfo>(|out| _ = info(out, this, block.data))?;
            ((info.stream.device, info.capture, info.is_some) == (block.device, 0, 1))
                .then_some(info.in_private_pool)
        });
        slots::delete(block.data);
        // With no earlier tensors, the test leaves no trace.
        if Layout::never_allocated(&before) {
            // Releasing the segment waits for the GPU, where a kernel may spin for ever.
            if request.state.engine.wait_until_idle(IDLE_TIMEOUT) == Ok(true) {
                (native.empty_cache)(this, PoolId::default());
            }
            (native.reset_sums)(this, card as i8);
            (native.reset_peaks)(this, card as i8);
        }
        match (
            Layout::find(&before, &after, ASKED_BYTES)?,
            in_private_pool?,
        ) {
            (layout, 0) => Some(Probed::Layout(layout)),
            (_, 1) => Some(Probed::InAPrivatePool),
            _ => None,
        }
    }
}
