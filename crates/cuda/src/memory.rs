//! Physical pages, the reserved addresses that they are mapped at, and plain allocations.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::driver::output;
use crate::sys::{
    self, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR as DESCRIPTOR, CUdevice, CUmemAccessDesc,
    CUmemAllocationProp, CUmemLocation,
};
use crate::{Driver, Error};

/// Who can reach a page besides its own process. It is fixed when the page is created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageFeatures {
    /// Other processes, through [`Page::export`].
    pub exportable: bool,
    /// Network cards. A host page cannot have this.
    pub rdma: bool,
}

impl PageFeatures {
    /// What every driver can create.
    pub const NONE: Self = Self {
        exportable: false,
        rdma: false,
    };
}

fn properties(device: CUdevice, features: PageFeatures) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: if features.exportable { DESCRIPTOR } else { 0 },
        location: CUmemLocation::device(device),
        gpuDirectRDMACapable: features.rdma.into(),
        ..Default::default()
    }
}

impl Driver {
    /// What every page's size and address must be a multiple of.
    pub fn granularity(&self, device: CUdevice) -> Result<u64, Error> {
        let (mut bytes, wanted) = (0, sys::CU_MEM_ALLOC_GRANULARITY_MINIMUM);
        let properties = properties(device, PageFeatures::NONE);
        // SAFETY: both pointers are to locals.
        unsafe { self.cuMemGetAllocationGranularity(&mut bytes, &properties, wanted) }?;
        Ok(bytes as u64)
    }
}

/// Physical memory on a card. It goes back to the driver once it is dropped and mapped nowhere.
pub struct Page {
    driver: &'static Driver,
    handle: u64,
    bytes: u64,
}

impl Page {
    /// Takes `bytes` from a card.
    pub fn new(
        driver: &'static Driver,
        device: CUdevice,
        bytes: u64,
        features: PageFeatures,
    ) -> Result<Self, Error> {
        Self::with(driver, bytes, &properties(device, features))
    }

    /// Takes `bytes` of pinned host memory, as near to a card as there is.
    pub fn on_host(
        driver: &'static Driver,
        device: CUdevice,
        bytes: u64,
        features: PageFeatures,
    ) -> Result<Self, Error> {
        // The attribute is -1 on a machine with one node.
        let id = driver
            .device_attribute(device, sys::CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID)?
            .max(0);
        let location = CUmemLocation {
            type_: sys::CU_MEM_LOCATION_TYPE_HOST_NUMA,
            id,
        };
        Self::with(
            driver,
            bytes,
            &CUmemAllocationProp {
                location,
                ..properties(device, features)
            },
        )
    }

    fn with(
        driver: &'static Driver,
        bytes: u64,
        properties: &CUmemAllocationProp,
    ) -> Result<Self, Error> {
        // SAFETY: the output is a local, and the properties are borrowed for the call.
        let handle =
            output(|handle| unsafe { driver.cuMemCreate(handle, bytes as usize, properties, 0) })?;
        Ok(Self {
            driver,
            handle,
            bytes,
        })
    }

    /// A reference to another process's page of `bytes`. The descriptor may be closed afterwards.
    pub fn import(
        driver: &'static Driver,
        descriptor: BorrowedFd<'_>,
        bytes: u64,
    ) -> Result<Self, Error> {
        let number = descriptor.as_raw_fd() as usize as *mut c_void;
        // SAFETY: the output is a local, and for this type the pointer is only a number.
        let handle = output(|handle| unsafe {
            driver.cuMemImportFromShareableHandle(handle, number, DESCRIPTOR)
        })?;
        Ok(Self {
            driver,
            handle,
            bytes,
        })
    }

    /// A descriptor for [`Self::import`]. It keeps the memory alive for as long as it is open.
    pub fn export(&self) -> Result<OwnedFd, Error> {
        let mut number: RawFd = -1;
        let out = (&raw mut number).cast();
        // SAFETY: for this type the output is a descriptor, which is new and ours.
        unsafe {
            (self.driver).cuMemExportToShareableHandle(out, self.handle, DESCRIPTOR, 0)?;
            Ok(OwnedFd::from_raw_fd(number))
        }
    }

