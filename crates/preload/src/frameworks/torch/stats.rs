//! PyTorch's statistics, with the pooled blocks added. The peak of a sum is not the sum of the peaks,
//! so the native allocator's blocks are counted here too.
//!
//! Each pooled block counts as a segment of its own, and the pool's free memory as one more.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};

use ebbtide_manager::MAX_CARDS;
use ebbtide_os::{SpinLock, process};

use super::uses;
use crate::state::State;

/// PyTorch counts blocks up to this size under `small_pool`.
pub const SMALL_BYTES: u64 = 1 << 20;

pub fn rounded(bytes: u64) -> u64 {
    bytes.next_multiple_of(512)
}

/// Where `DeviceStats` has each array of three `Stat`s, in words: all blocks, the small, the large.
/// A `Stat` is the current figure, its peak, and the sums of its increases and decreases.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The arrays before `active_bytes` have never moved.
    requested_bytes: usize,
}

const CURRENT: usize = 0;
const PEAK: usize = 1;
const INCREASES: usize = 2;
const DECREASES: usize = 3;
const STAT: usize = 4;
const ARRAY: usize = 3 * STAT;
const ALLOCATION: usize = 0;
const SEGMENT: usize = ARRAY;
const ACTIVE: usize = 2 * ARRAY;
const ALLOCATED_BYTES: usize = 4 * ARRAY;
const RESERVED_BYTES: usize = 5 * ARRAY;

impl Layout {
    /// From the statistics before and after one small block of `bytes`.
    pub fn find(before: &[i64], after: &[i64], bytes: u64) -> Option<Self> {
        // The current figure and the sum of increases, for all blocks and for the small ones.
        let grew = |array: usize, by: u64| {
            let words =
                [CURRENT, INCREASES, STAT + CURRENT, STAT + INCREASES].map(|word| array + word);
            (words.iter()).all(|&at| after[at].wrapping_sub(before[at]) == by as i64)
        };
        let requested_bytes = (8 * ARRAY..before.len() - ARRAY).find(|&at| grew(at, bytes))?;
        let layout = Self { requested_bytes };
        let has_a_segment = after[SEGMENT] > 0 && after[RESERVED_BYTES] >= 2 << 20;
        (grew(ALLOCATION, 1) && grew(ACTIVE, 1) && has_a_segment)
            .then_some(layout)
            .filter(|it| {
                [ALLOCATED_BYTES, it.active_bytes()].map(|at| grew(at, rounded(bytes))) == [true; 2]
            })
    }

    pub fn never_allocated(words: &[i64]) -> bool {
        words[SEGMENT..SEGMENT + STAT] == [0; STAT]
    }

    fn active_bytes(self) -> usize {
        self.requested_bytes - 2 * ARRAY
    }

    /// How much of a `DeviceStats` is known.
    pub fn words(self) -> usize {
        self.requested_bytes + ARRAY
    }
}

/// A number of blocks, their bytes, and the bytes that were asked for.
type Amounts = [i64; 3];
const BLOCKS: usize = 0;
const BYTES: usize = 1;
const REQUESTED: usize = 2;

/// For the small blocks and the large ones.
type BySize = [Amounts; 2];

#[inline(always)]
fn amounts(bytes: u64) -> (usize, Amounts) {
    let amounts = [1, rounded(bytes) as i64, bytes as i64];
    (usize::from(bytes > SMALL_BYTES), amounts)
}

#[repr(C, align(64))]
struct Counts {
    /// Pooled and native blocks together. A native one counts as asked for with its whole size.
    now: BySize,
    native_reserved_bytes: i64,
    native_bytes: i64,
    peak_of_all: Amounts,
    peak: BySize,
    /// The sum of the pooled blocks that were allocated.
    allocated: BySize,
    native: BySize,
    /// The pooled blocks that were live when that sum was reset.
    at_reset: BySize,
    peak_reserved_bytes: i64,
    /// The peaks as they were last given out. Some are known only from such readings.
    reported_peaks: [[i64; 3]; 7],
    cap_bytes: Option<u64>,
    is_probed: bool,
    /// Whether no native block has come or gone since the native cache was last emptied.
    is_emptied: bool,
    /// Whether tensors came before the hooks, and the native allocator has had segments since.
    has_earlier_segments: bool,
}

