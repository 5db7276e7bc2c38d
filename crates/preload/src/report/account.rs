//! Builds the process's account.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ebbtide_ledger::Process;
use ebbtide_ledger::account::{
    Account, Block, CardAccount, Detail, Figures, Library, Line, Origin, Pinned, PinnedLine,
};
use ebbtide_manager::{Error, NO_LIMIT, NO_SITE, Stats};
use ebbtide_os::process;
use ebbtide_sites::SiteId;
use foldhash::HashMap;

use super::snapshot::{Listed, Snapshot};
use crate::frameworks::python;
use crate::frameworks::torch::{self, PrivatePool};
use crate::load;
use crate::state::State;
use crate::tracking::events;

/// The library of a block whose site is not known.
const UNKNOWN: &str = "unknown";

/// Safe on any thread that holds no lock of ours, during captures too. It makes no context.
pub fn take(state: &State, detail: Detail) -> Account {
    if detail == Detail::Holders
        && let Some(account) = python::explain()
    {
        return account;
    }
    let mut account = Account {
        process: process(state),
        ..Account::default()
    };
    if process::is_fork() {
        account.notes.push(
            "This is a fork of a process that uses the GPU, and holds nothing itself.".into(),
        );
        return account;
    }
    load::forget_freed(state);
    account.pinned = pinned(state, detail);
    account.cards = (state.engine.cards().in_use())
        .filter_map(|card| of_card(state, card, detail).ok())
        .collect();
    for card in account
        .cards
        .iter()
        .filter(|card| card.driver_bytes.is_none())
    {
        account.notes.push(format!(
            "The driver gives no figure for this process on GPU {}, as in many containers, so \
             nothing can be called unexplained.",
            card.card
        ));
    }
    account.notes.extend(torch::why_unpooled(state));
    if !state.engine.contexts().are_hooked() {
        account.notes.push(
            "The driver is not hooked, so all memory outside the pool is unexplained.".into(),
        );
    } else if detail == Detail::Holders && python::is_set() {
        account
            .notes
            .push("Python did not say in time what keeps the blocks alive.".into());
    }
    account
}

pub fn process(state: &State) -> Process {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    let command = std::fs::read("/proc/self/cmdline").unwrap_or_default();
    let command = String::from_utf8_lossy(&command);
    Process {
        pid: std::process::id(),
        host: host.trim().into(),
        rank: state.rank,
        command: command.split_terminator('\0').map(Into::into).collect(),
        pool: state.pool().to_string(),
    }
}

pub fn origin(site: SiteId) -> Origin {
    if site == NO_SITE {
        return Origin {
            library: UNKNOWN.into(),
            ..Origin::default()
        };
    }
    let site = ebbtide_sites::describe(site);
    Origin {
        place: site.place().cloned(),
        library: site.library,
        purpose: site.purpose,
    }
}

fn pinned(state: &State, detail: Detail) -> Pinned {
    let blocks = state.pinned.all();
    let mut by_site: BTreeMap<SiteId, (u64, u64)> = BTreeMap::new();
    for &(bytes, site) in blocks.iter().filter(|_| detail != Detail::Totals) {
        let totals = by_site.entry(site).or_default();
        *totals = (totals.0 + bytes, totals.1 + 1);
    }
    let mut sites: Vec<PinnedLine> = Vec::new();
    for (site, (held_bytes, blocks)) in by_site {
        let origin = origin(site);
        match sites.iter_mut().find(|line| line.origin == origin) {
            Some(line) => {
                line.held_bytes += held_bytes;
                line.blocks += blocks;
            }
            None => sites.push(PinnedLine {
                origin,
                held_bytes,
                blocks,
            }),
        }
    }
    sites.sort_by_key(|line| Reverse(line.held_bytes));
    Pinned {
        held_bytes: blocks.iter().map(|&(bytes, _)| bytes).sum(),
        sites,
        caches: Vec::new(),
    }
}

