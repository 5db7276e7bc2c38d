//! The report as one page that needs no network.
//!
//! Users' text reaches the page only as JSON, and its scripts put it nowhere but in text nodes.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use ebbtide_ledger::summary::CardSummary;
use ebbtide_ledger::{Count, Elapsed, Frame, Printable};
use ebbtide_settings::Bytes;
use serde_json::{Value, json};

use super::tables::{shortened, tables};
use super::{Report, peak_held_bytes};
use crate::failure::Failure;

const MAX_DATA_BYTES: usize = 8 << 20;
const MAX_CARDS: usize = 64;
/// In all timelines together. Each takes 200 bytes at most.
const POINTS: usize = 30_000;

pub fn points_for_each(recordings: usize) -> usize {
    POINTS / recordings.clamp(1, MAX_CARDS)
}

/// `--html` takes a value, so by mistake it could name a script or a recording. Only an earlier
/// page may be replaced.
pub fn check_target(out: &Path) -> Result<(), Failure> {
    if !fs::metadata(out).is_ok_and(|found| found.is_file() && found.len() > 0) {
        return Ok(());
    }
    let mut start = Vec::new();
    (File::open(out).and_then(|file| file.take(1024).read_to_end(&mut start)))
        .map_err(|error| Failure::bad_input(format!("cannot tell what {out:?} is: {error}")))?;
    let start = String::from_utf8_lossy(&start);
    if start.starts_with("<!doctype html>") && start.contains("<title>ebbtide report</title>") {
        return Ok(());
    }
    Err(Failure::bad_input(format!(
        "{out:?} is not an ebbtide report, and --html would overwrite it: name the page to write, \
         as in --html report.html"
    )))
}

pub fn write(report: &Report, out: &Path) -> Result<(), Failure> {
    // Each round halves every list, so the last has only timelines, which always fit.
    let mut rounds = (0..usize::BITS).map(|round| {
        let data = Page { report, round }.data().to_string();
        // Nothing in a script element is special but what starts with this.
        data.replace('<', "\\u003c")
    });
    let data = rounds.find(|data| data.len() <= MAX_DATA_BYTES);
    let page = format!(
        include_str!("page.html"),
        style = concat!(
            include_str!("uplot/uPlot.min.css"),
            include_str!("page.css")
        ),
        data = data.ok_or_else(|| Failure::system("the page would be too large"))?,
        uplot_licence = include_str!("uplot/LICENSE"),
        uplot = include_str!("uplot/uPlot.iife.min.js"),
        script = concat!(
            include_str!("common.js"),
            include_str!("timeline.js"),
            include_str!("flame.js"),
            include_str!("page.js"),
        ),
    );
    fs::write(out, page).map_err(|error| Failure::system(format!("cannot write {out:?}: {error}")))
}

struct Page<'r> {
    report: &'r Report,
    round: u32,
}

impl Page<'_> {
    fn first<'l, T>(&self, most: usize, list: &'l [T]) -> &'l [T] {
        &list[..list.len().min(most >> self.round)]
    }

    fn data(&self) -> Value {
        let report = self.report;
        let cards = report.fullest_cards(MAX_CARDS);
        let findings = self.first(1024, &report.findings).iter().map(|finding| {
            let place = (finding.recording, finding.card);
            json!({
                "kind": finding.kind,
                "text": finding.text,
                "advice": finding.advice,
                "place": report.place(finding),
                "view": cards.iter().position(|&(index, it)| (index, it.card) == place),
            })
        });
        let files = self.first(4096, &report.recordings).iter();
        let files = files.map(|it| [shortened(&it.path), it.outline()]);
        let views = cards
            .iter()
            .map(|&(index, card)| self.view(index, card, cards.len()));
        json!({
            "command": report.recordings.first().map(|it| it.command()),
            "files": Value::from_iter(files.map(Vec::from)),
            "findings": Value::from_iter(findings),
            "views": Value::from_iter(views),
            "viewsLeftOut": report.cards().count() - cards.len(),
        })
    }

    fn view(&self, recording: usize, card: &CardSummary, views: usize) -> Value {
        let (summary, drawing) = (&self.report.recordings[recording].summary, &card.drawing);
        let held = peak_held_bytes(card).map(|bytes| ("Peak held", Bytes(bytes).to_string()));
        let of_moves = |title, bytes| (bytes > 0).then(|| (title, Bytes(bytes).to_string()));
        let tiles = [
            Some(("Peak live", Bytes(card.peak.live_bytes).to_string())),
            held,
            of_moves("Peak spilled", card.moves.peak_spilled_bytes),
            of_moves("Moved", card.moves.moved_bytes()),
            Some(("Live at the end", Bytes(card.end.live_bytes).to_string())),
            Some(("Card", Bytes(card.total_bytes).to_string())),
            Some(("Duration", Elapsed(summary.duration_ns).to_string())),
            Some(("Events", Count(summary.events, "").to_string())),
        ];
        let libraries = drawing.libraries.iter();
        let libraries = libraries.map(|(name, levels)| json!([shortened(name), levels]));

        let room = self.first((1 << 14) / views, &summary.drawn_marks).len();
        let stride = summary.drawn_marks.len().div_ceil(room.max(1)).max(1);
        let marks = summary.drawn_marks.iter().step_by(stride).take(room);
        let marks = marks.map(|(time_ns, label)| json!([time_ns, shortened(label)]));
        let failures = self.first(256, &card.failures).iter().map(|it| it.time_ns);

        let stacks = self.first((1 << 13) / views, &drawing.stacks);
        let last_frame = stacks.iter().flat_map(|it| &it.frames).max();
        let frames = &drawing.frames[..last_frame.map_or(0, |last| last + 1)];
        let stacks = stacks.iter().map(|it| {
            let library = shortened(&it.library);
            json!([
                library,
                it.live_bytes,
                it.own,
                it.frames,
                it.telling,
                it.grows
            ])
        });
        json!({
            "name": shortened(&self.report.name(recording, card.card)),
            "tiles": Vec::from_iter(tiles.into_iter().flatten()),
            "durationNs": summary.duration_ns,
            "peakNs": card.peak.time_ns,
            "peakBytes": card.peak.live_bytes,
            "timesNs": drawing.times_ns,
            "libraries": Value::from_iter(libraries),
            "samples": drawing.samples,
            "spilled": drawing.spilled,
            "marks": Value::from_iter(marks),
            "allMarks": summary.marks,
            "failuresNs": Value::from_iter(failures),
            "thinning": self.report.recordings[recording].thinning(),
            "stacks": Value::from_iter(stacks),
            "frames": Vec::from_iter(frames.iter().map(frame)),
            "tables": tables(card, 64 >> self.round),
        })
    }
}

/// A short name, and the rest of what is known.
fn frame(frame: &Frame) -> [String; 2] {
    let name = match (frame.file.is_empty(), frame.function.is_empty()) {
        (false, false) => format!("{frame} {}", Printable(&frame.function)),
        _ => frame.to_string(),
    };
    let source = if frame.file.is_empty() {
        &frame.module
    } else {
        &frame.file
    };
    [shortened(&name), shortened(source)]
}
