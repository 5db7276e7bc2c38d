//! What ebbtide needs of Linux and of the processor. Nothing here knows of CUDA.

pub mod arch;
mod host;
mod image;
mod maps;
pub mod process;
pub mod rdma;
mod spin;
pub mod stdio;

pub use host::{addresses_left_bytes, host_available_bytes, host_bytes_available_to};
pub use image::Image;
pub use maps::{Mapping, mappings};
pub use spin::SpinLock;
