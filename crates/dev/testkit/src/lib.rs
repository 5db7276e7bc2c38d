//! What Rust tests need to drive a card: the simulated one, or a real one when
//! `EBBTIDE_TEST_REAL_CARD=1`.
//!
//! ```
//! use ebbtide_cuda::OwnedStream;
//! use ebbtide_testkit::{Hold, MIB};
//!
//! let _alone = ebbtide_testkit::lock();
//! let driver = ebbtide_testkit::driver(&[256 * MIB]);
//! let _entered = driver.enter(driver.retain_primary(0)?)?;
//! let stream = OwnedStream::new(driver)?;
//! let long_kernel = Hold::new(stream.get());
//! assert!(!driver.stream_is_idle(stream.get())?);
//! drop(long_kernel);
//! driver.synchronize_stream(stream.get())?;
//! # Ok::<(), ebbtide_cuda::Error>(())
//! ```

mod card;
mod failure;
mod hold;

pub use card::{
    driver, driver_without_context_fence, is_real, lock, simulated_driver, simulator_path, symbol,
};
pub use failure::{Failure, HostBound, calls, host_page_bytes, total_calls};
pub use hold::{DEADLINE, Hold, eventually};

/// A mebibyte.
pub const MIB: u64 = 1 << 20;
/// A gibibyte.
pub const GIB: u64 = 1 << 30;
