//! Streams, which order a buffer's allocation, its use and its free.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use ebbtide_cuda::{Entered, Event, OwnedStream};

use crate::{Buffer, Error, Manager, Pod};

/// A CUDA stream. Clones name the same stream, and its buffers keep it alive.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

struct Inner {
    handle: ebbtide_cuda::Stream,
    // Before the manager, so that it is destroyed while the context still lives.
    _owned: Option<OwnedStream>,
    manager: Manager,
}

impl Stream {
    pub(crate) fn create(manager: &Manager) -> Result<Self, Error> {
        let _entered = manager.enter()?;
        let owned = OwnedStream::new(manager.driver()).map_err(Error::driver)?;
        Ok(Self(Arc::new(Inner {
            handle: owned.get(),
            _owned: Some(owned),
            manager: manager.clone(),
        })))
    }

    pub(crate) fn borrow(manager: &Manager, handle: ebbtide_cuda::Stream) -> Result<Self, Error> {
        if handle == ebbtide_cuda::Stream::PER_THREAD {
            return Err(Error::InvalidArgument("the per-thread stream is another stream on each thread, and buffers move between threads".into()));
        }
        if !handle.is_default()
            && manager
                .driver()
                .stream_context(handle)
                .map_err(Error::driver)?
                != manager.context()
        {
            return Err(Error::InvalidArgument(
                "the stream is not in the primary context of the manager's card".into(),
            ));
        }
        Ok(Self(Arc::new(Inner {
            handle,
            _owned: None,
            manager: manager.clone(),
        })))
    }

    /// Allocates `len` elements, whose values are whatever the memory last held.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>, Error> {
        Buffer::new(self, len)
    }

    /// Allocates `len` elements, and queues their zeroing.
    pub fn zeroed<T: Pod>(&self, len: usize) -> Result<Buffer<T>, Error> {
        let mut buffer = self.alloc(len)?;
        buffer.zero()?;
        Ok(buffer)
    }

    /// Allocates a copy of `values`.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Buffer<T>, Error> {
        let mut buffer = self.alloc(values.len())?;
        buffer.copy_from(values)?;
        Ok(buffer)
    }

    /// Waits for all work queued so far.
    pub fn synchronize(&self) -> Result<(), Error> {
        let _entered = self.manager().enter()?;
        self.manager()
            .driver()
            .synchronize_stream(self.handle())
            .map_err(Error::driver)
    }

    /// The `CUstream`, for launching work with another library. Do not destroy it.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle().as_raw()
    }

    pub(crate) fn handle(&self) -> ebbtide_cuda::Stream {
        self.0.handle
    }

    pub(crate) fn manager(&self) -> &Manager {
        &self.0.manager
    }

    /// The legacy stream is the current context's, so that must be ours. Other handles say it all.
    pub(crate) fn enter_if_default(&self) -> Result<Option<Entered<'static>>, Error> {
        self.handle()
            .is_default()
            .then(|| self.manager().enter())
            .transpose()
    }

    /// Makes later work on `next` wait for the work queued here so far.
    pub(crate) fn precede(&self, next: &Self) -> Result<(), Error> {
        let _entered = self.manager().enter()?;
        let event =
            Event::new(self.manager().driver(), self.manager().context()).map_err(Error::driver)?;
        event
            .record(self.handle())
            .and_then(|()| event.precede(next.handle()))
            .map_err(Error::driver)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Stream").field(&self.as_raw()).finish()
    }
}
