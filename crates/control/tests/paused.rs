//! A process whose every driver call blocks, as a paused one's does. It is this very process, which
//! can have only one socket, so there is one test.

use std::sync::RwLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use ebbtide_control::protocol::{Features, Offer, Pages, Refusal, Request, Trimmed};
use ebbtide_control::server::{self, Service};
use ebbtide_control::{Calls, DIRECTORY_VARIABLE, Descriptor, Error, account, peers};
use ebbtide_ledger::account::{Account, Detail};

const TIMEOUT: Duration = Duration::from_secs(20);

struct Pausable {
    /// Written while it is paused.
    driver: RwLock<()>,
    calls: AtomicUsize,
}

impl Pausable {
    fn call_driver<T: Default>(&self) -> Result<T, Refusal> {
        self.calls.fetch_add(1, SeqCst);
        drop(self.driver.read());
        Ok(T::default())
    }
}

impl Service for Pausable {
    fn account(&self, detail: Detail) -> Result<Account, Refusal> {
        assert_ne!(detail, Detail::Sites, "a bug");
        // Far more than a socket's buffer holds.
        let notes = vec!["long".repeat(1 << 18)];
        (self.call_driver()).map(|empty| Account { notes, ..empty })
    }

    fn features(&self) -> Features {
        Features::default()
    }

    fn offer(&self, _: &str) -> Result<Offer, Refusal> {
        self.call_driver()
    }

    fn trim(&self, _: Option<&str>, _: bool, _: Duration) -> Result<Trimmed, Refusal> {
        self.call_driver()
    }

    fn make_way(&self, _: Option<&str>, _: u64, _: bool) -> Trimmed {
        Trimmed::default()
    }

    fn pages(&self, _: u32, _: u64) -> Result<(Pages, Vec<Descriptor>), Refusal> {
        self.call_driver()
    }
}

fn count(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn requests_to_a_paused_process_do_not_pile_up_or_outlive_their_callers() {
    static PROCESS: Pausable = Pausable {
        driver: RwLock::new(()),
        calls: AtomicUsize::new(0),
    };
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: no other thread uses the environment.
    unsafe { env::set_var(DIRECTORY_VARIABLE, folder.path().join("control")) };
    let pid = process::id();
    let totals = |timeout| account(pid, Detail::Totals, timeout);
    assert!(matches!(totals(TIMEOUT), Err(Error::NotManaged(_))));
    server::start(&PROCESS).unwrap();
    let (threads, descriptors) = (count("/proc/self/task"), count("/proc/self/fd"));

    let paused = PROCESS.driver.write();
    let trim = Request::Trim {
        uuid: None,
        caches: true,
        timeout_ms: 0,
    };
    let first = Calls::<Trimmed>::start(peers(), &trim);
    eventually(|| PROCESS.calls.load(SeqCst) == 1);
    drop(first);
    for _ in 0..100 {
        let outcomes = Calls::<Trimmed>::start(peers(), &trim).finish(Duration::from_millis(2));
        assert!(matches!(outcomes[..], [(_, Err(Error::TimedOut(_)))]));
    }
    assert!(peers().iter().map(|peer| peer.pid).eq([pid]));
    // A request of another kind is still taken up, and a panic in it is only a refusal.
    let panicked = account(pid, Detail::Sites, TIMEOUT);
    assert!(matches!(panicked, Err(Error::Declined(..))));
    eventually(|| count("/proc/self/task") == threads + 1);
    eventually(|| count("/proc/self/fd") <= descriptors + 2);

    drop(paused);
    eventually(|| count("/proc/self/task") == threads);
    assert_eq!(
        PROCESS.calls.load(SeqCst),
        1,
        "abandoned trims are not made"
    );
    assert_eq!(totals(TIMEOUT).unwrap().notes[0].len(), 1 << 20);
}
