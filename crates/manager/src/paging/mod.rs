//! A card's pages, on the card and on the host. It carries out the pool's plans and releases.
//!
//! Every change is made under the budget's lock, so a request never fails for want of pages that
//! another thread has in hand.

mod host;
mod remap;
mod source;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ebbtide_cuda::sys::{CUDA_ERROR_OUT_OF_MEMORY, CUdevice};
use ebbtide_cuda::{Error as DriverError, Page, Reservation};
use ebbtide_pool::{Epoch, GRANULE, Growth, Location, NoPlan, Plan, Request, Span};

pub(crate) use self::host::HostAllowance;
use self::host::{HostPages, Stay};
pub(crate) use self::remap::{Moved, Remapper};
use self::source::PageSource;
use crate::device::Device;
use crate::limits::{Budget, Locked};
use crate::streams::Heap;
use crate::sync::{Mutex, thread};

/// How many pages to unmap or release before letting a waiting request have the lock.
const BATCH: usize = 8;
/// Above this, ask what is free first, so that a hopeless request does not fill the card for a moment.
const ASK_FIRST_BYTES: u64 = 256 << 20;
/// How often a call is tried whose failure would cost memory.
const TRIES: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Why a heap did not grow.
pub(crate) enum Refusal {
    /// The card, a limit or the spill allowance ran out.
    Memory {
        /// Whether, at that very moment, a fence could have freed more.
        pending: bool,
    },
    /// No stretch of unmapped addresses was long enough.
    Addresses {
        pending: bool,
    },
    /// The process may have no more addresses. A page that moves needs two for a time.
    AddressLimit,
    Driver(DriverError),
}

struct State {
    /// By the address at which blocks use them. A retired host page stays until it is unmapped.
    pages: BTreeMap<u64, (Page, Location)>,
    card: PageSource,
    host: HostPages,
    /// Unmapped pages that the driver would not take back.
    unreleased: Vec<Page>,
    /// This card and its peers.
    devices_with_access: Vec<CUdevice>,
}

impl State {
    fn source(&mut self, location: Location) -> &mut PageSource {
        match location {
            Location::Card => &mut self.card,
            Location::Host => &mut self.host.source,
        }
    }
}

fn retry<T>(
    tries: u32,
    mut call: impl FnMut() -> Result<T, DriverError>,
) -> Result<T, DriverError> {
    (1..tries).fold(call(), |outcome, _| {
        outcome.or_else(|_| {
            thread::sleep(RETRY_PAUSE);
            call()
        })
    })
}

pub(crate) struct PageTable {
    device: Arc<Device>,
    budget: Arc<Budget>,
    state: Mutex<State>,
    driver_calls: AtomicU64,
}

impl PageTable {
    pub fn new(device: Arc<Device>, budget: Arc<Budget>, allowance: Arc<HostAllowance>) -> Self {
        Self {
            state: Mutex::new(State {
                pages: BTreeMap::new(),
                card: PageSource::new(device.clone(), Location::Card),
                host: HostPages::new(device.clone(), allowance),
                unreleased: Vec::new(),
                devices_with_access: vec![device.handle()],
            }),
            device,
            budget,
            driver_calls: AtomicU64::new(0),
        }
    }

    /// Calls that have created, mapped, given access to, unmapped or released a page.
    pub fn driver_calls(&self) -> u64 {
        self.driver_calls.load(Ordering::Relaxed)
    }

    fn counted<T>(&self, result: T) -> T {
        self.driver_calls.fetch_add(1, Ordering::Relaxed);
        result
    }

    pub fn owes_releases(&self) -> bool {
        !self.state.lock().unreleased.is_empty()
    }

    pub fn is_accessible_from(&self, device: CUdevice) -> bool {
        self.state.lock().devices_with_access.contains(&device)
    }

    pub fn devices_with_access(&self) -> Vec<CUdevice> {
        self.state.lock().devices_with_access.clone()
    }

