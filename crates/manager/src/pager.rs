//! Carries out the pool's plans and releases. Whoever holds the pager is the only one to change what
//! is mapped, so a request never fails for want of pages that another thread has in hand.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use ebbtide_cuda::sys::CUdevice;
use ebbtide_cuda::{Error as DriverError, Page, Reservation};
use ebbtide_pool::{Growth, Mark, NoPlan, Plan, Request, Span};

use crate::card::{Backing, Card};
use crate::sync::MutexGuard;

/// How many pages to unmap or release before letting a waiting request have the pager.
const BATCH: usize = 8;
/// Above this, ask what is free first, so that a hopeless request does not fill the card for a moment.
const ASK_FIRST_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(crate) struct Pager {
    /// By the offset at which blocks use them.
    pages: HashMap<u64, Page>,
    /// Unmapped pages that the driver would not take back.
    unreleased: Vec<Page>,
}

/// Why the pool did not grow.
pub(crate) enum Refusal {
    /// The card, the limit or the addresses ran out.
    Short {
        /// Whether, at that very moment, a fence could have made more available.
        hopeful: bool,
    },
    Driver(DriverError),
}

impl Card {
    fn counted<T>(&self, result: T) -> T {
        self.driver_calls.fetch_add(1, Ordering::Relaxed);
        result
    }

    /// Unmaps and releases what is fenced and has been unused since the mark, for as long as
    /// `go_on` says and at least `keep_bytes` stay reserved. Returns how much went back to the driver.
    pub(crate) fn release(
        &self,
        unused_since: Mark,
        keep_bytes: u64,
        go_on: impl Fn() -> bool,
    ) -> u64 {
        let Some(range) = self.range.get() else {
            return 0;
        };
        let mut released_bytes = 0;
        while go_on() {
            let mut pager = self.pager.lock();
            pager.retry_releases(self);
            // A page's memory returns only when its old addresses are unmapped too, so they go first.
            let progress = match pager.unmap_retired(self, range, BATCH) {
                Ok(0) => {
                    pager.release_pages(self, range, unused_since, keep_bytes, &mut released_bytes)
                }
                unmapped => unmapped.is_ok(),
            };
            if !progress {
                break;
            }
            MutexGuard::unlock_fair(pager);
        }
        released_bytes
    }

    /// Lets another card read and write the pool, now and as it grows.
    pub(crate) fn allow(&self, peer: CUdevice) -> Result<(), DriverError> {
        let pager = self.pager.lock();
        if self.state.lock().devices_with_access.contains(&peer) {
            return Ok(());
        }
        if let Some(range) = self.range.get() {
            for (&offset, page) in &pager.pages {
                self.counted(range.allow(offset, page.bytes(), &[peer]))?;
            }
        }
        self.state.lock().devices_with_access.push(peer);
        Ok(())
    }
}

impl Pager {
    pub fn owes_releases(&self) -> bool {
        !self.unreleased.is_empty()
    }

