//! Physical pages, the reserved addresses that they are mapped at, and plain allocations.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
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

/// A range of device addresses with nothing behind it until pages are mapped. Offsets count from
/// its base.
pub struct Reservation {
    driver: &'static Driver,
    base: u64,
    bytes: u64,
    /// For a range that is reserved page by page.
    pieces: Option<Mutex<Pieces>>,
}

/// The length of each of the driver's reservations, by its offset.
type Pieces = BTreeMap<u64, u64>;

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
            pieces: None,
        })
    }

    /// A range that takes addresses only while a page is mapped at them, so that the rest do not count
    /// towards `ulimit -v`. `base` should lie where nothing else is likely to be put.
    pub fn on_demand(driver: &'static Driver, base: u64, bytes: u64) -> Self {
        Self {
            driver,
            base,
            bytes,
            pieces: Some(Mutex::default()),
        }
    }

    fn pieces(&self) -> Option<MutexGuard<'_, Pieces>> {
        Some((self.pieces.as_ref()?.lock()).unwrap_or_else(PoisonError::into_inner))
    }

    /// Makes sure that the addresses for a page are ours. Says whether the driver gave those, since it
    /// takes an address only as a hint.
    pub fn claim(&self, offset: u64, bytes: u64) -> Result<bool, Error> {
        (self.pieces()).map_or(Ok(true), |mut pieces| {
            self.add_piece(&mut pieces, offset, bytes)
        })
    }

    fn add_piece(&self, pieces: &mut Pieces, offset: u64, bytes: u64) -> Result<bool, Error> {
        let (driver, wanted) = (self.driver, self.base + offset);
        // SAFETY: the output is a local.
        let given = output(|given| unsafe {
            driver.cuMemAddressReserve(given, bytes as usize, 0, wanted, 0)
        })?;
        match given == wanted {
            true => _ = pieces.insert(offset, bytes),
            false => self.free(given, bytes),
        }
        Ok(given == wanted)
    }

    /// Replaces the claims in `range`, where nothing is mapped, by one for each offset and size in
    /// `parts`. No other thread sees the moment between. After a failure it can be called again.
    pub fn divide_claim(&self, range: Range<u64>, parts: &[(u64, u64)]) -> Result<(), Error> {
        let Some(mut pieces) = self.pieces() else {
            return Ok(());
        };
        let claimed = pieces.range(range).map(|(&offset, &bytes)| (offset, bytes));
        for (offset, bytes) in claimed.filter(|it| !parts.contains(it)).collect::<Vec<_>>() {
            // SAFETY: we own these addresses, and the driver refuses while anything is mapped at them.
            unsafe { (self.driver).cuMemAddressFree(self.base + offset, bytes as usize) }?;
            pieces.remove(&offset);
        }
        for &(offset, bytes) in parts {
            if !pieces.contains_key(&offset) && !self.add_piece(&mut pieces, offset, bytes)? {
                let code = sys::CUDA_ERROR_OUT_OF_MEMORY;
                return Err(self.driver.error("cuMemAddressReserve", code));
            }
        }
        Ok(())
    }

    /// Undoes [`Self::claim`], once nothing is mapped there.
    pub fn unclaim(&self, offset: u64) {
        if let Some(bytes) = self.pieces().and_then(|mut pieces| pieces.remove(&offset)) {
            self.free(self.base + offset, bytes);
        }
    }

    fn free(&self, address: u64, bytes: u64) {
        // SAFETY: we own these addresses, and the driver refuses while anything is mapped at them.
        let _ = unsafe { self.driver.cuMemAddressFree(address, bytes as usize) };
    }

    /// How many addresses from `offset` on lie in the same reservation of the driver's.
    #[cold]
    fn reserved_bytes_from(&self, offset: u64) -> u64 {
        let end = self.pieces().map_or(self.bytes, |pieces| {
            let piece = pieces.range(..=offset).next_back();
            piece.map_or(0, |(start, bytes)| start + bytes)
        });
        end.saturating_sub(offset)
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
        let is_ours = |offset| self.pieces.is_none() || self.reserved_bytes_from(offset) > 0;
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
        let (mut offset, end) = (offset, offset + bytes);
        // One call for each reservation. For addresses that are not ours, the driver gives the error.
        while offset < end {
            let bytes = self.reserved_bytes_from(offset).clamp(1, end - offset);
            let address = self.base + offset;
            // SAFETY: the pointer and the count describe `access`.
            unsafe {
                (self.driver).cuMemSetAccess(address, bytes as usize, access.as_ptr(), access.len())
            }?;
            offset += bytes;
        }
        Ok(())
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
        let pieces = self.pieces().map(|mut pieces| std::mem::take(&mut *pieces));
        for (offset, bytes) in pieces.unwrap_or_else(|| [(0, self.bytes)].into()) {
            self.free(self.base + offset, bytes);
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
