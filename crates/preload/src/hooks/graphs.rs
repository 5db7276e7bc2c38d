//! Tells [`ebbtide_manager::Graphs`] what is captured, and where it goes from there.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};

use ebbtide_cuda::Stream;
use ebbtide_cuda::sys::{self, CUgraphNodeParams, CUresult};
use ebbtide_manager::{Engine, Graphs};
use ebbtide_os::process;
use parking_lot::Mutex;

use super::Call;
use super::operands::Operands;

type Ptr = *mut c_void;

/// It starts true, since hooks that come late may come in a capture. The first call that finds none
/// clears it.
static MAY_BE_CAPTURING: AtomicBool = AtomicBool::new(true);
/// Keeps the start of a capture from coming between that finding and the clearing.
static CHANGING: Mutex<()> = Mutex::new(());

#[inline(always)]
pub fn may_be_capturing() -> bool {
    MAY_BE_CAPTURING.load(Ordering::Relaxed)
}

/// Call once the engine knows of a capture, and before any work is added to it.
pub fn watch_captures() {
    let _changing = CHANGING.lock();
    MAY_BE_CAPTURING.store(true, Ordering::Relaxed);
}

/// Says whether a capture is under way, and cleans up after the last one if not.
pub fn is_capturing(engine: &Engine) -> bool {
    if may_be_capturing() && !engine.contexts().is_capturing() {
        let _changing = CHANGING.lock();
        if !engine.contexts().is_capturing() {
            MAY_BE_CAPTURING.store(false, Ordering::Relaxed);
            engine.graphs().forget_unfinished();
        }
    }
    may_be_capturing()
}

/// Notes what some work points into, if a capture has taken it. The kernel has been loaded by now, so
/// asking about its parameters loads nothing.
///
/// # Safety
/// The driver must have just accepted `operands`.
pub unsafe fn note_work(engine: &Engine, stream: Stream, operands: Operands) {
    if is_capturing(engine)
        && process::is_running()
        && stream != Stream::LEGACY
        && !matches!(operands, Operands::Nothing | Operands::Graph(_))
        && let Some(graph) = engine.driver().captured_graph(stream)
    {
        // SAFETY: the caller's promise.
        (engine.graphs()).capture(graph, |mut visit| unsafe {
            operands.each(engine, &mut visit)
        });
    }
}

/// Makes the call, and then tells of it if it has succeeded.
pub fn after(call: &Call<impl Fn() -> CUresult>, tell: impl FnOnce(&Graphs)) -> CUresult {
    let result = call.forward();
    if result == sys::CUDA_SUCCESS {
        tell(call.state.engine.graphs());
    }
    result
}

/// For a call that puts a clone of `graph`, or an executable graph, in `out`.
///
/// # Safety
/// The arguments must be those of the call, here and below.
pub unsafe fn copy(call: &Call<impl Fn() -> CUresult>, graph: Ptr, out: *mut Ptr) -> CUresult {
    // SAFETY: the driver has just written through it.
    after(call, |it| it.copy(graph as usize, unsafe { *out } as usize))
}

/// `operands` is called once the driver has accepted them.
pub unsafe fn add_work(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut Ptr,
    graph: Ptr,
    operands: impl FnOnce() -> Operands,
) -> CUresult {
    // SAFETY: the caller's promise, and the driver has just written the node's handle.
    after(call, |graphs| unsafe {
        let (node, engine) = (*out as usize, &call.state.engine);
        graphs.add_node(graph as usize, node);
        graphs.set_node(None, node, |mut visit| operands().each(engine, &mut visit));
    })
}

/// XLA changes hundreds of nodes at each step, so they are read only in a process that may spill.
pub unsafe fn set_work(
    call: &Call<impl Fn() -> CUresult>,
    executable: Option<Ptr>,
    node: Ptr,
    operands: impl FnOnce() -> Operands,
) -> CUresult {
    let engine = &call.state.engine;
    let may_spill = |card| engine.reclaimer().spill().allowed_bytes(card).is_some();
    after(call, |graphs| {
        if engine.cards().iter().next().is_some_and(may_spill) {
            // SAFETY: the caller's promise.
            let words =
                |mut visit: &mut dyn FnMut(u64)| unsafe { operands().each(engine, &mut visit) };
            graphs.set_node(executable.map(|it| it as usize), node as usize, words);
        }
    })
}

pub unsafe fn add_node(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut Ptr,
    graph: Ptr,
    node: *const CUgraphNodeParams,
) -> CUresult {
    // SAFETY: the driver has just accepted the node, and written its handle and those of its bodies.
    let as_work = || unsafe { add_work(call, out, graph, || Operands::of_node(node)) };
    // SAFETY: the same.
    after(&call.with(as_work), |graphs| unsafe {
        let (graph, [first, second, third]) = (graph as usize, (*node).reserved1);
        match (*node).type_ {
            // The words are a `CUDA_CHILD_GRAPH_NODE_PARAMS`.
            sys::CU_GRAPH_NODE_TYPE_GRAPH => {
                graphs.embed(first as usize, graph, *out as usize);
                if second as i32 == sys::CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE {
                    graphs.give_to(first as usize, graph);
                }
            }
            // They are a `CUDA_CONDITIONAL_NODE_PARAMS`, whose `size` is the upper half of the second.
            sys::CU_GRAPH_NODE_TYPE_CONDITIONAL => (0..second >> 32)
                .for_each(|it| graphs.give_to(*(third as *const usize).add(it as usize), graph)),
            _ => {}
        }
    })
}

/// It is forgotten first, since another thread may get the same handle at once.
pub fn destroy(call: &Call<impl Fn() -> CUresult>, graph: Ptr) -> CUresult {
    call.state.engine.graphs().destroy(graph as usize);
    call.forward()
}
