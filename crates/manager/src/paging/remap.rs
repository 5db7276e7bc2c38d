//! Replacing the pages under live blocks, while the GPU is idle and the program can give it no work.
//!
//! New pages are filled at addresses of our own, and then take the old page's place. If the old page has
//! such an address already, they take its place first, which spares three calls. The old page goes last,
//! so a failure at any step can put it back. Several copies are under way at once, in both directions,
//! while the pages of others are swapped.

use std::collections::VecDeque;

use ebbtide_cuda::{Context, Error, Event, OwnedStream, Page, Reservation, Stream};
use ebbtide_os::process::{self, say};
use ebbtide_pool::{Exchange, Location, MAX_PAGE_BYTES, Remap, Span};

use super::host::Stay;
use super::{PageTable, State, TRIES, retry};
use crate::limits::Locked;
use crate::streams::Heap;
use crate::sync::MutexGuard;

/// How many copies may be under way in each direction.
const DEPTH: usize = 4;
/// How often a call is tried whose failure would leave a live block with no page.
const RESTORE_TRIES: u32 = 1000;

/// What one batch of moves has done.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moved {
    pub out_bytes: u64,
    pub back_bytes: u64,
    /// Freed by compaction.
    pub compacted_bytes: u64,
    /// Free pages that were released.
    pub released_bytes: u64,
    /// What the driver reported as free, if it would create no page for one that was to come back.
    pub unusable_bytes: Option<u64>,
}

/// What is mapped at the address of a page that is being replaced.
#[derive(Clone, Copy, PartialEq)]
enum InPlace {
    Old,
    Nothing,
    New,
}

/// A page whose contents are on their way to new pages.
struct Transfer {
    remap: Remap,
    to: Location,
    /// Where the new pages are mapped meanwhile, in the staging range.
    slot: u64,
    pages: Vec<(Span, Page)>,
    /// How many of them are mapped there.
    staged: usize,
    in_place: InPlace,
    /// It follows the copies.
    copied: Option<Event>,
}

impl Transfer {
    fn staging_offset(&self, part: Span) -> u64 {
        self.slot + part.offset - self.remap.page().offset
    }
}

/// Why a transfer did not start.
enum Obstacle {
    /// One that is under way may leave some.
    NoRoom,
    Driver,
}

impl From<Error> for Obstacle {
    fn from(error: Error) -> Self {
        match error.is_out_of_memory() {
            true => Self::NoRoom,
            false => Self::Driver,
        }
    }
}

/// One batch of moves. It has the page table to itself.
pub(crate) struct Remapper<'a> {
    table: &'a PageTable,
    state: MutexGuard<'a, State>,
    heap: &'a Heap,
    range: &'a Reservation,
    context: Context,
    staging: Reservation,
    free_slots: Vec<u64>,
    /// By destination. They last for one batch, so they cannot outlive their context.
    streams: [Option<OwnedStream>; 2],
    under_way: VecDeque<Transfer>,
    /// What the limits leave.
    allowed_bytes: u64,
    /// What this batch has released, and other processes still count as ours.
    unpublished_bytes: u64,
    moved: Moved,
}

