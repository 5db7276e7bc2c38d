//! Call sites: the native and Python stack of an allocation, interned as a small id.
//!
//! [`here`] runs in every allocation, perhaps under a framework's lock. So a stack that its thread
//! has seen before costs no lock and no system call, and nothing here takes the GIL or the lock
//! that `dlopen` holds while it runs constructors. Only [`describe`] reads debug information.

mod describe;
mod lock;
mod native;
mod python;
mod pytorch;
mod registry;
mod sampler;
mod symbols;
mod thread;

use std::sync::atomic::{AtomicBool, Ordering};

use ebbtide_ledger::Site;

pub use crate::pytorch::in_pytorchs_cache;

/// Names a stack for the life of the process. Ids are handed out from 0 upwards, and fit in 16 bits.
pub type SiteId = u32;

/// A framework whose allocator calls us directly, so that no native stack is needed to identify it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framework {
    /// CuPy.
    Cupy,
    /// Numba.
    Numba,
}

static WHOLE_STACKS: AtomicBool = AtomicBool::new(false);

/// The calling thread's stack, native and Python. It never takes the GIL.
#[inline]
pub fn here() -> SiteId {
    here_for(u64::MAX)
}

/// The same for a block of `bytes`. Above 2,000 small allocations a second on a thread, only a
/// sample of them gets the Python stack walk, unless whole stacks are kept. See [`sample`].
#[inline]
pub fn here_for(bytes: u64) -> SiteId {
    enter(bytes)
}

ebbtide_os::with_frame_record!(extern "C" fn enter(bytes: u64) -> SiteId => find::<false>);
ebbtide_os::with_frame_record!(extern "C" fn enter_for_tensor(bytes: u64) -> SiteId => find::<true>);

/// A tensor's block is PyTorch's allocator's, though the stack may have no frame of that.
///
/// # Safety
/// `start` must be the frame record that one of those two has pushed.
unsafe extern "C" fn find<const IS_TENSOR: bool>(start: usize, bytes: u64) -> SiteId {
    thread::with(|state| {
        // SAFETY: the caller's promise.
        let found = unsafe { state.native.find(start, state.whole, IS_TENSOR) }?;
        if found.may_be_python {
            state.with_lines(found.site, bytes)
        } else {
            Some(found.site)
        }
    })
    .unwrap_or(registry::UNKNOWN)
}

/// The calling thread's Python stack alone, for a block of `framework`'s.
#[inline]
pub fn in_python(framework: Framework) -> SiteId {
    static SEARCHED: AtomicBool = AtomicBool::new(false);
    let frameless = registry::frameless(framework);
    thread::with(|state| {
        python::search(&SEARCHED);
        state.python.site(frameless, 0, state.whole)
    })
    .unwrap_or(frameless)
}

/// The site of `library`'s blocks that were allocated before the hooks were installed. It has no frames.
pub fn earlier(library: Option<&str>) -> SiteId {
    registry::earlier(library.unwrap_or("unknown"), false)
}

/// Whether a site is one of those.
pub fn is_earlier(site: SiteId) -> bool {
    registry::stack(site).purpose == Some(registry::EARLIER)
}

/// Such a site for a segment of PyTorch's caching allocator. See [`is_allocator_of`].
pub fn earlier_pytorch_segment() -> SiteId {
    registry::earlier(native::PYTORCH, true)
}

/// For the site of blocks that were sampled: the site that those which were not have, and how many
/// blocks each sample stands for, itself included.
pub fn sample(site: SiteId) -> Option<(SiteId, u64)> {
    let (others, shift) = registry::stack(site).sample?;
    Some((others, 1 << shift))
}

/// The same stack, for memory that has a purpose, and so is no allocator's segment.
pub fn with_purpose(site: SiteId, purpose: &'static str) -> SiteId {
    let stack = registry::Stack {
        purpose: Some(purpose),
        by_allocator: false,
        sample: None,
        ..registry::Stack::clone(&registry::stack(site))
    };
    registry::intern(stack).unwrap_or(site)
}

/// Whether whole stacks are kept from now on, and not only enough to find the user's line.
pub fn keep_whole_stacks(on: bool) {
    WHOLE_STACKS.store(on, Ordering::Relaxed);
}

/// Call before Python finalises, which frees the frames of its other threads. It waits for stack walks
/// in progress, and from then on only the main thread's blocks have Python lines.
pub fn python_is_ending() {
    python::end();
}

/// Whether this is a Python program whose interpreter is shutting down, or has done so.
pub fn python_has_ended() -> bool {
    python::has_ended()
}

/// [`Site::library`] alone. It reads no debug information.
pub fn library(site: SiteId) -> String {
    registry::stack(site).library().into()
}

/// Whether `library` has ever asked for memory.
pub fn has_allocated(library: &str) -> bool {
    registry::any(|stack| stack.library() == library)
}

/// Whether the request came from `library`'s caching allocator, and not from another part of it.
pub fn is_allocator_of(site: SiteId, library: &str) -> bool {
    let stack = registry::stack(site);
    stack.by_allocator && stack.library() == library
}

/// Whether the block is a work space that a framework keeps for cuBLAS.
pub fn is_work_space(site: SiteId) -> bool {
    registry::stack(site).purpose == Some(native::CUBLAS_WORKSPACE)
}

/// Whether RMM's default resource asks, for one buffer, and not for a pool that the program chose.
pub fn is_rmm_buffer(site: SiteId) -> bool {
    native::has_seen_rmm() && is_allocator_of(site, native::RMM)
}

/// Symbolises a site's frames. Any thread may ask, at any later time. It may read debug information.
pub fn describe(site: SiteId) -> Site {
    describe::site(&registry::stack(site))
}

/// A C++ symbol's name. Any other text, such as a path, stays as it is.
pub fn demangled(symbol: &str) -> String {
    match symbol.starts_with("_Z") {
        true => symbols::demangle(symbol, ""),
        false => symbol.into(),
    }
}

/// Whether the shared libraries of NVIDIA's Fortran and OpenACC compilers are in the process.
pub fn nvidia_fortran_is_loaded() -> bool {
    native::is_loaded(native::NVIDIA_FORTRAN)
}
