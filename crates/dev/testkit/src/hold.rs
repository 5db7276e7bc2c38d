//! Keeping a stream busy, and waiting without hanging.

use std::ffi::c_void;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use ebbtide_cuda::Stream;
use ebbtide_cuda::sys::{CUDA_SUCCESS, CUresult, CUstream};

use crate::card::function;

/// How long a test waits for something before it is taken never to happen.
pub const DEADLINE: Duration = Duration::from_secs(10);

/// Stands in for a long kernel: later work on the stream waits until this is dropped.
///
/// It lets go by itself after [`DEADLINE`], and dropping it then panics. So a call that wrongly
/// waits for the stream fails its test and does not hang it. A real driver may run all host
/// functions on one thread: there, release several holds in the order they were made.
#[must_use = "the stream is released when this is dropped"]
pub struct Hold(Sender<()>);

impl Hold {
    /// Queues the hold. A default stream needs a current context.
    pub fn new(stream: Stream) -> Self {
        Self(Self::queue(stream, DEADLINE))
    }

    /// Queues a hold that nothing ends early.
    pub fn lasting(stream: Stream, duration: Duration) {
        std::mem::forget(Self::queue(stream, duration));
    }

    fn queue(stream: Stream, duration: Duration) -> Sender<()> {
        type Callback = unsafe extern "C" fn(*mut c_void);
        type Launch = unsafe extern "C" fn(CUstream, Callback, *mut c_void) -> CUresult;

        unsafe extern "C" fn wait(data: *mut c_void) {
            // SAFETY: `data` is the box made below, and the driver calls this once.
            let (released, duration) =
                *unsafe { Box::from_raw(data.cast::<(Receiver<()>, Duration)>()) };
            let _ = released.recv_timeout(duration);
        }

        let (release, released) = mpsc::channel::<()>();
        let data = Box::into_raw(Box::new((released, duration))).cast();
        // SAFETY: that is its signature, and a `Stream` is alive while in use.
        let code = unsafe { function::<Launch>(c"cuLaunchHostFunc")(stream.as_raw(), wait, data) };
        assert_eq!(code, CUDA_SUCCESS, "cuLaunchHostFunc failed");
        release
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let held = self.0.send(()).is_ok();
        assert!(
            held || std::thread::panicking(),
            "a hold ran out: something waited for its stream"
        );
    }
}

/// Polls until `condition` holds, and panics with `what` if it has not by [`DEADLINE`].
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