    /// Its size.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// A number that no other page has while this one lives.
    pub fn id(&self) -> u64 {
        self.handle
    }

    /// Drops the page, or hands it back if the driver refuses, so that it can be tried again.
    pub fn release(self) -> Result<(), Self> {
        // SAFETY: we own the handle, and forget it on success.
        if unsafe { self.driver.cuMemRelease(self.handle) }.is_err() {
            return Err(self);
        }
        std::mem::forget(self);
        Ok(())
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        // SAFETY: we own the handle. Mappings keep the memory alive by themselves.
        let _ = unsafe { self.driver.cuMemRelease(self.handle) };
    }
}

/// The driver reserves at a chosen address only in aligned multiples of this. A page may lie across two.
const CHUNK_BYTES: u64 = 32 << 20;

/// The length of each claim, by its offset. A chunk is reserved for as long as one overlaps it.
#[derive(Default)]
struct Claims(BTreeMap<u64, u64>);

impl Claims {
    fn overlap(&self, offset: u64, bytes: u64) -> bool {
        let last = self.0.range(..offset + bytes).next_back();
        last.is_some_and(|(start, bytes)| start + bytes > offset)
    }

    /// The offsets of the chunks under these addresses that no claim overlaps.
    fn unclaimed_chunks(&self, offset: u64, bytes: u64) -> Vec<u64> {
        let chunks = offset / CHUNK_BYTES..(offset + bytes).div_ceil(CHUNK_BYTES);
        let starts = chunks.map(|chunk| chunk * CHUNK_BYTES);
        starts
            .filter(|&at| !self.overlap(at, CHUNK_BYTES))
            .collect()
    }
}

/// A range of device addresses with nothing behind it until pages are mapped. Offsets count from
/// its base.
pub struct Reservation {
    driver: &'static Driver,
    base: u64,
    bytes: u64,
    /// For a range that is reserved on demand.
    claims: Option<Mutex<Claims>>,
}

impl Reservation {
    /// Reserves `bytes` of addresses.
    pub fn new(driver: &'static Driver, bytes: u64) -> Result<Self, Error> {
        // SAFETY: the output is a local.
        let base =
            output(|base| unsafe { driver.cuMemAddressReserve(base, bytes as usize, 0, 0, 0) })?;
        Ok(Self {
            driver,
            base,
            bytes,
            claims: None,
        })
    }

    /// A range that takes addresses only while a page is mapped at them, so that the rest do not count
    /// towards `ulimit -v`. `base` is a multiple of a gibibyte, where nothing else is likely to be put.
    pub fn on_demand(driver: &'static Driver, base: u64, bytes: u64) -> Self {
        Self {
            driver,
            base,
            bytes,
            claims: Some(Mutex::default()),
        }
    }

    /// Whether it was made by [`Self::on_demand`].
    pub fn is_on_demand(&self) -> bool {
        self.claims.is_some()
    }

