//! Questions whose answers the pool or the limit changes. For the address of a pooled block, ours or
//! another process's, the driver would answer for the page, or for the whole range.

use std::ffi::{c_int, c_uint, c_void};

use ebbtide_cuda::sys::{self, CUdeviceptr, CUresult};
use ebbtide_manager::{Block, Error, Imported, Ordering};

use super::alloc::refusal;
use super::{Call, pins};
use crate::state::State;

/// What is at an address whose page we have mapped.
#[derive(Clone, Copy)]
pub enum Found {
    Pooled(Block),
    Imported(Imported),
    Nothing,
}

/// An attribute's value.
#[derive(PartialEq)]
enum Answer {
    /// 64 bits, which are 0 for memory that is not allocated.
    Word(u64),
    /// The header gives these no width. They fit the first byte, and the driver has cleared the rest.
    Flag(bool),
}

impl Found {
    /// `None` if the address is none of ours.
    pub fn at(state: &State, address: u64) -> Option<Self> {
        let found = match state.engine.block_at(address) {
            Err(Error::Foreign(_)) => state.engine.imports().block_at(address).map(Self::Imported),
            pooled => pooled.map(Self::Pooled),
        };
        match found {
            Err(Error::NotLive(_)) => Some(Self::Nothing),
            found => found.ok(),
        }
    }

    fn card(self) -> Option<usize> {
        match self {
            Self::Pooled(block) => Some(block.card),
            Self::Imported(block) => Some(block.card),
            Self::Nothing => None,
        }
    }

    /// The block's address and size.
    fn range(self) -> Option<(u64, u64)> {
        match self {
            Self::Pooled(block) => Some((block.address, block.bytes)),
            Self::Imported(block) => Some((block.address, block.bytes)),
            Self::Nothing => None,
        }
    }

    /// Our answer, where the driver's would describe the page.
    fn answer(self, state: &State, attribute: c_int) -> Option<Answer> {
        use sys::*;
        let is_async = |it: Block| matches!(it.ordering, Some(Ordering::StreamOrdered(_)));
        let (cards, (start, bytes)) = (state.engine.cards(), self.range().unwrap_or_default());
        Some(match (attribute, self) {
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR | CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, _) => {
                Answer::Word(start)
            }
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE | CU_POINTER_ATTRIBUTE_MAPPING_SIZE, _) => {
                Answer::Word(bytes)
            }
            (CU_POINTER_ATTRIBUTE_BUFFER_ID | CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID, _) => {
                Answer::Word(match self {
                    Self::Imported(block) => block.buffer_id,
                    _ => state.engine.buffer_id(start).unwrap_or(0),
                })
            }
            (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, Self::Pooled(block)) if is_async(block) => {
                Answer::Word(state.default_pools.handle(&state.engine, block.card)? as u64)
            }
            (CU_POINTER_ATTRIBUTE_CONTEXT, Self::Pooled(block)) if !is_async(block) => {
                // The frameworks' arrays stand for `cudaMalloc` memory of the primary context.
                let primary = || state.engine.driver().active_primary(block.card as _).ok()?;
                let own = state.blocks.get(start).and_then(|entry| entry.context());
                Answer::Word(own.or_else(primary)?.as_raw() as u64)
            }
            (CU_POINTER_ATTRIBUTE_CONTEXT, Self::Imported(block)) => {
                Answer::Word(block.context.as_raw() as u64)
            }
            (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, Self::Pooled(block)) => {
                Answer::Flag(cards.is_exportable(block))
            }
            (CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, Self::Pooled(_)) => {
                Answer::Flag(cards.exports().has_sync_memops(start))
            }
            (CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, Self::Imported(block)) => {
                Answer::Flag(block.sync_memops)
            }
            // A caller would go on to ask for the page's handle.
            (CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, _) => Answer::Flag(false),
            _ => return None,
        })
    }
}

/// # Safety
/// The arguments must be those of the call, here and below.
pub unsafe fn address_range(
    call: &Call<impl Fn() -> CUresult>,
    base: *mut CUdeviceptr,
    bytes: *mut usize,
    address: CUdeviceptr,
) -> CUresult {
    let Some(found) = Found::at(call.state, address) else {
        return call.forward();
    };
    let Some(range) = found.range() else {
        return sys::CUDA_ERROR_NOT_FOUND;
    };
    if let Found::Pooled(block) = found
        && pins::is_nccl_calling()
    {
        pins::pin(&call.state.engine, block);
    }
    let result = call.forward();
    if result == sys::CUDA_SUCCESS {
        for (output, answer) in [(base, range.0), (bytes.cast(), range.1)] {
            // SAFETY: each output is null, or the driver has just written 64 bits through it.
            if let Some(output) = unsafe { output.as_mut() } {
                *output = answer;
            }
        }
    }
    result
}

/// Whether we may have another answer than the driver. Triton asks for one of the others at each
/// argument of each launch, so they must cost no look-up.
fn is_about_the_block(attribute: c_int) -> bool {
    use sys::*;
    !matches!(
        attribute,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE
            | CU_POINTER_ATTRIBUTE_DEVICE_POINTER
            | CU_POINTER_ATTRIBUTE_HOST_POINTER
            | CU_POINTER_ATTRIBUTE_IS_MANAGED
            | CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    )
}

