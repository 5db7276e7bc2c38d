//! The driver's own pools: each card's default one, and those that the program creates. They serve
//! what we forward or cannot see. The driver empties them when the card is full, but it knows nothing
//! of our limit.

use ebbtide_cuda::DriverPool;
use parking_lot::Mutex;

use crate::card::Card;
use crate::ladder::Waiting;
use crate::{Engine, Error};

/// Each explicit pool with its card. Locked while one is in use, so that it is not destroyed.
pub(crate) type ExplicitPools = Mutex<Vec<(usize, DriverPool)>>;

impl Engine {
    /// The program has created a pool on a card.
    pub fn note_pool(&self, card: usize, pool: DriverPool) {
        self.explicit_pools.lock().push((card, pool));
    }

    /// The program is about to destroy a pool.
    pub fn forget_pool(&self, pool: DriverPool) {
        self.explicit_pools
            .lock()
            .retain(|&(_, known)| known != pool);
    }

    fn sum_over_pools(&self, card: &Card, each: impl Fn(DriverPool) -> u64) -> u64 {
        if card.is_twin() {
            return 0;
        }
        let explicit = self.explicit_pools.lock();
        let explicit = explicit
            .iter()
            .filter(|&&(index, _)| index == card.index())
            .map(|&(_, pool)| pool);
        explicit
            .chain(DriverPool::default_of(self.driver, card.device))
            .map(each)
            .sum()
    }

    /// What the driver's pools on a card hold and do not use.
    pub(crate) fn driver_cached_bytes(&self, card: &Card) -> u64 {
        self.sum_over_pools(card, |pool| pool.cached_bytes(self.driver).unwrap_or(0))
    }

    pub(crate) fn trim_driver_pools(
        &self,
        card: &Card,
        waiting: &mut Waiting,
    ) -> Result<u64, Error> {
        let before = self.driver_cached_bytes(card);
        if before == 0 {
            return Ok(0);
        }
        // The driver lets go only of frees that a synchronisation has shown it to be complete.
        if self.fence_card(card, waiting, |_| true)?
            && let Some(_pass) = self.pass()
        {
            let mut contexts = self.contexts.reaching(&[card.device], &[]).into_iter();
            contexts.try_for_each(|context| self.driver.synchronize(context))?;
        }
        let left = self.sum_over_pools(card, |pool| {
            pool.trim(self.driver)
                .and_then(|()| pool.cached_bytes(self.driver))
                .unwrap_or(0)
        });
        Ok(before.saturating_sub(left))
    }
}
