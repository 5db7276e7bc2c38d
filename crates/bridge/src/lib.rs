//! The private table through which the Python extension reaches `libebbtide.so`. Unlike the C ABI it
//! may change at any time, so both sides must be built from the same source.
//!
//! Calls that return an `i32` return an `ebbtide_status`, and set `ebbtide_last_error`. Streams must
//! be alive, and everything else is checked.

#![forbid(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::time::Duration;

pub use ebbtide_manager::{Allocation as Block, Demand};
use serde::{Deserialize, Serialize};

/// The exported function that returns the table, given [`LAYOUT`], or else null.
pub const ENTRY: &CStr = c"ebbtide_private_bridge";
/// The type of that function. Every release has it, so that a mismatch is an error and not a crash.
pub type Entry = unsafe extern "C" fn(layout: *const c_char) -> *const Bridge;

/// A hash of the source of every type that crosses the table.
pub const LAYOUT: u64 = {
    let sources: [&[u8]; 3] = [
        include_bytes!("lib.rs"),
        include_bytes!("../../manager/src/options.rs"),
        include_bytes!("../../manager/src/request.rs"),
    ];
    // FNV-1a.
    let (mut hash, mut source, mut at) = (0xcbf2_9ce4_8422_2325_u64, 0, 0);
    while source < sources.len() {
        hash = (hash ^ sources[source][at] as u64).wrapping_mul(0x100_0000_01b3);
        at = (at + 1) % sources[source].len();
        source += (at == 0) as usize;
    }
    hash
};

/// What the library asks of Python.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Task {
    /// To give memory back.
    GiveBack(Demand),
    /// To empty the caches other than PyTorch's, whose allocator is waiting and holds its lock.
    CachesOutsideTorch,
    /// To empty all caches, those of pinned host memory too.
    Trim,
    /// For the account with its holders, which it passes to [`Command::Answer`].
    Explain,
}

/// Does a task, and says whether it did all of it. It calls `started` as soon as it has the GIL, and
/// goes on only if that says so.
pub type Callback = extern "C" fn(Task, started: extern "C" fn() -> bool) -> bool;

/// Takes text, which lasts only for the call, with the `data` that came with it.
pub type Receiver = unsafe extern "C" fn(text: *const u8, length: usize, data: *mut c_void);

/// Who asks for a block, which decides its ordering.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Client {
    /// The block belongs to this `CUstream`.
    Cupy(usize),
    /// The block is synchronous, and the request may wait so that pending memory stays small.
    Numba,
    /// The block is synchronous. The pipeline bounds its own memory.
    Streaming,
}

/// A request for a pooled block on the current context's card.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Request {
    /// At least 1.
    pub bytes: u64,
    /// Who asks.
    pub client: Client,
    /// With none, the library makes no call that can wait, so the GIL may be held, and a request
    /// that needs such a call gets address 0. With one, it reclaims memory on the calling thread.
    pub callback: Option<Callback>,
}

/// A call that is neither frequent nor takes a function. It crosses as JSON, and so does its answer.
/// `python/ebbtide/_native.pyi` says what each does.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Command {
    NoteStartedWithoutStderr,
    WasAtTheStart,
    Attach,
    Manage,
    ShareLimit(String),
    NameEarlier(String, Vec<[u64; 2]>),
    AddEarlierTensors(usize, Vec<[u64; 2]>),
    FindCaptures(Vec<usize>),
    AddEarlierPrivateSegment(usize, [u64; 2], [u64; 2]),
    PoolTensors(bool),
    ApplyTorchSettings(String),
    BypassTensors(bool),
    PooledTensors,
    ReleasedTorchPools,
    UnknownTorchMethods,
    CardCount,
    CardBytes(i32),
    CardsWithAContext,
    CurrentCard,
    Stats(i32),
    PinnedBytes(Option<Vec<u64>>),
    Trim(Duration),
    Available(i32),
    SetLimit(i32, Option<String>),
    WaitUntilIdle(Duration),
    EverCaptured,
    ReleasePrivate,
    Account,
    Failure,
    Answer(String),
    NoteReported,
    NoteSearch(bool),
    SearchMustEnd,
    EndSearches,
    Mark(String),
    Watch(bool),
    CloseWatch,
    Watched,
}

/// The table.
#[repr(C)]
#[allow(missing_docs)]
pub struct Bridge {
    pub last_error: extern "C" fn() -> *const c_char,
    pub command: unsafe extern "C" fn(json: *const c_char, Receiver, data: *mut c_void) -> i32,
    pub set_helper: extern "C" fn(Option<Callback>),
    pub on_this_thread: extern "C" fn(Option<Callback>) -> Option<Callback>,
    pub outside_captures: extern "C" fn(action: extern "C" fn(*mut c_void), data: *mut c_void),
    pub allocate: unsafe extern "C" fn(Request, &mut Block) -> i32,
    pub free: extern "C" fn(&Block),
}
