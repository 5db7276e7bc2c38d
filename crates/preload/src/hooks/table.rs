//! Every driver call that we hook. A name after a slash is the variant in which a null stream means
//! the calling thread's own. Where the condition after `unless` holds, the handler is needed only if
//! the driver is out of memory.
//!
//! A `gated` call holds a pass of the launch gate while it is in the driver, and at no other time. Its
//! mark says where its addresses are, for naming and for a graph that captures it.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use ebbtide_cuda::sys::{
    self, CUDA_MEMCPY2D, CUDA_MEMCPY3D, CUcontext, CUdevice, CUdeviceptr, CUgraphNodeParams,
    CUipcMemHandle, CUlaunchConfig, CUmemAccessDesc, CUmemAllocationProp, CUmemLocation,
    CUmemPoolProps, CUmemoryPool, CUresult, CUstream,
};
use ebbtide_cuda::{KernelKind, Stream};
use ebbtide_manager::Cause;

use super::operands::Operands::{
    self, CopyNode, Graph, Kernel, Lists, Nothing, One, Structures, Two,
};
use super::operands::{
    CU_MEM_DECOMPRESS_PARAMS_BYTES, CU_STREAM_BATCH_MEM_OP_PARAMS_BYTES,
    CUDA_MEMCPY3D_BATCH_OP_BYTES, CUDA_MEMCPY3D_PEER_BYTES,
};
use super::{
    Hook, LAUNCH_GATE, alloc, checkpoint, copies, enter, forward, graphs, ipc, kernel_names,
    launch_fast_path, lifecycle, naming, out_of_line, overhead, pages, pinned, pins, pools,
    queries,
};
use crate::frameworks::python;
use crate::tracking::pinned::Origin;

/// An argument that is only passed on.
type Ptr = *mut c_void;

macro_rules! hook {
    ($name:expr, $default_stream:expr, ($($arg:ident: $type:ty),*), $call:ident $default:ident [$($operands:expr)?] [$($fast:expr)?] $handler:expr, $is_only_for_moves:expr) => {{
        static ORIGINAL: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
        unsafe extern "C" fn ours($($arg: $type),*) -> CUresult {
            let $default = $default_stream;
            // SAFETY: the signature is the driver's own, and `ORIGINAL` is set before this can run.
            // The arguments are the program's, which must be as valid for a handler as for the driver.
            #[allow(unused_unsafe)]
            unsafe {
                type Original = unsafe extern "C" fn($($type),*) -> CUresult;
                const IS_GATED: bool = !stringify!($($operands)?).is_empty();
                let operands = move || [$($operands,)? Nothing][0];
                if !matches!(operands(), Nothing) && LAUNCH_GATE.is_naming() {
                    naming::name(operands());
                }
                let real = move || {
                    let _pass = IS_GATED.then(|| LAUNCH_GATE.pass());
                    std::mem::transmute::<Ptr, Original>(ORIGINAL.load(Ordering::Relaxed))($($arg),*)
                };
                let handled = move || enter($default, operands(), &real, |$call| $handler);
                $(let handled = move || match $fast.then(real) {
                    None | Some(sys::CUDA_ERROR_OUT_OF_MEMORY) => out_of_line(handled),
                    Some(result) => result,
                };)?
                handled()
            }
        }
        Hook { name: concat!($name, "\0"), ours: || ours as *const c_void, original: &ORIGINAL, is_only_for_moves: $is_only_for_moves }
    }};
}

