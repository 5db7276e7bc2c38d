//! The driver's types, constants and entry points, under the names of `cuda.h`.

#![allow(non_camel_case_types, non_snake_case, missing_docs)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::{Driver, Error};

pub type CUresult = c_int;
pub type CUdevice = c_int;
pub type CUdeviceptr = u64;
pub type CUmemGenericAllocationHandle = u64;
pub type CUcontext = *mut c_void;
pub type CUstream = *mut c_void;
pub type CUevent = *mut c_void;
pub type CUmemoryPool = *mut c_void;

pub const CUDA_SUCCESS: CUresult = 0;
pub const CUDA_ERROR_INVALID_VALUE: CUresult = 1;
pub const CUDA_ERROR_OUT_OF_MEMORY: CUresult = 2;
pub const CUDA_ERROR_NO_DEVICE: CUresult = 100;
pub const CUDA_ERROR_INVALID_CONTEXT: CUresult = 201;
pub const CUDA_ERROR_MAP_FAILED: CUresult = 205;
pub const CUDA_ERROR_PEER_ACCESS_UNSUPPORTED: CUresult = 217;
pub const CUDA_ERROR_INVALID_HANDLE: CUresult = 400;
pub const CUDA_ERROR_NOT_FOUND: CUresult = 500;
pub const CUDA_ERROR_NOT_READY: CUresult = 600;
pub const CUDA_ERROR_CONTEXT_IS_DESTROYED: CUresult = 709;
pub const CUDA_ERROR_NOT_SUPPORTED: CUresult = 801;
pub const CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: CUresult = 906;
pub const CUDA_ERROR_UNKNOWN: CUresult = 999;

pub const CU_STREAM_LEGACY: usize = 1;
pub const CU_STREAM_PER_THREAD: usize = 2;
pub const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub const CU_STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
pub const CU_STREAM_CAPTURE_STATUS_NONE: c_int = 0;
pub const CU_STREAM_CAPTURE_STATUS_ACTIVE: c_int = 1;
pub const CU_EVENT_DISABLE_TIMING: c_uint = 2;
pub const CU_CTX_SYNC_MEMOPS: c_uint = 128;
pub const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;

pub const CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT: usize = 1;
pub const CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT: usize = 2;
pub const CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: c_int = 3;
pub const CU_GRAPH_NODE_TYPE_KERNEL: c_int = 0;
pub const CU_GRAPH_NODE_TYPE_MEMCPY: c_int = 1;
pub const CU_GRAPH_NODE_TYPE_MEMSET: c_int = 2;
pub const CU_GRAPH_NODE_TYPE_GRAPH: c_int = 4;
pub const CU_GRAPH_NODE_TYPE_CONDITIONAL: c_int = 13;
pub const CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE: c_int = 1;

pub const CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_int = 102;
pub const CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: c_int = 103;
pub const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: c_int = 110;
pub const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: c_int = 116;

pub const CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID: c_int = 134;

pub const CU_MEM_LOCATION_TYPE_HOST_NUMA: c_int = 3;
pub const CU_MEM_ALLOCATION_TYPE_PINNED: c_int = 1;
pub const CU_MEM_LOCATION_TYPE_DEVICE: c_int = 1;
pub const CU_MEM_ACCESS_FLAGS_PROT_NONE: c_int = 0;
pub const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: c_int = 3;
pub const CU_MEM_ALLOC_GRANULARITY_MINIMUM: c_int = 0;
pub const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: c_int = 1;

pub const CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: c_int = 5;
pub const CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: c_int = 6;
pub const CU_MEMPOOL_ATTR_USED_MEM_CURRENT: c_int = 7;
pub const CU_MEMPOOL_ATTR_USED_MEM_HIGH: c_int = 8;

pub const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const CU_MEMORYTYPE_HOST: c_uint = 1;

pub const CU_MEMORYTYPE_DEVICE: c_uint = 2;
pub const CU_MEMORYTYPE_UNIFIED: c_uint = 4;
pub const CU_POINTER_ATTRIBUTE_CONTEXT: c_int = 1;
pub const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
pub const CU_POINTER_ATTRIBUTE_DEVICE_POINTER: c_int = 3;
pub const CU_POINTER_ATTRIBUTE_HOST_POINTER: c_int = 4;
pub const CU_POINTER_ATTRIBUTE_P2P_TOKENS: c_int = 5;
pub const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: c_int = 6;
pub const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_int = 8;
pub const CU_POINTER_ATTRIBUTE_BUFFER_ID: c_int = 7;
pub const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
pub const CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: c_int = 10;
pub const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: c_int = 11;
pub const CU_POINTER_ATTRIBUTE_RANGE_SIZE: c_int = 12;
pub const CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: c_int = 14;
pub const CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE: c_int = 15;
pub const CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: c_int = 17;
pub const CU_POINTER_ATTRIBUTE_MAPPING_SIZE: c_int = 18;
pub const CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: c_int = 19;
pub const CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: c_int = 20;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUmemLocation {
    pub type_: c_int,
    pub id: c_int,
}

