//! Finding the shared libraries that are installed with the command.

use std::path::PathBuf;

use crate::failure::Failure;
use crate::package;

/// The driver hooks.
pub const MANAGER: &str = "libebbtide.so";
/// The simulated driver. Its soname is the real one's.
pub const SIMULATOR: &str = "libebbtide_sim.so";
/// Tells the simulated driver the size of each card, in bytes, with commas between.
pub const SIMULATED_CARDS_VARIABLE: &str = "EBBTIDE_SIM_CARDS";
/// Names the file through which processes share the simulated cards.
pub const SIMULATED_STATE_VARIABLE: &str = "EBBTIDE_SIM_STATE";

/// The command's own file, with links followed.
pub fn executable() -> Result<PathBuf, Failure> {
    std::env::current_exe()
        .map_err(|error| Failure::system(format!("cannot find my own executable: {error}")))
}

/// The absolute path of one of our libraries.
pub fn find(name: &str) -> Result<PathBuf, Failure> {
    let executable = executable()?;
    let packaged = package::beside(&executable).map(|package| package.join("lib"));
    let beside = executable.with_file_name("");
    let lib = beside.parent().unwrap_or(&beside).join("lib");
    let private = lib.join("ebbtide");
    (packaged.iter().chain([&beside, &lib, &private]))
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
        .ok_or_else(|| {
            Failure::system(format!(
                "cannot find {name} in {beside:?}, {lib:?} or {private:?}, or in a Python package of \
                 this version; install ebbtide again, or in a checkout run `cargo build --workspace`"
            ))
        })
}
