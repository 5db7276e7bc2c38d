//! The process's contexts, and when it is safe to use them. We keep no context alive: each is
//! forgotten when it ends.

mod deadline;
mod fence_lock;
mod key;

use std::collections::BTreeSet;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ebbtide_cuda::sys::{CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, CUdevice};
use ebbtide_cuda::{Context, Driver, Stream};
use ebbtide_os::process;
use foldhash::HashMap;

pub(crate) use self::deadline::Deadline;
use self::fence_lock::{Capture, FenceLock, Purpose};
pub(crate) use self::fence_lock::{ExclusiveGuard, Guard};
pub(crate) use self::key::{SLOTS, StreamKey};
use crate::device::Device;
use crate::error::Error;
use crate::sync::{Mutex, spawn, thread};

/// Time for a thread to start and synchronise an idle GPU.
const LEAST_SYNCHRONIZE_TIMEOUT: Duration = Duration::from_millis(100);

struct Known {
    device: CUdevice,
    id: Option<u64>,
    /// Whether it may have had a stream that synchronises with its legacy stream.
    has_blocking_streams: bool,
}

/// The live contexts, and the captures under way in them.
#[repr(C, align(64))]
pub struct Contexts {
    // What each call reads comes first, and in the fence lock too.
    driver: &'static Driver,
    hooked: bool,
    fence_lock: FenceLock,
    known: Mutex<HashMap<Context, Known>>,
    ended: AtomicU64,
    ever_captured: AtomicBool,
    /// Whether a thread of ours is inside `cuCtxSynchronize`.
    synchronizing: AtomicBool,
}

impl Contexts {
    pub(crate) fn new(driver: &'static Driver, hooked: bool) -> Self {
        Self {
            driver,
            hooked,
            fence_lock: FenceLock::default(),
            known: Mutex::default(),
            ended: AtomicU64::new(0),
            ever_captured: AtomicBool::new(false),
            synchronizing: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(crate) fn driver(&self) -> &'static Driver {
        self.driver
    }

    /// See [`crate::Options::hooked`].
    #[inline]
    pub fn are_hooked(&self) -> bool {
        self.hooked
    }

    /// The calling thread's context and its card.
    pub fn current(&self) -> Result<(Context, usize), Error> {
        if !process::is_running() {
            return Err(Error::Stopped);
        }
        let context = self.driver.current_context().ok_or(Error::NoContext)?;
        Ok((context, self.card_of(context)?))
    }

    /// A live context's card. From now on the context is part of every context fence.
    pub fn card_of(&self, context: Context) -> Result<usize, Error> {
        self.note(context, false)
    }

    /// The same. Unless the context `is_new`, it may have had blocking streams before we came.
    pub fn note(&self, context: Context, is_new: bool) -> Result<usize, Error> {
        if let Some(known) = self.known.lock().get(&context) {
            return Ok(known.device as usize);
        }
        let known = Known {
            device: self.driver.device_of(context)?,
            id: self.driver.context_id(context).ok(),
            has_blocking_streams: !is_new,
        };
        process::watch();
        Ok(self.known.lock().entry(context).or_insert(known).device as usize)
    }

    /// The card of a stream that is not being captured.
    pub fn card_of_stream(&self, stream: Stream) -> Result<usize, Error> {
        self.key_outside_capture(stream)?;
        self.card_of(self.driver.stream_context(stream)?)
    }

    pub(crate) fn forget(&self, context: Context) {
        self.known.lock().remove(&context);
        self.ended.fetch_add(1, Ordering::Relaxed);
        let elsewhere = |capture: &Capture| capture.context != Some(context);
        self.fence_lock.with_captures(|all| all.retain(elsewhere));
    }

    /// How many contexts have ended. A primary context has the same handle after a reset.
    #[inline]
    pub fn ended(&self) -> u64 {
        self.ended.load(Ordering::Relaxed)
    }

    pub(crate) fn all(&self) -> Vec<Context> {
        self.known.lock().keys().copied().collect()
    }

    /// The cards that have a live context.
    pub fn cards(&self) -> BTreeSet<CUdevice> {
        self.known.lock().values().map(|it| it.device).collect()
    }

    /// One of the live contexts on a card.
    pub fn any_on(&self, card: usize) -> Option<Context> {
        self.all_on(card).pop()
    }

    pub(crate) fn all_on(&self, card: usize) -> Vec<Context> {
        let known = self.known.lock();
        let on_card = known.iter().filter(|(_, it)| it.device as usize == card);
        on_card.map(|(&context, _)| context).collect()
    }

    pub(crate) fn has_blocking_streams(&self, context: Context) -> bool {
        (self.known.lock().get(&context)).is_none_or(|known| known.has_blocking_streams)
    }

    /// Says whether this is news.
    pub(crate) fn note_blocking_stream(&self, context: Context) -> bool {
        (self.known.lock().get_mut(&context))
            .is_some_and(|known| !std::mem::replace(&mut known.has_blocking_streams, true))
    }

    /// The contexts that were reset since they were noted. Without hooks, nobody tells us.
    pub(crate) fn ended_unseen(&self) -> Vec<Context> {
        let has_ended = |context: &Context| {
            let id = self.known.lock().get(context).and_then(|known| known.id);
            id.is_some_and(|id| match self.driver.context_id(*context) {
                Ok(now) => now != id,
                Err(error) => error.is_context_gone(),
            })
        };
        let suspects = if self.hooked { Vec::new() } else { self.all() };
        suspects.into_iter().filter(has_ended).collect()
    }

    #[inline]
    pub(crate) fn key(&self, stream: Stream) -> Result<StreamKey, Error> {
        if !self.hooked {
            Ok(StreamKey::created(self.driver.stream_id(stream)?))
        } else if stream.is_default() {
            let context = self.driver.current_context().ok_or(Error::NoContext)?;
            Ok(StreamKey::of(context, stream))
        } else {
            Ok(StreamKey::created(stream.as_raw() as u64))
        }
    }

    #[inline]
    pub(crate) fn key_outside_capture(&self, stream: Stream) -> Result<StreamKey, Error> {
        if !process::is_running() {
            return Err(Error::Stopped);
        }
        // This comes first, because asking a captured stream for its id invalidates the capture.
        if (!self.hooked || self.is_capturing()) && self.is_captured(stream)? {
            return Err(Error::Capturing);
        }
        self.key(stream)
    }

    /// Asks the driver, and notes a capture that began before the hooks came.
    #[inline(never)]
    pub fn is_captured(&self, stream: Stream) -> Result<bool, Error> {
        if stream.is_default() && self.driver.current_context().is_none() {
            return Err(Error::NoContext);
        }
        let captured = self.driver.stream_is_capturing(stream)?;
        if captured && self.fence_lock.is_searching() {
            self.add_capture(
                self.key(stream)?,
                self.driver.current_context(),
                Some(stream),
            );
        }
        Ok(captured)
    }

    /// The same for a stream-affine request. The legacy stream is never captured, and asking about it
    /// during another stream's capture is an error.
    #[inline]
    pub(crate) fn is_captured_affine(&self, stream: Stream) -> Result<bool, Error> {
        Ok(self.is_capturing() && stream != Stream::LEGACY && self.is_captured(stream)?)
    }

    /// Whether any stream may be being captured.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.fence_lock.is_capturing()
    }

