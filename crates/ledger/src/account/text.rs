//! The account, for people.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use ebbtide_settings::Bytes;

use super::{Account, CardAccount, Figures, Line, Origin, Pinned, PinnedLine};
use crate::{Printable, Process, table};

const ACCOUNT_LINES: usize = 15;
const ACCOUNT_REMEDIES: usize = 5;

pub(super) fn size(bytes: u64) -> String {
    Bytes(bytes).to_string()
}

pub(super) fn signed(bytes: i64) -> String {
    let sign = if bytes < 0 { "-" } else { "" };
    format!("{sign}{}", Bytes(bytes.unsigned_abs()))
}

/// `cuBLAS at solver.f90:12`.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Printable(&self.library))?;
        self.place
            .iter()
            .try_for_each(|place| write!(f, " at {place}"))
    }
}

fn remarks(line: &Line) -> String {
    let mut remarks: Vec<String> = line.origin.purpose.iter().cloned().collect();
    if line.blocks > 1 {
        remarks.push(format!("{} blocks", line.blocks));
    }
    if line.live_bytes > 0 && line.spilled_bytes > 0 {
        remarks.push(format!("{} more spilled", Bytes(line.spilled_bytes)));
    }
    let whole_bytes = line.live_bytes + line.spilled_bytes;
    for holder in line.kept_by.iter().take(3) {
        remarks.push(match holder.kept_bytes {
            kept if kept > 0 && size(kept) != size(whole_bytes) => {
                format!("{} kept by {}", Bytes(kept), holder.text)
            }
            _ => format!("kept by {}", holder.text),
        });
    }
    Printable(&remarks.join(", ")).to_string()
}

/// The largest lines, and one row for the rest.
pub(super) fn line_rows(card: &CardAccount, most: usize) -> Vec<Vec<String>> {
    let shown = if card.sites.len() <= most + 1 {
        card.sites.len()
    } else {
        most
    };
    let (largest, rest) = card.sites.split_at(shown);
    let row = |line: &Line| {
        let (bytes, state) = match line.live_bytes {
            0 => (line.spilled_bytes, "spilled"),
            bytes => (bytes, "live"),
        };
        let place = line.origin.place.as_ref().map(ToString::to_string);
        let library = Printable(&line.origin.library).to_string();
        vec![
            size(bytes),
            state.into(),
            library,
            place.unwrap_or_default(),
            remarks(line),
        ]
    };
    let mut rows: Vec<_> = largest.iter().map(row).collect();
    if !rest.is_empty() {
        let live_bytes = rest.iter().map(|line| line.live_bytes).sum();
        let mut text = format!("from {} other lines", rest.len());
        if let spilled_bytes @ 1.. = rest.iter().map(|line| line.spilled_bytes).sum() {
            text += &format!(", {} more spilled", Bytes(spilled_bytes));
        }
        rows.push(vec![size(live_bytes), "live".into(), text]);
    }
    rows
}

/// What would let go of the most, over all lines.
fn remedy_rows(card: &CardAccount) -> Vec<Vec<String>> {
    let mut kept: BTreeMap<&str, u64> = BTreeMap::new();
    for holder in card.sites.iter().flat_map(|line| &line.kept_by) {
        if let Some(remedy) = &holder.remedy {
            *kept.entry(remedy).or_default() += holder.kept_bytes;
        }
    }
    let mut kept = Vec::from_iter(kept);
    kept.sort_by_key(|&(_, bytes)| Reverse(bytes));
    (kept.into_iter().take(ACCOUNT_REMEDIES))
        .map(|(remedy, bytes)| vec![size(bytes), Printable(remedy).to_string()])
        .collect()
}

/// `rank 3 on node7`, for one of several processes.
pub(super) fn whose(process: &Process) -> Option<String> {
    (process.rank).map(|rank| format!("rank {rank} on {}", Printable(&process.host)))
}

