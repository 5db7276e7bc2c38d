//! What is said on a control socket: one request and one reply, each a line of JSON.
//!
//! ```text
//! {"version":1,"ask":"trim","uuid":null,"caches":true,"patience_ms":3000}
//! {"version":1,"answer":{"released_bytes":2097152,"pending_bytes":0}}
//! ```
//!
//! Processes of different releases meet here. Both sides ignore keys that they do not know, and a
//! request that is not known is refused in words, so both can be added freely. The version changes
//! only if something that exists changes its meaning.

use ebbtide_ledger::account::Detail;
use serde::{Deserialize, Serialize};

use crate::ipc::Exporter;

/// The version that this release speaks.
pub const VERSION: u32 = 1;
/// The longest request that is read.
pub const MAX_REQUEST_BYTES: usize = 4096;

/// What a process can be asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Request {
    /// Its [`ebbtide_ledger::account::Account`].
    Account {
        /// How much of it.
        detail: Detail,
    },
    /// Its [`Features`].
    Features,
    /// Its [`Offer`], which disturbs nothing.
    Offer {
        /// The card.
        uuid: String,
    },
    /// To give its free memory back, and say what it has [`Trimmed`].
    Trim {
        /// The card, or else all.
        uuid: Option<String>,
        /// Whether the frameworks' caches go too.
        caches: bool,
        /// How long to wait for the GPU to finish with pending memory.
        #[serde(rename = "patience_ms")]
        timeout_ms: u32,
    },
    /// To move its coldest live pages to the host, and say what it has [`Trimmed`] that way. Only a
    /// process that may spill does.
    MakeWay {
        /// The card, or else each.
        uuid: Option<String>,
        /// How much of the card is wanted.
        bytes: u64,
        /// Otherwise only an idle process does.
        #[serde(default)]
        even_if_busy: bool,
    },
    /// The descriptor of its [`crate::ipc::LeaseFile`].
    LeaseFile {
        /// Who it is taken to be.
        exporter: Exporter,
    },
    /// The [`Pages`] under an exported block on which the caller has a lease.
    Pages {
        /// Who it is taken to be.
        exporter: Exporter,
        /// The block.
        serial: u32,
        /// How many bytes of its pages the caller has already.
        skip_bytes: u64,
    },
}

/// What a process has used, at any time, that the driver's checkpoint does not support.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Features {
    /// Managed (unified) memory.
    pub managed_memory: bool,
    /// NCCL has allocated memory. Loading it does not count.
    pub nccl: bool,
    /// It has exported a pooled block, or opened one.
    pub ipc: bool,
}

/// A run of the pages under an exported block. The reply carries a descriptor for each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pages {
    /// The block's size.
    pub block_bytes: u64,
    /// Where it starts in its first page.
    pub offset: u64,
    /// The size of all of its pages together.
    pub total_bytes: u64,
    /// The size of each page in this run.
    pub page_bytes: Vec<u64>,
}

/// The most that a trim could give back on one card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offer {
    /// From its pools.
    pub pools_bytes: u64,
    /// From the frameworks' caches. Any part of this may turn out to be live.
    pub caches_bytes: u64,
    /// Live memory that it could move to the host, if asked to make way.
    pub movable_bytes: u64,
    /// It is not idle, and makes way only if asked to even so.
    pub busy: bool,
    /// It is short of memory itself, and empties its caches for no one else until that is over.
    pub short: bool,
}

/// What a trim has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Trimmed {
    /// Given back to the driver.
    pub released_bytes: u64,
    /// Freed, but still in use on the GPU. It follows as soon as that work has finished.
    pub pending_bytes: u64,
    /// Pinned host memory that has gone back too. It is no part of `released_bytes`.
    pub unpinned_bytes: u64,
}

/// Why a request was not served.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// For programs.
    pub reason: Reason,
    /// For people.
    pub message: String,
}

/// The kinds of [`Refusal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    /// It was no request at all.
    Malformed,
    /// It is of a version or a kind that this process does not know.
    Unknown,
    /// Earlier requests of its kind are stuck, or too many.
    Busy,
    /// The process cannot do it. A later release's reasons are read as this one.
    #[serde(other)]
    Unable,
}

impl Refusal {
    /// A refusal with this message.
    pub fn new(reason: Reason, message: impl ToString) -> Self {
        let message = message.to_string();
        Self { reason, message }
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    body: T,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reply<A> {
    version: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer: Option<A>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refusal: Option<Refusal>,
}

fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("every key is a string");
    line.push(b'\n');
    line
}

pub(crate) fn reply_line(outcome: Result<impl Serialize, Refusal>) -> Vec<u8> {
    line(&Reply {
        version: VERSION,
        answer: outcome.as_ref().ok(),
        refusal: outcome.as_ref().err().cloned(),
    })
}

impl Request {
    /// The line to send.
    pub fn to_line(&self) -> Vec<u8> {
        line(&Versioned {
            version: VERSION,
            body: self,
        })
    }

    /// Reads a line, which may hold anything.
    pub fn from_line(line: &[u8]) -> Result<Self, Refusal> {
        // Parsing recurses, on a thread of the program's whose stack may be small.
        const MOST_BRACKETS: usize = 32;
        let brackets = line.iter().filter(|byte| b"[{".contains(byte)).count();
        if line.len() > MAX_REQUEST_BYTES || brackets > MOST_BRACKETS {
            return Err(Refusal::new(Reason::Malformed, "the request is too large"));
        }
        let Versioned::<serde_json::Value> { version, body } =
            serde_json::from_slice(line).map_err(|error| Refusal::new(Reason::Malformed, error))?;
        let known = (version == VERSION).then(|| Self::deserialize(body).ok());
        known.flatten().ok_or_else(|| {
            let release = env!("CARGO_PKG_VERSION");
            let message = format!("it runs ebbtide {release}, which does not know this request");
            Refusal::new(Reason::Unknown, message)
        })
    }
}
