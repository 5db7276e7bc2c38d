//! A simulated `libcuda.so.1` on host memory. This crate's README.md says what it imitates.
//!
//! Each module holds one part of the driver's state, and ends with the entry points that act on
//! it. All of that state is behind one lock, which is never held while waiting for device work or
//! doing it. Handles are numbers looked up in tables, so a stale one is an error and not a crash.
//!
//! The crate has no Rust interface: linking it into a program would replace the real driver.

mod abi;
mod capture;
mod checkpoint;
mod code;
mod context;
mod copy;
mod copy_node;
mod device;
mod driver_files;
mod event;
mod graph;
mod host;
mod inject;
mod ipc;
mod kernel;
mod memory;
mod page;
mod pointer;
mod pool;
mod resolve;
mod settings;
mod share;
mod state;
mod store;
mod stream;
mod thread;
mod unsupported;
mod usage;
mod work;

ebbtide_os::load_unwinder_lazily!();
