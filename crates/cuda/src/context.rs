//! Contexts, and the calling thread's state in the driver.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ptr;

use crate::driver::output;
use crate::sys::{self, CUcontext, CUdevice};
use crate::{Driver, Error};

/// A context's handle. It does not keep the context alive: whoever stores one forgets it when the
/// context ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Context(usize);

impl Context {
    /// # Safety
    /// `raw` must be a context, alive for as long as the value is passed to the driver.
    pub unsafe fn from_raw(raw: CUcontext) -> Self {
        Self(raw as usize)
    }

    /// The driver's handle.
    pub fn as_raw(self) -> CUcontext {
        self.0 as CUcontext
    }
}

/// Keeps a context current on this thread, and restores the previous one when dropped.
pub struct Entered<'d> {
    driver: &'d Driver,
    pushed: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: the output is a local, and the pop pairs with this thread's push.
            let pop = || output(|popped| unsafe { self.driver.cuCtxPopCurrent_v2(popped) });
            // Giving up would leave the program in our context.
            let _ = pop().or_else(|_| pop());
        }
    }
}

/// Keeps this thread in relaxed capture mode, where its queries do not invalidate a graph capture.
pub struct Relaxed<'d> {
    driver: &'d Driver,
    previous: c_int,
    on_this_thread: PhantomData<*const ()>,
}

impl Relaxed<'_> {
    /// Whether the thread was in that mode already.
    pub fn was_so(&self) -> bool {
        self.previous == sys::CU_STREAM_CAPTURE_MODE_RELAXED
    }
}

impl Drop for Relaxed<'_> {
    fn drop(&mut self) {
        // SAFETY: the argument is a field of ours.
        let _ = unsafe {
            self.driver
                .cuThreadExchangeStreamCaptureMode(&mut self.previous)
        };
    }
}

impl Driver {
    /// The calling thread's context, if it has one.
    #[inline]
    pub fn current_context(&self) -> Option<Context> {
        let mut raw = ptr::null_mut();
        // SAFETY: the output is a local.
        let code = unsafe { self.table.cuCtxGetCurrent?(&mut raw) };
        (code == sys::CUDA_SUCCESS && !raw.is_null()).then_some(Context(raw as usize))
    }

    /// The card of the calling thread's context.
    pub fn current_device(&self) -> Result<CUdevice, Error> {
        // SAFETY: the output is a local.
        let context = output(|context| unsafe { self.cuCtxGetCurrent(context) })?;
        // compute-sanitizer reports each call that fails, as if the program had made it.
        if context.is_null() {
            return Err(self.error("cuCtxGetDevice", sys::CUDA_ERROR_INVALID_CONTEXT));
        }
        // SAFETY: the output is a local.
        output(|device| unsafe { self.cuCtxGetDevice(device) })
    }

    /// The card of a context.
    pub fn device_of(&self, context: Context) -> Result<CUdevice, Error> {
        let _entered = self.enter(context)?;
        self.current_device()
    }

    /// The context that a green context's streams report as theirs.
    ///
    /// # Safety
    /// `green` must be a green context.
    pub unsafe fn context_of_green(&self, green: *mut std::ffi::c_void) -> Result<Context, Error> {
        // SAFETY: the caller's promise, and the output is a local.
        let raw = output(|raw| unsafe { self.cuCtxFromGreenCtx(raw, green) })?;
        Ok(Context(raw as usize))
    }

    /// A number that, unlike the handle of a primary context, changes when the card is reset.
    pub fn context_id(&self, context: Context) -> Result<u64, Error> {
        // SAFETY: the output is a local.
        output(|id| unsafe { self.cuCtxGetId(context.as_raw(), id) })
    }

    /// Makes `context` current until the guard is dropped.
    pub fn enter(&self, context: Context) -> Result<Entered<'_>, Error> {
        let pushed = self.current_context() != Some(context);
        if pushed {
            // SAFETY: a `Context` is alive while in use.
            unsafe { self.cuCtxPushCurrent_v2(context.as_raw()) }?;
        }
        Ok(Entered {
            driver: self,
            pushed,
            on_this_thread: PhantomData,
        })
    }

    /// Puts the calling thread in relaxed capture mode until the guard is dropped.
    pub fn relax(&self) -> Result<Relaxed<'_>, Error> {
        let mut previous = sys::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the argument is a local.
        unsafe { self.cuThreadExchangeStreamCaptureMode(&mut previous) }?;
        Ok(Relaxed {
            driver: self,
            previous,
            on_this_thread: PhantomData,
        })
    }

    /// Waits for all work in `context`. This invalidates any capture under way in it.
    pub fn synchronize(&self, context: Context) -> Result<(), Error> {
        let _entered = self.enter(context)?;
        // SAFETY: the call takes no pointer.
        unsafe { self.cuCtxSynchronize() }
    }

    /// Makes the synchronous copies and memsets of `context` finish before they return. Says whether
    /// that is a change. It needs CUDA 12.1.
    pub fn enable_sync_memops(&self, context: Context) -> Result<bool, Error> {
        let _entered = self.enter(context)?;
        // SAFETY: the output is a local.
        let flags = output(|flags| unsafe { self.cuCtxGetFlags(flags) })?;
        let is_off = flags & sys::CU_CTX_SYNC_MEMOPS == 0;
        if is_off {
            // SAFETY: the call takes no pointer.
            unsafe { self.cuCtxSetFlags(flags | sys::CU_CTX_SYNC_MEMOPS) }?;
        }
        Ok(is_off)
    }

    /// Takes a reference to a card's primary context, creating it if need be.
    pub fn retain_primary(&self, device: CUdevice) -> Result<Context, Error> {
        // SAFETY: the output is a local.
        let raw = output(|raw| unsafe { self.cuDevicePrimaryCtxRetain(raw, device) })?;
        Ok(Context(raw as usize))
    }

    /// Gives up a reference taken with [`Self::retain_primary`].
    pub fn release_primary(&self, device: CUdevice) -> Result<(), Error> {
        // SAFETY: the call takes no pointer.
        unsafe { self.cuDevicePrimaryCtxRelease_v2(device) }
    }

    /// A card's primary context, if it exists now. This neither creates it nor keeps it alive.
    pub fn active_primary(&self, device: CUdevice) -> Result<Option<Context>, Error> {
        if !self.primary_is_active(device)? {
            return Ok(None);
        }
        let context = self.retain_primary(device)?;
        // Giving up would keep the context alive for good.
        self.release_primary(device)
            .or_else(|_| self.release_primary(device))?;
        Ok(Some(context))
    }

    /// Whether a card's primary context exists now.
    pub fn primary_is_active(&self, device: CUdevice) -> Result<bool, Error> {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the outputs are locals.
        unsafe { self.cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }?;
        Ok(active != 0)
    }
}
