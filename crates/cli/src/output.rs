//! Results go to standard output and messages to standard error. Neither panics when its reader has
//! gone, as `println!` would.

use std::fmt::Display;
use std::io::{self, Write};

use ebbtide_ledger::Printable;
use serde::Serialize;

use crate::failure::Failure;

/// Writes a message, in one call so that those of several ranks do not interleave. The argument
/// parser and the loader repeat users' text as it is, so each line is made safe here.
pub fn say(message: impl Display) {
    let message = format!("ebbtide: {message}");
    let safe = |line| format!("{}\n", Printable(line));
    let text: String = message.split('\n').map(safe).collect();
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Writes a command's result, for people or as JSON.
pub fn show(report: &(impl Display + Serialize), json: bool) -> Result<(), Failure> {
    let text = if json {
        serde_json::to_string_pretty(report).map_err(Failure::system)? + "\n"
    } else {
        report.to_string()
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::system(format!("cannot write the result: {error}")))
        }
        _ => Ok(()),
    }
}
