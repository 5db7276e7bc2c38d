//! What the ledger asks of the engine: whose each block is, and what the driver says.

use ebbtide_cuda::sys::CUdevice;

use crate::meter::{driver_bytes, used_bytes};
use crate::{Block, Engine, Error, Moments, Shortage, process};

/// What is known of a card beyond the pool. Reading it enters no context.
#[derive(Clone, Debug)]
pub struct Reading {
    /// The card's size.
    pub total_bytes: u64,
    /// What all processes leave of it, by NVML.
    pub free_bytes: Option<u64>,
    /// The process's figure, by NVML.
    pub driver_bytes: Option<u64>,
    /// What the pool and forwarded requests have taken, with the driver's rounding of large ones.
    pub held_bytes: u64,
    /// The context.
    pub moments: Moments,
}

impl Engine {
    /// Notes who has allocated a pooled block.
    pub fn tag(&self, address: u64, site: u32) {
        if let Ok((card, offset)) = self.owner_of(address) {
            card.with_pool(|pool| pool.tag(offset, site));
        }
    }

    /// Shows `visit` each pooled block of a card, and whether it has spilled. The card's requests wait
    /// meanwhile, so it must be quick, and not call the engine.
    pub fn each_block(&self, card: usize, mut visit: impl FnMut(Block, bool)) {
        for each in self.card_and_twin(card) {
            let Some(range) = each.range.get() else {
                continue;
            };
            each.with_pool(|pool| {
                for block in pool.blocks() {
                    visit(
                        Block::on(each, range.base() + block.offset, block),
                        each.is_twin(),
                    );
                }
            });
        }
    }

    /// The ordinals of the cards on which the process has a context or memory. It makes no driver call.
    pub fn cards_used(&self) -> Vec<usize> {
        let used = self
            .device_cards()
            .filter(|card| self.contexts.any_on(card.device) || card.usage().held_bytes > 0);
        used.map(|card| card.index()).collect()
    }

    /// Takes up the cards that other libraries have made contexts on.
    pub fn look_for_cards(&self) {
        if process::is_running() {
            self.find_contexts();
        }
    }

    /// A card's UUID, as NVML writes it.
    pub fn uuid(&self, card: usize) -> String {
        self.driver
            .device_uuid(card as CUdevice)
            .unwrap_or_default()
    }

    /// Runs `action` on a thread of ours, and holds exit back meanwhile. `None` once exit has begun.
    pub fn in_background<T>(&self, action: impl FnOnce() -> T) -> Option<T> {
        process::background_turn().map(|_turn| action())
    }

    /// Asks NVML.
    pub fn reading(&self, card: usize) -> Result<Reading, Error> {
        let card = self.card(card)?;
        let (moments, rounding_bytes) = {
            let meter = card.budget.meter.lock();
            (meter.moments, meter.rounding_bytes)
        };
        let held = || card.usage().held_bytes;
        let (before, driver_bytes, after) = (held(), driver_bytes(card), held());
        Ok(Reading {
            total_bytes: card.total_bytes,
            free_bytes: used_bytes(card).map(|used| card.total_bytes.saturating_sub(used)),
            // A figure that cannot be ours belongs to a process outside the container with the same id.
            driver_bytes: driver_bytes.filter(|&own| own >= before.min(after) / 2),
            held_bytes: after + rounding_bytes,
            moments,
        })
    }

    /// What the driver's own pools on a card hold and do not use.
    pub fn cached_by_driver(&self, card: usize) -> u64 {
        let card = self.card_in_use(card).filter(|_| process::is_running());
        card.map_or(0, |card| {
            let _relaxed = self.driver.relax();
            card.driver_cached_bytes()
        })
    }

    /// The figures of a request for `bytes` that has found no room.
    pub fn shortage_of(&self, card: usize, bytes: u64) -> Result<Shortage, Error> {
        let card = self.card(card)?;
        let _relaxed = self.driver.relax();
        Ok(self.in_a_context(card, || card.shortage(bytes)))
    }
}
