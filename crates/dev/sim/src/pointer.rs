//! What the driver says about an address.

use std::ffi::{c_int, c_uint, c_void};
use std::fs::File;
use std::os::fd::IntoRawFd;

use crate::abi::{Out, array, calls};
use crate::code::{INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, OPERATING_SYSTEM, Result, require};
use crate::host;
use crate::memory::Owner;
use crate::state::{self, State};

// `CUpointer_attribute`.
const CONTEXT: c_int = 1;
const MEMORY_TYPE: c_int = 2;
const DEVICE_POINTER: c_int = 3;
const HOST_POINTER: c_int = 4;
const SYNC_MEMOPS: c_int = 6;
const BUFFER_ID: c_int = 7;
const IS_MANAGED: c_int = 8;
const DEVICE_ORDINAL: c_int = 9;
const IS_LEGACY_IPC_CAPABLE: c_int = 10;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;
const MAPPED: c_int = 13;
const ALLOWED_HANDLE_TYPES: c_int = 14;
const IS_RDMA_CAPABLE: c_int = 15;
const MEMPOOL_HANDLE: c_int = 17;
const MAPPING_SIZE: c_int = 18;
const MAPPING_BASE: c_int = 19;
const MEMORY_BLOCK_ID: c_int = 20;

const MEMORY_TYPE_HOST: u64 = 1;
const MEMORY_TYPE_DEVICE: u64 = 2;
const NO_DEVICE_ORDINAL: c_int = -2;

impl State {
    /// `None` where the attribute does not apply to the address.
    fn pointer_attribute(&self, attribute: c_int, address: u64) -> Option<u64> {
        let (start, region) = self.region_at(address)?;
        // The range of a mapped page is its whole reservation.
        let range = self
            .reservation_at(address)
            .unwrap_or((start, region.bytes));
        Some(match (attribute, region.owner) {
            (CONTEXT, Owner::Context(context) | Owner::Host(context, _)) => context as u64,
            (CONTEXT, Owner::Opened(opened)) => opened.context as u64,
            (SYNC_MEMOPS, _) => region.sync_memops.into(),
            (ALLOWED_HANDLE_TYPES, Owner::Page(page, _)) => self.pages[&page].exportable.into(),
            (IS_RDMA_CAPABLE, Owner::Page(page, _)) => self.pages[&page].rdma.into(),
            (MEMORY_TYPE, Owner::Host(_, kind)) if kind != host::Kind::Managed => MEMORY_TYPE_HOST,
            (MEMORY_TYPE, Owner::Page(page, _)) if self.pages[&page].device.is_none() => {
                MEMORY_TYPE_HOST
            }
            (MEMORY_TYPE, _) => MEMORY_TYPE_DEVICE,
            (DEVICE_POINTER, _) | (HOST_POINTER, Owner::Host(..)) => address,
            (HOST_POINTER, _) => return None,
            (BUFFER_ID | MEMORY_BLOCK_ID, _) => region.id,
            (MAPPING_BASE, _) => start,
            (MAPPING_SIZE, _) => region.bytes,
            (DEVICE_ORDINAL, _) => region.device as u64,
            (RANGE_START, _) => range.0,
            (RANGE_SIZE, _) => range.1,
            (MEMPOOL_HANDLE, Owner::Pool(pool)) => pool as u64,
            (IS_MANAGED, Owner::Pool(pool)) => self.pools.get(&pool)?.managed.into(),
            (IS_MANAGED, Owner::Host(_, host::Kind::Managed))
            | (IS_LEGACY_IPC_CAPABLE | IS_RDMA_CAPABLE, Owner::Context(_))
            | (MAPPED, _) => 1,
            _ => 0,
        })
    }
}

fn answer(attribute: c_int, out: &Out<c_void>, value: u64) -> Result {
    // SAFETY: these are the attributes' widths in `cuda.h`.
    unsafe {
        match attribute {
            MEMORY_TYPE
            | SYNC_MEMOPS
            | IS_MANAGED
            | DEVICE_ORDINAL
            | IS_LEGACY_IPC_CAPABLE
            | IS_RDMA_CAPABLE
            | MAPPED => out.set_as(value as c_uint),
            CONTEXT | DEVICE_POINTER | HOST_POINTER | BUFFER_ID | RANGE_START | RANGE_SIZE
            | MEMPOOL_HANDLE | MAPPING_SIZE | MAPPING_BASE | MEMORY_BLOCK_ID
            | ALLOWED_HANDLE_TYPES => out.set_as(value),
            _ => Err(INVALID_VALUE),
        }
    }
}

/// Whether host memory is mapped at `address`. No hook changes the answer.
#[unsafe(no_mangle)]
extern "C" fn ebbtide_sim_is_on_host(address: u64) -> bool {
    state::lock()
        .is_ok_and(|it| it.pointer_attribute(MEMORY_TYPE, address) == Some(MEMORY_TYPE_HOST))
}

calls! {
    started;
    [cuPointerGetAttribute since 4000] (out: Out<c_void>, attribute: c_int, address: u64) |call| {
        answer(attribute, &out, call.pointer_attribute(attribute, address).ok_or(INVALID_VALUE)?)
    }
    [cuPointerGetAttributes since 7000]
    (count: c_uint, attributes: *const c_int, outs: *const Out<c_void>, address: u64) |call| {
        // SAFETY: the caller gave the length of both arrays.
        let (attributes, outs) =
            unsafe { (array(attributes, count as usize)?, array(outs, count as usize)?) };
        // Unlike the call for one attribute, this one succeeds for any address.
        attributes.iter().zip(outs).try_for_each(|(&attribute, out)| {
            let absent = if attribute == DEVICE_ORDINAL { NO_DEVICE_ORDINAL as u64 } else { 0 };
            answer(attribute, out, call.pointer_attribute(attribute, address).unwrap_or(absent))
        })
    }
    [cuMemGetAddressRange_v2 since 3020] (base: Out<u64>, bytes: Out<u64>, address: u64) |call| {
        call.current()?;
        let (start, region) = call.region_at(address).ok_or(NOT_FOUND)?;
        base.offer(start);
        bytes.offer(region.bytes);
        Ok(())
    }
    // No network card is simulated, so the descriptor leads nowhere.
    [cuMemGetHandleForAddressRange since 11070]
    (descriptor: Out<c_int>, address: u64, _bytes: usize, _kind: c_int, _flags: u64) |call| {
        require(call.pointer_attribute(IS_RDMA_CAPABLE, address) == Some(1), INVALID_VALUE)?;
        descriptor.fill(|| Ok(File::open("/dev/null").map_err(|_| OPERATING_SYSTEM)?.into_raw_fd()))
    }
    [cuPointerSetAttribute since 6000] (value: Option<&c_uint>, attribute: c_int, address: u64) |call| {
        require(attribute == SYNC_MEMOPS, INVALID_VALUE)?;
        let (start, region) = call.region_at(address).ok_or(INVALID_VALUE)?;
        require(!matches!(region.owner, Owner::Page(..)), NOT_SUPPORTED)?;
        let on = *value.ok_or(INVALID_VALUE)? != 0;
        call.regions.entry(start).and_modify(|region| region.sync_memops = on);
        Ok(())
    }
}