impl<'a> Remapper<'a> {
    /// The launch gate must be closed, the GPU fenced since, and a context of the card current and
    /// guarded. `allowed_bytes` is what the limits leave.
    pub fn new(
        (table, locked): (&'a PageTable, &'a Locked<'_>),
        heap: &'a Heap,
        allowed_bytes: u64,
    ) -> Option<Self> {
        let (driver, range) = (table.device.driver(), heap.range()?);
        let context = driver.current_context()?;
        // Under `ulimit -v` there may be addresses for one page only.
        let reserve = |slots| Reservation::new(driver, slots as u64 * MAX_PAGE_BYTES);
        let staging = reserve(2 * DEPTH).or_else(|_| reserve(1)).ok()?;
        heap.with_pool(|pool| pool.set_remapping(true));
        // A page's memory returns only when its old addresses are unmapped too.
        let unmapped = table.unmap_retired(locked, (heap, range), usize::MAX);
        let mut this = Self {
            table,
            state: table.state.lock(),
            heap,
            range,
            context,
            free_slots: (0..staging.bytes())
                .step_by(MAX_PAGE_BYTES as usize)
                .collect(),
            staging,
            streams: [(); 2].map(|()| OwnedStream::new(driver).ok()),
            under_way: VecDeque::new(),
            allowed_bytes,
            unpublished_bytes: 0,
            moved: Moved::default(),
        };
        this.state.host.begin_batch();
        unmapped.is_ok().then_some(this)
    }

    /// What the card and the limits leave.
    pub fn room_bytes(&self) -> u64 {
        (self.table.device.free_bytes().unwrap_or(0)).min(self.allowed_bytes)
    }

    pub fn moved(&self) -> Moved {
        self.moved
    }

    /// Releases wholly free pages, and returns how much of `bytes` is still missing then.
    pub fn release_free(&mut self, mut bytes: u64) -> u64 {
        while bytes > 0
            && let [span] = (self.heap).with_pool(|it| it.take_idle_pages(it.fenced(), 1))[..]
        {
            let place = (self.heap, self.range);
            let Some(released_bytes) = self.table.release_page(&mut self.state, place, span) else {
                break;
            };
            self.note_release(released_bytes);
            self.moved.released_bytes += released_bytes;
            bytes = bytes.saturating_sub(released_bytes);
        }
        bytes
    }

    /// Compacts `pages` in turn until that has freed `bytes`, and returns how much is still missing.
    pub fn compact(&mut self, pages: impl Iterator<Item = Span>, bytes: u64) -> u64 {
        let (before, mut expected_bytes) = (self.moved.compacted_bytes, 0);
        for page in pages {
            if expected_bytes >= bytes || !process::is_running() {
                break;
            }
            let Some(remap) = self.heap.with_pool(|pool| pool.begin_compaction(page)) else {
                continue;
            };
            expected_bytes += remap.freed_bytes();
            if !self.start_compaction(remap) {
                break;
            }
        }
        while self.finish_oldest().is_some() {}
        bytes.saturating_sub(self.moved.compacted_bytes - before)
    }

    /// On a full card the contents go by way of the host. Should the room be gone when they are to come
    /// back, kernels can still reach them there.
    fn start_compaction(&mut self, mut remap: Remap) -> bool {
        loop {
            match self.start(remap, Location::Card, Stay::Brief) {
                Ok(()) => return true,
                Err((refused, _)) => remap = refused,
            }
            if self.finish_oldest().is_none() {
                break;
            }
        }
        let parts = remap.parts();
        if let Err((remap, _)) = self.start(remap, Location::Host, Stay::Brief) {
            self.heap.with_pool(|pool| pool.abort_remap(remap));
            return false;
        }
        self.finish_oldest() == Some(true)
            && parts.into_iter().all(|part| {
                (0..TRIES).any(|_| {
                    let started = self.start(Remap::whole(part), Location::Card, Stay::Brief);
                    started.is_ok() && self.finish_oldest() == Some(true)
                })
            })
    }

    /// Moves as much of an exchange as there is room for, on the card and on the host.
    pub fn exchange(&mut self, Exchange { out, back }: Exchange) {
        let host_bytes = |this: &Self, pages: &[Span]| -> u64 {
            let is_on_host = |page: &&Span| this.location_of(**page) == Location::Host;
            pages.iter().filter(is_on_host).map(|page| page.bytes).sum()
        };
        let mut queues = [(Location::Card, &back[..]), (Location::Host, &out[..])];
        let mut tries_left = TRIES;
        'moving: while process::is_running() {
            let mut has_started = false;
            for (to, queue) in &mut queues {
                let under_way = self.under_way.iter().filter(|it| it.to == *to).count();
                let Some(&page) = queue.first().filter(|_| under_way < DEPTH) else {
                    continue;
                };
                match self.start(Remap::whole(page), *to, Stay::Lasting) {
                    Ok(()) => (*queue, has_started) = (&queue[1..], true),
                    Err((_, Obstacle::NoRoom)) => {}
                    Err((_, Obstacle::Driver)) => break 'moving,
                }
            }
            match (!has_started).then(|| self.finish_oldest()) {
                None | Some(Some(true)) => tries_left = TRIES,
                Some(None) if tries_left > 1 => tries_left -= 1,
                Some(_) => break,
            }
        }
        let is_refused = |page: &Span| tries_left == 1 && page.bytes <= self.room_bytes();
        if queues[0].1.first().is_some_and(is_refused) {
            self.moved.unusable_bytes = self.table.device.free_bytes();
        }
        while self.finish_oldest().is_some() {}
        self.moved.out_bytes += host_bytes(self, &out);
        self.moved.back_bytes += Span::total_bytes(&back) - host_bytes(self, &back);
    }

