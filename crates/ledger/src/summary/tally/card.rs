//! What is followed for each card.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::line::LineTally;
use crate::Moves;
use crate::summary::MarkInterval;
use crate::summary::first_pass::FirstPass;
use crate::summary::timeline::Timeline;

/// More colours than this cannot be told apart.
const LAYERS: usize = 8;

/// A card's totals so far.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub live_bytes: u64,
    pub allocated_bytes: u64,
    pub frees: u64,
}

/// One figure of the samples.
#[derive(Default)]
pub struct Sampled {
    pub first: Option<(u64, u64)>,
    pub timeline: Timeline<1>,
}

impl Sampled {
    fn add(&mut self, time_ns: u64, bytes: u64) {
        self.first.get_or_insert((time_ns, bytes));
        self.timeline.add((time_ns, [bytes]));
    }
}

#[derive(Default)]
pub struct CardTally {
    pub lines: Vec<usize>,
    /// The lines that have changed since the last mark.
    pub changed: Vec<usize>,
    /// Each with the line that rose most in it.
    pub intervals: Vec<(usize, MarkInterval)>,
    pub work: Activity,
    /// How many times a new peak has been reached.
    pub peaks: u64,
    pub peak_bytes: u64,
    pub peak_ns: u64,
    pub peak_held_bytes: Option<u64>,
    pub layers: Vec<String>,
    pub timeline: Timeline<LAYERS>,
    pub samples: Timeline<2>,
    pub spilled: Timeline<1>,
    pub moves: Moves,
    pub context: Sampled,
    pub unexplained: Sampled,
    levels: [u64; LAYERS],
    /// The last two different lines to have a block freed, latest first, each with that block's site.
    last_freed: [Option<(usize, usize)>; 2],
}

impl CardTally {
    pub fn new(points: usize) -> Self {
        Self {
            timeline: Timeline::new(points - points / 5),
            samples: Timeline::new(points / 5),
            spilled: Timeline::new(points / 10),
            ..Self::default()
        }
    }

    /// Gives each of the libraries that allocate most a layer, and the rest one between them.
    pub fn assign_layers(&mut self, first_pass: &FirstPass, tallies: &mut [LineTally]) {
        let library = |line: usize| first_pass.stack(line).library.as_str();
        let mut totals: HashMap<&str, u64> = HashMap::default();
        for &line in &self.lines {
            let total = totals.entry(library(line)).or_default();
            *total = total.saturating_add(first_pass.lines[line].allocated_bytes);
        }
        let mut names: Vec<_> = totals.keys().copied().collect();
        names.sort_by_key(|name| (Reverse(totals[name]), *name));
        let too_many = names.len() > LAYERS;
        names.truncate(LAYERS - usize::from(too_many));
        // The busiest goes on top, where its ups and downs do not shake the others.
        names.reverse();
        if too_many {
            names.insert(0, "other");
        }
        for &line in &self.lines {
            let layer = names.iter().position(|&it| it == library(line));
            tallies[line].layer = layer.unwrap_or(0);
        }
        self.layers = names.into_iter().map(str::to_owned).collect();
    }

    pub fn allocate(&mut self, time_ns: u64, number: usize, line: &mut LineTally, bytes: u64) {
        self.work.live_bytes += bytes;
        self.work.allocated_bytes = self.work.allocated_bytes.saturating_add(bytes);
        if self.work.live_bytes > self.peak_bytes {
            (self.peak_bytes, self.peak_ns) = (self.work.live_bytes, time_ns);
            self.peaks += 1;
        }
        self.levels[line.layer] += bytes;
        self.note_change(time_ns, number, line);
    }

    pub fn free(
        &mut self,
        time_ns: u64,
        (number, card_site): (usize, usize),
        line: &mut LineTally,
        bytes: u64,
    ) {
        self.work.live_bytes -= bytes;
        self.work.frees += 1;
        if self.last_freed[0].is_some_and(|it| it.0 != number) {
            self.last_freed[1] = self.last_freed[0];
        }
        self.last_freed[0] = Some((number, card_site));
        self.levels[line.layer] -= bytes;
        self.note_change(time_ns, number, line);
    }

    fn note_change(&mut self, time_ns: u64, number: usize, line: &mut LineTally) {
        self.timeline.add((time_ns, self.levels));
        if !std::mem::replace(&mut line.changed, true) {
            self.changed.push(number);
        }
    }

    pub fn last_freed_other_than(&self, line: usize) -> Option<(usize, usize)> {
        self.last_freed
            .into_iter()
            .flatten()
            .find(|it| it.0 != line)
    }

    pub fn sample(&mut self, time_ns: u64, held_bytes: u64, driver_bytes: Option<u64>) {
        self.peak_held_bytes = self.peak_held_bytes.max(Some(held_bytes));
        (self.samples).add((time_ns, [held_bytes, driver_bytes.unwrap_or(0)]));
    }

    pub fn sample_outside(
        &mut self,
        time_ns: u64,
        held_bytes: u64,
        context_bytes: u64,
        driver_bytes: Option<u64>,
    ) {
        // A sample from before the context was measured would make its creation look like growth.
        if context_bytes > 0 {
            self.context.add(time_ns, context_bytes);
        }
        if let Some(driver_bytes) = driver_bytes {
            let explained_bytes = held_bytes.saturating_add(context_bytes);
            (self.unexplained).add(time_ns, driver_bytes.saturating_sub(explained_bytes));
        }
    }
}