macro_rules! hooks {
    (|$call:ident, $default:ident| $($(#[gated($operands:expr)])? $name:ident $(/ $per_thread:ident)? ($($args:tt)*) => $handler:expr $(, unless $fast:expr)?;)*) => {
        hooks!(@each $($name [$($per_thread)?] ($($args)*) $call $default [$($operands)?] [$($fast)?] $handler;)*);
    };
    (@each $($name:ident [$($per_thread:ident)?] $args:tt $call:ident $default:ident $operands:tt $fast:tt $handler:expr;)*) => {
        pub(super) static HOOKS: &[Hook] = &[$(
            hook!(stringify!($name), Stream::LEGACY, $args, $call $default $operands $fast $handler, false),
            $(hook!(stringify!($per_thread), Stream::PER_THREAD, $args, $call $default $operands $fast $handler, false),)?
        )*];
    };
}

/// The other calls that queue work, of which only the stream and the operands matter. All are gated.
/// Each takes at most nine arguments, all integers or pointers, so one hook that passes on nine words
/// serves them all.
macro_rules! submissions {
    (|$word:ident| $(stream at $index:literal, $operands:expr => $($name:ident),+;)+ $(default stream, $implied:expr => $($implicit:ident),+;)+) => {
        pub(super) static SUBMISSIONS: &[Hook] = &[
            $($(
                submissions!(@hook stringify!($name), Stream::LEGACY, $index, $word $operands, false),
                submissions!(@hook concat!(stringify!($name), "_ptsz"), Stream::PER_THREAD, $index, $word $operands, false),
            )+)+
            $($(
                submissions!(@hook stringify!($implicit), Stream::LEGACY, 9, $word $implied, true),
                submissions!(@hook concat!(stringify!($implicit), "_ptds"), Stream::PER_THREAD, 9, $word $implied, false),
            )+)+
        ];
    };
    (@hook $name:expr, $default_stream:expr, $index:literal, $word:ident $operands:expr, $is_only_for_moves:expr) => {
        hook!($name, $default_stream, (a: Ptr, b: Ptr, c: Ptr, d: Ptr, e: Ptr, f: Ptr, g: Ptr, h: Ptr, i: Ptr), call default
            [{
                #[allow(unused_variables)]
                let $word = [a, b, c, d, e, f, g, h, i];
                $operands
            }]
            [forward::is_ordinary(Stream::from_raw([a, b, c, d, e, f, g, h, i, null_mut()][$index], default))]
            forward::submit(&call, call.stream([a, b, c, d, e, f, g, h, i, null_mut()][$index])), $is_only_for_moves)
    };
}

/// The calls that need the gate and nothing else. Each takes at most so many integers or pointers.
macro_rules! gated {
    ($($count:tt words: $($name:ident),+;)+) => {
        pub(super) static GATED: &[Hook] = &[$($(gated!(@hook $count $name),)+)+];
    };
    (@hook 6 $name:ident) => { gated!(@hook $name a b c d e f) };
    (@hook 16 $name:ident) => { gated!(@hook $name a b c d e f g h i j k l m n o p) };
    (@hook $name:ident $($word:ident)+) => {
        hook!(stringify!($name), Stream::LEGACY, ($($word: Ptr),+), call default [Nothing] [true] forward::with_retry(&call), true)
    };
}

/// # Safety
/// `name` must be null or a C string.
unsafe fn text<'n>(name: Ptr) -> Option<&'n CStr> {
    // SAFETY: the caller's promise.
    (!name.is_null()).then(|| unsafe { CStr::from_ptr(name.cast()) })
}

/// # Safety
/// `launch` must be null, or the call's configuration.
#[inline(always)]
unsafe fn stream_in(launch: *const CUlaunchConfig) -> CUstream {
    // SAFETY: the caller's promise.
    unsafe { launch.as_ref() }.map_or(null_mut(), |launch| launch.hStream)
}

hooks! { |call, default|
    cuMemAllocAsync / cuMemAllocAsync_ptsz(out: *mut CUdeviceptr, bytes: usize, stream: CUstream) => alloc::on_stream(&call, out, bytes, call.stream(stream));
    cuMemAllocFromPoolAsync / cuMemAllocFromPoolAsync_ptsz(out: *mut CUdeviceptr, bytes: usize, pool: CUmemoryPool, stream: CUstream) => alloc::from_pool(&call, out, bytes, pool, call.stream(stream));
    cuMemFreeAsync / cuMemFreeAsync_ptsz(address: CUdeviceptr, stream: CUstream) => alloc::free_on_stream(&call, address, call.stream(stream));
    cuMemAlloc_v2(out: *mut CUdeviceptr, bytes: usize) => alloc::synchronous(&call, out, bytes);
    cuMemAllocPitch_v2(out: *mut CUdeviceptr, pitch: *mut usize, width: usize, height: usize, element: c_uint) => alloc::pitched(&call, out, pitch, width, height);
    cuMemFree_v2(address: CUdeviceptr) => python::while_in_the_driver(|| alloc::free(&call, address));

    cuMemAllocManaged(out: Ptr, bytes: usize, flags: c_uint) => checkpoint::note_managed(call.forward());
    cuLibraryGetManaged(out: Ptr, bytes: Ptr, library: Ptr, name: Ptr) => checkpoint::note_managed(call.forward());

    cuMemHostAlloc(out: *mut Ptr, bytes: usize, flags: c_uint) => pinned::pin(&call, bytes, Origin::Allocated, || *out as u64);
    cuMemAllocHost_v2(out: *mut Ptr, bytes: usize) => pinned::pin(&call, bytes, Origin::Allocated, || *out as u64);
    cuMemHostRegister_v2(address: Ptr, bytes: usize, flags: c_uint) => pinned::pin(&call, bytes, Origin::Unknown, || address as u64);
    cuMemFreeHost(address: Ptr) => pinned::unpin(&call, address as u64);
    cuMemHostUnregister(address: Ptr) => pinned::unpin(&call, address as u64);

    cuMemCreate(out: *mut u64, bytes: usize, properties: *const CUmemAllocationProp, flags: u64) => pages::create(&call, out, bytes, properties);
    #[gated(Nothing)]
    cuMemRetainAllocationHandle(out: *mut u64, address: u64) => pages::retain(&call, out, address);
    cuMemRelease(handle: u64) => pages::release(&call, handle);
    cuMemMap(address: CUdeviceptr, bytes: usize, offset: usize, handle: u64, flags: u64) => pages::map(&call, address, handle);
    cuMemUnmap(address: CUdeviceptr, bytes: usize) => pages::unmap(&call, address, bytes);

    cuDeviceSetMemPool(device: CUdevice, pool: CUmemoryPool) => pools::choose(&call, CUmemLocation::device(device), pool);
    cuMemSetMemPool(location: *const CUmemLocation, kind: c_int, pool: CUmemoryPool) => pools::choose_for(&call, location, kind, pool);
    cuMemPoolCreate(out: *mut CUmemoryPool, properties: *const CUmemPoolProps) => pools::create(&call, out, properties);
    cuMemPoolDestroy(pool: CUmemoryPool) => pools::destroy(&call, pool);
    cuMemPoolGetAttribute(pool: CUmemoryPool, attribute: c_int, value: Ptr) => pools::attribute(&call, pool, attribute, value);
    cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: c_int, value: Ptr) => pools::set_attribute(&call, pool, attribute);
    cuMemPoolTrimTo(pool: CUmemoryPool, keep_bytes: usize) => pools::trim(&call, pool, keep_bytes);
    cuMemPoolSetAccess(pool: CUmemoryPool, list: *const CUmemAccessDesc, count: usize) => pools::set_access(&call, pool, list, count);
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint) => pools::enable_peer(&call, peer);

    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) => queries::free_memory(&call, free, total);
    #[gated(Nothing)]
    cuMemGetAddressRange_v2(base: *mut CUdeviceptr, bytes: *mut usize, address: CUdeviceptr) => queries::address_range(&call, base, bytes, address);
    #[gated(Nothing)]
    cuPointerGetAttribute(value: Ptr, attribute: c_int, address: CUdeviceptr) => queries::attribute(&call, attribute, value, address);
    #[gated(Nothing)]
    cuPointerGetAttributes(count: c_uint, attributes: *const c_int, values: *const Ptr, address: CUdeviceptr) => queries::attributes(&call, count, attributes, values, address);
    #[gated(One(address))]
    cuPointerSetAttribute(value: *const c_void, attribute: c_int, address: CUdeviceptr) => queries::set_attribute(&call, value, attribute, address);

    #[gated(One(address))]
    cuIpcGetMemHandle(out: *mut CUipcMemHandle, address: CUdeviceptr) => ipc::export(&call, out, address);
    cuIpcOpenMemHandle(out: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint) => ipc::open(&call, out, &handle, flags);
    cuIpcOpenMemHandle_v2(out: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint) => ipc::open(&call, out, &handle, flags);
    cuIpcCloseMemHandle(address: CUdeviceptr) => python::while_in_the_driver(|| ipc::close(&call, address));

    #[gated(One(address))]
    cuMemGetHandleForAddressRange(out: Ptr, address: CUdeviceptr, bytes: usize, kind: c_int, flags: u64) => pins::range(&call, address, bytes);
    #[gated(One(address))]
    cuMulticastBindAddr(group: u64, offset: usize, address: CUdeviceptr, bytes: usize, flags: u64) => pins::range(&call, address, bytes);
    #[gated(One(address))]
    cuMulticastBindAddr_v2(group: u64, device: CUdevice, offset: usize, address: CUdeviceptr, bytes: usize, flags: u64) => pins::range(&call, address, bytes);
    #[gated(One(address))]
    cuLogicalEndpointBindAddr(endpoint: u32, device: CUdevice, offset: u64, address: u64, bytes: usize, flags: u64) => pins::range(&call, address, bytes);

    cuStreamCreate(out: Ptr, flags: c_uint) => lifecycle::create_stream(&call, flags);
    cuStreamCreateWithPriority(out: Ptr, flags: c_uint, priority: c_int) => lifecycle::create_stream(&call, flags);
    cuStreamQuery / cuStreamQuery_ptsz(stream: CUstream) => lifecycle::query_stream(&call, call.stream(stream));
    cuStreamSynchronize / cuStreamSynchronize_ptsz(stream: CUstream) => lifecycle::synchronize_stream(&call, call.stream(stream));
    cuStreamDestroy(stream: CUstream) => lifecycle::destroy_stream(&call, call.stream(stream));
    cuStreamDestroy_v2(stream: CUstream) => lifecycle::destroy_stream(&call, call.stream(stream));
    cuStreamBeginCapture / cuStreamBeginCapture_ptsz(stream: CUstream) => lifecycle::begin_capture(&call, call.stream(stream));
    cuStreamBeginCapture_v2 / cuStreamBeginCapture_v2_ptsz(stream: CUstream, mode: c_int) => lifecycle::begin_capture(&call, call.stream(stream));
    cuStreamBeginCaptureToGraph / cuStreamBeginCaptureToGraph_ptsz(stream: CUstream, graph: Ptr, nodes: Ptr, edges: Ptr, count: usize, mode: c_int) => lifecycle::begin_capture(&call, call.stream(stream));
    cuStreamBeginRecaptureToGraph / cuStreamBeginRecaptureToGraph_ptsz(stream: CUstream, mode: c_int, graph: Ptr, callback: Ptr, data: Ptr) => lifecycle::begin_capture(&call, call.stream(stream));
    cuStreamBeginCaptureToCig / cuStreamBeginCaptureToCig_ptsz(stream: CUstream, parameters: Ptr) => lifecycle::begin_capture(&call, call.stream(stream));
    cuStreamEndCapture / cuStreamEndCapture_ptsz(stream: CUstream, graph: *mut Ptr) => lifecycle::end_capture(&call, call.stream(stream), graph);
    cuStreamEndCaptureToCig / cuStreamEndCaptureToCig_ptsz(stream: CUstream) => lifecycle::end_capture(&call, call.stream(stream), null_mut());

    cuDevicePrimaryCtxRetain(out: *mut CUcontext, device: CUdevice) => lifecycle::retain_primary(&call, out, device);
    cuCtxCreate_v2(out: *mut CUcontext, flags: c_uint, device: CUdevice) => lifecycle::create_context(&call, out, device);
    cuCtxCreate_v3(out: *mut CUcontext, affinities: Ptr, count: c_int, flags: c_uint, device: CUdevice) => lifecycle::create_context(&call, out, device);
    cuCtxCreate_v4(out: *mut CUcontext, parameters: Ptr, flags: c_uint, device: CUdevice) => lifecycle::create_context(&call, out, device);
    cuDevicePrimaryCtxRelease(device: CUdevice) => lifecycle::end_primary(&call, device);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice) => lifecycle::end_primary(&call, device);
    cuDevicePrimaryCtxReset(device: CUdevice) => lifecycle::end_primary(&call, device);
    cuDevicePrimaryCtxReset_v2(device: CUdevice) => lifecycle::end_primary(&call, device);
    cuCtxDestroy(context: CUcontext) => lifecycle::destroy_context(&call, context);
    cuCtxDestroy_v2(context: CUcontext) => lifecycle::destroy_context(&call, context);
    cuCtxAttach(out: Ptr, flags: c_uint) => lifecycle::attach(&call);
    cuCtxDetach(context: CUcontext) => lifecycle::detach(&call, context);
    cuGreenCtxDestroy(green: Ptr) => lifecycle::destroy_green_context(&call, green);

    // These take memory unseen, so it is measured around them, and they can fail for want of what we cache.
    cuArrayCreate_v2(out: Ptr, shape: Ptr) => overhead::measure(&call, Cause::Arrays);
    cuArray3DCreate_v2(out: Ptr, shape: Ptr) => overhead::measure(&call, Cause::Arrays);
    cuMipmappedArrayCreate(out: Ptr, shape: Ptr, levels: c_uint) => overhead::measure(&call, Cause::Arrays);
    cuCtxSetLimit(limit: c_int, value: usize) => overhead::measure(&call, Cause::Limits);
    cuModuleLoad(out: Ptr, path: Ptr) => overhead::load(&call, text(path));
    cuModuleLoadData(out: Ptr, image: Ptr) => overhead::measure(&call, Cause::Modules);
    cuModuleLoadDataEx(out: Ptr, image: Ptr, count: c_uint, options: Ptr, values: Ptr) => overhead::measure(&call, Cause::Modules);
    cuModuleLoadFatBinary(out: Ptr, image: Ptr) => overhead::measure(&call, Cause::Modules);
    cuModuleGetFunction(out: Ptr, module: Ptr, name: Ptr) => kernel_names::found(overhead::search(&call, module, text(name)), out, KernelKind::Function, module, text(name));
    cuLibraryLoadData(out: Ptr, code: Ptr, jit: Ptr, jit_values: Ptr, jit_count: c_uint, options: Ptr, values: Ptr, count: c_uint) => overhead::measure(&call, Cause::Modules);
    cuLibraryLoadFromFile(out: Ptr, path: Ptr, jit: Ptr, jit_values: Ptr, jit_count: c_uint, options: Ptr, values: Ptr, count: c_uint) => overhead::load(&call, text(path));
    cuLibraryGetModule(out: Ptr, library: Ptr) => overhead::lookup(&call, library);
    cuKernelGetFunction(out: Ptr, kernel: Ptr) => kernel_names::converted(overhead::lookup(&call, kernel), out, kernel), unless launch_fast_path::lookup(kernel);
    cuFuncLoad(function: Ptr) => overhead::lookup(&call, function), unless launch_fast_path::lookup(function);
    cuLibraryGetKernel(out: Ptr, library: Ptr, name: Ptr) => kernel_names::found(overhead::search(&call, library, text(name)), out, KernelKind::Kernel, library, text(name));
    cuModuleGetGlobal_v2(out: *mut CUdeviceptr, bytes: Ptr, module: Ptr, name: Ptr) => checkpoint::note_if_managed(overhead::lookup(&call, module), out);
    cuLibraryGetGlobal(out: Ptr, bytes: Ptr, library: Ptr, name: Ptr) => overhead::lookup(&call, library);
    cuFuncGetAttribute(out: Ptr, attribute: c_int, function: Ptr) => overhead::lookup(&call, function), unless launch_fast_path::lookup(function);
    cuFuncSetAttribute(function: Ptr, attribute: c_int, value: c_int) => overhead::lookup(&call, function), unless launch_fast_path::lookup(function);
    cuKernelGetAttribute(out: Ptr, attribute: c_int, kernel: Ptr, device: CUdevice) => overhead::lookup(&call, kernel), unless launch_fast_path::lookup(kernel);
    cuKernelSetAttribute(attribute: c_int, value: c_int, kernel: Ptr, device: CUdevice) => overhead::lookup(&call, kernel), unless launch_fast_path::lookup(kernel);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(out: Ptr, function: Ptr, threads: c_int, shared: usize) => overhead::lookup(&call, function), unless launch_fast_path::lookup(function);
    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(out: Ptr, function: Ptr, threads: c_int, shared: usize, flags: c_uint) => overhead::lookup(&call, function), unless launch_fast_path::lookup(function);
    cuModuleUnload(module: Ptr) => overhead::unload(&call, module);
    cuLibraryUnload(library: Ptr) => overhead::unload(&call, library);
    cuGraphExecDestroy(graph: Ptr) => overhead::measured(&call, Cause::Graphs, || graphs::destroy(&call, graph));
    cuDeviceGraphMemTrim(device: CUdevice) => overhead::measure_only(&call, Cause::Graphs);
    cuArrayDestroy(array: Ptr) => overhead::measure_only(&call, Cause::Arrays);
    cuMipmappedArrayDestroy(array: Ptr) => overhead::measure_only(&call, Cause::Arrays);
    #[gated(Nothing)]
    cuGraphInstantiate(out: *mut Ptr, graph: Ptr, node: Ptr, log: Ptr, bytes: usize) => overhead::measure(&call.with(|| graphs::instantiate(&call, graph, out)), Cause::Graphs);
    #[gated(Nothing)]
    cuGraphInstantiate_v2(out: *mut Ptr, graph: Ptr, node: Ptr, log: Ptr, bytes: usize) => overhead::measure(&call.with(|| graphs::instantiate(&call, graph, out)), Cause::Graphs);
    #[gated(Nothing)]
    cuGraphInstantiateWithFlags(out: *mut Ptr, graph: Ptr, flags: u64) => overhead::measure(&call.with(|| graphs::instantiate(&call, graph, out)), Cause::Graphs);
    #[gated(Nothing)]
    cuGraphInstantiateWithParams / cuGraphInstantiateWithParams_ptsz(out: *mut Ptr, graph: Ptr, parameters: Ptr) => overhead::measure(&call.with(|| graphs::instantiate(&call, graph, out)), Cause::Graphs);
    #[gated(Nothing)]
    cuGraphUpload / cuGraphUpload_ptsz(graph: Ptr, stream: CUstream) => overhead::measured(&call, Cause::Graphs, || forward::submit(&call, call.stream(stream)));

    cuGraphCreate(out: *mut Ptr, flags: c_uint) => graphs::after(&call, |it| it.create(*out as usize));
    #[gated(Nothing)]
    cuGraphClone(out: *mut Ptr, graph: Ptr) => graphs::clone(&call, graph, out);
    #[gated(Nothing)]
    cuGraphExecUpdate(executable: Ptr, graph: Ptr, node: Ptr, outcome: Ptr) => graphs::after(&call, |it| it.update(graph as usize, executable as usize));
    #[gated(Nothing)]
    cuGraphExecUpdate_v2(executable: Ptr, graph: Ptr, outcome: Ptr) => graphs::after(&call, |it| it.update(graph as usize, executable as usize));
    #[gated(Nothing)]
    cuGraphAddChildGraphNode(out: *mut Ptr, graph: Ptr, nodes: Ptr, count: usize, child: Ptr) => graphs::add_child(&call, out, graph, child);
    #[gated(Nothing)]
    cuGraphExecChildGraphNodeSetParams(executable: Ptr, node: Ptr, child: Ptr) => graphs::after(&call, |it| it.set_child(Some(executable as usize), node as usize, child as usize));
    #[gated(Nothing)]
    cuGraphAddNode(out: *mut Ptr, graph: Ptr, nodes: Ptr, count: usize, node: *const CUgraphNodeParams) => graphs::add_node(&call, out, graph, node);
    #[gated(Nothing)]
    cuGraphAddNode_v2(out: *mut Ptr, graph: Ptr, nodes: Ptr, edges: Ptr, count: usize, node: *const CUgraphNodeParams) => graphs::add_node(&call, out, graph, node);
    #[gated(Nothing)]
    cuGraphAddNode_v3(out: *mut Ptr, graph: Ptr, nodes: Ptr, edges: Ptr, count: usize, node: *const CUgraphNodeParams) => graphs::add_node(&call, out, graph, node);
    #[gated(Nothing)]
    cuGraphAddKernelNode(out: *mut Ptr, graph: Ptr, nodes: Ptr, count: usize, work: Ptr) => graphs::add_work(&call, out, graph, Operands::of_kernel_node(work.cast()));
    #[gated(Nothing)]
    cuGraphKernelNodeSetParams(node: Ptr, work: Ptr) => graphs::set_work(&call, None, node, Operands::of_kernel_node(work.cast()));
    #[gated(Nothing)]
    cuGraphExecKernelNodeSetParams(executable: Ptr, node: Ptr, work: Ptr) => graphs::set_work(&call, Some(executable), node, Operands::of_kernel_node(work.cast()));
    #[gated(Nothing)]
    cuGraphAddKernelNode_v2(out: *mut Ptr, graph: Ptr, nodes: Ptr, count: usize, work: Ptr) => graphs::add_work(&call, out, graph, Operands::of_kernel_node(work.cast()));
    #[gated(Nothing)]
    cuGraphKernelNodeSetParams_v2(node: Ptr, work: Ptr) => graphs::set_work(&call, None, node, Operands::of_kernel_node(work.cast()));
    #[gated(Nothing)]
    cuGraphExecKernelNodeSetParams_v2(executable: Ptr, node: Ptr, work: Ptr) => graphs::set_work(&call, Some(executable), node, Operands::of_kernel_node(work.cast()));
    #[gated(Nothing)]
    cuGraphAddMemcpyNode(out: *mut Ptr, graph: Ptr, nodes: Ptr, count: usize, work: *const CUDA_MEMCPY3D, context: CUcontext) => graphs::add_work(&call, out, graph, CopyNode(work));
    #[gated(Nothing)]
    cuGraphMemcpyNodeSetParams(node: Ptr, work: *const CUDA_MEMCPY3D) => graphs::set_work(&call, None, node, CopyNode(work));
    #[gated(Nothing)]
    cuGraphExecMemcpyNodeSetParams(executable: Ptr, node: Ptr, work: *const CUDA_MEMCPY3D, context: CUcontext) => graphs::set_work(&call, Some(executable), node, CopyNode(work));
    #[gated(Nothing)]
    cuGraphAddMemsetNode(out: *mut Ptr, graph: Ptr, nodes: Ptr, count: usize, work: Ptr, context: CUcontext) => graphs::add_work(&call, out, graph, Operands::within(work.cast::<u64>()));
    #[gated(Nothing)]
    cuGraphMemsetNodeSetParams(node: Ptr, work: Ptr) => graphs::set_work(&call, None, node, Operands::within(work.cast::<u64>()));
    #[gated(Nothing)]
    cuGraphExecMemsetNodeSetParams(executable: Ptr, node: Ptr, work: Ptr, context: CUcontext) => graphs::set_work(&call, Some(executable), node, Operands::within(work.cast::<u64>()));
    #[gated(Nothing)]
    cuGraphNodeSetParams(node: Ptr, work: *const CUgraphNodeParams) => graphs::set_node(&call, None, node, work);
    #[gated(Nothing)]
    cuGraphNodeSetParams_v2(node: Ptr, work: *const CUgraphNodeParams) => graphs::set_node(&call, None, node, work);
    #[gated(Nothing)]
    cuGraphExecNodeSetParams(executable: Ptr, node: Ptr, work: *const CUgraphNodeParams) => graphs::set_node(&call, Some(executable), node, work);
    cuGraphDestroy(graph: Ptr) => graphs::destroy(&call, graph);

    // So can these, which queue work.
    #[gated(Kernel { function, arguments, extra })]
    cuLaunchKernel / cuLaunchKernel_ptsz(function: Ptr, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint, stream: CUstream, arguments: Ptr, extra: Ptr) => overhead::launch(&call, Cause::Launches, function, call.stream(stream)), unless launch_fast_path::launch(Cause::Launches, function, Stream::from_raw(stream, default));
    #[gated(Kernel { function, arguments, extra: null_mut() })]
    cuLaunchCooperativeKernel / cuLaunchCooperativeKernel_ptsz(function: Ptr, gx: c_uint, gy: c_uint, gz: c_uint, bx: c_uint, by: c_uint, bz: c_uint, shared: c_uint, stream: CUstream, arguments: Ptr) => overhead::launch(&call, Cause::Launches, function, call.stream(stream)), unless launch_fast_path::launch(Cause::Launches, function, Stream::from_raw(stream, default));
    #[gated(Kernel { function, arguments, extra })]
    cuLaunchKernelEx / cuLaunchKernelEx_ptsz(launch: *const CUlaunchConfig, function: Ptr, arguments: Ptr, extra: Ptr) => overhead::launch(&call, Cause::Launches, function, call.stream(stream_in(launch))), unless launch_fast_path::launch(Cause::Launches, function, Stream::from_raw(stream_in(launch), default));
    #[gated(Graph(graph))]
    cuGraphLaunch / cuGraphLaunch_ptsz(graph: Ptr, stream: CUstream) => overhead::launch(&call, Cause::Graphs, graph, call.stream(stream)), unless launch_fast_path::launch(Cause::Graphs, graph, Stream::from_raw(stream, default));

    // These may copy between cards.
    #[gated(Two(to, from))]
    cuMemcpy / cuMemcpy_ptds(to: u64, from: u64, bytes: usize) => copies::linear(&call, to, from, bytes, call.stream(null_mut())), unless copies::is_ordinary(Stream::from_raw(null_mut(), default));
    #[gated(Two(to, from))]
    cuMemcpyDtoD_v2 / cuMemcpyDtoD_v2_ptds(to: u64, from: u64, bytes: usize) => copies::linear(&call, to, from, bytes, call.stream(null_mut())), unless copies::is_ordinary(Stream::from_raw(null_mut(), default));
    #[gated(Two(to, from))]
    cuMemcpyAsync / cuMemcpyAsync_ptsz(to: u64, from: u64, bytes: usize, stream: CUstream) => copies::linear(&call, to, from, bytes, call.stream(stream)), unless copies::is_ordinary(Stream::from_raw(stream, default));
    #[gated(Two(to, from))]
    cuMemcpyDtoDAsync_v2 / cuMemcpyDtoDAsync_v2_ptsz(to: u64, from: u64, bytes: usize, stream: CUstream) => copies::linear(&call, to, from, bytes, call.stream(stream)), unless copies::is_ordinary(Stream::from_raw(stream, default));
    #[gated(Operands::within(copy))]
    cuMemcpy2D_v2 / cuMemcpy2D_v2_ptds(copy: *const CUDA_MEMCPY2D) => copies::shaped(&call, copy.as_ref().map(copies::in_3d), call.stream(null_mut())), unless copies::is_ordinary(Stream::from_raw(null_mut(), default));
    #[gated(Operands::within(copy))]
    cuMemcpy2DUnaligned_v2 / cuMemcpy2DUnaligned_v2_ptds(copy: *const CUDA_MEMCPY2D) => copies::shaped(&call, copy.as_ref().map(copies::in_3d), call.stream(null_mut())), unless copies::is_ordinary(Stream::from_raw(null_mut(), default));
    #[gated(Operands::within(copy))]
    cuMemcpy2DAsync_v2 / cuMemcpy2DAsync_v2_ptsz(copy: *const CUDA_MEMCPY2D, stream: CUstream) => copies::shaped(&call, copy.as_ref().map(copies::in_3d), call.stream(stream)), unless copies::is_ordinary(Stream::from_raw(stream, default));
    #[gated(Operands::within(copy))]
    cuMemcpy3D_v2 / cuMemcpy3D_v2_ptds(copy: *const CUDA_MEMCPY3D) => copies::shaped(&call, copy.as_ref().copied(), call.stream(null_mut())), unless copies::is_ordinary(Stream::from_raw(null_mut(), default));
    #[gated(Operands::within(copy))]
    cuMemcpy3DAsync_v2 / cuMemcpy3DAsync_v2_ptsz(copy: *const CUDA_MEMCPY3D, stream: CUstream) => copies::shaped(&call, copy.as_ref().copied(), call.stream(stream)), unless copies::is_ordinary(Stream::from_raw(stream, default));
}

