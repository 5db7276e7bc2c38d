//! From a stream's handle to its lane on one card.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ebbtide_cuda::{Context, Stream};
use ebbtide_pool::{LaneId, Pool};

use crate::lane::Lane;

/// What tells one stream from all others that are alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StreamKey(u64, u64);

impl StreamKey {
    /// A stream that the program created: by handle where we see it end, else by id.
    #[inline]
    pub fn created(name: u64) -> Self {
        Self(name, 0)
    }

    #[inline]
    pub fn legacy(context: Context) -> Self {
        Self(context.as_raw() as u64, 1)
    }

    /// A default stream, as the calling thread sees it.
    #[inline]
    pub fn default_in(context: Context, stream: Stream) -> Self {
        // The system reuses thread ids, and a dead thread's stream may still have work.
        static NEXT: AtomicU64 = AtomicU64::new(2);
        thread_local!(static SERIAL: Cell<u64> = const { Cell::new(0) });
        if stream == Stream::LEGACY {
            return Self::legacy(context);
        }
        if SERIAL.get() == 0 {
            SERIAL.set(NEXT.fetch_add(1, Ordering::Relaxed));
        }
        Self(context.as_raw() as u64, SERIAL.get())
    }

    /// Differs from every other kind of key, so that loose blocks have a lane of their own.
    #[inline]
    pub fn loose(context: Context, stream: Stream) -> Self {
        let Self(name, kind) = if stream.is_default() {
            Self::default_in(context, stream)
        } else {
            Self::created(stream.as_raw() as u64)
        };
        Self(name, !kind)
    }

    /// A place in a table of `SLOTS` hints.
    #[inline]
    pub fn slot(self) -> usize {
        ((self.0 ^ self.1).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - SLOTS.ilog2()))
            as usize
    }
}

impl From<StreamKey> for [u64; 2] {
    fn from(StreamKey(name, kind): StreamKey) -> Self {
        [name, kind]
    }
}

impl From<[u64; 2]> for StreamKey {
    fn from([name, kind]: [u64; 2]) -> Self {
        Self(name, kind)
    }
}

pub(crate) const SLOTS: usize = 128;

/// What the fast path needs to know of a lane.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub lane: LaneId,
    /// Whether the stream's context is on this card.
    pub at_home: bool,
    /// Whether a free on it needs no driver call.
    pub lazy: bool,
}

pub(crate) struct Lanes {
    hints: [Option<(StreamKey, Route)>; SLOTS],
    open: HashMap<StreamKey, Arc<Lane>>,
    /// Lanes that are out of use, until nothing is pending on them.
    closed: Vec<Arc<Lane>>,
    count_after_sweep: usize,
}

impl Default for Lanes {
    fn default() -> Self {
        Self {
            hints: [None; SLOTS],
            open: HashMap::new(),
            closed: Vec::new(),
            count_after_sweep: 0,
        }
    }
}

impl Lanes {
    #[inline]
    pub fn route(&mut self, key: StreamKey) -> Option<Route> {
        match self.hints[key.slot()] {
            Some((hinted, route)) if hinted == key => Some(route),
            _ => self.refresh_hint(key),
        }
    }

    /// Call whenever a lane's route has changed.
    #[cold]
    pub fn refresh_hint(&mut self, key: StreamKey) -> Option<Route> {
        let route = self.open.get(&key).map(|lane| lane.route());
        self.hints[key.slot()] = route.map(|route| (key, route));
        route
    }

    pub fn get(&self, key: StreamKey) -> Option<Arc<Lane>> {
        self.open.get(&key).cloned()
    }

    pub fn insert(&mut self, key: StreamKey, lane: Arc<Lane>) {
        self.open.insert(key, lane);
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Lane>> {
        self.open.values().chain(&self.closed)
    }

    /// Takes a lane out of use, as when its stream is gone and the handle may soon name another.
    pub fn close(&mut self, key: StreamKey) {
        self.closed.extend(self.open.remove(&key));
        self.refresh_hint(key);
    }

    pub fn close_all_in(&mut self, context: Context) {
        self.closed.extend(
            self.open
                .extract_if(|_, lane| lane.context == context)
                .map(|(_, lane)| lane),
        );
        self.hints = [None; SLOTS];
    }

    /// True each time that the lanes have doubled, so that sweeping costs little for each of them.
    pub fn is_crowded(&self) -> bool {
        self.open.len() + self.closed.len() >= 2 * self.count_after_sweep + 32
    }

    /// Removes the lanes that hold nothing and whose streams are, or may be, gone. The caller drops
    /// them outside the lock, since that destroys their events.
    pub fn sweep(&mut self, pool: &mut Pool) -> Vec<Arc<Lane>> {
        // Whoever has another reference may be about to use the lane's id.
        let mut remove =
            |lane: &Arc<Lane>| Arc::strong_count(lane) == 1 && pool.remove_lane(lane.id);
        let mut swept: Vec<_> = self.closed.extract_if(.., |lane| remove(lane)).collect();
        if self.is_crowded() {
            swept.extend(
                self.open
                    .extract_if(|_, lane| lane.is_dispensable() && remove(lane))
                    .map(|(_, lane)| lane),
            );
            self.hints = [None; SLOTS];
            self.count_after_sweep = self.open.len() + self.closed.len();
        }
        swept
    }
}
