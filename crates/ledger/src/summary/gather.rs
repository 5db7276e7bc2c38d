//! From the tallies to the summary.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::growth::GrowthCheck;
use super::stack_growth::GrowingStacks;
use super::tally::{Amount, CardTally, Sampled, Tally};
use super::trend::{LEVELS, keeps_rising};
use super::{
    CardSummary, Churn, Drawing, Failures, LiveLine, LiveSet, Outside, PeakStack, Role, Summary,
};
use crate::account::Origin;

const LISTED_LINES: usize = 200;
const DRAWN_STACKS: usize = 2000;
/// Lists and stacks hold copies of names, so all cards together have limits too.
const ALL_LISTED_LINES: usize = 16 * LISTED_LINES;
const ALL_STACKS_BYTES: usize = 16 << 20;
/// A line churns if it allocates its own peak this many times over.
const TURNOVER: u64 = 8;
/// The driver's figure moves by a few pages by itself.
const OUTSIDE_BYTES: u64 = 16 << 20;

pub fn summary(mut tally: Tally) -> Summary {
    let first_pass = tally.first_pass;
    let cards = std::mem::take(&mut tally.cards).into_iter().enumerate();
    let cards = cards.map(|(number, card)| gather(&tally, number, card));
    Summary {
        process: first_pass.header.process.clone(),
        began_unix_ns: first_pass.header.began_unix_ns,
        duration_ns: first_pass.end.time_ns,
        cut_off: first_pass.cut_off,
        exit_status: first_pass.exit_status,
        events: first_pass.end.event - first_pass.marks.count,
        thinned: first_pass.thinning,
        marks: first_pass.marks.count,
        cards: cards.collect(),
        drawn_marks: tally.marks.drawn,
    }
}

fn gather(tally: &Tally, number: usize, card: CardTally) -> CardSummary {
    let first_pass = tally.first_pass;
    let lines = Lines {
        tally,
        numbers: &card.lines,
    };
    let card_sites = (first_pass.card_sites.iter().zip(&tally.card_sites))
        .filter(|(card_site, _)| first_pass.lines[card_site.line].card == number)
        .map(|(card_site, counted)| (card_site, counted.at_peak(card.peaks)));
    let (mut at_peak, mut stacks) = (HashMap::<usize, Amount>::default(), Vec::new());
    for (card_site, amount) in card_sites.filter(|(_, amount)| amount.bytes > 0) {
        let sum = at_peak.entry(card_site.line).or_default();
        (sum.bytes, sum.blocks) = (sum.bytes + amount.bytes, sum.blocks + amount.blocks);
        stacks.push((card_site.site, amount.bytes));
    }

    let points = card.timeline.into_points();
    let column = |layer: usize| points.iter().map(|point| point.1[layer]).collect();
    let layers = card.layers.into_iter().enumerate();
    let mut drawing = Drawing {
        times_ns: points.iter().map(|point| point.0).collect(),
        libraries: layers.map(|(layer, name)| (name, column(layer))).collect(),
        samples: card.samples.into_points(),
        spilled: card.spilled.into_points(),
        ..Drawing::default()
    };
    let peak_roles = roles(tally, &stacks);
    let growing = lines.growing();
    draw_stacks(tally, stacks, &growing, &mut drawing);

    let end_ns = tally.exit_ns.unwrap_or(first_pass.end.time_ns);
    let parts = [("unexplained", card.unexplained), ("context", card.context)];
    let outside = parts
        .into_iter()
        .filter_map(|(part, it)| outside(part, it, end_ns));
    CardSummary {
        card: first_pass.cards[number].card,
        uuid: first_pass.cards[number].uuid.clone(),
        total_bytes: first_pass.cards[number].total_bytes,
        peak: lines.live_set(card.peak_ns, |it| {
            at_peak.get(&it).copied().unwrap_or_default()
        }),
        peak_roles,
        peak_held_bytes: card.peak_held_bytes,
        moves: card.moves,
        growth: growing.into_iter().map(|it| it.growth).collect(),
        between_marks: card.intervals.into_iter().map(|it| it.1).collect(),
        end: lines.live_set(end_ns, |it| tally.lines[it].at_end()),
        never_freed_bytes: card.work.live_bytes,
        churn: lines.churn(),
        failures: lines.failures(),
        outside: outside.collect(),
        drawing,
    }
}

/// One card's lines.
struct Lines<'t> {
    tally: &'t Tally<'t>,
    numbers: &'t [usize],
}

