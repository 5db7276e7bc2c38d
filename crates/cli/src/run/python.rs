//! Making every Python under the run attach the adapters, whether or not it has ebbtide installed.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use crate::process::Environment;

const VARIABLE: &str = "PYTHONPATH";
/// The package's folder that holds only a `sitecustomize`.
const BOOT: &str = "_boot";

/// Puts the package's `sitecustomize` first. Other entries stay as they are: even an empty one has
/// a meaning.
pub fn set_up(environment: &mut Environment, package: &Path) {
    let boot = package.join(BOOT);
    let mut entries: Vec<_> = (environment.get(VARIABLE).iter())
        .flat_map(|list| list.as_bytes().split(|&byte| byte == b':'))
        .collect();
    // An outer run's library stays preloaded, so its package is the one that matches.
    let outer = entries.iter().find(|it| it.ends_with(b"/ebbtide/_boot"));
    let first = outer.copied().unwrap_or(boot.as_os_str().as_bytes());
    entries.retain(|&entry| entry != first);
    entries.insert(0, first);
    let list = OsString::from_vec(entries.join(&b':'));
    environment.set(VARIABLE, list);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_boot_folder_comes_first_and_the_rest_is_kept() {
        for (before, after) in [
            ("", "/s/ebbtide/_boot"),
            ("a::b:", "/s/ebbtide/_boot:a::b:"),
            ("/s/ebbtide/_boot:a", "/s/ebbtide/_boot:a"),
            ("a:/s/ebbtide/_boot", "/s/ebbtide/_boot:a"),
            ("a:/outer/ebbtide/_boot", "/outer/ebbtide/_boot:a"),
        ] {
            let mut environment = Environment::default();
            environment.set(VARIABLE, before);
            set_up(&mut environment, Path::new("/s/ebbtide"));
            assert_eq!(environment.get(VARIABLE).unwrap(), after);
        }
    }
}