    fn location_of(&self, page: Span) -> Location {
        self.state.pages[&(self.range.base() + page.offset)].1
    }

    /// A full card may have no room for a stream. The legacy one then does, since nothing else has work.
    fn stream(&self, to: Location) -> Stream {
        (self.streams[to as usize].as_ref()).map_or(Stream::LEGACY, OwnedStream::get)
    }

    fn start(&mut self, remap: Remap, to: Location, stay: Stay) -> Result<(), (Remap, Obstacle)> {
        let Some(slot) = self.free_slots.pop() else {
            return Err((remap, Obstacle::NoRoom));
        };
        let mut transfer = Transfer {
            remap,
            to,
            slot,
            pages: Vec::new(),
            staged: 0,
            in_place: InPlace::Old,
            copied: None,
        };
        match self.fill(&mut transfer, stay) {
            Ok(()) => {
                self.under_way.push_back(transfer);
                Ok(())
            }
            Err(obstacle) => {
                let remap = self.discard(transfer);
                let has_changed = matches!(obstacle, Obstacle::Driver)
                    && self.state.source(to).drop_failing_features();
                match has_changed {
                    true => self.start(remap, to, stay),
                    false => Err((remap, obstacle)),
                }
            }
        }
    }

    /// Creates the new pages, and queues the copies to them.
    fn fill(&mut self, transfer: &mut Transfer, stay: Stay) -> Result<(), Obstacle> {
        for part in transfer.remap.parts() {
            let page = self.create(part.bytes, transfer.to, stay)?;
            transfer.pages.push((part, page));
        }
        let (driver, stream) = (self.table.device.driver(), self.stream(transfer.to));
        let (old, base) = (transfer.remap.page(), self.range.base());
        let home = (self.state.host).present_home(&self.state.pages[&(base + old.offset)].0);
        if home.is_some() {
            self.swap(transfer)?;
        }
        for index in 0..transfer.pages.len() {
            let part = transfer.pages[index].0;
            let (target, source) = match home {
                Some(home) => (base + part.offset, home + part.offset - old.offset),
                None => (self.stage(transfer, index)?, base + part.offset),
            };
            // SAFETY: both are mapped until the copy has finished, and no other work can run.
            unsafe { driver.queue_copy(target, source, part.bytes as usize, stream) }?;
        }
        Ok((transfer.copied.insert(Event::new(driver, self.context)?)).record(stream)?)
    }

    /// Returns an address of our own for one of the new pages. They must be staged in order.
    fn stage(&mut self, transfer: &mut Transfer, index: usize) -> Result<u64, Error> {
        let (table, (part, page)) = (self.table, &transfer.pages[index]);
        // Under `ulimit -v` there are no addresses to spare.
        let may_have_a_home = transfer.to == Location::Host
            && transfer.pages.len() == 1
            && !self.range.is_on_demand();
        if may_have_a_home && let Some(home) = self.state.host.home(page) {
            return Ok(home);
        }
        let (offset, devices) = (transfer.staging_offset(*part), [table.device.handle()]);
        table.counted(self.staging.map(offset, page))?;
        transfer.staged += 1;
        table.counted(self.staging.allow(offset, part.bytes, &devices))?;
        Ok(self.staging.base() + offset)
    }

    fn create(&mut self, bytes: u64, location: Location, stay: Stay) -> Result<Page, Obstacle> {
        if location == Location::Host {
            return self.state.host.take(bytes, stay)?.ok_or(Obstacle::NoRoom);
        }
        let new_bytes = bytes.saturating_sub(self.unpublished_bytes);
        if bytes > self.allowed_bytes || self.table.budget.claim(new_bytes).is_none() {
            return Err(Obstacle::NoRoom);
        }
        self.unpublished_bytes += new_bytes;
        let page = self.table.counted(self.state.card.create(bytes))?;
        self.unpublished_bytes -= bytes;
        self.allowed_bytes -= bytes;
        Ok(page)
    }

    fn note_release(&mut self, bytes: u64) {
        self.allowed_bytes = self.allowed_bytes.saturating_add(bytes);
        self.unpublished_bytes += bytes;
    }

    fn dispose(&mut self, page: (Page, Location)) {
        let released_bytes = self.table.dispose(&mut self.state, page);
        self.note_release(released_bytes);
    }

