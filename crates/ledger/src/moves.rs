//! What moving live pages has done on one card.

use std::fmt;

use ebbtide_settings::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Elapsed, Stats};

/// The figures of [`Stats`] that have the same names, since the process began.
///
/// The order of the fields is part of the recording format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "`Stats` describes them")]
pub struct Moves {
    pub peak_spilled_bytes: u64,
    pub moved_out_bytes: u64,
    pub moved_back_bytes: u64,
    pub compacted_bytes: u64,
    pub moving_ns: u64,
    pub shortfall_bytes: u64,
}

impl From<&Stats> for Moves {
    fn from(stats: &Stats) -> Self {
        Self {
            peak_spilled_bytes: stats.peak_spilled_bytes,
            moved_out_bytes: stats.moved_out_bytes,
            moved_back_bytes: stats.moved_back_bytes,
            compacted_bytes: stats.compacted_bytes,
            moving_ns: stats.moving_ns,
            shortfall_bytes: stats.shortfall_bytes,
        }
    }
}

impl Moves {
    /// Whether anything has ever been on the host.
    pub fn has_spilled(&self) -> bool {
        self.peak_spilled_bytes > 0
    }

    /// Whether there is anything to tell.
    pub fn has_moved(&self) -> bool {
        self.has_spilled() || self.compacted_bytes > 0
    }

    /// To the host and back together.
    pub fn moved_bytes(&self) -> u64 {
        self.moved_out_bytes.saturating_add(self.moved_back_bytes)
    }
}

/// Whole sentences, on one line.
impl fmt::Display for Moves {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peak = Bytes(self.peak_spilled_bytes);
        if self.shortfall_bytes > 0 {
            let more = Bytes(self.shortfall_bytes);
            write!(
                f,
                "The program needed {more} more GPU memory, and up to {peak} spilled to the host. "
            )?;
        } else if self.has_spilled() {
            write!(
                f,
                "Up to {peak} spilled to the host, to make way for other programs. "
            )?;
        }
        if self.compacted_bytes > 0 {
            write!(f, "Compaction freed {}. ", Bytes(self.compacted_bytes))?;
        }
        write!(f, "Moving pages took {}", Elapsed(self.moving_ns))?;
        if self.moved_bytes() > 0 {
            let (out, back) = (Bytes(self.moved_out_bytes), Bytes(self.moved_back_bytes));
            write!(f, ": {out} to the host, {back} back")?;
        }
        f.write_str(".")
    }
}
