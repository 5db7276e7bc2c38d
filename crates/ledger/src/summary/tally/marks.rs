//! What is done at each mark. It costs only as much as has changed since the last.

use std::cmp::Reverse;

use super::Tally;
use crate::summary::{MarkInterval, Rise, trend};

const DRAWN_MARKS: u64 = 2000;
const INTERVALS: usize = 10;
const LINES_OF_AN_INTERVAL: usize = 5;

#[derive(Default)]
pub struct MarkTally {
    pub drawn: Vec<(u64, String)>,
    seen: u64,
    seen_of_series: u64,
    levels_taken: u64,
    last_label: Option<String>,
}

impl Tally<'_> {
    pub(super) fn mark(&mut self, time_ns: u64, label: String) {
        // In the thinned part, the levels at a mark lack most blocks.
        if !self.is_thinned {
            (0..self.cards.len()).for_each(|card| self.end_interval(time_ns, &label, card));
        }
        let marks = &mut self.marks;
        if let Some(series) = self.series.filter(|series| series.has(&label)) {
            if trend::window(marks.seen_of_series, series.count) == marks.levels_taken {
                for line in &mut self.lines {
                    line.at_series.push(line.live.bytes);
                }
                marks.levels_taken += 1;
            }
            marks.seen_of_series += 1;
        }
        let stride = self.first_pass.marks.count.div_ceil(DRAWN_MARKS);
        if marks.seen.is_multiple_of(stride) {
            marks.drawn.push((time_ns, label.clone()));
        }
        marks.seen += 1;
        marks.last_label = Some(label);
    }

    fn end_interval(&mut self, time_ns: u64, to: &str, card: usize) {
        let (card, lines) = (&mut self.cards[card], &mut self.lines);
        let rise = |line: usize| lines[line].live.bytes.saturating_sub(lines[line].at_mark);
        let grown_bytes = card.changed.iter().map(|&line| rise(line)).sum();
        let place = (card.intervals).partition_point(|(_, it)| it.grown_bytes >= grown_bytes);
        card.changed.sort_by_key(|&line| Reverse(rise(line)));
        // A loop would fill the list with one line's rises, so each line leads one interval at most.
        if let (Some(from), Some(&leader)) = (&self.marks.last_label, card.changed.first())
            && grown_bytes > 0
            && place < INTERVALS
            && card.intervals[..place].iter().all(|it| it.0 != leader)
        {
            let risen = card.changed.iter().filter(|&&line| rise(line) > 0);
            let sites = risen.take(LINES_OF_AN_INTERVAL).map(|&line| Rise {
                origin: self.first_pass.origin(line),
                grown_bytes: rise(line),
            });
            let interval = MarkInterval {
                from: from.clone(),
                to: to.to_owned(),
                time_ns,
                grown_bytes,
                sites: sites.collect(),
            };
            card.intervals.retain(|it| it.0 != leader);
            card.intervals.insert(place, (leader, interval));
            card.intervals.truncate(INTERVALS);
        }
        for line in card.changed.drain(..) {
            (lines[line].at_mark, lines[line].changed) = (lines[line].live.bytes, false);
        }
    }
}
