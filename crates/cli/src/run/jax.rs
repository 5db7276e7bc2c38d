//! JAX has no allocator hook. Two variables make it allocate where the pool can serve it.

use ebbtide_settings::{JAX_ALLOCATOR_MARKER, JAX_ALLOCATOR_VARIABLE, PoolMode};

use crate::process::Environment;

const PREALLOCATE_VARIABLE: &str = "XLA_PYTHON_CLIENT_PREALLOCATE";
const STREAM_ORDERED_ALLOCATOR: &str = "cuda_async";

/// Sets each variable that the user has not. An allocator that an outer run set is not the user's.
pub fn set_up(environment: &mut Environment, pool: PoolMode) {
    if environment.get(PREALLOCATE_VARIABLE).is_none() {
        environment.set(PREALLOCATE_VARIABLE, "false");
    }
    let allocator = environment.get(JAX_ALLOCATOR_VARIABLE);
    if allocator.is_some() && allocator != environment.get(JAX_ALLOCATOR_MARKER) {
        environment.remove(JAX_ALLOCATOR_MARKER);
        return;
    }
    for variable in [JAX_ALLOCATOR_VARIABLE, JAX_ALLOCATOR_MARKER] {
        match pool {
            PoolMode::None => environment.remove(variable),
            PoolMode::Auto | PoolMode::All => environment.set(variable, STREAM_ORDERED_ALLOCATOR),
        }
    }
}