    /// Whether the pages at `location` can go to other processes.
    pub fn is_exportable(&self, location: Location) -> bool {
        self.state.lock().source(location).features.exportable
    }

    /// Returns once no page is in the middle of a move.
    pub fn wait_for_moves(&self) {
        drop(self.state.lock());
    }

    /// How much more could go to the host after a fence, while blocks have `host_bytes` there.
    pub fn host_room_bytes(&self, host_bytes: u64) -> u64 {
        let host = &mut self.state.lock().host;
        host.begin_batch();
        host.unused_bytes() + host.taken_bytes().saturating_sub(host_bytes)
    }

    /// Releases the cached host pages, for as long as `go_on` says.
    pub fn release_host_cache(&self, go_on: impl Fn() -> bool) {
        while go_on() && self.state.lock().host.release_one() {}
    }

    /// Gives `action` the pages under a range of addresses, each with its address, in order.
    pub fn with_pages<T>(&self, range: Range<u64>, action: impl FnOnce(&[(u64, &Page)]) -> T) -> T {
        let state = self.state.lock();
        let downwards = state
            .pages
            .range(..range.end)
            .rev()
            .map(|(&at, (page, _))| (at, page));
        let mut pages: Vec<_> = downwards
            .take_while(|(at, page)| at + page.bytes() > range.start)
            .collect();
        pages.reverse();
        action(&pages)
    }

    /// Lets another card read and write every page, now and later.
    pub fn allow(&self, peer: CUdevice, heap: &Heap) -> Result<(), DriverError> {
        let state = &mut *self.state.lock();
        if !state.devices_with_access.contains(&peer) {
            if let Some(range) = heap.range() {
                for (&address, (page, _)) in &state.pages {
                    self.counted(range.allow(address - range.base(), page.bytes(), &[peer]))?;
                }
            }
            state.devices_with_access.push(peer);
        }
        Ok(())
    }

    /// Places a request, taking at most `card_bytes` of the card, and returns its offset.
    pub fn serve(
        &self,
        locked: &Locked<'_>,
        (heap, range): (&Heap, &Reservation),
        request: Request,
        growth: Growth,
        card_bytes: impl FnOnce() -> u64,
    ) -> Result<u64, Refusal> {
        let state = &mut *self.state.lock();
        self.retry_releases(state);
        let (card_bytes, spills) = (card_bytes(), growth == Growth::Spilling);
        let place =
            |state: &mut _| self.place(state, locked, (heap, range), (request, growth), card_bytes);
        let placed = place(state);
        let has_changed = matches!(placed, Err(Refusal::Driver(_)))
            && (state.card.drop_failing_features()
                || (spills && state.host.source.drop_failing_features()));
        if has_changed { place(state) } else { placed }
    }