    fn unstage(&mut self, transfer: &Transfer) {
        let unmap = |&(part, _): &(Span, Page)| {
            let offset = transfer.staging_offset(part);
            retry(TRIES, || {
                self.table.counted(self.staging.unmap(offset, part.bytes))
            })
        };
        let staged = transfer.pages[..transfer.staged].iter();
        if staged.map(unmap).filter(Result::is_err).count() == 0 {
            self.free_slots.push(transfer.slot);
        }
    }

    /// Gives up the new pages of a transfer, and leaves the old page in place.
    fn discard(&mut self, transfer: Transfer) -> Remap {
        if !transfer.pages.is_empty() {
            // If this fails for good the context has faulted, and runs no copy any more.
            let (driver, stream) = (self.table.device.driver(), self.stream(transfer.to));
            let _ = retry(TRIES, || driver.synchronize_stream(stream));
        }
        if transfer.in_place == InPlace::New {
            self.unmap_parts(&transfer.pages);
        }
        self.unstage(&transfer);
        for (_, page) in transfer.pages {
            self.dispose((page, transfer.to));
        }
        // Last, since a mapping may have failed for want of memory.
        if transfer.in_place != InPlace::Old {
            self.restore(transfer.remap.page());
        }
        transfer.remap
    }

    /// Ends the oldest transfer, if there is one, and says whether its pages have moved.
    fn finish_oldest(&mut self) -> Option<bool> {
        let mut transfer = self.under_way.pop_front()?;
        let (old, base) = (transfer.remap.page(), self.range.base());
        let has_moved = transfer.copied.as_ref().is_some_and(|it| it.wait().is_ok())
            && (transfer.in_place == InPlace::New || self.swap(&mut transfer).is_ok());
        if !has_moved {
            let remap = self.discard(transfer);
            self.heap.with_pool(|pool| pool.abort_remap(remap));
            return Some(false);
        }
        let parts = transfer.pages.iter().map(|(it, _)| (it.offset, it.bytes));
        self.range.divide_claim(old.offset, parts);
        self.unstage(&transfer);
        let page = self.state.pages.remove(&(base + old.offset));
        self.dispose(page.expect("the old page is in the table"));
        for (part, page) in transfer.pages {
            (self.state.pages).insert(base + part.offset, (page, transfer.to));
        }
        self.moved.compacted_bytes += transfer.remap.freed_bytes();
        (self.heap).with_pool(|pool| pool.commit_remap(transfer.remap, transfer.to));
        Some(true)
    }

    /// Unmaps the old page, and maps all of the new pages where it was, or none.
    fn swap(&self, transfer: &mut Transfer) -> Result<(), Error> {
        let (table, range, old) = (self.table, self.range, transfer.remap.page());
        table.counted(range.unmap_only(old.offset, old.bytes))?;
        transfer.in_place = InPlace::Nothing;
        let mut mapped = 0;
        let outcome = transfer.pages.iter().try_for_each(|(part, page)| {
            table.counted(range.map(part.offset, page))?;
            mapped += 1;
            table.counted(range.allow(part.offset, part.bytes, &self.state.devices_with_access))
        });
        match outcome {
            Ok(()) => transfer.in_place = InPlace::New,
            Err(_) => self.unmap_parts(&transfer.pages[..mapped]),
        }
        outcome
    }

    fn unmap_parts(&self, pages: &[(Span, Page)]) {
        for (part, _) in pages {
            let unmap = || (self.table).counted(self.range.unmap_only(part.offset, part.bytes));
            let _ = retry(RESTORE_TRIES, unmap);
        }
    }

    /// Maps the old page again. That needs nothing that it did not have a moment ago.
    fn restore(&self, old: Span) {
        let (table, range, address) = (self.table, self.range, self.range.base() + old.offset);
        let (page, devices) = (
            &self.state.pages[&address].0,
            &self.state.devices_with_access,
        );
        let steps: [&dyn Fn() -> Result<(), Error>; 2] =
            [&|| table.counted(range.map(old.offset, page)), &|| {
                table.counted(range.allow(old.offset, old.bytes, devices))
            }];
        if let Err(error) = steps.iter().try_for_each(|step| retry(RESTORE_TRIES, step)) {
            say(format_args!(
                "the driver refuses to map the memory at {address:#x} again, so GPU work that uses \
                 it will fail: {error}"
            ));
        }
    }
}

impl Drop for Remapper<'_> {
    fn drop(&mut self) {
        self.heap.with_pool(|pool| pool.set_remapping(false));
    }
}
