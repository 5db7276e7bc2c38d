//! Virtual memory management: reserved addresses, physical pages, and mappings of one to the other.
//! None of these calls waits for work, needs a context or disturbs a capture.

use std::ffi::c_int;
use std::sync::Arc;

use crate::abi::{Grant, Location, Out, PageProperties, array, calls};
use crate::code::{INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Result, require};
use crate::device::{HOST_NODE, LOCATION_DEVICE};
use crate::ipc::{DESCRIPTION_BYTES, POSIX_DESCRIPTOR};
use crate::memory::{Access, GRANULARITY, Owner, Region};
use crate::state::{Handle, State};
use crate::store::{Span, Store};
use crate::{inject, settings};

/// An address is taken as a hint only for aligned multiples of this.
const HINT_GRANULARITY: u64 = 32 << 20;
const TYPE_PINNED: c_int = 1;
const LOCATION_HOST: c_int = 2;
const LOCATION_HOST_NUMA: c_int = 3;
/// Keeps offsets in the store from overflowing, since no capacity bounds a page in host memory.
const MAX_PAGE_BYTES: u64 = 1 << 44;

pub struct Page {
    pub bytes: u64,
    /// `None` for host memory.
    pub device: Option<usize>,
    pub store: Arc<Store>,
    pub offset: u64,
    pub exportable: bool,
    pub rdma: bool,
    /// The program's references to the handle.
    pub handles: u32,
    /// Those, and its mappings.
    pub references: u32,
}

fn require_granular(values: &[u64]) -> Result {
    require(values.iter().all(|it| it % GRANULARITY == 0), INVALID_VALUE)
}

impl State {
    /// The first address and size of the reservation that holds `address`.
    pub fn reservation_at(&self, address: u64) -> Option<(u64, u64)> {
        let (&start, span) = self.reservations.range(..=address).next_back()?;
        (address - start < span.bytes).then_some((start, span.bytes))
    }

    pub fn unreference_page(&mut self, handle: Handle) {
        let Some(page) = self.pages.get_mut(&handle) else {
            return;
        };
        page.references -= 1;
        if page.references > 0 {
            return;
        }
        // An imported page stays its creator's.
        if Arc::ptr_eq(&page.store, &self.store) {
            self.store
                .discard(page.offset, page.bytes + DESCRIPTION_BYTES);
            match page.device {
                Some(device) => self.share.give(device, page.bytes),
                None => inject::give_host_page(page.bytes),
            }
        }
        self.pages.remove(&handle);
    }

    fn reserve(&mut self, bytes: u64, alignment: u64, hint: u64) -> Result<u64> {
        require_granular(&[bytes])?;
        require(bytes > 0 && alignment.count_ones() <= 1, INVALID_VALUE)?;
        let alignment = alignment.max(GRANULARITY);
        let is_honoured = hint > 0
            && hint.is_multiple_of(alignment.max(HINT_GRANULARITY))
            && bytes.is_multiple_of(HINT_GRANULARITY);
        let hinted = is_honoured.then(|| Span::device_at(hint, bytes));
        let span = (hinted.flatten()).map_or_else(|| Span::device(bytes, alignment), Ok)?;
        let start = span.start;
        self.reservations.insert(start, span);
        Ok(start)
    }

    fn page_device(&self, properties: &PageProperties) -> Result<Option<usize>> {
        require(properties.common.kind == TYPE_PINNED, INVALID_VALUE)?;
        let location = properties.common.location;
        match location.kind {
            LOCATION_DEVICE => self.device(location.id).map(Some),
            LOCATION_HOST => Ok(None),
            LOCATION_HOST_NUMA if location.id == HOST_NODE && settings::has_host_pages() => {
                Ok(None)
            }
            _ => Err(INVALID_VALUE),
        }
    }

    fn create_page(&mut self, bytes: u64, properties: &PageProperties) -> Result<Handle> {
        let device = self.page_device(properties)?;
        let exportable = properties.common.handle_types == POSIX_DESCRIPTOR;
        let rdma = properties.rdma != 0;
        require(
            !(exportable && settings::pages_lack("export")),
            NOT_SUPPORTED,
        )?;
        require(
            !(rdma && (device.is_none() || settings::pages_lack("rdma"))),
            INVALID_VALUE,
        )?;
        require_granular(&[bytes])?;
        require(bytes > 0, INVALID_VALUE)?;
        require(bytes <= MAX_PAGE_BYTES, OUT_OF_MEMORY)?;
        match device {
            Some(device) => self.charge(device, bytes)?,
            None => inject::take_host_page(bytes)?,
        }
        let page = Page {
            bytes,
            device,
            store: self.store.clone(),
            offset: self.store.extend(bytes + DESCRIPTION_BYTES),
            exportable,
            rdma,
            handles: 1,
            references: 1,
        };
        let handle = self.new_handle();
        self.pages.insert(handle, page);
        Ok(handle)
    }

    pub fn held_page(&mut self, handle: Handle) -> Result<&mut Page> {
        let page = self.pages.get_mut(&handle);
        page.filter(|page| page.handles > 0).ok_or(INVALID_VALUE)
    }

