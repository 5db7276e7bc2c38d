//! One stream's fence: how what was freed on it reaches other streams.
//!
//! A *lazy* lane records its event only when another stream wants its memory, so that a free makes
//! no driver call. That needs a handle which stays valid and which any thread may use. Other lanes
//! record at each free, before the pool hears of it. Either way the event covers every mark taken.

use std::sync::atomic::{AtomicBool, Ordering};

use ebbtide_cuda::{Context, Event, Stream};
use ebbtide_pool::{LaneId, Mark};

use crate::Error;
use crate::card::Card;
use crate::gate::Pass;
use crate::lanes::Route;
use crate::sync::Mutex;

struct Fence {
    /// With none, only a context-wide fence settles the lane.
    event: Option<Event>,
    /// Where to record it, while the lane is lazy.
    stream: Option<Stream>,
    awaited: Option<Mark>,
}

pub(crate) struct Lane {
    pub id: LaneId,
    pub context: Context,
    at_home: bool,
    loose: bool,
    lazy: AtomicBool,
    /// A free has been recorded that the stream is not known to have got past.
    behind: AtomicBool,
    fence: Mutex<Fence>,
}

impl Lane {
    /// The lane is lazy if it is given a stream.
    pub fn new(
        id: LaneId,
        context: Context,
        at_home: bool,
        event: Event,
        stream: Option<Stream>,
    ) -> Self {
        let fence = Mutex::new(Fence {
            event: Some(event),
            stream,
            awaited: None,
        });
        Self {
            id,
            context,
            at_home,
            loose: false,
            lazy: AtomicBool::new(stream.is_some()),
            behind: AtomicBool::new(false),
            fence,
        }
    }

    /// A lane that only context-wide fences settle.
    pub fn loose(id: LaneId, context: Context) -> Self {
        let fence = Mutex::new(Fence {
            event: None,
            stream: None,
            awaited: None,
        });
        Self {
            id,
            context,
            at_home: true,
            loose: true,
            lazy: AtomicBool::new(false),
            behind: AtomicBool::new(false),
            fence,
        }
    }

    pub fn is_loose(&self) -> bool {
        self.loose
    }

    pub fn route(&self) -> Route {
        Route {
            lane: self.id,
            at_home: self.at_home,
            lazy: self.lazy.load(Ordering::Relaxed),
        }
    }

    /// Call on the stream's own behalf, before the pool gains anything pending on the lane.
    pub fn cover(&self, stream: Stream) -> Result<(), Error> {
        let fence = self.fence.lock();
        match (&fence.event, fence.stream) {
            (Some(event), None) => {
                self.behind.store(true, Ordering::Relaxed);
                Ok(event.record(stream)?)
            }
            _ => Ok(()),
        }
    }

    /// Whether the stream has got past the last recorded free.
    pub fn has_caught_up(&self) -> bool {
        let fence = self.fence.lock();
        let behind = (fence.event.as_ref()).is_some_and(|event| event.is_done() == Ok(false));
        self.behind.store(behind, Ordering::Relaxed);
        !behind
    }

    /// Whether nothing is lost if the lane is made anew at its stream's next call. A free is a barrier
    /// until it has run, even once its block has been reused.
    pub fn is_dispensable(&self) -> bool {
        !self.lazy.load(Ordering::Relaxed) && !self.behind.load(Ordering::Relaxed)
    }

    /// Takes a mark and makes the event cover it.
    fn mark(&self, card: &Card, fence: &mut Fence) -> Option<Mark> {
        let event = fence.event.as_ref()?;
        let mark = card.with_pool(|pool| pool.has_pending(self.id).then(|| pool.mark(self.id)))?;
        if let Some(stream) = fence.stream {
            self.record(card, event, stream).ok()?;
        }
        fence.awaited = Some(mark);
        Some(mark)
    }

    fn record(&self, card: &Card, event: &Event, stream: Stream) -> Result<(), Error> {
        let _entered = stream
            .is_default()
            .then(|| card.driver.enter(self.context))
            .transpose()?;
        Ok(event.record(stream)?)
    }

    /// Fences the frees so far, in place of any fence under way.
    pub fn fence_now(&self, card: &Card, _pass: &Pass<'_>) {
        self.mark(card, &mut self.fence.lock());
    }

    /// Frees for anyone what the stream has finished with. Never waits. Says whether there was any.
    pub fn settle(&self, card: &Card, _pass: &Pass<'_>) -> bool {
        let mut fence = self.fence.lock();
        let poll = |fence: &mut Fence| {
            let done = fence
                .event
                .as_ref()
                .is_some_and(|event| event.is_done() == Ok(true));
            let mark = fence.awaited.take_if(|_| done);
            mark.map(|mark| card.with_pool(|pool| pool.settle(self.id, mark)))
                .is_some()
        };
        // Recording again would put off a fence that is under way, perhaps for ever.
        let earlier = fence.awaited.is_some() && poll(&mut fence);
        let latest =
            fence.awaited.is_none() && self.mark(card, &mut fence).is_some() && poll(&mut fence);
        earlier || latest
    }

    /// Makes `heir`'s stream wait for this one, and gives it what is pending here.
    pub fn bequeath(
        &self,
        card: &Card,
        heir: &Lane,
        heir_stream: Stream,
        _pass: &Pass<'_>,
    ) -> bool {
        let mark = {
            let mut fence = self.fence.lock();
            let mark = self.mark(card, &mut fence);
            mark.filter(|_| {
                fence
                    .event
                    .as_ref()
                    .is_some_and(|event| event.precede(heir_stream).is_ok())
            })
        };
        let Some(mark) = mark.filter(|_| heir.cover(heir_stream).is_ok()) else {
            return false;
        };
        card.with_pool(|pool| pool.adopt(self.id, mark, heir.id));
        true
    }

    /// Stops being lazy, after one last record for the frees so far. `withdraw` must take the lane's
    /// old route out of use. With `may_record` false, only a context-wide fence settles it from now on.
    pub fn stop_being_lazy(&self, card: &Card, may_record: bool, withdraw: impl FnOnce()) {
        let mut fence = self.fence.lock();
        self.lazy.store(false, Ordering::Relaxed);
        withdraw();
        let Some(stream) = fence.stream.take() else {
            return;
        };
        let covered = fence
            .event
            .as_ref()
            .is_some_and(|event| may_record && self.record(card, event, stream).is_ok());
        if !covered {
            fence.event = None;
        }
    }

    /// Whether it has a fence of its own.
    pub fn has_event(&self) -> bool {
        self.fence.lock().event.is_some()
    }

    /// The context has ended, and has taken the event and the stream's work with it.
    pub fn orphan(&self, card: &Card) {
        let mut fence = self.fence.lock();
        std::mem::forget(fence.event.take());
        fence.stream = None;
        card.with_pool(|pool| {
            pool.set_private(self.id, false);
            let mark = pool.mark(self.id);
            pool.settle(self.id, mark);
        });
    }
}