fn of_card(
    state: &State,
    card: &ebbtide_manager::Card,
    detail: Detail,
) -> Result<CardAccount, Error> {
    let device = card.device();
    let (stats, snapshot) = (
        state.engine.stats(device.index())?,
        Snapshot::take(state, card),
    );
    let (driver_cached_bytes, reading) = (device.pools().cached_bytes(), card.meter().reading());

    let shares = shares(&stats, &snapshot, driver_cached_bytes);
    let mut figures = Figures::default();
    shares.values().for_each(|&share| figures += share);
    let mut libraries: Vec<_> = (shares.into_iter())
        .map(|(library, figures)| Library { library, figures })
        .collect();
    libraries.sort_by_key(|each| Reverse(each.figures.held_bytes + each.figures.spilled_bytes));
    let context_bytes = reading.overhead.total_bytes();
    let sources = match detail {
        Detail::Totals => Default::default(),
        _ => card.meter().sources(),
    };
    let mut account = CardAccount {
        card: device.index(),
        uuid: device.uuid().into(),
        total_bytes: device.total_bytes(),
        free_bytes: reading.free_bytes,
        limit_bytes: Some(stats.limit_bytes).filter(|&limit| limit != NO_LIMIT),
        figures,
        moves: (&stats).into(),
        failures: events::failures_on(device.index()),
        context_bytes,
        unexplained_bytes: (reading.driver_bytes)
            .map(|own| own as i64 - (figures.held_bytes + context_bytes) as i64),
        driver_bytes: reading.driver_bytes,
        context: super::context::by_cause(&reading.overhead, &sources),
        libraries,
        ..CardAccount::default()
    };
    if detail != Detail::Totals {
        (account.sites, account.blocks) = lines(&snapshot);
    }
    Ok(account)
}

/// What each library has. The pool and the driver count as libraries, for what is free in them.
fn shares(
    stats: &Stats,
    snapshot: &Snapshot,
    driver_cached_bytes: u64,
) -> BTreeMap<String, Figures> {
    let mut shares: BTreeMap<String, Figures> = BTreeMap::new();
    let mut add = |library: &str, figures| *shares.entry(library.into()).or_default() += figures;
    for (&site, totals) in &snapshot.sites {
        let library = if site == NO_SITE {
            UNKNOWN.into()
        } else {
            ebbtide_sites::library(site)
        };
        add(
            &library,
            Figures {
                live_bytes: totals.live_bytes,
                spilled_bytes: totals.spilled_bytes,
                ..Figures::default()
            },
        );
    }
    add(torch::LIBRARY, snapshot.torch);
    add(
        Library::POOL,
        Figures {
            pending_bytes: stats.pending_bytes,
            cached_bytes: stats.cached_bytes,
            stranded_bytes: (stats.stranded_bytes).saturating_sub(snapshot.padding_bytes),
            ..Figures::default()
        },
    );
    add(
        Library::DRIVER,
        Figures {
            cached_bytes: driver_cached_bytes,
            stranded_bytes: snapshot.rounding_bytes,
            ..Figures::default()
        },
    );

    shares.retain(|_, figures| *figures != Figures::default());
    shares
}

/// Stacks that lead to one line of the user's are one line of the account.
pub(super) fn lines(snapshot: &Snapshot) -> (Vec<Line>, Vec<Block>) {
    let mut merged: HashMap<Origin, (Line, Vec<SiteId>)> = HashMap::default();
    for (&site, totals) in &snapshot.sites {
        let (line, sites) = merged.entry(origin(site)).or_default();
        line.live_bytes += totals.live_bytes;
        line.spilled_bytes += totals.spilled_bytes;
        line.blocks += totals.blocks;
        sites.push(site);
    }
    let mut merged: Vec<_> = merged
        .into_iter()
        .map(|(origin, (mut line, sites))| {
            let holder = |it| PrivatePool::holder(it, line.live_bytes + line.spilled_bytes);
            line.kept_by = Vec::from_iter(origin.purpose.as_deref().and_then(holder));
            (Line { origin, ..line }, sites)
        })
        .collect();
    merged.sort_by_key(|(line, sites)| {
        (
            Reverse(line.live_bytes + line.spilled_bytes),
            sites.iter().min().copied(),
        )
    });
    let index: HashMap<SiteId, usize> = (merged.iter().enumerate())
        .flat_map(|(index, (_, sites))| sites.iter().map(move |&site| (site, index)))
        .collect();
    let block = |listed: Listed| Block {
        address: listed.address,
        size_bytes: listed.bytes,
        spilled_bytes: listed.spilled_bytes,
        site: index[&listed.site],
    };
    let blocks = snapshot.largest().map(block).collect();
    (merged.into_iter().map(|(line, _)| line).collect(), blocks)
}
