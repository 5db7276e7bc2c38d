//! Sizes, spans, and the two zones that keep small blocks from pinning large pages.

/// Every block starts at a multiple of this, as blocks from the driver do in practice.
pub const ALIGNMENT: u64 = 512;
/// Every page's size and offset is a multiple of this.
pub const GRANULE: u64 = 2 << 20;
/// The smallest address range that a pool can have.
pub const LEAST_ADDRESS_BYTES: u64 = 256 * GRANULE;
/// Blocks of this size and above live in the large zone.
pub(crate) const LARGE: u64 = 1 << 20;
/// The live table has this many bits for a size.
pub(crate) const ADDRESS_BITS: u32 = 44;

#[inline]
pub(crate) fn align_up(bytes: u64) -> u64 {
    (bytes + (ALIGNMENT - 1)) & !(ALIGNMENT - 1)
}

/// A contiguous part of the pool's address range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    /// Where it starts.
    pub offset: u64,
    /// How long it is.
    pub bytes: u64,
}

impl Span {
    /// `bytes` from `offset` on.
    #[inline]
    pub fn new(offset: u64, bytes: u64) -> Self {
        Self { offset, bytes }
    }

    pub(crate) fn between(start: u64, end: u64) -> Self {
        Self::new(start, end - start)
    }

    /// What is left of it on each side of `part`, which must lie within it.
    #[inline]
    pub(crate) fn without(self, part: Self) -> impl Iterator<Item = Self> {
        let before = Self::between(self.offset, part.offset);
        let after = Self::between(part.end(), self.end());
        [before, after].into_iter().filter(|rest| rest.bytes > 0)
    }

    /// What it has in common with `other`, which must not lie apart from it.
    pub(crate) fn overlap(self, other: Self) -> Self {
        Self::between(self.offset.max(other.offset), self.end().min(other.end()))
    }

    /// How much it has in common with `other`.
    pub fn overlap_bytes(self, other: Self) -> u64 {
        (self.end().min(other.end())).saturating_sub(self.offset.max(other.offset))
    }

    /// Joins the adjacent ones among spans that are in order.
    pub(crate) fn joined(spans: impl Iterator<Item = Self>) -> Vec<Self> {
        let mut runs: Vec<Self> = Vec::new();
        for span in spans {
            match runs.last_mut() {
                Some(run) if run.end() == span.offset => run.bytes += span.bytes,
                _ => runs.push(span),
            }
        }
        runs
    }

    /// The size of them all.
    pub fn total_bytes(spans: &[Self]) -> u64 {
        spans.iter().map(|span| span.bytes).sum()
    }

    /// The first offset after it.
    #[inline]
    pub fn end(self) -> u64 {
        self.offset + self.bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Zone {
    Small,
    Large,
}

impl Zone {
    pub const BOTH: [Self; 2] = [Self::Small, Self::Large];

    #[inline]
    pub fn for_size(rounded_bytes: u64) -> Self {
        if rounded_bytes < LARGE {
            Self::Small
        } else {
            Self::Large
        }
    }
}

/// Where the zones lie: small blocks in the first eighth of the addresses, large ones in the rest.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub large_start: u64,
    end: u64,
}

impl Layout {
    pub fn new(address_bytes: u64) -> Self {
        assert!((LEAST_ADDRESS_BYTES..=1 << ADDRESS_BITS).contains(&address_bytes));
        let granules = address_bytes / GRANULE;
        Self {
            // Even the small zone needs room for a plan to overshoot.
            large_start: (granules / 8 * GRANULE).max(LEAST_ADDRESS_BYTES / 4),
            end: granules * GRANULE,
        }
    }

    #[inline]
    pub fn zone_at(self, offset: u64) -> Zone {
        if offset < self.large_start {
            Zone::Small
        } else {
            Zone::Large
        }
    }

    /// One granule between the zones is never mapped, so no free range crosses from one to the
    /// other.
    pub fn span(self, zone: Zone) -> Span {
        match zone {
            Zone::Small => Span::between(0, self.large_start - GRANULE),
            Zone::Large => Span::between(self.large_start, self.end),
        }
    }
}
