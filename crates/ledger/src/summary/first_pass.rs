//! The first pass: who allocates, how often, and whether a failure ends the program.

use std::io::Read;

use foldhash::HashMap;

use super::Thinned;
use super::ages::WINDOWS;
use super::calls::{CallPattern, CallStart, Request};
use super::frames::Frames;
use super::marks::Marks;
use super::names::{NamedSite, Path};
use crate::account::Origin;
use crate::recording::{Entry, Error, Header, Reader, Record, Stack};

const MAX_CARD_SITES: usize = 1_000_000;
/// A program that is dying may still make a few requests, to print or save.
const LAST_REQUESTS: u64 = 16;

pub struct CardInfo {
    pub card: u32,
    pub uuid: String,
    pub total_bytes: u64,
}

/// One site on one card.
pub struct CardSite {
    pub site: u32,
    pub line: usize,
    pub path: Path,
    pub requests: u64,
    pub allocated_bytes: u64,
    pub could_reuse_a_buffer: bool,
}

/// One origin on one card.
pub struct Line {
    pub card: usize,
    origin: u32,
    pub card_sites: Vec<usize>,
    pub pattern: CallPattern,
    pub allocated_bytes: u64,
    /// At its first request, and at its last.
    pub first: Position,
    pub last: Position,
}

/// How far a pass has got. Both passes count alike, so that they find the same calls.
#[derive(Clone, Copy, Default)]
pub struct Position {
    pub clock: u64,
    pub event: u64,
    pub time_ns: u64,
}

impl Position {
    pub fn pass(&mut self, record: &Record) {
        match *record {
            Record::Allocate { time_ns, .. } | Record::Failure { time_ns, .. } => {
                (self.clock, self.event, self.time_ns) = (self.clock + 1, self.event + 1, time_ns);
            }
            Record::Free { time_ns, .. } | Record::Mark { time_ns, .. } => {
                (self.event, self.time_ns) = (self.event + 1, time_ns);
            }
            Record::Sample { time_ns, .. } | Record::End { time_ns } => self.time_ns = time_ns,
            Record::Card { .. }
            | Record::Moves { .. }
            | Record::Thinned { .. }
            | Record::Exit { .. }
            | Record::Site { .. } => {}
        }
    }

    /// The request that has just been passed.
    pub fn request(&self, card_site: &CardSite, bytes: u64, failed: bool) -> Request {
        Request {
            clock: self.clock,
            event: self.event,
            time_ns: self.time_ns,
            bytes,
            path: card_site.path,
            failed,
        }
    }
}

#[derive(Default)]
pub struct FirstPass {
    pub header: Header,
    pub cut_off: bool,
    pub exit_status: Option<u32>,
    pub whole_bytes: u64,
    pub end: Position,
    pub last_request_ns: u64,
    pub thinning: Option<Thinned>,
    pub frames: Frames,
    pub sites: HashMap<u32, NamedSite>,
    pub marks: Marks,
    pub cards: Vec<CardInfo>,
    pub lines: Vec<Line>,
    pub card_sites: Vec<CardSite>,
    pub card_numbers: HashMap<u32, usize>,
    /// By card and site, as the file names them.
    pub card_site_numbers: HashMap<(u32, u32), usize>,
    /// By library, purpose and the number of the user's frame.
    origins: HashMap<(String, Option<String>, Option<u32>), u32>,
    line_numbers: HashMap<(usize, u32), usize>,
    last_failed_line: Option<usize>,
    last_request_failed: bool,
}

impl FirstPass {
    pub fn read(mut reader: Reader<impl Read>) -> Result<Self, Error> {
        let mut first_pass = Self::default();
        while let Some(entry) = reader.next_entry()? {
            match entry {
                Entry::Site(id, stack) => first_pass.add_site(id, stack),
                Entry::Other(record) => first_pass.add(record)?,
            }
        }
        first_pass.header = reader.header().clone();
        (first_pass.cut_off, first_pass.whole_bytes) = (reader.is_cut_off(), reader.whole_bytes());
        first_pass.frames = Frames::new(reader.into_frames());
        for card_site in &mut first_pass.card_sites {
            let stack = &first_pass.sites[&card_site.site].stack;
            card_site.could_reuse_a_buffer = first_pass.frames.could_reuse_a_buffer(stack);
        }
        Ok(first_pass)
    }

    fn add_site(&mut self, id: u32, stack: Stack) {
        let place = stack.own.map(|own| stack.frames[own]);
        let key = (stack.library.clone(), stack.purpose.clone(), place);
        let origin = *self.origins.entry(key).or_insert(id);
        self.sites.insert(id, NamedSite::new(stack, origin));
    }

