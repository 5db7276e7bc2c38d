//! The driver's own pools: each card's default one, and those that the program creates. They serve
//! what we forward or cannot see. The driver empties them when the card is full, but it knows nothing
//! of our limit.

use std::sync::Arc;

use ebbtide_cuda::DriverPool;

use crate::card::Card;
use crate::ladder::Waiting;
use crate::sync::Mutex;
use crate::{Engine, Error};

/// Each explicit pool with its card. Locked while one is in use, so that it is not destroyed.
pub(crate) type ExplicitPools = Arc<Mutex<Vec<(usize, DriverPool)>>>;

impl Card {
    fn sum_over_pools(&self, each: impl Fn(DriverPool) -> u64) -> u64 {
        if self.is_twin() {
            return 0;
        }
        let explicit = self.explicit_pools.lock();
        let explicit = explicit
            .iter()
            .filter(|&&(index, _)| index == self.index())
            .map(|&(_, pool)| pool);
        explicit
            .chain(DriverPool::default_of(self.driver, self.device))
            .map(each)
            .sum()
    }

    /// What the driver's pools on the card hold and do not use.
    pub(crate) fn driver_cached_bytes(&self) -> u64 {
        self.sum_over_pools(|pool| pool.cached_bytes(self.driver).unwrap_or(0))
    }
}

impl Engine {
    /// The program has created a pool of a card's own memory.
    pub fn note_pool(&self, card: usize, pool: DriverPool) {
        self.explicit_pools.lock().push((card, pool));
    }

    /// The card of a pool that was noted.
    pub fn card_of_pool(&self, pool: DriverPool) -> Option<usize> {
        let pools = self.explicit_pools.lock();
        (pools.iter()).find_map(|&(card, known)| (known == pool).then_some(card))
    }

    /// The program is about to destroy a pool.
    pub fn forget_pool(&self, pool: DriverPool) {
        self.explicit_pools
            .lock()
            .retain(|&(_, known)| known != pool);
    }

    pub(crate) fn trim_driver_pools(
        &self,
        card: &Card,
        waiting: &mut Waiting,
    ) -> Result<u64, Error> {
        let before = card.driver_cached_bytes();
        if before == 0 {
            return Ok(0);
        }
        // The driver lets go only of frees that a synchronisation has shown it to be complete.
        if self.fence_card(card, waiting, |_| true)?
            && let Some(_pass) = self.pass()
        {
            let mut contexts = self.contexts.on(card.device).into_iter();
            contexts.try_for_each(|context| self.driver.synchronize(context))?;
        }
        let left = card.sum_over_pools(|pool| {
            pool.trim(self.driver)
                .and_then(|()| pool.cached_bytes(self.driver))
                .unwrap_or(0)
        });
        Ok(before.saturating_sub(left))
    }
}
