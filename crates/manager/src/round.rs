//! A *round* is one context-wide fence on each context that can reach a card's pool. It is polled
//! and never waited on by a stream, since a kernel may spin for ever.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use ebbtide_cuda::{Context, Event, sys};
use ebbtide_pool::Mark;

use crate::card::Card;
use crate::gate::Pass;
use crate::{Engine, Error};

#[derive(Default)]
pub(crate) struct Round {
    events: HashMap<Context, Event>,
    under_way: Option<Mark>,
    /// The contexts whose fence has not been seen to complete.
    awaited: Vec<Context>,
}

impl Round {
    /// The context has ended, and has taken its event and its work with it.
    pub fn forget(&mut self, context: Context) {
        std::mem::forget(self.events.remove(&context));
        self.awaited.retain(|&awaited| awaited != context);
    }

    /// Says whether no round is under way any more.
    fn poll(&mut self, card: &Card) -> Result<bool, Error> {
        while let Some(context) = self.awaited.last() {
            if !self.events[context].is_done()? {
                return Ok(false);
            }
            self.awaited.pop();
        }
        if let Some(mark) = self.under_way.take() {
            card.with_pool(|pool| pool.settle_all(mark));
        }
        Ok(true)
    }
}

/// Whether the driver is too old for context-wide fences.
pub(crate) fn is_missing(error: &Error) -> bool {
    matches!(error, Error::Driver(error) if error.code == sys::CUDA_ERROR_NOT_SUPPORTED)
}

impl Engine {
    /// Takes a round's mark, and then lists its contexts: one that comes later has no earlier work.
    fn begin_round(&self, card: &Card) -> (Mark, Vec<Context>) {
        let (mark, devices, of_lanes) = {
            let state = &mut *card.state.lock();
            let of_lanes: Vec<_> = state.lanes.all().map(|lane| lane.context).collect();
            (
                state.pool.mark_all(),
                state.devices_with_access.clone(),
                of_lanes,
            )
        };
        (mark, self.contexts.reaching(&devices, &of_lanes))
    }

    /// Says whether no round is under way any more.
    pub(crate) fn poll_round(&self, card: &Card, _pass: &Pass<'_>) -> Result<bool, Error> {
        card.round.lock().poll(card)
    }

    /// Starts a round unless one is under way. Never waits. Says whether the GPU was idle, in which
    /// case every free so far is fenced.
    pub(crate) fn advance_round(&self, card: &Card, _pass: &Pass<'_>) -> Result<bool, Error> {
        let round = &mut *card.round.lock();
        if !round.poll(card)? {
            return Ok(false);
        }
        let (mark, contexts) = self.begin_round(card);
        for &context in &contexts {
            let event = match round.events.entry(context) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(Event::new(self.driver, context)?),
            };
            event.record_context(context)?;
        }
        (round.under_way, round.awaited) = (Some(mark), contexts);
        round.poll(card)
    }

    /// The same for a caller that can afford to block, which is the only way on an older driver.
    pub(crate) fn advance_round_or_wait(
        &self,
        card: &Card,
        pass: &Pass<'_>,
    ) -> Result<bool, Error> {
        match self.advance_round(card, pass) {
            Err(error) if is_missing(&error) => {
                let (mark, contexts) = self.begin_round(card);
                contexts
                    .into_iter()
                    .try_for_each(|context| self.driver.synchronize(context))?;
                card.with_pool(|pool| pool.settle_all(mark));
                Ok(true)
            }
            advanced => advanced,
        }
    }
}
