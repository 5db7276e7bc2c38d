//! The account and the recording format as plain data, and findings computed from them.

#![forbid(unsafe_code)]

pub mod account;
mod moves;
pub mod recording;
mod site;
mod stats;
pub mod summary;
mod text;

pub use moves::Moves;
pub use site::{Frame, Process, Site};
pub use stats::Stats;
pub use text::{Count, Elapsed, Printable, table};
