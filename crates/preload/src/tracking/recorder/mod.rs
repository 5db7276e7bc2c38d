//! `--record`. The file is opened at the process's first use of a card, so that launchers and shells
//! under the same `run` write none. Whatever goes wrong ends the recording, and not the program.
//!
//! Naming a site can take the loader's lock, so it is never done under ours.

mod file;
mod sink;

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use ebbtide_cuda::Stream;
use ebbtide_ledger::Printable;
use ebbtide_ledger::recording::Record;
use ebbtide_os::process::{self, say};
use ebbtide_sites::SiteId;
use parking_lot::Mutex;

use self::sink::{Sample, Sink};
use super::events::{self, AllocEvent};
use crate::report::{account, exit_report};
use crate::state::{self, State};

const TICK: Duration = Duration::from_millis(100);
const MOST_EARLY_MARKS: usize = 10_000;

enum Stage {
    /// With the marks that have come so far, and the process that made them.
    Early(Vec<(u32, Instant, String)>),
    Open(Box<Sink>),
    Over,
}

static STAGE: Mutex<Stage> = Mutex::new(Stage::Early(Vec::new()));

fn give_up(stage: &mut Stage, path: &std::path::Path, error: &io::Error) {
    say(format_args!(
        "cannot record to {}: {error}; the program goes on unrecorded",
        Printable(&path.to_string_lossy())
    ));
    events::set_recording(false);
    *stage = Stage::Over;
}

/// Runs `action` on the open recording, if there is one.
fn with_sink(action: impl FnOnce(&mut Sink) -> io::Result<()>) {
    if process::is_fork() {
        return;
    }
    let stage = &mut *STAGE.lock();
    if let Stage::Open(sink) = stage
        && let Err(error) = action(sink)
    {
        let path = sink.path().to_owned();
        give_up(stage, &path, &error);
    }
}

/// Opens the file, if there is to be one and it is not open yet.
pub fn start(state: &'static State) {
    static STARTED: AtomicBool = AtomicBool::new(false);
    let Some(path) = state.settings.record.as_deref() else {
        return;
    };
    if !events::is_recording_to_a_file()
        || !process::is_running()
        || STARTED.load(Ordering::Acquire)
    {
        return;
    }
    let process = account::process(state);
    {
        let stage = &mut *STAGE.lock();
        let Stage::Early(marks) = stage else { return };
        let mut marks = std::mem::take(marks);
        marks.retain(|&(pid, ..)| pid == process.pid);
        let began = marks.first().map_or_else(Instant::now, |&(_, at, _)| at);
        let run = (state.settings.record_run.clone())
            .unwrap_or_else(|| format!("{}.{}.{began:?}", process.host, process.pid));
        let mut sink = match Sink::open(path, &process, &run, began) {
            Ok(sink) => sink,
            Err(error) => return give_up(stage, path, &error),
        };
        for (_, at, label) in marks {
            let time_ns = (at - began).as_nanos() as u64;
            sink.put(&Record::Mark { time_ns, label });
        }
        *stage = Stage::Open(Box::new(sink));
        STARTED.store(true, Ordering::Release);
    }
    exit_report::note_owner();
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    unsafe { exit_report::on_exit(exited, std::ptr::null_mut()) };
    if !process::spawn(c"ebbtide-record", move || tick(state)) {
        with_sink(|sink| {
            sink.stop_buffering();
            Ok(())
        });
    }
}

fn tick(state: &'static State) {
    while events::is_recording_to_a_file() {
        thread::sleep(TICK);
        if process::in_background(|| sample(state)).is_none() {
            return;
        }
        with_sink(Sink::tick);
    }
}

/// What is live now has survived. Python says so before it drops its modules' variables.
pub fn exiting() {
    static SAID: AtomicBool = AtomicBool::new(false);
    if !events::is_recording_to_a_file() || SAID.swap(true, Ordering::Relaxed) {
        return;
    }
    if let Some(state) = state::built().filter(|_| process::is_running()) {
        sample(state);
    }
    with_sink(|sink| {
        sink.put(&Record::End {
            time_ns: sink.now_ns(),
        });
        sink.stop_buffering();
        sink.flush()
    });
}

extern "C" fn exited(status: c_int, _: *mut c_void) {
    exiting();
    with_sink(|sink| {
        sink.put(&exit_record(status));
        sink.flush()
    });
}

