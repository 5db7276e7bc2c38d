//! The command, run as a user runs it. `cargo build --workspace` must have built its libraries.

mod demo;
mod recordings;
mod replay;
mod report;
mod report_check;
mod run_environment;
mod run_process;
mod run_record;
mod support;
mod why_and_trim;
