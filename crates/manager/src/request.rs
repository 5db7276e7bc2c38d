//! What callers ask for, and what they get.

use ebbtide_cuda::{Context, Stream};
use ebbtide_pool::NO_SITE;

/// What a program promises about the work that uses a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ordering {
    /// As with `cuMemAllocAsync`: every use comes between the allocation and the free, in stream
    /// order. The block is on the stream's card unless the request names another.
    StreamOrdered(Stream),
    /// As in CuPy: the block belongs to this stream, whichever streams have used it. Once it is
    /// freed, this stream may have it at once, and others after a context fence.
    StreamAffine(Stream),
    /// As in PyTorch, whose programs may use a block on a second stream and order only its own stream
    /// after that. So it is stream-affine too, but is refused in a capture, and never kept for a graph.
    Tensor(Stream),
    /// As with `cuMemAlloc`: every stream may use it at once.
    Synchronous,
}

impl Ordering {
    /// Whether the block's own stream may reuse it at once, and others only after a context fence.
    #[inline(always)]
    pub(crate) fn is_affine(self) -> bool {
        matches!(self, Self::StreamAffine(_) | Self::Tensor(_))
    }
}

/// A request for a pooled block.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// At least 1.
    pub bytes: u64,
    /// How the block will be used.
    pub ordering: Ordering,
    /// A card other than that of the stream or the current context.
    pub card: Option<usize>,
    /// The call site, or [`NO_SITE`].
    pub site: u32,
}

impl Request {
    /// A request with no call site, on the card that `ordering` implies.
    #[inline]
    pub fn new(bytes: u64, ordering: Ordering) -> Self {
        Self {
            bytes,
            ordering,
            card: None,
            site: NO_SITE,
        }
    }
}

/// A request's answer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Allocation {
    /// Where the block starts.
    pub address: u64,
    /// Its card's ordinal.
    pub card: usize,
}

/// When the GPU is done with a block that is being freed.
#[derive(Clone, Copy, Debug)]
pub enum Free {
    /// After the work queued on this stream so far.
    StreamOrdered(Stream),
    /// After a context fence, though the stream of a tensor or a stream-affine block may have it at
    /// once. This makes no driver call, so it needs no context, and the stream may be long gone.
    InOwnOrder,
    /// After a context fence. This makes no driver call.
    Deferred,
    /// After all work in this context, which the call waits for, as `cuMemFree` does.
    Synchronous(Context),
}

/// A live pooled block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Its card's ordinal.
    pub card: usize,
    /// Where it starts.
    pub address: u64,
    /// The size that was asked for.
    pub bytes: u64,
    /// Whether it was allocated on a stream.
    pub ordered: bool,
    /// If so, how. The stream may have been destroyed since. A free does not take the time to look.
    pub ordering: Option<Ordering>,
    /// The call site, or [`NO_SITE`].
    pub site: u32,
}
