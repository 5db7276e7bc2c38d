//! The names by which the program asked for its kernels.
//!
//! A launch takes a `CUfunction` or a `CUkernel`, and the driver tells them apart only by refusing the
//! wrong question, which compute-sanitizer reports as the program's error. So both are noted here.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::sync::Arc;

use ebbtide_cuda::KernelKind;
use ebbtide_cuda::sys::{CUDA_SUCCESS, CUresult};
use parking_lot::Mutex;

/// Far above the kernels that a large program uses. Past it, the table starts afresh.
const MOST_KERNELS: usize = 1 << 16;

#[derive(Clone)]
pub struct Kernel {
    pub kind: KernelKind,
    /// Mangled.
    pub name: Arc<str>,
    /// The module or library that it ends with.
    owner: usize,
}

/// By handle.
static KERNELS: Mutex<BTreeMap<usize, Kernel>> = Mutex::new(BTreeMap::new());

pub fn get(handle: *mut c_void) -> Option<Kernel> {
    KERNELS.lock().get(&(handle as usize)).cloned()
}

/// # Safety
/// `out` must be the output of the call that gave `result`.
unsafe fn note(result: CUresult, out: *mut c_void, kernel: Option<Kernel>) -> CUresult {
    if result == CUDA_SUCCESS && !out.is_null() {
        // SAFETY: the caller's promise. The call has written a handle there.
        let (handle, mut kernels) = (unsafe { *out.cast::<usize>() }, KERNELS.lock());
        if kernels.len() == MOST_KERNELS {
            kernels.clear();
        }
        match kernel {
            Some(kernel) => kernels.insert(handle, kernel),
            None => kernels.remove(&handle),
        };
    }
    result
}

/// After a search by name.
///
/// # Safety
/// `out` must be the output of the call that gave `result`.
pub unsafe fn found(
    result: CUresult,
    out: *mut c_void,
    kind: KernelKind,
    owner: *mut c_void,
    name: Option<&CStr>,
) -> CUresult {
    let kernel = name.map(|name| Kernel {
        kind,
        name: name.to_string_lossy().into(),
        owner: owner as usize,
    });
    // SAFETY: the caller's promise.
    unsafe { note(result, out, kernel) }
}

/// After `cuKernelGetFunction`.
///
/// # Safety
/// As for [`found`].
pub unsafe fn converted(result: CUresult, out: *mut c_void, kernel: *mut c_void) -> CUresult {
    let kind = KernelKind::Function;
    // SAFETY: the caller's promise.
    unsafe { note(result, out, get(kernel).map(|it| Kernel { kind, ..it })) }
}

/// Call before a module or a library is unloaded.
pub fn forget(owner: *mut c_void) {
    KERNELS.lock().retain(|_, it| it.owner != owner as usize);
}
