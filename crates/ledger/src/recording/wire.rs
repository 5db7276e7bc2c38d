//! The kinds of record, their limits, and how their fields are encoded.
//!
//! A record's body is its fields in order, in postcard's stable wire format.

use super::Record;

pub const HEADER: u8 = 1;
pub const CARD: u8 = 2;
pub const FRAME: u8 = 3;
pub const SITE: u8 = 4;
pub const ALLOCATE: u8 = 5;
pub const FREE: u8 = 6;
pub const FAILURE: u8 = 7;
pub const MARK: u8 = 8;
pub const SAMPLE: u8 = 9;
pub const END: u8 = 10;
pub const MOVES: u8 = 11;
pub const THINNED: u8 = 12;
pub const EXIT: u8 = 13;

/// The kind of each variant of [`Record`] but the last, in order. Postcard starts an enum with the
/// variant's index, and the file has the kind in its place.
pub const KINDS: [u8; 10] = [
    CARD, ALLOCATE, FREE, FAILURE, MARK, SAMPLE, END, MOVES, THINNED, EXIT,
];

/// The encoder cuts text, stacks and commands to these, which keeps each body below 64 KiB.
pub const MAX_TEXT_BYTES: usize = 4096;
pub const MAX_STACK_FRAMES: usize = 1024;
pub const MAX_COMMAND_BYTES: usize = 32 << 10;

/// As much of `text` as may be written.
pub fn cut(text: &str) -> &str {
    let fits = (0..=MAX_TEXT_BYTES)
        .rev()
        .find_map(|end| text.get(..end.min(text.len())));
    fits.unwrap_or_default()
}

/// For `#[serde(with)]`: text that is cut when written, and refused when read if it is too long.
pub mod text {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(super::cut(text))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
        match String::deserialize(deserializer)? {
            text if text.len() > super::MAX_TEXT_BYTES => Err(Error::custom("too long")),
            text => Ok(text),
        }
    }
}

/// The last values of the fields that are written as differences.
#[derive(Default)]
pub struct Previous {
    time_ns: u64,
    /// The address and the stream.
    block: [u64; 2],
}

impl Previous {
    /// Turns a record's values into differences. A time that went back becomes the one before it.
    pub fn subtract_from(&mut self, record: &mut Record) {
        let (time_ns, block) = relative_fields(record);
        if let Some(time_ns) = time_ns {
            *time_ns = time_ns.saturating_sub(self.time_ns);
            self.time_ns += *time_ns;
        }
        for (value, previous) in block.into_iter().flatten().zip(&mut self.block) {
            let step = value.wrapping_sub(std::mem::replace(previous, *value)) as i64;
            *value = ((step << 1) ^ (step >> 63)) as u64;
        }
    }

    /// Undoes [`Self::subtract_from`], unless the time overflows.
    pub fn add_to(&mut self, mut record: Record) -> Option<Record> {
        let (time_ns, block) = relative_fields(&mut record);
        if let Some(time_ns) = time_ns {
            self.time_ns = self.time_ns.checked_add(*time_ns)?;
            *time_ns = self.time_ns;
        }
        for (value, previous) in block.into_iter().flatten().zip(&mut self.block) {
            *previous = previous.wrapping_add((*value >> 1) ^ (*value & 1).wrapping_neg());
            *value = *previous;
        }
        Some(record)
    }
}

/// The record's time, and its address and stream.
fn relative_fields(record: &mut Record) -> (Option<&mut u64>, Option<[&mut u64; 2]>) {
    match record {
        Record::Allocate {
            time_ns,
            address,
            stream,
            ..
        }
        | Record::Free {
            time_ns,
            address,
            stream,
        } => (Some(time_ns), Some([address, stream])),
        Record::Failure { time_ns, .. }
        | Record::Mark { time_ns, .. }
        | Record::Sample { time_ns, .. }
        | Record::End { time_ns } => (Some(time_ns), None),
        Record::Card { .. }
        | Record::Moves { .. }
        | Record::Thinned { .. }
        | Record::Exit { .. }
        | Record::Site { .. } => (None, None),
    }
}
