//! Turns events into records, and decides when they are written.

use std::io;
use std::path::Path;
use std::time::{Instant, SystemTime};

use ebbtide_ledger::recording::{Encoder, Record, Thinner, WHOLE_EVENTS};
use ebbtide_ledger::{Moves, Process, Site};
use ebbtide_sites::SiteId;
use foldhash::HashMap;

use super::file::Output;

const BUFFER_BYTES: usize = 64 << 10;
/// Events are written at once, so that a killed program loses none. That costs a system call each, so
/// with more than so many in one tick it stops, until a tick has had fewer.
const MOST_UNBUFFERED_EVENTS: u32 = 32;

/// What allocation calls do not show of a card.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Sample {
    pub held_bytes: u64,
    pub context_bytes: u64,
    pub driver_bytes: Option<u64>,
    pub spilled_bytes: u64,
    pub moves: Moves,
}

pub struct Sink {
    output: Output,
    thinner: Thinner,
    encoder: Encoder,
    buffer: Vec<u8>,
    began: Instant,
    /// Since the last tick.
    events: u32,
    /// Whether the tick before had too many to write each at once.
    was_busy: bool,
    may_buffer: bool,
    /// The address and stream of each free that may yet be refused.
    frees_under_way: Vec<(u64, u64)>,
    named_sites: Vec<bool>,
    /// Each card that has been named, and its last sample.
    cards: HashMap<u32, Option<Sample>>,
}

impl Sink {
    pub fn open(path: &Path, process: &Process, run: &str, began: Instant) -> io::Result<Self> {
        let unix = (SystemTime::now() - began.elapsed()).duration_since(SystemTime::UNIX_EPOCH);
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        let began_unix_ns = unix.map_or(0, |unix| unix.as_nanos() as u64);
        let mut sink = Self {
            output: Output::open(path, process, run)?,
            thinner: Thinner::after(WHOLE_EVENTS.into()),
            encoder: Encoder::new(process, run, began_unix_ns, &mut buffer),
            buffer,
            began,
            events: 0,
            was_busy: false,
            may_buffer: true,
            frees_under_way: Vec::new(),
            named_sites: Vec::new(),
            cards: HashMap::default(),
        };
        sink.flush()?;
        Ok(sink)
    }

    pub fn path(&self) -> &Path {
        &self.output.path
    }

    pub fn now_ns(&self) -> u64 {
        self.began.elapsed().as_nanos() as u64
    }

    pub fn begin_free(&mut self, address: u64, stream: u64) {
        self.frees_under_way.push((address, stream));
    }

    /// Records the free, unless it was refused or has been recorded already.
    pub fn end_free(&mut self, address: u64, succeeded: bool) {
        let index = self.frees_under_way.iter().position(|it| it.0 == address);
        let ended = index.map(|index| self.frees_under_way.swap_remove(index));
        if let Some((address, stream)) = ended.filter(|_| succeeded) {
            let time_ns = self.now_ns();
            self.put(&Record::Free {
                time_ns,
                address,
                stream,
            });
        }
    }

    pub fn knows_site(&self, site: SiteId) -> bool {
        self.named_sites.get(site as usize) == Some(&true)
    }

    pub fn knows_card(&self, card: u32) -> bool {
        self.cards.contains_key(&card)
    }

    pub fn name_site(&mut self, id: SiteId, site: Site) {
        if !self.knows_site(id) {
            let count = self.named_sites.len().max(id as usize + 1);
            self.named_sites.resize(count, false);
            self.named_sites[id as usize] = true;
            self.put(&Record::Site { id, site });
        }
    }

    pub fn name_card(&mut self, card: u32, uuid: String, total_bytes: u64) {
        if !self.knows_card(card) {
            self.cards.insert(card, None);
            self.put(&Record::Card {
                card,
                uuid,
                total_bytes,
            });
        }
    }

    /// The card must have been named.
    pub fn sample(&mut self, card: u32, sample: Sample) {
        if self.cards.insert(card, Some(sample)) == Some(Some(sample)) {
            return;
        }
        self.put(&Record::Sample {
            time_ns: self.now_ns(),
            card,
            held_bytes: sample.held_bytes,
            context_bytes: sample.context_bytes,
            driver_bytes: sample.driver_bytes,
        });
        if sample.moves.has_moved() {
            self.put(&Record::Moves {
                card,
                spilled_bytes: sample.spilled_bytes,
                moves: sample.moves,
            });
        }
    }

    pub fn put(&mut self, record: &Record) {
        (self.thinner).put(record, &mut |it| self.encoder.encode(it, &mut self.buffer));
    }

    /// Writes if that is due.
    pub fn settle(&mut self) -> io::Result<()> {
        self.events = self.events.saturating_add(1);
        let is_hurried = self.was_busy || self.events > MOST_UNBUFFERED_EVENTS;
        if !(is_hurried && self.may_buffer) || self.buffer.len() >= BUFFER_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    pub fn tick(&mut self) -> io::Result<()> {
        let now_ns = self.now_ns();
        (self.thinner).tick(now_ns, &mut |it| self.encoder.encode(it, &mut self.buffer));
        self.was_busy = std::mem::take(&mut self.events) > MOST_UNBUFFERED_EVENTS;
        self.flush()
    }

    /// No tick will come any more.
    pub fn stop_buffering(&mut self) {
        self.may_buffer = false;
    }

    /// Ends the recording without allocating. To end an interval would, so a thinned one stays cut off.
    pub fn end_at_once(&mut self, exit: Record) -> io::Result<()> {
        self.flush()?;
        if !self.thinner.is_thinning() {
            if !self.thinner.has_ended() {
                let time_ns = self.now_ns();
                self.put(&Record::End { time_ns });
            }
            self.put(&exit);
        }
        self.flush()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if !self.buffer.is_empty() {
            self.output.write(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }
}
