//! Why a request failed.

use std::fmt;

use ebbtide_cuda::sys::CUresult;
use ebbtide_settings::Bytes;

/// Why a request failed. Nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// There was no room, even with everything reclaimed.
    #[error("{0}")]
    OutOfMemory(Box<Shortage>),
    /// The address is outside every pool.
    #[error("{0:#x} was not allocated by ebbtide")]
    Foreign(u64),
    /// The address is in a pool, but no live block starts there.
    #[error(
        "{0:#x} is not the start of a live block: it was freed already, or points into a block"
    )]
    NotLive(u64),
    /// A default stream means nothing without a context.
    #[error("the calling thread has no current CUDA context")]
    NoContext,
    /// The ordinal is too large.
    #[error("there is no GPU {card}: the process sees {count}")]
    NoSuchCard {
        /// The ordinal asked for.
        card: usize,
        /// How many cards there are.
        count: usize,
    },
    /// The call belongs to a graph, which only the driver can add to.
    #[error("the stream is being captured into a graph")]
    Capturing,
    /// The card has no virtual memory management that the pool can use.
    #[error("GPU {0} cannot map memory in pages of 2 MiB, which the pool needs")]
    Unsupported(usize),
    /// The pool could not reserve the addresses that the request needs.
    #[error(
        "the pool on GPU {0} has run out of addresses: raise the limit on virtual memory (ulimit -v)"
    )]
    NoAddresses(usize),
    /// The process is exiting, or is a fork of the one that used the GPU.
    #[error(
        "the pool has stopped: the process is exiting, or was forked after it first used the GPU"
    )]
    Stopped,
    /// A block cannot be exported, or a handle opened.
    #[error("{reason}")]
    Ipc {
        /// What the driver answers in a like case.
        code: CUresult,
        /// What happened, and what to do about it.
        reason: String,
    },
    /// The driver refused for another reason than memory.
    #[error(transparent)]
    Driver(#[from] ebbtide_cuda::Error),
}

/// The figures of a request that found no room.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// The card's ordinal.
    pub card: usize,
    /// What was asked for.
    pub asked_bytes: u64,
    /// What the card, or the limit, had left.
    pub free_bytes: u64,
    /// The size of the card, or the limit.
    pub total_bytes: u64,
    /// Whether the two figures above are those of a limit.
    pub limited: bool,
    /// What other processes had of that limit.
    pub siblings_bytes: u64,
    /// This process's live memory on the card.
    pub live_bytes: u64,
    /// What this process held, live memory included.
    pub held_bytes: u64,
}

impl Shortage {
    /// Whether the request would fit with all of the pool's free memory in hand, stranded memory
    /// included, and `more_bytes`.
    pub(crate) fn could_fit(&self, more_bytes: u64) -> bool {
        self.asked_bytes <= self.free_bytes + (self.held_bytes - self.live_bytes) + more_bytes
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let siblings = match self.siblings_bytes {
            0 => String::new(),
            bytes => format!(", {} with the run's other processes", Bytes(bytes)),
        };
        write!(
            f,
            "out of memory on GPU {}: asked for {}, {} free of {}{} ({} live, {} held{siblings}), and nothing more could be reclaimed",
            self.card,
            Bytes(self.asked_bytes),
            Bytes(self.free_bytes),
            if self.limited { "a limit of " } else { "" },
            Bytes(self.total_bytes),
            Bytes(self.live_bytes),
            Bytes(self.held_bytes),
        )
    }
}
