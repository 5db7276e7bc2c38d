//! Moving live pages. A block never changes its address, but the memory under it may change while the
//! launch gate is closed and the GPU is idle.

mod backoff;
mod fetch;
mod naming;
mod room;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use ebbtide_os::process::{self, say};
use ebbtide_os::rdma;
use ebbtide_pool::{Epoch, Span};

use self::backoff::Backoff;
pub(crate) use self::room::Means;
use crate::card::{Card, Cards, MAX_CARDS};
use crate::contexts::{Contexts, Deadline};
use crate::launch_gate::LaunchGate;
use crate::paging::{Moved, Remapper};
use crate::sync::{Mutex, thread};

/// The longest that the gate stays closed for work that other threads have queued.
const CLOSED_TIMEOUT: Duration = Duration::from_secs(2);
/// Time for an idle GPU to show that it is.
const LEAST_TIMEOUT: Duration = Duration::from_millis(100);
/// Work that has been waited for this long is taken to spin, and is not waited for again.
const SPINNING_AFTER: Duration = Duration::from_secs(10);
/// A fence on an idle GPU completes sooner than a sleep does, so this many polls come first.
const EAGER_POLLS: u32 = 32;
/// No more of what the driver reports as free is ever taken to be unusable.
pub(crate) const MOST_UNUSABLE_BYTES: u64 = 64 << 20;

/// How long a move waits for the GPU.
pub(crate) enum Wait<'d> {
    /// A request fails without it.
    Until(&'d mut Deadline),
    /// The program can do without it, so it waits briefly, and less after a wait in vain.
    Briefly,
}

#[derive(Default)]
struct Stalls {
    backoff: Backoff,
    /// The card and epoch of a fence that was waited for in vain, and when that wait began.
    unfinished: Option<(usize, Epoch, Instant)>,
    /// When a call last named host pages that then stayed there.
    stayed_at: Option<Instant>,
    /// When the driver or the host last let no page come back.
    refused_at: Option<Instant>,
    /// The part of what the driver reports as free that it has been seen not to hand out.
    unusable_bytes: u64,
}

/// Decides when live pages move, and makes it safe for them to.
pub(crate) struct Mover {
    /// A bit for each card whose blocks are to be named.
    naming: AtomicU64,
    gate: Option<&'static LaunchGate>,
    contexts: Arc<Contexts>,
    cards: Arc<Cards>,
    /// What each card held when it was last decided whether to name its blocks.
    decided_at_bytes: [AtomicU64; MAX_CARDS],
    stalls: Mutex<Stalls>,
}

/// A thread's first wait for a lock registers a destructor, which takes the loader's lock. A
/// constructor may be holding that at the closed gate.
fn prepare_to_wait() {
    thread_local!(static IS_PREPARED: Cell<bool> = const { Cell::new(false) });
    if !IS_PREPARED.replace(true) {
        let (lock, nobody) = (parking_lot::Mutex::new(()), parking_lot::Condvar::new());
        nobody.wait_for(&mut lock.lock(), Duration::from_micros(1));
        drop(std::thread::current());
    }
}

impl Mover {
    pub fn new(
        gate: Option<&'static LaunchGate>,
        contexts: Arc<Contexts>,
        cards: Arc<Cards>,
    ) -> Self {
        Self {
            naming: AtomicU64::new(0),
            gate,
            contexts,
            cards,
            decided_at_bytes: std::array::from_fn(|_| AtomicU64::new(0)),
            stalls: Mutex::default(),
        }
    }

    /// The gate, unless nothing can move now.
    fn gate(&self) -> Option<&LaunchGate> {
        let may_move = process::is_running() && !self.contexts.is_capturing();
        (self.gate).filter(|gate| may_move && !gate.are_moves_stopped())
    }

    /// Whether a page is free of blocks that other processes or network cards can reach.
    fn can_move(&self, card: &Card, page: Span) -> bool {
        let exports = self.cards.exports();
        let base = card.heap().range().map_or(0, |range| range.base());
        exports.is_empty() || !exports.pins(base + page.offset..base + page.end())
    }