    fn map(&mut self, address: u64, bytes: u64, offset: u64, handle: Handle) -> Result {
        require_granular(&[address, bytes])?;
        // It may lie across adjacent reservations.
        let mut end = address;
        while end - address < bytes {
            let (start, reserved) = self.reservation_at(end).ok_or(INVALID_VALUE)?;
            end = start + reserved;
        }
        require(!self.is_occupied(address, bytes), INVALID_VALUE)?;
        let id = self.new_handle() as u64;
        let page = self.held_page(handle)?;
        require(offset == 0 && bytes == page.bytes, NOT_SUPPORTED)?;
        page.references += 1;
        let region = Region {
            id,
            bytes,
            device: page.device.unwrap_or(0),
            owner: Owner::Page(handle, Access::default()),
            store: page.store.clone(),
            offset: page.offset,
            sync_memops: false,
            pending: false,
            _span: None,
        };
        self.regions.insert(address, region);
        Ok(())
    }

    /// The first address of each mapping in a range, which they must cover exactly.
    fn mappings(&self, start: u64, bytes: u64) -> Result<Vec<u64>> {
        let (mut found, mut covered) = (Vec::new(), 0);
        while covered < bytes {
            let region = self.regions.get(&(start + covered)).ok_or(INVALID_VALUE)?;
            require(matches!(region.owner, Owner::Page(..)), INVALID_VALUE)?;
            found.push(start + covered);
            covered += region.bytes;
        }
        require(bytes > 0 && covered == bytes, INVALID_VALUE)?;
        Ok(found)
    }

    fn set_access(&mut self, start: u64, bytes: u64, grants: &[Grant]) -> Result {
        let grants = self.parse_grants(grants)?;
        self.mappings(start, bytes)?;
        for (_, region) in self.regions.range_mut(start..start + bytes) {
            if let Owner::Page(_, access) = &mut region.owner {
                for &(device, flags) in &grants {
                    access[device] = flags;
                }
            }
        }
        Ok(())
    }

    fn mapping_at(&self, address: u64) -> Result<(Handle, Access)> {
        match self.region_at(address).map(|(_, region)| region.owner) {
            Some(Owner::Page(handle, access)) => Ok((handle, access)),
            _ => Err(INVALID_VALUE),
        }
    }
}

calls! {
    started;
    [cuMemGetAllocationGranularity since 10020]
    (bytes: Out<u64>, properties: Option<&PageProperties>, _option: c_int) |call| {
        call.page_device(properties.ok_or(INVALID_VALUE)?)?;
        bytes.set(GRANULARITY)
    }
    [cuMemAddressReserve since 10020]
    (address: Out<u64>, bytes: u64, alignment: u64, hint: u64, flags: u64) |call| {
        require(flags == 0, INVALID_VALUE)?;
        address.fill(|| call.reserve(bytes, alignment, hint))
    }
    [cuMemAddressFree since 10020] (address: u64, bytes: u64) |call| {
        require(call.reservation_at(address) == Some((address, bytes)), INVALID_VALUE)?;
        require(!call.is_occupied(address, bytes), INVALID_VALUE)?;
        call.reservations.remove(&address);
        Ok(())
    }
    [cuMemCreate since 10020]
    (page: Out<Handle>, bytes: u64, properties: Option<&PageProperties>, flags: u64) |call| {
        require(flags == 0, INVALID_VALUE)?;
        page.fill(|| call.create_page(bytes, properties.ok_or(INVALID_VALUE)?))
    }
    [cuMemRetainAllocationHandle since 11000] (page: Out<Handle>, address: u64) |call| {
        let (handle, _) = call.mapping_at(address)?;
        page.set(handle)?;
        let page = call.pages.get_mut(&handle).ok_or(INVALID_VALUE)?;
        page.handles += 1;
        page.references += 1;
        Ok(())
    }
    [cuMemRelease since 10020] (page: Handle) |call| {
        call.held_page(page)?.handles -= 1;
        call.unreference_page(page);
        Ok(())
    }
    [cuMemMap since 10020]
    (address: u64, bytes: u64, offset: u64, page: Handle, flags: u64) |call| {
        require(flags == 0, INVALID_VALUE)?;
        call.map(address, bytes, offset, page)
    }
    [cuMemUnmap since 10020] (address: u64, bytes: u64) |call| {
        for mapping in call.mappings(address, bytes)? {
            call.remove_region(mapping);
        }
        Ok(())
    }
    [cuMemSetAccess since 10020]
    (address: u64, bytes: u64, grants: *const Grant, count: usize) |call| {
        // SAFETY: the caller gave the array's length.
        call.set_access(address, bytes, unsafe { array(grants, count) }?)
    }
    [cuMemGetAccess since 10020]
    (flags: Out<u64>, location: Option<&Location>, address: u64) |call| {
        let device = call.device_at(*location.ok_or(INVALID_VALUE)?)?;
        flags.set(call.mapping_at(address)?.1[device].into())
    }
}
