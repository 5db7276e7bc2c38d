//! Functions, files and lines, from a module's file.

use std::panic::{AssertUnwindSafe, catch_unwind};

use addr2line::Loader;
use cpp_demangle::DemangleOptions;
use ebbtide_ledger::Frame;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::lock::Lock;
use crate::native::{Call, Module, Role};

struct Reader(Option<Loader>);

// SAFETY: a loader's references all point into itself, and it is used only under the lock below.
unsafe impl Send for Reader {}

/// The frames of one call, innermost first: there are several where functions were inlined.
pub fn frames(call: Call) -> Vec<Frame> {
    static READERS: Lock<FxHashMap<&Module, Reader>> =
        Lock::new(FxHashMap::with_hasher(FxBuildHasher));
    let read = || {
        let mut readers = READERS.lock()?;
        // A file that is written over in place faults under its mapping, so check before each use.
        let file = call.module.file()?;
        let open = || Reader(Loader::new(file).ok());
        let Reader(loader) = readers.entry(call.module).or_insert_with(open);
        Some(look_up(loader.as_ref()?, call))
    };
    let found = catch_unwind(AssertUnwindSafe(read)).ok().flatten();
    let mut frames = found.unwrap_or_else(|| vec![Frame::default()]);
    for frame in &mut frames {
        frame.function = demangle(&frame.function, &frame.file);
        frame.module.clone_from(&call.module.name);
    }
    frames
}

fn look_up(loader: &Loader, call: Call) -> Vec<Frame> {
    let mut frames = Vec::new();
    let may_be_users =
        matches!(call.module.role, Role::Program | Role::Other) && !call.module.is_installed;
    if may_be_users && let Ok(mut found) = loader.find_frames(call.address) {
        while let Ok(Some(frame)) = found.next() {
            let function = frame.function.as_ref().and_then(|it| it.raw_name().ok());
            let (file, line) = frame.location.map_or((None, None), |it| (it.file, it.line));
            frames.push(Frame {
                function: function.unwrap_or_default().into(),
                file: file.unwrap_or_default().into(),
                line: line.unwrap_or(0),
                ..Frame::default()
            });
        }
    }
    // The symbol is the fuller name: debug information may leave out the namespace.
    let mut outermost = frames.pop().unwrap_or_default();
    if let Some(symbol) = loader.find_symbol(call.address)
        && (outermost.function.is_empty() || symbol.starts_with("_Z") || symbol.starts_with("_R"))
    {
        outermost.function = symbol.into();
    }
    frames.push(outermost);
    frames
}

pub fn demangle(symbol: &str, file: &str) -> String {
    if let Ok(name) = rustc_demangle::try_demangle(symbol) {
        return format!("{name:#}");
    }
    // Compilers name their copies and parts of a function `f.constprop.0` and the like.
    let symbol = symbol.split('.').next().unwrap_or(symbol);
    let brief = DemangleOptions::new().no_params().no_return_type();
    if symbol.starts_with("_Z")
        && let Ok(parsed) = cpp_demangle::Symbol::new(symbol)
        && let Ok(name) = parsed.demangle_with_options(&brief)
    {
        return name;
    }
    if let Some((module, name)) = symbol
        .strip_prefix("__")
        .and_then(|s| s.split_once("_MOD_"))
    {
        return format!("{module}::{name}");
    }
    let extension = file.rsplit_once('.').unwrap_or_default().1.to_lowercase();
    let is_fortran = ["f", "for", "f77", "f90", "f95", "f03", "f08", "cuf"].contains(&&*extension);
    match symbol.strip_suffix('_') {
        Some("MAIN_") => "main".into(),
        Some(name) if is_fortran => name.into(),
        _ => symbol.into(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_read_as_in_the_source() {
        for (symbol, file, expected) in [
            ("_ZN4mesh4Grid6refineEi", "", "mesh::Grid::refine"),
            ("_ZL4loadv.constprop.0", "", "load"),
            ("_ZN3app4load17h0123456789abcdefE", "", "app::load"),
            ("__solver_MOD_step", "", "solver::step"),
            ("step_", "a.F90", "step"),
            ("step_", "a.c", "step_"),
            ("MAIN__", "", "main"),
            ("f", "", "f"),
        ] {
            assert_eq!(super::demangle(symbol, file), expected);
        }
    }
}
