//! Graphs, which replay captured work, and the memory that was allocated inside them.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;

use crate::abi::{Out, calls};
use crate::code::{GRAPH_EXEC_UPDATE_FAILURE, INVALID_VALUE, Result, require};
use crate::kernel::Node;
use crate::memory::Owner;
use crate::state::{Handle, State};
use crate::work::Work;

#[derive(Default)]
pub struct Graph {
    pub nodes: Vec<Work>,
    executable: bool,
}

/// A node's handle is its graph's plus its position, above the bits that handles use.
fn node_handle(graph: Handle, position: usize) -> Handle {
    graph | (position + 1) << u32::BITS
}

impl State {
    pub fn add_node(&mut self, graph: Handle, work: Work) -> Result<Handle> {
        let position = self.graph(graph, false)?.nodes.len();
        self.graphs.entry(graph).or_default().nodes.push(work);
        Ok(node_handle(graph, position))
    }

    /// A node in its own graph, or its counterpart in an executable one.
    pub fn node(&mut self, executable: Option<Handle>, node: Handle) -> Result<&mut Work> {
        let graph = executable.unwrap_or(node & u32::MAX as Handle);
        self.graph(graph, executable.is_some())?;
        let nodes = &mut self.graphs.entry(graph).or_default().nodes;
        (nodes.get_mut((node >> u32::BITS).wrapping_sub(1))).ok_or(INVALID_VALUE)
    }

    pub fn graph(&self, handle: Handle, executable: bool) -> Result<&Graph> {
        let graph = self.graphs.get(&handle);
        graph
            .filter(|graph| graph.executable == executable)
            .ok_or(INVALID_VALUE)
    }

    /// A block for a captured allocation. Its address is fixed now, and it is usable from each run
    /// of the returned node until the next free.
    pub fn allocate_in_graph(&mut self, device: usize, bytes: u64) -> Result<(u64, Work)> {
        let address = self.allocate(device, bytes, Owner::Graph { live: false })?;
        let block = Arc::new(address);
        self.graph_blocks.push(block.clone());
        Ok((address, Work::GraphAllocate(block)))
    }

    pub fn set_graph_block_live(&mut self, address: u64, now: bool) {
        if let Some(region) = self.regions.get_mut(&address)
            && let Owner::Graph { live } = &mut region.owner
        {
            *live = now;
        }
    }

    /// Frees the blocks that are not live, and that no node is left to allocate again.
    fn trim_graph_blocks(&mut self) {
        for block in std::mem::take(&mut self.graph_blocks) {
            let live = matches!(self.regions[&*block].owner, Owner::Graph { live: true });
            if live || Arc::strong_count(&block) > 1 {
                self.graph_blocks.push(block);
            } else {
                self.remove_region(*block);
            }
        }
    }

    fn add_graph(&mut self, graph: Graph) -> Handle {
        let handle = self.new_handle();
        self.graphs.insert(handle, graph);
        handle
    }

    fn instantiate(&mut self, graph: Handle) -> Result<Handle> {
        let nodes = self.graph(graph, false)?.nodes.clone();
        Ok(self.add_graph(Graph {
            nodes,
            executable: true,
        }))
    }

    fn destroy_graph(&mut self, handle: Handle, executable: bool) -> Result {
        self.graph(handle, executable)?;
        self.graphs.remove(&handle);
        self.trim_graph_blocks();
        Ok(())
    }
}

calls! {
    started;
    [cuGraphCreate since 10000] (graph: Out<Handle>, flags: c_uint) |call| {
        require(flags == 0, INVALID_VALUE)?;
        graph.fill(|| Ok(call.add_graph(Graph::default())))
    }
    [cuGraphGetNodes since 10000] (graph: Handle, nodes: *mut Handle, count: Option<&mut usize>) |call| {
        let (count, all) = (count.ok_or(INVALID_VALUE)?, call.graph(graph, false)?.nodes.len());
        *count = if nodes.is_null() { all } else { all.min(*count) };
        for position in (0..*count).filter(|_| !nodes.is_null()) {
            // SAFETY: the caller passed room for that many.
            unsafe { nodes.add(position).write(node_handle(graph, position)) };
        }
        Ok(())
    }
    // `CUgraphNodeType`: whatever is no kernel or copy passes for an empty node.
    [cuGraphNodeGetType since 10000] (node: Handle, kind: Out<c_int>) |call| {
        kind.set(match call.node(None, node)? {
            Work::Launch(_) => 0,
            work if work.on_host().is_some() => 1,
            _ => 5,
        })
    }
    [cuGraphInstantiate_v2 since 11000]
    (executable: Out<Handle>, graph: Handle, _node: *mut c_void, _log: *mut u8, _bytes: usize)
    |call| {
        executable.fill(|| call.instantiate(graph))
    }
    [cuGraphInstantiateWithFlags since 11040]
    (executable: Out<Handle>, graph: Handle, _flags: u64) |call| {
        executable.fill(|| call.instantiate(graph))
    }
    [cuGraphLaunch, cuGraphLaunch_ptsz since 10000] (executable: Handle, stream: Handle) |call| {
        let stream = call.stream(stream)?;
        call.forbid_capture_of(stream)?;
        let nodes = call.graph(executable, true)?.nodes.clone();
        nodes.into_iter().try_for_each(|node| call.streams.enqueue(stream, node))
    }
    [cuGraphClone since 10000] (clone: Out<Handle>, graph: Handle) |call| {
        let nodes = call.graph(graph, false)?.nodes.clone();
        clone.fill(|| Ok(call.add_graph(Graph { nodes, executable: false })))
    }
    [cuGraphAddChildGraphNode since 10000]
    (node: Out<Handle>, graph: Handle, _after: *const c_void, _count: usize, child: Handle) |call| {
        let nodes = call.graph(child, false)?.nodes.clone();
        call.graph(graph, false)?;
        node.set(call.new_handle())?;
        call.graphs.entry(graph).or_default().nodes.extend(nodes);
        Ok(())
    }
    [cuGraphAddKernelNode_v2 since 12000]
    (node: Out<Handle>, graph: Handle, _after: *const c_void, _count: usize, work: Option<&Node>) |call| {
        let work = call.kernel_node(work)?;
        node.fill(|| call.add_node(graph, work))
    }
    [cuGraphKernelNodeSetParams_v2 since 12000] (node: Handle, work: Option<&Node>) |call| {
        *call.node(None, node)? = call.kernel_node(work)?;
        Ok(())
    }
    [cuGraphExecKernelNodeSetParams_v2 since 12000]
    (executable: Handle, node: Handle, work: Option<&Node>) |call| {
        *call.node(Some(executable), node)? = call.kernel_node(work)?;
        Ok(())
    }
    [cuGraphExecUpdate_v2 since 12000] (executable: Handle, graph: Handle, outcome: Out<[u64; 3]>) |call| {
        let nodes = call.graph(graph, false)?.nodes.clone();
        let mut pairs = nodes.iter().zip(&call.graph(executable, true)?.nodes);
        require(pairs.all(|(new, old)| new.on_host() == old.on_host()), GRAPH_EXEC_UPDATE_FAILURE)?;
        call.graphs.entry(executable).or_default().nodes = nodes;
        outcome.set([0; 3])
    }
    [cuGraphDestroy since 10000] (graph: Handle) |call| { call.destroy_graph(graph, false) }
    [cuGraphExecDestroy since 10000] (graph: Handle) |call| { call.destroy_graph(graph, true) }
    [cuDeviceGraphMemTrim since 11040] (device: c_int) |call| {
        call.device(device)?;
        call.trim_graph_blocks();
        Ok(())
    }
}