    /// Whether the calling thread has begun a capture that is still under way.
    pub(crate) fn is_capturing_here(&self) -> bool {
        self.fence_lock.is_capturing_here()
    }

    /// Whether any capture was ever seen.
    pub fn ever_captured(&self) -> bool {
        self.ever_captured.load(Ordering::Relaxed)
    }

    /// Keeps fences out until the capture ends.
    pub(crate) fn add_capture(&self, key: StreamKey, context: Option<Context>, on: Option<Stream>) {
        self.ever_captured.store(true, Ordering::Relaxed);
        self.fence_lock.with_captures(|all| {
            all.retain(|capture| capture.key != key);
            all.push(Capture {
                key,
                context,
                thread: thread::current().id(),
                found_on: on,
            });
        });
    }

    pub(crate) fn remove_capture(&self, key: StreamKey) {
        self.fence_lock
            .with_captures(|all| all.retain(|it| it.key != key));
        self.forget_ended_captures();
    }

    /// Asks again about the captures that were found, and not seen to begin.
    pub(crate) fn forget_ended_captures(&self) {
        let goes_on = |capture: &Capture| match (capture.found_on, capture.context) {
            (Some(Stream::LEGACY), Some(context)) => self.has_blocking_capture(context),
            (Some(stream), _) if !stream.is_default() => {
                self.driver.stream_is_capturing(stream) != Ok(false)
            }
            _ => true,
        };
        self.fence_lock.with_captures(|all| all.retain(goes_on));
    }