/// What PyTorch's profiler is told: the bytes that are allocated, and those that are reserved.
pub type Totals = (usize, usize);

impl Counts {
    const ZERO: Self = Self {
        now: [[0; 3]; 2],
        native_reserved_bytes: 0,
        native_bytes: 0,
        peak_of_all: [0; 3],
        peak: [[0; 3]; 2],
        allocated: [[0; 3]; 2],
        native: [[0; 3]; 2],
        at_reset: [[0; 3]; 2],
        peak_reserved_bytes: 0,
        reported_peaks: [[0; 3]; 7],
        cap_bytes: None,
        is_probed: false,
        is_emptied: false,
        has_earlier_segments: false,
    };

    #[inline(always)]
    fn raise_peaks(&mut self, size: usize, kind: usize) {
        self.peak[size][kind] = self.peak[size][kind].max(self.now[size][kind]);
        self.peak_of_all[kind] = self.peak_of_all[kind].max(self.now[0][kind] + self.now[1][kind]);
    }

    /// What a native block was asked for is not known. With no pooled block, its own peak is exact.
    fn raise_all_peaks(&mut self) {
        let is_mixed = self.pooled(0, BLOCKS) + self.pooled(1, BLOCKS) > 0;
        for kind in [BLOCKS, BYTES]
            .into_iter()
            .chain(is_mixed.then_some(REQUESTED))
        {
            (0..2).for_each(|size| self.raise_peaks(size, kind));
        }
    }

    fn pooled(&self, size: usize, kind: usize) -> i64 {
        self.now[size][kind] - self.native[size][kind]
    }

    #[inline(always)]
    fn live_bytes(&self) -> i64 {
        self.now[0][BYTES] + self.now[1][BYTES]
    }

    /// All that is reserved, less the pool's free memory.
    #[inline(always)]
    fn taken_bytes(&self) -> i64 {
        self.live_bytes() + (self.native_reserved_bytes - self.native_bytes).max(0)
    }

    #[inline(always)]
    fn totals(&self) -> Totals {
        (self.live_bytes() as usize, self.taken_bytes() as usize)
    }
}

static COUNTS: [SpinLock<Counts>; MAX_CARDS] = [const { SpinLock::new(Counts::ZERO) }; MAX_CARDS];
/// By card: it has passed the probe, and has no memory fraction.
static PLAIN: [AtomicBool; MAX_CARDS] = [const { AtomicBool::new(false) }; MAX_CARDS];

/// A fork may have inherited the lock, and has no use for the figures.
fn with<T: Default>(card: usize, work: impl FnOnce(&mut Counts) -> T) -> T {
    let counts = COUNTS.get(card).filter(|_| !process::is_fork());
    counts.map_or_else(T::default, |counts| work(&mut counts.lock()))
}

fn change_mode(card: usize, change: impl FnOnce(&mut Counts)) {
    with(card, |counts| {
        change(counts);
        PLAIN[card].store(
            counts.is_probed && counts.cap_bytes.is_none(),
            Ordering::Release,
        );
    });
}

#[inline(always)]
pub fn is_plain(card: usize) -> bool {
    PLAIN[card].load(Ordering::Acquire)
}

pub fn is_probed(card: usize) -> bool {
    with(card, |counts| counts.is_probed)
}

/// Begins to count, from the native allocator's statistics.
pub fn start(card: usize, words: &[i64]) {
    let of_size = |size: usize| {
        let current = |array: usize| words[array + (1 + size) * STAT];
        [ALLOCATION, ALLOCATED_BYTES, ALLOCATED_BYTES].map(current)
    };
    change_mode(card, |counts| {
        *counts = Counts {
            now: [0, 1].map(of_size),
            native: [0, 1].map(of_size),
            native_bytes: words[ALLOCATED_BYTES],
            native_reserved_bytes: words[RESERVED_BYTES],
            cap_bytes: counts.cap_bytes,
            is_probed: true,
            has_earlier_segments: counts.has_earlier_segments,
            ..Counts::ZERO
        }
    });
}