    fn add(&mut self, record: Record) -> Result<(), Error> {
        self.end.pass(&record);
        match record {
            Record::Card {
                card,
                uuid,
                total_bytes,
            } if !self.card_numbers.contains_key(&card) => {
                self.card_numbers.insert(card, self.cards.len());
                self.cards.push(CardInfo {
                    card,
                    uuid,
                    total_bytes,
                });
            }
            Record::Allocate {
                card, bytes, site, ..
            } => self.request(card, site, bytes, false)?,
            Record::Failure {
                card, bytes, site, ..
            } => self.request(card, site, bytes, true)?,
            Record::Mark { label, .. } => self.marks.add(label, self.end.clock),
            Record::Exit { status } => self.exit_status = Some(status),
            Record::Thinned { omitted_events } => {
                let from_ns = self.thinning.map_or(self.end.time_ns, |it| it.from_ns);
                self.thinning = Some(Thinned {
                    from_ns,
                    omitted_events,
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn request(&mut self, card: u32, site: u32, bytes: u64, failed: bool) -> Result<(), Error> {
        let card_site = match self.card_site_numbers.get(&(card, site)) {
            Some(&card_site) => card_site,
            None => self.new_card_site(card, site)?,
        };
        let card_site = &mut self.card_sites[card_site];
        let line = &mut self.lines[card_site.line];
        line.pattern
            .add(&self.end.request(card_site, bytes, failed));
        (line.last, self.last_request_ns) = (self.end, self.end.time_ns);
        card_site.requests += 1;
        self.last_request_failed = failed;
        if failed {
            self.last_failed_line = Some(card_site.line);
        } else {
            line.allocated_bytes = line.allocated_bytes.saturating_add(bytes);
            card_site.allocated_bytes = card_site.allocated_bytes.saturating_add(bytes);
        }
        Ok(())
    }

    fn new_card_site(&mut self, card: u32, site: u32) -> Result<usize, Error> {
        if self.card_sites.len() == MAX_CARD_SITES {
            let most = format!("{MAX_CARD_SITES} sites on all its cards together");
            return Err(Error::TooLarge(most));
        }
        self.card_site_numbers
            .insert((card, site), self.card_sites.len());
        let (card, named) = (self.card_numbers[&card], &self.sites[&site]);
        let line = *(self.line_numbers.entry((card, named.origin))).or_insert_with(|| {
            self.lines.push(Line {
                card,
                origin: named.origin,
                card_sites: Vec::new(),
                pattern: CallPattern::default(),
                allocated_bytes: 0,
                first: self.end,
                last: self.end,
            });
            self.lines.len() - 1
        });
        self.lines[line].card_sites.push(self.card_sites.len());
        self.card_sites.push(CardSite {
            site,
            line,
            path: named.path,
            requests: 0,
            allocated_bytes: 0,
            could_reuse_a_buffer: false,
        });
        Ok(self.card_sites.len() - 1)
    }

    /// The stack of a site that has this line's origin.
    pub fn stack(&self, line: usize) -> &Stack {
        &self.sites[&self.lines[line].origin].stack
    }

    pub fn origin(&self, line: usize) -> Origin {
        let stack = self.stack(line);
        Origin {
            library: stack.library.clone(),
            purpose: stack.purpose.clone(),
            place: (stack.own).map(|own| self.frames.get(stack.frames[own]).clone()),
        }
    }

    /// Which of a line's [`WINDOWS`] a position is in, from its first request to its last. They go by
    /// requests, since one step may take as long as all the others, unless requests are missing.
    pub fn window(&self, line: usize, position: Position) -> usize {
        let Line { first, last, .. } = self.lines[line];
        let [first, at, last] = [first, position, last].map(|it| match self.thinning {
            Some(_) => u128::from(it.time_ns),
            None => u128::from(it.clock),
        });
        ((at.clamp(first, last) - first) * WINDOWS as u128 / (last - first + 1)) as usize
    }

    /// The line whose failure ended the program's work.
    pub fn fatal_line(&self) -> Option<usize> {
        // A status of 0 is not enough by itself: Fortran's `stop` gives that, whatever the reason.
        if self.exit_status == Some(0) && !self.last_request_failed {
            return None;
        }
        self.last_failed_line.filter(|&line| {
            let pattern = &self.lines[line].pattern;
            pattern.last_failed && self.end.clock - pattern.last_clock <= LAST_REQUESTS
        })
    }

    /// That line's last call that succeeded, and the next.
    pub fn failure_onset(&self) -> Option<[CallStart; 2]> {
        self.lines[self.fatal_line()?].pattern.calls().failure_onset
    }
}
