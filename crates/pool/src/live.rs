//! The live and the cached blocks, in tables indexed by address, so that a look-up is one load.

use std::num::NonZeroU32;

use crate::zone::{self, ADDRESS_BITS, ALIGNMENT, LARGE, Layout, Span, Zone};
use crate::{ArenaId, cache};

/// A live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Where it starts.
    pub offset: u64,
    /// The size that was asked for.
    pub bytes: u64,
    /// The arena that it was allocated on. That id is not reused while the block lives.
    pub arena: Option<ArenaId>,
    /// The caller's id for the call site that allocated it, or [`NO_SITE`].
    pub site: u32,
}

/// The site of a block that has not been tagged, or of a small one whose site needs over 18 bits.
pub const NO_SITE: u32 = u32::MAX;

/// Leads to a cached block: one more than its slot in its zone's table.
pub(crate) type Link = NonZeroU32;

/// Marks the entry of a cached block. It is left in place when the block leaves the cache, since no
/// link leads to it then. An entry is live if it is not zero and lacks this bit.
const CACHED: u64 = 1 << 63;

// A small block's entry is one word. From the lowest bit up, a live one has its size, whether it is
// padded, its arena and its site. A cached one has its length in the first two fields, and then a link.
const PADDED: u64 = LARGE;
const ARENA_SHIFT: u32 = PADDED.ilog2() + 1;
const SITE_SHIFT: u32 = ARENA_SHIFT + 24;
const SMALL_NO_SITE: u32 = (CACHED >> SITE_SHIFT) as u32 - 1;
/// The arenas that such an entry can name.
pub(crate) const MAX_ARENAS: u32 = (1 << (SITE_SHIFT - ARENA_SHIFT)) - 1;

/// At most one large block starts in each `LARGE` bytes of addresses, which are its slot.
#[derive(Clone, Copy, Default)]
struct LargeEntry {
    /// The size, or a cached block's length, and then the offset within the slot.
    word: u64,
    site_or_link: u32,
    arena: u32,
}

#[inline]
fn is_live(entry: u64) -> bool {
    entry as i64 > 0
}

#[inline]
fn pack(arena: Option<ArenaId>) -> u32 {
    arena.map_or(0, |arena| arena.0 + 1)
}

#[inline]
fn unpack(arena: u32) -> Option<ArenaId> {
    arena.checked_sub(1).map(ArenaId)
}

#[repr(C)]
pub(crate) struct BlockTable {
    large_start: u64,
    /// An entry for each `ALIGNMENT` bytes of the small zone.
    small: Vec<u64>,
    large: Vec<LargeEntry>,
}

impl BlockTable {
    pub fn new(layout: Layout) -> Self {
        Self {
            large_start: layout.large_start,
            small: Vec::new(),
            large: Vec::new(),
        }
    }

    #[inline]
    pub fn zone_at(&self, offset: u64) -> Zone {
        match offset < self.large_start {
            true => Zone::Small,
            false => Zone::Large,
        }
    }

    #[inline]
    fn slot(&self, offset: u64, zone: Zone) -> usize {
        match zone {
            Zone::Small => (offset / ALIGNMENT) as usize,
            Zone::Large => ((offset - self.large_start) / LARGE) as usize,
        }
    }

    fn len(&self, zone: Zone) -> usize {
        [self.small.len(), self.large.len()][zone as usize]
    }

    /// Grows the tables to hold blocks that end at or before `end`.
    pub fn grow_to(&mut self, end: u64) {
        let zone = self.zone_at(end);
        let len = self.len(zone).max(self.slot(end, zone));
        match zone {
            Zone::Small => self.small.resize(len, 0),
            Zone::Large => self.large.resize(len, LargeEntry::default()),
        }
    }

    #[inline]
    fn large_span(&self, slot: usize, word: u64) -> Span {
        let within = (word & !CACHED) >> ADDRESS_BITS;
        let offset = self.large_start + slot as u64 * LARGE + within * ALIGNMENT;
        Span::new(offset, word % (1 << ADDRESS_BITS))
    }

    /// The live block in a slot, and how many bytes it takes up.
    #[inline(always)]
    fn get(&self, slot: usize, zone: Zone) -> Option<(Block, u64)> {
        if zone == Zone::Large {
            let entry = self.large.get(slot).filter(|entry| is_live(entry.word))?;
            let Span { offset, bytes } = self.large_span(slot, entry.word);
            let block = Block {
                offset,
                bytes,
                arena: unpack(entry.arena),
                site: entry.site_or_link,
            };
            return Some((block, zone::align_up(bytes)));
        }
        let entry = *self.small.get(slot).filter(|&&entry| is_live(entry))?;
        let site = (entry >> SITE_SHIFT) as u32;
        let block = Block {
            offset: slot as u64 * ALIGNMENT,
            bytes: entry % PADDED,
            arena: unpack((entry >> ARENA_SHIFT) as u32 & MAX_ARENAS),
            site: if site == SMALL_NO_SITE { NO_SITE } else { site },
        };
        Some(match entry & PADDED {
            0 => (block, zone::align_up(block.bytes)),
            _ => (block, cache::padded(block.bytes)),
        })
    }

