//! What the process says of its memory: on request, after a failure, and at exit.

pub mod account;
mod context;
pub mod control;
mod estimate;
pub mod exit_report;
pub mod failure;
pub mod snapshot;
pub mod spill_summary;
pub mod watched;
