//! Blocks that no stream orders, as those of `cuMemAlloc`: every stream may use one at once.

use ebbtide_cuda::{Allocation, Context, Event};

use crate::block::free_on;
use crate::ladder::Rungs;
use crate::{Block, Engine, Error, process};

impl Engine {
    /// Allocates at least one byte on the current context's card, and says in which context.
    pub fn allocate_unordered(&self, bytes: u64) -> Result<(u64, Context), Error> {
        if self.gate.is_capturing() {
            return Err(Error::Capturing);
        }
        self.allocate_unordered_with(bytes, Rungs::ALL)
    }

    /// The same, during a capture too, for a caller that climbs some rungs itself.
    pub fn allocate_unordered_with(
        &self,
        bytes: u64,
        rungs: Rungs,
    ) -> Result<(u64, Context), Error> {
        let (context, card) = self.current()?;
        Ok((
            self.climb(self.card(card)?, context, bytes, rungs, |_| Ok(None))?,
            context,
        ))
    }

    /// Frees a block that no stream orders. It is pending until a context-wide fence has completed.
    pub fn free_unordered(&self, address: u64) -> Result<Block, Error> {
        let (card, offset) = self.owner_of(address)?;
        free_on(card, address, offset, Some(card.unordered))
    }

    /// Waits for all work in `context`, as `cuMemFree` does, and frees a block.
    pub fn free_after_waiting(&self, address: u64, context: Context) -> Result<Block, Error> {
        let (card, offset) = self.owner_of(address)?;
        let waited = process::is_running() && self.wait_for(context)?;
        let devices = card.state.lock().devices_with_access.clone();
        let finished = waited && self.contexts.reaching(&devices, &[]) == [context];
        free_on(card, address, offset, (!finished).then_some(card.unordered))
    }

    /// Says whether the wait was a fence of ours. It holds no pass meanwhile: the work may need
    /// another thread, which may be about to close the gate.
    fn wait_for(&self, context: Context) -> Result<bool, Error> {
        let fence = self.pass().and_then(|_pass| {
            let event = Event::new(self.driver, context).ok()?;
            event.record_context(context).is_ok().then_some(event)
        });
        if let Some(fence) = fence {
            let _relaxed = self.driver.relax();
            fence.wait()?;
            return Ok(true);
        }
        // In a capture, or on an older driver, a real free waits, or fails, as the program's would.
        let _entered = self.driver.enter(context)?;
        match Allocation::new(self.driver, 1) {
            Err(error) if !error.is_out_of_memory() => Err(error.into()),
            _ => Ok(false),
        }
    }
}