    /// Lets `moves` remap pages, if the GPU comes to a stop in time. Returns what it has done.
    fn with_gpu_stopped(
        &self,
        card: &Card,
        wait: Wait<'_>,
        moves: impl FnOnce(&mut Remapper<'_>),
    ) -> Option<Moved> {
        let (began, epoch) = (Instant::now(), card.heap().with_pool(|pool| pool.now()));
        let (mut brief, is_needed) = (None, matches!(wait, Wait::Until(_)));
        let deadline = match wait {
            Wait::Until(_) if self.stalled_for() >= Some(SPINNING_AFTER) => return None,
            Wait::Until(deadline) => deadline,
            Wait::Briefly => brief.insert(Deadline::after(self.brief_timeout()?)),
        };
        let mut moves = Some(moves);
        let moved = loop {
            let tried_at = Instant::now();
            let moved = self.stop_and_move(card, deadline, &mut moves);
            // The gate may have closed at a bad moment, as between the launches of a collective. What
            // fails at once is tried again only briefly, since it may never succeed.
            let may_pass = tried_at.elapsed() >= LEAST_TIMEOUT || began.elapsed() < LEAST_TIMEOUT;
            if moves.is_none()
                || !(is_needed && may_pass)
                || self.gate().is_none()
                || !deadline.pause(&self.contexts)
            {
                break moved;
            }
        };
        if moved.is_none() && deadline.remaining().is_zero() {
            let stalls = &mut *self.stalls.lock();
            stalls.backoff.note_failure(began.elapsed(), Instant::now());
            (stalls.unfinished).get_or_insert((card.device().index(), epoch, began));
        }
        moved
    }

    /// `None` while the work that was last waited for in vain goes on, and for a time after that.
    fn brief_timeout(&self) -> Option<Duration> {
        let timeout = self.stalls.lock().backoff.timeout(Instant::now())?;
        self.stalled_for().is_none().then_some(timeout)
    }

    /// How long ago a wait began for work that has still not finished. It does not wait.
    fn stalled_for(&self) -> Option<Duration> {
        let (card, epoch, began) = self.stalls.lock().unfinished?;
        let (heap, _relaxed) = (self.cards.heap(card)?, self.contexts.driver().relax());
        let is_fenced = || heap.with_pool(|pool| pool.fenced() >= epoch);
        // The fence under way may be an earlier one. A driver with no context fence cannot tell at all.
        let advance = || Some(heap.advance_fence(&self.contexts.fence_guard()?).is_err());
        if is_fenced() || advance() == Some(true) || is_fenced() {
            self.stalls.lock().unfinished = None;
            return None;
        }
        Some(began.elapsed())
    }

    /// It takes `moves` only once the GPU has stopped.
    fn stop_and_move(
        &self,
        card: &Card,
        deadline: &mut Deadline,
        moves: &mut Option<impl FnOnce(&mut Remapper<'_>)>,
    ) -> Option<Moved> {
        let (gate, _relaxed) = (self.gate()?, self.contexts.driver().relax().ok()?);
        if rdma::may_register_gpu_memory() {
            gate.stop_moves();
            say(
                "this process uses RDMA, which can register GPU memory unseen, so its live pages will not move",
            );
            return None;
        }
        // First with the gate open and no lock held, since the work may be waiting for another thread.
        self.wait_for_gpu(card, deadline)?;
        prepare_to_wait();
        let timeout = deadline.remaining().clamp(LEAST_TIMEOUT, CLOSED_TIMEOUT);
        let moved = card.budget().measured(|locked| {
            // Read now, since NVML may need the loader's lock, which a thread at the gate may hold.
            let allowed_bytes = card.device().is_current().then(|| locked.room().0)?;
            let (began, mut deadline) = (Instant::now(), Deadline::after(timeout));
            let closed = gate.close(timeout)?;
            self.wait_for_gpu(card, &mut deadline)?;
            // From here no capture begins, no context ends, and exit waits.
            let guard = self.contexts.fence_guard()?;
            let moves = moves.take()?;
            let moved = process::in_background(|| {
                let mut remapper =
                    Remapper::new((card.pages(), locked), card.heap(), allowed_bytes)?;
                moves(&mut remapper);
                Some(remapper.moved())
            })??;
            drop((guard, closed));
            card.note_moves(moved, began.elapsed());
            locked.recount();
            Some(moved)
        });
        self.decide_naming(card);
        moved
    }

    /// Waits for a context fence that starts after this call. It gives up as soon as a capture begins
    /// or a context is to end, since those may be waiting for the caller.
    fn wait_for_gpu(&self, card: &Card, deadline: &mut Deadline) -> Option<()> {
        let (heap, wanted) = (card.heap(), card.heap().with_pool(|pool| pool.now()));
        for polls in 0.. {
            self.contexts.fence_guard()?;
            heap.advance_fence_by(deadline).ok()?;
            if heap.with_pool(|pool| pool.fenced() >= wanted) {
                break;
            }
            match polls < EAGER_POLLS && !deadline.remaining().is_zero() {
                true => thread::yield_now(),
                false => deadline.pause(&self.contexts).then_some(())?,
            }
        }
        Some(())
    }
}