impl Lines<'_> {
    /// The lines for which `key` gives a value, largest first.
    fn largest<W: Ord>(
        &self,
        key: impl Fn(usize) -> Option<W>,
    ) -> impl Iterator<Item = (usize, Origin)> {
        let keyed = self
            .numbers
            .iter()
            .filter_map(|&it| Some((Reverse(key(it)?), it)));
        let mut keyed: Vec<_> = keyed.collect();
        keyed.sort();
        let first_pass = self.tally.first_pass;
        (keyed.into_iter().take(self.most())).map(|(_, it)| (it, first_pass.origin(it)))
    }

    fn most(&self) -> usize {
        LISTED_LINES.min(ALL_LISTED_LINES / self.tally.first_pass.cards.len())
    }

    fn live_set(&self, time_ns: u64, amount: impl Fn(usize) -> Amount) -> LiveSet {
        let sites = self.largest(|it| Some(amount(it).bytes).filter(|&bytes| bytes > 0));
        let sites = sites.map(|(it, origin)| LiveLine {
            origin,
            live_bytes: amount(it).bytes,
            blocks: amount(it).blocks,
        });
        LiveSet {
            time_ns,
            live_bytes: self.numbers.iter().map(|&it| amount(it).bytes).sum(),
            sites: sites.collect(),
        }
    }

    fn growing(&self) -> Vec<GrowingStacks> {
        let of_line = |it| GrowthCheck::new(self.tally, it).growing();
        let lines = self.largest(|it| of_line(it).iter().map(|it| it.growth.grown_bytes).max());
        let mut growing: Vec<_> = lines.flat_map(|(it, _)| of_line(it)).collect();
        growing.sort_by_key(|it| Reverse(it.growth.grown_bytes));
        growing.truncate(self.most());
        growing
    }

    fn churn(&self) -> Vec<Churn> {
        let lines = &self.tally.lines;
        let churning = self.largest(|it| {
            let (large, peak_bytes) = (lines[it].large, lines[it].peak_bytes);
            (large.blocks > 0 && large.bytes / TURNOVER >= peak_bytes).then_some(large.bytes)
        });
        let churn = churning.map(|(it, origin)| Churn {
            origin,
            blocks: lines[it].large.blocks,
            allocated_bytes: lines[it].large.bytes,
            largest_bytes: lines[it].largest_bytes,
            peak_live_bytes: lines[it].peak_bytes,
        });
        churn.collect()
    }

    /// A failure that ended the program comes first.
    fn failures(&self) -> Vec<Failures> {
        let (lines, fatal) = (&self.tally.lines, self.tally.first_pass.fatal_line());
        let failed =
            self.largest(|it| Some((Some(it) == fatal, lines[it].failures.as_ref()?.asked_bytes)));
        let failures = failed.map(|(it, origin)| Failures {
            origin,
            recovered: Some(it) != fatal,
            ..*lines[it].failures.clone().unwrap_or_default()
        });
        failures.collect()
    }
}

fn roles(tally: &Tally, stacks: &[(u32, u64)]) -> BTreeMap<Role, u64> {
    let (first_pass, mut roles) = (tally.first_pass, BTreeMap::new());
    for (site, bytes) in stacks {
        let role = first_pass.frames.role(&first_pass.sites[site].stack);
        *roles.entry(role).or_default() += bytes;
    }
    if roles.keys().all(|&it| it == Role::Other) {
        roles.clear();
    }
    roles
}

fn draw_stacks(
    tally: &Tally,
    mut stacks: Vec<(u32, u64)>,
    growing: &[GrowingStacks],
    drawing: &mut Drawing,
) {
    let growing: HashSet<_> = growing.iter().flat_map(|it| &it.sites).collect();
    let first_pass = tally.first_pass;
    stacks.sort_by_key(|&(_, bytes)| Reverse(bytes));
    let (mut numbers, mut used_bytes) = (HashMap::default(), 0);
    for (site, live_bytes) in stacks.into_iter().take(DRAWN_STACKS) {
        let stack = &first_pass.sites[&site].stack;
        used_bytes += stack.library.len() + stack.frames.len() * size_of::<usize>();
        if used_bytes > ALL_STACKS_BYTES / first_pass.cards.len() {
            break;
        }
        let frames = stack.frames.iter().map(|&frame| {
            *numbers.entry(frame).or_insert_with(|| {
                let frame = first_pass.frames.get(frame);
                used_bytes += frame.function.len() + frame.file.len() + frame.module.len();
                drawing.frames.push(frame.clone());
                drawing.frames.len() - 1
            })
        });
        let frames = frames.collect();
        drawing.stacks.push(PeakStack {
            library: stack.library.clone(),
            frames,
            own: stack.own,
            telling: (first_pass.frames.telling(stack).map(|it| numbers[&it])).collect(),
            grows: growing.contains(&site),
            live_bytes,
        });
    }
}

fn outside(part: &'static str, sampled: Sampled, end_ns: u64) -> Option<Outside> {
    let (first_ns, first_bytes) = sampled.first?;
    let points = sampled.timeline.into_points();
    let grown_bytes = points.last()?.1[0].checked_sub(first_bytes)?;
    // Samples are taken only while something changes, so they are read off at even times.
    let steps = (LEVELS - 1).min(points.len() as u64 - 1).max(1);
    let level = |step| {
        let time_ns = end_ns - end_ns.saturating_sub(first_ns) / steps * (steps - step);
        let known = points.partition_point(|point| point.0 <= time_ns);
        points[..known]
            .last()
            .map_or(first_bytes, |point| point.1[0])
    };
    let levels: Vec<_> = (0..=steps).map(level).collect();
    (grown_bytes >= OUTSIDE_BYTES).then(|| Outside {
        part,
        grown_bytes,
        steady: steps >= 3 && keeps_rising(&levels),
    })
}
