//! One side of a comparison: an allocator with a budget, measured from outside through the driver.

use std::collections::HashMap;

use ebbtide::streaming::{Chunk, Pipeline, Source};
use ebbtide::{Buffer, Manager};
use ebbtide_cuda::{Driver, Stream};
use ebbtide_settings::{Bytes, Settings};

use crate::card::OpenCard;
use crate::failure::Failure;

/// No page is smaller, so stamps this far apart show any page that is lost or shared.
const STAMP_EVERY_BYTES: usize = 2 << 20;

/// The words in a row of data.
pub const ROW_LEN: usize = 1 << 17;

/// What the demo needs of an allocator. Dropping it frees everything.
pub trait Allocator {
    /// A block's address, or `None` if it does not fit.
    fn alloc(&mut self, bytes: u64) -> Result<Option<u64>, Failure>;
    fn free(&mut self, address: u64);
    /// Gives back all that it can.
    fn trim(&mut self) -> Result<(), Failure>;
    /// The stream in whose order blocks may be used.
    fn stream(&self) -> Stream;

    /// The first word of each row as the card has it, or `None` if the data does not fit.
    fn first_words(&mut self, driver: &Driver, data: &[u64]) -> Result<Option<Vec<u64>>, Failure> {
        let Some(address) = self.alloc(size_of_val(data) as u64)? else {
            return Ok(None);
        };
        let (stream, rows) = (self.stream(), data.len() / ROW_LEN);
        // SAFETY: the block is live and of that size, and reading it waits for the upload.
        unsafe {
            driver.queue_upload(address, data.as_ptr().cast(), size_of_val(data), stream)?;
            Ok(Some(read_first_words(driver, address, rows, stream)?))
        }
    }
}

/// Stands in for a kernel.
///
/// # Safety
/// That many rows must be at `address`, in the order of `stream`.
unsafe fn read_first_words(
    driver: &Driver,
    address: u64,
    rows: usize,
    stream: Stream,
) -> Result<Vec<u64>, ebbtide_cuda::Error> {
    let read = |row: usize| {
        let mut word = [0; size_of::<u64>()];
        let address = address + (row * ROW_LEN * word.len()) as u64;
        // SAFETY: the caller's promise.
        unsafe { driver.download(&mut word, address, stream) }.map(|()| u64::from_ne_bytes(word))
    };
    (0..rows).map(read).collect()
}

/// A live block of the side that made it. Only [`Side::free`] or the side's end frees it.
pub struct SideBlock {
    address: u64,
    bytes: u64,
}

impl SideBlock {
    fn stamp_addresses(&self) -> impl Iterator<Item = u64> {
        let end = self.address + self.bytes.saturating_sub(size_of::<u64>() as u64);
        (self.address..end).step_by(STAMP_EVERY_BYTES)
    }
}

pub struct Side<'c> {
    pub budget_bytes: u64,
    card: &'c OpenCard,
    allocator: Box<dyn Allocator>,
    free_at_start_bytes: u64,
}

impl<'c> Side<'c> {
    pub fn new(
        card: &'c OpenCard,
        budget_bytes: u64,
        allocator: Box<dyn Allocator>,
    ) -> Result<Self, Failure> {
        Ok(Self {
            budget_bytes,
            card,
            allocator,
            free_at_start_bytes: card.free_bytes()?,
        })
    }

    /// How much less the driver has free than when the side began.
    pub fn held_bytes(&self) -> Result<u64, Failure> {
        let free_bytes = self.card.free_bytes()?;
        Ok(self.free_at_start_bytes.saturating_sub(free_bytes))
    }

    /// A block, or `None` if it does not fit.
    pub fn try_alloc(&mut self, bytes: u64) -> Result<Option<SideBlock>, Failure> {
        let address = self.allocator.alloc(bytes)?;
        Ok(address.map(|address| SideBlock { address, bytes }))
    }

