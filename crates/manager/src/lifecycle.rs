//! What the hooks report: captures, streams and contexts as they begin and end. Seeing these is what
//! lets a free go without a driver call.

use std::cell::Cell;
use std::time::Duration;

use ebbtide_cuda::{Context, Event, Stream};
use ebbtide_os::process;

use crate::card::Cards;
use crate::contexts::{Contexts, Deadline, StreamKey};
use crate::imports::Imports;
use crate::reclaim::{IdleThread, Reclaimer};

/// Each method wraps the program's own driver call.
pub struct Lifecycle<'e> {
    pub(crate) contexts: &'e Contexts,
    pub(crate) cards: &'e Cards,
    pub(crate) imports: &'e Imports,
    pub(crate) reclaimer: &'e Reclaimer,
    pub(crate) idle: &'e IdleThread,
}

impl Lifecycle<'_> {
    /// `begin` says whether a capture has begun.
    pub fn begin_capture(&self, stream: Stream, begin: impl FnOnce() -> bool) {
        let driver = self.contexts.driver();
        // The last chance for a fence: a request during the capture may need what is pending now.
        if let Some(guard) = self.contexts.fence_guard() {
            let _relaxed = driver.relax();
            for heap in (self.cards.heaps()).filter(|it| it.with_pool(|pool| pool.may_release())) {
                let _ = heap.advance_fence(&guard);
            }
        }
        let _exclusive = self.contexts.exclude_fences();
        // A stream that is being captured already must not be asked anything else.
        let fresh = driver.stream_is_capturing(stream) != Ok(true);
        let context = fresh.then(|| driver.stream_context(stream).ok()).flatten();
        if let (true, Ok(key)) = (begin(), self.contexts.key(stream)) {
            self.contexts.add_capture(key, context, None);
            (self.cards.heaps()).for_each(|heap| heap.make_private(key.affine()));
        }
    }

    /// The call can fail with the capture over, or still under way.
    pub fn end_capture(&self, stream: Stream, end: impl FnOnce()) {
        end();
        if let Ok(key) = self.contexts.key(stream)
            && self.contexts.driver().stream_is_capturing(stream) != Ok(true)
        {
            self.contexts.remove_capture(key);
        }
    }

    /// The stream's work goes on, and its handle may come back.
    pub fn destroy_stream(&self, stream: Stream, destroy: impl FnOnce()) {
        if stream.is_default() {
            return destroy();
        }
        let key = StreamKey::created(stream.as_raw() as u64);
        let captured = self.contexts.is_capturing()
            && self.contexts.driver().stream_is_capturing(stream) != Ok(false);
        let may_record = !captured && process::is_running();
        (self.cards.heaps()).for_each(|heap| heap.close_stream(key, may_record));
        // The capture is forgotten while the handle is still this stream's, and fences stay
        // excluded until the driver has ended it.
        let _exclusive = captured.then(|| self.contexts.exclude_fences());
        if self.contexts.is_capturing() {
            self.contexts.remove_capture(key);
        }
        destroy();
        if captured {
            self.contexts.forget_ended_captures();
        }
    }

    /// Wraps a query or a synchronisation of a stream. On a blocking stream a free follows earlier
    /// work on the legacy stream, and so does the event that stands for it, but the driver does not
    /// count an event as work. So if `call` succeeds, `also` gets the events of the frees that were
    /// made before it and have not run.
    pub fn wait_for_stream(
        &self,
        stream: Stream,
        call: impl FnOnce() -> bool,
        mut also: impl FnMut(&Event),
    ) {
        let asks = stream != Stream::LEGACY && process::is_running();
        let key = asks
            .then(|| self.contexts.key_outside_capture(stream).ok())
            .flatten();
        let frees: Vec<_> = (self.cards.heaps())
            .filter_map(|heap| heap.unfinished_free(key?))
            .collect();
        if call() && !frees.is_empty() {
            let _relaxed = self.contexts.driver().relax();
            frees.iter().for_each(|event| also(event));
        }
    }

    /// `context` is about to have a stream that synchronises with its legacy stream.
    pub fn note_blocking_stream(&self, context: Context) {
        if self.contexts.card_of(context).is_ok() && self.contexts.note_blocking_stream(context) {
            (self.cards.heaps()).for_each(|heap| heap.make_legacy_frees_barriers(context));
        }
    }

    /// The calling thread is about to use its per-thread stream, a blocking one that nobody creates.
    pub fn note_per_thread_stream(&self) {
        thread_local!(static NOTED: Cell<Option<(Context, u64)>> = const { Cell::new(None) });
        let context = self.contexts.driver().current_context();
        let current = context.map(|context| (context, self.contexts.ended()));
        if let Some((context, _)) = current.filter(|_| NOTED.replace(current) != current) {
            self.note_blocking_stream(context);
        }
    }

    /// `create` makes a context and returns it. It is not called if a shared limit has no room for one.
    pub fn create_context(&self, card: usize, create: impl FnOnce() -> Option<Context>) {
        let Some(card) = process::is_running()
            .then(|| self.cards.open(card).ok())
            .flatten()
        else {
            create();
            return;
        };
        let (index, budget) = (card.device().index(), card.budget());
        let is_first = budget.is_shared() && self.contexts.any_on(index).is_none();
        let claim = match is_first.then(|| self.reclaimer.neighbours().admit_context(card)) {
            Some(None) => return,
            claim => claim.flatten(),
        };
        let created = card.meter().measure_creation(create);
        // One that cannot be noted now is noted at its first allocation or free.
        created.map(|context| self.contexts.note(context, true));
        if let Some(claim) = claim {
            // Under the lock, so that no admission sees neither the claim nor the context.
            let locked = budget.lock();
            drop(claim);
            drop(locked);
            budget.publish();
            // The context grows unseen from here on, and the others must hear of that.
            self.idle.start();
        }
    }

    /// `end` says whether the context has ended. `release` then frees what the driver would have
    /// freed with it.
    pub fn end_context(
        &self,
        context: Context,
        end: impl FnOnce() -> bool,
        release: impl FnOnce(),
    ) {
        let exclusive = self.contexts.exclude_use();
        if end() {
            self.cards.forget_context(context);
            self.imports.end_context(context);
            release();
            drop(exclusive);
            let mut deadline = Deadline::after(Duration::ZERO);
            self.cards
                .iter()
                .for_each(|card| _ = card.trim(&mut deadline));
        }
    }
}
