//! Copies between cards. With no peer access the driver stages a plain copy of its own memory through
//! the host, but refuses one of mapped pages. A peer copy is staged for both, so it becomes one.
//! It is queued on the stream, since the synchronous calls do not wait for such a copy either.

use ebbtide_cuda::sys::{self, CUDA_MEMCPY2D, CUDA_MEMCPY3D, CUresult};
use ebbtide_cuda::{Context, Stream};
use ebbtide_manager::Engine;

use super::{Call, LAUNCH_GATE, code, forward, launch_fast_path};

/// Whether a copy on `stream` can go straight to the driver.
#[inline(always)]
pub fn is_ordinary(stream: Stream) -> bool {
    forward::is_ordinary(stream) && !launch_fast_path::has_had_several_contexts()
}

/// A context for each end, if both are on cards and one is pooled memory that `stream` cannot reach.
fn peers(engine: &Engine, ends: [u64; 2], stream: Stream) -> Option<[Context; 2]> {
    let pooled = ends.map(|address| engine.cards().at(address));
    let imported = ends.map(|address| engine.imports().block_at(address).ok());
    (0..2).find(|&end| pooled[end].is_some() || imported[end].is_some())?;
    let here = engine.contexts().card_of_stream(stream).ok()?;
    (0..2).find(|&end| match pooled[end] {
        Some(card) => !card.is_accessible_from(here),
        None => engine.imports().is_accessible_from(ends[end], here) == Some(false),
    })?;
    let context = |end: usize| {
        if let Some(block) = imported[end] {
            return Some(block.context);
        }
        let card = match pooled[end] {
            Some(card) => card.device().index(),
            None => engine.driver().device_memory_at(ends[end])?.card,
        };
        engine.contexts().any_on(card)
    };
    Some([context(0)?, context(1)?])
}

/// # Safety
/// The arguments must be those of the call, here and below.
pub unsafe fn linear(
    call: &Call<impl Fn() -> CUresult>,
    to: u64,
    from: u64,
    bytes: usize,
    stream: Stream,
) -> CUresult {
    let Some([target, source]) = peers(&call.state.engine, [to, from], stream) else {
        return forward::submit(call, stream);
    };
    let (driver, target, source) = (call.state.engine.driver(), target.as_raw(), source.as_raw());
    let _pass = LAUNCH_GATE.pass();
    // SAFETY: the caller's promise, and the contexts are alive.
    code(unsafe { driver.cuMemcpyPeerAsync(to, target, from, source, bytes, stream.as_raw()) })
}

/// The same copy, as far as it is between addresses on cards.
pub fn in_3d(copy: &CUDA_MEMCPY2D) -> CUDA_MEMCPY3D {
    CUDA_MEMCPY3D {
        srcXInBytes: copy.srcXInBytes,
        srcY: copy.srcY,
        srcMemoryType: copy.srcMemoryType,
        srcDevice: copy.srcDevice,
        srcPitch: copy.srcPitch,
        dstXInBytes: copy.dstXInBytes,
        dstY: copy.dstY,
        dstMemoryType: copy.dstMemoryType,
        dstDevice: copy.dstDevice,
        dstPitch: copy.dstPitch,
        srcHeight: copy.srcY + copy.Height,
        dstHeight: copy.dstY + copy.Height,
        WidthInBytes: copy.WidthInBytes,
        Height: copy.Height,
        Depth: 1,
        ..CUDA_MEMCPY3D::default()
    }
}

pub unsafe fn shaped(
    call: &Call<impl Fn() -> CUresult>,
    copy: Option<CUDA_MEMCPY3D>,
    stream: Stream,
) -> CUresult {
    let by_address = |kind| [sys::CU_MEMORYTYPE_DEVICE, sys::CU_MEMORYTYPE_UNIFIED].contains(&kind);
    let copy = copy.filter(|it| by_address(it.dstMemoryType) && by_address(it.srcMemoryType));
    let peers = copy.and_then(|it| peers(&call.state.engine, [it.dstDevice, it.srcDevice], stream));
    let (Some(mut copy), Some([target, source])) = (copy, peers) else {
        return forward::submit(call, stream);
    };
    // A peer copy's parameters are the same, with the contexts in the reserved fields.
    (copy.reserved0, copy.reserved1) = (source.as_raw(), target.as_raw());
    let driver = call.state.engine.driver();
    let _pass = LAUNCH_GATE.pass();
    // SAFETY: the caller's promise, and the contexts are alive.
    code(unsafe { driver.cuMemcpy3DPeerAsync((&raw const copy).cast(), stream.as_raw()) })
}
