//! A snapshot's figures and names for people, the same in every command.

use derive_more::Display;
use ebbtide_ledger::Printable;
use itertools::Itertools;
use strum::VariantArray;

use super::{CardUsage, Identity, Process, State, Totals};

/// Whole MiB, rounded up as `nvidia-smi` does, so that the two can be laid side by side.
#[derive(Clone, Copy, Display)]
#[display("{} MiB", _0.div_ceil(1 << 20))]
pub struct Mib(pub u64);

pub fn mib_or_unknown(bytes: Option<u64>) -> String {
    mib_or(bytes, "?")
}

pub fn mib_or(bytes: Option<u64>, unknown: &str) -> String {
    bytes.map_or(unknown.into(), |bytes| Mib(bytes).to_string())
}

/// With spaces between, as `kill` takes them.
#[derive(Display)]
#[display("{}", _0.iter().join(" "))]
pub struct Pids<'a>(pub &'a [u32]);

impl CardUsage {
    /// `GPU 0`, or the UUID where NVML has no number for it.
    pub fn label(&self) -> String {
        match self.index {
            Some(index) => format!("GPU {index}"),
            None => Printable(&self.uuid).to_string(),
        }
    }

    pub fn title(&self) -> String {
        match &self.name {
            Some(name) => format!("{}  {}", self.label(), Printable(name)),
            None => self.label(),
        }
    }

    pub fn usage(&self) -> String {
        let [used, total] = [self.used_bytes, self.total_bytes].map(mib_or_unknown);
        format!("{used} used of {total}")
    }

    pub fn has_unknown_figures(&self) -> bool {
        self.processes.iter().any(|it| it.bytes().is_none())
    }
}

impl Identity {
    pub fn user_text(&self) -> String {
        match (&self.user, self.uid) {
            (Some(user), _) => Printable(user).to_string(),
            (None, Some(uid)) => uid.to_string(),
            (None, None) => "-".into(),
        }
    }

    pub fn age_text(&self) -> String {
        match self.age_s {
            None => "-".into(),
            Some(s @ ..60) => format!("{s}s"),
            Some(s @ ..3600) => format!("{}m", s / 60),
            Some(s @ ..86400) => format!("{}h{:02}m", s / 3600, s / 60 % 60),
            Some(s) => format!("{}d{:02}h", s / 86400, s / 3600 % 24),
        }
    }

    /// On one line, with nothing in it that a terminal would obey.
    pub fn command_text(&self) -> String {
        let word = |word: &String| {
            let is_plain = !word.is_empty() && !word.contains([' ', '\'', '"']);
            // A single word with spaces is a title that the program gave itself.
            if is_plain || self.command.len() == 1 {
                Printable(word).to_string()
            } else {
                format!("'{}'", Printable(&word.replace('\'', r"'\''")))
            }
        };
        self.command.iter().map(word).join(" ")
    }
}

/// The columns of a table of processes.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display, VariantArray)]
#[strum(serialize_all = "SCREAMING-KEBAB-CASE")]
pub enum Column {
    Pid,
    User,
    Age,
    Memory,
    Live,
    Cached,
    Context,
    Spilled,
    MaxSpilled,
    Moved,
    State,
    Command,
}

impl Column {
    /// The columns to show. Some have figures only for managed processes, or for one that has spilled.
    pub fn shown<'a>(processes: impl IntoIterator<Item = &'a Process>) -> Vec<Self> {
        let mut columns = Self::VARIANTS.to_vec();
        let managed = Vec::from_iter(processes.into_iter().filter(|it| it.managed));
        if managed.is_empty() {
            columns.retain(|it| !matches!(it, Self::Live | Self::Cached | Self::Context));
        }
        if !(managed.iter().flat_map(|it| &it.account)).any(|it| it.moves.has_spilled()) {
            columns.retain(|it| !matches!(it, Self::Spilled | Self::MaxSpilled | Self::Moved));
        }
        columns
    }

    pub fn is_figure(self) -> bool {
        !matches!(self, Self::User | Self::State | Self::Command)
    }

    pub fn cell(self, process: &Process) -> String {
        let own = |figure: fn(&Totals) -> u64| match &process.account {
            None if !process.managed || process.state == State::Paused => "-".into(),
            account => mib_or_unknown(account.as_ref().map(figure)),
        };
        match self {
            Self::Pid => process.identity.pid.to_string(),
            Self::User => process.identity.user_text(),
            Self::Age => process.identity.age_text(),
            Self::Memory => match (process.driver_bytes, process.bytes()) {
                (None, Some(own)) => format!("~{}", Mib(own)),
                (figure, _) => mib_or_unknown(figure),
            },
            Self::Live => own(|it| it.figures.live_bytes),
            Self::Cached => own(|it| it.figures.cached_bytes),
            Self::Context => own(|it| it.context_bytes),
            Self::Spilled => own(|it| it.figures.spilled_bytes),
            Self::MaxSpilled => own(|it| it.moves.peak_spilled_bytes),
            Self::Moved => own(|it| it.moves.moved_bytes()),
            Self::State => process.state.to_string(),
            Self::Command => command(process),
        }
    }

    /// Its cell in the row for what is outside this container.
    pub fn outside_cell(self, card: &CardUsage) -> String {
        match self {
            Self::Memory => mib_or_unknown(card.outside_bytes),
            Self::Command if card.has_unknown_figures() => {
                "outside this container, or a ? above".into()
            }
            Self::Command => "outside this container".into(),
            _ => "-".into(),
        }
    }
}

fn command(process: &Process) -> String {
    let Some(fork) = process.kept_by.first() else {
        return process.identity.command_text();
    };
    let forks: Vec<_> = process.kept_by.iter().map(|fork| fork.pid).collect();
    format!("kept by {}: {}", Pids(&forks), fork.command_text())
}
