//! The calls with which streams, captures and contexts begin and end. Seeing them is what lets the
//! engine fence lazily. Once the process is exiting it fences no more, and they are only forwarded.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};

use ebbtide_cuda::sys::{self, CUcontext, CUdevice, CUresult};
use ebbtide_cuda::{Context, Event, Stream};
use ebbtide_manager::{Cause, Lifecycle};
use ebbtide_os::process;
use parking_lot::{Mutex, RwLock};

use super::{Call, code, copy_nodes, forward, graphs, launch_fast_path, operands, overhead};
use crate::frameworks::{python, torch};
use crate::report::control;
use crate::state::State;
use crate::tracking::recorder;

#[derive(Default)]
pub struct ContextHandles {
    /// Written from a context's end until we have forgotten it, and read while a context or stream
    /// is made: the driver hands out the same handles again at once.
    lock: RwLock<()>,
    /// An entry for each `cuCtxAttach`, which one `cuCtxDetach` undoes without ending the context.
    attached: Mutex<Vec<Context>>,
}

/// Lets `wrapper` decide when the call is forwarded. The closure that it gets says whether the call succeeded.
fn around(
    call: &Call<impl Fn() -> CUresult>,
    wrapper: impl FnOnce(Lifecycle<'_>, &mut dyn FnMut() -> bool),
) -> CUresult {
    if !process::is_running() {
        return call.forward();
    }
    let mut result = sys::CUDA_ERROR_UNKNOWN;
    wrapper(call.state.engine.lifecycle(), &mut || {
        result = call.forward();
        result == sys::CUDA_SUCCESS
    });
    result
}

pub fn create_stream(call: &Call<impl Fn() -> CUresult>, flags: c_uint) -> CUresult {
    let (engine, handles) = (&call.state.engine, &call.state.handles.lock);
    let create = || {
        let _handles = handles.read_recursive();
        if flags & sys::CU_STREAM_NON_BLOCKING == 0
            && let Ok((context, _)) = engine.contexts().current()
        {
            engine.lifecycle().note_blocking_stream(context);
        }
        call.forward()
    };
    overhead::measure(&call.with(create), Cause::Streams)
}

/// `check` is what the call does for each free that the driver would not count as work.
fn with_frees(
    call: &Call<impl Fn() -> CUresult>,
    stream: Stream,
    check: impl Fn(&Event) -> CUresult,
) -> CUresult {
    let of_frees = Cell::new(sys::CUDA_SUCCESS);
    let also = |event: &Event| of_frees.set(of_frees.get().max(check(event)));
    let result = around(call, |lifecycle, call| {
        lifecycle.wait_for_stream(stream, call, also)
    });
    result.max(of_frees.get())
}

pub fn query_stream(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    with_frees(call, stream, |event| match event.is_done() {
        Ok(false) => sys::CUDA_ERROR_NOT_READY,
        _ => sys::CUDA_SUCCESS,
    })
}

pub fn synchronize_stream(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    with_frees(call, stream, |event| code(event.wait()))
}

pub fn destroy_stream(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    around(call, |lifecycle, destroy| {
        lifecycle.destroy_stream(stream, || _ = destroy())
    })
}

pub fn begin_capture(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    torch::note_capture();
    around(call, |lifecycle, begin| {
        lifecycle.begin_capture(stream, begin);
        graphs::watch_captures();
    })
}

/// # Safety
/// The arguments must be those of the call, here and below.
pub unsafe fn end_capture(
    call: &Call<impl Fn() -> CUresult>,
    stream: Stream,
    graph: *mut *mut c_void,
) -> CUresult {
    let engine = &call.state.engine;
    around(call, |lifecycle, end| {
        let mut copies = Vec::new();
        lifecycle.end_capture(stream, || {
            if end() && !graph.is_null() {
                // SAFETY: the driver has just written through it, and the program has not seen that.
                unsafe {
                    engine.graphs().finish(*graph as usize);
                    graphs::note_nodes(engine, *graph);
                    copies = copy_nodes::on_host(engine, *graph);
                }
            }
        });
        graphs::is_capturing(engine);
        // SAFETY: the same.
        unsafe { copy_nodes::set_again(engine, copies) };
    })
}

pub unsafe fn retain_primary(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut CUcontext,
    device: CUdevice,
) -> CUresult {
    let (state, handles) = (call.state, call.state.handles.lock.read_recursive());
    if !process::is_running() || state.engine.driver().primary_is_active(device) != Ok(true) {
        drop(handles);
        // SAFETY: the caller's promise.
        return unsafe { create_context(call, out, device) };
    }
    let result = call.forward();
    if result == sys::CUDA_SUCCESS {
        // SAFETY: the driver has just put a context there.
        let context = unsafe { Context::from_raw(*out) };
        // It may have begun unseen, with a green context.
        let _ = (state.engine.contexts().card_of(context)).map(|it| state.engine.cards().open(it));
        drop(handles);
        note_context(state, context);
    }
    result
}

/// Notes the contexts that are older than the hooks: the primary ones, and the calling thread's.
pub fn find_contexts(state: &State) {
    // Finding a primary context retains it, which must not outlast the program's last release.
    let _handles = state.handles.lock.read_recursive();
    state.engine.cards().find_contexts();
    let _ = state.engine.cards().current();
}

/// Notes another such context, which owns a block that `is_there`.
pub fn find_context(state: &State, context: Context, is_there: impl FnOnce() -> bool) {
    let _handles = state.handles.lock.read_recursive();
    let _ = is_there().then(|| state.engine.contexts().card_of(context));
}

pub unsafe fn create_context(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut CUcontext,
    device: CUdevice,
) -> CUresult {
    let refused_by_the_driver = Cell::new(false);
    let create = || {
        // This stands if a shared limit has no room, and the driver is not asked.
        let mut result = sys::CUDA_ERROR_OUT_OF_MEMORY;
        let mut handles = None;
        (call.state.engine.lifecycle()).create_context(device as usize, || {
            handles = Some(call.state.handles.lock.read_recursive());
            result = call.forward();
            // SAFETY: the driver has just put a context there.
            (result == sys::CUDA_SUCCESS).then(|| unsafe { Context::from_raw(*out) })
        });
        refused_by_the_driver.set(handles.is_some());
        result
    };
    let mut result = create();
    if result == sys::CUDA_ERROR_OUT_OF_MEMORY && refused_by_the_driver.get() {
        result = forward::retry_unsized(&call.with(create), usize::try_from(device).ok());
    }
    if result == sys::CUDA_SUCCESS && process::is_running() {
        // SAFETY: as above.
        note_context(call.state, unsafe { Context::from_raw(*out) });
    }
    result
}

/// Starts what a process needs once it has a context.
pub fn note_context(state: &'static State, context: Context) {
    launch_fast_path::note_context(context);
    python::note_context();
    control::start(state);
    recorder::start(state);
}

/// Forwards a call that may end `context`, and does if it succeeds and `has_ended` then says so.
fn ending(
    call: &Call<impl Fn() -> CUresult>,
    context: Option<Context>,
    has_ended: impl FnOnce() -> bool,
) -> CUresult {
    let Some(context) = context else {
        return call.forward();
    };
    // cuda.core gives up its context as Python ends, before any exit handler of ours has run.
    if ebbtide_sites::python_has_ended() {
        recorder::exiting();
    }
    around(call, |lifecycle, end| {
        lifecycle.end_context(
            context,
            || end() && has_ended(),
            || {
                launch_fast_path::clear();
                operands::forget_kernels();
                call.state.pinned.end_context(context);
                call.state.blocks.end_context(&call.state.engine, context)
            },
        )
    })
}

/// Only the driver knows whether a release is the last.
fn ending_primary(call: &Call<impl Fn() -> CUresult>, device: CUdevice) -> CUresult {
    let driver = call.state.engine.driver();
    ending(call, driver.active_primary(device).ok().flatten(), || {
        driver.primary_is_active(device) != Ok(true)
    })
}

fn exclusively(call: &Call<impl Fn() -> CUresult>, end: impl FnOnce() -> CUresult) -> CUresult {
    if !process::is_running() {
        return call.forward();
    }
    let _handles = call.state.handles.lock.write();
    end()
}

pub fn end_primary(call: &Call<impl Fn() -> CUresult>, device: CUdevice) -> CUresult {
    exclusively(call, || ending_primary(call, device))
}

pub unsafe fn destroy_context(call: &Call<impl Fn() -> CUresult>, context: CUcontext) -> CUresult {
    // SAFETY: from here on the handle is only compared.
    let context = unsafe { Context::from_raw(context) };
    call.state
        .handles
        .attached
        .lock()
        .retain(|&attached| attached != context);
    exclusively(call, || ending(call, Some(context), || true))
}

pub fn attach(call: &Call<impl Fn() -> CUresult>) -> CUresult {
    let result = call.forward();
    let context = call
        .state
        .engine
        .contexts()
        .current()
        .ok()
        .filter(|_| result == sys::CUDA_SUCCESS);
    call.state
        .handles
        .attached
        .lock()
        .extend(context.map(|(context, _)| context));
    result
}

pub unsafe fn detach(call: &Call<impl Fn() -> CUresult>, context: CUcontext) -> CUresult {
    let mut attached = call.state.handles.attached.lock();
    let entry = attached
        .iter()
        .position(|attached| attached.as_raw() == context)
        .map(|index| attached.remove(index));
    drop(attached);
    if entry.is_some() {
        call.forward()
    } else {
        // SAFETY: the caller's promise.
        unsafe { destroy_context(call, context) }
    }
}

/// A green context holds a reference to its card's primary context, which may end with it.
pub unsafe fn destroy_green_context(
    call: &Call<impl Fn() -> CUresult>,
    green: *mut c_void,
) -> CUresult {
    let driver = call.state.engine.driver();
    exclusively(call, || {
        // SAFETY: the caller's promise.
        let context = unsafe { driver.context_of_green(green) }.ok();
        let end_green = call.with(|| ending(call, context, || true));
        match context.and_then(|context| driver.device_of(context).ok()) {
            Some(device) => ending_primary(&end_green, device),
            None => end_green.forward(),
        }
    })
}
