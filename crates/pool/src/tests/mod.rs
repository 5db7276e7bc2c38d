//! Tests of the whole pool. They are inside the crate because the validator reads its private parts.

mod cache;
mod headroom;
mod invariants;
mod model;
mod remap;
#[path = "../../examples/scaling/scenarios.rs"]
mod scenarios;
mod tiering;

use crate::steps::STEPS;
use crate::{ArenaId, Growth, Pool, Request};

const MIB: u64 = 1 << 20;

/// One stream's pool, on a card with room.
struct OneStream {
    pool: Pool,
    arena: ArenaId,
    moved_pages: usize,
    mapped_pages: usize,
}

impl OneStream {
    fn new() -> Self {
        let mut pool = Pool::new(1 << 42);
        Self {
            arena: pool.add_arena(),
            pool,
            moved_pages: 0,
            mapped_pages: 0,
        }
    }

    fn allocate(&mut self, bytes: u64) -> u64 {
        let arena = Some(self.arena);
        let request = Request { bytes, arena };
        self.pool.allocate(request).unwrap_or_else(|| {
            let plan = self.pool.plan(request, Growth::Ample, u64::MAX).unwrap();
            self.moved_pages += plan.slots().iter().filter_map(|slot| slot.from).count();
            self.mapped_pages += plan.slots().len();
            self.pool.commit(plan)
        })
    }

    fn free(&mut self, offset: u64) {
        self.pool.free(offset, Some(self.arena)).unwrap();
    }

    /// Lets the GPU finish, and unmaps the old addresses of moved pages.
    fn fence(&mut self) {
        let epoch = self.pool.close_all_epochs();
        self.pool.settle_all(epoch);
        for span in self.pool.unmappable().collect::<Vec<_>>() {
            self.pool.unmapped(span);
        }
    }

    fn trim(&mut self) {
        self.fence();
        for page in self.pool.take_idle_pages(self.pool.now(), usize::MAX) {
            self.pool.released(page);
        }
    }
}

#[test]
fn ten_times_the_holes_take_at_most_twice_the_steps() {
    let too_steep = scenarios::SCENARIOS.iter().filter_map(|(name, scenario)| {
        let [few, many] = [400, 4000].map(|count| {
            let work = scenario(count);
            STEPS.set(0);
            let (operations, pool) = work();
            let steps = STEPS.get() as f64 / operations as f64;
            pool.check_invariants();
            steps
        });
        (many > 2.0 * few).then(|| format!("{name}: {few:.0} steps, then {many:.0}"))
    });
    let too_steep: Vec<_> = too_steep.collect();
    assert!(too_steep.is_empty(), "{too_steep:#?}");
}
