//! What a recording shows: its peak, growth, survivors and churn, and findings in sentences.
//!
//! A file is read twice. The first pass counts how often each source line is called, which marks
//! repeat, and how the program ends. The second, the tally, follows each block, and samples live bytes
//! only at points that the first pass chose. So memory use depends on the number of sites and live
//! blocks, and not of events. A *level* is a line's live bytes at one such point.

mod ages;
mod calls;
mod data;
mod findings;
mod first_pass;
mod frames;
mod gather;
mod growth;
mod marks;
mod names;
mod roles;
mod stack_growth;
mod tally;
#[cfg(test)]
mod tests;
mod timeline;
mod trend;

use std::io::{Read, Seek};

pub use self::data::*;
pub use self::findings::{Finding, Kind, findings};
use self::first_pass::FirstPass;
pub use self::roles::Role;
use self::tally::Tally;
use crate::recording::{Entry, Error, Reader};

/// Reads a recording from its start. Its timelines get about `points` points in all.
pub fn summarise(mut file: impl Read + Seek, points: usize) -> Result<Summary, Error> {
    file.rewind()?;
    let first_pass = FirstPass::read(Reader::new(&mut file)?)?;
    file.rewind()?;
    // The program may still be writing.
    let mut reader = Reader::new(file.take(first_pass.whole_bytes))?;
    let mut tally = Tally::new(&first_pass, points);
    while let Some(entry) = reader.next_entry()? {
        if let Entry::Other(record) = entry {
            tally.add(record)?;
        }
    }
    Ok(gather::summary(tally))
}
