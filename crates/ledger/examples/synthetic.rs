//! Writes a made-up recording to standard output, for bench/recordings.py.

use std::io::{self, BufWriter, StdoutLock, Write};

use ebbtide_ledger::recording::{Encoder, Record, Thinner, WHOLE_EVENTS};
use ebbtide_ledger::{Frame, Process, Site};

const MIB: u64 = 1 << 20;
const MANY: u32 = 100_000;
/// The time of one event in a day of training, which then has 2.5 billion.
const BUSY_EVENT_NS: u64 = 34_560;
const DAY_EVENTS: u64 = 2_500_000_000;

struct Program {
    thinner: Thinner,
    encoder: Encoder,
    bytes: Vec<u8>,
    out: BufWriter<StdoutLock<'static>>,
    time_ns: u64,
    event_ns: u64,
    events: u64,
    live_bytes: u64,
    held_bytes: u64,
}

/// Its address and its size.
type Block = (u64, u64);

fn main() -> io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let usage = || io::Error::other("usage: synthetic training|live|sites|marks|day EVENTS");
    let [shape, events] = &arguments[..] else {
        return Err(usage());
    };
    let events = events.parse().map_err(|_| usage())?;
    let mut program = Program::new()?;
    match shape.as_str() {
        "training" => program.train(events)?,
        "day" => program.day(events)?,
        "live" => program.scatter(events, 100, false, u64::MAX)?,
        "sites" => program.scatter(events, MANY, true, u64::MAX)?,
        "marks" => program.scatter(events, MANY, true, events.div_ceil(MANY.into()))?,
        _ => return Err(usage()),
    }
    program.put(|time_ns| Record::End { time_ns })?;
    program.out.flush()
}

impl Program {
    fn new() -> io::Result<Self> {
        let process = Process {
            pid: 4711,
            host: "node".into(),
            command: vec!["python".into(), "train.py".into()],
            ..Process::default()
        };
        let mut bytes = Vec::new();
        let mut program = Self {
            thinner: Thinner::after(WHOLE_EVENTS.into()),
            encoder: Encoder::new(&process, "synthetic", 0, &mut bytes),
            bytes,
            out: BufWriter::new(io::stdout().lock()),
            time_ns: 0,
            event_ns: 2_000_000,
            events: 0,
            live_bytes: 0,
            held_bytes: 0,
        };
        program.put(|_| Record::Card {
            card: 0,
            uuid: "GPU-synthetic".into(),
            total_bytes: 80 << 30,
        })?;
        Ok(program)
    }

    /// Weights, and then steps whose activations pile up and go, each of which leaves a result behind.
    fn train(&mut self, events: u64) -> io::Result<()> {
        let who = ["PyTorch", "PyTorch", "PyTorch", "CuPy", "cuDNN"];
        (0..)
            .zip(who)
            .try_for_each(|(id, library)| self.site(id, library))?;
        self.allocate(4, 256 * MIB)?;
        (0..24).try_for_each(|_| self.allocate(0, 48 * MIB).map(drop))?;
        let mut step = 0;
        while self.events < events {
            self.mark(format!("step {step}"))?;
            let activations = (0..12).map(|_| self.allocate(1, (64 + step * 37 % 32) * MIB));
            for block in activations.collect::<io::Result<Vec<_>>>()? {
                let gradient = self.allocate(2, 40 * MIB)?;
                self.free(block)?;
                self.free(gradient)?;
            }
            self.allocate(3, 24 * MIB)?;
            step += 1;
        }
        Ok(())
    }

