//! Counts a card's live blocks by who allocated them: the pool's, the driver's and those inside
//! PyTorch's cache.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ebbtide_ledger::account::Figures;
use ebbtide_manager::{Card, GRANULE, NO_SITE, Ordering};
use ebbtide_sites::SiteId;
use foldhash::{HashMap, HashSet};

use super::estimate::share_out_unsampled;
use crate::frameworks::torch;
use crate::state::State;
use crate::tracking::{Found, Source};

const OPEN_ELSEWHERE: &str = "freed, but still open in another process";
const HELD_BACK: &str = "freed, but another stream may still use it";
/// How many of the largest blocks an account lists.
const LISTED_BLOCKS: usize = 4096;

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub live_bytes: u64,
    pub spilled_bytes: u64,
    pub blocks: u64,
}

/// One of the largest blocks. They are ordered by size.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listed {
    pub bytes: u64,
    pub address: u64,
    pub site: SiteId,
    pub spilled_bytes: u64,
}

#[derive(Default)]
pub struct Snapshot {
    pub sites: HashMap<SiteId, Totals>,
    largest: BinaryHeap<Reverse<Listed>>,
    /// What is free inside PyTorch's segments.
    pub torch: Figures,
    /// What the driver has added to `cuMemAlloc`'s blocks, since it takes whole granules.
    pub rounding_bytes: u64,
    /// What rounds pooled tensors up. It counts as theirs, or a leak of scalars would look harmless.
    pub padding_bytes: u64,
}

/// The blocks that the driver serves, and the pool's that no stream orders.
pub fn each_block(state: &State, card: &Card) -> Vec<Found> {
    gather(state, card, &mut Snapshot::default())
}

/// Says how much of a block, by address and size, is on the host.
fn spilled_in(card: &Card) -> impl Fn(u64, u64) -> u64 {
    let has_spilled = card.usage().host_bytes > 0;
    move |address, bytes| match has_spilled {
        true => card.spilled_bytes_in(address..address + bytes),
        false => 0,
    }
}

/// Counts the pool's stream-ordered blocks, of which there may be millions, and returns the others.
fn gather(state: &State, card: &Card, snapshot: &mut Snapshot) -> Vec<Found> {
    let mut found = state.blocks.forwarded_on(card.device().index());
    found.extend(state.pages.on(card.device().index()));
    let held_back = torch::waiting_on(card.device().index());
    let spilled_in = spilled_in(card);
    card.each_block(|mut block| {
        if state.engine.cards().exports().is_freed(block.address) {
            block.site = ebbtide_sites::with_purpose(block.site, OPEN_ELSEWHERE);
        } else if held_back.contains_key(&block.address) {
            block.site = ebbtide_sites::with_purpose(block.site, HELD_BACK);
        }
        let mut spilled = spilled_in(block.address, block.bytes);
        if let Some(Ordering::Tensor(_)) = block.ordering {
            let asked_bytes = block.bytes;
            block.bytes = torch::rounded(asked_bytes);
            match spilled == asked_bytes {
                true => spilled = block.bytes,
                false => snapshot.padding_bytes += block.bytes - asked_bytes,
            }
        }
        if block.ordered {
            snapshot.count(block.address, block.bytes, block.site, spilled);
        } else {
            found.push(Found {
                name: block.address,
                address: block.address,
                bytes: block.bytes,
                site: block.site,
                synchronous: true,
                source: Source::Pool,
            });
        }
    });
    found
}

impl Snapshot {
    pub fn take(state: &State, card: &Card) -> Self {
        let mut snapshot = Self::default();
        let found = gather(state, card, &mut snapshot);
        snapshot.rounding_bytes = rounding_bytes(&found);
        let (mut segments, mut verdicts) = (Vec::new(), HashMap::default());
        let spilled_in = spilled_in(card);
        for block in found {
            let is_segment = || block.site != NO_SITE && torch::is_segment(block.site);
            if block.synchronous && *verdicts.entry(block.site).or_insert_with(is_segment) {
                segments.push(block);
            } else {
                snapshot.count(
                    block.address,
                    block.bytes,
                    block.site,
                    spilled_in(block.address, block.bytes),
                );
            }
        }
        snapshot.look_inside(segments, card);
        share_out_unsampled(&mut snapshot.sites);
        snapshot
    }