#[inline(always)]
pub fn allocated(card: usize, bytes: u64) -> Totals {
    let ((size, amounts), mut counts) = (amounts(bytes), COUNTS[card].lock());
    for (kind, amount) in amounts.into_iter().enumerate() {
        counts.now[size][kind] += amount;
        counts.allocated[size][kind] += amount;
        counts.raise_peaks(size, kind);
    }
    counts.totals()
}

#[inline(always)]
pub fn freed(card: usize, bytes: u64) -> Totals {
    let ((size, amounts), mut counts) = (amounts(bytes), COUNTS[card].lock());
    for (kind, amount) in amounts.into_iter().enumerate() {
        counts.now[size][kind] -= amount;
    }
    counts.totals()
}

/// The native allocator has allocated a block, or with a negative size freed one, and has these
/// totals. Returns those of both allocators.
pub fn native_changed(card: usize, bytes: i64, (live_bytes, reserved_bytes): Totals) -> Totals {
    let (size, amounts) = amounts(bytes.unsigned_abs());
    let both = with(card, |counts| {
        for (kind, amount) in amounts.into_iter().enumerate() {
            counts.now[size][kind] += amount * bytes.signum();
            counts.native[size][kind] += amount * bytes.signum();
        }
        counts.raise_all_peaks();
        counts.is_emptied = false;
        (counts.native_bytes, counts.native_reserved_bytes) =
            (live_bytes as _, reserved_bytes as _);
        counts.peak_reserved_bytes = counts.peak_reserved_bytes.max(counts.taken_bytes());
        counts.is_probed.then(|| counts.totals())
    });
    both.unwrap_or((live_bytes, reserved_bytes))
}

/// The native allocator does not report what it releases, so `read` gets a card's statistics. That is
/// costly, and is done only if they may have changed.
pub fn note_emptied<const WORDS: usize>(read: impl Fn(usize) -> [i64; WORDS]) {
    let may_have_changed =
        |it: &mut Counts| it.is_probed && !mem::replace(&mut it.is_emptied, true);
    for card in (0..MAX_CARDS).filter(|&card| with(card, may_have_changed)) {
        note_segments(card, &read(card));
    }
}

/// Takes the size of the native allocator's segments from its statistics.
pub fn note_segments(card: usize, words: &[i64]) {
    with(card, |it| {
        it.native_reserved_bytes = words[RESERVED_BYTES];
        it.has_earlier_segments &= words[RESERVED_BYTES] > 0;
    });
}

pub fn note_earlier_tensors(card: usize) {
    with(card, |it| it.has_earlier_segments = true);
}

/// Has the next [`note_emptied`] read this card, though no native block has come or gone.
pub fn doubt_reserved(card: usize) {
    with(card, |it| it.is_emptied = false);
}

pub fn native_free_bytes(card: usize) -> u64 {
    with(card, |it| (it.taken_bytes() - it.live_bytes()) as u64)
}

/// The same, but 0 unless tensors from before a late `install()` may pin those segments.
pub fn earlier_free_bytes(card: usize) -> u64 {
    native_free_bytes(card) * u64::from(with(card, |it| it.has_earlier_segments))
}

pub fn set_cap(card: usize, cap_bytes: Option<u64>) {
    change_mode(card, |counts| counts.cap_bytes = cap_bytes);
}

/// Whether `bytes` more stay within the memory fraction. The native allocator sees to that itself
/// while it has every block.
pub fn fits_the_cap(card: usize, bytes: u64, is_pooled: bool) -> bool {
    !with(card, |counts| {
        let is_ours_to_check = is_pooled || counts.live_bytes() > counts.native_bytes;
        let needed_bytes = counts.taken_bytes() as u64 + rounded(bytes);
        counts.is_probed
            && is_ours_to_check
            && counts.cap_bytes.is_some_and(|cap| needed_bytes > cap)
    })
}

/// It is anyone's, but to PyTorch's users it is what `empty_cache` gives back.
pub fn free_in_the_pool_bytes(state: &State, card: usize) -> u64 {
    let usage = state.engine.cards().get(card).map(|card| card.usage());
    let padding_bytes = with(card, |it| {
        (0..2)
            .map(|size| it.pooled(size, BYTES) - it.pooled(size, REQUESTED))
            .sum::<i64>()
    });
    let waiting = uses::waiting_on(card).into_iter();
    let padding_bytes = padding_bytes as u64 + waiting.map(|(_, it)| rounded(it) - it).sum::<u64>();
    usage.map_or(0, |it| {
        (it.held_bytes - it.live_bytes).saturating_sub(padding_bytes)
    })
}