    /// The driver refuses, harmlessly, to speak of the legacy stream while it would have to wait for
    /// a captured one.
    fn has_blocking_capture(&self, context: Context) -> bool {
        self.driver.enter(context).is_ok_and(|_entered| {
            (self.driver.stream_is_capturing(Stream::LEGACY))
                .is_err_and(|error| error.code == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
        })
    }

    /// Notes captures from before the hooks, though they queue no work: those on any blocking stream,
    /// and those on `streams`.
    pub fn find_captures(&self, streams: &[Stream]) {
        let blocking = (self.all().into_iter()).filter(|&it| self.has_blocking_capture(it));
        let is_captured =
            |it: &&Stream| !it.is_default() && self.driver.stream_is_capturing(**it) == Ok(true);
        let on_legacy = |it| (StreamKey::of(it, Stream::LEGACY), Some(it), Stream::LEGACY);
        // Asking a captured stream for its context might invalidate the capture.
        let only_context = <[_; 1]>::try_from(self.all()).ok().map(|[it]| it);
        let on_stream = |&it: &Stream| {
            let key = StreamKey::created(it.as_raw() as u64);
            (key, only_context, it)
        };
        let named = streams.iter().filter(is_captured).map(on_stream);
        for (key, context, stream) in blocking.map(on_legacy).chain(named) {
            if !self
                .fence_lock
                .with_captures(|all| all.iter().any(|it| it.key == key))
            {
                self.add_capture(key, context, Some(stream));
            }
        }
        // One may have ended on another thread before it was added.
        self.forget_ended_captures();
    }

    /// While `searching`, nothing is fenced, and [`Self::is_captured`] notes what it finds. This is
    /// for hooks that come late: the driver cannot list the captures under way.
    pub fn search_for_captures(&self, searching: bool) {
        self.fence_lock.set_searching(searching);
    }

    /// The right to fence, unless a capture is under way or the process is ending.
    pub(crate) fn fence_guard(&self) -> Option<Guard<'_>> {
        self.guard(Purpose::Fence)
    }

    /// The right to use a context even during a capture, for a relaxed thread with a stream of its own.
    pub(crate) fn use_guard_beside_captures(&self) -> Option<Guard<'_>> {
        process::is_running().then(|| self.fence_lock.enter_beside_captures())?
    }

    fn guard(&self, purpose: Purpose) -> Option<Guard<'_>> {
        process::is_running().then(|| self.fence_lock.enter(purpose))?
    }

    /// Waits until no fence is being recorded, and keeps it so.
    pub(crate) fn exclude_fences(&self) -> ExclusiveGuard<'_> {
        self.fence_lock.exclude(false)
    }

    /// Waits until no thread of ours is using any context, and keeps it so.
    pub(crate) fn exclude_use(&self) -> ExclusiveGuard<'_> {
        self.fence_lock.exclude(true)
    }

    /// Runs `action` unless a capture is under way. One that begins waits for it, with a timeout.
    pub fn outside_captures<T>(&self, action: impl FnOnce() -> T) -> Option<T> {
        self.guard(Purpose::Timed).map(|_guard| action())
    }

    /// Runs `action` with a context of the card current, if the process has one that is safe to enter.
    pub fn on_card<T>(&self, device: &Device, action: impl FnOnce() -> T) -> T {
        let needed = process::is_running() && !device.is_current();
        let guard = needed.then(|| self.guard(Purpose::Context)).flatten();
        let context = guard.as_ref().and_then(|_| self.any_on(device.index()));
        let _entered = context.map(|context| self.driver.enter(context));
        action()
    }

    /// Calls `cuCtxSynchronize` on every context, and says whether that ended in time. The call
    /// has no timeout and also waits for work queued meanwhile, so another thread makes it.
    pub(crate) fn synchronize(self: &Arc<Self>, deadline: &Deadline) -> bool {
        let mut deadline = Deadline::after(deadline.remaining().max(LEAST_SYNCHRONIZE_TIMEOUT));
        while self.synchronizing.swap(true, Ordering::Acquire) {
            if !deadline.pause(self) {
                return false;
            }
        }
        let synchronize = |this: &Self| {
            let guards = (this.guard(Purpose::Timed), this.guard(Purpose::Context));
            let mut all = this.all().into_iter();
            let synchronized = matches!(guards, (Some(_), Some(_)))
                && process::in_background(|| all.all(|it| this.driver.synchronize(it).is_ok()))
                    == Some(true);
            drop(guards);
            this.synchronizing.store(false, Ordering::Release);
            synchronized
        };
        let outcome = self.on_another_thread(c"ebbtide-sync", deadline, synchronize);
        outcome.unwrap_or_else(|| {
            self.synchronizing.store(false, Ordering::Release);
            false
        })
    }

    /// Runs `work` that may block for ever, and waits for it until `deadline`. Says whether it has
    /// returned true by then, or `None` if no thread could be started.
    pub(crate) fn on_another_thread(
        self: &Arc<Self>,
        name: &'static CStr,
        mut deadline: Deadline,
        work: impl FnOnce(&Self) -> bool + Send + 'static,
    ) -> Option<bool> {
        // Polled, since a first wait on a channel takes the loader's lock.
        let outcome = Arc::new(OnceLock::new());
        let (this, done) = (self.clone(), outcome.clone());
        spawn(name, move || _ = done.set(work(&this))).then(|| {
            while outcome.get().is_none() && deadline.pause_even_in_a_capture() {}
            outcome.get() == Some(&true)
        })
    }
}
