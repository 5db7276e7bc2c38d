//! Blocks in stream order, as those of `cuMemAllocAsync`. This is the fast path: under the hooks, a
//! warm allocation or free takes one lock.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ebbtide_cuda::{Event, Stream};
use ebbtide_pool::{NO_SITE, Request};

use crate::block::{free_on, freed};
use crate::card::Card;
use crate::ladder::Rungs;
use crate::lane::Lane;
use crate::lanes::StreamKey;
use crate::{Block, Engine, Error, Sight, process};

/// A lazy lane is fenced once its frees pass this fraction of the card.
const UNFENCED_SHARE: u64 = 64;

impl Engine {
    /// Allocates at least one byte in `stream`'s order, on `card` or else on the stream's own card.
    #[inline]
    pub fn allocate(&self, card: Option<usize>, bytes: u64, stream: Stream) -> Result<u64, Error> {
        self.allocate_for(card, bytes, stream, NO_SITE)
    }

    /// The same, noting who asks.
    #[inline]
    pub fn allocate_for(
        &self,
        card: Option<usize>,
        bytes: u64,
        stream: Stream,
        site: u32,
    ) -> Result<u64, Error> {
        let key = self.key_outside_capture(stream)?;
        let guess = card.unwrap_or_else(|| self.homes[key.slot()].load(Ordering::Relaxed).into());
        if let Some(guessed) = self.card_in_use(guess)
            && let Some(range) = guessed.range.get()
            && (1..=guessed.total_bytes).contains(&bytes)
        {
            let state = &mut *guessed.state.lock();
            if let Some(route) = state
                .lanes
                .route(key)
                .filter(|route| route.at_home || card.is_some())
                && let Some(offset) = state.pool.allocate_for(
                    Request {
                        bytes,
                        lane: Some(route.lane),
                    },
                    site,
                )
            {
                return Ok(range.base() + offset);
            }
        }
        self.allocate_slowly(card, bytes, stream, key)
            .inspect(|&address| self.tag(address, site))
    }

    #[cold]
    fn allocate_slowly(
        &self,
        card: Option<usize>,
        bytes: u64,
        stream: Stream,
        key: StreamKey,
    ) -> Result<u64, Error> {
        self.notice_resets();
        let context = self.driver.stream_context(stream)?;
        let home = self.contexts.note(self.driver, context)? as usize;
        let card = self.card(card.unwrap_or(home))?;
        self.homes[key.slot()].store(home as u8, Ordering::Relaxed);
        self.climb(card, context, bytes, Rungs::ALL, |card| {
            Ok(Some((self.lane(card, stream, key)?, Some(stream))))
        })
    }

    /// Frees a block in `stream`'s order.
    #[inline]
    pub fn free(&self, address: u64, stream: Stream) -> Result<Block, Error> {
        let (card, offset) = self.owner_of(address)?;
        let key = match self.key_outside_capture(stream) {
            Err(Error::Stopped) => return self.free_unordered(address),
            key => key?,
        };
        {
            let mut state = card.state.lock();
            if let Some(route) = state.lanes.route(key).filter(|route| route.lazy) {
                let block = state.pool.free(offset, Some(route.lane));
                let much =
                    state.pool.unmarked_bytes(route.lane) > card.total_bytes / UNFENCED_SHARE;
                drop(state);
                if much {
                    self.fence_early(card, key);
                }
                return freed(card, address, block);
            }
        }
        self.free_slowly(card, address, offset, stream, key)
    }

    /// A lazy fence lands behind whatever the stream was given since the free. A short stream that
    /// adopts the memory would then wait for that work too, which may in turn be waiting for it.
    #[cold]
    fn fence_early(&self, card: &Card, key: StreamKey) {
        let lane = card.state.lock().lanes.get(key);
        if let (Some(lane), Some(pass)) = (lane, self.pass()) {
            lane.fence_now(card, &pass);
        }
    }

    #[inline(never)]
    fn free_slowly(
        &self,
        card: &Card,
        address: u64,
        offset: u64,
        stream: Stream,
        key: StreamKey,
    ) -> Result<Block, Error> {
        // Where the stream cannot be fenced, a context-wide fence will do: the free itself never fails.
        let lane = self
            .lane(card, stream, key)
            .ok()
            .filter(|lane| lane.cover(stream).is_ok());
        let id = lane.as_ref().map_or(card.unordered, |lane| lane.id);
        free_on(card, address, offset, Some(id))
    }

    /// The card of a stream's context.
    pub fn card_of(&self, stream: Stream) -> Result<usize, Error> {
        self.key_outside_capture(stream)?;
        Ok(self
            .contexts
            .note(self.driver, self.driver.stream_context(stream)?)? as usize)
    }

    #[inline]
    pub(crate) fn key(&self, stream: Stream) -> Result<StreamKey, Error> {
        if self.options.sight == Sight::Blind {
            Ok(StreamKey::created(self.driver.stream_id(stream)?))
        } else if stream.is_default() {
            Ok(StreamKey::default_in(
                self.driver.current_context().ok_or(Error::NoContext)?,
                stream,
            ))
        } else {
            Ok(StreamKey::created(stream.as_raw() as u64))
        }
    }

    #[inline]
    fn key_outside_capture(&self, stream: Stream) -> Result<StreamKey, Error> {
        if !process::is_running() {
            return Err(Error::Stopped);
        }
        if self.options.sight == Sight::Blind || self.gate.is_capturing() {
            self.refuse_capture(stream)?;
        }
        self.key(stream)
    }

    /// This comes first, because asking a captured stream for its id invalidates the capture.
    #[inline(never)]
    fn refuse_capture(&self, stream: Stream) -> Result<(), Error> {
        if stream.is_default() && self.driver.current_context().is_none() {
            return Err(Error::NoContext);
        }
        if self.driver.stream_is_capturing(stream)? {
            Err(Error::Capturing)
        } else {
            Ok(())
        }
    }

    /// The stream's lane on a card, which is made if need be.
    fn lane(&self, card: &Card, stream: Stream, key: StreamKey) -> Result<Arc<Lane>, Error> {
        if let Some(lane) = card.state.lock().lanes.get(key) {
            return Ok(lane);
        }
        self.notice_resets();
        if card.state.lock().lanes.is_crowded() {
            self.settle_lanes(card);
        }
        let context = self.driver.stream_context(stream)?;
        let at_home = self.contexts.note(self.driver, context)? == card.device;
        if stream == Stream::PER_THREAD {
            self.note_blocking_stream(context);
        }
        let blocking = !stream.is_default() && self.driver.stream_is_blocking(stream)?;
        let event = Event::new(self.driver, context)?;

        let state = &mut *card.state.lock();
        if let Some(lane) = state.lanes.get(key) {
            return Ok(lane);
        }
        // Between the legacy stream and the blocking ones, a free is a barrier that a program may rely
        // on, so its event cannot wait. And no other thread can name a per-thread stream.
        let lazy = self.options.sight == Sight::Hooked
            && stream != Stream::PER_THREAD
            && !blocking
            && !(stream == Stream::LEGACY && self.contexts.has_blocking_streams(context));
        let lane = Arc::new(Lane::new(
            state.pool.add_lane(),
            context,
            at_home,
            event,
            lazy.then_some(stream),
        ));
        state.lanes.insert(key, lane.clone());
        Ok(lane)
    }
}
