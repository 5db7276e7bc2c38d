//! A snapshot of who holds the cards. This is the JSON of `ps`, so keys are only ever added.

use ebbtide_ledger::Moves;
use ebbtide_ledger::account::{Figures, Library};
use serde::Serialize;
use strum::VariantArray;

use super::proc::LocalProcess;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Snapshot {
    /// Whether this is a pid namespace other than the host's.
    pub in_container: bool,
    pub cards: Vec<CardUsage>,
    /// Managed or paused processes whose card is not known.
    pub unplaced: Vec<Process>,
    pub advice: Vec<Advice>,
    /// Sentences on what could not be seen.
    pub notes: Vec<String>,
}

impl Snapshot {
    /// A process comes once for each of its cards.
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        let placed = self.cards.iter().flat_map(|card| &card.processes);
        placed.chain(&self.unplaced)
    }

    pub(super) fn processes_mut(&mut self) -> impl Iterator<Item = &mut Process> {
        let placed = self.cards.iter_mut().flat_map(|card| &mut card.processes);
        placed.chain(&mut self.unplaced)
    }

    pub fn card(&self, uuid: &str) -> Option<&CardUsage> {
        self.cards.iter().find(|card| card.uuid == uuid)
    }

    /// The card of this UUID, which is added if NVML has not shown it.
    pub(super) fn card_or_new(&mut self, uuid: &str, total_bytes: u64) -> &mut CardUsage {
        let known = self.cards.iter().position(|card| card.uuid == uuid);
        let position = known.unwrap_or_else(|| {
            self.cards.push(CardUsage {
                uuid: uuid.to_owned(),
                total_bytes: Some(total_bytes),
                ..CardUsage::default()
            });
            self.cards.len() - 1
        });
        &mut self.cards[position]
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct CardUsage {
    /// The number that `nvidia-smi` gives it.
    pub index: Option<u32>,
    pub uuid: String,
    pub name: Option<String>,
    pub total_bytes: Option<u64>,
    /// What the driver keeps for itself, which is neither used nor free.
    pub reserved_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    /// In a container, what is used beyond the known figures of the processes in it.
    pub outside_bytes: Option<u64>,
    /// Largest first.
    pub processes: Vec<Process>,
}

impl CardUsage {
    pub fn process(&self, pid: u32) -> Option<&Process> {
        self.processes.iter().find(|it| it.identity.pid == pid)
    }

    pub(super) fn process_or_new(&mut self, local: &LocalProcess) -> &mut Process {
        let is_it = |it: &Process| it.identity.pid == local.pid && it.state != State::Dead;
        let position = self.processes.iter().position(is_it).unwrap_or_else(|| {
            self.processes.push(Process::of(local));
            self.processes.len() - 1
        });
        &mut self.processes[position]
    }

    /// What is used beyond the figures of its processes.
    pub fn unattributed_bytes(&self) -> Option<u64> {
        let figures = self.processes.iter().filter_map(Process::bytes);
        Some(figures.fold(self.used_bytes?, u64::saturating_sub))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, strum::Display, VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    #[default]
    Running,
    /// For input from its terminal.
    Waiting,
    /// By a signal or a debugger.
    Stopped,
    /// By `ebbtide pause`.
    Paused,
    Dead,
}

/// What /proc says of a process. Of a dead or a hidden one, only the pid is known.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Identity {
    pub pid: u32,
    pub uid: Option<u32>,
    pub user: Option<String>,
    pub age_s: Option<u64>,
    pub command: Vec<String>,
    /// With the pid, it identifies a process even after the pid is reused.
    #[serde(skip)]
    pub started_ticks: u64,
}

/// One process on one card.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Process {
    #[serde(flatten)]
    pub identity: Identity,
    pub state: State,
    /// NVML's figure.
    pub driver_bytes: Option<u64>,
    pub managed: bool,
    pub account: Option<Totals>,
    /// The host memory that the whole process has pinned. Each that has answered gives this.
    pub pinned_bytes: Option<u64>,
    /// What a pause has taken off the card.
    pub paused_bytes: Option<u64>,
    /// The forks that keep a dead process's memory.
    pub kept_by: Vec<Identity>,
    /// Whether NVML lists it under this pid.
    #[serde(skip)]
    pub listed: bool,
}

impl Process {
    pub(super) fn of(local: &LocalProcess) -> Self {
        Self {
            identity: local.identity(),
            state: local.state(),
            ..Self::default()
        }
    }

    pub(super) fn dead(pid: u32) -> Self {
        Self {
            identity: Identity {
                pid,
                ..Identity::default()
            },
            state: State::Dead,
            ..Self::default()
        }
    }

    /// NVML's figure, or else the process's own.
    pub fn bytes(&self) -> Option<u64> {
        let own = |it: &Totals| it.figures.held_bytes.saturating_add(it.context_bytes);
        self.driver_bytes.or(self.account.as_ref().map(own))
    }
}

/// A managed process's own figures for one card.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Totals {
    #[serde(flatten)]
    pub figures: Figures,
    #[serde(flatten)]
    pub moves: Moves,
    pub context_bytes: u64,
    pub unexplained_bytes: Option<i64>,
    pub limit_bytes: Option<u64>,
    pub failures: u64,
    /// Largest first.
    pub libraries: Vec<Library>,
}

/// Something that a user can act on.
#[derive(Clone, Debug, Serialize, derive_more::Display)]
#[display("{text}: `{command}`")]
pub struct Advice {
    /// One word for programs.
    pub kind: &'static str,
    pub pids: Vec<u32>,
    pub text: String,
    /// What would help. It holds no text from any process.
    pub command: String,
}
