//! A *context fence* is one `cuCtxRecordEvent` on each context of the process, since a copy on any
//! card can reach the pool. It is polled and never waited on by a stream: a kernel may spin for ever.

use std::collections::VecDeque;

use ebbtide_cuda::{Context, Driver, Error, Event};
use ebbtide_pool::Epoch;

/// A host that is further ahead of the GPU than this starts no more.
const MOST_UNDER_WAY: usize = 8;

type Recorded = Vec<(Context, Event)>;

/// The fences under way, oldest first.
#[derive(Default)]
pub(super) struct ContextFences {
    /// The epoch that each covers, and its events that have not been seen to complete.
    under_way: VecDeque<(Epoch, Recorded)>,
    spare: Recorded,
    /// The epoch of the latest that has completed.
    completed: Option<Epoch>,
}

impl ContextFences {
    pub fn has_room(&self) -> bool {
        self.under_way.len() < MOST_UNDER_WAY
    }

    /// Whether one is under way, and none that covers `epoch` has completed.
    pub fn awaits(&self, epoch: Epoch) -> bool {
        !self.under_way.is_empty() && self.completed < Some(epoch)
    }

    /// `epoch` must be closed before `contexts` are listed, so that a later one has no work from it.
    pub fn start(
        &mut self,
        driver: &'static Driver,
        epoch: Epoch,
        contexts: Vec<Context>,
    ) -> Result<(), Error> {
        let record = |context| {
            let event = match self.spare.iter().position(|it| it.0 == context) {
                Some(index) => self.spare.swap_remove(index).1,
                None => Event::new(driver, context)?,
            };
            event.record_context(context).map(|()| (context, event))
        };
        let events = contexts.into_iter().map(record);
        (self.under_way).push_back((epoch, events.collect::<Result<_, _>>()?));
        Ok(())
    }

    /// Says whether none is under way any more. `settle` gets the epoch of each that has completed.
    pub fn poll(&mut self, settle: impl Fn(Epoch)) -> Result<bool, Error> {
        while let Some((epoch, awaited)) = self.under_way.front_mut() {
            while let Some((_, event)) = awaited.last() {
                if !event.is_done()? {
                    return Ok(false);
                }
                self.spare.extend(awaited.pop());
            }
            settle(*epoch);
            self.completed = Some(*epoch);
            self.under_way.pop_front();
        }
        Ok(true)
    }

    /// The context has ended, and has taken its events and its work with it.
    pub fn forget(&mut self, context: Context) {
        let lists = self.under_way.iter_mut().map(|it| &mut it.1);
        for events in lists.chain([&mut self.spare]) {
            (events.extract_if(.., |it| it.0 == context)).for_each(std::mem::forget);
        }
    }
}
