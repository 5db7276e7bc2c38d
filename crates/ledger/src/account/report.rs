//! The out-of-memory report.

use std::fmt;

use ebbtide_settings::Bytes;

use super::text::{line_rows, signed, size, whose};
use super::{CardAccount, Failure, Figures, Library, Remedy, Step};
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

fn remedy(action: &str, text: &str, size_bytes: Option<u64>) -> Remedy {
    Remedy {
        text: text.into(),
        steps: vec![Step {
            action: action.into(),
            name: None,
            size_bytes,
        }],
    }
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
    pub fn ways_out(&self) -> Vec<Remedy> {
        let mut ways = self.remedies.clone();
        let needed_bytes = self.missing_bytes().saturating_add(self.to_come_bytes);
        let by_spilling = self.way_by_spilling();
        if ways.is_empty() {
            if self.asked_bytes > self.total_bytes {
                ways.push(remedy("pieces", "work on the data in pieces", None));
            } else if self.knows_others() && self.others_bytes() >= needed_bytes.max(1) {
                let text = "wait for other processes to give memory back";
                ways.push(remedy("wait", text, None));
            } else if self.cause.is_none() {
                ways.push(remedy("free", "free some of it first", None));
            } else if by_spilling.is_none() {
                ways.push(remedy("smaller_model", "use a smaller model", None));
            }
        }
        let on_card_bytes = self.on_card().and_then(|card| card.free_bytes);
        let wanted_bytes = self.asked_bytes.saturating_add(self.to_come_bytes);
        if self.limited && on_card_bytes.is_none_or(|free_bytes| free_bytes >= wanted_bytes) {
            ways.push(remedy("raise_limit", "raise the limit", None));
        }
        ways.extend(by_spilling);
        ways
    }

    /// What the host would have to hold for the request to fit.
    fn needed_on_host_bytes(&self) -> u64 {
        let spilled_bytes = self.on_card().map_or(0, |card| card.figures.spilled_bytes);
        spilled_bytes.saturating_add(self.missing_bytes())
    }

    /// Only what is used of `--spill` is taken, and a request that fails is rarely a program's last.
    /// So the size has room for the program to double, after all that is known to come.
    fn way_by_spilling(&self) -> Option<Remedy> {
        let allowed_bytes = self.spill_bytes?;
        let needed_bytes = self
            .needed_on_host_bytes()
            .saturating_add(self.to_come_bytes);
        // No host has a tebibyte to spare.
        if self.missing_bytes() == 0 || needed_bytes >= 1 << 40 || self.spill_had_room() {
            return None;
        }
        let live_bytes = self.on_card().map_or(0, |card| card.figures.live_bytes);
        let gibibytes = (2 * needed_bytes + live_bytes).div_ceil(1 << 30);
        let text = match allowed_bytes {
            0 => format!("run with --spill {gibibytes}GiB"),
            _ => format!("raise --spill to {gibibytes}GiB"),
        };
        Some(remedy("spill", &text, Some(gibibytes << 30)))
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
        } else if self.cause.is_none() && pool?.figures.stranded_bytes >= self.missing_bytes() {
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
        if let Some(roles) = self.on_card().and_then(|card| card.roles.as_ref()) {
            write!(f, "{roles}")?;
        }
        if self.asked_by.place.is_some() {
            write!(f, "The request came from {}. ", self.asked_by)?;
        }
        f.write_str("Nothing more could be reclaimed.")?;
        match &self.cause {
            Some(cause) => writeln!(f, "\n{}", Printable(cause))?,
            None => f.write_str(" ")?,
        }
        let ways: Vec<_> = self.ways_out().into_iter().map(|way| way.text).collect();
        let mut ways = ways.join(", or ");
        if let Some(initial) = ways.get_mut(..1) {
            initial.make_ascii_uppercase();
        }
        writeln!(f, "{}.", Printable(&ways))?;
        (self.what_could_not_move().iter().chain(&self.advice))
            .try_for_each(|sentence| writeln!(f, "{}", Printable(sentence)))
    }
}
