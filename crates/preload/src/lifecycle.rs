//! The calls with which streams, captures and contexts begin and end. Seeing them is what lets the
//! engine fence lazily. Once the process is exiting it fences no more, and they are only forwarded.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::time::Duration;

use ebbtide_cuda::sys::{self, CUcontext, CUdevice, CUresult};
use ebbtide_cuda::{Context, Stream};
use ebbtide_manager::{Engine, process};
use parking_lot::{Mutex, RwLock};

use crate::hooks::Call;
use crate::{keeper, neighbours, recorder, room, routine};

#[derive(Default)]
pub struct Lifecycle {
    /// Written from a context's end until we have forgotten it, and read while a context or stream
    /// is made: the driver hands out the same handles again at once.
    handles: RwLock<()>,
    /// An entry for each `cuCtxAttach`, which one `cuCtxDetach` undoes without ending the context.
    attached: Mutex<Vec<Context>>,
}

/// Lets `wrapper` decide when the call is forwarded. The closure that it gets says whether the call succeeded.
fn around(
    call: &Call<impl Fn() -> CUresult>,
    wrapper: impl FnOnce(&Engine, &mut dyn FnMut() -> bool),
) -> CUresult {
    if !process::is_running() {
        return call.forward();
    }
    let mut result = sys::CUDA_ERROR_UNKNOWN;
    wrapper(&call.state.engine, &mut || {
        result = call.forward();
        result == sys::CUDA_SUCCESS
    });
    result
}

pub fn create_stream(call: &Call<impl Fn() -> CUresult>, flags: c_uint) -> CUresult {
    let (engine, handles) = (&call.state.engine, &call.state.lifecycle.handles);
    let create = || {
        let _handles = handles.read_recursive();
        if flags & sys::CU_STREAM_NON_BLOCKING == 0
            && let Ok((context, _)) = engine.current()
        {
            engine.note_blocking_stream(context);
        }
        call.forward()
    };
    room::unseen(&call.with(create))
}

/// Forwards a call that queues work. A per-thread stream is a blocking one that nobody creates, so
/// this is where we first see it.
#[inline(always)]
pub fn queue(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    if stream == Stream::PER_THREAD && process::is_running() {
        note_per_thread_stream(&call.state.engine);
    }
    keeper::note_work();
    room::unseen(call)
}

fn note_per_thread_stream(engine: &Engine) {
    thread_local!(static NOTED: Cell<Option<(Context, u64)>> = const { Cell::new(None) });
    let context = engine.driver().current_context();
    let current = context.map(|context| (context, engine.contexts_ended()));
    if let Some((context, _)) = current.filter(|_| NOTED.replace(current) != current) {
        engine.note_blocking_stream(context);
    }
}

pub fn query_stream(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    match call.forward() {
        sys::CUDA_SUCCESS
            if stream != Stream::LEGACY && !call.state.engine.frees_have_run(stream) =>
        {
            sys::CUDA_ERROR_NOT_READY
        }
        result => result,
    }
}

pub fn synchronize_stream(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    loop {
        match query_stream(call, stream) {
            sys::CUDA_ERROR_NOT_READY => std::thread::sleep(Duration::from_micros(50)),
            result => return result,
        }
    }
}

pub fn destroy_stream(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    around(call, |engine, destroy| {
        engine.end_stream(stream, || _ = destroy())
    })
}

pub fn begin_capture(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    around(call, |engine, begin| engine.begin_capture(stream, begin))
}

pub fn end_capture(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    around(call, |engine, end| engine.end_capture(stream, || _ = end()))
}

/// # Safety
/// The arguments must be those of the call, here and below.
pub unsafe fn create_context(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut CUcontext,
    device: CUdevice,
) -> CUresult {
    let Some(claim) = call.state.engine.admit_context(device as usize) else {
        return sys::CUDA_ERROR_OUT_OF_MEMORY;
    };
    let create = || {
        let _handles = call.state.lifecycle.handles.read_recursive();
        let result = call
            .state
            .engine
            .weigh_context(device as usize, || call.forward());
        if result == sys::CUDA_SUCCESS && process::is_running() {
            // SAFETY: the driver has just put a context there.
            let context = unsafe { Context::from_raw(*out) };
            call.state.engine.note_context(context);
            routine::note_context(context);
        }
        result
    };
    let result = room::forward(&call.with(create), 0, || usize::try_from(device).ok());
    drop(claim);
    if result == sys::CUDA_SUCCESS {
        keeper::note_context();
        neighbours::note_context();
    }
    result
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
    around(call, |engine, end| {
        engine.end_context(
            context,
            || end() && has_ended(),
            || {
                routine::forget();
                call.state.direct.end_context(engine, context)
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
    let _handles = call.state.lifecycle.handles.write();
    end()
}

pub fn end_primary(call: &Call<impl Fn() -> CUresult>, device: CUdevice) -> CUresult {
    exclusively(call, || ending_primary(call, device))
}

pub unsafe fn destroy_context(call: &Call<impl Fn() -> CUresult>, context: CUcontext) -> CUresult {
    // SAFETY: from here on the handle is only compared.
    let context = unsafe { Context::from_raw(context) };
    call.state
        .lifecycle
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
        .current()
        .ok()
        .filter(|_| result == sys::CUDA_SUCCESS);
    call.state
        .lifecycle
        .attached
        .lock()
        .extend(context.map(|(context, _)| context));
    result
}

pub unsafe fn detach(call: &Call<impl Fn() -> CUresult>, context: CUcontext) -> CUresult {
    let mut attached = call.state.lifecycle.attached.lock();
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
