//! Finds the addresses in a call that queues work. Any aligned word of a kernel's parameter or of a
//! structure may be one, so a visitor must expect some that are not.

use std::collections::HashMap;
use std::env;
use std::ffi::c_void;
use std::sync::LazyLock;

use ebbtide_cuda::Driver;
use ebbtide_cuda::sys::{self, CUDA_KERNEL_NODE_PARAMS_v2, CUDA_MEMCPY3D, CUgraphNodeParams};
use ebbtide_manager::Engine;
use foldhash::fast::FixedState;
use parking_lot::RwLock;

/// The sizes of the driver's structures that are only ever searched.
pub const CUDA_MEMCPY3D_PEER_BYTES: usize = 200;
pub const CUDA_MEMCPY3D_BATCH_OP_BYTES: usize = 112;
pub const CU_STREAM_BATCH_MEM_OP_PARAMS_BYTES: usize = 48;
pub const CU_MEM_DECOMPRESS_PARAMS_BYTES: usize = 64;

type Ptr = *mut c_void;

/// The sizes of each kernel's parameters, by its handle.
static KERNELS: RwLock<HashMap<usize, Box<[usize]>, FixedState>> =
    RwLock::new(HashMap::with_hasher(FixedState::with_seed(0)));

/// Call before a kernel's handle can become another's.
pub fn forget_kernels() {
    KERNELS.write().clear();
}

/// Where a call has its addresses.
#[derive(Clone, Copy)]
pub enum Operands {
    Nothing,
    One(u64),
    Two(u64, u64),
    /// In this many structures of this size.
    Structures(Ptr, usize, usize),
    /// In two arrays of this length.
    Lists(Ptr, Ptr, usize),
    /// In the parameters of a graph's copy node.
    CopyNode(*const CUDA_MEMCPY3D),
    /// In the nodes of an executable graph.
    Graph(Ptr),
    /// In a kernel's arguments, which come as an array of pointers or in `extra`.
    Kernel {
        function: Ptr,
        arguments: Ptr,
        extra: Ptr,
    },
}

impl Operands {
    /// In one structure.
    pub fn within<T>(structure: *const T) -> Self {
        Self::Structures(structure as Ptr, 1, size_of::<T>())
    }

    /// # Safety
    /// `node` must be null, or the parameters of a kernel node, in any version.
    pub unsafe fn of_kernel_node(node: *const CUDA_KERNEL_NODE_PARAMS_v2) -> Self {
        if node.is_null() {
            return Self::Nothing;
        }
        // SAFETY: the caller's promise.
        unsafe {
            let function = (*node).func;
            Self::Kernel {
                function: if function.is_null() {
                    (*node).kern
                } else {
                    function
                },
                arguments: (*node).kernelParams,
                extra: (*node).extra,
            }
        }
    }

    /// # Safety
    /// `node` must be null, or the parameters of a node of any type.
    pub unsafe fn of_node(node: *const CUgraphNodeParams) -> Self {
        if node.is_null() {
            return Self::Nothing;
        }
        // SAFETY: the caller's promise. A copy follows two words of flags and its context.
        unsafe {
            let words = (&raw const (*node).reserved1).cast::<u64>();
            match (*node).type_ {
                sys::CU_GRAPH_NODE_TYPE_KERNEL => Self::of_kernel_node(words.cast()),
                sys::CU_GRAPH_NODE_TYPE_MEMCPY => Self::CopyNode(words.add(2).cast()),
                sys::CU_GRAPH_NODE_TYPE_MEMSET => Self::One(*words),
                _ => Self::Nothing,
            }
        }
    }

    /// # Safety
    /// The pointers must be null, or as valid as the driver needs them to be.
    pub unsafe fn each(self, engine: &Engine, visit: &mut impl FnMut(u64)) {
        // SAFETY: the caller's promise. The driver has the sizes of a kernel's parameters.
        unsafe {
            match self {
                Self::Nothing => {}
                Self::Graph(graph) => engine.graphs().each_block(graph as usize, visit),
                Self::One(address) => visit(address),
                Self::Two(first, second) => [first, second].into_iter().for_each(visit),
                Self::Structures(first, count, bytes) => {
                    each_word(first, count.saturating_mul(bytes), visit)
                }
                Self::CopyNode(copy) => each_word(copy as Ptr, size_of::<CUDA_MEMCPY3D>(), visit),
                Self::Lists(first, second, count) => {
                    let bytes = count.saturating_mul(size_of::<u64>());
                    each_word(first, bytes, visit);
                    each_word(second, bytes, visit);
                }
                Self::Kernel {
                    arguments, extra, ..
                } if arguments.is_null() => {
                    let (buffer, bytes) = buffer_in(extra.cast());
                    each_word(buffer, bytes, visit);
                }
                Self::Kernel {
                    function,
                    arguments,
                    ..
                } => with_parameters(engine.driver(), function, |sizes| {
                    for (index, &bytes) in sizes.iter().enumerate() {
                        each_word(*arguments.cast::<Ptr>().add(index), bytes, visit);
                    }
                }),
            }
        }
    }
}

/// # Safety
/// `function` must be a kernel's handle.
unsafe fn with_parameters(driver: &Driver, function: Ptr, read: impl FnOnce(&[usize])) {
    if let Some(sizes) = KERNELS.read().get(&(function as usize)) {
        return read(sizes);
    }
    // Only a refusal tells where the parameters end, and compute-sanitizer reports each as an error.
    static IS_SANITIZED: LazyLock<bool> =
        LazyLock::new(|| env::var_os("NV_SANITIZER_INJECTION_PORT_BASE").is_some());
    if *IS_SANITIZED {
        return;
    }
    let _relaxed = driver.relax();
    // SAFETY: the caller's promise.
    let sizes: Box<[_]> = unsafe { driver.parameter_bytes(function) }.collect();
    read(&sizes);
    // The driver may have failed to load the kernel, for now.
    if !sizes.is_empty() {
        KERNELS.write().insert(function as usize, sizes);
    }
}

/// # Safety
/// `first` must be null, or point to that many bytes.
pub unsafe fn each_word(first: Ptr, bytes: usize, visit: &mut impl FnMut(u64)) {
    if !first.is_null() {
        for index in 0..bytes / size_of::<u64>() {
            // SAFETY: the caller's promise. The read is volatile because padding may be uninitialised.
            visit(u64::from_ne_bytes(unsafe {
                first.cast::<[u8; 8]>().add(index).read_volatile()
            }));
        }
    }
}

/// The packed arguments of a launch, and their size.
///
/// # Safety
/// `extra` must be null, or the launch's list of keys and values.
unsafe fn buffer_in(mut extra: *const usize) -> (Ptr, usize) {
    let (mut buffer, mut bytes) = (0, 0);
    // SAFETY: the caller's promise. Each of these two keys has a value, and the list ends with another.
    unsafe {
        while !extra.is_null() {
            match *extra {
                sys::CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => buffer = *extra.add(1),
                sys::CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => {
                    bytes = (*extra.add(1) as *const usize).as_ref().map_or(0, |it| *it);
                }
                _ => break,
            }
            extra = extra.add(2);
        }
    }
    (buffer as Ptr, bytes)
}
