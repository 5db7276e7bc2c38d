//! The calls with which streams, captures and contexts begin and end. Seeing them is what lets the
//! engine fence lazily. Once the process is exiting it fences no more, and they are only forwarded.

use std::ffi::{c_uint, c_void};

use ebbtide_cuda::sys::{self, CUcontext, CUdevice, CUresult};
use ebbtide_cuda::{Context, Stream};
use ebbtide_manager::{Engine, process};

use crate::hooks::Call;
use crate::room;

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
    let engine = &call.state.engine;
    if flags & sys::CU_STREAM_NON_BLOCKING == 0
        && let Ok((context, _)) = engine.current()
    {
        engine.note_blocking_stream(context);
    }
    room::unseen(call)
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
    let result = room::forward(call, 0, || usize::try_from(device).ok());
    if result == sys::CUDA_SUCCESS && process::is_running() {
        // SAFETY: the driver has just put a context there.
        call.state
            .engine
            .note_context(unsafe { Context::from_raw(*out) });
    }
    result
}

fn end_context(
    call: &Call<impl Fn() -> CUresult>,
    context: Option<Context>,
    has_ended: impl FnOnce() -> bool,
) -> CUresult {
    let Some(context) = context else {
        return call.forward();
    };
    around(call, |engine, end| {
        engine.end_context(
            context,
            || end() && has_ended(),
            || call.state.direct.end_context(engine, context),
        )
    })
}

/// Only the driver knows whether a release is the last.
pub fn end_primary(call: &Call<impl Fn() -> CUresult>, device: CUdevice) -> CUresult {
    let driver = call.state.engine.driver();
    let context = process::is_running()
        .then(|| driver.active_primary(device).ok().flatten())
        .flatten();
    end_context(call, context, || {
        driver.primary_is_active(device) != Ok(true)
    })
}

pub unsafe fn destroy_context(call: &Call<impl Fn() -> CUresult>, context: CUcontext) -> CUresult {
    // SAFETY: from here on the handle is only compared.
    end_context(call, Some(unsafe { Context::from_raw(context) }), || true)
}

pub unsafe fn destroy_green_context(
    call: &Call<impl Fn() -> CUresult>,
    green: *mut c_void,
) -> CUresult {
    // SAFETY: the caller's promise.
    let context = process::is_running()
        .then(|| unsafe { call.state.engine.driver().context_of_green(green) }.ok())
        .flatten();
    end_context(call, context, || true)
}
