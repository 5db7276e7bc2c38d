//! Device work, and the threads that do it: one for each stream that has any.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::code::{OPERATING_SYSTEM, Result};
use crate::copy::Transfer;
use crate::kernel::Launch;
use crate::state::{self, Call, Handle, PROGRESS};
use crate::stream::{Stream, StreamPoint};

pub type HostFunction = unsafe extern "C" fn(*mut c_void);
/// When a stream reached an event.
pub type Stamp = Arc<OnceLock<Instant>>;

#[derive(Clone)]
pub enum Work {
    Wait(Vec<StreamPoint>),
    Stamp(Stamp),
    Call(HostFunction, usize),
    Transfer(Transfer),
    Launch(Launch),
    Free(u64),
    /// The reference keeps the block's memory for as long as a node could allocate it again.
    GraphAllocate(Arc<u64>),
    GraphFree(u64),
}

thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

/// Whether the caller is a host function, which CUDA forbids to call the driver.
pub fn is_worker() -> bool {
    IS_WORKER.get()
}

/// Starts a stream's worker. Nothing joins it: it ends with its queue, or with the process.
pub fn spawn(stream: Stream) -> Result {
    let builder = std::thread::Builder::new().name("sim-stream".into());
    let worker = builder.spawn(move || serve(stream));
    worker.map(drop).map_err(|_| OPERATING_SYSTEM)
}

fn serve(stream: Stream) -> Result {
    IS_WORKER.set(true);
    let mut state = state::lock()?;
    let mut next = state.streams.advance(stream.id, 0);
    while let Some(work) = next {
        state = perform(state, stream, work)?;
        next = state.streams.advance(stream.id, 1);
        PROGRESS.notify_all();
    }
    Ok(())
}

/// After a fault a context runs nothing more, but its queues still drain and its frees still count.
fn perform(mut state: Call, stream: Stream, work: Work) -> Result<Call> {
    let healthy = state.healthy(stream.context).is_ok();
    match work {
        Work::Wait(marks) => state.wait(&marks),
        Work::Stamp(stamp) => _ = stamp.set(Instant::now()),
        Work::Free(address) => state.finish_free(address),
        Work::GraphAllocate(block) => state.set_graph_block_live(*block, true),
        Work::GraphFree(address) => state.set_graph_block_live(address, false),
        Work::Call(function, data) if healthy => {
            drop(state);
            // SAFETY: the program gave both to `cuLaunchHostFunc`.
            unsafe { function(data as *mut c_void) };
            state = state::lock()?;
        }
        Work::Transfer(transfer) if healthy => state = run(state, stream, |it| transfer.run(it))?,
        Work::Launch(launch) if healthy => state = run(state, stream, |it| launch.run(it))?,
        Work::Call(..) | Work::Transfer(_) | Work::Launch(_) => {}
    }
    Ok(state)
}

/// Does work that reaches memory, with the lock released. An error stays with the context.
fn run(state: Call, stream: Stream, work: impl FnOnce(Handle) -> Result) -> Result<Call> {
    drop(state);
    let result = work(stream.context);
    let mut state = state::lock()?;
    if let (Err(code), Some(context)) = (result, state.contexts.get_mut(&stream.context)) {
        context.fault.get_or_insert(code);
    }
    Ok(state)
}
