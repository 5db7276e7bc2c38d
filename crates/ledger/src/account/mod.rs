//! What a process holds at one moment. This is the JSON of `why`, so keys are only ever added.

mod context;
mod report;
mod roles;
mod text;

use serde::{Deserialize, Serialize};

pub use self::context::ContextSource;
pub use self::roles::{Module, Roles};
use crate::{Frame, Moves, Process};

/// One process's account.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    /// Whose it is.
    pub process: Process,
    /// The cards that it uses.
    pub cards: Vec<CardAccount>,
    /// The host memory that it has pinned, which is part of no card's figures.
    pub pinned: Pinned,
    /// Sentences on what the account lacks, and why.
    pub notes: Vec<String>,
    /// What the last out-of-memory report of a Python program advised, the best first.
    pub remedies: Vec<Remedy>,
}

/// How much of an account is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Detail {
    /// Each card's totals, and each library's.
    Totals,
    /// Call sites and the largest blocks too.
    Sites,
    /// And what keeps those blocks alive, which pauses a Python program for a moment.
    Holders,
}

/// The states of memory. The first four add up to `held_bytes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    /// Allocated and not yet freed.
    pub live_bytes: u64,
    /// Freed, but the GPU may still be using it.
    pub pending_bytes: u64,
    /// Free, and kept for reuse, by the pool or by a framework.
    pub cached_bytes: u64,
    /// Free, but on a page that a live block pins.
    pub stranded_bytes: u64,
    /// Taken from the driver.
    pub held_bytes: u64,
    /// Live in host memory, and part of no figure above.
    pub spilled_bytes: u64,
}

/// `held_bytes` is recomputed from the four states, so a caller need not set it.
impl std::ops::AddAssign for Figures {
    fn add_assign(&mut self, other: Self) {
        self.live_bytes += other.live_bytes;
        self.pending_bytes += other.pending_bytes;
        self.cached_bytes += other.cached_bytes;
        self.stranded_bytes += other.stranded_bytes;
        self.spilled_bytes += other.spilled_bytes;
        self.held_bytes =
            self.live_bytes + self.pending_bytes + self.cached_bytes + self.stranded_bytes;
    }
}

/// One card's account: `driver_bytes` is held, context and unexplained together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardAccount {
    /// The ordinal by which the process knows it.
    pub card: usize,
    /// `GPU-` and its UUID, which is the same for every process.
    pub uuid: String,
    /// Its size.
    pub total_bytes: u64,
    /// What it has left for anyone.
    pub free_bytes: Option<u64>,
    /// The process's limit.
    pub limit_bytes: Option<u64>,
    /// The sums over `libraries`.
    #[serde(flatten)]
    pub figures: Figures,
    /// What moving pages has done so far.
    #[serde(flatten)]
    pub moves: Moves,
    /// How many requests have found no room so far, even after reclaim.
    pub failures: u64,
    /// What the driver was seen to take for the process itself: the sum of `context`.
    pub context_bytes: u64,
    /// The driver's figure less held and context.
    pub unexplained_bytes: Option<i64>,
    /// The driver's figure for the process, where it gives one.
    pub driver_bytes: Option<u64>,
    /// The context overhead, by cause.
    pub context: Vec<ContextOverhead>,
    /// Largest first. The pool's free memory, which is anyone's, is under [`Library::POOL`].
    pub libraries: Vec<Library>,
    /// Live memory by library and line, largest first.
    pub sites: Vec<Line>,
    /// The largest live blocks, largest first.
    pub blocks: Vec<Block>,
    /// What PyTorch's memory is for, where a search has found a model or an autograd graph.
    pub roles: Option<Roles>,
}

/// Memory that the driver took for itself, for one cause.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContextOverhead {
    /// Such as `context creation` or `module loads`.
    pub cause: String,
    /// How much.
    pub context_bytes: u64,
    /// Its large parts, largest first.
    pub sources: Vec<ContextSource>,
}

/// One library's share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Library {
    /// As in [`crate::Site::library`].
    pub library: String,
    /// Its memory.
    #[serde(flatten)]
    pub figures: Figures,
}

