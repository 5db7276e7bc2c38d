//! Growth of the whole stacks that share one line.

use std::collections::BTreeMap;

use super::growth::NOTABLE_BYTES;
use super::tally::{Amount, Tally};
use super::trend::keeps_rising;
use super::{Growth, Step};

/// More than a model has layers, so a stack that allocates this often is in a loop over steps.
const LOOP_REQUESTS: u64 = 128;
/// A model's pass has more such stacks than this. Loading one, or a backward pass, has fewer.
const LOOP_STACKS: usize = 8;
const MINUTE_NS: u64 = 60_000_000_000;

/// The stacks of a line that grow, and have the same innermost frame.
pub struct GrowingStacks {
    pub growth: Growth,
    /// Their sites.
    pub sites: Vec<u32>,
}

/// One line, and its stacks.
pub struct StackCheck<'t> {
    tally: &'t Tally<'t>,
    line: usize,
}

impl<'t> StackCheck<'t> {
    pub fn new(tally: &'t Tally, line: usize) -> Self {
        Self { tally, line }
    }

    pub fn growing(&self) -> Vec<GrowingStacks> {
        let first_pass = self.tally.first_pass;
        let runs_a_loop = self.runs_a_model_in_a_loop() || self.lasts_through_a_long_run();
        let (mut groups, mut others) = (BTreeMap::<_, (Amount, Vec<u32>)>::new(), Vec::new());
        let add = |(sum, sites): &mut (Amount, Vec<u32>), amount, site| {
            *sum = [*sum, amount].into_iter().sum();
            sites.push(site);
        };
        for &number in &first_pass.lines[self.line].card_sites {
            let Some(ages) = &self.tally.card_sites[number].ages else {
                continue;
            };
            let (site, left) = (first_pass.card_sites[number].site, ages.left_behind());
            let inner = (first_pass.frames.telling(&first_pass.sites[&site].stack)).next();
            if ages.leaks() && (runs_a_loop || self.is_a_by_product(number, left.bytes)) {
                add(groups.entry((inner, Step::Block)).or_default(), left, site);
            } else if let Some(bytes) = self.enlarged_bytes(ages.highest()) {
                let amount = Amount { bytes, blocks: 0 };
                add(
                    groups.entry((inner, Step::Minute)).or_default(),
                    amount,
                    site,
                );
            } else if inner.is_some() && left.bytes > 0 {
                others.push((inner, left, site));
            }
        }
        // The same layer leaks under other callers too, as in evaluations that are too few to show it.
        for (inner, left, site) in others {
            (groups.entry((inner, Step::Block))).and_modify(|group| add(group, left, site));
        }
        groups.retain(|_, (sum, _)| sum.bytes >= NOTABLE_BYTES);
        let groups = groups.into_iter().map(|((inner, step), (sum, sites))| {
            let steps = match step {
                Step::Minute => self.span_ns().div_ceil(MINUTE_NS),
                _ => sum.blocks,
            };
            let growth = Growth {
                origin: first_pass.origin(self.line),
                inner: inner.map(|it| first_pass.frames.get(it).clone()),
                mark: None,
                step,
                steps,
                step_bytes: sum.bytes / steps.max(1),
                grown_bytes: sum.bytes,
            };
            GrowingStacks { growth, sites }
        });
        groups.collect()
    }

    /// An array that is replaced by a larger one again and again is always young. Its line's calls
    /// show that, but a thinned recording does not have them all.
    fn enlarged_bytes(&self, highest: &[u64]) -> Option<u64> {
        let bytes = highest.last()?.checked_sub(highest[0])?;
        let grows = self.lasts_through_a_long_run()
            && keeps_rising(highest)
            && self.tally.lines[self.line].at_end().bytes >= bytes / 2;
        grows.then_some(bytes)
    }

    fn span_ns(&self) -> u64 {
        let line = &self.tally.first_pass.lines[self.line];
        line.last.time_ns - line.first.time_ns
    }

    fn runs_a_model_in_a_loop(&self) -> bool {
        let first_pass = self.tally.first_pass;
        let line = &first_pass.lines[self.line];
        let is_busy = |&&it: &&usize| first_pass.card_sites[it].requests >= LOOP_REQUESTS;
        line.card_sites.iter().filter(is_busy).count() >= LOOP_STACKS
            && self.tally.lines[self.line].peak_bytes <= line.allocated_bytes / 4 * 3
    }

    /// Whether the line is the program's main work, and keeps very little of what it allocates. One
    /// backward pass may do that too, but the card's memory then falls.
    fn is_a_by_product(&self, card_site: usize, kept_bytes: u64) -> bool {
        let first_pass = self.tally.first_pass;
        let (line, tallied) = (&first_pass.lines[self.line], &self.tally.lines[self.line]);
        let [from_bytes, to_bytes] = tallied.card_live_bytes;
        first_pass.card_sites[card_site].requests >= LOOP_REQUESTS
            && kept_bytes < line.allocated_bytes / 20
            && line.last.clock - line.first.clock >= first_pass.end.clock - line.last.clock
            && to_bytes >= from_bytes + kept_bytes / 2
    }

    /// Setting up takes less of a run that is long enough to be thinned.
    fn lasts_through_a_long_run(&self) -> bool {
        let first_pass = self.tally.first_pass;
        let after_ns = first_pass.last_request_ns - first_pass.lines[self.line].last.time_ns;
        first_pass.thinning.is_some()
            && self.span_ns() >= first_pass.last_request_ns / 8
            && after_ns <= self.span_ns() / 8
    }
}
