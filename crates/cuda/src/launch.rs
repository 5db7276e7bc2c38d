//! What a launch is made of: a kernel's parameters, and the graph that captures it.

use std::ffi::c_void;
use std::ptr::null_mut;

use crate::driver::output;
use crate::sys::CUDA_MEMCPY3D;
use crate::{Driver, Stream, sys};

/// The two kinds of handle that a launch takes.
#[derive(Clone, Copy, Debug)]
pub enum KernelKind {
    /// A `CUfunction`.
    Function,
    /// A `CUkernel`.
    Kernel,
}

impl Driver {
    /// The local memory that each thread of a kernel needs, on the current context's card.
    ///
    /// # Safety
    /// `handle` must be alive, and of that kind.
    pub unsafe fn local_bytes(&self, handle: *mut c_void, kind: KernelKind) -> Option<u64> {
        let (mut bytes, mut device) = (0, 0);
        let (out, attribute) = (&raw mut bytes, sys::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES);
        // SAFETY: the caller's promise. The outputs are locals.
        let result = unsafe {
            match kind {
                KernelKind::Function => self.table.cuFuncGetAttribute?(out, attribute, handle),
                KernelKind::Kernel => match self.table.cuCtxGetDevice?(&raw mut device) {
                    sys::CUDA_SUCCESS => {
                        self.table.cuKernelGetAttribute?(out, attribute, handle, device)
                    }
                    error => error,
                },
            }
        };
        (result == sys::CUDA_SUCCESS).then_some(bytes as u64)
    }

    /// The size of each parameter of a kernel. There are none before CUDA 12.4, which cannot tell.
    ///
    /// # Safety
    /// `handle` must be a live `CUfunction` or `CUkernel`. A launch takes either.
    pub unsafe fn parameter_bytes(&self, handle: *mut c_void) -> impl Iterator<Item = usize> {
        let ask = move |call: Option<unsafe extern "C" fn(_, _, _, _) -> _>, index: usize| {
            let (mut offset, mut bytes) = (0, 0);
            // SAFETY: the outputs are locals, and each call refuses a handle of the other kind.
            let result = unsafe { call?(handle, index, &raw mut offset, &raw mut bytes) };
            (result == sys::CUDA_SUCCESS).then_some(bytes)
        };
        let call = match ask(self.table.cuFuncGetParamInfo, 0) {
            Some(_) => self.table.cuFuncGetParamInfo,
            None => self.table.cuKernelGetParamInfo,
        };
        (0..).map_while(move |index| ask(call, index))
    }

    /// The nodes of a graph.
    ///
    /// # Safety
    /// `graph` must be alive, and in no other thread's use.
    pub unsafe fn nodes(&self, graph: *mut c_void) -> Vec<*mut c_void> {
        // SAFETY: the caller's promise. The outputs are locals, and `nodes` has room for `count`.
        unsafe {
            let mut count = output(|it| self.cuGraphGetNodes(graph, null_mut(), it)).unwrap_or(0);
            let mut nodes = vec![null_mut(); count];
            if count > 0 && (self.cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)).is_err() {
                nodes.clear();
            }
            nodes
        }
    }

    /// Those that copy, each with its parameters.
    ///
    /// # Safety
    /// As for [`Self::nodes`].
    pub unsafe fn copy_nodes(&self, graph: *mut c_void) -> Vec<(*mut c_void, CUDA_MEMCPY3D)> {
        // SAFETY: the caller's promise, and the outputs are locals.
        unsafe {
            let with_copy = |node| {
                let kind = output(|it| self.cuGraphNodeGetType(node, it)).ok();
                kind.filter(|&it| it == sys::CU_GRAPH_NODE_TYPE_MEMCPY)?;
                let copy = output(|it| self.cuGraphMemcpyNodeGetParams(node, it));
                Some((node, copy.ok()?))
            };
            self.nodes(graph)
                .into_iter()
                .filter_map(with_copy)
                .collect()
        }
    }

    /// The graph that `stream` is being captured into. Asking does the capture no harm.
    pub fn captured_graph(&self, stream: Stream) -> Option<usize> {
        let (mut status, mut id, mut graph) = (0, 0, null_mut());
        let (stream, no_nodes, no_count) = (stream.as_raw(), null_mut(), null_mut());
        // SAFETY: the stream is alive, and the outputs are locals or may be null.
        unsafe {
            self.cuStreamGetCaptureInfo_v2(
                stream,
                &mut status,
                &mut id,
                &mut graph,
                no_nodes,
                no_count,
            )
        }
        .ok()?;
        (status == sys::CU_STREAM_CAPTURE_STATUS_ACTIVE).then_some(graph as usize)
    }
}
