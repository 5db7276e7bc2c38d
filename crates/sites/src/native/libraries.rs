//! Recognises libraries by their paths.

use ebbtide_os::Image;

pub const CUBLAS: &str = "cuBLAS";
pub const CUPY: &str = "CuPy";
pub const JAX: &str = "JAX";
pub const NUMBA: &str = "Numba";
pub const NVIDIA_FORTRAN: &str = "NVIDIA Fortran runtime";
pub const PYTORCH: &str = "PyTorch";
pub const RMM: &str = "RMM";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Program,
    /// Only forwards its callers' requests, so its frames are skipped.
    PassThrough,
    /// CPython. The native walk stops here, and the Python walk takes over.
    Interpreter,
    Library(&'static str),
    /// A library with deep stacks, usually called from Python.
    Framework(&'static str),
    /// The part of a framework that all its blocks go through.
    Allocator(&'static str),
    /// Any other library, which may be the user's. It is shown by its file name.
    Other,
}

/// By the start of the file's name. The first match counts.
#[rustfmt::skip]
const BY_NAME: &[(Role, &[&str])] = &[
    (Role::PassThrough, &[
        "libebbtide.", "libebbtide-", "libebbtide_sim.", "libcuda.", "libcudart.", "libcudart-", "libcupti",
        "libc.so", "libc-2.", "libdl.", "libdl-", "libpthread", "ld-linux", "ld-2.", "libstdc++", "libc++",
        "libgcc_s", "libgfortran", "libgomp.", "libgomp-", "libomp.", "libiomp5", "libstd-",
        "libffi.", "libffi-", "_ctypes.", "_cffi_backend.",
    ]),
    (Role::Allocator(PYTORCH), &["libc10.", "libc10_"]),
    (Role::Framework(PYTORCH), &["libtorch.", "libtorch_"]),
    (Role::Framework(JAX), &["xla_cuda_plugin", "libjax_common", "pjrt_c_api_gpu"]),
    (Role::Framework("TensorFlow"), &["libtensorflow", "_pywrap_tensorflow"]),
    (Role::Framework("ONNX Runtime"), &["libonnxruntime"]),
    (Role::Library(CUBLAS), &["libcublas"]),
    (Role::Library("cuDNN"), &["libcudnn"]),
    (Role::Library("cuDSS"), &["libcudss"]),
    (Role::Library("cuFFT"), &["libcufft"]),
    (Role::Library("cuFile"), &["libcufile"]),
    (Role::Library("cuRAND"), &["libcurand"]),
    (Role::Library("cuSOLVER"), &["libcusolver"]),
    (Role::Library("cuSPARSE"), &["libcusparse"]),
    (Role::Library("cuTENSOR"), &["libcutensor"]),
    (Role::Library("MAGMA"), &["libmagma"]),
    (Role::Library("MPI"), &["libmpi.", "libmpi_", "libmpich", "libmpifort", "libopen-pal", "libmca_", "mca_"]),
    (Role::Library("NCCL"), &["libnccl"]),
    (Role::Library("NPP"), &["libnpp"]),
    (Role::Library("nvJPEG"), &["libnvjpeg"]),
    (Role::Library("NVSHMEM"), &["libnvshmem"]),
    (Role::Library(RMM), &["librmm."]),
    (Role::Library("TensorRT"), &["libnvinfer"]),
    (Role::Library("UCX"), &["libucp.", "libuct.", "libuct_", "libucm.", "libucm_", "libucs."]),
    (Role::Library(NVIDIA_FORTRAN), &[
        "libcudafor", "libnvf.", "libacchost", "libaccdev", "libacccuda", "libnvhpcman",
    ]),
];

/// Extension modules, by their package.
#[rustfmt::skip]
const BY_FOLDER: &[(Role, &[&str])] = &[
    (Role::PassThrough, &["/cuda/bindings/", "/cuda/core/", "/cupy_backends/", "/ebbtide/_native.", "/lib-dynload/"]),
    (Role::Framework(CUPY), &["/cupy/cuda/", "/cupy/_core/", "-packages/cupy/", "-packages/cupyx/"]),
    (Role::Library(RMM), &["/rmm/pylibrmm/", "/rmm/librmm/"]),
    (Role::Framework(NUMBA), &["-packages/numba/", "-packages/numba_cuda/"]),
    (Role::Framework(JAX), &["/jaxlib/", "/jax_plugins/", "-packages/jax_cuda"]),
];

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The role of the shared library at `path`.
pub fn role(path: &str) -> Role {
    let name = file_name(path);
    let named = (BY_NAME.iter()).find(|(_, starts)| starts.iter().any(|s| name.starts_with(s)));
    named
        .or_else(|| (BY_FOLDER.iter()).find(|(_, parts)| parts.iter().any(|p| path.contains(p))))
        .map_or(Role::Other, |&(role, _)| role)
}

pub fn is_installed(path: &str) -> bool {
    let is_packaged = path.contains("/site-packages/") || path.contains("/dist-packages/");
    is_packaged || path.starts_with("/usr/lib") || path.starts_with("/lib")
}

pub fn is_loaded(library: &'static str) -> bool {
    let is_it = |image: Image| role(&image.path.to_string_lossy()) == Role::Library(library);
    Image::find(|image| is_it(image).then_some(())).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_are_known_by_their_files() {
        for (path, expected) in [
            ("nvidia/cu13/lib/libcublasLt.so.13", Role::Library(CUBLAS)),
            ("nvidia/cu13/lib/libcudart.so.13", Role::PassThrough),
            ("torch/lib/libcudnn_ops.so.9", Role::Library("cuDNN")),
            ("torch/lib/libc10_cuda.so", Role::Allocator(PYTORCH)),
            ("cupy/cuda/memory.so", Role::Framework(CUPY)),
            ("cuda/bindings/driver.so", Role::PassThrough),
            ("jax_plugins/xla_cuda_plugin.so", Role::Framework(JAX)),
            ("hpc/libcudafor_130.so", Role::Library(NVIDIA_FORTRAN)),
            ("mine/libcudalgebra.so", Role::Other),
        ] {
            assert_eq!(
                role(&format!("/v/site-packages/{path}")),
                expected,
                "{path}"
            );
        }
    }
}