submissions! { |word|
    stream at 0, Nothing => cuLaunchHostFunc, cuLaunchHostFunc_v2, cuStreamAddCallback, cuStreamAttachMemAsync, cuStreamWaitEvent;
    stream at 0, One(word[1] as u64) => cuStreamWaitValue32, cuStreamWaitValue32_v2, cuStreamWaitValue64, cuStreamWaitValue64_v2;
    stream at 0, One(word[1] as u64) => cuStreamWriteValue32, cuStreamWriteValue32_v2, cuStreamWriteValue64, cuStreamWriteValue64_v2;
    stream at 0, Structures(word[2], word[1] as c_uint as usize, CU_STREAM_BATCH_MEM_OP_PARAMS_BYTES) => cuStreamBatchMemOp, cuStreamBatchMemOp_v2;
    stream at 1, Nothing => cuEventRecord, cuEventRecordWithFlags;
    stream at 1, Structures(word[0], 1, CUDA_MEMCPY3D_PEER_BYTES) => cuMemcpy3DPeerAsync;
    stream at 2, Nothing => cuGraphicsMapResources, cuGraphicsUnmapResources, cuMemMapArrayAsync;
    stream at 2, Structures(word[0], 1, CUDA_MEMCPY3D_BATCH_OP_BYTES) => cuMemcpy3DWithAttributesAsync;
    stream at 3, Nothing => cuMemPrefetchAsync, cuSignalExternalSemaphoresAsync, cuWaitExternalSemaphoresAsync, cuLaunchGridAsync, cuFabricCpyBatchAsync;
    stream at 3, One(word[0] as u64) => cuMemcpyHtoDAsync_v2, cuMemsetD8Async, cuMemsetD16Async, cuMemsetD32Async;
    stream at 3, One(word[1] as u64) => cuMemcpyDtoHAsync_v2;
    stream at 3, Structures(word[1], word[0] as usize, CUDA_MEMCPY3D_BATCH_OP_BYTES) => cuMemcpy3DBatchAsync_v2;
    stream at 4, Nothing => cuMemcpyAtoHAsync_v2, cuMemcpyHtoAAsync_v2, cuMemDiscardBatchAsync, cuMemPrefetchAsync_v2;
    stream at 4, Two(word[0] as u64, word[1] as u64) => cuMemcpyWithAttributesAsync;
    stream at 4, Structures(word[1], word[0] as usize, CUDA_MEMCPY3D_BATCH_OP_BYTES) => cuMemcpy3DBatchAsync;
    stream at 4, Structures(word[0], word[1] as usize, CU_MEM_DECOMPRESS_PARAMS_BYTES) => cuMemBatchDecompressAsync;
    stream at 5, One(word[0] as u64) => cuMemsetD2D8Async, cuMemsetD2D16Async, cuMemsetD2D32Async;
    stream at 5, Two(word[0] as u64, word[2] as u64) => cuMemcpyPeerAsync;
    stream at 7, Nothing => cuMemPrefetchBatchAsync, cuMemDiscardAndPrefetchBatchAsync;
    stream at 7, Lists(word[0], word[1], word[3] as usize) => cuMemcpyBatchAsync_v2;
    stream at 8, Lists(word[0], word[1], word[3] as usize) => cuMemcpyBatchAsync;
    default stream, Nothing => cuMemcpyAtoA_v2, cuMemcpyAtoH_v2, cuMemcpyHtoA_v2;
    default stream, One(word[0] as u64) => cuMemcpyAtoD_v2, cuMemcpyHtoD_v2, cuMemsetD8_v2, cuMemsetD16_v2, cuMemsetD32_v2;
    default stream, One(word[0] as u64) => cuMemsetD2D8_v2, cuMemsetD2D16_v2, cuMemsetD2D32_v2;
    default stream, One(word[1] as u64) => cuMemcpyDtoH_v2;
    default stream, One(word[2] as u64) => cuMemcpyDtoA_v2;
    default stream, Two(word[0] as u64, word[2] as u64) => cuMemcpyPeer;
    default stream, Structures(word[0], 1, CUDA_MEMCPY3D_PEER_BYTES) => cuMemcpy3DPeer;
}

