//! The calls that map, move, unmap and release pages, as the manager would make them.

use crate::{GRANULE, Growth, Location, NoPlan, Span};

use super::steps::{Ask, Call, Ending, Pick};
use super::world::{ROOMY_ADDRESS_BYTES, World, recent};

fn has_bit(bits: u8, index: usize) -> bool {
    bits >> (index % 8) & 1 == 1
}

impl World {
    pub fn serve(
        &mut self,
        ask: Ask,
        growth: Growth,
        budget_bytes: u64,
        meanwhile: &[Call],
        ending: Ending,
    ) -> Result<(), NoPlan> {
        let request = self.request(ask);
        if self.allocate(request) {
            return Ok(());
        }
        let plan = self.pool.plan(request, growth, budget_bytes)?;
        let slots = plan.slots().to_vec();
        let created = slots.iter().filter(|slot| slot.from.is_none());
        assert_eq!(
            plan.new_bytes(Location::Card),
            created.map(|slot| slot.to.bytes).sum()
        );
        assert!(
            plan.new_bytes(Location::Card) <= budget_bytes,
            "{plan:?} is over budget"
        );
        assert!(!slots.is_empty(), "{plan:?} maps nothing");
        for pair in slots.windows(2) {
            assert_eq!(pair[0].to.end(), pair[1].to.offset, "slots are neighbours");
        }
        for slot in &slots {
            assert!(slot.to.end() <= self.address_bytes);
            self.memory.assert_unmapped(slot.to);
        }

        self.let_others_call(meanwhile);
        match ending {
            Ending::Commit => {
                slots.iter().for_each(|&slot| self.memory.map(slot));
                let offset = self.pool.commit(plan);
                self.admit(offset, request);
            }
            Ending::Abort(bits) => {
                let stuck = (0..slots.len()).filter(|&index| has_bit(bits, index));
                let stuck: Vec<Span> = stuck.map(|index| slots[index].to).collect();
                stuck.iter().for_each(|&it| self.memory.leave_mapped(it));
                self.pool.abort(plan, &stuck);
            }
        }
        Ok(())
    }

    fn let_others_call(&mut self, calls: &[Call]) {
        for &call in calls {
            self.call(call);
            self.check();
        }
    }

    pub fn unmap(&mut self, count: usize) {
        for span in self.pool.unmappable().take(count).collect::<Vec<_>>() {
            self.memory.unmap(span);
            self.pool.unmapped(span);
        }
    }

    pub fn release(&mut self, since: Option<Pick>, count: usize, meanwhile: &[Call], kept: u8) {
        let since = since.and_then(|pick| recent(&self.context_fences, pick));
        let (epoch, time) = since.unwrap_or((self.pool.now(), self.order.fenced));
        let pages = self.pool.take_idle_pages(epoch, count);
        assert!(pages.len() <= count);
        for &page in &pages {
            self.memory
                .assert_may_unmap(page, false, time.min(self.order.fenced));
        }
        self.let_others_call(meanwhile);
        for (index, page) in pages.into_iter().enumerate() {
            assert!(!self.is_pinned(page), "{page:?} holds a live block");
            if has_bit(kept, index) {
                self.pool.kept(page);
                continue;
            }
            for extent in self.memory.extents(page) {
                self.order.hand_out(extent, None);
            }
            self.memory.unmap(page);
            self.pool.released(page);
        }
    }

    fn fence_everything(&mut self) {
        self.let_others_call(&[Call::MarkAll, Call::SettleAll(0), Call::Unmap(usize::MAX)]);
        assert!(!self.memory.has_retired(), "an old address stays mapped");
        assert_eq!(self.pool.pending_bytes(), 0);
        assert!(!self.pool.has_pending_besides(None));
        assert_eq!(self.pool.cached_bytes(), self.unpinned_bytes());
    }

    /// A block pins at most two pages beyond its own size. So a pool that can use all other pages
    /// refuses only when live data does not fit, to within two pages for each live block.
    pub fn squeeze(&mut self, ask: Ask, margin: i64) {
        self.fence_everything();
        let needed_bytes = ask.bytes.next_multiple_of(GRANULE);
        let enough_bytes = needed_bytes.saturating_sub(self.unpinned_bytes());
        let budget_bytes = enough_bytes.saturating_add_signed(margin);
        match self.serve(ask, Growth::Least, budget_bytes, &[], Ending::Commit) {
            Ok(()) => {}
            Err(NoPlan::OverBudget) => assert!(
                budget_bytes < enough_bytes,
                "{ask:?} was refused with {} bytes of free pages and a budget of {budget_bytes}",
                self.unpinned_bytes()
            ),
            Err(NoPlan::NoAddresses) => assert!(self.address_bytes < ROOMY_ADDRESS_BYTES),
        }
    }

    pub fn trim(&mut self) {
        self.fence_everything();
        self.release(None, usize::MAX, &[], 0);
        assert_eq!(self.unpinned_bytes(), 0, "a free page was not released");
    }

    fn is_pinned(&self, page: Span) -> bool {
        let mut blocks = self.live.iter().map(|live| live.padded);
        blocks.any(|block| block.offset < page.end() && page.offset < block.end())
    }

    /// The size of the pages that no live block touches.
    pub fn unpinned_bytes(&self) -> u64 {
        let unpinned = self.memory.pages().filter(|&page| !self.is_pinned(page));
        unpinned.map(|page| page.bytes).sum()
    }
}