/// Each library's memory by state, and then what else makes up the driver's figure.
fn state_rows(card: &CardAccount) -> Vec<Vec<String>> {
    let columns = 5 + usize::from(card.figures.spilled_bytes > 0);
    let row = |name: &str, cells: [String; 6]| {
        let mut row = vec![Printable(name).to_string()];
        row.extend(cells.into_iter().take(columns));
        row
    };
    let states = |name: &str, it: &Figures| {
        let all = [
            it.live_bytes,
            it.pending_bytes,
            it.cached_bytes,
            it.stranded_bytes,
            it.held_bytes,
            it.spilled_bytes,
        ];
        let cell = |bytes| if bytes > 0 { size(bytes) } else { "-".into() };
        row(name, all.map(cell))
    };
    let under_held = |name, figure: &str| row(name, ["", "", "", "", figure, ""].map(Into::into));
    let titles = ["live", "pending", "cached", "stranded", "held", "spilled"];
    // With no NVML, context overhead cannot be measured.
    let context = match (card.context_bytes, card.driver_bytes) {
        (0, None) => "unknown".into(),
        (bytes, _) => size(bytes),
    };
    let unexplained = card.unexplained_bytes.map_or("unknown".into(), signed);

    let mut rows = vec![row("", titles.map(Into::into))];
    rows.extend((card.libraries.iter()).map(|each| states(&each.library, &each.figures)));
    rows.push(states("in all", &card.figures));
    rows.push(under_held("context", &context));
    rows.push(under_held("unexplained", &unexplained));
    rows
}

impl CardAccount {
    /// The table of its largest lines.
    pub fn lines_text(&self) -> String {
        table(&line_rows(self, ACCOUNT_LINES), |column| column == 0).concat()
    }

    /// The driver's figure for the process, or else as much of that as is known.
    pub(super) fn own_bytes(&self) -> u64 {
        (self.driver_bytes).unwrap_or(self.figures.held_bytes + self.context_bytes)
    }
}

impl fmt::Display for CardAccount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (own, total) = (Bytes(self.own_bytes()), Bytes(self.total_bytes));
        write!(f, "GPU {}: {own} of {total}", self.card)?;
        if let Some(limit_bytes) = self.limit_bytes {
            write!(f, ", under a limit of {}", Bytes(limit_bytes))?;
        }
        writeln!(f)?;
        f.write_str(&table(&state_rows(self), |column| column > 0).concat())?;
        if !self.sites.is_empty() {
            writeln!(f)?;
            f.write_str(&self.lines_text())?;
        }
        if let Some(roles) = &self.roles {
            write!(f, "\n{roles}")?;
        }
        let remedies = remedy_rows(self);
        if !remedies.is_empty() {
            writeln!(f, "\n  To free what the program no longer needs:")?;
            f.write_str(&table(&remedies, |column| column == 0).concat())?;
        }
        let causes: Vec<_> = (self.context.iter())
            .map(|it| format!("{} {}", Printable(&it.cause), Bytes(it.context_bytes)))
            .collect();
        if !causes.is_empty() {
            writeln!(f, "\n  The context: {}.", causes.join(", "))?;
        }
        for source in self.context.iter().flat_map(|it| &it.sources) {
            writeln!(f, "  {source}")?;
        }
        if self.moves.has_moved() {
            writeln!(f, "\n  {}", self.moves)?;
        }
        Ok(())
    }
}

impl fmt::Display for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Pinned host memory: {}", Bytes(self.held_bytes))?;
        let row = |line: &PinnedLine| {
            let (origin, many) = (&line.origin, line.blocks > 1);
            let blocks = many.then(|| format!("{} blocks", line.blocks));
            let remarks: Vec<_> = origin.purpose.iter().cloned().chain(blocks).collect();
            vec![
                size(line.held_bytes),
                Printable(&origin.library).to_string(),
                origin.place.iter().map(ToString::to_string).collect(),
                Printable(&remarks.join(", ")).to_string(),
            ]
        };
        let (largest, rest) = self.sites.split_at(self.sites.len().min(ACCOUNT_LINES));
        let mut rows: Vec<_> = largest.iter().map(row).collect();
        if !rest.is_empty() {
            let bytes = rest.iter().map(|line| line.held_bytes).sum();
            rows.push(vec![size(bytes), "from other lines".into()]);
        }
        f.write_str(&table(&rows, |column| column == 0).concat())?;
        self.caches.iter().try_for_each(|cache| {
            let (library, bytes) = (Printable(&cache.library), Bytes(cache.cached_bytes));
            writeln!(
                f,
                "  {library} caches {bytes} of it, which a trim gives back."
            )
        })
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(whose) = whose(&self.process) {
            writeln!(f, "Process {}, {whose}", self.process.pid)?;
        }
        if self.cards.is_empty() {
            writeln!(f, "Process {} holds no GPU memory.", self.process.pid)?;
        }
        for (index, card) in self.cards.iter().enumerate() {
            write!(f, "{}{card}", if index > 0 { "\n" } else { "" })?;
        }
        if self.pinned.held_bytes > 0 {
            write!(f, "\n{}", self.pinned)?;
        }
        self.notes
            .iter()
            .try_for_each(|note| writeln!(f, "{}", Printable(note)))
    }
}
