//! The process's state, built at its first use of CUDA.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use ebbtide_cuda::{Driver, LoadError};
use ebbtide_manager::{Engine, Error, Options, Stats};
use ebbtide_os::process::{self, say};
use ebbtide_settings::{PoolMode, Settings};

use crate::frameworks::AnyThread;
use crate::hooks::{self, ContextHandles, DefaultPools};
use crate::load;
use crate::report::spill_summary;
use crate::tracking::blocks::Blocks;
use crate::tracking::events;
use crate::tracking::pages::Pages;
use crate::tracking::pinned::Pinned;

pub struct State {
    pub engine: Engine,
    /// A [`PoolMode`], which `install()` can change.
    pool: AtomicU8,
    pub blocks: Blocks,
    pub pages: Pages,
    pub pinned: Pinned,
    pub default_pools: DefaultPools,
    pub handles: ContextHandles,
    /// As they were at first.
    pub settings: Settings,
    pub rank: Option<u32>,
}

static STATE: OnceLock<State> = OnceLock::new();

#[inline]
pub fn get() -> Result<&'static State, LoadError> {
    STATE.get().map_or_else(build, Ok)
}

/// The state, unless that would mean loading the driver.
#[inline]
pub fn built() -> Option<&'static State> {
    STATE.get()
}

/// Two threads may both get here, and one's work is dropped. Building under a lock could deadlock
/// with a library constructor that calls the driver while it holds the loader's lock.
#[cold]
fn build() -> Result<&'static State, LoadError> {
    // SAFETY: that function is `dlsym`, but for leading past our hooks.
    let driver = Box::leak(Box::new(unsafe { Driver::load_with(hooks::unhooked) }?));
    let ((settings, errors), hooked) = (Settings::from_env(), load::is_hooked());
    let options = match settings.disabled {
        true => Options::default(),
        false => Options {
            hooked,
            launch_gate: hooked.then_some(&hooks::LAUNCH_GATE),
            keep: hooked.then_some(settings.keep),
            limit: settings.limit,
            shared_limits: settings.shared_limits.clone(),
            asks_neighbours: true,
            frameworks: &AnyThread(None),
            ..Options::default()
        },
    };
    let state = State {
        engine: Engine::new(driver, options),
        pool: AtomicU8::new(PoolMode::None as u8),
        blocks: Blocks::default(),
        pages: Pages::default(),
        pinned: Pinned::default(),
        default_pools: DefaultPools::default(),
        handles: ContextHandles::default(),
        settings: settings.clone(),
        rank: ebbtide_settings::rank(|name| std::env::var_os(name)),
    };
    (state.engine.contexts()).search_for_captures(load::is_catching_up());
    Ok(STATE.get_or_init(|| {
        if !settings.disabled {
            // Python that only calls `stats()` or the like has its memory counted, and no more.
            if load::was_at_the_start() || !hooked {
                state.manage(&settings);
            }
            if settings.record.is_some() {
                ebbtide_sites::keep_whole_stacks(true);
                events::set_recording(true);
            }
            for error in errors {
                say(format_args!("{error}; using the default"));
            }
        }
        state
    }))
}

impl State {
    #[inline]
    pub fn pool(&self) -> PoolMode {
        match self.pool.load(Ordering::Relaxed) {
            mode if mode == PoolMode::Auto as u8 => PoolMode::Auto,
            mode if mode == PoolMode::All as u8 => PoolMode::All,
            _ => PoolMode::None,
        }
    }

    /// A card's statistics, with what only the hooks know.
    pub fn stats(&self, card: usize) -> Result<Stats, Error> {
        let mut stats = self.engine.stats(card)?;
        stats.pinned_bytes = self.pinned.bytes();
        Ok(stats)
    }

    /// Starts pooling and spilling.
    pub fn manage(&self, settings: &Settings) {
        self.engine.reclaimer().spill().allow(settings.spill);
        if settings.spill.is_some() {
            spill_summary::print_at_exit();
        }
        self.pool.store(settings.pool as u8, Ordering::Relaxed);
        (settings.mpi.iter().filter(|mpi| mpi.rank == 0)).for_each(say);
    }

    /// For calls that a program may make before any other use of CUDA. It makes no context.
    pub fn start_driver(&self) -> Result<(), Error> {
        if process::is_running() {
            self.engine.driver().init()?;
        }
        Ok(())
    }
}
