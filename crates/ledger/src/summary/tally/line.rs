//! What is followed for each line, and for each site.

use super::card::Activity;
use crate::summary::ages::Ages;
use crate::summary::calls::{CallDetector, CallPattern, Request};
use crate::summary::{Failures, trend};

/// Smaller blocks cost too little to be called churn.
const LARGE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub bytes: u64,
    pub blocks: u64,
}

impl Amount {
    pub fn add(&mut self, bytes: u64) {
        self.bytes = self.bytes.saturating_add(bytes);
        self.blocks += 1;
    }

    pub fn remove(&mut self, bytes: u64) {
        self.bytes -= bytes;
        self.blocks -= 1;
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), |sum, it| Self {
            bytes: sum.bytes + it.bytes,
            blocks: sum.blocks + it.blocks,
        })
    }
}

/// One site's live memory, now and at its card's peak. The latter is saved only at the first change
/// after a peak, so a new peak does not have to visit every site.
#[derive(Clone, Default)]
pub struct SiteTally {
    pub requests: u64,
    /// Only for a site that allocates enough to be worth a finding.
    pub ages: Option<Box<Ages>>,
    live: Amount,
    at_peak: Amount,
    /// How many peaks its card had had at its last change.
    peaks: u64,
}

impl SiteTally {
    pub fn change(&mut self, peaks: u64) -> &mut Amount {
        (self.at_peak, self.peaks) = (self.at_peak(peaks), peaks);
        &mut self.live
    }

    pub fn at_peak(&self, peaks: u64) -> Amount {
        if self.peaks == peaks {
            self.at_peak
        } else {
            self.live
        }
    }
}

/// Another line whose blocks are freed between this one's calls. Its calls count the iterations of the
/// loop around both.
#[derive(Clone, Copy)]
pub struct LoopCounter {
    pub line: usize,
    /// How often it had been called at this line's last call.
    pub calls: u64,
    /// The stack of the block that was freed, and how many requests that had made by then.
    pub card_site: usize,
    pub requests: u64,
}

#[derive(Clone, Default)]
pub struct LineTally {
    pub live: Amount,
    pub peak_bytes: u64,
    /// The large blocks for which it could have reused a buffer.
    pub large: Amount,
    pub largest_bytes: u64,
    /// Without their origin, or whether the program recovered.
    pub failures: Option<Box<Failures>>,
    pub at_exit: Option<Amount>,
    pub at_onset: [u64; 2],
    /// Its level at the last mark, and whether its card knows that it has changed since.
    pub at_mark: u64,
    pub changed: bool,
    /// Its levels at an even selection of the main series of marks.
    pub at_series: Vec<u64>,
    /// Its place in the timeline's stack.
    pub layer: usize,

    pub calls: u64,
    /// The lowest level at which a call found it, in each window of its calls.
    pub floors: Vec<u64>,
    /// The rise from the last call but one to the last.
    pub last_rise_bytes: u64,
    /// The card's work at its first call, and at its last.
    pub work: [Activity; 2],
    /// What was live on the card at its first request, and at its last.
    pub card_live_bytes: [u64; 2],
    /// How many blocks it had live at its middle call, and at its last.
    pub blocks_at_calls: [u64; 2],
    pub counter: Option<LoopCounter>,
    at_call: u64,
    detector: CallDetector,
}

impl LineTally {
    /// `pattern` is what the first pass found of this line.
    pub fn starts_call(&mut self, request: &Request, pattern: &CallPattern) -> bool {
        (self.detector.detect(request)).is_some_and(|detected| detected <= pattern.heuristic())
    }

    pub fn start_call(&mut self, all_calls: u64, work: Activity, counter: Option<LoopCounter>) {
        let level = self.live.bytes;
        let window = trend::window(self.calls, all_calls);
        match self.floors.get_mut(window as usize) {
            Some(floor) => *floor = level.min(*floor),
            None => self.floors.push(level),
        }
        self.last_rise_bytes = level.saturating_sub(self.at_call);
        self.at_call = level;
        self.blocks_at_calls[usize::from(self.calls > all_calls / 2)] = self.live.blocks;
        if self.calls == 0 {
            self.work[0] = work;
        }
        // A block that was freed before the previous call is no part of the loop.
        self.counter = counter.filter(|_| self.calls > 0 && work.frees > self.work[1].frees);
        self.work[1] = work;
        self.calls += 1;
    }

    /// When the program began to exit, or the recording stops.
    pub fn at_end(&self) -> Amount {
        self.at_exit.unwrap_or(self.live)
    }

    pub fn allocate(&mut self, bytes: u64, could_reuse_a_buffer: bool) {
        self.live.add(bytes);
        self.peak_bytes = self.peak_bytes.max(self.live.bytes);
        if could_reuse_a_buffer && bytes >= LARGE_BYTES {
            self.large.add(bytes);
            self.largest_bytes = self.largest_bytes.max(bytes);
        }
    }

    pub fn fail(&mut self, time_ns: u64, asked_bytes: u64, live_bytes: u64) {
        let it = self.failures.get_or_insert_default();
        it.count += 1;
        (it.time_ns, it.asked_bytes, it.live_bytes) = (time_ns, asked_bytes, live_bytes);
    }
}
