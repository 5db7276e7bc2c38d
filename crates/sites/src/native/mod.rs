//! The native part of a stack: which calls matter, and whose they are.

mod libraries;
mod module;
mod unwind;
mod unwind_cache;

use ebbtide_ledger::Site;

use crate::registry::{self, Stack};
use crate::{SiteId, python};
pub use libraries::{CUPY, JAX, NUMBA, NVIDIA_FORTRAN, PYTORCH, RMM, Role, is_loaded};
pub use module::{Module, has_seen_rmm};
use unwind::{Rules, Walk};
use unwind_cache::UnwindCache;

pub const CUBLAS_WORKSPACE: &str = "cuBLAS work space";
const RMM_POOL: &str = "RMM's own pool";

const MAX_FRAMES: usize = 160;
/// Calls that may be the user's. Unoptimised Thrust puts about twenty under the user's own.
const MAX_USER_CALLS: usize = 32;
/// Under Python, this many of a framework's frames are enough to find a block's purpose.
const MAX_FRAMEWORK_FRAMES: usize = 3;

/// A place in a module's code.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Call {
    pub module: &'static Module,
    /// The address in the module's file, without the load bias.
    pub address: u64,
}

#[derive(Clone, Copy)]
pub struct NativeSite {
    pub site: SiteId,
    pub may_be_python: bool,
}

/// One thread's unwinder, with its caches.
#[derive(Default)]
pub struct Unwinder {
    cache: UnwindCache,
    rules: Rules,
}

impl Unwinder {
    /// # Safety
    /// `start` must point to the frame pointer and the return address of a call under way on this thread.
    #[inline]
    pub unsafe fn find(
        &mut self,
        start: usize,
        whole: bool,
        is_tensor: bool,
    ) -> Option<NativeSite> {
        // SAFETY: the caller's promise.
        unsafe {
            self.cache
                .get(start)
                .or_else(|| self.unwind(start, whole, is_tensor))
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn unwind(&mut self, start: usize, whole: bool, is_tensor: bool) -> Option<NativeSite> {
        // SAFETY: the caller's promise.
        let mut walk = unsafe { Walk::new(start, &mut self.rules) };
        let (stack, may_be_python) = read(&mut walk, whole, is_tensor);
        let found = NativeSite {
            site: registry::intern(stack)?,
            may_be_python,
        };
        // SAFETY: these steps have just been taken from `start`.
        unsafe { self.cache.insert(start, walk.into_steps(), found) };
        Some(found)
    }
}

/// Stops as early as it can, since each frame is one more word to compare on every cache hit. Also
/// returns whether the thread may have Python frames.
fn read(walk: &mut Walk, whole: bool, is_tensor: bool) -> (Stack, bool) {
    let mut stack = Stack {
        library: is_tensor.then(|| PYTORCH.into()),
        by_allocator: is_tensor,
        ..Stack::default()
    };
    let (mut framework_frames, mut saw_python) = (0, false);
    let under_python = python::is_loaded();
    for frame in walk.by_ref().take(MAX_FRAMES) {
        let (call, module) = (frame.call, frame.call.module);
        saw_python |= module.has_python;
        let library = match module.role {
            Role::Interpreter => break,
            Role::PassThrough => continue,
            Role::Program => Site::PROGRAM,
            Role::Other => &module.name,
            Role::Library(name) | Role::Framework(name) | Role::Allocator(name) => name,
        };
        stack.by_allocator |= stack.library.is_none() && module.is_an_allocator();
        let requester = stack.library.get_or_insert_with(|| library.into());
        // A framework keeps its handles on purpose. One that the program makes may well be a leak.
        let keeps_a_handle =
            **requester == *libraries::CUBLAS && matches!(module.role, Role::Framework(_));
        if keeps_a_handle
            || (**requester == *PYTORCH && module.allocates_cublas_workspace(call.address))
        {
            stack.purpose = Some(CUBLAS_WORKSPACE);
        }
        if module.grows_rmm_pool(call.address) {
            (stack.purpose, stack.by_allocator) = (Some(RMM_POOL), false);
        }
        match module.role {
            Role::Framework(_) if under_python => {
                framework_frames += 1;
                if framework_frames == MAX_FRAMEWORK_FRAMES {
                    break;
                }
            }
            // Keep only the library's entry point, so that all paths inside it share a site.
            Role::Library(_) => {
                stack.calls.pop_if(|inner| inner.module.role == module.role);
                stack.calls.push(Call {
                    address: frame.function,
                    ..call
                });
            }
            Role::Program | Role::Other => {
                // Stop at recursion, which would make an unbounded number of stacks.
                if !whole && (stack.calls.len() >= MAX_USER_CALLS || stack.calls.contains(&call)) {
                    break;
                }
                stack.calls.push(call);
            }
            _ => {}
        }
    }
    let stopped_early = !walk.reached_outermost_frame() && under_python;
    // One of PyTorch's own threads may be running a Python thread's backward pass.
    (stack, saw_python || stopped_early || (framework_frames > 0))
}