    fn place(
        &self,
        state: &mut State,
        locked: &Locked<'_>,
        (heap, range): (&Heap, &Reservation),
        (request, growth): (Request, Growth),
        card_bytes: u64,
    ) -> Result<u64, Refusal> {
        let spills = growth == Growth::Spilling;
        state.host.begin_batch();
        let room_bytes = match spills {
            true => {
                let host_bytes = state.host.unused_bytes() + state.host.cached_bytes();
                card_bytes / GRANULE * GRANULE + host_bytes
            }
            false => card_bytes,
        };
        let planned = heap.with_timed_pool(|pool| {
            spills.then(|| pool.prepare_to_spill(request.arena));
            if let Some(offset) = pool.allocate(request) {
                return Err(Ok(offset));
            }
            // Other streams' retired host pages count against the allowance until a fence.
            let pending = pool.has_pending_besides(request.arena) || (spills && pool.has_retired());
            match pool.plan(request, growth, room_bytes) {
                Ok(plan) => Ok((plan, pending)),
                Err(NoPlan::OverBudget) => Err(Err(Refusal::Memory { pending })),
                Err(NoPlan::NoAddresses) => Err(Err(Refusal::Addresses {
                    pending: pending || pool.has_retired(),
                })),
            }
        });
        let (mut plan, pending) = match planned {
            Ok(planned) => planned,
            Err(outcome) => return outcome,
        };
        if spills {
            plan.spill_beyond(card_bytes);
        }
        let card_bytes = plan.new_bytes(Location::Card);
        let hopeless = card_bytes > ASK_FIRST_BYTES
            && (self.device.free_bytes()).is_some_and(|free| free < card_bytes);
        let Some(claim) = (!hopeless).then(|| self.budget.claim(card_bytes)).flatten() else {
            heap.with_pool(|pool| pool.abort(plan, &[]));
            return Err(Refusal::Memory { pending });
        };

        if let Err(refusal) = claim_addresses(range, &plan) {
            heap.with_pool(|pool| pool.abort(plan, &[]));
            drop(claim);
            locked.recount();
            return Err(refusal);
        }

        let (mut created, mut mapped) = (Vec::new(), Vec::new());
        let done = (self.create(&plan, state, &mut created))
            .and_then(|()| self.map(state, range, &plan, &created, &mut mapped));
        let Err(error) = done else {
            let mut created = created.into_iter();
            for slot in plan.slots() {
                let moved = |from| state.pages.remove(&(range.base() + from));
                let page = slot.from.map_or_else(|| created.next(), moved);
                let page = page.expect("each slot has a page");
                state.pages.insert(range.base() + slot.to.offset, page);
            }
            return Ok(heap.with_pool(|pool| pool.commit(plan)));
        };
        (plan.slots()[mapped.len()..].iter()).for_each(|slot| range.unclaim(slot.to.offset));
        // Nobody has seen the new addresses, so they need no fence.
        mapped.retain(|span| self.counted(range.unmap(span.offset, span.bytes)).is_err());
        created
            .into_iter()
            .for_each(|page| _ = self.dispose(state, page));
        heap.with_pool(|pool| pool.abort(plan, &mapped));
        drop(claim);
        locked.recount();
        Err(match error.is_out_of_memory() {
            true => Refusal::Memory { pending },
            false => Refusal::Driver(error),
        })
    }

    /// On failure, `created` has what there is to release.
    fn create(
        &self,
        plan: &Plan,
        state: &mut State,
        created: &mut Vec<(Page, Location)>,
    ) -> Result<(), DriverError> {
        for slot in plan.slots().iter().filter(|slot| slot.from.is_none()) {
            let page = match slot.location {
                Location::Card => self.counted(state.card.create(slot.to.bytes))?,
                Location::Host => {
                    (state.host.take(slot.to.bytes, Stay::Lasting)?).ok_or_else(|| {
                        (self.device.driver()).error("cuMemCreate", CUDA_ERROR_OUT_OF_MEMORY)
                    })?
                }
            };
            created.push((page, slot.location));
        }
        Ok(())
    }

    /// On failure, `mapped` has what there is to unmap.
    fn map(
        &self,
        state: &State,
        range: &Reservation,
        plan: &Plan,
        created: &[(Page, Location)],
        mapped: &mut Vec<Span>,
    ) -> Result<(), DriverError> {
        let mut created = created.iter();
        for slot in plan.slots() {
            let moved = |from| state.pages.get(&(range.base() + from));
            let page = slot.from.map_or_else(|| created.next(), moved);
            self.counted(range.map(slot.to.offset, &page.expect("each slot has a page").0))?;
            mapped.push(slot.to);
        }
        let bytes = mapped.iter().map(|span| span.bytes).sum();
        self.counted(range.allow(mapped[0].offset, bytes, &state.devices_with_access))
    }

