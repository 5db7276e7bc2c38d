//! Summaries in sentences, the most important first.

use std::cmp::Reverse;

use ebbtide_settings::{Bytes, Quoted};
use foldhash::HashMap;
use serde::Serialize;

use super::growth::NOTABLE_BYTES;
use super::names::{is_internal, is_work_space};
use super::{CardSummary, Churn, Failures, Growth, LiveLine, LiveSet, Outside, Step, Summary};
use crate::account::Origin;
use crate::{Count, Elapsed, Frame, Moves, Printable, Site};

const GROWTH_FINDINGS: usize = 5;
const CHURN_FINDINGS: usize = 3;
const NVIDIA_FORTRAN: [&str; 4] = ["Fortran", "libcudafor", "libaccdevice", "libacchost"];

/// What a finding is about. Findings come in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A line keeps more at each call or mark.
    Growth,
    /// Memory outside all allocation calls keeps rising.
    GrowthOutside,
    /// A request that found no room ended the program's work.
    Failure,
    /// Live memory went to the host.
    Spill,
    /// The most that was live.
    Peak,
    /// The largest rise from one mark to the next, where nothing keeps growing.
    BetweenMarks,
    /// What was live at the end.
    Survivors,
    /// The part of that which libraries keep on purpose.
    WorkSpace,
    /// A line allocates and frees large blocks over and over.
    Churn,
    /// Requests found no room, and the program went on.
    Recovered,
    /// Pages were compacted, and none spilled.
    Compaction,
    /// Memory outside all allocation calls rose, and then levelled off.
    Outside,
}

/// One thing worth knowing.
#[derive(Debug, Serialize)]
pub struct Finding {
    /// What it is about.
    pub kind: Kind,
    /// What happened, with users' text made safe for a terminal.
    pub text: String,
    /// What to do about it.
    pub advice: Option<String>,
    /// The index of its summary.
    pub recording: usize,
    /// The card's ordinal in that process.
    pub card: u32,
    /// How many other cards or processes have the same finding, no larger.
    pub others: u64,
    /// The line that it is about, or the largest.
    pub site: Option<Origin>,
    /// For growth, as in [`Growth::inner`].
    pub inner: Option<Frame>,
    /// Its main figure.
    pub size_bytes: u64,
    /// For growth, that of each call or step.
    pub step_bytes: Option<u64>,
}

/// What the summaries show. Ranks do the same work, so what several have in common is said once.
pub fn findings<'s>(summaries: impl IntoIterator<Item = &'s Summary>) -> Vec<Finding> {
    let mut all = Vec::new();
    for (recording, summary) in summaries.into_iter().enumerate() {
        for card in &summary.cards {
            all.extend(of_card(card, summary.cut_off).map(|finding| Finding {
                recording,
                card: card.card,
                ..finding
            }));
        }
    }
    all.sort_by_key(|it| (it.kind, Reverse(it.size_bytes)));
    let (mut distinct, mut places) = (Vec::<Finding>::new(), HashMap::default());
    for finding in all {
        // With no line to tell them apart, findings differ by their advice.
        let advice = finding.advice.clone().filter(|_| finding.site.is_none());
        let key = (
            finding.kind,
            finding.site.clone(),
            finding.inner.clone(),
            advice,
        );
        let place = *places.entry(key).or_insert(distinct.len());
        match distinct.get_mut(place) {
            Some(first) => first.others += 1,
            None => distinct.push(finding),
        }
    }
    distinct
}

fn of_card(card: &CardSummary, cut_off: bool) -> impl Iterator<Item = Finding> {
    (card.growth.iter().take(GROWTH_FINDINGS).map(growth))
        .chain(card.outside.iter().map(outside))
        .chain(fatal_failure(card))
        .chain(recovered_failures(card))
        .chain(moves(&card.moves))
        .chain(peak(&card.peak))
        .chain(between_marks(card))
        .chain(survivors(&card.end, cut_off).into_iter().flatten())
        .chain(card.churn.iter().take(CHURN_FINDINGS).map(churn))
}

