//! The one boundary to the CUDA driver: a table of its calls, loaded at run time, and handle types
//! that own what they create. Nothing here needs a toolkit, and nothing runs before [`Driver::load`].

mod context;
mod driver;
mod error;
mod launch;
mod memory;
mod pinned;
mod pointer;
mod pool;
mod stream;
pub mod sys;

pub use context::{Context, Entered, Relaxed};
pub use driver::{Driver, LIBRARY, Lookup};
pub use error::{Error, LoadError};
pub use launch::KernelKind;
pub use memory::{Allocation, Page, PageFeatures, Reservation};
pub use pinned::{HostAllocation, PinnedBlock};
pub use pointer::{DeviceMemory, Owner};
pub use pool::DriverPool;
pub use stream::{Event, OwnedStream, Stream};