impl Library {
    /// The name for the pool's free memory.
    pub const POOL: &str = "pool";
    /// The name for what the driver adds in rounding blocks up, and for its own pools' caches.
    pub const DRIVER: &str = "driver";
}

/// Who allocated, to the user's line.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// As in [`crate::Site::library`].
    pub library: String,
    /// As in [`crate::Site::purpose`].
    pub purpose: Option<String>,
    /// The user's own line.
    pub place: Option<Frame>,
}

/// The live memory of one origin.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Line {
    /// Who allocated it.
    #[serde(flatten)]
    pub origin: Origin,
    /// On the card.
    pub live_bytes: u64,
    /// In host memory.
    pub spilled_bytes: u64,
    /// In how many blocks.
    pub blocks: u64,
    /// What keeps them alive, largest first, as far as that is known.
    pub kept_by: Vec<Holder>,
}

/// A live block.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Block {
    /// Where it starts.
    pub address: u64,
    /// Its size.
    pub size_bytes: u64,
    /// How much of it is in host memory.
    pub spilled_bytes: u64,
    /// Its index in [`CardAccount::sites`].
    pub site: usize,
}

/// Pinned host memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pinned {
    /// All of it, live or cached.
    pub held_bytes: u64,
    /// By the library and line that pinned it, largest first. A cache reuses blocks for other lines.
    pub sites: Vec<PinnedLine>,
    /// The parts that frameworks say are free.
    pub caches: Vec<PinnedCache>,
}

/// The host memory that one origin has pinned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PinnedLine {
    /// Who pinned it.
    #[serde(flatten)]
    pub origin: Origin,
    /// How much.
    pub held_bytes: u64,
    /// In how many blocks.
    pub blocks: u64,
}

/// A framework's cache of pinned host memory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PinnedCache {
    /// As in [`crate::Site::library`].
    pub library: String,
    /// A trim gives back at least this much.
    pub cached_bytes: u64,
}

/// What keeps Python-held memory alive.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    /// One word for programs, such as `global`, `view` or `exception`.
    pub kind: String,
    /// What follows "kept by", such as "global `device_arr`".
    pub text: String,
    /// What would let go of it, as the start of a sentence: "Delete `device_arr`".
    pub remedy: Option<String>,
    /// How much of the line's memory it keeps.
    pub kept_bytes: u64,
}

/// One way out of a failure.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remedy {
    /// For people, as part of a sentence: "delete `device_arr` first".
    pub text: String,
    /// For programs. All of them have to be taken.
    pub steps: Vec<Step>,
}

/// One change to a program, or to how it is run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    /// Such as `delete`, `smaller_batch` or `spill`.
    pub action: String,
    /// The variable that it applies to.
    pub name: Option<String>,
    /// The size for `--spill`.
    pub size_bytes: Option<u64>,
}

/// A request that found no room, and the account at that moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    /// The card's ordinal.
    pub card: usize,
    /// What was asked for, or 0 where the call does not say.
    pub asked_bytes: u64,
    /// What the card, or the limit, had left.
    pub free_bytes: u64,
    /// The size of the card, or the limit.
    pub total_bytes: u64,
    /// Whether the two figures above are those of a limit.
    pub limited: bool,
    /// What `--spill` allows, or 0 without it. `None` where the option would make no difference.
    pub spill_bytes: Option<u64>,
    /// Who asked.
    pub asked_by: Origin,
    /// What the program is known to need beyond this request, such as an optimiser's state.
    pub to_come_bytes: u64,
    /// A sentence on why the memory is short, where a search has found that out.
    pub cause: Option<String>,
    /// What that search suggests, the best first. [`Failure::ways_out`] adds to it.
    pub remedies: Vec<Remedy>,
    /// Sentences on what to try, beyond what the figures suggest.
    pub advice: Vec<String>,
    /// What the process held.
    pub account: Account,
}

impl Failure {
    /// The account of the card that was short, unless the process had nothing on it.
    pub fn on_card(&self) -> Option<&CardAccount> {
        self.account
            .cards
            .iter()
            .find(|card| card.card == self.card)
    }

    /// How much more it would have taken.
    pub fn missing_bytes(&self) -> u64 {
        self.asked_bytes.saturating_sub(self.free_bytes)
    }
}