fn answer(state: &State, attribute: c_int, address: u64) -> Option<Answer> {
    is_about_the_block(attribute).then(|| Found::at(state, address)?.answer(state, attribute))?
}

/// The driver calls a page host memory while it is there, but a program must not see it move.
///
/// # Safety
/// The driver must have just written the attribute's value.
#[inline]
unsafe fn hide_the_host(state: &State, attribute: c_int, value: *mut c_void, address: u64) {
    let card = || Found::at(state, address)?.card();
    let number = value.cast::<c_uint>();
    // SAFETY: the caller's promise. Each attribute has the width that it is read with.
    unsafe {
        // A page on its card has the right answers, and costs no look-up.
        match attribute {
            sys::CU_POINTER_ATTRIBUTE_MEMORY_TYPE
                if number.read_unaligned() == sys::CU_MEMORYTYPE_HOST =>
            {
                card().inspect(|_| number.write_unaligned(sys::CU_MEMORYTYPE_DEVICE));
            }
            sys::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
                let home = state
                    .engine
                    .cards()
                    .at(address)
                    .map(|it| it.device().index());
                if home != Some(number.read_unaligned() as usize) {
                    card().inspect(|&card| number.write_unaligned(card as c_uint));
                }
            }
            sys::CU_POINTER_ATTRIBUTE_HOST_POINTER if value.cast::<u64>().read_unaligned() != 0 => {
                card().inspect(|_| value.cast::<u64>().write_unaligned(0));
            }
            _ => {}
        }
    }
}

/// The call for one attribute refuses an address that is not allocated.
pub unsafe fn attribute(
    call: &Call<impl Fn() -> CUresult>,
    attribute: c_int,
    value: *mut c_void,
    address: CUdeviceptr,
) -> CUresult {
    if answer(call.state, attribute, address) == Some(Answer::Word(0)) {
        return sys::CUDA_ERROR_INVALID_VALUE;
    }
    let is_ours = || Found::at(call.state, address).is_some();
    if attribute == sys::CU_POINTER_ATTRIBUTE_HOST_POINTER && is_ours() {
        return sys::CUDA_ERROR_INVALID_VALUE;
    }
    // SAFETY: the caller's promise.
    unsafe { attributes(call, 1, &attribute, &value, address) }
}

pub unsafe fn attributes(
    call: &Call<impl Fn() -> CUresult>,
    count: c_uint,
    attributes: *const c_int,
    values: *const *mut c_void,
    address: CUdeviceptr,
) -> CUresult {
    // SAFETY: the caller's promise.
    let registers = |index| pins::is_for_registration(unsafe { *attributes.add(index) });
    let result = match !attributes.is_null() && (0..count as usize).any(registers) {
        true => pins::range(call, address, 1),
        false => call.forward(),
    };
    if result != sys::CUDA_SUCCESS {
        return result;
    }
    for index in 0..count as usize {
        // SAFETY: the driver has just read both lists, and written each value that is not null.
        unsafe {
            let (attribute, value) = (*attributes.add(index), *values.add(index));
            match answer(call.state, attribute, address).filter(|_| !value.is_null()) {
                Some(Answer::Word(word)) => value.cast::<u64>().write_unaligned(word),
                Some(Answer::Flag(flag)) => value.cast::<u8>().write(flag.into()),
                None if value.is_null() => {}
                None => hide_the_host(call.state, attribute, value, address),
            }
        }
    }
    result
}

/// `SYNC_MEMOPS` is the only one that can be set. RDMA libraries do so before they register a block.
pub unsafe fn set_attribute(
    call: &Call<impl Fn() -> CUresult>,
    value: *const c_void,
    attribute: c_int,
    address: CUdeviceptr,
) -> CUresult {
    if attribute != sys::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS || value.is_null() {
        return call.forward();
    }
    // SAFETY: the caller's promise. Programs pass a `bool` as well as the header's `unsigned`.
    let on = unsafe { value.cast::<u8>().read() } != 0;
    match call.state.engine.set_sync_memops(address, on) {
        Ok(()) => sys::CUDA_SUCCESS,
        Err(Error::Foreign(_)) => call.forward(),
        Err(Error::NotLive(_)) => sys::CUDA_ERROR_INVALID_VALUE,
        Err(error) => refusal(&error),
    }
}

/// Answers within the limit. Caches do not count as free, since programs add those themselves.
pub unsafe fn free_memory(
    call: &Call<impl Fn() -> CUresult>,
    free: *mut usize,
    total: *mut usize,
) -> CUresult {
    let (result, engine) = (call.forward(), &call.state.engine);
    if result == sys::CUDA_SUCCESS
        && engine.cards().may_be_limited()
        && let Some((room, limit)) =
            (engine.cards().current().ok()).and_then(|it| it.budget().under_limit())
    {
        for (figure, bound) in [(free, room), (total, limit)] {
            // SAFETY: each output is null, or the driver has just written through it.
            if let Some(figure) = unsafe { figure.as_mut() } {
                *figure = (*figure).min(bound as usize);
            }
        }
    }
    result
}
