//! Deciding whether a line grows. A leak, a set-up loop and a cache that warms up all rise at first:
//! they differ in what else the program does meanwhile, and in what it does afterwards.

use super::calls::Calls;
use super::names::{is_internal, is_work_space};
use super::stack_growth::{GrowingStacks, StackCheck};
use super::tally::{LineTally, LoopCounter, Tally};
use super::trend::{LEVELS, keeps_rising};
use super::{Growth, Step};
use crate::recording::Stack;

/// Less is not worth a finding.
pub const NOTABLE_BYTES: u64 = 1 << 20;
const SECOND_NS: u64 = 1_000_000_000;

/// One line, and what both passes know of it.
pub struct GrowthCheck<'t> {
    tally: &'t Tally<'t>,
    number: usize,
    line: &'t LineTally,
    calls: &'t Calls,
    stack: &'t Stack,
}

impl<'t> GrowthCheck<'t> {
    pub fn new(tally: &'t Tally, number: usize) -> Self {
        Self {
            tally,
            number,
            line: &tally.lines[number],
            calls: tally.first_pass.lines[number].pattern.calls(),
            stack: tally.first_pass.stack(number),
        }
    }

    /// The line's growth, by its stacks where they say more.
    pub fn growing(&self) -> Vec<GrowingStacks> {
        if is_work_space(self.stack.purpose.as_deref()) {
            return Vec::new();
        }
        let first_pass = self.tally.first_pass;
        let mut stacks = StackCheck::new(self.tally, self.number).growing();
        let Some(growth) = self.growth() else {
            return stacks;
        };
        let named = stacks.iter().filter(|it| it.growth.inner.is_some());
        if named.map(|it| it.growth.grown_bytes).sum::<u64>() < growth.grown_bytes / 2 {
            let card_sites = first_pass.lines[self.number].card_sites.iter();
            let sites = card_sites
                .map(|&it| first_pass.card_sites[it].site)
                .collect();
            return vec![GrowingStacks { growth, sites }];
        }
        if growth.step == Step::Mark {
            for it in stacks.iter_mut().map(|it| &mut it.growth) {
                (it.mark, it.step, it.steps) = (growth.mark.clone(), growth.step, growth.steps);
                it.step_bytes = it.grown_bytes / it.steps;
            }
        }
        stacks
    }

    /// That of the line as a whole. It needs every call and mark.
    fn growth(&self) -> Option<Growth> {
        if self.tally.first_pass.thinning.is_some() {
            return None;
        }
        (self.between_marks())
            .or_else(|| self.over_calls())
            .filter(|it| !self.is_enlarged_and_then_freed(it))
            .or_else(|| self.before_the_failure())
            .filter(|it| it.grown_bytes >= NOTABLE_BYTES)
    }

    /// Whether it only replaced its arrays by larger ones, and let go of them, as a KV cache does.
    fn is_enlarged_and_then_freed(&self, growth: &Growth) -> bool {
        let [middle, last] = self.line.blocks_at_calls;
        self.calls.count >= 4
            && last <= middle
            && self.line.at_end().bytes < growth.grown_bytes / 2
            && self.tally.first_pass.fatal_line().is_none()
    }

    fn between_marks(&self) -> Option<Growth> {
        let series = self.tally.series?;
        let (levels, steps) = (&self.line.at_series, series.count - 1);
        keeps_rising(levels).then(|| Growth {
            mark: Some(series.first_label.clone()),
            step: Step::Mark,
            ..self.grown(steps, rate(levels, steps), levels)
        })
    }

    fn grown(&self, steps: u64, step_bytes: u64, levels: &[u64]) -> Growth {
        Growth {
            origin: self.tally.first_pass.origin(self.number),
            inner: None,
            mark: None,
            step: Step::Call,
            steps,
            step_bytes,
            grown_bytes: levels[levels.len() - 1].saturating_sub(levels[0]),
        }
    }

    fn over_calls(&self) -> Option<Growth> {
        let mut levels = self.line.floors.clone();
        let intervals = self.calls.count.checked_sub(1).filter(|&it| it > 0)?;
        let never_freed = self.line.live.bytes > *levels.last()?;
        // With few calls each one counts, and what the last one kept shows only at the end.
        let with_end = never_freed && self.calls.count < LEVELS && self.line.failures.is_none();
        levels.extend(with_end.then_some(self.line.live.bytes));
        let steps = intervals + u64::from(with_end);

        // The user cannot be keeping a library's internal blocks on purpose, so less evidence is needed.
        let internal =
            is_internal(&self.stack.library) && self.line.live.bytes >= *self.line.floors.last()?;
        let repeats = steps >= 3 && (self.has_work_between() || self.is_slow());
        let counter = self.line.counter;
        let lasts = self.ends_with_the_program()
            || counter.is_some_and(|counter| {
                let other = self.tally.first_pass.stack(counter.line).library != self.stack.library;
                (internal && other) || self.is_a_by_product()
            });
        let grows = (internal || repeats)
            && lasts
            && keeps_rising(&levels)
            && !counter.is_some_and(|counter| self.is_outlived_by(counter));
        // The end may have come in the middle of a call, so it does not count towards the rate.
        grows.then(|| self.grown(steps, rate(&self.line.floors, intervals), &levels))
    }

