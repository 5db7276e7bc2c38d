//! Takes back JAX's allocator setting in an MPI rank. In `ebbtide run mpirun ...` the command sets
//! it before anyone can know that nothing will be pooled.

use std::env;

use ebbtide_settings::{JAX_ALLOCATOR_MARKER, JAX_ALLOCATOR_VARIABLE, PoolMode, Settings};

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    let set_by_run = env::var_os(JAX_ALLOCATOR_MARKER)
        .is_some_and(|ours| Some(ours) == env::var_os(JAX_ALLOCATOR_VARIABLE));
    if set_by_run && Settings::from_env().0.pool == PoolMode::None {
        // SAFETY: the marker is set only where we are preloaded, so `main` has not begun.
        unsafe {
            env::remove_var(JAX_ALLOCATOR_VARIABLE);
            env::remove_var(JAX_ALLOCATOR_MARKER);
        }
    }
}
