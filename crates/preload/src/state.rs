//! The process's state, built at its first use of CUDA.

use std::fmt::Display;
use std::io::Write;
use std::sync::{Arc, OnceLock};

use ebbtide_cuda::{Driver, LoadError};
use ebbtide_manager::{Engine, Options, Sight};
use ebbtide_settings::{PoolMode, Settings};

use crate::direct::Direct;
use crate::lifecycle::Lifecycle;
use crate::pools::DefaultPools;
use crate::resolve;

pub struct State {
    pub engine: Arc<Engine>,
    pub pool: PoolMode,
    /// Whether the hooks are to act. They only forward if they are turned off, or if the library
    /// was loaded too late to see all of the program's calls.
    pub hooked: bool,
    pub direct: Direct,
    pub default_pools: DefaultPools,
    pub lifecycle: Lifecycle,
}

static STATE: OnceLock<State> = OnceLock::new();

#[inline]
pub fn get() -> Result<&'static State, LoadError> {
    STATE.get().map_or_else(build, Ok)
}

/// Two threads may both get here, and one's work is dropped. Building under a lock could deadlock
/// with a library constructor that calls the driver while it holds the loader's lock.
#[cold]
fn build() -> Result<&'static State, LoadError> {
    // SAFETY: this is the C library's own `dlsym`.
    let driver: &'static Driver = Box::leak(Box::new(unsafe {
        Driver::load_with(resolve::real_dlsym())
    }?));
    let (settings, errors) = Settings::from_env();
    let hooked = !settings.disabled && resolve::is_interposed();
    let options = Options {
        sight: if hooked { Sight::Hooked } else { Sight::Blind },
        keep: hooked.then_some(settings.keep),
        limit_bytes: None,
        rdma: settings.pool == PoolMode::All,
    };
    let state = State {
        engine: Engine::new(driver, options),
        pool: if settings.disabled {
            PoolMode::None
        } else {
            settings.pool
        },
        hooked,
        direct: Direct::default(),
        default_pools: DefaultPools::default(),
        lifecycle: Lifecycle::default(),
    };
    Ok(STATE.get_or_init(|| {
        if !settings.disabled {
            errors
                .iter()
                .for_each(|error| say(format_args!("{error}; using the default")));
            settings
                .mpi
                .iter()
                .filter(|mpi| mpi.rank == 0)
                .for_each(say);
        }
        state
    }))
}

/// Writes one line to standard error, in one piece. The program may have closed it.
pub fn say(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("ebbtide: {message}\n").as_bytes());
}
