//! The demo's "without": a caching allocator of the kind that frameworks keep.
//!
//! It takes segments from `cuMemAlloc` and keeps them. A request goes to the smallest gap that fits.
//! When the budget or the driver refuses, it frees the segments that are wholly unused, and tries
//! again.

use std::collections::BTreeMap;

use ebbtide_cuda::{Allocation, Driver, Stream};

use super::side::Allocator;
use crate::failure::Failure;

const ALIGNMENT_BYTES: u64 = 512;

pub struct Caching {
    driver: &'static Driver,
    limit_bytes: u64,
    segments: Vec<Segment>,
}

struct Segment {
    memory: Allocation,
    bytes: u64,
    /// Where each live block starts and ends. Free neighbours thus merge by themselves.
    live: BTreeMap<u64, u64>,
}

impl Segment {
    /// The size and address of each gap between live blocks.
    fn gaps(&self) -> impl Iterator<Item = (u64, u64)> {
        let base = self.memory.address();
        let starts = [base].into_iter().chain(self.live.values().copied());
        let ends = self.live.keys().copied().chain([base + self.bytes]);
        starts.zip(ends).map(|(start, end)| (end - start, start))
    }
}

impl Caching {
    pub fn new(driver: &'static Driver, limit_bytes: u64) -> Self {
        Self {
            driver,
            limit_bytes,
            segments: Vec::new(),
        }
    }

    fn place(&mut self, bytes: u64) -> Option<u64> {
        let segments = self.segments.iter().enumerate();
        let ((_, address), index) = segments
            .flat_map(|(index, segment)| segment.gaps().map(move |gap| (gap, index)))
            .filter(|&((gap_bytes, _), _)| gap_bytes >= bytes)
            .min()?;
        self.segments[index].live.insert(address, address + bytes);
        Some(address)
    }

    /// Adds a segment, if the budget and the driver allow it.
    fn grow(&mut self, bytes: u64) -> Result<bool, Failure> {
        let held_bytes: u64 = self.segments.iter().map(|segment| segment.bytes).sum();
        if held_bytes + bytes > self.limit_bytes {
            return Ok(false);
        }
        let memory = match Allocation::new(self.driver, bytes) {
            Err(error) if error.is_out_of_memory() => return Ok(false),
            result => result?,
        };
        self.segments.push(Segment {
            memory,
            bytes,
            live: BTreeMap::new(),
        });
        Ok(true)
    }
}

impl Allocator for Caching {
    fn alloc(&mut self, bytes: u64) -> Result<Option<u64>, Failure> {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT_BYTES);
        if let Some(address) = self.place(bytes) {
            return Ok(Some(address));
        }
        if !self.grow(bytes)? {
            self.trim()?;
            self.grow(bytes)?;
        }
        Ok(self.place(bytes))
    }

    fn free(&mut self, address: u64) {
        for segment in &mut self.segments {
            segment.live.remove(&address);
        }
    }

    fn trim(&mut self) -> Result<(), Failure> {
        self.segments.retain(|segment| !segment.live.is_empty());
        Ok(())
    }

    fn stream(&self) -> Stream {
        Stream::LEGACY
    }
}
