//! Blocks of programs that promise less than stream order, as CuPy's do: a block belongs to the
//! stream that it was allocated on, whoever has used it since. That stream may have it again at
//! once. Any other waits for a context-wide fence, so the stream itself is never touched, and may be
//! long gone when the block is freed.
//!
//! A graph goes on using the blocks that were freed while it was captured. So once a stream has
//! captured, its lane is *private*: what is freed on it stays mapped, and is for it alone.

use std::sync::Arc;

use ebbtide_cuda::{Context, Stream};
use ebbtide_pool::Request;

use crate::card::Card;
use crate::ladder::Rungs;
use crate::lane::Lane;
use crate::lanes::StreamKey;
use crate::{Engine, Error, Sight};

/// A loosely ordered block.
#[derive(Clone, Copy, Debug)]
pub struct Loose {
    /// Where it starts.
    pub address: u64,
    /// Its card's ordinal.
    pub card: usize,
    /// Names its lane.
    pub lane: [u64; 2],
}

impl Loose {
    /// Names no lane, so that the block is freed for nobody until a context-wide fence.
    pub const NO_LANE: [u64; 2] = [0, u64::MAX];
}

impl Engine {
    /// Allocates at least one byte on the current context's card. With no `rungs` it makes no call
    /// that can wait, and `None` means that the request needs one.
    pub fn allocate_loose(
        &self,
        bytes: u64,
        stream: Stream,
        rungs: Option<Rungs>,
        site: u32,
    ) -> Result<Option<Loose>, Error> {
        let (context, index) = self.current()?;
        let (card, key) = (self.card(index)?, StreamKey::loose(context, stream));
        let may_capture = self.options.sight == Sight::Blind || self.gate.is_capturing();
        let captured =
            may_capture && stream != Stream::LEGACY && self.driver.stream_is_capturing(stream)?;
        if captured {
            self.keep_private(stream)?;
        }
        let address = match rungs {
            Some(rungs) => {
                // Without hooks, this is all that the gate ever hears of the capture.
                let unseen = captured && self.options.sight == Sight::Blind;
                if unseen {
                    self.gate.close().into_capture(key, Some(context));
                }
                let address = self.climb(card, context, bytes, rungs, |card| {
                    Ok(Some((loose_lane(card, context, key), None)))
                });
                if unseen {
                    self.gate.end_capture(key);
                }
                Some(address.inspect(|&address| self.tag(address, site))?)
            }
            None => card
                .range
                .get()
                .filter(|_| (1..=card.total_bytes).contains(&bytes))
                .and_then(|range| {
                    let state = &mut *card.state.lock();
                    let lane = Some(state.lanes.route(key)?.lane);
                    Some(range.base() + state.pool.allocate_for(Request { bytes, lane }, site)?)
                }),
        };
        Ok(address.map(|address| Loose {
            address,
            card: index,
            lane: key.into(),
        }))
    }

    /// Frees a block. It makes no driver call.
    pub fn free_loose(&self, block: Loose) -> Result<(), Error> {
        let (card, offset) = self.owner_of(block.address)?;
        let state = &mut *card.state.lock();
        let lane = state
            .lanes
            .route(block.lane.into())
            .map_or(card.unordered, |route| route.lane);
        state
            .pool
            .free(offset, Some(lane))
            .map(drop)
            .ok_or(Error::NotLive(block.address))
    }

    /// A stream of the current context is, or is about to be, captured.
    pub fn keep_private(&self, stream: Stream) -> Result<(), Error> {
        let (context, index) = self.current()?;
        self.gate.note_capture();
        let (card, key) = (self.card(index)?, StreamKey::loose(context, stream));
        let twin = self
            .options
            .spill
            .map(|size| self.twin(card, size.of(card.total_bytes)));
        for card in std::iter::once(card).chain(twin) {
            let lane = loose_lane(card, context, key);
            card.with_pool(|pool| pool.set_private(lane.id, true));
        }
        Ok(())
    }

    /// Lets go of what captured streams keep on the current context's card. They stay private for
    /// what is freed later.
    pub fn release_private(&self) {
        let Ok((_, index)) = self.current() else {
            return;
        };
        for card in self.card_and_twin(index) {
            card.with_pool(|pool| pool.give_up_private(card.unordered));
        }
    }

    /// Whether any capture was ever seen.
    pub fn ever_captured(&self) -> bool {
        self.gate.ever_captured()
    }
}

fn loose_lane(card: &Card, context: Context, key: StreamKey) -> Arc<Lane> {
    let state = &mut *card.state.lock();
    state.lanes.get(key).unwrap_or_else(|| {
        let lane = Arc::new(Lane::loose(state.pool.add_lane(), context));
        state.lanes.insert(key, lane.clone());
        lane
    })
}
