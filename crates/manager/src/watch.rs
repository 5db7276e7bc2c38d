//! What the hooks report: captures, streams and contexts coming and going, and peers.

use std::time::Duration;

use ebbtide_cuda::sys::CUdevice;
use ebbtide_cuda::{Context, Stream};

use crate::lanes::StreamKey;
use crate::{Engine, Error, Sight, process};

impl Engine {
    /// Wraps a call that begins a capture. `begin` says whether it did.
    pub fn begin_capture(&self, stream: Stream, begin: impl FnOnce() -> bool) {
        process::watch();
        // The last chance for a fence: a request during the capture may need what is pending now.
        if let Some(pass) = self.pass() {
            let _relaxed = self.driver.relax();
            for card in self
                .cards_in_use()
                .filter(|card| card.with_pool(|pool| pool.may_release()))
            {
                let _ = self.advance_round(card, &pass);
            }
        }
        let closure = self.gate.close();
        // A stream that is being captured already must not be asked anything else.
        let fresh = self.driver.stream_is_capturing(stream) != Ok(true);
        let context = fresh
            .then(|| self.driver.stream_context(stream).ok())
            .flatten();
        if let (true, Ok(key)) = (begin(), self.key(stream)) {
            closure.into_capture(key, context);
            if let Some(context) = context {
                let key = StreamKey::loose(context, stream);
                for state in self.cards_in_use().map(|card| &card.state) {
                    let state = &mut *state.lock();
                    state
                        .lanes
                        .get(key)
                        .inspect(|lane| state.pool.set_private(lane.id, true));
                }
            }
        }
    }

    /// Wraps a call that ends a capture. It can fail with the capture over, or still under way.
    pub fn end_capture(&self, stream: Stream, end: impl FnOnce()) {
        end();
        if let Ok(key) = self.key(stream)
            && self.driver.stream_is_capturing(stream) != Ok(true)
        {
            self.gate.end_capture(key);
        }
    }

    /// Wraps a call that destroys a stream. Its work goes on, and its handle may come back.
    pub fn end_stream(&self, stream: Stream, destroy: impl FnOnce()) {
        if stream.is_default() {
            return destroy();
        }
        let key = StreamKey::created(stream.as_raw() as u64);
        let captured =
            self.gate.is_capturing() && self.driver.stream_is_capturing(stream) != Ok(false);
        for card in self.cards_in_use() {
            let Some(lane) = card.state.lock().lanes.get(key) else {
                continue;
            };
            lane.stop_being_lazy(card, !captured && process::is_running(), || {
                card.state.lock().lanes.close(key)
            });
        }
        // The capture is forgotten while the handle is still this stream's, and the gate stays
        // closed until the driver has ended it.
        let _closure = captured.then(|| {
            let closure = self.gate.close();
            self.gate.end_capture(key);
            closure
        });
        destroy();
    }

    /// Whether a stream that the driver calls idle has also got past its frees. On a blocking stream
    /// a free follows earlier work on the legacy stream. So does the event that stands for it, but the
    /// driver does not count an event as work when it is asked about the stream.
    pub fn frees_have_run(&self, stream: Stream) -> bool {
        let Some(key) = process::is_running()
            .then(|| self.key(stream).ok())
            .flatten()
        else {
            return true;
        };
        self.cards_in_use().all(|card| {
            let lane = {
                let lanes = &mut card.state.lock().lanes;
                lanes
                    .route(key)
                    .filter(|route| !route.lazy)
                    .and_then(|_| lanes.get(key))
            };
            lane.is_none_or(|lane| {
                let _relaxed = self.driver.relax();
                lane.has_caught_up()
            })
        })
    }

    /// A context has come to be. From now on it is part of its card's context-wide fences.
    pub fn note_context(&self, context: Context) {
        process::watch();
        // One that cannot be noted now is noted at its first allocation or free.
        let _ = self.contexts.note(self.driver, context);
    }

    /// `context` is about to have a stream that synchronises with its legacy stream.
    pub fn note_blocking_stream(&self, context: Context) {
        self.note_context(context);
        if self.contexts.note_blocking_stream(context) {
            let key = StreamKey::legacy(context);
            for card in self.cards_in_use() {
                let Some(lane) = card.state.lock().lanes.get(key) else {
                    continue;
                };
                let pass = self.pass();
                lane.stop_being_lazy(card, pass.is_some(), || {
                    card.state.lock().lanes.refresh_hint(key);
                });
                // Later frees must each record an event, so they get a new lane.
                if !lane.has_event() {
                    card.state.lock().lanes.close(key);
                }
            }
        }
    }

    /// Wraps a call that may end `context`. `end` says whether it did, and `release` then frees
    /// what the driver would have freed with it.
    pub fn end_context(
        &self,
        context: Context,
        end: impl FnOnce() -> bool,
        release: impl FnOnce(),
    ) {
        let closure = self.gate.close();
        if end() {
            self.forget_context(context);
            release();
            drop(closure);
            let _ = self.trim(None, Duration::ZERO);
        }
    }

    /// How many contexts have ended. A primary context has the same handle after a reset.
    #[inline]
    pub fn contexts_ended(&self) -> u64 {
        self.contexts.ended()
    }

    fn forget_context(&self, context: Context) {
        self.contexts.forget(context);
        self.gate.end_captures_in(context);
        for card in self.cards_in_use() {
            card.round.lock().forget(context);
            if !self.contexts.any_on(card.device) {
                card.budget.meter.lock().forget_contexts();
            }
            let lanes: Vec<_> = {
                let lanes = &mut card.state.lock().lanes;
                lanes.close_all_in(context);
                lanes
                    .all()
                    .filter(|lane| lane.context == context)
                    .cloned()
                    .collect()
            };
            lanes.iter().for_each(|lane| lane.orphan(card));
        }
    }

    /// Without hooks, this must come before any use of an event from an earlier call.
    pub(crate) fn notice_resets(&self) {
        if self.options.sight == Sight::Blind {
            for context in self.contexts.ended_unseen(self.driver) {
                let _closure = self.gate.close();
                self.forget_context(context);
            }
        }
    }

    /// Lets the card `peer` read and write the pool of `card`, now and as it grows.
    pub fn allow_peer(&self, card: usize, peer: CUdevice) -> Result<(), Error> {
        let card = self.card(card)?;
        card.allow(peer)?;
        Ok(self
            .twin_in_use(card)
            .map_or(Ok(()), |twin| twin.allow(peer))?)
    }
}