/// A parent sees only the lowest byte.
fn exit_record(status: c_int) -> Record {
    let status = (status as u8).into();
    Record::Exit { status }
}

/// For `_exit`, which a signal handler may call: it waits for no lock, and allocates nothing.
pub fn end_at_once(status: c_int) {
    if events::is_recording_to_a_file()
        && !process::is_fork()
        && let Some(mut stage) = STAGE.try_lock()
        && let Stage::Open(sink) = &mut *stage
    {
        let _ = sink.end_at_once(exit_record(status));
    }
}

fn sample(state: &'static State) {
    for card in state.engine.cards().in_use() {
        let (device, reading) = (card.device(), card.meter().reading());
        let (index, stats) = (device.index() as u32, card.moves());
        let sample = Sample {
            held_bytes: reading.held_bytes,
            context_bytes: reading.overhead.total_bytes(),
            driver_bytes: reading.driver_bytes,
            spilled_bytes: stats.spilled_bytes,
            moves: (&stats).into(),
        };
        with_sink(|sink| {
            sink.name_card(index, device.uuid().into(), device.total_bytes());
            sink.sample(index, sample);
            Ok(())
        });
    }
}

/// Records an event, after its card and its site if they are new.
fn event(state: &'static State, card: usize, site: SiteId, record: impl Fn(&mut Sink) -> Record) {
    start(state);
    let put = |sink: &mut Sink| {
        let record = record(sink);
        sink.put(&record);
        sink.settle()
    };
    let mut is_new = false;
    with_sink(|sink| {
        is_new = !sink.knows_card(card as u32) || !sink.knows_site(site);
        if is_new { Ok(()) } else { put(sink) }
    });
    if is_new {
        let device = state.engine.cards().get(card).map(|card| card.device());
        let (uuid, total_bytes) = device.map_or(("", 0), |it| (it.uuid(), it.total_bytes()));
        let described = ebbtide_sites::describe(site);
        with_sink(|sink| {
            sink.name_card(card as u32, uuid.into(), total_bytes);
            sink.name_site(site, described);
            put(sink)
        });
    }
}

fn stream_number(stream: Stream) -> u64 {
    if stream == Stream::LEGACY {
        0
    } else {
        stream.as_raw() as u64
    }
}

pub fn allocated(state: &'static State, allocated: AllocEvent) {
    let (card, address, site) = (allocated.card, allocated.address, allocated.site);
    event(state, card, site, |sink| {
        // Another thread's free of this address has succeeded, though it has not said so yet.
        sink.end_free(address, true);
        Record::Allocate {
            time_ns: sink.now_ns(),
            card: card as u32,
            address,
            bytes: allocated.bytes,
            stream: stream_number(allocated.stream),
            site,
        }
    });
}

#[cold]
pub fn begin_free(address: u64, stream: Stream) {
    with_sink(|sink| {
        sink.begin_free(address, stream_number(stream));
        Ok(())
    });
}

#[cold]
pub fn end_free(address: u64, succeeded: bool) {
    with_sink(|sink| {
        sink.end_free(address, succeeded);
        sink.settle()
    });
}

pub fn failed(state: &'static State, card: usize, bytes: u64, site: SiteId) {
    if events::is_recording_to_a_file() {
        start(state);
        sample(state);
        event(state, card, site, |sink| Record::Failure {
            time_ns: sink.now_ns(),
            card: card as u32,
            bytes,
            site,
        });
        with_sink(Sink::flush);
    }
}

pub fn mark(label: &str) {
    let wanted = match state::built() {
        Some(_) => events::is_recording_to_a_file(),
        None => ebbtide_settings::Settings::from_env().0.record.is_some(),
    };
    if !wanted || process::is_fork() {
        return;
    }
    if let Stage::Early(marks) = &mut *STAGE.lock() {
        if marks.len() < MOST_EARLY_MARKS {
            marks.push((std::process::id(), Instant::now(), label.to_owned()));
        }
        return;
    }
    if let Some(state) = state::built().filter(|_| process::is_running()) {
        sample(state);
    }
    with_sink(|sink| {
        let (time_ns, label) = (sink.now_ns(), label.to_owned());
        sink.put(&Record::Mark { time_ns, label });
        sink.settle()
    });
}
