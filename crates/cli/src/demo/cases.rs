//! What the demo shows. A case is one entry in [`CASES`], and cannot tell which side it runs on.

use std::fmt;
use std::time::{Duration, Instant};

use ebbtide_settings::Bytes;
use serde::Serialize;

use super::side::{ROW_LEN, Side};
use crate::failure::Failure;

pub struct Case {
    /// Identifies the case in JSON.
    pub name: &'static str,
    pub title: &'static str,
    /// Each side gets the budget divided by this.
    pub share_of_budget: u64,
    /// Whether live pages may move. It must not stream, since that copies on other threads.
    pub compacts: bool,
    /// What happens with a given budget, in lines of 50 columns at most. The outcomes are shown
    /// beside the last.
    pub steps: fn(u64) -> String,
    pub run: fn(&mut Side) -> Result<Outcome, Failure>,
}

/// How a case ended on one side.
#[derive(Serialize)]
pub struct Outcome {
    held_bytes: u64,
    #[serde(flatten)]
    request: Option<Request>,
}

#[derive(Serialize)]
struct Request {
    fits: bool,
    intact: bool,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.request {
            None => Bytes(self.held_bytes).fmt(f),
            Some(Request { intact: false, .. }) => f.pad("DATA DAMAGED"),
            Some(Request { fits: false, .. }) => f.pad("out of memory"),
            Some(Request { fits: true, .. }) => f.pad("fits"),
        }
    }
}

const WAIT: Duration = Duration::from_secs(2);
const SURVIVOR_BYTES: u64 = 2 << 20;
const PIECES: u64 = 60;
/// Smaller than the pages under a huge block.
const SMALL_PIECE_BYTES: u64 = 6 << 20;
const OVERSIZE: u64 = 4;

fn piece_bytes(budget_bytes: u64) -> u64 {
    budget_bytes / 64
}

fn huge_bytes(budget_bytes: u64) -> u64 {
    PIECES * piece_bytes(budget_bytes)
}

/// Less than the pieces that are freed, and more than any one gap.
fn request_bytes(budget_bytes: u64) -> u64 {
    26 * piece_bytes(budget_bytes)
}

pub const CASES: &[Case] = &[
    Case {
        name: "give_back",
        title: "Freed memory comes back by itself",
        share_of_budget: 1,
        compacts: false,
        steps: |budget| {
            let (huge, wait) = (Bytes(huge_bytes(budget)), WAIT.as_secs());
            format!("Allocate {huge} and free it. Held {wait} s later:")
        },
        run: give_back,
    },
    Case {
        name: "survivor",
        title: "A small block does not pin a large one",
        share_of_budget: 1,
        compacts: false,
        steps: |budget| {
            let (huge, survivor) = (Bytes(huge_bytes(budget)), Bytes(SURVIVOR_BYTES));
            format!("Free {huge}, then allocate {survivor}.\nHeld after emptying the cache:")
        },
        run: survivor,
    },
    Case {
        name: "fragments",
        title: "Scattered free memory serves one large request",
        share_of_budget: 1,
        compacts: false,
        steps: |budget| {
            format!(
                "Free {}, reuse it as {PIECES} blocks of {},\n\
                 and free every other one. Ask for {}:",
                Bytes(huge_bytes(budget)),
                Bytes(piece_bytes(budget)),
                Bytes(request_bytes(budget))
            )
        },
        run: |side| fragments(side, piece_bytes(side.budget_bytes)),
    },
    Case {
        name: "compaction",
        title: "So do holes smaller than a page: live data moves",
        // The kept blocks are copied, which a simulated card is slow at.
        share_of_budget: 4,
        compacts: true,
        steps: |budget| {
            format!(
                "With only {}, the same with blocks of\n{}. Ask for {}:",
                Bytes(budget),
                Bytes(SMALL_PIECE_BYTES),
                Bytes(request_bytes(budget))
            )
        },
        run: |side| fragments(side, SMALL_PIECE_BYTES),
    },
    Case {
        name: "streaming",
        title: "Data larger than the card streams through it",
        // Every byte really moves, which a simulated card is slow at.
        share_of_budget: 16,
        compacts: false,
        steps: |budget| {
            let (budget, data) = (Bytes(budget), Bytes(OVERSIZE * budget));
            format!("With only {budget}, read {data} of rows:")
        },
        run: streaming,
    },
];

fn drop_a_huge_block(side: &mut Side) -> Result<(), Failure> {
    let huge = side.alloc(huge_bytes(side.budget_bytes))?;
    side.free(huge);
    Ok(())
}

fn outcome(side: &Side, request: Option<Request>) -> Result<Outcome, Failure> {
    Ok(Outcome {
        held_bytes: side.held_bytes()?,
        request,
    })
}

fn give_back(side: &mut Side) -> Result<Outcome, Failure> {
    drop_a_huge_block(side)?;
    let start = Instant::now();
    while start.elapsed() < WAIT && side.held_bytes()? > 0 {
        std::thread::sleep(WAIT / 50);
    }
    outcome(side, None)
}

fn survivor(side: &mut Side) -> Result<Outcome, Failure> {
    drop_a_huge_block(side)?;
    side.alloc(SURVIVOR_BYTES)?;
    side.trim()?;
    outcome(side, None)
}

/// The huge block matters: pieces that each came from the driver could each go back to it, and a
/// caching allocator would then succeed too.
fn fragments(side: &mut Side, piece_bytes: u64) -> Result<Outcome, Failure> {
    drop_a_huge_block(side)?;
    let count = huge_bytes(side.budget_bytes) / piece_bytes;
    let pieces = (0..count).map(|_| side.alloc(piece_bytes));
    let pieces = pieces.collect::<Result<Vec<_>, _>>()?;
    let mut kept = Vec::new();
    for (index, piece) in pieces.into_iter().enumerate() {
        if index % 2 == 0 {
            side.stamp(&piece)?;
            kept.push(piece);
        } else {
            side.free(piece);
        }
    }
    let large = side.try_alloc(request_bytes(side.budget_bytes))?;
    let fits = large.is_some();
    if let Some(large) = large {
        side.stamp(&large)?;
        kept.push(large);
    }
    let mut intact = true;
    for block in &kept {
        intact &= side.is_stamped(block)?;
    }
    outcome(side, Some(Request { fits, intact }))
}

fn streaming(side: &mut Side) -> Result<Outcome, Failure> {
    let mut data = vec![0; (OVERSIZE * side.budget_bytes) as usize / size_of::<u64>()];
    for (row, number) in data.chunks_mut(ROW_LEN).zip(1..) {
        row[0] = number;
    }
    let found = side.first_words(&data)?;
    let fits = found.is_some();
    let intact = found.is_none_or(|words| words.iter().eq(data.iter().step_by(ROW_LEN)));
    outcome(side, Some(Request { fits, intact }))
}
