//! `ebbtide report`: what recordings show, as text, as JSON and as a page.

mod check;
mod files;
mod html;
mod tables;
mod text;

use std::path::PathBuf;

use ebbtide_ledger::summary::{self, CardSummary, Finding, Summary};
use ebbtide_ledger::{Count, Elapsed, Printable};
use serde::Serialize;

use self::check::Check;
use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
#[command(after_help = check::STATUSES)]
pub struct Args {
    /// Recordings from `run --record`. Those of a run's other processes are found beside each
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Also write a page with a timeline and a flame graph, which needs no network. It replaces
    /// only an earlier report
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,

    #[command(flatten)]
    rules: check::Rules,
}

#[derive(Serialize)]
struct Report {
    check: Option<Check>,
    findings: Vec<Finding>,
    recordings: Vec<Recording>,
}

#[derive(Serialize)]
struct Recording {
    path: String,
    #[serde(flatten)]
    summary: Summary,
}

pub fn main(args: Args) -> Result<(), Failure> {
    if let Some(out) = &args.html {
        html::check_target(out)?;
    }
    let files = files::find(&args.files)?;
    let points = html::points_for_each(files.paths.len());
    let recordings = files.paths.iter().map(|path| {
        let summary = files::open(path).and_then(|file| summary::summarise(file, points));
        Ok(Recording {
            path: path.to_string_lossy().into_owned(),
            summary: summary.map_err(|error| files::refusal(path, &error))?,
        })
    });
    let recordings: Vec<_> = recordings.collect::<Result<_, Failure>>()?;
    let mut report = Report {
        check: None,
        findings: summary::findings(recordings.iter().map(|it| &it.summary)),
        recordings,
    };
    report.check = args.rules.apply(&report, files)?;
    if let Some(out) = &args.html {
        html::write(&report, out)?;
    }
    output::show(&report, args.json)?;
    report.check.map_or(Ok(()), Check::conclude)
}

impl Report {
    /// Each card of each recording, with the recording's index.
    fn cards(&self) -> impl Iterator<Item = (usize, &CardSummary)> {
        let recordings = self.recordings.iter().enumerate();
        recordings.flat_map(|(index, it)| it.summary.cards.iter().map(move |card| (index, card)))
    }

    /// The `most` cards with the highest peaks, in their order.
    fn fullest_cards(&self, most: usize) -> Vec<(usize, &CardSummary)> {
        let mut cards: Vec<_> = self.cards().collect();
        // Whatever its peak, the card of the first finding is the one that is wanted.
        let first = self.findings.first().map(|it| (it.recording, it.card));
        cards.sort_by_key(|&(index, it)| (Some((index, it.card)) == first, it.peak.live_bytes));
        cards.drain(..cards.len().saturating_sub(most));
        cards.sort_by_key(|&(index, it)| (index, it.card));
        cards
    }

    /// A card, and its process where there are several.
    fn name(&self, recording: usize, card: u32) -> String {
        match self.recordings.len() {
            1 => format!("GPU {card}"),
            _ => format!("{}, GPU {card}", self.recordings[recording].process()),
        }
    }

    /// Where a finding was made, unless there is only one place.
    fn place(&self, finding: &Finding) -> Option<String> {
        self.cards().nth(1)?;
        let name = self.name(finding.recording, finding.card);
        Some(match finding.others {
            0 => name,
            others => format!("{name}, and {others} more"),
        })
    }
}

/// Samples may miss a brief peak. A figure for held that is below live's would only mislead.
fn peak_held_bytes(card: &CardSummary) -> Option<u64> {
    card.peak_held_bytes
        .filter(|&it| it >= card.peak.live_bytes)
}

impl Recording {
    fn process(&self) -> String {
        let process = &self.summary.process;
        let rank = process.rank.map(|rank| format!("rank {rank}, "));
        let (pid, host) = (process.pid, Printable(&process.host));
        format!("{}pid {pid} on {host}", rank.unwrap_or_default())
    }

    fn command(&self) -> String {
        tables::shortened(&self.summary.process.command.join(" "))
    }

    /// Whose it is, and how much it has.
    fn outline(&self) -> String {
        let summary = &self.summary;
        let cut_off = match summary.cut_off {
            true => "; it stops before the program's exit",
            false => "",
        };
        format!(
            "{}; {} and {} in {}{cut_off}{}",
            self.process(),
            Count(summary.events, "event"),
            Count(summary.marks, "mark"),
            Elapsed(summary.duration_ns),
            self.thinning()
                .map(|it| format!(". {it}"))
                .unwrap_or_default()
        )
    }

    fn thinning(&self) -> Option<String> {
        let thinned = self.summary.thinned?;
        Some(format!(
            "It is thinned after {}, and lacks {} of short-lived blocks. The peak and the survivors \
             are exact, but churn and failures are undercounted.",
            Elapsed(thinned.from_ns),
            Count(thinned.omitted_events, "event")
        ))
    }
}