gated! {
    6 words: cuLaunch, cuLaunchGrid, cuLaunchCooperativeKernelMultiDevice;
    6 words: cuCtxWaitEvent, cuGreenCtxWaitEvent;
    6 words: cuMemGetAccess, cuMemSetAccess, cuMemGetLocationInfo, cuMemRangeGetAttribute, cuMemRangeGetAttributes, cuMemAdvise, cuMemAdvise_v2;
    6 words: cuMemHostGetDevicePointer_v2, cuMemHostGetFlags, cuMemPoolExportPointer;
    6 words: cuTexObjectCreate, cuTexRefSetAddress_v2, cuTexRefSetAddress2D_v2, cuTexRefSetAddress2D_v3, cuSurfObjectCreate;
    6 words: cuTensorMapReplaceAddress, cuTensorMapSetAllocationClass;
    16 words: cuTensorMapEncodeTiled, cuTensorMapEncodeIm2col, cuTensorMapEncodeIm2colWide;
    6 words: cuGraphAddBatchMemOpNode, cuGraphBatchMemOpNodeSetParams, cuGraphExecBatchMemOpNodeSetParams;
    6 words: cuGraphNodeSetEnabled, cuGraphAddMemFreeNode;
    6 words: cuGraphKernelNodeSetAttribute, cuGraphKernelNodeCopyAttributes;
    6 words: cuStreamSetAttribute, cuStreamSetAttribute_ptsz, cuStreamCopyAttributes, cuStreamCopyAttributes_ptsz;
}
