//! Bytes to records.

use std::io::Read;

use ebbtide_settings::{Bytes, Size};
use foldhash::HashSet;
use serde::Deserialize;

use super::framing::Bodies;
use super::wire::{self, Previous};
use super::{Error, Header, Record};
use crate::{Frame, Process, Site};

const MAX_CARDS: usize = 256;
const MAX_SITES: usize = 1_000_000;
/// Of all frame and site records together, since their readers keep them.
const MAX_NAMES_BYTES: usize = 256 << 20;
const MAX_FRAMES: usize = 2_000_000;

/// Reads a file's header, and little more of it.
pub fn read_header(file: impl Read) -> Result<Header, Error> {
    Reader::new(file).map(|reader| reader.header)
}

/// A file's records, up to its last whole one or its first error. It buffers, and never seeks.
///
/// Each card and site that a record names has come before it.
pub struct Reader<R> {
    bodies: Bodies<R>,
    header: Header,
    previous: Previous,
    /// A body with its variant's index in front, as postcard reads an enum.
    tagged: Vec<u8>,
    frames: Vec<Frame>,
    cards: HashSet<u32>,
    sites: HashSet<u32>,
    names_bytes: usize,
    ended: bool,
    finished: bool,
}

/// A site whose frames are still indices into the reader's.
pub(crate) struct Stack {
    pub library: String,
    pub purpose: Option<String>,
    pub own: Option<usize>,
    pub frames: Vec<u32>,
}

/// A record, with no copies made of a site's frames.
pub(crate) enum Entry {
    Site(u32, Stack),
    Other(Record),
}

impl<R: Read> Reader<R> {
    /// Reads the header.
    pub fn new(file: R) -> Result<Self, Error> {
        let mut bodies = Bodies::new(file)?;
        let (kind, body) = bodies.next()?.ok_or(Error::NoHeader)?;
        let header = header(body).filter(|_| kind == wire::HEADER);
        Ok(Self {
            header: header.ok_or_else(|| bodies.damaged("its header is malformed"))?,
            bodies,
            previous: Previous::default(),
            tagged: Vec::new(),
            frames: Vec::new(),
            cards: HashSet::default(),
            sites: HashSet::default(),
            names_bytes: 0,
            ended: false,
            finished: false,
        })
    }

    /// Whose recording it is.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// After the last record: whether the file stops before the program's exit, or inside a record.
    pub fn is_cut_off(&self) -> bool {
        !self.ended || self.bodies.has_remainder()
    }

    /// After the last record: how much of the file has been used.
    pub fn whole_bytes(&self) -> u64 {
        self.bodies.offset()
    }

    /// The frames that each [`Stack`] refers to.
    pub(crate) fn into_frames(self) -> Vec<Frame> {
        self.frames
    }

    /// Must not be called again after the end, or an error.
    pub(crate) fn next_entry(&mut self) -> Result<Option<Entry>, Error> {
        const MALFORMED: &str = "a record's fields are malformed";
        while let Some((kind, body)) = self.bodies.next()? {
            let body_bytes = body.len();
            match kind {
                wire::FRAME => {
                    let frame = frame(body).ok_or_else(|| self.bodies.damaged(MALFORMED))?;
                    self.frames.push(frame);
                    self.count_name(body_bytes)?;
                }
                wire::SITE => {
                    let site = site(body, self.frames.len());
                    let (id, stack) = site.ok_or_else(|| self.bodies.damaged(MALFORMED))?;
                    if !self.sites.insert(id) {
                        return Err(self.bodies.damaged(format!("site {id} is named twice")));
                    }
                    self.count_name(body_bytes + size_of_val(&*stack.frames))?;
                    return Ok(Some(Entry::Site(id, stack)));
                }
                wire::HEADER => return Err(self.bodies.damaged("it has a second header")),
                _ => {
                    // A later ebbtide may add kinds.
                    let Some(variant) = wire::KINDS.iter().position(|&it| it == kind) else {
                        continue;
                    };
                    self.tagged.clear();
                    self.tagged.push(variant as u8);
                    self.tagged.extend(body);
                    let record = parse(&self.tagged).and_then(|it| self.previous.add_to(it));
                    let record = record.ok_or_else(|| self.bodies.damaged(MALFORMED))?;
                    self.check(&record)?;
                    return Ok(Some(Entry::Other(record)));
                }
            }
        }
        Ok(None)
    }