    /// A model with 1,000 activations of varying sizes, one of which is kept at every 100th step. With
    /// fewer events than a day has, thinning begins as much earlier.
    fn day(&mut self, events: u64) -> io::Result<()> {
        self.thinner = Thinner::after(events / (DAY_EVENTS / u64::from(WHOLE_EVENTS)));
        self.event_ns = BUSY_EVENT_NS;
        (0..=40).try_for_each(|id| self.site(id, "PyTorch"))?;
        (0..600).try_for_each(|_| self.allocate(40, 8 * MIB).map(drop))?;
        let mut step = 0;
        while self.events < events {
            let bytes = MIB + step * 7919 % 1024 * 1024;
            let activations = (0..1000).map(|index| self.allocate(index % 40, bytes));
            let activations = activations.collect::<io::Result<Vec<_>>>()?;
            for &block in activations[usize::from(step % 100 == 0)..].iter().rev() {
                self.free(block)?;
            }
            step += 1;
        }
        Ok(())
    }

    /// Blocks from each of `sites` in turn. If `frees`, each lives until its site's next.
    fn scatter(&mut self, events: u64, sites: u32, frees: bool, marks_each: u64) -> io::Result<()> {
        (0..sites).try_for_each(|id| self.site(id, ["CuPy", "JAX"][id as usize % 2]))?;
        let (mut blocks, mut marks) = (vec![None; sites as usize], 0);
        for site in (0..sites).cycle() {
            if self.events >= events {
                break;
            } else if self.events / marks_each > marks {
                marks += 1;
                self.mark(format!("step {marks}"))?;
            }
            let block = self.allocate(site, 512 * (1 + self.events % 31))?;
            if let Some(old) = blocks[site as usize].replace(block).filter(|_| frees) {
                self.free(old)?;
            }
        }
        Ok(())
    }

    fn put(&mut self, record: impl FnOnce(u64) -> Record) -> io::Result<()> {
        let write = &mut |it: &_| self.encoder.encode(it, &mut self.bytes);
        self.thinner.put(&record(self.time_ns), write);
        self.out.write_all(&self.bytes)?;
        self.bytes.clear();
        Ok(())
    }

    fn site(&mut self, id: u32, library: &str) -> io::Result<()> {
        let frame = |function: &str, file, line| Frame {
            function: function.into(),
            file: format!("/src/{file}"),
            line,
            module: String::new(),
        };
        let inner = (0..20).map(|depth| frame("_call_impl", "library/module.py", 100 + depth));
        let outer = [
            frame("forward", "model.py", 10 + id),
            frame("step", "train.py", 40 + id % 2),
            frame("<module>", "train.py", 90),
        ];
        let site = Site {
            library: library.into(),
            purpose: None,
            frames: inner.chain(outer).collect(),
            own: Some(20),
        };
        self.put(|_| Record::Site { id, site })
    }

    fn allocate(&mut self, site: u32, bytes: u64) -> io::Result<Block> {
        // Multiplying by an odd number scatters addresses, and never gives one twice in 2^32 events.
        let address = (self.events.wrapping_mul(0x9e37_79b9) % (1 << 32)) << 9;
        self.live_bytes += bytes;
        self.event(|time_ns| Record::Allocate {
            time_ns,
            card: 0,
            address,
            bytes,
            stream: 0,
            site,
        })?;
        if self.live_bytes > self.held_bytes {
            self.held_bytes = self.live_bytes.next_multiple_of(256 * MIB);
            let (held_bytes, context_bytes) = (self.held_bytes, 500 * MIB);
            self.put(|time_ns| Record::Sample {
                time_ns,
                card: 0,
                held_bytes,
                context_bytes,
                driver_bytes: Some(held_bytes + context_bytes),
            })?;
        }
        Ok((address, bytes))
    }

    fn free(&mut self, (address, bytes): Block) -> io::Result<()> {
        self.live_bytes -= bytes;
        self.event(|time_ns| Record::Free {
            time_ns,
            address,
            stream: 0,
        })
    }

    fn event(&mut self, record: impl FnOnce(u64) -> Record) -> io::Result<()> {
        (self.events, self.time_ns) = (self.events + 1, self.time_ns + self.event_ns);
        self.put(record)
    }

    fn mark(&mut self, label: String) -> io::Result<()> {
        self.put(|time_ns| Record::Mark { time_ns, label })
    }
}
