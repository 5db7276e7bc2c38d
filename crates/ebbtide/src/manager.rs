//! A card's manager.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ebbtide_cuda::sys::CUdevice;
use ebbtide_cuda::{Context, Driver, Entered};
use ebbtide_manager::{Engine, NO_LIMIT, Options};
use ebbtide_pipeline::Link;

use crate::backend::{Backend, Own};
use crate::preloaded::Preloaded;
use crate::{Error, Stats, Stream};

/// The pool of one card, in its primary context: the one that the CUDA runtime and cudarc use.
///
/// Clones share the pool. It ends with the last clone, stream or buffer: that drop waits for the
/// GPU, and gives all memory back. Under `ebbtide run` it is the process's one pool instead, which
/// the other libraries draw on too.
#[derive(Clone)]
pub struct Manager(Arc<Inner>);

struct Inner {
    // First, so that it is dropped while the context still lives.
    backend: Box<dyn Backend>,
    primary: Primary,
}

struct Primary {
    driver: &'static Driver,
    card: usize,
    context: Context,
}

impl Drop for Primary {
    fn drop(&mut self) {
        let _ = self.driver.release_primary(self.card as CUdevice);
    }
}

/// A temporary limit, from [`Manager::limit`].
#[derive(Debug)]
#[must_use = "the limit ends when the guard is dropped"]
pub struct LimitGuard {
    manager: Manager,
    before: Option<u64>,
}

impl Drop for LimitGuard {
    fn drop(&mut self) {
        // The limit is restored even if the trim that may follow fails.
        let _ = self.manager.set_limit(self.before);
    }
}

/// Options for a [`Manager`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    card: usize,
    keep: Option<Duration>,
    capacity_bytes: Option<u64>,
    compacts: bool,
}

impl Builder {
    /// Gives free pages back from a background thread, once the GPU has been idle and nothing has
    /// been allocated for this long. Under `ebbtide run`, `--keep` decides instead.
    ///
    /// It is off by default because, outside `ebbtide run`, the thread cannot see a graph capture
    /// begin, and its fence would invalidate one.
    pub fn keep(self, keep: Duration) -> Self {
        // Longer than any program runs, and short enough to multiply.
        Self {
            keep: Some(keep.min(Duration::from_secs(u32::MAX.into()))),
            ..self
        }
    }

    /// The most that the pool may hold. It then has a pool of its own, and behaves as it does
    /// outside `ebbtide run` even under it.
    pub fn capacity(self, bytes: u64) -> Self {
        Self {
            capacity_bytes: Some(bytes),
            ..self
        }
    }

    /// For `ebbtide demo`. Lets a pool of its own move live pages, as `ebbtide run` does.
    ///
    /// # Safety
    /// No hook keeps work out of a move. So while a request is under way, no other thread may submit
    /// work that uses the pool's blocks, and nothing may be captured.
    #[doc(hidden)]
    pub unsafe fn compacts(self) -> Self {
        Self {
            compacts: true,
            ..self
        }
    }

    /// Opens the card.
    pub fn build(self) -> Result<Manager, Error> {
        let (driver, card) = (driver()?, self.card);
        let count = driver.device_count().map_err(Error::driver)?;
        if card >= count {
            return Err(Error::engine(ebbtide_manager::Error::NoSuchCard {
                card,
                count,
            }));
        }
        let context = driver
            .retain_primary(card as CUdevice)
            .map_err(Error::driver)?;
        let primary = Primary {
            driver,
            card,
            context,
        };
        let options = Options {
            keep: self.keep,
            capacity_bytes: self.capacity_bytes,
            launch_gate: self.compacts.then(|| &*Box::leak(Box::default())),
            ..Options::default()
        };
        let backend: Box<dyn Backend> = match Preloaded::find() {
            Some(library) if self.capacity_bytes.is_none() => Box::new(library),
            _ => Box::new(Own(Engine::new(driver, options))),
        };
        backend.stats(card)?;
        Ok(Manager(Arc::new(Inner { backend, primary })))
    }
}

