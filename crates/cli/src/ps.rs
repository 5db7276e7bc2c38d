//! `ebbtide ps`: who holds each card, once.

use std::fmt;
use std::io;

use ebbtide_ledger::Printable;
use serde::Serialize;
use unicode_truncate::UnicodeTruncateStr;

use crate::failure::Failure;
use crate::machine::text::{Column, mib_or_unknown};
use crate::machine::{Card, Observer, Process, Survey};
use crate::output;

/// However narrow the terminal, this much of a command is shown.
const MIN_COMMAND_WIDTH: usize = 24;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Result<(), Failure> {
    let terminal = rustix::termios::tcgetwinsize(io::stdout()).ok();
    let report = Report {
        survey: Observer::new()?.first_survey()?,
        width: terminal.map(|it| it.ws_col.into()).filter(|&it| it > 0),
    };
    output::show(&report, args.json)
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    survey: Survey,
    /// Commands are cut to fit a terminal, and whole in a pipe.
    #[serde(skip)]
    width: Option<usize>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let survey = &self.survey;
        let mut sections = Vec::new();
        for card in &survey.cards {
            let (title, usage) = (card.title(), card.usage());
            let free = mib_or_unknown(card.free_bytes);
            let table = self.table(&card.processes, Some(card));
            sections.push(format!("{title}  {usage}, {free} free\n{table}"));
        }
        if !survey.unplaced.is_empty() {
            let table = self.table(&survey.unplaced, None);
            sections.push(format!("On a card that is not known\n{table}"));
        }
        let advice = survey.advice.iter().map(|advice| format!("{advice}\n"));
        let notes = survey.notes.iter().map(|it| format!("{}\n", Printable(it)));
        sections.push(advice.chain(notes).collect());
        sections.retain(|section| !section.is_empty());
        f.write_str(&sections.join("\n"))
    }
}

impl Report {
    fn table(&self, processes: &[Process], card: Option<&Card>) -> String {
        let outside = card.filter(|card| card.outside_bytes > Some(0));
        if processes.is_empty() && outside.is_none() {
            return "  no processes\n".into();
        }
        let any_managed = processes.iter().any(|process| process.managed);
        let columns = (Column::ALL.into_iter()).filter(|it| any_managed || !it.is_for_managed());
        let mut lines = vec![String::new(); 1 + processes.len() + outside.iter().len()];
        for column in columns {
            let cells: Vec<_> = std::iter::once(column.title().to_owned())
                .chain(processes.iter().map(|process| column.cell(process)))
                .chain(outside.map(|card| column.outside_cell(card)))
                .collect();
            let width = cells.iter().map(|cell| cell.chars().count()).max();
            let width = width.unwrap_or_default();
            for (line, cell) in lines.iter_mut().zip(cells) {
                *line += &match column {
                    Column::Command => format!("  {}\n", self.fit(&cell, line.chars().count() + 2)),
                    _ if column.is_figure() => format!("  {cell:>width$}"),
                    _ => format!("  {cell:width$}"),
                };
            }
        }
        lines.concat()
    }

    fn fit(&self, command: &str, indent: usize) -> String {
        let room = self.width.unwrap_or(usize::MAX).saturating_sub(indent);
        let room = room.max(MIN_COMMAND_WIDTH);
        if command.unicode_truncate(room).0 == command {
            command.to_owned()
        } else {
            format!("{}…", command.unicode_truncate(room - 1).0)
        }
    }
}
