//! Programs, as the recordings that they would leave.

mod figures;
mod growth;
mod library_loops;
mod thinned;

use std::io::Cursor;

use foldhash::HashMap;

use super::{Finding, Summary, findings, summarise};
use crate::recording::{Encoder, Record, Thinner};
use crate::{Frame, Process, Site};

const MIB: u64 = 1 << 20;
const SECOND_NS: u64 = 1_000_000_000;

struct Program {
    thinner: Thinner,
    encoder: Encoder,
    file: Vec<u8>,
    sites: Vec<Site>,
    /// Of [`Program::allocate_under`], which is called too often to build a site each time.
    python_sites: HashMap<(u32, Vec<u32>), u32>,
    time_ns: u64,
    /// How long each record takes.
    event_ns: u64,
    blocks: u64,
    /// The line of `main` from which all is called.
    caller: u32,
}

impl Program {
    fn new() -> Self {
        Self::thinned_after(u64::MAX)
    }

    fn thinned_after(whole_events: u64) -> Self {
        let mut file = Vec::new();
        let mut program = Self {
            thinner: Thinner::after(whole_events),
            encoder: Encoder::new(&Process::default(), "", 0, &mut file),
            file,
            sites: Vec::new(),
            python_sites: HashMap::default(),
            event_ns: 1000,
            time_ns: 0,
            blocks: 0,
            caller: 1,
        };
        program.put(|_| Record::Card {
            card: 0,
            uuid: String::new(),
            total_bytes: 1 << 34,
        });
        program
    }

    fn put(&mut self, record: impl FnOnce(u64) -> Record) {
        self.time_ns += self.event_ns;
        let write = &mut |it: &_| self.encoder.encode(it, &mut self.file);
        self.thinner.put(&record(self.time_ns), write);
    }

    /// `who` is a library, then perhaps `/` and its inner function, which may be a purpose.
    fn site(&mut self, who: &str, line: u32) -> u32 {
        let (library, function) = who.split_once('/').unwrap_or((who, ""));
        let frame = |function: &str, file: &str, line| Frame {
            function: function.into(),
            file: file.into(),
            line,
            module: String::new(),
        };
        let site = Site {
            library: library.into(),
            purpose: function.contains(' ').then(|| function.into()),
            frames: vec![
                frame(function, "", 0),
                frame("solve", "/src/solve.f90", line),
                frame("main", "/src/main.f90", self.caller),
            ],
            own: Some(1),
        };
        self.intern(site)
    }

    fn intern(&mut self, site: Site) -> u32 {
        let known = self.sites.iter().position(|it| *it == site);
        let id = known.unwrap_or(self.sites.len()) as u32;
        if known.is_none() {
            self.sites.push(site.clone());
            self.put(|_| Record::Site { id, site });
        }
        id
    }

    fn allocate(&mut self, who: &str, line: u32, bytes: u64) -> u64 {
        let site = self.site(who, line);
        self.allocate_at(site, bytes)
    }

    /// `inner` has the file, function and line of installed Python code, innermost first.
    fn allocate_under(
        &mut self,
        library: &str,
        inner: &[(&str, &str, u32)],
        line: u32,
        bytes: u64,
    ) -> u64 {
        let key = (line, inner.iter().map(|it| it.2).collect());
        let site = self.python_sites.get(&key).copied().unwrap_or_else(|| {
            let frame = |file, function: &str, line| Frame {
                function: function.into(),
                file,
                line,
                module: String::new(),
            };
            // The environment's folder must not make every package look like PyTorch.
            let installed = inner
                .iter()
                .map(|it| frame(format!("/opt/torch/site-packages/{}", it.0), it.1, it.2));
            self.intern(Site {
                library: library.into(),
                purpose: None,
                frames: installed
                    .chain([frame("train.py".into(), "<module>", line)])
                    .collect(),
                own: Some(inner.len()),
            })
        });
        self.python_sites.insert(key, site);
        self.allocate_at(site, bytes)
    }

    fn allocate_at(&mut self, site: u32, bytes: u64) -> u64 {
        self.blocks += 1;
        let address = self.blocks << 32;
        self.put(|time_ns| Record::Allocate {
            time_ns,
            card: 0,
            address,
            bytes,
            stream: 0,
            site,
        });
        address
    }

    fn free(&mut self, address: u64) {
        self.put(|time_ns| Record::Free {
            time_ns,
            address,
            stream: 0,
        });
    }

    fn temporary(&mut self, who: &str, line: u32, bytes: u64) {
        let block = self.allocate(who, line, bytes);
        self.free(block);
    }

    fn fail(&mut self, who: &str, line: u32, bytes: u64) {
        let site = self.site(who, line);
        self.put(|time_ns| Record::Failure {
            time_ns,
            card: 0,
            bytes,
            site,
        });
    }

    fn mark(&mut self, label: impl Into<String>) {
        let label = label.into();
        self.put(|time_ns| Record::Mark { time_ns, label });
    }

    fn exit(&mut self) {
        self.put(|time_ns| Record::End { time_ns });
    }

    fn summary(&self) -> Summary {
        summarise(Cursor::new(&self.file), 100).unwrap()
    }

    fn findings(&self) -> Vec<Finding> {
        findings([&self.summary()])
    }
}
