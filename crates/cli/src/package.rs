//! Finding the Python package that a wheel installed with the command.

use std::fs;
use std::path::{Path, PathBuf};

/// The build backend writes it. One `bin` can serve several Pythons, each with its own version.
const VERSION_FILE: &str = "lib/VERSION";

/// The folder of the package that belongs to `executable`. A plain cargo build has none.
pub fn beside(executable: &Path) -> Option<PathBuf> {
    let prefix = executable.parent()?.parent()?;
    let mut packages = sites(prefix).map(|site| site.join("ebbtide"));
    packages.find(|package| {
        fs::read_to_string(package.join(VERSION_FILE))
            .is_ok_and(|version| version.trim() == env!("CARGO_PKG_VERSION"))
    })
}

/// Where installers put packages when they put commands in `prefix/bin`.
fn sites(prefix: &Path) -> impl Iterator<Item = PathBuf> {
    let mut pythons: Vec<_> = ["lib", "lib64"]
        .into_iter()
        .flat_map(|lib| fs::read_dir(prefix.join(lib)).into_iter().flatten())
        .flatten()
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python"))
        .map(|entry| entry.path())
        .collect();
    pythons.sort();
    let usual = (pythons.into_iter())
        .flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
    // With `pip install --target`, the prefix is the site.
    usual.chain([prefix.to_owned()])
}
