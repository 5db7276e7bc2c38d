//! Making a card's blocks reachable from outside the process, and freeing those that are.

use std::io;
use std::time::Duration;

use ebbtide_control::Descriptor;
use ebbtide_control::ipc::{Handle, MOST_DESCRIPTORS};
use ebbtide_control::protocol::Pages;
use ebbtide_cuda::{Page, sys};
use ebbtide_os::process;
use ebbtide_os::stdio::above_standard;
use ebbtide_pool::Location;

use super::Cards;
use crate::contexts::Deadline;
use crate::error::Error;
use crate::exports::Exports;
use crate::request::{Block, Free};
use crate::streams::Heap;

/// How long setting `SYNC_MEMOPS` waits for earlier copies. It cannot tell them from a kernel that spins.
const EARLIER_COPIES_TIMEOUT: Duration = Duration::from_secs(1);

impl Cards {
    /// The blocks that other processes and network cards can reach.
    #[inline]
    pub fn exports(&self) -> &Exports {
        &self.exports
    }

    /// Whether a live block's pages can go to another process.
    pub fn is_exportable(&self, block: Block) -> bool {
        self.get(block.card).is_some_and(|card| {
            let has_spilled = card.spilled_bytes_in(block.address..block.address + block.bytes) > 0;
            card.pages.is_exportable(Location::Card)
                && (!has_spilled || card.pages.is_exportable(Location::Host))
        })
    }

    /// The handle with which the user's other processes can open a live block.
    pub fn export(&self, block: Block) -> Result<Handle, Error> {
        let handle = match self.is_exportable(block) {
            true => self.exports.handle(block),
            false => Err(io::Error::other("this driver cannot export its pages")),
        };
        handle.map_err(|error| Error::Ipc {
            code: sys::CUDA_ERROR_NOT_SUPPORTED,
            reason: format!(
                "cannot make an IPC handle for pooled memory: {error}; run with --pool none"
            ),
        })
    }

    /// Answers an importer: the next pages under an exported block, after `skip_bytes` of them.
    pub fn export_pages(
        &self,
        serial: u32,
        skip_bytes: u64,
    ) -> io::Result<(Pages, Vec<Descriptor>)> {
        let freed = || io::Error::other("it has freed that block");
        let block = self.exports.open(serial).ok_or_else(freed)?;
        let card = self.get(block.card).ok_or_else(freed)?;
        let export = |pages: &[(u64, &Page)]| {
            let &(start, _) = pages
                .first()
                .filter(|it| it.0 <= block.address)
                .ok_or_else(freed)?;
            let mut run = Pages {
                block_bytes: block.bytes,
                offset: block.address - start,
                total_bytes: pages.iter().map(|(_, page)| page.bytes()).sum(),
                page_bytes: Vec::new(),
            };
            let mut descriptors = Vec::new();
            let wanted = pages.iter().skip_while(|(at, _)| at - start < skip_bytes);
            for (_, page) in wanted.take(MOST_DESCRIPTORS) {
                match descriptor_of(page) {
                    Ok(descriptor) => descriptors.push(descriptor),
                    Err(error) if descriptors.is_empty() => return Err(error),
                    // The process may be near its limit on open files, so fewer go at a time.
                    Err(_) => break,
                }
                run.page_bytes.push(page.bytes());
            }
            Ok((run, descriptors))
        };
        let _relaxed = self.contexts.driver().relax();
        (card.pages).with_pages(block.address..block.address + block.bytes, |pages| {
            self.contexts.on_card(&card.device, || export(pages))
        })
    }

    /// The driver refuses `SYNC_MEMOPS` for a page, so it is set on all of a card's contexts instead.
    pub(crate) fn enable_sync_memops(&self, card: usize) -> Result<(), Error> {
        let mut changed = false;
        for context in self.contexts.all() {
            if self.contexts.card_of(context)? == card {
                changed |= self.contexts.driver().enable_sync_memops(context)?;
            }
        }
        if changed {
            let mut deadline = Deadline::after(EARLIER_COPIES_TIMEOUT);
            self.open(card)?
                .heap
                .wait_for_fence(&mut deadline, |_| true)?;
        }
        Ok(())
    }

    /// Returns the block if its free has to wait for an importer. Either way the call has waited, or
    /// been refused, as a free would.
    #[cold]
    pub(crate) fn defer_free(
        &self,
        heap: &Heap,
        address: u64,
        when: Free,
    ) -> Result<Option<Block>, Error> {
        if !self.exports.contains(address) {
            return Ok(None);
        }
        match when {
            Free::StreamOrdered(stream) if process::is_running() => {
                self.contexts.key_outside_capture(stream)?;
            }
            Free::Synchronous(context) => _ = heap.wait_for(context)?,
            _ => {}
        }
        // By then the stream or the context may be gone.
        let later = match when {
            Free::InOwnOrder => when,
            _ => Free::Deferred,
        };
        self.exports.defer_free(address, later)
    }

    /// Completes the frees that no importer holds up any more.
    #[inline]
    pub(crate) fn finish_deferred_frees(&self) {
        if !self.exports.is_empty() && process::is_running() {
            self.exports.finish_frees(|address, when| {
                let heap = self.heap_at(address);
                let _ = heap.and_then(|(heap, offset)| heap.free((address, offset), when, |_| ()));
            });
        }
    }
}

/// A fork closes it, and so does not keep the page on the card.
fn descriptor_of(page: &Page) -> io::Result<Descriptor> {
    let exported = above_standard(|| page.export()).map_err(io::Error::other)?;
    Ok(Descriptor::open(|| Ok(exported))?)
}
