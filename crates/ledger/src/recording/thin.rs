//! Keeps a long run's recording small.
//!
//! Time is cut into intervals. A block is written only if it is live at the end of one, or at its
//! card's highest point in one. So the peak and the survivors are exact, no leaked block is lost, and
//! no level is ever too high. What is written keeps its order and its times.

use foldhash::HashMap;

use super::Record;

const SECOND_NS: u64 = 1_000_000_000;
/// The next interval lasts this long for each record of the last. At 250 a second and 30 bytes each,
/// a day takes 0.6 GiB, beside about 1 GiB for the events that are all kept.
const RECORD_NS: u64 = SECOND_NS / 250;
/// A failure may be the program's last act, so it ends its interval at once, unless failures have
/// already used up the records of this much time.
const FAILURES_AHEAD_NS: u64 = 600 * SECOND_NS;

/// A record that waits for the end of its interval, after its number in the order of all.
type Numbered = (u64, Record);

#[derive(Clone, Copy)]
struct Block {
    card: u32,
    bytes: u64,
}

#[derive(Default)]
struct CardInterval {
    live_bytes: u64,
    peak_bytes: u64,
    /// The number of the record that reached the interval's peak.
    peak: u64,
    /// The allocations and frees of blocks that are kept only for that peak.
    at_peak: Vec<Numbered>,
    /// The sample that had most held, and the last.
    samples: [Option<Numbered>; 2],
    peak_held_bytes: u64,
    moves: Option<Numbered>,
}

/// Passes on every record up to a number of events, and only some after that.
#[derive(Default)]
pub struct Thinner {
    whole_events: u64,
    events: u64,
    written_events: u64,
    records: u64,
    has_ended: bool,
    /// When the interval may end.
    due_ns: u64,
    cards: HashMap<u32, CardInterval>,
    /// The live blocks that have been written, by address.
    written: HashMap<u64, Block>,
    /// The others, with their allocations.
    unwritten: HashMap<u64, (Block, Numbered)>,
    /// Of blocks that have been written.
    frees: Vec<Numbered>,
    last_mark: Option<Numbered>,
    last_failure: Option<Numbered>,
}

fn is_event(record: &Record) -> bool {
    matches!(
        record,
        Record::Allocate { .. } | Record::Free { .. } | Record::Failure { .. }
    )
}

impl Thinner {
    /// One that begins to thin after that many allocations, frees and failures.
    pub fn after(whole_events: u64) -> Self {
        Self {
            whole_events,
            ..Self::default()
        }
    }

    /// Whether it has had an end record.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Whether it is holding records back.
    pub fn is_thinning(&self) -> bool {
        self.events > self.whole_events && !self.has_ended
    }

    /// Takes the next record, and gives `write` those that are due.
    pub fn put(&mut self, record: &Record, write: &mut impl FnMut(&Record)) {
        if is_event(record) && !self.has_ended {
            if self.events == self.whole_events {
                self.written_events = self.events;
                write(&Record::Thinned { omitted_events: 0 });
            }
            self.events += 1;
        }
        if !self.is_thinning() {
            self.follow(record);
            return write(record);
        }
        match *record {
            Record::Card { .. }
            | Record::Site { .. }
            | Record::Thinned { .. }
            | Record::Exit { .. } => write(record),
            Record::Allocate {
                time_ns,
                card,
                address,
                bytes,
                stream,
                ..
            } => {
                // An address that comes again has been freed, and the new block may never be written.
                self.free(time_ns, address, stream);
                self.allocate(address, Block { card, bytes }, record);
                self.tick(time_ns, write);
            }
            Record::Free {
                time_ns,
                address,
                stream,
            } => self.free(time_ns, address, stream),
            Record::Failure { time_ns, .. } => {
                self.last_failure = Some(self.number(record.clone()));
                if self.due_ns.saturating_sub(time_ns) < FAILURES_AHEAD_NS {
                    self.end_interval(time_ns, write);
                }
            }
            Record::Mark { .. } => self.last_mark = Some(self.number(record.clone())),
            Record::Sample {
                card, held_bytes, ..
            } => {
                let sample = Some(self.number(record.clone()));
                let card = self.cards.entry(card).or_default();
                card.samples[usize::from(held_bytes <= card.peak_held_bytes)] = sample;
                card.peak_held_bytes = card.peak_held_bytes.max(held_bytes);
            }
            Record::Moves { card, .. } => {
                self.cards.entry(card).or_default().moves = Some(self.number(record.clone()));
            }
            Record::End { time_ns } => {
                self.end_interval(time_ns, write);
                self.has_ended = true;
                write(record);
            }
        }
    }

