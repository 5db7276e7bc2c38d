//! A graph's copy nodes, in one dimension.

use std::ffi::{c_int, c_void};

use crate::abi::{Out, calls};
use crate::code::{INVALID_VALUE, NOT_SUPPORTED, Result, require};
use crate::copy::{Copy3D, End, Pitched, Source, Transfer};
use crate::memory::Owner;
use crate::state::{Handle, State};
use crate::work::Work;

// `CUmemorytype`.
const HOST: c_int = 1;
const DEVICE: c_int = 2;

impl State {
    /// Whether any of `bytes` from `end` on are in host memory.
    pub fn is_on_host(&self, end: End, bytes: u64) -> bool {
        let (End::Device(start) | End::Peer(start)) = end else {
            return true;
        };
        let downwards = self.regions.range(..start + bytes).rev();
        let mut under = downwards.take_while(|(at, region)| *at + region.bytes > start);
        under.any(|(_, region)| {
            matches!(region.owner, Owner::Page(page, _) if self.pages[&page].device.is_none())
        })
    }

    fn copy_node(&self, copy: Option<&Copy3D>) -> Result<Work> {
        let copy = copy.ok_or(INVALID_VALUE)?;
        let [bytes, 1, 1] = copy.extent else {
            return Err(NOT_SUPPORTED);
        };
        let [target, source] = [&copy.target, &copy.source].map(|it| match it.kind {
            HOST => End::Host(it.host + it.origin[0]),
            _ => End::Device(it.address + it.origin[0]),
        });
        Ok(Work::Transfer(Transfer {
            target,
            source: Source::At(source),
            bytes,
            on_host: Some([target, source].map(|end| self.is_on_host(end, bytes))),
        }))
    }
}

impl Work {
    /// For a copy node: whether each end was on the host when its parameters were set.
    pub fn on_host(&self) -> Option<[bool; 2]> {
        match self {
            Self::Transfer(transfer) => transfer.on_host,
            _ => None,
        }
    }
}

fn describe(end: End) -> Pitched {
    let mut it = Pitched::default();
    match end {
        End::Host(address) => (it.kind, it.host) = (HOST, address),
        End::Device(address) | End::Peer(address) => (it.kind, it.address) = (DEVICE, address),
    }
    it
}

calls! {
    started;
    [cuGraphAddMemcpyNode since 10000]
    (node: Out<Handle>, graph: Handle, _after: *const c_void, _count: usize, copy: Option<&Copy3D>,
     _context: Handle) |call| {
        let work = call.copy_node(copy)?;
        node.fill(|| call.add_node(graph, work))
    }
    [cuGraphMemcpyNodeGetParams since 10000] (node: Handle, copy: Out<Copy3D>) |call| {
        let &mut Work::Transfer(Transfer { target, source: Source::At(source), bytes, .. }) =
            call.node(None, node)?
        else {
            return Err(INVALID_VALUE);
        };
        copy.set(Copy3D { source: describe(source), target: describe(target), extent: [bytes, 1, 1] })
    }
    [cuGraphMemcpyNodeSetParams since 10000] (node: Handle, copy: Option<&Copy3D>) |call| {
        *call.node(None, node)? = call.copy_node(copy)?;
        Ok(())
    }
    [cuGraphExecMemcpyNodeSetParams since 10020]
    (executable: Handle, node: Handle, copy: Option<&Copy3D>, _context: Handle) |call| {
        let (work, node) = (call.copy_node(copy)?, call.node(Some(executable), node)?);
        require(node.on_host() == work.on_host(), INVALID_VALUE)?;
        *node = work;
        Ok(())
    }
}
