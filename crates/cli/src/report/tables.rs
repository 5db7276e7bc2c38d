//! A card's figures in rows, for the terminal and the page alike.

use std::fmt::Display;

use ebbtide_ledger::account::Origin;
use ebbtide_ledger::summary::{CardSummary, LiveSet};
use ebbtide_ledger::{Count, Elapsed, Printable};
use ebbtide_settings::{Bytes, Quoted};
use serde::Serialize;

/// In each row, figures come first and then who allocated.
#[derive(Serialize)]
pub struct Table {
    pub title: String,
    pub columns: Vec<&'static str>,
    /// How many of the columns are figures.
    pub figures: usize,
    pub rows: Vec<Vec<String>>,
    /// Says what was left out, if anything was.
    pub rest: Option<String>,
}

/// Text that is safe to show, and of a length to be read.
pub fn shortened(text: &str) -> String {
    const MAX_CHARS: usize = 200;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", Printable(&text[..end])),
        None => Printable(text).to_string(),
    }
}

/// Those that have rows, with `most` rows at most.
pub fn tables(card: &CardSummary, most: usize) -> Vec<Table> {
    let growth = card.growth.iter().map(|it| {
        let (grown, step) = (Bytes(it.grown_bytes), Bytes(it.step_bytes));
        let mut row = row(&[&grown, &step, &it.count()], &it.origin);
        if let (Some(line), Some(inner)) = (row.last_mut(), &it.inner) {
            *line += &shortened(&format!(" > {inner} in {}", inner.function));
        }
        row
    });
    let intervals = card.between_marks.iter().flat_map(|interval| {
        let (at, from, to) = (
            Elapsed(interval.time_ns),
            Quoted(&interval.from),
            Quoted(&interval.to),
        );
        interval.sites.iter().map(move |it| {
            let mut row = row(&[&Bytes(it.grown_bytes), &at], &it.origin);
            row.push(format!("{from} to {to}"));
            row
        })
    });
    let churn = card.churn.iter().map(|it| {
        let (allocated, largest) = (Bytes(it.allocated_bytes), Bytes(it.largest_bytes));
        row(&[&allocated, &Count(it.blocks, ""), &largest], &it.origin)
    });
    let failures = card.failures.iter().map(|it| {
        let (asked, live) = (Bytes(it.asked_bytes), Bytes(it.live_bytes));
        row(&[&asked, &live, &Count(it.count, "")], &it.origin)
    });

    let mut intervals = Table::new(
        "Largest rises between marks",
        &["rose", "at"],
        intervals,
        most,
    );
    intervals.columns.push("marks");
    let mut tables = vec![
        Table::new("Growth", &["grown", "each", "over"], growth, most),
        Table::new("Failures", &["asked", "live", "times"], failures, most),
        live_set("At the peak", &card.peak, most),
        roles(card),
        intervals,
        live_set("Live at the end", &card.end, most),
        Table::new("Churn", &["allocated", "blocks", "largest"], churn, most),
    ];
    tables.retain(|table| !table.rows.is_empty());
    tables
}

fn roles(card: &CardSummary) -> Table {
    let roles = card.peak_roles.iter();
    let rows = roles.map(|(role, &bytes)| vec![Bytes(bytes).to_string(), role.title().into()]);
    Table {
        title: "The peak by where it was allocated".into(),
        columns: vec!["live", "role"],
        figures: 1,
        rows: rows.collect(),
        rest: None,
    }
}

fn live_set(title: &str, live_set: &LiveSet, most: usize) -> Table {
    let rows = live_set.sites.iter();
    let rows = rows.map(|it| row(&[&Bytes(it.live_bytes), &Count(it.blocks, "")], &it.origin));
    let shown_bytes: u64 = live_set
        .sites
        .iter()
        .take(most)
        .map(|it| it.live_bytes)
        .sum();
    let rest_bytes = live_set.live_bytes - shown_bytes;
    let title = format!("{title}: {}", Bytes(live_set.live_bytes));
    Table {
        rest: (rest_bytes > 0).then(|| format!("and {} from other lines", Bytes(rest_bytes))),
        ..Table::new(&title, &["live", "blocks"], rows, most)
    }
}

fn row(figures: &[&dyn Display], origin: &Origin) -> Vec<String> {
    let mut line = origin.place.as_ref().map_or("unknown".into(), |place| {
        match place.file.is_empty() || place.function.is_empty() {
            true => place.to_string(),
            false => format!("{place} in {}", place.function),
        }
    });
    if let Some(purpose) = &origin.purpose {
        line += &format!(" ({purpose})");
    }
    let who = [shortened(&origin.library), shortened(&line)];
    figures.iter().map(ToString::to_string).chain(who).collect()
}

impl Table {
    fn new(
        title: &str,
        figures: &[&'static str],
        mut rows: impl Iterator<Item = Vec<String>>,
        most: usize,
    ) -> Self {
        Self {
            title: title.into(),
            columns: [figures, &["library", "line"]].concat(),
            figures: figures.len(),
            rows: rows.by_ref().take(most).collect(),
            rest: rows.next().map(|_| "and more, which --json lists".into()),
        }
    }
}
