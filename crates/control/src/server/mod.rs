//! A managed process's end of its control socket.
//!
//! One thread reads the requests, and calls nothing that can block. Workers answer them.

mod listener;
mod workers;

use std::io;
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use ebbtide_ledger::account::{Account, Detail};
use rustix::event::PollFlags;

use self::listener::Listener;
use self::workers::Workers;
use crate::Descriptor;
use crate::protocol::{Features, MAX_REQUEST_BYTES, Offer, Pages, Refusal, Request, Trimmed};
use crate::wire::{self, Connection};

/// Each connection uses one of the program's descriptors, so past this many unfinished requests the
/// oldest is dropped.
const MOST_READING: usize = 32;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// How often we check that the socket is still there, and how soon a failure is tried again.
const REPAIR_INTERVAL: Duration = Duration::from_secs(2);

/// Answers requests. Any method may block for ever, and is then not called again meanwhile.
pub trait Service: Sync {
    /// Answers [`Request::Account`].
    fn account(&self, detail: Detail) -> Result<Account, Refusal>;
    /// Answers [`Request::Features`].
    fn features(&self) -> Features;
    /// Answers [`Request::Offer`].
    fn offer(&self, uuid: &str) -> Result<Offer, Refusal>;
    /// Answers [`Request::Trim`].
    fn trim(&self, uuid: Option<&str>, caches: bool, timeout: Duration)
    -> Result<Trimmed, Refusal>;
    /// Answers [`Request::MakeWay`].
    fn make_way(&self, uuid: Option<&str>, bytes: u64, even_if_busy: bool) -> Trimmed;
    /// Answers [`Request::Pages`].
    fn pages(&self, serial: u32, skip_bytes: u64) -> Result<(Pages, Vec<Descriptor>), Refusal>;
}

/// Serves until the process exits, which removes the socket. Call it once. Its threads inherit the
/// caller's signal mask.
pub fn start(service: &'static dyn Service) -> io::Result<()> {
    let listener = Listener::bind()?;
    let builder = thread::Builder::new().name("ebbtide-control".into());
    builder.spawn(move || serve(listener, Workers::new(service)))?;
    Ok(())
}

/// Whether other processes can reach this one.
pub fn is_listening() -> bool {
    Listener::is_bound()
}

fn serve(mut listener: Listener, workers: &'static Workers) {
    // Each with its deadline, oldest first.
    let mut reading: Vec<(Connection, Instant)> = Vec::new();
    loop {
        let sockets = reading.iter().map(|(connection, _)| connection.as_fd());
        let deadline = (reading.first()).map_or(Instant::now() + REPAIR_INTERVAL, |&(_, at)| at);
        wire::wait(sockets.chain([listener.as_fd()]), PollFlags::IN, deadline);
        let accepted = listener.repair().and_then(|()| listener.accept());
        let now = Instant::now();
        match accepted {
            Ok(connection) => reading.extend(connection.map(|it| (it, now + REQUEST_TIMEOUT))),
            // With no descriptor to spare, the call stays in the queue and would wake us at once.
            Err(_) => thread::sleep(REPAIR_INTERVAL / 10),
        }
        for (mut connection, deadline) in std::mem::take(&mut reading) {
            match connection.receive(MAX_REQUEST_BYTES) {
                Ok(Some(line)) => workers.take(connection, Request::from_line(&line)),
                Ok(None) if now < deadline => reading.push((connection, deadline)),
                _ => {}
            }
        }
        reading.drain(..reading.len().saturating_sub(MOST_READING));
    }
}
