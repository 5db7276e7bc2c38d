//! The `ebbtide` command. Each subcommand has a module of its own; the other modules serve them.

mod card;
mod demo;
mod failure;
mod libraries;
mod output;
mod package;
mod process;
mod replay;
mod run;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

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
    /// Put a trace of allocations through the pool, and show what it held
    Replay(replay::Args),
    /// Show real allocations with and without ebbtide
    Demo(demo::Args),
}

fn main() -> ExitCode {
    let result = parse().and_then(|command| match command {
        Command::Run(args) => run::main(args),
        Command::Replay(args) => replay::main(args),
        Command::Demo(args) => demo::main(args),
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
