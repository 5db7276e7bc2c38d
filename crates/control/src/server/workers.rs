//! The threads that answer. Each kind of request has a queue, and one thread while that has work.
//!
//! So a trim that waits for the GPU does not hold up `ps`. And in a paused process, where every
//! driver call blocks, requests cost a few threads however many come.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ebbtide_ledger::account::Detail;

use super::Service;
use crate::Descriptor;
use crate::ipc::LeaseFile;
use crate::protocol::{Reason, Refusal, Request, reply_line};
use crate::wire::Connection;

const MOST_WAITING: usize = 48;
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(Connection, Request)>,
    /// When the thread, if there is one, took its present request.
    busy_since: Option<Instant>,
}

pub struct Workers {
    service: &'static dyn Service,
    queues: [Mutex<Queue>; 8],
}

/// A request's queue, and how long its thread may be at one request before it counts as stuck.
fn kind(request: &Request) -> (usize, Duration) {
    let (queue, seconds) = match *request {
        Request::Offer { .. } => (0, 1.5),
        Request::Account {
            detail: Detail::Totals,
        } => (1, 5.0),
        Request::Account { .. } => (2, 60.0),
        Request::Trim { caches: false, .. } => (3, 20.0),
        Request::Trim { caches: true, .. } => (4, 30.0),
        Request::Features => (5, 1.5),
        Request::LeaseFile { .. } | Request::Pages { .. } => (6, 10.0),
        Request::MakeWay { .. } => (7, 30.0),
    };
    (queue, Duration::from_secs_f64(seconds))
}

/// A refusal fits in the socket's buffer, so this does not wait.
fn refuse(connection: &Connection, refusal: Refusal) {
    let _ = connection.send(&reply_line(Err::<(), _>(refusal)), Duration::ZERO);
}

impl Workers {
    pub fn new(service: &'static dyn Service) -> &'static Self {
        let queues = Default::default();
        Box::leak(Box::new(Self { service, queues }))
    }

    fn queue(&self, index: usize) -> MutexGuard<'_, Queue> {
        (self.queues[index].lock()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Has a request answered or refused. It does not wait.
    pub fn take(&'static self, connection: Connection, request: Result<Request, Refusal>) {
        let request = match request {
            Ok(request) => request,
            Err(refusal) => return refuse(&connection, refusal),
        };
        let (index, stuck_after) = kind(&request);
        let mut queue = self.queue(index);
        queue.waiting.retain(|(caller, _)| !caller.is_abandoned());
        let stuck = (queue.busy_since).is_some_and(|at| at.elapsed() > stuck_after);
        if stuck || queue.waiting.len() >= MOST_WAITING {
            let refusal = Refusal::new(Reason::Busy, "earlier requests are still unanswered");
            return refuse(&connection, refusal);
        }
        if queue.busy_since.is_none() {
            let builder = thread::Builder::new().name("ebbtide-answer".into());
            if let Err(error) = builder.spawn(move || self.work(index)) {
                return refuse(&connection, Refusal::new(Reason::Unable, error));
            }
            queue.busy_since = Some(Instant::now());
        }
        queue.waiting.push_back((connection, request));
    }

    fn work(&self, index: usize) {
        while let Some((connection, request)) = self.next(index) {
            // A trim that nobody waits for any more would only cost the program its cache.
            if connection.is_abandoned() {
                continue;
            }
            match catch_unwind(AssertUnwindSafe(|| self.answer(request, connection.pid))) {
                Ok((line, descriptors)) => {
                    _ = connection.send_with(&line, &descriptors, REPLY_TIMEOUT)
                }
                Err(_) => refuse(
                    &connection,
                    Refusal::new(Reason::Unable, "a bug in ebbtide"),
                ),
            }
        }
    }

    fn next(&self, index: usize) -> Option<(Connection, Request)> {
        let mut queue = self.queue(index);
        let next = queue.waiting.pop_front();
        queue.busy_since = next.is_some().then(Instant::now);
        next
    }

    fn answer(&self, request: Request, caller: u32) -> (Vec<u8>, Vec<Descriptor>) {
        let mut descriptors = Vec::new();
        let line = match request {
            Request::Account { detail } => reply_line(self.service.account(detail)),
            Request::Features => reply_line(Ok(self.service.features())),
            Request::Offer { uuid } => reply_line(self.service.offer(&uuid)),
            Request::Trim {
                uuid,
                caches,
                timeout_ms,
            } => {
                let timeout = Duration::from_millis(timeout_ms.into()).min(LONGEST_TIMEOUT);
                reply_line(self.service.trim(uuid.as_deref(), caches, timeout))
            }
            Request::MakeWay {
                uuid,
                bytes,
                even_if_busy,
            } => reply_line(Ok(self.service.make_way(
                uuid.as_deref(),
                bytes,
                even_if_busy,
            ))),
            Request::LeaseFile { exporter } => {
                let copy = LeaseFile::of(exporter).and_then(|file| file.copy_for(caller));
                // An answer of `null` would read as none.
                reply_line(copy.map(|copy| descriptors.push(copy)).map(|()| true))
            }
            Request::Pages {
                exporter,
                serial,
                skip_bytes,
            } => {
                let pages =
                    LeaseFile::of(exporter).and_then(|_| self.service.pages(serial, skip_bytes));
                reply_line(pages.map(|(pages, exported)| {
                    descriptors = exported;
                    pages
                }))
            }
        };
        (line, descriptors)
    }
}