    /// A set-up loop only allocates. A loop that works also frees.
    fn has_work_between(&self) -> bool {
        let [first, last] = self.line.work;
        (last.frees - first.frees) * 2 >= self.calls.count - 1
    }

    /// A loop that works on existing buffers frees nothing, but it takes longer than a set-up loop.
    fn is_slow(&self) -> bool {
        let span_ns = self.calls.last.time_ns - self.calls.first.time_ns;
        self.calls.count >= 10 && span_ns >= 10 * SECOND_NS
    }

    /// Whether the program kept very little of what it allocated meanwhile, as no set-up loop does.
    fn is_a_by_product(&self) -> bool {
        let [first, last] = self.line.work;
        let kept_bytes = last.live_bytes.saturating_sub(first.live_bytes);
        self.calls.count >= 8 && kept_bytes < (last.allocated_bytes - first.allocated_bytes) / 20
    }

    /// Whether little followed its last call, in requests and in time.
    fn ends_with_the_program(&self) -> bool {
        let (first, last, end) = (self.calls.first, self.calls.last, self.tally.first_pass.end);
        let (intervals, span_ns) = (self.calls.count - 1, last.time_ns - first.time_ns);
        let period = (last.clock - first.clock).div_ceil(intervals);
        let slack_ns = (span_ns / intervals).saturating_mul(3).max(span_ns / 4);
        let failed = self.tally.first_pass.fatal_line().is_some();
        end.clock - last.clock <= 2 * period
            && (failed || end.time_ns - last.time_ns <= slack_ns.max(SECOND_NS))
    }

    /// Whether the loop kept iterating after this line's last call, as it does once a cache is warm.
    fn is_outlived_by(&self, counter: LoopCounter) -> bool {
        let theirs = GrowthCheck::new(self.tally, counter.line).calls;
        let comes_first = u64::from(theirs.first.clock < self.calls.first.clock);
        let failed = u64::from(self.tally.first_pass.fatal_line().is_some());
        let spare_rounds = failed + self.calls.count / 16;
        let goes_on = |then: u64, in_all: u64| {
            let each_round = then.div_ceil(self.calls.count - 1 + comes_first);
            in_all.saturating_sub(then) + comes_first > each_round * (1 + spare_rounds)
        };
        // A line that runs the whole loop is called once, so only its stacks count the rounds.
        let stack = &self.tally.first_pass.card_sites[counter.card_site];
        let runs_the_loop = theirs.count < self.calls.count / 2;
        goes_on(counter.calls, theirs.count)
            || (runs_the_loop && goes_on(counter.requests, stack.requests))
    }

    /// What it kept between the failing line's last good call and the next. One call is enough here:
    /// the next may have failed before it got this far.
    fn before_the_failure(&self) -> Option<Growth> {
        let first_pass = self.tally.first_pass;
        let (fatal, [good, bad]) = (first_pass.fatal_line()?, first_pass.failure_onset()?);
        let rise = |line: &LineTally| line.at_onset[1].saturating_sub(line.at_onset[0]);
        let kept_bytes = match self.calls.count {
            1 => rise(self.line),
            // An array that is merely larger this time was not kept.
            _ => rise(self.line).min(self.line.last_rise_bytes),
        };
        let same_card = first_pass.lines[fatal].card == first_pass.lines[self.number].card;
        // Where the failing line keeps its own arrays too, the program is still setting up.
        let unwanted = is_internal(&self.stack.library)
            || (rise(&self.tally.lines[fatal]) == 0 && self.calls.count > 1);
        let matters = kept_bytes >= bad.bytes.saturating_sub(good.bytes) / 4;
        (same_card && unwanted && matters).then(|| self.grown(1, kept_bytes, &[0, kept_bytes]))
    }
}

/// The rise for each of `steps`, which `levels` span evenly. The first level is left out if it can be.
fn rate(levels: &[u64], steps: u64) -> u64 {
    let (windows, skipped) = (levels.len() - 1, usize::from(levels.len() > 2));
    let rise_bytes = levels[windows].saturating_sub(levels[skipped]);
    // The first level of a window is that of the first step inside it.
    let counted = steps - (skipped as u64 * steps).div_ceil(windows.max(1) as u64);
    rise_bytes / counted.max(1)
}
