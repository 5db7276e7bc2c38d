//! The cards and processes of this machine, as NVML and /proc show them.
//!
//! Nothing here starts the CUDA driver, which takes longer than all the rest. Cards are known by
//! UUID alone, since every process may number them in its own way.

mod accounts;
mod advice;
mod attribution;
mod driver_files;
pub mod interrupts;
mod nvml;
pub mod paused;
pub mod proc;
mod snapshot;
pub mod text;

use std::time::Duration;

use self::accounts::Accounts;
use self::attribution::Attribution;
use self::driver_files::DriverFiles;
use self::nvml::{Listing, Monitor};
use self::proc::LocalProcess;
pub use self::snapshot::{CardUsage, Identity, Process, Snapshot, State, Totals};
use crate::failure::Failure;

/// A card's used memory exceeds the sum over its processes by up to this for each process, plus this
/// once for the card.
const OVERHEAD_BYTES: u64 = 16 << 20;
/// How long a person is kept waiting for managed processes' accounts.
const TIMEOUT: Duration = Duration::from_millis(250);

/// Looks at the machine, once or again and again.
pub struct Observer {
    /// The error says why NVML cannot be used.
    monitor: Result<Monitor, String>,
    timeout: Duration,
}

impl Observer {
    pub fn new() -> Result<Self, Failure> {
        Self::with_timeout(TIMEOUT)
    }

    /// One that waits so long for managed processes' accounts.
    pub fn with_timeout(timeout: Duration) -> Result<Self, Failure> {
        proc::check_mount()?;
        Ok(Self {
            monitor: Monitor::open(),
            timeout,
        })
    }

    /// Fails unless NVML can say who holds the cards.
    pub fn require_nvml(&self) -> Result<(), Failure> {
        let monitor = self.monitor.as_ref();
        monitor.map(drop).map_err(Failure::system)
    }

    /// A snapshot, unless there is nothing at all to show.
    pub fn first_snapshot(&self) -> Result<Snapshot, Failure> {
        let snapshot = self.snapshot();
        if snapshot.cards.is_empty() && snapshot.unplaced.is_empty() {
            self.require_nvml()?;
        }
        Ok(snapshot)
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut notes = Vec::new();
        let listings = match &self.monitor {
            Ok(monitor) => monitor.listings(&mut notes),
            Err(reason) => {
                notes.push(format!("{reason}. Only managed processes can be seen."));
                Vec::new()
            }
        };
        let in_container = proc::in_container();
        let files = DriverFiles::scan_if_needed(&listings, in_container);
        let pids_are_ours = !in_container || attribution::pids_are_ours(&listings, &files);

        let mut snapshot = Snapshot {
            in_container,
            cards: (listings.iter())
                .map(|listing| card(listing, &files, pids_are_ours))
                .collect(),
            notes,
            ..Snapshot::default()
        };
        let mut paused = paused::all();
        paused.retain(|it| !it.is_back(&snapshot));
        let accounts = Accounts::gather(&paused, self.timeout, &mut snapshot.notes);
        accounts.add_to(&mut snapshot);
        paused::add_to(&mut snapshot, &paused);
        if self.monitor.is_err() || !pids_are_ours {
            add_unanswered(&mut snapshot, &accounts);
        }
        accounts.mark_managed(&mut snapshot);
        for card in &mut snapshot.cards {
            let order = |it: &Process| (std::cmp::Reverse(it.bytes()), it.identity.pid);
            card.processes.sort_by_key(order);
            card.outside_bytes = outside_bytes(card).filter(|_| in_container);
        }
        snapshot.advice = advice::on(&snapshot);
        snapshot
    }
}

fn card(listing: &Listing, files: &DriverFiles, pids_are_ours: bool) -> CardUsage {
    let attributions = if pids_are_ours {
        attribution::by_pid(listing, files, LocalProcess::find)
    } else {
        attribution::by_files(listing, files, LocalProcess::find)
    };
    let process = |found: Attribution| Process {
        listed: pids_are_ours,
        driver_bytes: found.bytes,
        kept_by: found.forks.iter().map(LocalProcess::identity).collect(),
        ..match &found.alive {
            Some(local) => Process::of(local),
            None => Process::dead(found.pid),
        }
    };
    CardUsage {
        processes: attributions.into_iter().map(process).collect(),
        ..listing.card.clone()
    }
}

/// Managed processes that gave no account, where nothing else says which card they use.
fn add_unanswered(snapshot: &mut Snapshot, accounts: &Accounts) {
    for local in accounts.unanswered() {
        if snapshot.processes().all(|it| it.identity.pid != local.pid) {
            snapshot.unplaced.push(Process::of(local));
        }
    }
}

fn outside_bytes(card: &CardUsage) -> Option<u64> {
    // Only the cards that NVML lists have an index.
    card.index?;
    let rest = card.unattributed_bytes()?;
    let overhead = OVERHEAD_BYTES * (card.processes.len() as u64 + 1);
    Some(if rest > overhead { rest } else { 0 })
}
