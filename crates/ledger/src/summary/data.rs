//! A recording's summary. This is the JSON of `report`, so keys are only ever added.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Role;
use crate::account::Origin;
use crate::{Count, Frame, Moves, Process};

/// One process's recording.
#[derive(Debug, Serialize)]
pub struct Summary {
    /// Whose it is.
    pub process: Process,
    /// When it began, by the wall clock.
    pub began_unix_ns: u64,
    /// The time of its last record.
    pub duration_ns: u64,
    /// Whether it stops before the program's exit.
    pub cut_off: bool,
    /// The program's, if that was recorded.
    pub exit_status: Option<u32>,
    /// How many allocations, frees and failures it has.
    pub events: u64,
    /// What was left out, if the run was too long to keep every event.
    pub thinned: Option<Thinned>,
    /// How many marks it has.
    pub marks: u64,
    /// In the order of first use.
    pub cards: Vec<CardSummary>,
    /// An even selection of the marks: their times and labels.
    #[serde(skip)]
    pub drawn_marks: Vec<(u64, String)>,
}

/// The part of a recording that has only some of the events.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Thinned {
    /// When it begins.
    pub from_ns: u64,
    /// How many allocations, frees and failures it lacks.
    pub omitted_events: u64,
}

/// One card's part of a recording. Each list has its largest first.
#[derive(Debug, Serialize)]
pub struct CardSummary {
    /// The ordinal by which the process knew it.
    pub card: u32,
    /// `GPU-` and its UUID.
    pub uuid: String,
    /// Its size.
    pub total_bytes: u64,
    /// The first moment at which the most was live.
    pub peak: LiveSet,
    /// The peak's bytes by role. It is empty unless PyTorch's modules or training allocated some.
    pub peak_roles: BTreeMap<Role, u64>,
    /// The most that any sample found held.
    pub peak_held_bytes: Option<u64>,
    /// What moving pages had done by the last sample.
    #[serde(flatten)]
    pub moves: Moves,
    /// Lines that keep more at each call, or at each mark.
    pub growth: Vec<Growth>,
    /// The intervals from one mark to the next over which lines rose most.
    pub between_marks: Vec<MarkInterval>,
    /// When the program began to exit, or the recording stops.
    pub end: LiveSet,
    /// What exit handlers left of `end`.
    pub never_freed_bytes: u64,
    /// The user's lines that allocate and free large blocks over and over, and could reuse one.
    pub churn: Vec<Churn>,
    /// Lines whose requests found no room.
    pub failures: Vec<Failures>,
    /// What rose outside all allocation calls.
    pub outside: Vec<Outside>,
    /// For drawing.
    #[serde(skip)]
    pub drawing: Drawing,
}

/// What was live at one time.
#[derive(Debug, Serialize)]
pub struct LiveSet {
    /// Since the recording began.
    pub time_ns: u64,
    /// In all, listed or not.
    pub live_bytes: u64,
    /// The largest lines.
    pub sites: Vec<LiveLine>,
}

/// One line's live blocks.
#[derive(Debug, Serialize)]
pub struct LiveLine {
    /// Who allocated them.
    #[serde(flatten)]
    pub origin: Origin,
    /// Their size together.
    pub live_bytes: u64,
    /// How many.
    pub blocks: u64,
}

/// A line whose live memory keeps rising.
#[derive(Debug, Serialize)]
pub struct Growth {
    /// Who allocated it.
    #[serde(flatten)]
    pub origin: Origin,
    /// The innermost frame under that line which tells its stacks apart, such as a model's layer.
    pub inner: Option<Frame>,
    /// The label of the first of the marks that were compared, if any were.
    pub mark: Option<String>,
    /// What `steps` counts.
    pub step: Step,
    /// Over how many it grew.
    pub steps: u64,
    /// The growth for each.
    pub step_bytes: u64,
    /// The growth over them all.
    pub grown_bytes: u64,
}

/// The unit of a [`Growth`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// From one mark to the next.
    Mark,
    /// A call of the line.
    Call,
    /// A block that was left behind.
    Block,
    /// A minute of a thinned recording.
    Minute,
}

impl Growth {
    /// Its steps, in words.
    pub fn count(&self) -> Count {
        let noun = match self.step {
            Step::Mark => "step",
            Step::Call => "call",
            Step::Block => "block",
            Step::Minute => "minute",
        };
        Count(self.steps, noun)
    }
}

/// From one mark to the next.
#[derive(Debug, Serialize)]
pub struct MarkInterval {
    /// The first one's label.
    pub from: String,
    /// The second one's label.
    pub to: String,
    /// The second one's time.
    pub time_ns: u64,
    /// The sum over all lines that rose.
    pub grown_bytes: u64,
    /// Those that rose most.
    pub sites: Vec<Rise>,
}

/// One line's part of a [`MarkInterval`].
#[derive(Debug, Serialize)]
pub struct Rise {
    /// Who allocated it.
    #[serde(flatten)]
    pub origin: Origin,
    /// By how much its live memory rose.
    pub grown_bytes: u64,
}

/// A line's large temporaries.
#[derive(Debug, Serialize)]
pub struct Churn {
    /// Who allocated them.
    #[serde(flatten)]
    pub origin: Origin,
    /// How many.
    pub blocks: u64,
    /// Their size together.
    pub allocated_bytes: u64,
    /// The largest of them.
    pub largest_bytes: u64,
    /// The most that the line had live at once.
    pub peak_live_bytes: u64,
}

/// A line's requests that found no room. The figures are those of the last.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Failures {
    /// Who asked.
    #[serde(flatten)]
    pub origin: Origin,
    /// How many times.
    pub count: u64,
    /// When.
    pub time_ns: u64,
    /// For how much, or 0 where the call does not say.
    pub asked_bytes: u64,
    /// What was live on the card.
    pub live_bytes: u64,
    /// Whether the program went on allocating.
    pub recovered: bool,
}

/// A rise that no allocation call explains.
#[derive(Debug, Serialize)]
pub struct Outside {
    /// `context` or `unexplained`.
    pub part: &'static str,
    /// From the first sample to the last before the exit.
    pub grown_bytes: u64,
    /// Whether it went on rising all that time.
    pub steady: bool,
}

/// The data of one card's pictures.
#[derive(Debug, Default)]
pub struct Drawing {
    /// When `libraries` change. Where events are too close to tell apart, the highest stands for them.
    pub times_ns: Vec<u64>,
    /// Each library's live bytes at those times. The smallest may be together, as `other`.
    pub libraries: Vec<(String, Vec<u64>)>,
    /// Each sample's time, then held and the driver's figure, which is 0 where there is none.
    pub samples: Vec<(u64, [u64; 2])>,
    /// The time of each sample since pages first moved, and what was spilled.
    pub spilled: Vec<(u64, [u64; 1])>,
    /// The largest stacks of the peak.
    pub stacks: Vec<PeakStack>,
    /// Their frames, numbered in the order of first use.
    pub frames: Vec<Frame>,
}

/// One stack's part of the peak.
#[derive(Debug)]
pub struct PeakStack {
    /// As in [`crate::Site::library`].
    pub library: String,
    /// Indices into [`Drawing::frames`], innermost call first.
    pub frames: Vec<usize>,
    /// Which of them is the user's own line.
    pub own: Option<usize>,
    /// Those of `frames` inside that line which tell one part of a model from another.
    pub telling: Vec<usize>,
    /// Whether a growth finding is about it.
    pub grows: bool,
    /// How much it had live.
    pub live_bytes: u64,
}
