//! The out-of-memory report.

use std::fmt;

use ebbtide_settings::Bytes;

use super::text::{line_rows, signed, size, whose};
use super::{CardAccount, Failure, Figures, Library};
use crate::{Printable, table};

const REPORT_LINES: usize = 8;
/// The report leaves out states that hold less than this share of the card.
const NOTABLE_SHARE: u64 = 1000;

fn free_states(figures: &Figures) -> [(u64, &'static str); 3] {
    [
        (figures.pending_bytes, "pending"),
        (figures.cached_bytes, "cached"),
        (figures.stranded_bytes, "stranded"),
    ]
}

impl Failure {
    fn headline(&self) -> String {
        let whose = whose(&self.account.process).map(|whose| format!(" ({whose})"));
        let asked = match self.asked_bytes {
            0 => "the driver needed memory of its own".into(),
            bytes => format!("asked for {}", Bytes(bytes)),
        };
        format!(
            "out of memory on GPU {}{}: {asked}, {} free of {}{}",
            self.card,
            whose.unwrap_or_default(),
            Bytes(self.free_bytes),
            if self.limited { "a limit of " } else { "" },
            Bytes(self.total_bytes)
        )
    }

    /// One line, for a failure that the program may yet recover from.
    pub fn summary(&self) -> String {
        let largest = self.on_card().and_then(|card| card.sites.first());
        let largest =
            largest.map(|line| format!("; {} holds {}", line.origin, Bytes(line.live_bytes)));
        self.headline() + &largest.unwrap_or_default()
    }

    /// What everyone else has of the card, or of the limit.
    fn others_bytes(&self) -> u64 {
        let own_bytes = self.on_card().map_or(0, CardAccount::own_bytes);
        self.total_bytes.saturating_sub(self.free_bytes + own_bytes)
    }

    /// Without the driver's figure for the process, others' memory cannot be told from its own.
    fn knows_others(&self) -> bool {
        self.on_card()
            .is_none_or(|card| card.driver_bytes.is_some())
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let notable = |bytes: u64| bytes > self.total_bytes / NOTABLE_SHARE;
        let mut rows = Vec::new();
        if let Some(card) = self.on_card() {
            rows = line_rows(card, REPORT_LINES);
            for each in &card.libraries {
                let library = Printable(&each.library).to_string();
                for (bytes, state) in free_states(&each.figures) {
                    if notable(bytes) {
                        rows.push(vec![size(bytes), state.into(), library.clone()]);
                    }
                }
            }
            if card.context_bytes > 0 {
                rows.push(vec![size(card.context_bytes), "context".into()]);
            }
            if let Some(bytes) = card
                .unexplained_bytes
                .filter(|bytes| notable(bytes.unsigned_abs()))
            {
                rows.push(vec![signed(bytes), "unexplained".into()]);
            }
        }
        if notable(self.others_bytes()) {
            let or = if self.knows_others() {
                ""
            } else {
                ", or this one's context"
            };
            rows.push(vec![
                size(self.others_bytes()),
                format!("other processes{or} (see `ebbtide ps`)"),
            ]);
        }
        rows
    }

    /// What would make room, most direct first.
    fn ways_out(&self) -> Vec<String> {
        let (missing_bytes, mut ways) = (self.missing_bytes(), Vec::new());
        let lines = self.on_card().map_or(&[][..], |card| &card.sites);
        let holders = lines.iter().flat_map(|line| &line.kept_by);
        let enough =
            holders.filter(|holder| holder.remedy.is_some() && holder.kept_bytes >= missing_bytes);
        if let Some(remedy) = enough
            .min_by_key(|holder| std::cmp::Reverse(holder.kept_bytes))
            .and_then(|holder| holder.remedy.as_ref())
        {
            ways.push(format!("{} first", Printable(remedy)));
        } else if self.asked_bytes > self.total_bytes {
            ways.push("work on the data in pieces".into());
        } else if self.knows_others() && self.others_bytes() >= missing_bytes.max(1) {
            ways.push("wait for other processes to give memory back".into());
        } else {
            ways.push("free some of it first".into());
        }
        if self.limited {
            ways.push("raise the limit".into());
        }
        ways.extend(self.way_by_spilling());
        ways
    }

    /// What the host would have to hold for the request to fit.
    fn needed_on_host_bytes(&self) -> u64 {
        let spilled_bytes = self.on_card().map_or(0, |card| card.figures.spilled_bytes);
        spilled_bytes.saturating_add(self.missing_bytes())
    }

    /// Only what is used of `--spill` is taken, and a request that fails is rarely a program's last.
    /// So the size has room for the program to double.
    fn way_by_spilling(&self) -> Option<String> {
        let (allowed_bytes, needed_bytes) = (self.spill_bytes?, self.needed_on_host_bytes());
        // No host has a tebibyte to spare.
        if !(1..1 << 40).contains(&self.missing_bytes()) || self.spill_had_room() {
            return None;
        }
        let live_bytes = self.on_card().map_or(0, |card| card.figures.live_bytes);
        let gibibytes = (2 * needed_bytes + live_bytes).div_ceil(1 << 30);
        Some(match allowed_bytes {
            0 => format!("run with --spill {gibibytes}GiB"),
            _ => format!("raise --spill to {gibibytes}GiB"),
        })
    }

    /// Whole pages move, so a request can need somewhat more of the host than is missing.
    fn spill_had_room(&self) -> bool {
        let needed_bytes = self.needed_on_host_bytes();
        (self.spill_bytes).is_some_and(|allowed| allowed / 2 >= needed_bytes.max(1))
    }

    /// Why memory that the figures show could not be had.
    fn what_could_not_move(&self) -> Option<String> {
        const WHEN: &str = "Pages do not move during a graph capture or a kernel that does not \
                            end, or once they have been shared";
        let libraries = &self.on_card()?.libraries;
        let pool = libraries.iter().find(|each| each.library == Library::POOL);
        if self.missing_bytes() == 0 {
            None
        } else if self.spill_had_room() {
            Some(format!(
                "--spill had room, but only pooled blocks spill, and only while the host has \
                 memory. {WHEN}."
            ))
        } else if pool?.figures.stranded_bytes >= self.missing_bytes() {
            Some(format!(
                "Compaction leaves up to 4 MiB stranded for each live block. {WHEN}."
            ))
        } else {
            None
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "ebbtide: {}", self.headline())?;
        f.write_str(&table(&self.rows(), |column| column == 0).concat())?;
        if self.asked_by.place.is_some() {
            write!(f, "The request came from {}. ", self.asked_by)?;
        }
        let mut ways = self.ways_out().join(", or ");
        if let Some(initial) = ways.get_mut(..1) {
            initial.make_ascii_uppercase();
        }
        writeln!(f, "Nothing more could be reclaimed. {ways}.")?;
        (self.what_could_not_move().iter().chain(&self.advice))
            .try_for_each(|sentence| writeln!(f, "{}", Printable(sentence)))
    }
}
