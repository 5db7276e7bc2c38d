//! Graphs' pools and `MemPool`. Their segments stay with the native allocator, and no trim can have
//! what is free in them, so the account must tell them from its cache.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, ThreadId};

use ebbtide_ledger::account::Holder;
use ebbtide_os::process;
use parking_lot::Mutex;

use super::LIBRARY;
use super::c10::PoolId;
use super::choices::Reason;

/// What keeps a private pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PrivatePool {
    Graph,
    MemPool,
}

impl PrivatePool {
    /// What the account calls its free memory.
    pub fn purpose(self) -> &'static str {
        match self {
            Self::Graph => "graph pool",
            Self::MemPool => "MemPool",
        }
    }

    /// What keeps the memory that has this purpose, and how to free it.
    pub fn holder(purpose: &str, kept_bytes: u64) -> Option<Holder> {
        let pool = [Self::Graph, Self::MemPool]
            .into_iter()
            .find(|it| it.purpose() == purpose)?;
        let text = match pool {
            Self::Graph => "a `CUDAGraph` until it is deleted, or until `torch.compiler.reset()`",
            Self::MemPool => "the `MemPool` until it is deleted",
        };
        Some(Holder {
            kind: "pool".into(),
            text: text.into(),
            remedy: None,
            kept_bytes,
        })
    }
}

/// A pool takes requests from `beginAllocateToPool` to `endAllocateToPool`.
struct Opening {
    thread: ThreadId,
    /// If so, it takes only captured requests, which go to the native allocator anyway. Before 2.16 it
    /// is never closed if its capture fails.
    is_a_captures: bool,
}

struct Pool {
    card: usize,
    id: PoolId,
    kind: PrivatePool,
    openings: Vec<Opening>,
    /// The start and the end of each block that it has served.
    blocks: BTreeMap<u64, u64>,
}

/// The one that was opened last comes last.
static POOLS: Mutex<Vec<Pool>> = Mutex::new(Vec::new());
static RELEASED: AtomicU64 = AtomicU64::new(0);

fn change(card: usize, id: PoolId, change: impl FnOnce(Pool) -> Option<Pool>) {
    if process::is_fork() {
        return;
    }
    let mut pools = POOLS.lock();
    let known = pools
        .extract_if(.., |it| (it.card, it.id) == (card, id))
        .next();
    pools.extend(change(known.unwrap_or(Pool {
        card,
        id,
        // A graph that is given no pool numbers its own in the first word.
        kind: if id.0 > 0 {
            PrivatePool::Graph
        } else {
            PrivatePool::MemPool
        },
        openings: Vec::new(),
        blocks: BTreeMap::new(),
    })));
    publish(&pools);
}

fn publish(pools: &[Pool]) {
    let mut openings = pools.iter().flat_map(|pool| &pool.openings);
    Reason::PrivatePool.set(openings.any(|it| !it.is_a_captures));
}

pub fn begin(card: usize, id: PoolId) {
    change(card, id, |mut pool| {
        pool.openings.push(Opening {
            thread: thread::current().id(),
            is_a_captures: false,
        });
        Some(pool)
    });
}

pub fn end(card: usize, id: PoolId) {
    change(card, id, |mut pool| {
        let own = pool
            .openings
            .iter()
            .position(|it| it.thread == thread::current().id());
        match own {
            Some(index) => _ = pool.openings.remove(index),
            None => _ = pool.openings.pop(),
        }
        Some(pool)
    });
}

/// Its last user has gone, so its free segments are ordinary cache.
pub fn release(card: usize, id: PoolId) {
    change(card, id, |_| None);
    RELEASED.fetch_add(1, Ordering::Relaxed);
}

pub fn released_pools() -> u64 {
    RELEASED.load(Ordering::Relaxed)
}

/// Notes a segment of a pool that is older than the hooks.
pub fn add_earlier_private(card: usize, id: [u64; 2], [address, bytes]: [u64; 2]) {
    change(card, PoolId(id[0], id[1]), |mut pool| {
        pool.blocks.insert(address, address + bytes);
        Some(pool)
    });
}

/// The native allocator has served a block while some pool was open. It has put it there if the
/// stream is captured, or if this thread has opened the pool.
pub fn note_block(card: usize, block: Range<u64>, is_captured: bool) {
    let (mut pools, this_thread) = (POOLS.lock(), thread::current().id());
    let takes_it = |it: &Opening| match it.is_a_captures {
        true => is_captured,
        false => it.thread == this_thread,
    };
    let mut on_the_card = pools.iter_mut().rev().filter(|pool| pool.card == card);
    if let Some(pool) = on_the_card.find(|pool| pool.openings.iter().any(takes_it)) {
        let end = pool.blocks.entry(block.start).or_default();
        *end = block.end.max(*end);
    }
}

/// This thread is about to begin a capture. If it is PyTorch that does, it has just opened its pool.
pub fn note_capture() {
    if !Reason::PrivatePool.holds() || ebbtide_sites::library(ebbtide_sites::here()) != LIBRARY {
        return;
    }
    let (mut pools, this_thread) = (POOLS.lock(), thread::current().id());
    for pool in pools.iter_mut().rev() {
        if let Some(opening) = pool
            .openings
            .iter_mut()
            .rfind(|it| it.thread == this_thread)
        {
            (opening.is_a_captures, pool.kind) = (true, PrivatePool::Graph);
            break;
        }
    }
    publish(&pools);
}

/// The kind of pool that a segment belongs to.
pub fn private_pool_in(segment: Range<u64>) -> Option<PrivatePool> {
    let overlaps = |pool: &&Pool| {
        let last = pool.blocks.range(..segment.end).next_back();
        last.is_some_and(|(_, &end)| end > segment.start)
    };
    POOLS.lock().iter().find(overlaps).map(|pool| pool.kind)
}