    /// Serves a request, mapping pages if need be.
    pub fn serve(
        &mut self,
        card: &Card,
        range: &Reservation,
        request: Request,
        growth: Growth,
    ) -> Result<u64, Refusal> {
        self.retry_releases(card);
        let (budget_bytes, _) = card.room();
        let (plan, hopeful, devices) = {
            let state = &mut *card.state.lock();
            let pool = &mut state.pool;
            if let Some(offset) = pool.allocate(request) {
                return Ok(offset);
            }

            let hopeful = pool.has_pending_besides(request.lane);
            match pool.plan(request, growth, budget_bytes) {
                Ok(plan) => (plan, hopeful, state.devices_with_access.clone()),
                Err(NoPlan::OverBudget) => return Err(Refusal::Short { hopeful }),
                Err(NoPlan::NoAddresses) => {
                    return Err(Refusal::Short {
                        hopeful: hopeful || pool.has_retired(),
                    });
                }
            }
        };
        let new_bytes = plan.new_bytes();
        let hopeless =
            new_bytes > ASK_FIRST_BYTES && card.free_bytes().is_some_and(|free| free < new_bytes);
        let Some(claim) = (!hopeless).then(|| card.claim(new_bytes)).flatten() else {
            card.with_pool(|pool| pool.abort(plan, &[]));
            return Err(Refusal::Short { hopeful });
        };

        let (mut created, mut mapped) = (Vec::new(), Vec::new());
        match self.carry_out(card, range, &plan, &devices, &mut created, &mut mapped) {
            Ok(()) => {
                let mut created = created.into_iter();
                for slot in plan.slots() {
                    let page = slot
                        .from
                        .map_or_else(|| created.next(), |from| self.pages.remove(&from));
                    self.pages
                        .insert(slot.to.offset, page.expect("each slot has a page"));
                }
                Ok(card.with_pool(|pool| pool.commit(plan)))
            }
            Err(error) => {
                // Nobody has seen the new addresses, so they need no fence.
                mapped.retain(|span| card.counted(range.unmap(span.offset, span.bytes)).is_err());
                self.unreleased.extend(created);
                self.retry_releases(card);
                card.with_pool(|pool| pool.abort(plan, &mapped));
                drop(claim);
                card.recount();
                Err(if error.is_out_of_memory() {
                    Refusal::Short { hopeful }
                } else {
                    Refusal::Driver(error)
                })
            }
        }
    }

    /// On failure, `created` and `mapped` say what there is to undo.
    fn carry_out(
        &self,
        card: &Card,
        range: &Reservation,
        plan: &Plan,
        devices: &[CUdevice],
        created: &mut Vec<Page>,
        mapped: &mut Vec<Span>,
    ) -> Result<(), DriverError> {
        for slot in plan.slots().iter().filter(|slot| slot.from.is_none()) {
            created.push(card.counted(match card.backing {
                Backing::Device { rdma } => {
                    Page::new(card.driver, card.device, slot.to.bytes, rdma)
                }
                Backing::Host => Page::on_host(card.driver, card.device, slot.to.bytes),
            })?);
        }
        let mut created = created.iter();
        for slot in plan.slots() {
            let page = slot
                .from
                .map_or_else(|| created.next(), |from| self.pages.get(&from));
            card.counted(range.map(slot.to.offset, page.expect("each slot has a page")))?;
            mapped.push(slot.to);
        }
        card.counted(range.allow(
            mapped[0].offset,
            mapped.iter().map(|span| span.bytes).sum(),
            devices,
        ))
    }

    /// Unmaps at most `count` old addresses of moved pages, and says how many.
    pub fn unmap_retired(
        &mut self,
        card: &Card,
        range: &Reservation,
        count: usize,
    ) -> Result<usize, DriverError> {
        let spans: Vec<Span> = card.with_pool(|pool| pool.unmappable().take(count).collect());
        for &span in &spans {
            card.counted(range.unmap(span.offset, span.bytes))?;
            card.with_pool(|pool| pool.unmapped(span));
        }
        Ok(spans.len())
    }

    /// Releases one batch, and says whether another is worth trying.
    fn release_pages(
        &mut self,
        card: &Card,
        range: &Reservation,
        unused_since: Mark,
        keep_bytes: u64,
        released_bytes: &mut u64,
    ) -> bool {
        let spans = card.with_pool(|pool| pool.take_idle_pages(unused_since, BATCH));
        let mut more = !spans.is_empty();
        for span in spans {
            let spare = card.usage().reserved_bytes() - span.bytes >= keep_bytes;
            if spare && card.counted(range.unmap(span.offset, span.bytes)).is_ok() {
                self.unreleased.extend(self.pages.remove(&span.offset));
                self.retry_releases(card);
                card.with_pool(|pool| pool.released(span));
                *released_bytes += span.bytes;
            } else {
                card.with_pool(|pool| pool.kept(span));
                more = false;
            }
        }
        more
    }

    fn retry_releases(&mut self, card: &Card) {
        let pages = std::mem::take(&mut self.unreleased);
        self.unreleased.extend(
            pages
                .into_iter()
                .filter_map(|page| card.counted(page.release()).err()),
        );
    }
}
