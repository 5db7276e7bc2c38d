//! The live blocks, in tables indexed by address: a look-up is one load however many there are.

use crate::zone::{ADDRESS_BITS, ALIGNMENT, LARGE, Layout, Zone};

/// A live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Where it starts.
    pub offset: u64,
    /// The size that was asked for.
    pub bytes: u64,
    /// Whether it was asked for on a lane.
    pub ordered: bool,
}

const SMALL_SIZE_BITS: u32 = LARGE.ilog2();
const LARGE_START_SHIFT: u32 = ADDRESS_BITS + 1;

/// An entry of zero means that no block starts in its slot.
pub(crate) struct LiveTable {
    layout: Layout,
    /// A slot for each `ALIGNMENT` bytes: the size, then `ordered`.
    small: Vec<u32>,
    /// A slot for each `LARGE` bytes, in which at most one large block can start: the size, `ordered`,
    /// then where in the slot it starts.
    large: Vec<u64>,
}

impl LiveTable {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            small: Vec::new(),
            large: Vec::new(),
        }
    }

    /// Makes room for blocks that start before `end`.
    pub fn cover(&mut self, end: u64) {
        match self.layout.zone_at(end) {
            Zone::Small => self
                .small
                .resize(self.small.len().max((end / ALIGNMENT) as usize), 0),
            Zone::Large => self
                .large
                .resize(self.large.len().max(self.large_slot(end)), 0),
        }
    }

    #[inline]
    fn large_slot(&self, offset: u64) -> usize {
        ((offset - self.layout.large_start) / LARGE) as usize
    }

    #[inline]
    fn small_block(&self, slot: usize) -> Option<Block> {
        let entry = *self.small.get(slot).filter(|&&entry| entry != 0)?;
        Some(Block {
            offset: slot as u64 * ALIGNMENT,
            bytes: u64::from(entry) % LARGE,
            ordered: entry >> SMALL_SIZE_BITS != 0,
        })
    }

    #[inline]
    fn large_block(&self, slot: usize) -> Option<Block> {
        let entry = *self.large.get(slot).filter(|&&entry| entry != 0)?;
        Some(Block {
            offset: self.layout.large_start
                + slot as u64 * LARGE
                + (entry >> LARGE_START_SHIFT) * ALIGNMENT,
            bytes: entry % (1 << ADDRESS_BITS),
            ordered: entry >> ADDRESS_BITS & 1 != 0,
        })
    }

    #[inline]
    pub fn insert(
        &mut self,
        Block {
            offset,
            bytes,
            ordered,
        }: Block,
    ) {
        match self.layout.zone_at(offset) {
            Zone::Small => {
                self.small[(offset / ALIGNMENT) as usize] =
                    bytes as u32 | u32::from(ordered) << SMALL_SIZE_BITS
            }
            Zone::Large => {
                let (slot, start) = (self.large_slot(offset), offset % LARGE / ALIGNMENT);
                self.large[slot] =
                    bytes | u64::from(ordered) << ADDRESS_BITS | start << LARGE_START_SHIFT;
            }
        }
    }

    #[inline]
    pub fn remove(&mut self, offset: u64) -> Option<Block> {
        match self.layout.zone_at(offset) {
            Zone::Small => {
                let slot = (offset / ALIGNMENT) as usize;
                let block = self
                    .small_block(slot)
                    .filter(|block| block.offset == offset)?;
                self.small[slot] = 0;
                Some(block)
            }
            Zone::Large => {
                let slot = self.large_slot(offset);
                let block = self
                    .large_block(slot)
                    .filter(|block| block.offset == offset)?;
                self.large[slot] = 0;
                Some(block)
            }
        }
    }

    pub fn containing(&self, offset: u64) -> Option<Block> {
        let nearest = match self.layout.zone_at(offset) {
            Zone::Small => {
                let slots = (0..=(offset / ALIGNMENT) as usize).rev();
                slots
                    .take((LARGE / ALIGNMENT) as usize)
                    .find_map(|slot| self.small_block(slot))
            }
            Zone::Large => {
                let slots = (0..self.large.len().min(self.large_slot(offset) + 1)).rev();
                slots
                    .filter_map(|slot| self.large_block(slot))
                    .find(|block| block.offset <= offset)
            }
        };
        nearest.filter(|block| offset < block.offset + block.bytes)
    }

    pub fn iter(&self) -> impl Iterator<Item = Block> {
        let small = (0..self.small.len()).filter_map(|slot| self.small_block(slot));
        small.chain((0..self.large.len()).filter_map(|slot| self.large_block(slot)))
    }
}
