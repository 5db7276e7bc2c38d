//! The second pass: follows each block, and takes levels at the points that the first pass chose.

mod card;
mod line;
mod marks;

use std::io;

use ebbtide_settings::Bytes;
use foldhash::HashMap;

pub use self::card::{CardTally, Sampled};
pub use self::line::{Amount, LineTally, LoopCounter, SiteTally};
pub use self::marks::MarkTally;
use super::ages::WINDOWS;
use super::first_pass::{FirstPass, Line, Position};
use super::growth::NOTABLE_BYTES;
use super::marks::Series;
use crate::recording::{Error, Record};

const MAX_LIVE_BLOCKS: usize = 50_000_000;
/// Above any card, and low enough that no sum overflows.
const MAX_LIVE_BYTES: u64 = 1 << 60;

/// Packed, since there may be one for each event.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct LiveBlock {
    bytes: u64,
    /// Its index in `card_sites` times [`WINDOWS`], plus the window in which it was allocated.
    card_site_and_window: u32,
}

pub struct Tally<'s> {
    pub first_pass: &'s FirstPass,
    pub cards: Vec<CardTally>,
    pub lines: Vec<LineTally>,
    pub card_sites: Vec<SiteTally>,
    pub marks: MarkTally,
    pub series: Option<&'s Series>,
    /// When the program began to exit.
    pub exit_ns: Option<u64>,
    /// The clocks of [`FirstPass::failure_onset`].
    onset_clocks: Option<[u64; 2]>,
    position: Position,
    /// Whether the thinned part has begun.
    is_thinned: bool,
    /// By address, in halves so that an entry needs no padding.
    blocks: HashMap<[u32; 2], LiveBlock>,
}

fn key(address: u64) -> [u32; 2] {
    [address as u32, (address >> 32) as u32]
}

/// The first pass knew every card and site, so the file is no longer the one that it read.
fn replaced() -> Error {
    io::Error::other("it was overwritten while it was being read").into()
}

impl<'s> Tally<'s> {
    pub fn new(first_pass: &'s FirstPass, points: usize) -> Self {
        let mut lines = vec![LineTally::default(); first_pass.lines.len()];
        let mut cards: Vec<_> = (first_pass.cards.iter())
            .map(|_| CardTally::new(points / first_pass.cards.len()))
            .collect();
        for (number, line) in first_pass.lines.iter().enumerate() {
            cards[line.card].lines.push(number);
        }
        for card in &mut cards {
            card.assign_layers(first_pass, &mut lines);
        }
        Self {
            first_pass,
            cards,
            lines,
            card_sites: vec![SiteTally::default(); first_pass.card_sites.len()],
            marks: MarkTally::default(),
            series: first_pass.marks.main_series(),
            exit_ns: None,
            onset_clocks: first_pass
                .failure_onset()
                .map(|calls| calls.map(|it| it.clock)),
            position: Position::default(),
            is_thinned: false,
            blocks: HashMap::default(),
        }
    }

    pub fn add(&mut self, record: Record) -> Result<(), Error> {
        self.position.pass(&record);
        match record {
            Record::Allocate {
                card,
                address,
                bytes,
                site,
                ..
            } => {
                // An address that comes again has been freed, as by a reset of its card.
                self.free(address);
                let card_site = self.request(card, site, bytes, false)?;
                self.allocate(address, bytes, card_site)?;
            }
            Record::Free { address, .. } => self.free(address),
            Record::Failure {
                time_ns,
                card,
                bytes,
                site,
            } => {
                let line = self.first_pass.card_sites[self.request(card, site, bytes, true)?].line;
                let live_bytes = self.cards[self.first_pass.lines[line].card].work.live_bytes;
                self.lines[line].fail(time_ns, bytes, live_bytes);
            }
            Record::Mark { time_ns, label } => self.mark(time_ns, label),
            Record::Sample {
                time_ns,
                card,
                held_bytes,
                context_bytes,
                driver_bytes,
            } => {
                let has_exited = self.exit_ns.is_some();
                let card = self.card(card)?;
                card.sample(time_ns, held_bytes, driver_bytes);
                if !has_exited {
                    card.sample_outside(time_ns, held_bytes, context_bytes, driver_bytes);
                }
            }
            Record::Moves {
                card,
                spilled_bytes,
                moves,
            } => {
                let time_ns = self.position.time_ns;
                let card = self.card(card)?;
                card.spilled.add((time_ns, [spilled_bytes]));
                card.moves = moves;
            }
            Record::End { time_ns } if self.exit_ns.is_none() => {
                self.exit_ns = Some(time_ns);
                self.lines
                    .iter_mut()
                    .for_each(|it| it.at_exit = Some(it.live));
            }
            Record::Thinned { .. } => self.is_thinned = true,
            Record::End { .. }
            | Record::Exit { .. }
            | Record::Card { .. }
            | Record::Site { .. } => {}
        }
        Ok(())
    }

