//! Whose a Python file is.

use std::path::Path;
use std::sync::Arc;

use ebbtide_ledger::Site;

use crate::native::{CUPY, JAX, NUMBA, PYTORCH};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    User,
    /// An installed package that is no framework.
    Package(Arc<str>),
    /// A command's script, which as a rule only calls into its package.
    Launcher,
    Framework(&'static str),
    /// Where PyTorch starts a backward pass.
    Backward,
    /// The standard library, ebbtide, and whatever else only passes a call on.
    Conduit,
}

#[rustfmt::skip]
const PACKAGES: &[(Origin, &[&str])] = &[
    (Origin::Framework(CUPY), &["cupy", "cupyx", "cupy_backends"]),
    (Origin::Framework(JAX), &["jax", "jaxlib", "jax_plugins"]),
    (Origin::Framework(NUMBA), &["numba", "numba_cuda"]),
    (Origin::Framework(PYTORCH), &["torch", "functorch"]),
    (Origin::Conduit, &["ebbtide"]),
];
/// These names are common in users' own trees, so they count only where installed.
const INSTALLED_CONDUITS: [&str; 4] = ["cuda", "cffi", "numpy", "triton"];
/// The standard library's frozen modules, and generated code.
const CONDUIT_NAMES: [&str; 4] = [
    "<frozen ",
    "<eval_with_key>",
    "<decorator-gen-",
    "<__array_function__",
];
/// The whole file name of the frame that CPython 3.13 and later put under a class's `__init__`.
const INIT_SHIM: &str = "__init__";

fn known(package: &str) -> Option<Origin> {
    let found = PACKAGES.iter().find(|(_, names)| names.contains(&package));
    found.map(|(origin, _)| origin.clone())
}

fn installed_package(file: &str) -> Option<&str> {
    let (_, inside) =
        (file.rsplit_once("/site-packages/")).or_else(|| file.rsplit_once("/dist-packages/"))?;
    inside.split(['/', '.']).next()
}

/// A framework that runs from a checkout, or from a folder on `PYTHONPATH`. A user's own folder of
/// the same name is no package, or lies inside another.
fn uninstalled_framework(file: &str) -> Option<Origin> {
    let is_package = |folder: &Path| folder.join("__init__.py").exists();
    Path::new(file).ancestors().skip(1).find_map(|folder| {
        let origin = known(folder.file_name()?.to_str()?)?;
        (is_package(folder) && !is_package(folder.parent()?)).then_some(origin)
    })
}

impl Origin {
    pub fn of(file: &str, function: &str) -> Self {
        match Self::of_file(file) {
            Self::Framework(PYTORCH)
                if matches!(function, "_make_grads" | "_engine_run_backward") =>
            {
                Self::Backward
            }
            origin => origin,
        }
    }

    fn of_file(file: &str) -> Self {
        let (folder, name) = file.rsplit_once('/').unwrap_or(("", file));
        if let Some(package) = installed_package(file) {
            let conduit = INSTALLED_CONDUITS
                .contains(&package)
                .then_some(Self::Conduit);
            (known(package).or(conduit)).unwrap_or_else(|| Self::Package(package.into()))
        } else if file == INIT_SHIM
            || CONDUIT_NAMES.iter().any(|start| file.starts_with(start))
            || ["/lib/python3.", "/lib64/python3."]
                .iter()
                .any(|part| folder.contains(part))
        {
            Self::Conduit
        } else if folder.contains("/torchinductor_") || folder.contains("/torch_compile_cache/") {
            Self::Framework(PYTORCH)
        } else if folder.ends_with("/bin") && !name.contains('.') {
            Self::Launcher
        } else {
            uninstalled_framework(file).unwrap_or(Self::User)
        }
    }

    /// How much a line here is the user's own. At 0 it never is.
    pub const fn rank(&self) -> u8 {
        match self {
            Self::User => 3,
            Self::Package(_) => 2,
            Self::Launcher => 1,
            Self::Framework(_) | Self::Backward | Self::Conduit => 0,
        }
    }

    /// Who is asking, when code from here calls the driver through a binding.
    pub fn library(&self) -> Option<Arc<str>> {
        match self {
            Self::User | Self::Launcher => Some(Site::PROGRAM.into()),
            Self::Package(name) => Some(name.clone()),
            Self::Framework(name) => Some((*name).into()),
            Self::Backward => Some(PYTORCH.into()),
            Self::Conduit => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_told_apart_by_their_paths() {
        for (file, expected) in [
            ("/home/me/torch/train.py", Origin::User),
            ("/tmp/ipykernel_7/123.py", Origin::User),
            ("<stdin>", Origin::User),
            ("/v/bin/serve", Origin::Launcher),
            ("/usr/lib/python3.12/threading.py", Origin::Conduit),
            ("<frozen runpy>", Origin::Conduit),
            ("__init__", Origin::Conduit),
            ("__init__.py", Origin::User),
            ("/v/site-packages/cuda/core/_memory.py", Origin::Conduit),
            ("/v/site-packages/six.py", Origin::Package("six".into())),
            (
                "/v/dist-packages/numba_cuda/numba/cuda/api.py",
                Origin::Framework(NUMBA),
            ),
            (
                "/tmp/torchinductor_me/ab/cab.py",
                Origin::Framework(PYTORCH),
            ),
        ] {
            assert_eq!(Origin::of(file, "f"), expected, "{file}");
        }
    }
}