fn driver() -> Result<&'static Driver, Error> {
    static DRIVER: OnceLock<Driver> = OnceLock::new();
    if DRIVER.get().is_none() {
        let driver = Driver::load().map_err(|error| Error::NoDriver(error.to_string()))?;
        driver
            .init()
            .map_err(|error| Error::NoDriver(format!("no usable GPU: {error}")))?;
        let _ = DRIVER.set(driver);
    }
    Ok(DRIVER.wait())
}

impl Manager {
    /// Opens the card with this CUDA ordinal, with no limit and no background thread.
    pub fn new(card: usize) -> Result<Self, Error> {
        Self::builder(card).build()
    }

    /// Starts on a manager with options.
    pub fn builder(card: usize) -> Builder {
        Builder {
            card,
            keep: None,
            capacity_bytes: None,
            compacts: false,
        }
    }

    /// Creates a stream, from which buffers are allocated. It does not synchronise with the legacy
    /// default stream.
    pub fn stream(&self) -> Result<Stream, Error> {
        Stream::create(self, None)
    }

    /// Allocates on a `CUstream` that another library owns. Null is the legacy default stream.
    ///
    /// # Safety
    /// `raw` must be null or a stream, and must outlive the result, its clones and its buffers.
    pub unsafe fn borrow_stream(&self, raw: *mut c_void) -> Result<Stream, Error> {
        // SAFETY: the caller's promise.
        Stream::borrow(self, unsafe {
            ebbtide_cuda::Stream::from_raw(raw, ebbtide_cuda::Stream::LEGACY)
        })
    }

    /// The card's account. In a fork, which has no memory on the card, it is all zeros.
    pub fn stats(&self) -> Stats {
        self.0
            .backend
            .stats(self.0.primary.card)
            .unwrap_or_default()
    }

    /// Gives every free page back to the driver, after waiting at most five seconds for the GPU to
    /// finish with them, and returns how many bytes that was. Outside `ebbtide run`, do not call it
    /// during a graph capture.
    pub fn trim(&self) -> Result<u64, Error> {
        self.0.backend.trim()
    }

    /// Whether a block of `bytes` would fit now, within the limit and counting the pool's free
    /// pages. It reserves nothing.
    pub fn fits(&self, bytes: u64) -> Result<bool, Error> {
        Ok(bytes <= self.available_bytes()?)
    }

    /// Sets or lifts the most that the process may have on the card, its context included. Live
    /// memory past it stays, and free pages go back. Outside `ebbtide run` it binds only this manager.
    pub fn set_limit(&self, bytes: Option<u64>) -> Result<(), Error> {
        self.0.backend.set_limit(self.0.primary.card, bytes)
    }

    /// Sets a limit until the guard is dropped, which restores the one before.
    pub fn limit(&self, bytes: u64) -> Result<LimitGuard, Error> {
        let before = self.0.backend.stats(self.0.primary.card)?.limit_bytes;
        let guard = LimitGuard {
            manager: self.clone(),
            before: Some(before).filter(|&bytes| bytes != NO_LIMIT),
        };
        self.set_limit(Some(bytes))?;
        Ok(guard)
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    pub(crate) fn driver(&self) -> &'static Driver {
        self.0.primary.driver
    }

    pub(crate) fn context(&self) -> Context {
        self.0.primary.context
    }

    pub(crate) fn link(&self) -> Result<Arc<Link>, Error> {
        Link::open(self.driver(), self.context()).map_err(Error::driver)
    }

    /// The size of the largest block that [`Self::fits`].
    pub(crate) fn available_bytes(&self) -> Result<u64, Error> {
        let _entered = self.enter()?;
        self.0.backend.available_bytes(self.0.primary.card)
    }

    pub(crate) fn enter(&self) -> Result<Entered<'static>, Error> {
        self.driver().enter(self.context()).map_err(Error::driver)
    }

    /// Makes driver calls with the card's context current.
    pub(crate) fn in_context<T>(
        &self,
        call: impl FnOnce(&'static Driver) -> Result<T, ebbtide_cuda::Error>,
    ) -> Result<T, Error> {
        let _entered = self.enter()?;
        call(self.driver()).map_err(Error::driver)
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Manager")
            .field("card", &self.0.primary.card)
            .finish_non_exhaustive()
    }
}