/// The pool may have grown for a block of `bytes`, which is about to be counted.
pub fn note_reserved(state: &State, card: usize, bytes: u64) {
    let more_bytes = (bytes + free_in_the_pool_bytes(state, card)) as i64;
    with(card, |it| {
        it.peak_reserved_bytes = it.peak_reserved_bytes.max(it.taken_bytes() + more_bytes)
    });
}

/// What is allocated, and what is reserved.
pub fn totals(state: &State, card: usize) -> (u64, u64) {
    let (live_bytes, taken_bytes) = with(card, |counts| counts.totals());
    (
        live_bytes as u64,
        taken_bytes as u64 + free_in_the_pool_bytes(state, card),
    )
}

pub fn reset_peaks(card: usize) {
    let reserved_bytes = crate::state::built().map_or(0, |state| totals(state, card).1);
    with(card, |counts| {
        (counts.peak, counts.peak_of_all, counts.reported_peaks) = Default::default();
        counts.peak_reserved_bytes = reserved_bytes as i64;
        counts.raise_all_peaks();
    });
}

pub fn reset_sums(card: usize) {
    with(card, |counts| {
        counts.allocated = Default::default();
        counts.at_reset = [0, 1].map(|size| [0, 1, 2].map(|kind| counts.pooled(size, kind)));
    });
}

/// Adds the pooled blocks to the native allocator's statistics.
pub fn add_pooled(state: &State, card: usize, layout: Layout, words: &mut [i64]) {
    // These have been freed, but are active until other streams have finished with them.
    let mut waiting = BySize::default();
    for (size, amounts) in uses::waiting_on(card).into_iter().map(|it| amounts(it.1)) {
        (0..3).for_each(|kind| waiting[size][kind] += amounts[kind]);
    }
    let free_bytes = free_in_the_pool_bytes(state, card) as i64;
    let free = [[0; 3], [i64::from(free_bytes > 0), free_bytes, 0]];
    with(card, |counts| {
        if !counts.is_probed {
            return;
        }
        counts.native_reserved_bytes = words[RESERVED_BYTES];
        let arrays = [
            (ALLOCATION, BLOCKS, &[][..]),
            (ALLOCATED_BYTES, BYTES, &[]),
            (ACTIVE, BLOCKS, &[waiting]),
            (layout.active_bytes(), BYTES, &[waiting]),
            (layout.requested_bytes, REQUESTED, &[waiting]),
            (SEGMENT, BLOCKS, &[waiting, free]),
            (RESERVED_BYTES, BYTES, &[waiting, free]),
        ];
        words[RESERVED_BYTES + PEAK] = words[RESERVED_BYTES + PEAK].max(counts.peak_reserved_bytes);
        for (index, (array, kind, more)) in arrays.into_iter().enumerate() {
            let (all, by_size) = words[array..array + ARRAY].split_at_mut(STAT);
            for (size, own) in by_size.chunks_mut(STAT).enumerate() {
                let current = counts.pooled(size, kind);
                let current = current + more.iter().map(|it| it[size][kind]).sum::<i64>();
                // The free memory has no history, so the decreases must not fall below 0.
                let earlier = counts.at_reset[size][kind];
                let increases = counts.allocated[size][kind].max(current - earlier);
                for stat in [&mut *all, own] {
                    stat[CURRENT] += current;
                    stat[INCREASES] += increases;
                    stat[DECREASES] += earlier + increases - current;
                }
                own[PEAK] = own[PEAK].max(counts.peak[size][kind]);
            }
            all[PEAK] = all[PEAK].max(counts.peak_of_all[kind]);
            let stats = words[array..array + ARRAY].chunks_mut(STAT);
            for (stat, reported) in stats.zip(&mut counts.reported_peaks[index]) {
                *reported = stat[PEAK].max(stat[CURRENT]).max(*reported);
                stat[PEAK] = *reported;
            }
        }
    });
}
