//! The `ebbtide` command. Each subcommand of any size has a module, and the others serve those.

mod card;
mod demo;
mod failure;
mod installation;
mod machine;
mod metrics;
mod output;
mod pause;
mod process;
mod ps;
mod reap;
mod recording_files;
mod replay;
mod report;
mod resume;
mod run;
mod top;
mod trim;
mod unanswered;
mod why;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::failure::Failure;

/// GPU memory that comes back
#[derive(Parser)]
#[command(name = "ebbtide", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program, unchanged, with its GPU memory managed
    Run(run::Args),
    /// Show who holds each card
    Ps(ps::Args),
    /// Watch who holds each card, live
    Top(top::Args),
    /// Print who holds each card for Prometheus, or serve that
    Metrics(metrics::Args),
    /// Show a managed process's memory by library and source line
    Why(why::Args),
    /// Show the peak, growth and survivors of recordings
    Report(report::Args),
    /// Have managed processes give their free memory back
    Trim(trim::Args),
    /// Take all of a process's memory off the card, until it is resumed
    Pause(pause::Args),
    /// Let a paused process go on
    Resume(resume::Args),
    /// End the forks that keep a dead process's memory
    Reap(reap::Args),
    /// Put a trace of allocations through the pool, and show what it held
    Replay(replay::Args),
    /// Show real allocations with and without ebbtide
    Demo(demo::Args),
    /// Print the folder with the header, the Fortran module and the library
    Prefix,
    /// Print a shell's completion script
    Completions {
        /// The shell that will read the script
        shell: Shell,
    },
}

fn main() -> ExitCode {
    let result = parse().and_then(|command| match command {
        Command::Run(args) => run::main(args),
        Command::Ps(args) => ps::main(args),
        Command::Top(args) => top::main(args),
        Command::Metrics(args) => metrics::main(args),
        Command::Why(args) => why::main(args),
        Command::Report(args) => report::main(args),
        Command::Trim(args) => trim::main(args),
        Command::Pause(args) => pause::main(args),
        Command::Resume(args) => resume::main(args),
        Command::Reap(args) => reap::main(args),
        Command::Replay(args) => replay::main(args),
        Command::Demo(args) => demo::main(args),
        Command::Prefix => prefix(),
        Command::Completions { shell } => completions(shell),
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output::say(&failure.message);
            ExitCode::from(failure.status)
        }
    }
}

fn parse() -> Result<Command, Failure> {
    Cli::try_parse().map(|cli| cli.command).map_err(|error| {
        let no_command = error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand;
        if no_command || !error.use_stderr() {
            error.exit();
        }
        let text = error.to_string();
        Failure::bad_input(text.strip_prefix("error: ").unwrap_or(&text).trim_end())
    })
}

fn prefix() -> Result<(), Failure> {
    let package = installation::package_beside(&installation::executable()?).ok_or_else(|| {
        Failure::system(
            "there is no Python package of this version beside the command; install ebbtide with \
             pip, or in a checkout use include/ and the library in cargo's target folder",
        )
    })?;
    output::show(&format!("{}\n", package.display()), false)
}

fn completions(shell: Shell) -> Result<(), Failure> {
    // The generator panics if a write fails, so it does not get standard output itself.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "ebbtide", &mut script);
    output::show(&String::from_utf8_lossy(&script), false)
}