/// A finding whose recording and card are still to be filled in.
fn finding(kind: Kind, site: Option<&Origin>, size_bytes: u64, text: String) -> Finding {
    Finding {
        kind,
        text: match text.strip_prefix("the ") {
            Some(rest) => format!("The {rest}"),
            None => text,
        },
        advice: None,
        recording: 0,
        card: 0,
        others: 0,
        site: site.cloned(),
        inner: None,
        size_bytes,
        step_bytes: None,
    }
}

fn growth(growth: &Growth) -> Finding {
    let (mut who, step) = (who(&growth.origin), Bytes(growth.step_bytes));
    if let Some(inner) = &growth.inner {
        who += &format!(", in {} ({inner}),", Printable(&inner.function));
    }
    let (grown, count) = (Bytes(growth.grown_bytes), growth.count());
    let text = match (growth.step, growth.steps) {
        (Step::Mark, _) => format!(
            "{who} grows by {step} from each mark like {} to the next: {grown} over {count}.",
            Quoted(growth.mark.as_deref().unwrap_or_default())
        ),
        (Step::Call, 1) => format!(
            "{who} grows by {step} for each call: one call kept that much, and the next ran out \
             of memory."
        ),
        (Step::Call, _) => format!("{who} grows by {step} for each call: {grown} over {count}."),
        (Step::Block, _) => {
            format!("{who} grows steadily: {grown} has piled up, in {count} of {step} on average.")
        }
        (Step::Minute, _) => format!("{who} grows by {step} a minute: {grown} over {count}."),
    };
    let library = &growth.origin.library;
    let advice = if NVIDIA_FORTRAN.iter().any(|it| library.contains(it)) {
        "NVIDIA's Fortran runtime may keep deallocated blocks for reuse. Try \
         NVCOMPILER_ACC_MEM_MANAGE=0, which is unconfirmed."
    } else if is_internal(library) {
        "Look for a handle or plan that this line creates and nothing destroys, or for a \
         setting that stops the library from keeping freed blocks."
    } else if library == Site::PROGRAM {
        "Free what this line allocates before it is called again, or allocate it once."
    } else if growth.inner.is_some() {
        "A hook, a callback or a list keeps what that inner line makes, or a view of it. \
         `ebbtide why` on the running program names it."
    } else {
        "Something keeps what this line makes. `ebbtide why` on the running program names it."
    };
    Finding {
        advice: Some(advice.into()),
        inner: growth.inner.clone(),
        step_bytes: Some(step.0),
        ..finding(Kind::Growth, Some(&growth.origin), grown.0, text)
    }
}

fn outside(outside: &Outside) -> Finding {
    let (name, advice) = match outside.part {
        "context" => (
            "The context",
            "The driver takes this for the process itself, as when modules are loaded.",
        ),
        _ => (
            "Unexplained memory",
            "The driver takes such memory for graphs, streams, kernels' stacks and managed memory.",
        ),
    };
    let (kind, end) = match outside.steady {
        true => (Kind::GrowthOutside, ", and was still rising at the end"),
        false => (Kind::Outside, ""),
    };
    let grown = Bytes(outside.grown_bytes);
    let text = format!("{name} rose by {grown}, outside all allocation calls{end}.");
    Finding {
        advice: Some(advice.into()),
        ..finding(kind, None, grown.0, text)
    }
}

fn asked(failures: &Failures) -> String {
    match failures.asked_bytes {
        0 => format!("{} asked for memory", who(&failures.origin)),
        bytes => format!("{} asked for {}", who(&failures.origin), Bytes(bytes)),
    }
}

fn fatal_failure(card: &CardSummary) -> Option<Finding> {
    let it = card.failures.iter().find(|it| !it.recovered)?;
    let text = format!(
        "Out of memory after {}: {}, with {} live on a card of {}.",
        Elapsed(it.time_ns),
        asked(it),
        Bytes(it.live_bytes),
        Bytes(card.total_bytes)
    );
    let site = Some(&it.origin);
    Some(finding(Kind::Failure, site, it.asked_bytes, text))
}