    fn add(&mut self, bytes: u64, site: SiteId, spilled_bytes: u64) {
        let totals = self.sites.entry(site).or_default();
        totals.blocks += 1;
        totals.spilled_bytes += spilled_bytes;
        totals.live_bytes += bytes - spilled_bytes;
    }

    fn count(&mut self, address: u64, bytes: u64, site: SiteId, spilled_bytes: u64) {
        self.add(bytes, site, spilled_bytes);
        let entry = Reverse(Listed {
            bytes,
            address,
            site,
            spilled_bytes,
        });
        if self.largest.len() < LISTED_BLOCKS {
            self.largest.push(entry);
        } else if let Some(mut least) = self
            .largest
            .peek_mut()
            .filter(|least| least.0.bytes < bytes)
        {
            *least = entry;
        }
    }

    /// With expandable segments a segment is a page, and a block may lie across several.
    fn look_inside(&mut self, mut segments: Vec<Found>, card: &Card) {
        segments.sort_unstable_by_key(|segment| segment.address);
        let spilled_in = spilled_in(card);
        // For each segment, what its blocks take up, and how much of that is on the host.
        let mut used = vec![(0, 0); segments.len()];
        for (address, block) in torch::blocks(card.device().index()) {
            let first = segments.partition_point(|each| each.address + each.bytes <= address);
            let end = address + block.bytes;
            let under = segments[first..]
                .iter()
                .take_while(|each| each.address < end);
            let (mut covered, mut spilled) = (0, 0);
            for (segment, used) in under.zip(&mut used[first..]) {
                let start = address.max(segment.address);
                let bytes = end.min(segment.address + segment.bytes) - start;
                let spilled_bytes = spilled_in(start, bytes);
                *used = (used.0 + bytes, used.1 + spilled_bytes);
                (covered, spilled) = (covered + bytes, spilled + spilled_bytes);
            }
            // What lies on no segment came after they were listed, or went with its context.
            if covered > 0 {
                self.count(address, covered, block.site, spilled);
            }
        }
        for (segment, (used, used_on_host)) in segments.iter().zip(used) {
            let free_bytes = segment.bytes.saturating_sub(used);
            let on_host = spilled_in(segment.address, segment.bytes).saturating_sub(used_on_host);
            let on_host = on_host.min(free_bytes);
            let pool = torch::private_pool_in(segment.address..segment.address + segment.bytes);
            if let Some(pool) = pool.filter(|_| free_bytes > 0) {
                // No array leads to this memory, so it is not among the listed blocks.
                let site = ebbtide_sites::with_purpose(segment.site, pool.purpose());
                self.add(free_bytes, site, on_host);
                continue;
            }
            self.torch.spilled_bytes += on_host;
            match used {
                0 => self.torch.cached_bytes += free_bytes - on_host,
                _ => self.torch.stranded_bytes += free_bytes - on_host,
            }
        }
    }

    /// Largest first. Those whose site has been shared out among others are left out.
    pub fn largest(&self) -> impl Iterator<Item = Listed> {
        let sorted = self.largest.clone().into_sorted_vec();
        let blocks = sorted.into_iter().map(|Reverse(block)| block);
        blocks.filter(|block| self.sites.contains_key(&block.site))
    }
}

/// Small blocks share granules, so each granule that a block touches counts once.
fn rounding_bytes(found: &[Found]) -> u64 {
    let from_driver = |block: &&Found| {
        block.synchronous && block.source == Source::Driver && block.name == block.address
    };
    let (mut ends, mut taken, mut asked) = (HashSet::default(), 0, 0);
    for block in found.iter().filter(from_driver) {
        let (first, last) = (
            block.address / GRANULE,
            (block.address + block.bytes - 1) / GRANULE,
        );
        ends.extend([first, last]);
        taken += (last - first).saturating_sub(1) * GRANULE;
        asked += block.bytes;
    }
    (taken + ends.len() as u64 * GRANULE).saturating_sub(asked)
}
