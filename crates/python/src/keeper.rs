//! The two ways in which the library runs Python code: the keeper, and an action between captures.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

use crate::library::bridge;

/// Only locked with the GIL held, and never across a call.
static KEEPER: Mutex<Option<Py<PyAny>>> = Mutex::new(None);

extern "C" fn call_keeper(reason: i32, started: extern "C" fn() -> bool) {
    Python::try_attach(|py| {
        if !started() {
            return;
        }
        let keeper = KEEPER
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .as_ref()
            .map(|keeper| keeper.clone_ref(py));
        if let Some(Err(error)) = keeper.map(|keeper| keeper.call1(py, (reason,))) {
            error.write_unraisable(py, None);
        }
    });
}

#[pyfunction]
pub fn set_keeper(py: Python<'_>, keeper: Option<Py<PyAny>>) -> PyResult<()> {
    let (bridge, native) = (bridge()?, keeper.is_some().then_some(call_keeper as _));
    let _previous = std::mem::replace(
        &mut *KEEPER.lock().unwrap_or_else(PoisonError::into_inner),
        keeper,
    );
    py.detach(|| (bridge.set_keeper)(native));
    Ok(())
}

#[pyfunction]
pub fn when_idle(py: Python<'_>, action: &Bound<'_, PyAny>, wait_s: f64) -> PyResult<bool> {
    extern "C" fn run(data: *mut c_void) {
        // SAFETY: this is the closure below, on the same thread, while it is borrowed for the call.
        unsafe { (*data.cast::<&mut dyn FnMut()>())() }
    }
    let (bridge, mut outcome) = (bridge()?, None);
    if py.detach(|| (bridge.wait_until_idle)(wait_s)) {
        let mut call: &mut dyn FnMut() = &mut || outcome = Some(action.call0());
        (bridge.outside_captures)(run, (&raw mut call).cast());
    }
    Ok(outcome.transpose()?.is_some())
}