impl CUmemLocation {
    /// The card's ordinal, if the location is a card.
    pub fn card(self) -> Option<usize> {
        usize::try_from(self.id)
            .ok()
            .filter(|_| self.type_ == CU_MEM_LOCATION_TYPE_DEVICE)
    }

    pub fn device(id: CUdevice) -> Self {
        Self {
            type_: CU_MEM_LOCATION_TYPE_DEVICE,
            id,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUmemAllocationProp {
    pub type_: c_int,
    pub requestedHandleTypes: c_int,
    pub location: CUmemLocation,
    pub win32HandleMetaData: usize,
    pub compressionType: u8,
    pub gpuDirectRDMACapable: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CUmemAccessDesc {
    pub location: CUmemLocation,
    pub flags: c_int,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CUipcMemHandle {
    pub reserved: [u8; 64],
}

/// The fields of a pool's properties up to its location. Only ever read through a pointer.
#[repr(C)]
pub struct CUmemPoolProps {
    pub allocType: c_int,
    pub handleTypes: c_int,
    pub location: CUmemLocation,
}

/// The fields of a launch's configuration up to its stream. Only ever read through a pointer.
#[repr(C)]
pub struct CUlaunchConfig {
    pub dimensions: [c_uint; 7],
    pub hStream: CUstream,
}

/// The leading fields of a graph's node. What the words mean depends on its type.
#[repr(C)]
pub struct CUgraphNodeParams {
    pub type_: c_int,
    pub reserved0: [c_int; 3],
    pub reserved1: [u64; 3],
}

/// The leading fields of a kernel node, which all of its versions have. The first lacks `kern`, and so
/// never has a null `func`.
#[repr(C)]
pub struct CUDA_KERNEL_NODE_PARAMS_v2 {
    pub func: *mut c_void,
    pub dimensions: [c_uint; 7],
    pub kernelParams: *mut c_void,
    pub extra: *mut c_void,
    pub kern: *mut c_void,
}

#[repr(C)]
pub struct CUDA_MEMCPY2D {
    pub srcXInBytes: usize,
    pub srcY: usize,
    pub srcMemoryType: c_uint,
    pub srcHost: *mut c_void,
    pub srcDevice: CUdeviceptr,
    pub srcArray: *mut c_void,
    pub srcPitch: usize,
    pub dstXInBytes: usize,
    pub dstY: usize,
    pub dstMemoryType: c_uint,
    pub dstHost: *mut c_void,
    pub dstDevice: CUdeviceptr,
    pub dstArray: *mut c_void,
    pub dstPitch: usize,
    pub WidthInBytes: usize,
    pub Height: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CUDA_MEMCPY3D {
    pub srcXInBytes: usize,
    pub srcY: usize,
    pub srcZ: usize,
    pub srcLOD: usize,
    pub srcMemoryType: c_uint,
    pub srcHost: *mut c_void,
    pub srcDevice: CUdeviceptr,
    pub srcArray: *mut c_void,
    pub reserved0: *mut c_void,
    pub srcPitch: usize,
    pub srcHeight: usize,
    pub dstXInBytes: usize,
    pub dstY: usize,
    pub dstZ: usize,
    pub dstLOD: usize,
    pub dstMemoryType: c_uint,
    pub dstHost: *mut c_void,
    pub dstDevice: CUdeviceptr,
    pub dstArray: *mut c_void,
    pub reserved1: *mut c_void,
    pub dstPitch: usize,
    pub dstHeight: usize,
    pub WidthInBytes: usize,
    pub Height: usize,
    pub Depth: usize,
}

macro_rules! table {
    ($($name:ident($($param:ident: $arg:ty),*);)*) => {
        /// The entry points that ebbtide itself calls. One that the driver lacks is `None`.
        pub struct Table {
            $(pub $name: Option<unsafe extern "C" fn($($arg),*) -> CUresult>,)*
        }

        impl Table {
            /// # Safety
            /// `find` must answer each name with null or with the driver's function of that name.
            pub(crate) unsafe fn resolve(find: impl Fn(&CStr) -> *mut c_void) -> Self {
                Self {$(
                    // SAFETY: the signatures below are those of `cuda.h`, and null becomes `None`.
                    $name: unsafe {
                        let name = concat!(stringify!($name), "\0").as_bytes();
                        std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($arg),*) -> CUresult>>(
                            find(CStr::from_bytes_with_nul_unchecked(name)),
                        )
                    },
                )*}
            }
        }

        impl Driver {$(
            /// Calls the entry point, and fails with `CUDA_ERROR_NOT_SUPPORTED` if it is missing.
            ///
            /// # Safety
            /// As in `cuda.h`.
            #[inline]
            pub unsafe fn $name(&self, $($param: $arg),*) -> Result<(), Error> {
                // SAFETY: the caller's promise.
                match self.table.$name.map_or(CUDA_ERROR_NOT_SUPPORTED, |f| unsafe { f($($param),*) }) {
                    CUDA_SUCCESS => Ok(()),
                    code => Err(self.error(stringify!($name), code)),
                }
            }
        )*}
    };
}

table! {
    cuInit(flags: c_uint);
    cuGetErrorName(code: CUresult, name: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: CUdevice);
    cuMemPoolGetAttribute(pool: CUmemoryPool, attribute: c_int, value: *mut u64);
    cuMemPoolTrimTo(pool: CUmemoryPool, keep_bytes: usize);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: CUdevice);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    cuDeviceGetDefaultMemPool(pool: *mut CUmemoryPool, device: CUdevice);
    cuDeviceGetMemPool(pool: *mut CUmemoryPool, device: CUdevice);
    cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxGetFlags(flags: *mut c_uint);
    cuCtxSetFlags(flags: c_uint);
    cuCtxGetId(context: CUcontext, id: *mut u64);
    cuCtxFromGreenCtx(context: *mut CUcontext, green: *mut c_void);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxSynchronize();
    cuCtxRecordEvent(context: CUcontext, event: CUevent);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamGetFlags(stream: CUstream, flags: *mut c_uint);
    cuStreamGetId(stream: CUstream, id: *mut u64);
    cuStreamIsCapturing(stream: CUstream, status: *mut c_int);
    cuStreamGetCaptureInfo_v2(stream: CUstream, status: *mut c_int, id: *mut u64,
        graph: *mut *mut c_void, nodes: *mut c_void, count: *mut usize);
    cuGraphGetNodes(graph: *mut c_void, nodes: *mut *mut c_void, count: *mut usize);
    cuGraphNodeGetType(node: *mut c_void, kind: *mut c_int);
    cuGraphMemcpyNodeGetParams(node: *mut c_void, copy: *mut CUDA_MEMCPY3D);
    cuGraphMemcpyNodeSetParams(node: *mut c_void, copy: *const CUDA_MEMCPY3D);
    cuFuncGetAttribute(value: *mut c_int, attribute: c_int, function: *mut c_void);
    cuKernelGetAttribute(value: *mut c_int, attribute: c_int, kernel: *mut c_void, device: CUdevice);
    cuFuncGetParamInfo(function: *mut c_void, index: usize, offset: *mut usize, bytes: *mut usize);
    cuKernelGetParamInfo(kernel: *mut c_void, index: usize, offset: *mut usize, bytes: *mut usize);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);
    cuMemAllocAsync(address: *mut CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree_v2(address: CUdeviceptr);
    cuMemGetAllocationGranularity(bytes: *mut usize, prop: *const CUmemAllocationProp,
        option: c_int);
    cuMemAddressReserve(base: *mut CUdeviceptr, bytes: usize, align: usize, hint: CUdeviceptr,
        flags: u64);
    cuMemAddressFree(base: CUdeviceptr, bytes: usize);
    cuMemCreate(page: *mut CUmemGenericAllocationHandle, bytes: usize,
        prop: *const CUmemAllocationProp, flags: u64);
    cuMemRelease(page: CUmemGenericAllocationHandle);
    cuMemExportToShareableHandle(descriptor: *mut c_void, page: CUmemGenericAllocationHandle,
        kind: c_int, flags: u64);
    cuMemImportFromShareableHandle(page: *mut CUmemGenericAllocationHandle,
        descriptor: *mut c_void, kind: c_int);
    cuMemMap(address: CUdeviceptr, bytes: usize, offset: usize, page: CUmemGenericAllocationHandle,
        flags: u64);
    cuMemUnmap(address: CUdeviceptr, bytes: usize);
    cuMemSetAccess(address: CUdeviceptr, bytes: usize, access: *const CUmemAccessDesc,
        count: usize);
    cuMemsetD8Async(address: CUdeviceptr, value: u8, bytes: usize, stream: CUstream);
    cuMemcpyHtoDAsync_v2(dst: CUdeviceptr, src: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(dst: *mut c_void, src: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyDtoDAsync_v2(dst: CUdeviceptr, src: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyPeerAsync(dst: CUdeviceptr, dst_context: CUcontext, src: CUdeviceptr,
        src_context: CUcontext, bytes: usize, stream: CUstream);
    cuMemcpy3DPeerAsync(copy: *const c_void, stream: CUstream);
    cuMemHostAlloc(start: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(start: *mut c_void);
    cuMemHostRegister_v2(start: *mut c_void, bytes: usize, flags: c_uint);
    cuMemHostUnregister(start: *mut c_void);
    cuPointerGetAttributes(count: c_uint, attributes: *const c_int, values: *const *mut c_void,
        address: CUdeviceptr);
}
