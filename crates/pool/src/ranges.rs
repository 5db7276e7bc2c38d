//! One zone's free ranges, by address and, when that pays, by size.

use crate::sorted::Sorted;
use crate::zone::Span;
use crate::{LaneId, Mark};

/// Who may use a free range. Neighbours merge only if their owners are equal, so that a range which
/// a lane keeps reusing never holds back older frees beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Anyone,
    /// The lane alone, until a fence with this mark or a later one has completed.
    Lane(LaneId, Mark),
}

impl Owner {
    pub fn lane(self) -> Option<LaneId> {
        match self {
            Self::Anyone => None,
            Self::Lane(lane, _) => Some(lane),
        }
    }

    #[inline]
    pub fn admits(self, lane: Option<LaneId>) -> bool {
        self == Self::Anyone || self.lane() == lane
    }
}

/// One lane's ranges, by size and then offset: the first that is large enough is the best fit at the
/// lowest address. One wide key compares without a branch.
type BySize = Sorted<u128, ()>;

fn size_key(span: Span) -> u128 {
    u128::from(span.bytes) << 64 | u128::from(span.offset)
}

fn slot(lane: Option<LaneId>) -> usize {
    lane.map_or(0, |lane| lane.index() + 1)
}

/// A range as the index by address has it. Its end is the key, because a block is cut from a range's
/// start: the key then stays.
fn range((end, (start, owner)): (u64, (u64, Owner))) -> (Span, Owner) {
    (Span::between(start, end), owner)
}

#[derive(Default)]
pub(crate) struct Ranges {
    by_end: Sorted<u64, (u64, Owner)>,
    /// First what anyone may use, then each lane's. It is empty while there is no such index.
    by_size: Vec<BySize>,
}

impl Ranges {
    pub fn len(&self) -> usize {
        self.by_end.len()
    }

    pub fn is_indexed(&self) -> bool {
        !self.by_size.is_empty()
    }

    /// From now on the ranges are also kept by size, for so many lanes.
    #[cold]
    pub fn index(&mut self, lane_count: usize) {
        let is_new = !self.is_indexed();
        self.by_size.resize_with(lane_count + 1, BySize::default);
        if is_new {
            for (span, owner) in self.by_end.iter().map(range) {
                self.by_size[slot(owner.lane())].insert(size_key(span), ());
            }
        }
    }

    #[cold]
    pub fn drop_index(&mut self) {
        self.by_size.clear();
    }

    #[inline]
    fn add_size(&mut self, span: Span, owner: Owner) {
        if let Some(sizes) = self.by_size.get_mut(slot(owner.lane())) {
            sizes.insert(size_key(span), ());
        }
    }

    #[inline]
    fn remove_size(&mut self, span: Span, owner: Owner) {
        if let Some(sizes) = self.by_size.get_mut(slot(owner.lane())) {
            sizes.remove(size_key(span));
        }
    }

    #[inline]
    pub fn all(&self) -> impl Iterator<Item = (Span, Owner)> {
        self.by_end.iter().map(range)
    }

    /// The ranges that end after `offset`, in order.
    #[inline]
    pub fn from(&self, offset: u64) -> impl Iterator<Item = (Span, Owner)> {
        self.by_end.from(offset + 1).map(range)
    }

    pub fn ending_at(&self, end: u64) -> Option<(Span, Owner)> {
        self.by_end.get(end).map(|value| range((end, value)))
    }

    pub fn last(&self) -> Option<(Span, Owner)> {
        self.by_end.last().map(range)
    }

    pub fn insert(&mut self, span: Span, owner: Owner) {
        let place = self.by_end.locate(span.end());
        let neighbour = |entry: Option<_>| {
            let (span, other) = range(entry?);
            (other == owner).then_some(span)
        };
        let before = neighbour(self.by_end.before(place)).filter(|it| it.end() == span.offset);
        let after = neighbour(self.by_end.at(place)).filter(|it| it.offset == span.end());
        let whole = Span::between(before.unwrap_or(span).offset, after.unwrap_or(span).end());
        let entry = (whole.end(), (whole.offset, owner));
        match (before, after) {
            (None, None) => self.by_end.insert_at(place, entry),
            (None, Some(_)) => self.by_end.replace_at(place, entry),
            (Some(_), None) => self.by_end.replace_at(self.by_end.previous(place), entry),
            (Some(_), Some(_)) => {
                self.by_end.replace_at(place, entry);
                self.by_end.remove_at(self.by_end.previous(place));
            }
        }
        for merged in before.into_iter().chain(after) {
            self.remove_size(merged, owner);
        }
        self.add_size(whole, owner);
    }

    /// Removes `span`, all of which must be free, and reports each piece with its owner.
    #[inline]
    pub fn carve(&mut self, span: Span, mut taken: impl FnMut(Span, Owner)) {
        let mut offset = span.offset;
        while offset < span.end() {
            let place = self.by_end.locate(offset + 1);
            let (whole, owner) = (self.by_end.at(place).map(range))
                .filter(|(whole, _)| whole.offset <= offset)
                .expect("a carved span is free");
            let end = whole.end().min(span.end());
            self.remove_size(whole, owner);
            if end == whole.end() {
                self.by_end.remove_at(place);
            } else {
                self.by_end.replace_at(place, (whole.end(), (end, owner)));
                self.add_size(Span::between(end, whole.end()), owner);
            }
            if whole.offset < offset {
                self.by_end.insert(offset, (whole.offset, owner));
                self.add_size(Span::between(whole.offset, offset), owner);
            }
            taken(Span::between(offset, end), owner);
            offset = end;
        }
    }

    /// The ranges of at least `bytes` that are pending on `lane`, or with no lane those of anyone,
    /// smallest first. Without the index there are none.
    #[inline]
    pub fn indexed(&self, lane: Option<LaneId>, bytes: u64) -> impl Iterator<Item = Span> {
        let sizes = self.by_size.get(slot(lane)).into_iter();
        let keys = sizes.flat_map(move |sizes| sizes.from(size_key(Span::new(0, bytes))));
        keys.map(|(key, ())| Span::new(key as u64, (key >> 64) as u64))
    }

    /// The same, with or without the index.
    pub fn of(&self, lane: Option<LaneId>, bytes: u64) -> impl Iterator<Item = Span> {
        let mut walked = Vec::new();
        if !self.is_indexed() {
            let own = self.all().filter(|(_, owner)| owner.lane() == lane);
            walked.extend(own.map(|(span, _)| span).filter(|it| it.bytes >= bytes));
            walked.sort_unstable_by_key(|&span| size_key(span));
        }
        walked.into_iter().chain(self.indexed(lane, bytes))
    }

    pub fn has_any_of(&self, lane: LaneId) -> bool {
        match self.by_size.get(slot(Some(lane))) {
            Some(sizes) => sizes.len() > 0,
            None => self.all().any(|(_, owner)| owner.lane() == Some(lane)),
        }
    }
}
