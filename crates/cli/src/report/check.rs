//! `--check` and `--max-peak`: a verdict on a run, for CI.
//!
//! A run passes only if all of it was seen. What is found in a part of it still fails it.

use std::cmp::Reverse;

use ebbtide_ledger::summary::{CardSummary, Finding, Kind};
use ebbtide_settings::{Bytes, Size};
use itertools::Itertools;
use serde::Serialize;

use super::Report;
use super::files::Files;
use crate::failure::Failure;
use crate::output::say;

pub const STATUSES: &str = "With --check or --max-peak, the exit status is 0 if the run passes, 1 \
    if it fails, 2 if it cannot be checked, and 3 if nothing was found but part of the run is missing or \
    a process exited with an error.";
/// How many lines of each list the message has. The JSON has all.
const MOST_LINES: usize = 10;

#[derive(clap::Args)]
pub struct Rules {
    /// Fail if a line keeps growing, or the program did not recover from running out of memory
    #[arg(long)]
    check: bool,

    /// Fail if one process had more than this live on one card, like 8GiB or 50%, or did not recover
    /// from running out of memory
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    max_peak: Option<Size>,
}

/// This is part of the JSON of `report`, so keys are only ever added.
#[derive(Serialize)]
pub struct Check {
    verdict: Verdict,
    reasons: Vec<Reason>,
    /// Sentences on the parts of the run that were not seen.
    gaps: Vec<String>,
    /// What was looked for, said as if none of it was found.
    #[serde(skip)]
    all_clear: String,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Passed,
    Failed,
    Incomplete,
}

/// One reason why a run fails. The fields are as in [`Finding`], but the text names its process.
#[derive(Serialize)]
struct Reason {
    kind: Kind,
    text: String,
    recording: usize,
    card: u32,
}

impl Rules {
    /// `None` if no check was asked for.
    pub fn apply(&self, report: &Report, files: Files) -> Result<Option<Check>, Failure> {
        if !self.check && self.max_peak.is_none() {
            return Ok(None);
        }
        if let Some(newer) = files.newer.last() {
            return Err(Failure::bad_input(format!(
                "nothing was checked: {newer:?} is from a later run than the recording that was \
                 named. Remove the old recording, or record under a new name"
            )));
        }
        if report.recordings.iter().all(|it| it.summary.events == 0) {
            return Err(Failure::bad_input(
                "nothing was checked: the recording has no request for GPU memory",
            ));
        }
        let findings = report.findings.iter().filter(|it| self.forbids(it.kind));
        let mut reasons: Vec<_> = findings.map(|it| Reason::of(it, report)).collect();
        reasons.extend(self.high_peaks(report));

        let cut_off = report.recordings.iter().filter(|it| it.summary.cut_off);
        let cut_off = cut_off.map(|it| {
            format!(
                "{:?} stops before its program's exit: that was killed or is still running, or the \
                 file was cut short",
                it.path
            )
        });
        // It may have died of a refusal that is not in the recording, or that it seemed to outlive.
        let failed = report.recordings.iter().filter_map(|it| {
            let status = it.summary.exit_status.filter(|&status| status != 0)?;
            Some(format!(
                "the program of {:?} exited with status {status}, so it may not have done all its work",
                it.path
            ))
        });
        let gaps = cut_off.chain(failed).chain(files.gaps).map(|gap| gap + ".");
        let gaps: Vec<_> = gaps.unique().collect();
        Ok(Some(Check {
            verdict: match (&reasons[..], &gaps[..]) {
                ([], []) => Verdict::Passed,
                ([], _) => Verdict::Incomplete,
                _ => Verdict::Failed,
            },
            reasons,
            gaps,
            all_clear: self.all_clear(report),
        }))
    }

    /// A run that ran out of memory never reached its peak, so that fails either rule. Growth outside
    /// allocation calls fails neither: the context rises whenever a sound program loads a kernel.
    fn forbids(&self, kind: Kind) -> bool {
        kind == Kind::Failure || (kind == Kind::Growth && self.check)
    }

    /// Findings merge the peaks of one line, on cards that may differ in size. So each card is read.
    fn high_peaks(&self, report: &Report) -> impl Iterator<Item = Reason> {
        let cards = (report.cards()).sorted_by_key(|(_, card)| Reverse(card.peak.live_bytes));
        cards.filter_map(|(recording, card)| {
            let text = excess(card, self.max_peak?)?;
            Some(Reason {
                kind: Kind::Peak,
                text: format!("{text} [{}]", report.name(recording, card.card)),
                recording,
                card: card.card,
            })
        })
    }

    fn all_clear(&self, report: &Report) -> String {
        let growth = self.check.then_some("no line keeps growing, ");
        let peaks = report.cards().map(|(_, card)| card.peak.live_bytes);
        format!(
            "{}no request failed for good, and the highest peak was {} live",
            growth.unwrap_or_default(),
            Bytes(peaks.max().unwrap_or(0))
        )
    }
}

/// Says by how much the card's peak is too high, if it is. The two sizes may round to the same.
fn excess(card: &CardSummary, max_peak: Size) -> Option<String> {
    let (peak, allowed) = (&card.peak, Bytes(max_peak.of(card.total_bytes)));
    let over_bytes = (peak.live_bytes.checked_sub(allowed.0)).filter(|&bytes| bytes > 0)?;
    let largest = peak.sites.first().map(|line| {
        let bytes = Bytes(line.live_bytes);
        format!(" The largest part is from {}: {bytes}.", line.origin)
    });
    Some(format!(
        "The peak was {} live, which is {} over the --max-peak of {allowed}.{}",
        Bytes(peak.live_bytes),
        Bytes(over_bytes),
        largest.unwrap_or_default()
    ))
}

impl Reason {
    fn of(finding: &Finding, report: &Report) -> Self {
        let place = report.place(finding).map(|place| format!(" [{place}]"));
        Self {
            kind: finding.kind,
            text: format!("{}{}", finding.text, place.unwrap_or_default()),
            recording: finding.recording,
            card: finding.card,
        }
    }
}

impl Check {
    /// Says the verdict, and gives its exit status.
    pub fn conclude(self) -> Result<(), Failure> {
        let reasons = list(self.reasons.iter().map(|it| &it.text));
        let (gaps, all_clear) = (list(self.gaps.iter()), self.all_clear);
        match self.verdict {
            Verdict::Passed => {
                say(format_args!("the check passed: {all_clear}"));
                Ok(())
            }
            Verdict::Failed => Err(Failure::check_failed(format!(
                "the check failed:{reasons}{gaps}"
            ))),
            Verdict::Incomplete => Err(Failure::check_incomplete(format!(
                "the check is incomplete. In what was recorded, {all_clear}. But:{gaps}"
            ))),
        }
    }
}

fn list<'l>(lines: impl ExactSizeIterator<Item = &'l String>) -> String {
    let rest = lines.len().saturating_sub(MOST_LINES);
    let rest = (rest > 0).then(|| format!("And {rest} more, which --json lists."));
    let lines = lines.take(MOST_LINES).cloned().chain(rest);
    lines.map(|line| format!("\n  {line}")).collect()
}
