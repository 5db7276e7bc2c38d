//! What we keep of an executable or a shared library, which may be unloaded before it is described.

use std::ffi::{CStr, CString, OsStr};
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, ptr};

use ebbtide_os::Image;

use super::{PYTORCH, RMM, Role, libraries};
use crate::lock::Lock;
use crate::python;

const MAX_MODULES: usize = 4096;
const PROGRAM: &str = "/proc/self/exe";

/// `at::cuda::getCurrentCUDABlasHandle`, in both its forms, and `at::cuda::getCUDABlasLtWorkspace`.
const CUBLAS_WORKSPACE_ALLOCATORS: [&CStr; 3] = [
    c"_ZN2at4cuda24getCurrentCUDABlasHandleEv",
    c"_ZN2at4cuda24getCurrentCUDABlasHandleEb",
    c"_ZN2at4cuda22getCUDABlasLtWorkspaceEv",
];

/// Parts of the mangled names of RMM's resources that cut up large blocks of their upstream's. The
/// whole names have RMM's version in them.
const RMM_SUBALLOCATORS: [&str; 3] = [
    "pool_memory_resource",
    "fixed_size_memory_resource",
    "global_arena",
];

static SEEN_RMM: AtomicBool = AtomicBool::new(false);

/// Whether any stack has had a frame of RMM's. It spares other programs the registry's lock.
pub fn has_seen_rmm() -> bool {
    SEEN_RMM.load(Ordering::Relaxed)
}

pub struct Module {
    /// Its file's name.
    pub name: String,
    pub role: Role,
    pub has_python: bool,
    /// A package manager put it there, so it is not the user's own work.
    pub is_installed: bool,
    file: PathBuf,
    version: Option<Version>,
    workspace_allocators: Vec<Range<u64>>,
    rmm_suballocators: Vec<Range<u64>>,
    loaded_as: (CString, Vec<Range<usize>>),
}

/// A file's inode, size and time of change.
type Version = (u64, u64, i64, i64);

fn version(file: &Path) -> Option<Version> {
    let file = fs::metadata(file).ok()?;
    Some((file.ino(), file.size(), file.mtime(), file.mtime_nsec()))
}

impl Module {
    pub fn of(image: &Image) -> Option<&'static Module> {
        static MODULES: Lock<Vec<&'static Module>> = Lock::new(Vec::new());
        let loaded_as = (image.path.to_owned(), image.layout());
        let mut modules = MODULES.lock()?;
        if let Some(known) = modules.iter().find(|known| known.loaded_as == loaded_as) {
            return Some(known);
        }
        (modules.len() < MAX_MODULES).then(|| {
            let module: &Module = Box::leak(Box::new(Self::new(image, loaded_as)));
            modules.push(module);
            module
        })
    }

    fn new(image: &Image, loaded_as: (CString, Vec<Range<usize>>)) -> Self {
        let is_program = image.path.is_empty();
        let (file, shown) = if is_program {
            (PROGRAM.into(), fs::read_link(PROGRAM).unwrap_or_default())
        } else {
            let file = path::absolute(OsStr::from_bytes(image.path.to_bytes())).unwrap_or_default();
            (file.clone(), file)
        };
        let shown = shown.to_string_lossy();
        let name = libraries::file_name(shown.trim_end_matches(" (deleted)"));
        let has_python = python::detect(image);
        let role = if has_python && (!is_program || name.starts_with("python")) {
            Role::Interpreter
        } else if is_program {
            Role::Program
        } else {
            libraries::role(&shown)
        };
        SEEN_RMM.fetch_or(role == Role::Library(RMM), Ordering::Relaxed);
        let in_file = |address: usize| address.wrapping_sub(image.bias()) as u64;
        let code_of = |name| (image.symbol(name)).map(|it| in_file(it.start)..in_file(it.end));
        let workspace_allocators = (CUBLAS_WORKSPACE_ALLOCATORS.into_iter())
            .filter(|_| role == Role::Framework(PYTORCH))
            .filter_map(code_of);
        let rmm_suballocators = (image.exported_names())
            .take_while(|_| role == Role::Library(RMM))
            .filter(|name| {
                let name = name.to_string_lossy();
                RMM_SUBALLOCATORS.iter().any(|part| name.contains(part))
            })
            .filter_map(code_of);
        Self {
            name: name.into(),
            role,
            has_python,
            is_installed: !is_program && libraries::is_installed(&shown),
            version: version(&file),
            file,
            workspace_allocators: workspace_allocators.collect(),
            rmm_suballocators: rmm_suballocators.collect(),
            loaded_as,
        }
    }

    /// `None` once it has been rebuilt or removed: another build's lines would be wrong.
    pub fn file(&self) -> Option<&Path> {
        (version(&self.file)? == self.version?).then_some(&self.file)
    }

    pub fn allocates_cublas_workspace(&self, address: u64) -> bool {
        self.workspace_allocators
            .iter()
            .any(|f| f.contains(&address))
    }

    /// Before 26.06, RMM's pools were compiled into its callers, and cannot be told from its buffers.
    pub fn is_an_allocator(&self) -> bool {
        matches!(self.role, Role::Allocator(_)) || !self.rmm_suballocators.is_empty()
    }

    pub fn grows_rmm_pool(&self, address: u64) -> bool {
        self.rmm_suballocators.iter().any(|f| f.contains(&address))
    }
}

impl PartialEq for Module {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl Eq for Module {}

impl Hash for Module {
    fn hash<H: Hasher>(&self, state: &mut H) {
        ptr::hash(self, state);
    }
}