    /// Unmaps at most `count` old addresses of moved pages, or retired host pages, and says how many.
    pub fn unmap_retired(
        &self,
        _locked: &Locked<'_>,
        (heap, range): (&Heap, &Reservation),
        count: usize,
    ) -> Result<usize, DriverError> {
        let spans: Vec<Span> = heap.with_pool(|pool| pool.unmappable().take(count).collect());
        for &span in &spans {
            self.counted(range.unmap(span.offset, span.bytes))?;
            let state = &mut *self.state.lock();
            if let Some(page) = state.pages.remove(&(range.base() + span.offset)) {
                self.dispose(state, page);
            }
            heap.with_pool(|pool| pool.unmapped(span));
        }
        Ok(spans.len())
    }

    /// Releases the free pages that are fenced and have not been used since an epoch, for as long as
    /// `go_on` says and at least `keep_bytes` stay reserved. Returns how much left the card.
    pub fn release(
        &self,
        heap: &Heap,
        unused_since: Epoch,
        keep_bytes: u64,
        go_on: impl Fn() -> bool,
    ) -> u64 {
        let Some(range) = heap.range() else { return 0 };
        let (mut released_bytes, mut more) = (0, true);
        while more && go_on() {
            let locked = self.budget.lock();
            self.retry_releases(&mut self.state.lock());
            // A page's memory returns only when its old addresses are unmapped too, so they go first.
            let unmapped = self.unmap_retired(&locked, (heap, range), BATCH);
            let spans = match unmapped {
                Ok(0) => heap.with_pool(|pool| pool.take_idle_pages(unused_since, BATCH)),
                _ => Vec::new(),
            };
            more = unmapped.is_ok_and(|count| count + spans.len() > 0);
            for span in spans {
                let spare = heap.usage().reserved_bytes() - span.bytes >= keep_bytes;
                let released = if spare {
                    self.release_page(&mut self.state.lock(), (heap, range), span)
                } else {
                    heap.with_pool(|pool| pool.kept(span));
                    None
                };
                released_bytes += released.unwrap_or(0);
                more &= released.is_some();
            }
            locked.yield_to_waiters();
        }
        released_bytes
    }

    /// Releases an idle page that is out of the pool, and says how much left the card. Or else it goes
    /// back to the pool.
    fn release_page(
        &self,
        state: &mut State,
        (heap, range): (&Heap, &Reservation),
        span: Span,
    ) -> Option<u64> {
        if self.counted(range.unmap(span.offset, span.bytes)).is_err() {
            heap.with_pool(|pool| pool.kept(span));
            return None;
        }
        let page = state.pages.remove(&(range.base() + span.offset));
        let released_bytes = page.map_or(0, |page| self.dispose(state, page));
        heap.with_pool(|pool| pool.released(span));
        Some(released_bytes)
    }

    /// Gives up a page that is mapped nowhere, and says how much of the card that frees.
    fn dispose(&self, state: &mut State, (page, location): (Page, Location)) -> u64 {
        let card_bytes = page.bytes() * u64::from(location == Location::Card);
        match location {
            Location::Card => state.unreleased.push(page),
            Location::Host => state.host.put(page),
        }
        self.retry_releases(state);
        card_bytes
    }

    fn retry_releases(&self, state: &mut State) {
        let pages = std::mem::take(&mut state.unreleased).into_iter();
        (state.unreleased).extend(pages.filter_map(|page| self.counted(page.release()).err()));
    }
}

/// Claims the addresses of all of a plan's slots, or of none.
fn claim_addresses(range: &Reservation, plan: &Plan) -> Result<(), Refusal> {
    let spans = plan.slots().iter().map(|slot| slot.to);
    let claimed = (spans.clone()).try_for_each(|span| match range.claim(span.offset, span.bytes) {
        Ok(true) => Ok(()),
        Ok(false) => Err(Refusal::Addresses { pending: false }),
        Err(error) if error.is_out_of_memory() => Err(Refusal::AddressLimit),
        Err(error) => Err(Refusal::Driver(error)),
    });
    claimed.inspect_err(|_| spans.for_each(|span| range.unclaim(span.offset)))
}
