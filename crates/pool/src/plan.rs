//! What to do when no free run fits a request: extend one by remapping wholly free pages from
//! elsewhere, and create pages only for what is still missing.
//!
//! The driver's time is proportional to the number of pages, which favours large pages. Each free
//! run strands about one page at its ends, which favours small ones. So the size of new pages rises
//! with the size of the pool, and falls with the number of its free runs.

use std::time::Duration;

use crate::extend::Extension;
use crate::free::Owner;
use crate::headroom::{BORROW_COST, PAGE_COST, PLAN_COST};
use crate::recency::Recency;
use crate::space::{Location, Page};
use crate::zone::{self, GRANULE, Span, Zone};
use crate::{ArenaId, Pool, Request};

/// No page is larger. With larger ones, freeing every other 64 MiB block could leave too few pages wholly free.
pub const MAX_PAGE_BYTES: u64 = 16 << 20;
/// New pages are sized so that each zone has at least this many, but are at least a granule.
const MIN_PAGES: [u64; 2] = [64, 48];
/// The large zone also has at least this many pages for each free run at its peak.
const MIN_PAGES_PER_RUN: u64 = 7;
/// Memory that was released comes back in larger pages, and at least this many.
const MIN_REGROWTH_PAGES: u64 = 4;
/// A page larger than the block is at most the zone divided by this, because blocks that share a
/// page strand more of it.
const SHARED_PAGE_DIVISOR: u64 = 128;
/// How many free pages to look through for one that is small enough for the small zone.
const PAGES_TRIED_FOR_SMALL: usize = 512;

/// The most that a plan maps past the end of its block.
pub(crate) const MAX_OVERSHOOT_BYTES: u64 = 5 * MAX_PAGE_BYTES;
/// After growing ahead of need, at most the pool divided by this is unused.
const GROW_AHEAD_DIVISOR: u64 = 64;

/// How freely a plan may take memory from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Growth {
    /// Hold a little extra memory to save driver calls.
    Ample,
    /// Memory is short: use every free page, and create no byte more than is needed.
    Least,
    /// The same, and free host pages will do too.
    Spilling,
}

/// Why no plan was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoPlan {
    /// It would create more than was allowed.
    OverBudget,
    /// No gap in the address range is long enough. Unmapping retired addresses may help.
    NoAddresses,
}

/// One page to map.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// Where it goes.
    pub to: Span,
    /// Where the page is mapped now, or `None` if it must be created.
    pub from: Option<u64>,
    /// What it is made of.
    pub location: Location,
}

/// Pages to map so that a request fits. The free memory that it uses is out of the pool until the
/// plan is given to [`Pool::commit`] or [`Pool::abort`]. Only one plan or release may be in
/// progress at a time.
#[derive(Debug)]
#[must_use]
pub struct Plan {
    request: Request,
    block: Span,
    /// The extended run and the slots together.
    window: Span,
    slots: Vec<Slot>,
    taken: Vec<(Span, Owner)>,
    /// Whether it creates pages where it could have moved some.
    uses_headroom: bool,
}

impl Plan {
    /// The pages to map. They are contiguous, and in order of address.
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// Puts the new pages on the host, but for `card_bytes` of them.
    pub fn spill_beyond(&mut self, card_bytes: u64) {
        let mut left = card_bytes / GRANULE * GRANULE;
        let divide = |slot: Slot| {
            let kept = slot.from.map_or(left.min(slot.to.bytes), |_| slot.to.bytes);
            left -= slot.from.map_or(kept, |_| 0);
            let (start, middle) = (slot.to.offset, slot.to.offset + kept);
            let parts = [
                (Span::between(start, middle), slot.location),
                (Span::between(middle, slot.to.end()), Location::Host),
            ];
            parts.map(|(to, location)| Slot {
                to,
                location,
                ..slot
            })
        };
        let slots = self.slots.iter().copied().flat_map(divide);
        self.slots = slots.filter(|slot| slot.to.bytes > 0).collect();
    }

    /// How much must be taken from the driver at `location`.
    pub fn new_bytes(&self, location: Location) -> u64 {
        self.slots
            .iter()
            .filter(|slot| slot.from.is_none() && slot.location == location)
            .map(|slot| slot.to.bytes)
            .sum()
    }
}

fn page_size(bytes: u64) -> u64 {
    (bytes / GRANULE * GRANULE).clamp(GRANULE, MAX_PAGE_BYTES)
}

impl Pool {
    /// Whether a request that [`Self::allocate`] has refused should get new pages without first
    /// polling other streams. True once streams have often had to reuse each other's memory.
    pub fn prefers_growth(&self, request: Request) -> bool {
        (self.headroom).has_earned(request.bytes.max(GRANULE), &self.usage)
    }

    /// Tells the pool the time, from any fixed start. Call it before a plan or a `note_` method, since
    /// the pool weighs what it spends on moving pages against the time that passes.
    pub fn set_time(&mut self, time: Duration) {
        self.headroom.set_time(time);
    }

    /// Reports that someone wants the pool's free memory. For a while it then holds no slack.
    pub fn note_shortage(&mut self) {
        self.headroom.note_shortage();
    }