    /// A block that the budget has room for.
    pub fn alloc(&mut self, bytes: u64) -> Result<SideBlock, Failure> {
        self.try_alloc(bytes)?.ok_or_else(|| {
            Failure::does_not_fit(format!(
                "the demo could not get {}; another program may have filled the card",
                Bytes(bytes)
            ))
        })
    }

    pub fn free(&mut self, block: SideBlock) {
        self.allocator.free(block.address);
    }

    pub fn trim(&mut self) -> Result<(), Failure> {
        self.allocator.trim()
    }

    /// As [`Allocator::first_words`].
    pub fn first_words(&mut self, data: &[u64]) -> Result<Option<Vec<u64>>, Failure> {
        self.allocator.first_words(self.card.driver, data)
    }

    /// Writes into each page of a block its own address.
    pub fn stamp(&self, block: &SideBlock) -> Result<(), Failure> {
        let (driver, stream) = (self.card.driver, self.allocator.stream());
        for address in block.stamp_addresses() {
            // SAFETY: the stamp lies inside a live block, used on its allocator's stream.
            unsafe { driver.upload(address, &address.to_ne_bytes(), stream) }?;
        }
        Ok(())
    }

    /// Whether a block still has all that [`Self::stamp`] wrote.
    pub fn is_stamped(&self, block: &SideBlock) -> Result<bool, Failure> {
        let (driver, stream) = (self.card.driver, self.allocator.stream());
        for address in block.stamp_addresses() {
            let mut found = [0; size_of::<u64>()];
            // SAFETY: as in `stamp`.
            unsafe { driver.download(&mut found, address, stream) }?;
            if found != address.to_ne_bytes() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

pub struct Pool {
    buffers: HashMap<u64, Buffer<u8>>,
    stream: ebbtide::Stream,
    manager: Manager,
}

impl Pool {
    /// With the defaults of `ebbtide run`.
    pub fn new(budget_bytes: u64, compacts: bool) -> Result<Self, Failure> {
        let mut builder = Manager::builder(0).keep(Settings::default().keep);
        if compacts {
            // SAFETY: such a case does all of its work on this thread, and captures nothing.
            builder = unsafe { builder.compacts() };
        }
        let manager = builder.capacity(budget_bytes).build()?;
        Ok(Self {
            buffers: HashMap::new(),
            stream: manager.stream()?,
            manager,
        })
    }
}

impl Allocator for Pool {
    fn alloc(&mut self, bytes: u64) -> Result<Option<u64>, Failure> {
        let buffer = match self.stream.alloc(bytes as usize) {
            Err(ebbtide::Error::OutOfMemory(_)) => return Ok(None),
            result => result?,
        };
        let address = buffer.device_ptr();
        self.buffers.insert(address, buffer);
        Ok(Some(address))
    }

    fn free(&mut self, address: u64) {
        self.buffers.remove(&address);
    }

    fn trim(&mut self) -> Result<(), Failure> {
        self.manager.trim()?;
        Ok(())
    }

    fn stream(&self) -> Stream {
        // SAFETY: the handle is used only while the pool, which owns the stream, is borrowed.
        unsafe { Stream::from_raw(self.stream.as_raw(), Stream::LEGACY) }
    }

    fn first_words(&mut self, driver: &Driver, data: &[u64]) -> Result<Option<Vec<u64>>, Failure> {
        let read = |chunk: Chunk<Buffer<u64>>| {
            let (rows, input) = (chunk.rows.len(), chunk.input);
            // SAFETY: the buffer holds those rows, and keeps its stream alive.
            Ok(unsafe {
                let stream = Stream::from_raw(input.stream().as_raw(), Stream::LEGACY);
                read_first_words(driver, input.device_ptr(), rows, stream)
            }?)
        };
        let rows = Source::new(data).in_rows_of(ROW_LEN);
        Pipeline::new(&self.manager)
            .reduce(rows, read, |earlier, later| Ok([earlier, later].concat()))
            .map_err(|stopped| Failure::system(stopped.cause))
    }
}