fn recovered_failures(card: &CardSummary) -> Option<Finding> {
    let recovered = card.failures.iter().filter(|it| it.recovered);
    let first = recovered.clone().next()?;
    let count = Count(recovered.map(|it| it.count).sum(), "request");
    let (asked, site) = (asked(first), Some(&first.origin));
    let text = format!("{count} found no room, and the program went on: {asked}.");
    Some(finding(Kind::Recovered, site, first.asked_bytes, text))
}

fn moves(moves: &Moves) -> Option<Finding> {
    let (kind, size_bytes) = match moves.has_spilled() {
        true => (Kind::Spill, moves.peak_spilled_bytes),
        false => (Kind::Compaction, moves.compacted_bytes),
    };
    (moves.has_moved()).then(|| finding(kind, None, size_bytes, moves.to_string()))
}

fn peak(peak: &LiveSet) -> Option<Finding> {
    let (largest, live) = (peak.sites.first()?, Bytes(peak.live_bytes));
    let (time, part) = (Elapsed(peak.time_ns), part(largest, live.0));
    let text = format!("The peak was {live} live, after {time}. {part}");
    Some(finding(Kind::Peak, Some(&largest.origin), live.0, text))
}

fn between_marks(card: &CardSummary) -> Option<Finding> {
    let interval = card.between_marks.first()?;
    let most = interval.sites.first()?;
    let text = format!(
        "The largest rise between marks was from {} to {}, where {} added {}.",
        Quoted(&interval.from),
        Quoted(&interval.to),
        who(&most.origin),
        Bytes(most.grown_bytes)
    );
    let site = Some(&most.origin);
    (card.growth.is_empty() && most.grown_bytes >= NOTABLE_BYTES)
        .then(|| finding(Kind::BetweenMarks, site, most.grown_bytes, text))
}

fn survivors(end: &LiveSet, cut_off: bool) -> [Option<Finding>; 2] {
    let when = match cut_off {
        true => "where the recording stops",
        false => "at the program's exit",
    };
    let (work_space, others): (Vec<_>, Vec<_>) =
        (end.sites.iter()).partition(|it| is_work_space(it.origin.purpose.as_deref()));
    let kept = Bytes(work_space.iter().map(|it| it.live_bytes).sum());
    let others = others.first().map(|largest| {
        let rest = Bytes(end.live_bytes - kept.0);
        let text = format!("{rest} was still live {when}. {}", part(largest, rest.0));
        finding(Kind::Survivors, Some(&largest.origin), rest.0, text)
    });
    let work_space = work_space.first().map(|largest| {
        let purpose = Printable(largest.origin.purpose.as_deref().unwrap_or_default());
        let text = format!("{kept} that was live {when} is {purpose}, which is kept for reuse.");
        finding(Kind::WorkSpace, Some(&largest.origin), kept.0, text)
    });
    [others, work_space]
}

fn churn(it: &Churn) -> Finding {
    let text = format!(
        "{} churns through {} in {} of up to {}, with at most {} live at once.",
        who(&it.origin),
        Bytes(it.allocated_bytes),
        Count(it.blocks, "temporary block"),
        Bytes(it.largest_bytes),
        Bytes(it.peak_live_bytes)
    );
    Finding {
        advice: Some("Reusing a buffer would save those allocations.".into()),
        ..finding(Kind::Churn, Some(&it.origin), it.allocated_bytes, text)
    }
}

/// Who allocated, inside a sentence: `cuBLAS at solve.f90:15`, `the program at main.c:9`.
fn who(origin: &Origin) -> String {
    let purpose = (origin.purpose.as_ref()).map(|it| format!(" ({})", Printable(it)));
    match (origin.library.as_str(), purpose.unwrap_or_default()) {
        (Site::PROGRAM, purpose) => format!("the {origin}{purpose}"),
        (_, purpose) => format!("{origin}{purpose}"),
    }
}

fn part(share: &LiveLine, whole_bytes: u64) -> String {
    let (who, blocks) = (who(&share.origin), Count(share.blocks, "block"));
    if share.live_bytes == whole_bytes {
        format!("All of it is from {who}, in {blocks}.")
    } else {
        let bytes = Bytes(share.live_bytes);
        format!("The largest part is from {who}: {bytes} in {blocks}.")
    }
}