    /// Reports that a request was served only after another stream's fence completed.
    pub fn note_borrow(&mut self) {
        self.headroom.note_cost(BORROW_COST, &self.usage);
    }

    /// Plans for a request that [`Self::allocate`] has just refused, creating at most
    /// `budget_bytes`.
    pub fn plan(
        &mut self,
        request: Request,
        growth: Growth,
        budget_bytes: u64,
    ) -> Result<Plan, NoPlan> {
        let bytes = zone::align_up(request.bytes);
        let zone = Zone::for_size(bytes);
        if let Some(arena) = request.arena {
            self.flush_arena(arena);
        }
        self.deactivate_idle_arenas(request.arena);
        let movable_by = request
            .arena
            .filter(|arena| !self.arenas[arena.index()].private);
        // The run to extend cannot give up its own pages. It is shorter than the block, so twice
        // the block leaves enough to move.
        let runs = Zone::BOTH
            .map(|zone| (self.free).runs_with_pages(zone, movable_by, 2 * bytes, &self.space));
        let free_page_bytes = (runs[zone as usize].iter())
            .map(|&run| self.space.whole_page_bytes(run))
            .sum();
        let extension = self
            .choose_extension(bytes, zone, movable_by, free_page_bytes)
            .ok_or(NoPlan::NoAddresses)?;
        self.peak_run_count =
            (self.peak_run_count).max(self.free.large_run_count(movable_by) as u64);

        let mut missing = bytes - extension.run.bytes;
        self.headroom.note_plan(self.usage.live_bytes + bytes);
        if growth != Growth::Ample {
            self.note_shortage();
        }
        let new_bytes = missing.max(GRANULE);
        let uses_headroom = (self.headroom.has_slack_for(new_bytes, &self.usage)
            && new_bytes + MAX_OVERSHOOT_BYTES <= budget_bytes)
            || (self.headroom.has_earned(new_bytes, &self.usage) && new_bytes <= budget_bytes);
        let mut pages: Vec<(u64, Option<u64>)> = Vec::new();
        for page in self.movable_pages(zone, growth, movable_by, runs, extension.run) {
            if missing == 0 || uses_headroom {
                break;
            }
            missing = missing.saturating_sub(page.bytes);
            pages.push((page.bytes, Some(page.offset)));
        }
        if missing > budget_bytes {
            return Err(NoPlan::OverBudget);
        }
        let new_pages = self.new_pages(bytes, missing, growth);
        if new_pages.iter().sum::<u64>() > budget_bytes {
            return Err(NoPlan::OverBudget);
        }
        pages.extend(new_pages.into_iter().map(|bytes| (bytes, None)));
        Ok(self.lay_out(request, extension, pages, uses_headroom))
    }

    /// Assigns each page an address beside the run, and takes the free memory that the plan uses
    /// out of the pool. Each of `pages` is a size, and the present offset unless the page is new.
    fn lay_out(
        &mut self,
        request: Request,
        extension: Extension,
        mut pages: Vec<(u64, Option<u64>)>,
        uses_headroom: bool,
    ) -> Plan {
        let bytes = zone::align_up(request.bytes);
        let added: u64 = pages.iter().map(|(bytes, _)| bytes).sum();
        let (window, block, mut offset) = if extension.upwards {
            (
                Span::new(extension.run.offset, extension.run.bytes + added),
                extension.run.offset,
                extension.run.end(),
            )
        } else {
            pages.reverse();
            let start = extension.run.offset - added;
            (
                Span::between(start, extension.run.end()),
                extension.run.end() - bytes,
                start,
            )
        };
        let mut taken = Vec::new();
        let mut keep = |span, owner| taken.push((span, owner));
        self.free.carve(extension.run, &self.space, &mut keep);
        let mut slots = Vec::with_capacity(pages.len());
        for (bytes, from) in pages {
            if let Some(from) = from {
                (self.free).carve(Span::new(from, bytes), &self.space, &mut keep);
            }
            slots.push(Slot {
                to: Span::new(offset, bytes),
                from,
                location: from.map_or(Location::Card, |from| self.location_of(from)),
            });
            offset += bytes;
        }
        Plan {
            request,
            block: Span::new(block, bytes),
            window,
            slots,
            taken,
            uses_headroom,
        }
    }

    /// Wholly free pages in the order in which to move them. Those of the shortest runs come first,
    /// because a short run is the least likely to fit a later request.
    fn movable_pages(
        &self,
        zone: Zone,
        growth: Growth,
        arena: Option<ArenaId>,
        [mut small, large]: [Vec<Span>; 2],
        kept: Span,
    ) -> impl Iterator<Item = Span> {
        let (mut max_page_bytes, mut max_pages) = (MAX_PAGE_BYTES, usize::MAX);
        match (growth, zone) {
            (Growth::Least | Growth::Spilling, _) => {}
            // A large page among a few small blocks would be mostly stranded.
            (Growth::Ample, Zone::Small) => {
                max_page_bytes = page_size(self.space.page_bytes(zone) / 4);
                max_pages = PAGES_TRIED_FOR_SMALL;
            }
            // Leave the small zone a few free pages, or it would soon have to move them back.
            (Growth::Ample, Zone::Large) => {
                let ranges = self.free.zone(Zone::Small);
                if ranges.bytes_of(None) + arena.map_or(0, |_| ranges.bytes_of(arena))
                    <= (self.space.held_bytes() / 1024).max(2 * GRANULE)
                {
                    small.clear();
                }
            }
        }
        let (own, other) = if zone == Zone::Small {
            (small, large)
        } else {
            (large, small)
        };
        let runs = own.into_iter().chain(other).filter(move |&run| run != kept);
        runs.flat_map(|run| self.space.pages_in(run))
            .take(max_pages)
            .filter(move |page| page.bytes <= max_page_bytes)
            .filter(move |page| {
                growth == Growth::Spilling || self.location_of(page.offset) == Location::Card
            })
    }

