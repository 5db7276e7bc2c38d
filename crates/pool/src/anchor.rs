//! Where in the addresses a plan maps its pages.

use crate::Pool;
use crate::plan::{LARGEST_PAGE, MOST_OVERSHOOT};
use crate::zone::{GRANULE, Span, Zone};

/// From this size, a block may get a stretch of addresses to itself.
const BIG_BLOCK: u64 = 4 * LARGEST_PAGE;
/// How many bytes are worth moving to save taking one from the driver.
const MOVED_FOR_ONE_SAVED: u64 = 4;

/// A free run, perhaps empty, with unmapped addresses on one side.
#[derive(Clone, Copy)]
pub(crate) struct Anchor {
    pub run: Span,
    pub upwards: bool,
}

impl Pool {
    /// Chooses which of a zone's free `runs` to lengthen for a block of `bytes`, or a hole.
    pub(crate) fn anchor(&self, bytes: u64, zone: Zone, runs: &[Span]) -> Option<Anchor> {
        let movable = |run: &Span| {
            self.space
                .pages_in(*run)
                .map(|page| page.bytes)
                .sum::<u64>()
        };
        let stranded = |anchor: &Anchor| anchor.run.bytes - movable(&anchor.run);
        let lengthenable = || runs.iter().filter_map(|&run| self.lengthening(run, bytes));

        let longest = lengthenable().max_by_key(|anchor| anchor.run.bytes);
        let usual = self
            .apart(bytes, zone, longest)
            .or(longest)
            .or_else(|| self.in_hole(bytes, zone, 0))?;
        if runs.iter().map(movable).sum::<u64>() + stranded(&usual) >= bytes {
            return Some(usual);
        }
        // The pool must grow, and only the chosen run's stranded edges can lessen that.
        let thrifty = lengthenable()
            .max_by_key(|anchor| anchor.run.bytes + MOVED_FOR_ONE_SAVED * stranded(anchor));
        thrifty.or(Some(usual))
    }

    fn lengthening(&self, run: Span, bytes: u64) -> Option<Anchor> {
        let needed = bytes.checked_sub(run.bytes)? + MOST_OVERSHOOT;
        let upwards = self.space.room_after(run.end()) >= needed;
        (upwards || self.space.room_before(run.offset) >= needed).then_some(Anchor { run, upwards })
    }

    /// A big block that a run would hardly help starts a stretch of its own, with room on both sides:
    /// the next big block can then lengthen it, and smaller ones do not chop it up. The upper half of
    /// the addresses stays unbroken, for requests the size of the card.
    fn apart(&self, bytes: u64, zone: Zone, longest: Option<Anchor>) -> Option<Anchor> {
        if bytes < BIG_BLOCK || longest.is_some_and(|anchor| anchor.run.bytes >= bytes / 4) {
            return None;
        }
        let all = self.layout.span(zone);
        let anchor = self.in_hole(bytes, zone, (4 * bytes).next_multiple_of(GRANULE));
        anchor.filter(|anchor| anchor.run.offset < all.offset + all.bytes / 2)
    }

    fn in_hole(&self, bytes: u64, zone: Zone, margin: u64) -> Option<Anchor> {
        let hole = self
            .space
            .holes(zone)
            .find(|hole| hole.bytes >= bytes + MOST_OVERSHOOT + 2 * margin)?;
        Some(Anchor {
            run: Span::new(hole.offset + margin, 0),
            upwards: true,
        })
    }
}