    /// `length_bytes` is the block's size, aligned or padded.
    #[inline(always)]
    pub fn insert(&mut self, block: Block, length_bytes: u64, zone: Zone) {
        let slot = self.slot(block.offset, zone);
        match zone {
            Zone::Small => {
                self.small[slot] = block.bytes
                    | (u64::from(length_bytes - block.bytes >= ALIGNMENT) * PADDED)
                    | u64::from(pack(block.arena)) << ARENA_SHIFT
                    | u64::from(block.site.min(SMALL_NO_SITE)) << SITE_SHIFT;
            }
            Zone::Large => {
                self.large[slot] = LargeEntry {
                    word: large_word(Span::new(block.offset, block.bytes)),
                    site_or_link: block.site,
                    arena: pack(block.arena),
                };
            }
        }
    }

    /// The live block that starts at `offset`, and how many bytes it takes up.
    #[inline(always)]
    pub fn starting_at(&self, offset: u64, zone: Zone) -> Option<(Block, u64)> {
        (self.get(self.slot(offset, zone), zone)).filter(|(block, _)| block.offset == offset)
    }

    /// Turns a live block's entry into that of a cached one, which leads to `next`.
    #[inline(always)]
    pub fn link(&mut self, span: Span, zone: Zone, next: Option<Link>) -> Link {
        let (slot, next) = (self.slot(span.offset, zone), next.map_or(0, Link::get));
        match zone {
            Zone::Small => self.small[slot] = CACHED | span.bytes | u64::from(next) << ARENA_SHIFT,
            Zone::Large => {
                let entry = &mut self.large[slot];
                (entry.word, entry.site_or_link) = (CACHED | large_word(span), next);
            }
        }
        Link::MIN.saturating_add(slot as u32)
    }

    /// Removes a live block that no cache keeps.
    pub fn remove(&mut self, span: Span, zone: Zone) {
        self.link(span, zone, None);
    }

    /// A cached block, and the next in its list.
    #[inline(always)]
    pub fn cached(&self, link: Link, zone: Zone) -> (Span, Option<Link>) {
        let slot = link.get() as usize - 1;
        if zone == Zone::Large {
            let entry = self.large[slot];
            return (
                self.large_span(slot, entry.word),
                Link::new(entry.site_or_link),
            );
        }
        let entry = self.small[slot];
        let span = Span::new(slot as u64 * ALIGNMENT, entry % (1 << ARENA_SHIFT));
        (span, Link::new((entry >> ARENA_SHIFT) as u32))
    }

    pub fn containing(&self, offset: u64) -> Option<Block> {
        let zone = self.zone_at(offset);
        let reach = [(LARGE / ALIGNMENT) as usize, usize::MAX][zone as usize];
        let end = self.slot(offset, zone) + 1;
        let slots = (end.saturating_sub(reach)..end.min(self.len(zone))).rev();
        let mut blocks = slots.filter_map(|slot| Some(self.get(slot, zone)?.0));
        (blocks.find(|block| block.offset <= offset))
            .filter(|block| offset < block.offset + block.bytes)
    }

    /// How much of the live blocks, as asked for, lies in a mapped range that starts at a granule.
    pub fn live_bytes_in(&self, range: Span) -> u64 {
        let zone = self.zone_at(range.offset);
        let slots = self.slot(range.offset, zone)..self.slot(range.end(), zone);
        let earlier = (self.containing(range.offset)).filter(|it| it.offset < range.offset);
        let blocks = slots.filter_map(|slot| Some(self.get(slot, zone)?.0));
        let overlap = |block: Block| Span::new(block.offset, block.bytes).overlap_bytes(range);
        blocks.chain(earlier).map(overlap).sum()
    }

    pub fn scan(&self, scan: &mut Scan) -> bool {
        let Some(&zone) = Zone::BOTH.get(scan.table) else {
            return false;
        };
        let slots = scan.slot..self.len(zone).min(scan.slot + SCAN_SLOTS);
        scan.blocks.clear();
        (scan.blocks).extend((slots.clone()).filter_map(|slot| Some(self.get(slot, zone)?.0)));
        (scan.table, scan.slot) = match slots.end < self.len(zone) {
            true => (scan.table, slots.end),
            false => (scan.table + 1, 0),
        };
        true
    }
}

#[inline]
fn large_word(span: Span) -> u64 {
    span.bytes | (span.offset % LARGE / ALIGNMENT) << ADDRESS_BITS
}

/// How many table entries one step of a scan reads.
const SCAN_SLOTS: usize = 1024;

/// A place in a walk through the live blocks, between whose steps the pool may change.
pub struct Scan {
    table: usize,
    slot: usize,
    blocks: Vec<Block>,
}

impl Default for Scan {
    fn default() -> Self {
        // With room for any step, so that none allocates.
        Self {
            table: 0,
            slot: 0,
            blocks: Vec::with_capacity(SCAN_SLOTS),
        }
    }
}

impl Scan {
    /// The blocks that the last step found.
    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }
}
