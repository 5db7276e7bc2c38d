//! A pooled block, as callers see it: by address, where the pool knows only offsets.

use ebbtide_pool::LaneId;

use crate::card::Card;
use crate::{Engine, Error};

/// A pooled block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its card's ordinal.
    pub card: usize,
    /// Where it starts.
    pub address: u64,
    /// The size that was asked for.
    pub bytes: u64,
    /// Whether it was allocated on a stream.
    pub ordered: bool,
    /// Who asked, or [`crate::NO_SITE`].
    pub site: u32,
}

impl Block {
    #[inline]
    pub(crate) fn on(card: &Card, address: u64, block: ebbtide_pool::Block) -> Self {
        Self {
            card: card.index(),
            address,
            bytes: block.bytes,
            ordered: block.ordered,
            site: block.site,
        }
    }
}

impl Engine {
    /// The live block that contains `address`.
    pub fn block_at(&self, address: u64) -> Option<Block> {
        let (card, offset) = self.owner_of(address).ok()?;
        let block = card.with_pool(|pool| pool.block_at(offset))?;
        Some(Block::on(card, address - (offset - block.offset), block))
    }
}

/// Frees a block in `lane`'s order, or with no lane if the GPU is known to be done with it.
pub(crate) fn free_on(
    card: &Card,
    address: u64,
    offset: u64,
    lane: Option<LaneId>,
) -> Result<Block, Error> {
    let block = card.with_pool(|pool| pool.free(offset, lane));
    freed(card, address, block)
}

/// What a free answers, given what the pool did.
#[inline]
pub(crate) fn freed(
    card: &Card,
    address: u64,
    block: Option<ebbtide_pool::Block>,
) -> Result<Block, Error> {
    let block = block.ok_or(Error::NotLive(address))?;
    Ok(Block::on(card, address, block))
}