    fn claims(&self) -> Option<MutexGuard<'_, Claims>> {
        Some((self.claims.as_ref()?.lock()).unwrap_or_else(PoisonError::into_inner))
    }

    /// Makes sure that the addresses for a page are ours. Says whether the driver gave those, since it
    /// takes an address only as a hint.
    pub fn claim(&self, offset: u64, bytes: u64) -> Result<bool, Error> {
        let Some(mut claims) = self.claims() else {
            return Ok(true);
        };
        let chunks = claims.unclaimed_chunks(offset, bytes);
        for (index, &chunk) in chunks.iter().enumerate() {
            let reserved = self.reserve_chunk(self.base + chunk);
            if reserved != Ok(true) {
                self.free_chunks(&chunks[..index]);
                return reserved;
            }
        }
        claims.0.insert(offset, bytes);
        Ok(true)
    }

    fn reserve_chunk(&self, wanted: u64) -> Result<bool, Error> {
        // SAFETY: the output is a local.
        let given = output(|given| unsafe {
            (self.driver).cuMemAddressReserve(given, CHUNK_BYTES as usize, 0, wanted, 0)
        })?;
        if given != wanted {
            self.free(given, CHUNK_BYTES);
        }
        Ok(given == wanted)
    }

    /// Replaces the claim at `offset` by one for each offset and size in `parts`, which lie within it.
    pub fn divide_claim(&self, offset: u64, parts: impl Iterator<Item = (u64, u64)>) {
        if let Some(mut claims) = self.claims()
            && let Some(bytes) = claims.0.remove(&offset)
        {
            claims.0.extend(parts);
            self.free_chunks(&claims.unclaimed_chunks(offset, bytes));
        }
    }

    /// Undoes [`Self::claim`], once nothing is mapped there.
    pub fn unclaim(&self, offset: u64) {
        self.divide_claim(offset, std::iter::empty());
    }

    fn free_chunks(&self, offsets: &[u64]) {
        (offsets.iter()).for_each(|offset| self.free(self.base + offset, CHUNK_BYTES));
    }

    fn free(&self, address: u64, bytes: u64) {
        // SAFETY: we own these addresses, and the driver refuses while anything is mapped at them.
        let _ = unsafe { self.driver.cuMemAddressFree(address, bytes as usize) };
    }

    #[cold]
    fn is_claimed(&self, offset: u64) -> bool {
        self.claims().is_some_and(|it| it.overlap(offset, 1))
    }

    /// The first address.
    #[inline]
    pub fn base(&self) -> u64 {
        self.base
    }

    /// Its length.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The offset of `address`, if it lies in the range and is ours.
    #[inline]
    pub fn offset_of(&self, address: u64) -> Option<u64> {
        let is_ours = |offset| self.claims.is_none() || self.is_claimed(offset);
        Some(address.wrapping_sub(self.base))
            .filter(|&offset| offset < self.bytes && is_ours(offset))
    }

    /// Maps a whole page at addresses that have been claimed. Nobody can use it before [`Self::allow`].
    pub fn map(&self, offset: u64, page: &Page) -> Result<(), Error> {
        // SAFETY: the driver refuses addresses that are unreserved or mapped already.
        unsafe {
            self.driver
                .cuMemMap(self.base + offset, page.bytes as usize, 0, page.handle, 0)
        }
    }

    /// Lets `devices` read and write a run of mapped pages.
    pub fn allow(&self, offset: u64, bytes: u64, devices: &[CUdevice]) -> Result<(), Error> {
        let flags = sys::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access: Vec<_> = devices
            .iter()
            .map(|&device| CUmemAccessDesc {
                location: CUmemLocation::device(device),
                flags,
            })
            .collect();
        let address = self.base + offset;
        // SAFETY: the pointer and the count describe `access`.
        unsafe {
            (self.driver).cuMemSetAccess(address, bytes as usize, access.as_ptr(), access.len())
        }
    }

    /// Unmaps a page, and gives up its claim. The driver does not wait for kernels: one that still
    /// uses the address faults.
    pub fn unmap(&self, offset: u64, bytes: u64) -> Result<(), Error> {
        self.unmap_only(offset, bytes)?;
        self.unclaim(offset);
        Ok(())
    }

    /// The same, but the claim stays for another page.
    pub fn unmap_only(&self, offset: u64, bytes: u64) -> Result<(), Error> {
        // SAFETY: no host reference points into device addresses.
        unsafe { self.driver.cuMemUnmap(self.base + offset, bytes as usize) }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let offsets = (self.claims()).map(|claims| Vec::from_iter(claims.0.keys().copied()));
        match offsets {
            Some(offsets) => offsets.into_iter().for_each(|offset| self.unclaim(offset)),
            None => self.free(self.base, self.bytes),
        }
    }
}

/// A plain `cuMemAlloc` block. Dropping it waits for the GPU, and frees it.
pub struct Allocation {
    driver: &'static Driver,
    address: u64,
}

impl Allocation {
    /// Takes `bytes` from the card of the current context, which must outlive the block.
    pub fn new(driver: &'static Driver, bytes: u64) -> Result<Self, Error> {
        // SAFETY: the output is a local.
        let address = output(|address| unsafe { driver.cuMemAlloc_v2(address, bytes as usize) })?;
        Ok(Self { driver, address })
    }

    /// The first address.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: we own the block.
        let _ = unsafe { self.driver.cuMemFree_v2(self.address) };
    }
}