    fn card(&mut self, card: u32) -> Result<&mut CardTally, Error> {
        let number = self.first_pass.card_numbers.get(&card);
        Ok(&mut self.cards[*number.ok_or_else(replaced)?])
    }

    /// Takes the levels that are due before a request, and gives its index in `card_sites`.
    fn request(&mut self, card: u32, site: u32, bytes: u64, failed: bool) -> Result<usize, Error> {
        let first_pass = self.first_pass;
        let number = *first_pass
            .card_site_numbers
            .get(&(card, site))
            .ok_or_else(replaced)?;
        let card_site = &first_pass.card_sites[number];
        let request = self.position.request(card_site, bytes, failed);
        let clocks = self.onset_clocks.into_iter();
        if let Some(which) = clocks.flatten().position(|it| it == request.clock) {
            (self.lines.iter_mut()).for_each(|it| it.at_onset[which] = it.live.bytes);
        }
        let Line {
            card,
            pattern,
            first,
            ..
        } = &first_pass.lines[card_site.line];
        self.card_sites[number].requests += 1;
        self.lines[card_site.line].card_live_bytes[usize::from(request.clock > first.clock)] =
            self.cards[*card].work.live_bytes;
        if self.lines[card_site.line].starts_call(&request, pattern) {
            let card = &self.cards[*card];
            let other = card.last_freed_other_than(card_site.line);
            let counter = other.map(|(line, card_site)| LoopCounter {
                line,
                calls: self.lines[line].calls,
                card_site,
                requests: self.card_sites[card_site].requests,
            });
            self.lines[card_site.line].start_call(pattern.calls().count, card.work, counter);
        }
        Ok(number)
    }

    fn allocate(&mut self, address: u64, bytes: u64, card_site: usize) -> Result<(), Error> {
        let known = &self.first_pass.card_sites[card_site];
        let number = known.line;
        let card = &mut self.cards[self.first_pass.lines[number].card];
        if self.blocks.len() == MAX_LIVE_BLOCKS || card.work.live_bytes + bytes > MAX_LIVE_BYTES {
            let most = Bytes(MAX_LIVE_BYTES);
            let most = format!("{MAX_LIVE_BLOCKS} live blocks, and {most} live on a card,");
            return Err(Error::TooLarge(most));
        }
        let site = &mut self.card_sites[card_site];
        let live = site.change(card.peaks);
        live.add(bytes);
        let (live_bytes, window) = (live.bytes, self.first_pass.window(number, self.position));
        if known.allocated_bytes >= NOTABLE_BYTES && known.requests >= 3 {
            (site.ages.get_or_insert_default()).allocate(window, bytes, live_bytes);
        }
        let line = &mut self.lines[number];
        line.allocate(bytes, known.could_reuse_a_buffer);
        card.allocate(self.position.time_ns, number, line, bytes);
        let card_site_and_window = (card_site * WINDOWS + window) as u32;
        self.blocks.insert(
            key(address),
            LiveBlock {
                bytes,
                card_site_and_window,
            },
        );
        Ok(())
    }

    fn free(&mut self, address: u64) {
        if let Some(block) = self.blocks.remove(&key(address)) {
            let (bytes, packed) = (block.bytes, block.card_site_and_window as usize);
            let (card_site, born) = (packed / WINDOWS, packed % WINDOWS);
            let number = self.first_pass.card_sites[card_site].line;
            let card = &mut self.cards[self.first_pass.lines[number].card];
            let site = &mut self.card_sites[card_site];
            site.change(card.peaks).remove(bytes);
            if self.position.clock < self.first_pass.lines[number].last.clock
                && let Some(ages) = &mut site.ages
            {
                ages.free(born, self.first_pass.window(number, self.position), bytes);
            }
            let line = &mut self.lines[number];
            line.live.remove(bytes);
            card.free(self.position.time_ns, (number, card_site), line, bytes);
        }
    }
}
