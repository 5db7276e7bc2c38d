//! Why a command ended early, and the exit status that says so.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::path::Path;

use ebbtide_settings::Quoted;

/// A message for the user, and an exit status.
#[derive(Debug)]
pub struct Failure {
    pub status: u8,
    pub message: String,
}

impl Failure {
    fn new(status: u8, message: impl Display) -> Self {
        Self {
            status,
            message: message.to_string(),
        }
    }

    /// The work needs more memory than there is.
    pub fn does_not_fit(message: impl Display) -> Self {
        Self::new(1, message)
    }

    /// A check has found what it looks for.
    pub fn check_failed(message: impl Display) -> Self {
        Self::new(1, message)
    }

    /// A check has found nothing, but could not see everything.
    pub fn check_incomplete(message: impl Display) -> Self {
        Self::new(3, message)
    }

    /// An option, a variable or a file is wrong.
    pub fn bad_input(message: impl Display) -> Self {
        Self::new(2, message)
    }

    /// The installation, the system or the driver failed. The status is that of `env` and
    /// `timeout`, which few programs use themselves.
    pub fn system(message: impl Display) -> Self {
        Self::new(125, message)
    }

    /// A program could not be started. The statuses are a shell's.
    pub fn cannot_run(program: &OsStr, error: &io::Error) -> Self {
        let is_there = program.as_encoded_bytes().contains(&b'/') && Path::new(program).exists();
        let program = program.to_string_lossy();
        let program = Quoted(&program);
        match error.kind() {
            io::ErrorKind::NotFound if is_there => Self::new(
                127,
                format!(
                    "cannot run {program}: its interpreter is missing. Check its `#!` line, which \
                     must not end in CRLF"
                ),
            ),
            io::ErrorKind::NotFound => Self::new(127, format!("{program}: command not found")),
            _ => Self::new(126, format!("cannot run {program}: {error}")),
        }
    }
}

impl From<ebbtide::Error> for Failure {
    fn from(error: ebbtide::Error) -> Self {
        Self::system(error)
    }
}

impl From<ebbtide_cuda::Error> for Failure {
    fn from(error: ebbtide_cuda::Error) -> Self {
        Self::system(error)
    }
}
