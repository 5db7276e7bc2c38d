//! Draws up the process's account.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ebbtide_ledger::Process;
use ebbtide_ledger::account::{
    Account, Block, Card, Detail, Figures, Library, Line, Moment, Origin,
};
use ebbtide_manager::{Error, NO_LIMIT, NO_SITE, Stats, process};
use ebbtide_sites::SiteId;
use foldhash::HashMap;

use crate::census::Census;
use crate::state::State;
use crate::{keeper, torch};

/// The library of a block whose site is not known.
const UNKNOWN: &str = "unknown";

/// Safe on any thread that holds no lock of ours, during captures too. It makes no context.
pub fn take(state: &State, detail: Detail) -> Account {
    if detail == Detail::Holders
        && let Some(account) = keeper::explain()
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
    state.engine.look_for_cards();
    let cards = state.engine.cards_used().into_iter();
    account.cards = cards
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
    if !state.hooked {
        account.notes.push(
            "Without `ebbtide run` the driver's calls are not seen, so the context and the memory \
             of native libraries are unexplained."
                .into(),
        );
    } else if detail == Detail::Holders && keeper::is_set() {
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
        pool: state.pool.to_string(),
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

fn of_card(state: &State, card: usize, detail: Detail) -> Result<Card, Error> {
    let engine = &state.engine;
    let (stats, census) = (engine.stats(card)?, Census::take(state, card));
    let (driver_cached_bytes, reading) = (engine.cached_by_driver(card), engine.reading(card)?);

    let shares = shares(&stats, &census, driver_cached_bytes);
    let mut figures = Figures::default();
    shares.values().for_each(|&share| figures += share);
    let context_bytes = reading.moments.total_bytes();
    let moment = |(cause, context_bytes): (ebbtide_manager::Cause, u64)| Moment {
        cause: cause.name().into(),
        context_bytes,
    };
    let mut account = Card {
        card,
        uuid: engine.uuid(card),
        total_bytes: reading.total_bytes,
        free_bytes: reading.free_bytes,
        limit_bytes: Some(stats.limit_bytes).filter(|&limit| limit != NO_LIMIT),
        figures,
        context_bytes,
        unexplained_bytes: (reading.driver_bytes)
            .map(|own| own as i64 - (figures.held_bytes + context_bytes) as i64),
        driver_bytes: reading.driver_bytes,
        context: reading.moments.iter().map(moment).collect(),
        ..Card::default()
    };
    if detail != Detail::Totals {
        account.libraries = (shares.into_iter())
            .map(|(library, figures)| Library { library, figures })
            .collect();
        account
            .libraries
            .sort_by_key(|each| Reverse(each.figures.held_bytes + each.figures.spilled_bytes));
        (account.sites, account.blocks) = lines(&census);
    }
    Ok(account)
}

/// What each library has. The pool and the driver count as libraries, for what is free in them.
fn shares(stats: &Stats, census: &Census, driver_cached_bytes: u64) -> BTreeMap<String, Figures> {
    let mut shares: BTreeMap<String, Figures> = BTreeMap::new();
    let mut add = |library: &str, figures| *shares.entry(library.into()).or_default() += figures;
    for (&site, tally) in &census.sites {
        let library = if site == NO_SITE {
            UNKNOWN.into()
        } else {
            ebbtide_sites::library(site)
        };
        add(
            &library,
            Figures {
                live_bytes: tally.live_bytes,
                spilled_bytes: tally.spilled_bytes,
                ..Figures::default()
            },
        );
    }
    add(torch::LIBRARY, census.torch);
    add(
        Library::POOL,
        Figures {
            pending_bytes: stats.pending_bytes,
            cached_bytes: stats.cached_bytes,
            stranded_bytes: stats.stranded_bytes,
            ..Figures::default()
        },
    );
    add(
        Library::DRIVER,
        Figures {
            cached_bytes: driver_cached_bytes,
            stranded_bytes: census.rounding_bytes,
            ..Figures::default()
        },
    );

    shares.retain(|_, figures| *figures != Figures::default());
    shares
}

/// Stacks that lead to one line of the user's are one line of the account.
fn lines(census: &Census) -> (Vec<Line>, Vec<Block>) {
    let mut merged: HashMap<Origin, (Line, Vec<SiteId>)> = HashMap::default();
    for (&site, tally) in &census.sites {
        let (line, sites) = merged.entry(origin(site)).or_default();
        line.live_bytes += tally.live_bytes;
        line.spilled_bytes += tally.spilled_bytes;
        line.blocks += tally.blocks;
        sites.push(site);
    }
    let mut merged: Vec<_> = merged
        .into_iter()
        .map(|(origin, (line, sites))| (Line { origin, ..line }, sites))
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
    let block = |(size_bytes, address, site)| Block {
        address,
        size_bytes,
        site: index[&site],
    };
    let blocks = census.largest().map(block).collect();
    (merged.into_iter().map(|(line, _)| line).collect(), blocks)
}