    fn count_name(&mut self, bytes: usize) -> Result<(), Error> {
        self.names_bytes += bytes;
        Err(Error::TooLarge(if self.sites.len() > MAX_SITES {
            format!("{MAX_SITES} sites")
        } else if self.frames.len() > MAX_FRAMES {
            format!("{MAX_FRAMES} different frames")
        } else if self.names_bytes > MAX_NAMES_BYTES {
            format!("{} of frames and sites", Bytes(MAX_NAMES_BYTES as u64))
        } else {
            return Ok(());
        }))
    }

    fn check(&mut self, record: &Record) -> Result<(), Error> {
        let problem = match *record {
            Record::Card { card, .. } => {
                self.cards.insert(card);
                if self.cards.len() > MAX_CARDS {
                    return Err(Error::TooLarge(format!("{MAX_CARDS} cards")));
                }
                return Ok(());
            }
            Record::Allocate { card, .. }
            | Record::Failure { card, .. }
            | Record::Sample { card, .. }
            | Record::Moves { card, .. }
                if !self.cards.contains(&card) =>
            {
                format!("card {card} is used before it is named")
            }
            Record::Allocate { site, .. } | Record::Failure { site, .. }
                if !self.sites.contains(&site) =>
            {
                format!("site {site} is used before it is named")
            }
            Record::Allocate { bytes, .. } if bytes > Size::MAX_BYTES => {
                format!("a block has more than {}", Bytes(Size::MAX_BYTES))
            }
            _ => {
                self.ended |= matches!(record, Record::End { .. });
                return Ok(());
            }
        };
        Err(self.bodies.damaged(problem))
    }

    fn expand(&self, entry: Entry) -> Record {
        match entry {
            Entry::Other(record) => record,
            Entry::Site(id, stack) => {
                let frames = stack.frames.iter();
                let site = Site {
                    library: stack.library,
                    purpose: stack.purpose,
                    frames: frames.map(|&it| self.frames[it as usize].clone()).collect(),
                    own: stack.own,
                };
                Record::Site { id, site }
            }
        }
    }
}

impl<R: Read> Iterator for Reader<R> {
    type Item = Result<Record, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.finished {
            return None;
        }
        let entry = self.next_entry().transpose();
        self.finished = !matches!(entry, Some(Ok(_)));
        Some(entry?.map(|entry| self.expand(entry)))
    }
}

/// Bytes after the known fields are a later ebbtide's, and are ignored.
fn parse<'b, T: Deserialize<'b>>(body: &'b [u8]) -> Option<T> {
    postcard::from_bytes(body).ok()
}

#[derive(Deserialize)]
struct Text(#[serde(with = "wire::text")] String);

fn header(body: &[u8]) -> Option<Header> {
    let (Text(run), began_unix_ns, pid, Text(host), rank, Text(pool), command) = parse(body)?;
    let command: Vec<Text> = command;
    let command = command.into_iter().map(|argument| argument.0).collect();
    Some(Header {
        process: Process {
            pid,
            host,
            rank,
            command,
            pool,
        },
        run,
        began_unix_ns,
    })
}

fn frame(body: &[u8]) -> Option<Frame> {
    let (Text(function), Text(file), line, Text(module)) = parse(body)?;
    Some(Frame {
        function,
        file,
        line,
        module,
    })
}

fn site(body: &[u8], known_frames: usize) -> Option<(u32, Stack)> {
    let (id, Text(library), Text(purpose), own, frames) = parse(body)?;
    let purpose = Some(purpose).filter(|purpose| !purpose.is_empty());
    let stack = Stack {
        library,
        purpose,
        own,
        frames,
    };
    let is_sound = stack.frames.len() <= wire::MAX_STACK_FRAMES
        && stack.frames.iter().all(|&it| (it as usize) < known_frames)
        && stack.own.is_none_or(|own| own < stack.frames.len());
    is_sound.then_some((id, stack))
}
