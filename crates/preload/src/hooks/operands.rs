//! Finds the addresses in a call that queues work. Any aligned word of a kernel's parameter or of a
//! structure may be one, so a visitor must expect some that are not.

use std::ffi::c_void;

use ebbtide_cuda::{Driver, sys};

/// The sizes of the driver's structures that are only ever searched.
pub const CUDA_MEMCPY3D_PEER_BYTES: usize = 200;
pub const CUDA_MEMCPY3D_BATCH_OP_BYTES: usize = 112;
pub const CU_STREAM_BATCH_MEM_OP_PARAMS_BYTES: usize = 48;
pub const CU_MEM_DECOMPRESS_PARAMS_BYTES: usize = 64;

type Ptr = *mut c_void;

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
    /// In a kernel's arguments, which come as an array of pointers or in `extra`.
    Kernel {
        function: Ptr,
        arguments: Ptr,
        extra: Ptr,
    },
}

impl Operands {
    /// # Safety
    /// The pointers must be null, or as valid as the driver needs them to be.
    pub unsafe fn each(self, driver: &Driver, visit: &mut dyn FnMut(u64)) {
        // SAFETY: the caller's promise. The driver has the sizes of a kernel's parameters.
        unsafe {
            match self {
                Self::Nothing => {}
                Self::One(address) => visit(address),
                Self::Two(first, second) => [first, second].into_iter().for_each(visit),
                Self::Structures(first, count, bytes) => each_word(first, count * bytes, visit),
                Self::Lists(first, second, count) => {
                    each_word(first, count * size_of::<u64>(), visit);
                    each_word(second, count * size_of::<u64>(), visit);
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
                } => {
                    for (index, bytes) in driver.parameter_bytes(function).enumerate() {
                        each_word(*arguments.cast::<Ptr>().add(index), bytes, visit);
                    }
                }
            }
        }
    }
}

/// # Safety
/// `first` must be null, or point to that many bytes.
unsafe fn each_word(first: Ptr, bytes: usize, visit: &mut dyn FnMut(u64)) {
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