    /// Ends the interval if it is time. Call it now and then, for a program that has gone idle.
    pub fn tick(&mut self, now_ns: u64, write: &mut impl FnMut(&Record)) {
        if self.is_thinning() && now_ns >= self.due_ns {
            self.end_interval(now_ns, write);
        }
    }

    /// Follows a record that is written at once, since later peaks count its block.
    fn follow(&mut self, record: &Record) {
        let old = match *record {
            Record::Allocate {
                card,
                address,
                bytes,
                ..
            } => {
                let live_bytes = &mut self.cards.entry(card).or_default().live_bytes;
                *live_bytes = live_bytes.wrapping_add(bytes);
                self.written.insert(address, Block { card, bytes })
            }
            Record::Free { address, .. } => self.written.remove(&address),
            Record::End { .. } => return self.has_ended = true,
            _ => None,
        };
        if let Some(block) = old {
            self.uncount(block);
        }
    }

    fn number(&mut self, record: Record) -> Numbered {
        self.records += 1;
        (self.records, record)
    }

    fn uncount(&mut self, block: Block) -> &mut CardInterval {
        let card = self.cards.entry(block.card).or_default();
        card.live_bytes = card.live_bytes.wrapping_sub(block.bytes);
        card
    }

    fn allocate(&mut self, address: u64, block: Block, record: &Record) {
        let allocation = self.number(record.clone());
        let card = self.cards.entry(block.card).or_default();
        card.live_bytes = card.live_bytes.wrapping_add(block.bytes);
        if card.live_bytes > card.peak_bytes {
            (card.peak_bytes, card.peak) = (card.live_bytes, allocation.0);
            card.at_peak.clear();
        }
        self.unwritten.insert(address, (block, allocation));
    }

    fn free(&mut self, time_ns: u64, address: u64, stream: u64) {
        let free = self.number(Record::Free {
            time_ns,
            address,
            stream,
        });
        if let Some((block, allocation)) = self.unwritten.remove(&address) {
            let card = self.uncount(block);
            if allocation.0 <= card.peak {
                card.at_peak.extend([allocation, free]);
            }
        } else if let Some(block) = self.written.remove(&address) {
            self.uncount(block);
            self.frees.push(free);
        }
    }

    fn end_interval(&mut self, now_ns: u64, write: &mut impl FnMut(&Record)) {
        let mut due = std::mem::take(&mut self.frees);
        for (address, (block, allocation)) in self.unwritten.drain() {
            self.written.insert(address, block);
            due.push(allocation);
        }
        for card in self.cards.values_mut() {
            let live_bytes = card.live_bytes;
            let next = CardInterval {
                live_bytes,
                peak_bytes: live_bytes,
                ..CardInterval::default()
            };
            let ended = std::mem::replace(card, next);
            due.extend(ended.at_peak);
            due.extend(ended.samples.into_iter().flatten().chain(ended.moves));
        }
        due.extend(self.last_mark.take());
        due.extend(self.last_failure.take());
        due.sort_unstable_by_key(|it| it.0);
        for (_, record) in &due {
            self.written_events += u64::from(is_event(record));
            write(record);
        }
        if !due.is_empty() {
            let omitted_events = self.events.saturating_sub(self.written_events);
            write(&Record::Thinned { omitted_events });
        }
        let earned_ns = self.due_ns.max(now_ns) + (due.len() as u64 + 1) * RECORD_NS;
        self.due_ns = earned_ns.max(now_ns + SECOND_NS);
    }
}
