//! The recording format. This crate's README.md specifies it.

mod encode;
mod framing;
mod read;
#[cfg(test)]
mod tests;
mod thin;
mod wire;

use std::io;

use serde::{Deserialize, Serialize};

pub use self::encode::Encoder;
pub(crate) use self::read::{Entry, Stack};
pub use self::read::{Reader, read_header};
pub use self::thin::Thinner;
use crate::{Moves, Process, Site};

/// The first bytes of every recording.
pub const MAGIC: [u8; 8] = *b"EBBTIDER";
/// The version that is written, and the newest that is read.
pub const VERSION: u32 = 1;

/// A recording has every allocation, free and failure up to this many. Then it is thinned.
pub const WHOLE_EVENTS: u32 = 50_000_000;

/// Whose recording it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Header {
    /// The process that wrote it.
    pub process: Process,
    /// The same for all processes of one `run --record`.
    pub run: String,
    /// When it began, by the wall clock.
    pub began_unix_ns: u64,
}

/// One record. Times are in nanoseconds since the recording began, and never go back.
///
/// The order of the variants, and of their fields, is part of the format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Record {
    /// Comes before any other record of that card.
    Card {
        card: u32,
        #[serde(with = "wire::text")]
        uuid: String,
        total_bytes: u64,
    },
    /// A block was allocated. `stream` is 0 for the default stream, or for none.
    Allocate {
        time_ns: u64,
        card: u32,
        address: u64,
        bytes: u64,
        stream: u64,
        site: u32,
    },
    /// The block at `address` was freed. Addresses are unique across cards. One that is not live is ignored.
    Free {
        time_ns: u64,
        address: u64,
        stream: u64,
    },
    /// A request found no room.
    Failure {
        time_ns: u64,
        card: u32,
        bytes: u64,
        site: u32,
    },
    /// The program called `mark`.
    Mark {
        time_ns: u64,
        #[serde(with = "wire::text")]
        label: String,
    },
    /// What allocation calls do not show. Taken a few times a second while it changes, and at each mark.
    Sample {
        time_ns: u64,
        card: u32,
        held_bytes: u64,
        context_bytes: u64,
        driver_bytes: Option<u64>,
    },
    /// The program began to exit. Frees by its exit handlers may follow.
    End { time_ns: u64 },
    /// Completes the sample before it, once any page has moved. It has no time, so that readers
    /// which do not know it can skip it.
    Moves {
        card: u32,
        spilled_bytes: u64,
        moves: Moves,
    },
    /// From the first of these on, only some events are written. It counts all that were not, so far.
    Thinned { omitted_events: u64 },
    /// The program's exit status, some time after `End`.
    Exit { status: u32 },
    /// Comes before the first record that uses `id`. Its frames are written as separate records.
    #[serde(skip)]
    Site { id: u32, site: Site },
}

/// Why a file cannot be read. A file that merely stops early is no error once it has a header.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It has no bytes.
    #[error("it is empty: no process wrote to it")]
    Empty,
    /// It does not start with [`MAGIC`].
    #[error("it is not an ebbtide recording: `ebbtide run --record FILE` makes one")]
    Foreign,
    /// Its version is above [`VERSION`].
    #[error(
        "it is from a newer ebbtide: its format is version {0}, and this one reads up to \
         version {VERSION}. Upgrade ebbtide to read it"
    )]
    Newer(u32),
    /// It ends before its header does.
    #[error("it is cut off inside its header, so it holds no records")]
    NoHeader,
    /// Bytes were changed, lost or added.
    #[error("it is damaged at byte {offset}: {problem}")]
    Damaged {
        /// Where the first bad record starts. All before it is sound.
        offset: u64,
        /// What is wrong with that record.
        problem: String,
    },
    /// It is past one of the reader's limits.
    #[error("it is too large: a recording may have {0} at most")]
    TooLarge(String),
    /// The system refused.
    #[error("cannot read it: {0}")]
    Io(#[from] io::Error),
}
