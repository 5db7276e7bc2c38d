//! A graph's copy nodes. The driver notes whether each end is on the host as a node's parameters are
//! set, and refuses any update of an executable graph that differs in that. The node runs well wherever
//! its pages have gone since. So parameters are set only while both ends are on the card.

use std::ffi::c_void;
use std::ops::Range;

use ebbtide_cuda::sys::{self, CUDA_MEMCPY3D, CUresult};
use ebbtide_manager::Engine;
use ebbtide_os::process;

use super::Call;
use super::operands::Operands;

type Ptr = *mut c_void;

/// The addresses from which and to which it copies. An array or host memory has none.
fn ends(copy: &CUDA_MEMCPY3D) -> [Range<u64>; 2] {
    let end = |kind, address: u64, [x, y, z]: [usize; 3], pitch: usize, height: usize| {
        let at = |more_x: usize, more_y: usize, more_z: usize| {
            let slices = z.saturating_add(more_z).saturating_mul(height);
            let rows = slices.saturating_add(y).saturating_add(more_y);
            let bytes = rows.saturating_mul(pitch).saturating_add(x);
            address.saturating_add(bytes.saturating_add(more_x) as u64)
        };
        let (rows, slices) = (copy.Height.saturating_sub(1), copy.Depth.saturating_sub(1));
        match kind {
            sys::CU_MEMORYTYPE_DEVICE | sys::CU_MEMORYTYPE_UNIFIED => {
                at(0, 0, 0)..at(copy.WidthInBytes, rows, slices)
            }
            _ => 0..0,
        }
    };
    let (from, to) = (
        [copy.srcXInBytes, copy.srcY, copy.srcZ],
        [copy.dstXInBytes, copy.dstY, copy.dstZ],
    );
    [
        end(
            copy.srcMemoryType,
            copy.srcDevice,
            from,
            copy.srcPitch,
            copy.srcHeight,
        ),
        end(
            copy.dstMemoryType,
            copy.dstDevice,
            to,
            copy.dstPitch,
            copy.dstHeight,
        ),
    ]
}

/// Forwards a call that gives a node these `operands`.
///
/// # Safety
/// They must be those of the call.
pub unsafe fn forward(call: &Call<impl Fn() -> CUresult>, operands: Operands) -> CUresult {
    match operands {
        Operands::CopyNode(copy) if !copy.is_null() && process::is_running() => {
            // SAFETY: the caller's promise.
            let ends = ends(unsafe { &*copy });
            call.state.engine.with_on_card(&ends, |_| call.forward())
        }
        _ => call.forward(),
    }
}

/// The copies that were captured into `graph` with an end on the host. Nothing moves during a capture, so
/// ask before the engine hears that this one has ended.
///
/// # Safety
/// `graph` must be alive, and in no other thread's use.
pub unsafe fn on_host(engine: &Engine, graph: Ptr) -> Vec<(Ptr, CUDA_MEMCPY3D)> {
    let may_have_any = engine.cards().iter().any(|it| it.usage().host_bytes > 0);
    // SAFETY: the caller's promise.
    let nodes = may_have_any.then(|| unsafe { engine.driver().copy_nodes(graph) });
    let nodes = nodes.into_iter().flatten();
    nodes.filter(|it| engine.is_on_host(&ends(&it.1))).collect()
}

/// Sets the parameters of such nodes again, up to the first whose ends cannot come to the card.
///
/// # Safety
/// As for [`on_host`].
pub unsafe fn set_again(engine: &Engine, nodes: Vec<(Ptr, CUDA_MEMCPY3D)>) {
    for (node, copy) in nodes {
        // SAFETY: the caller's promise, and the parameters are the node's own.
        let set = || unsafe { engine.driver().cuGraphMemcpyNodeSetParams(node, &copy) };
        if (engine.with_on_card(&ends(&copy), |is_on_card| is_on_card.then(set))).is_none() {
            break;
        }
    }
}
