//! Failing and counting the simulated card's calls. On a real card all of these panic.
//!
//! A name covers all variants of a call: `cuMemAlloc` and `cuMemAlloc_v2` are the same. Calls of
//! every thread count.

use std::ffi::{CString, c_char};
use std::ptr;

use ebbtide_cuda::sys::CUresult;

use crate::card::function;

/// A planned failure. The failing call has no effect. Dropping one cancels all that are planned.
#[must_use = "the failure is cancelled when this is dropped"]
pub struct Failure(());

impl Failure {
    /// Fails the `nth` call of `name` from now, counting from 1.
    pub fn at(name: &str, nth: u64, code: CUresult) -> Self {
        assert!(nth > 0, "calls count from 1");
        Self::plan(Some(name), nth, code)
    }

    /// Fails the `nth` call of any name from now, counting from 1.
    pub fn at_any(nth: u64, code: CUresult) -> Self {
        assert!(nth > 0, "calls count from 1");
        Self::plan(None, nth, code)
    }

    /// Fails every call of `name`.
    pub fn always(name: &str, code: CUresult) -> Self {
        Self::plan(Some(name), 0, code)
    }

    /// Cancels what is planned, and says whether all of it had happened. A sweep over `nth` is
    /// complete at the first `false`. A failure from [`Self::always`] is never over.
    pub fn happened(self) -> bool {
        clear() == 0
    }

    fn plan(name: Option<&str>, nth: u64, code: CUresult) -> Self {
        type Fail = unsafe extern "C" fn(*const c_char, u64, CUresult);
        // SAFETY: that is its signature, and the name is null or a C string.
        with_name(name, |name| unsafe {
            function::<Fail>(c"ebbtide_sim_fail")(name, nth, code);
        });
        Self(())
    }
}

impl Drop for Failure {
    fn drop(&mut self) {
        clear();
    }
}

/// A host that has room for only so many bytes of pages, until this is dropped.
#[must_use = "the bound is lifted when this is dropped"]
pub struct HostBound(());

impl HostBound {
    /// Pages that exist already count.
    pub fn new(bytes: u64) -> Self {
        Self::set(bytes);
        Self(())
    }

    fn set(bytes: u64) {
        // SAFETY: that is its signature.
        unsafe { function::<extern "C" fn(u64)>(c"ebbtide_sim_bound_host_pages")(bytes) }
    }
}

impl Drop for HostBound {
    fn drop(&mut self) {
        Self::set(u64::MAX);
    }
}

/// What the process's host pages take.
pub fn host_page_bytes() -> u64 {
    // SAFETY: that is its signature.
    unsafe { function::<extern "C" fn() -> u64>(c"ebbtide_sim_host_page_bytes")() }
}

/// How many calls of `name` the process has made, failed ones included.
pub fn calls(name: &str) -> u64 {
    count(Some(name))
}

/// How many calls of any name the process has made.
pub fn total_calls() -> u64 {
    count(None)
}

fn count(name: Option<&str>) -> u64 {
    type Calls = unsafe extern "C" fn(*const c_char) -> u64;
    // SAFETY: that is its signature, and the name is null or a C string.
    with_name(name, |name| unsafe {
        function::<Calls>(c"ebbtide_sim_calls")(name)
    })
}

fn clear() -> usize {
    // SAFETY: that is its signature.
    unsafe { function::<extern "C" fn() -> usize>(c"ebbtide_sim_clear_failures")() }
}

fn with_name<T>(name: Option<&str>, body: impl FnOnce(*const c_char) -> T) -> T {
    let name = name.map(|name| CString::new(name).expect("a call's name has no nul"));
    body(name.as_ref().map_or(ptr::null(), |name| name.as_ptr()))
}
