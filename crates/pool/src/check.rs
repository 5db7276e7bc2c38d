//! A validator for the whole structure, for tests.

use crate::Pool;
use crate::zone::{self, Span, Zone};

/// Sorts spans, asserts that none overlap, and joins neighbours.
fn joined(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable();
    let mut joined: Vec<Span> = Vec::new();
    for span in spans {
        assert!(span.bytes > 0, "{span:?} is empty");
        match joined.last_mut() {
            Some(last) if last.end() == span.offset => last.bytes += span.bytes,
            Some(last) if last.end() > span.offset => panic!("{span:?} overlaps {last:?}"),
            _ => joined.push(span),
        }
    }
    joined
}

impl Pool {
    /// Panics unless the structure is sound. No plan or release may be under way.
    pub fn check_invariants(&self) {
        let ranges: Vec<_> = self.free.from(0).collect();
        for pair in ranges.windows(2) {
            let mergeable = pair[0].0.end() == pair[1].0.offset && pair[0].1 == pair[1].1;
            assert!(!mergeable, "{pair:?} should have merged");
        }
        for lane in self.lane_ids().map(Some).chain([None]) {
            let mut by_size: Vec<Span> = self.free.of(lane, 0).collect();
            by_size.sort_unstable();
            let by_address = ranges.iter().filter(|(_, owner)| owner.lane() == lane);
            assert!(
                by_address.map(|(span, _)| *span).eq(by_size),
                "the indexes differ for {lane:?}"
            );
        }

        let live = self
            .live
            .iter()
            .map(|block| Span::new(block.offset, zone::round(block.bytes)));
        let recent = self
            .lanes
            .iter()
            .flat_map(|lane| &lane.recent)
            .flat_map(|recent| recent.iter());
        let contents = live
            .chain(recent)
            .chain(ranges.iter().map(|(span, _)| *span));
        assert_eq!(
            joined(contents.collect()),
            joined(self.space.pages().collect()),
            "blocks and free ranges must tile the pages"
        );

        let holes = Zone::BOTH
            .into_iter()
            .flat_map(|zone| self.space.holes(zone));
        let addresses = self.space.pages().chain(self.space.retired()).chain(holes);
        assert_eq!(
            joined(addresses.collect()),
            Zone::BOTH.map(|zone| self.layout.span(zone)),
            "pages, retired addresses and holes must tile the zones"
        );

        let live_bytes: u64 = self.live.iter().map(|block| block.bytes).sum();
        assert_eq!(
            self.usage.live_bytes,
            live_bytes + self.usage.forwarded_bytes
        );
        assert_eq!(
            self.usage.held_bytes,
            self.space.held_bytes() + self.usage.forwarded_bytes
        );
        assert_eq!(
            self.space.held_bytes(),
            self.space.pages().map(|page| page.bytes).sum()
        );
    }
}