    /// How many bytes to map beyond the request. The driver's first call after a pause costs as
    /// much as five pages, so a pool with little unused memory grows in larger steps.
    fn ahead_bytes(&self, bytes: u64, missing: u64) -> u64 {
        let held = self.space.held_bytes() + missing;
        let unused =
            (self.usage.held_bytes + missing).saturating_sub(self.usage.live_bytes + bytes);
        (held / GROW_AHEAD_DIVISOR).saturating_sub(unused)
    }

    /// The sizes of the pages to create for the `missing` part of a block of `bytes`.
    fn new_pages(&self, bytes: u64, missing: u64, growth: Growth) -> Vec<u64> {
        if missing == 0 {
            return Vec::new();
        }
        let zone = Zone::for_size(bytes);
        let zone_bytes = self.space.page_bytes(zone) + missing;
        let runs = if zone == Zone::Large {
            self.peak_run_count
        } else {
            0
        };
        let pages = MIN_PAGES[zone as usize].max(MIN_PAGES_PER_RUN * runs);
        let size = page_size((zone_bytes / pages).min(bytes.max(zone_bytes / SHARED_PAGE_DIVISOR)));
        let (mut size, mut ahead_bytes) = (size, 0);
        if (growth, zone) == (Growth::Ample, Zone::Large) && !self.headroom.is_short() {
            let regrowth_bytes = self.headroom.regrowth_bytes(&self.usage);
            size = size.max(page_size(regrowth_bytes / MIN_REGROWTH_PAGES));
            ahead_bytes = (regrowth_bytes.saturating_sub(missing))
                .max(self.ahead_bytes(bytes, missing))
                .min(MAX_OVERSHOOT_BYTES - MAX_PAGE_BYTES);
        }
        let ahead = std::iter::repeat_n(size, (ahead_bytes / size) as usize);
        if bytes < size && growth == Growth::Ample {
            return ahead.chain([size]).collect();
        }
        // A page ends with the block, so that freeing the block frees all these pages.
        let granules = missing.div_ceil(GRANULE);
        let count = granules.div_ceil(size / GRANULE);
        (0..count)
            .map(|page| (granules + page) / count * GRANULE)
            .chain(ahead)
            .collect()
    }

    /// Reports that every slot of the plan is mapped. Returns the offset of the requested block.
    pub fn commit(&mut self, plan: Plan) -> u64 {
        if plan.uses_headroom {
            self.headroom.spend(plan.new_bytes(Location::Card));
        } else if plan.slots.iter().all(|slot| slot.from.is_some()) {
            let cost = PLAN_COST + PAGE_COST * plan.slots.len() as u32;
            self.headroom.note_cost(cost, &self.usage);
        }
        // Until calls name blocks, the order of allocation is all that is known.
        self.named_time += 1;
        for slot in &plan.slots {
            if let Some(from) = slot.from {
                let old = Span::new(from, slot.to.bytes);
                self.space.remove_page(old);
                self.space.retire(old);
            }
            self.space.set_mapped(slot.to, self.now);
            self.space.add_page(Page {
                span: slot.to,
                location: slot.location,
                recency: Recency::new(self.named_time),
            });
        }
        self.blocks.grow_to(plan.window.end());
        // Queued work may still use a moved page through its old address. So if any of the memory
        // was pending, what the block leaves over is pending too.
        let pending = plan.taken.iter().find_map(|(_, owner)| owner.arena());
        let owner = self.owner(pending);
        for rest in plan.window.without(plan.block) {
            self.free.insert(rest, owner, &self.space);
        }
        let zone = self.layout.zone_at(plan.block.offset);
        self.insert_live(plan.block, zone, plan.request, crate::NO_SITE);
        self.update_held();
        plan.block.offset
    }

    /// Reports that the plan failed, and that its pages are where they were. `still_mapped` lists
    /// the slots that were mapped and could not be unmapped again.
    pub fn abort(&mut self, plan: Plan, still_mapped: &[Span]) {
        for (span, owner) in plan.taken {
            // A fence that completed meanwhile has missed this range, so it waits for the next.
            let owner = self.owner(owner.arena());
            self.free.insert(span, owner, &self.space);
        }
        for &span in still_mapped {
            self.space.set_mapped(span, self.now);
            self.space.retire(span);
        }
    }
}
