//! Tells [`ebbtide_manager::Graphs`] what is captured, and where it goes from there.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};

use ebbtide_cuda::Stream;
use ebbtide_cuda::sys::{self, CUgraphNodeParams, CUresult};
use ebbtide_manager::{Engine, Graphs, TABLE_BYTES};
use ebbtide_os::process;
use parking_lot::Mutex;

use super::operands::{Operands, each_word};
use super::{Call, copy_nodes, forward};
use crate::state::State;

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
pub unsafe fn note_work(state: &State, stream: Stream, operands: Operands) {
    let engine = &state.engine;
    if is_capturing(engine)
        && process::is_running()
        && stream != Stream::LEGACY
        && !matches!(operands, Operands::Nothing | Operands::Graph(_))
        && let Some(graph) = engine.driver().captured_graph(stream)
    {
        // SAFETY: the caller's promise.
        (engine.graphs()).capture(graph, |visit| unsafe { each_input(state, operands, visit) });
    }
}

/// Shows `visit` whatever may be an address in `operands`, and in the tables in pinned memory that they
/// point into. A graph uploads such a table at each launch.
///
/// # Safety
/// As for [`Operands::each`].
unsafe fn each_input(state: &State, operands: Operands, visit: &mut dyn FnMut(u64)) {
    let reads_tables = state.pinned.bytes() > 0 && state.engine.graphs().may_keep_blocks();
    let mut follow = |word| {
        visit(word);
        if reads_tables {
            (state.pinned).with_block_at(word, |block| {
                let start = word.next_multiple_of(size_of::<u64>() as u64);
                let bytes = (block.address + block.bytes).saturating_sub(start) as usize;
                if block.bytes < TABLE_BYTES {
                    // SAFETY: these bytes are in the block, which is not freed meanwhile.
                    unsafe { each_word(start as Ptr, bytes, &mut |it| visit(it)) };
                }
            });
        }
    };
    // SAFETY: the caller's promise.
    unsafe { operands.each(&state.engine, &mut follow) };
}

/// XLA changes hundreds of nodes at each step, so changes are followed only where they can matter.
fn follows_changes(engine: &Engine) -> bool {
    engine.reclaimer().spill().is_allowed() || engine.graphs().may_keep_blocks()
}

/// Notes the nodes of a graph that was captured or cloned. A call that changes one does not name its graph.
///
/// # Safety
/// `graph` must be alive, and in no other thread's use.
pub unsafe fn note_nodes(engine: &Engine, graph: Ptr) {
    if follows_changes(engine) {
        // SAFETY: the caller's promise.
        let nodes = unsafe { engine.driver().nodes(graph) }.into_iter();
        (engine.graphs()).add_nodes(graph as usize, nodes.map(|it| it as usize));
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

/// # Safety
/// The arguments must be those of the call, here and below.
pub unsafe fn instantiate(
    call: &Call<impl Fn() -> CUresult>,
    graph: Ptr,
    out: *mut Ptr,
) -> CUresult {
    // SAFETY: the driver has just written through it.
    let executable = || unsafe { *out } as usize;
    after(call, |it| it.instantiate(graph as usize, executable()))
}

pub unsafe fn clone(call: &Call<impl Fn() -> CUresult>, graph: Ptr, out: *mut Ptr) -> CUresult {
    // SAFETY: the driver has just written through it, and the program has not seen that.
    after(call, |graphs| unsafe {
        graphs.copy(graph as usize, *out as usize);
        note_nodes(&call.state.engine, *out);
    })
}

pub unsafe fn add_work(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut Ptr,
    graph: Ptr,
    operands: Operands,
) -> CUresult {
    // SAFETY: the caller's promise.
    let add = || unsafe { copy_nodes::forward(call, operands) };
    // SAFETY: the same, and the driver has just written the node's handle.
    after(&call.with(add), |graphs| unsafe {
        let node = *out as usize;
        graphs.add_nodes(graph as usize, [node]);
        graphs.set_node(None, node, |visit| each_input(call.state, operands, visit));
    })
}

pub unsafe fn add_child(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut Ptr,
    graph: Ptr,
    child: Ptr,
) -> CUresult {
    after(call, |graphs| {
        // SAFETY: the driver has just written the node's handle.
        let node = unsafe { *out } as usize;
        graphs.add_nodes(graph as usize, [node]);
        graphs.set_child(None, node, child as usize);
    })
}

pub unsafe fn set_work(
    call: &Call<impl Fn() -> CUresult>,
    executable: Option<Ptr>,
    node: Ptr,
    operands: Operands,
) -> CUresult {
    // SAFETY: the caller's promise.
    let set = || unsafe { copy_nodes::forward(call, operands) };
    let set = || forward::with_retry(&call.with(set));
    after(&call.with(set), |graphs| {
        if follows_changes(&call.state.engine) {
            // SAFETY: the same.
            let words =
                |visit: &mut dyn FnMut(u64)| unsafe { each_input(call.state, operands, visit) };
            graphs.set_node(executable.map(|it| it as usize), node as usize, words);
        }
    })
}

/// The same for a node of any type.
pub unsafe fn set_node(
    call: &Call<impl Fn() -> CUresult>,
    executable: Option<Ptr>,
    node: Ptr,
    work: *const CUgraphNodeParams,
) -> CUresult {
    // SAFETY: the caller's promise. The first word of a child's parameters is its graph.
    unsafe {
        match work.as_ref() {
            Some(work) if work.type_ == sys::CU_GRAPH_NODE_TYPE_GRAPH => {
                let (parent, child) = (executable.map(|it| it as usize), work.reserved1[0]);
                after(call, |it| {
                    it.set_child(parent, node as usize, child as usize)
                })
            }
            _ => set_work(call, executable, node, Operands::of_node(work)),
        }
    }
}

pub unsafe fn add_node(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut Ptr,
    graph: Ptr,
    node: *const CUgraphNodeParams,
) -> CUresult {
    // SAFETY: the driver has just accepted the node, and written its handle and those of its bodies.
    let as_work = || unsafe { add_work(call, out, graph, Operands::of_node(node)) };
    // SAFETY: the same.
    after(&call.with(as_work), |graphs| unsafe {
        let (graph, [first, second, third]) = (graph as usize, (*node).reserved1);
        match (*node).type_ {
            // The words are a `CUDA_CHILD_GRAPH_NODE_PARAMS`.
            sys::CU_GRAPH_NODE_TYPE_GRAPH => {
                graphs.set_child(None, *out as usize, first as usize);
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
