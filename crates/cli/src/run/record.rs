//! `--record`: the library writes the file. What would stop it is better said before the run.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path};

use ebbtide_ledger::recording::MAGIC;
use ebbtide_settings::{RECORD_RUN_VARIABLE, RECORD_VARIABLE};
use rustix::fs::{Access, access};

use crate::failure::Failure;
use crate::process::Environment;
use crate::run_name::Place;

/// Has the run record to `path`, wherever its processes change directory to.
pub fn set_up(environment: &mut Environment, path: &Path) -> Result<(), Failure> {
    let absolute = path::absolute(path)
        .and_then(|absolute| check(&absolute).map(|()| absolute))
        .map_err(|error| Failure::bad_input(format!("cannot record to {path:?}: {error}")))?;
    // A nested run that records to the same file is part of the outer one, and must not replace it.
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&absolute);
    let suffix = format!("-{hash:x}");
    let outer = environment.get(RECORD_RUN_VARIABLE);
    if !outer.is_some_and(|outer| outer.as_bytes().ends_with(suffix.as_bytes())) {
        let place = Place::from_launcher(environment).map(|place| place.to_string());
        let name = place.unwrap_or_default() + &super::unique_name() + &suffix;
        environment.set(RECORD_RUN_VARIABLE, name);
    }
    environment.set(RECORD_VARIABLE, absolute);
    Ok(())
}

/// It creates nothing: other ranks may be writing there already.
fn check(path: &Path) -> io::Result<()> {
    let names_a_directory = path.as_os_str().as_bytes().ends_with(b"/");
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound && !names_a_directory => {
            let directory = path.parent().ok_or(error)?;
            Ok(access(directory, Access::WRITE_OK | Access::EXEC_OK)?)
        }
        Err(error) => Err(error),
        Ok(found) if !found.is_file() => Err(io::Error::other("it is not a regular file")),
        Ok(_) => {
            let (file, mut start) = (File::options().read(true).write(true).open(path)?, vec![]);
            file.take(MAGIC.len() as u64).read_to_end(&mut start)?;
            if start.is_empty() || start == MAGIC {
                return Ok(());
            }
            Err(io::Error::other(
                "it is not a recording, and would be lost; choose another name, or remove it",
            ))
        }
    }
}
