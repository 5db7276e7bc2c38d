//! Freed tensors that `record_stream` has named. Each stays allocated until those streams have reached
//! an event that was recorded at the free.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ebbtide_cuda::{Context, Event, Stream};
use ebbtide_manager::{Block, Engine, Free};
use ebbtide_os::process;
use parking_lot::Mutex;

use super::tensors;
use crate::state::{self, State};
use crate::tracking::{events, scan};

/// A stream, with the card that a default one belongs to.
type User = (usize, Stream);

/// The live blocks that have other users, by address.
static USERS: Mutex<BTreeMap<u64, Vec<User>>> = Mutex::new(BTreeMap::new());
static ANY_USERS: AtomicBool = AtomicBool::new(false);

/// One stream's events, in the order in which it reaches them, each with its block's address.
struct Queue {
    user: User,
    context: Context,
    events: VecDeque<(Event, u64)>,
}

struct Freed {
    /// By address: the block, and how many events it waits for.
    waiting: BTreeMap<u64, (Block, usize)>,
    queues: Vec<Queue>,
    spare_events: Vec<(Context, Event)>,
    /// How many contexts had ended when the events were last known to be alive.
    ended: u64,
}

static FREED: Mutex<Freed> = Mutex::new(Freed {
    waiting: BTreeMap::new(),
    queues: Vec::new(),
    spare_events: Vec::new(),
    ended: 0,
});
static ANY_WAITING: AtomicBool = AtomicBool::new(false);

pub fn note(address: u64, user: User) {
    let mut all = USERS.lock();
    let users = all.entry(address).or_default();
    if !users.contains(&user) {
        users.push(user);
    }
    ANY_USERS.store(true, Ordering::Relaxed);
}

/// Takes over the free of a tensor of either kind.
#[inline(always)]
pub fn hold_back(state: &State, address: u64) -> Option<Block> {
    #[cold]
    fn if_in_use(engine: &Engine, address: u64) -> Option<Block> {
        let mut all = USERS.lock();
        let users = all.remove(&address);
        ANY_USERS.store(!all.is_empty(), Ordering::Relaxed);
        drop(all);
        // The graph may read it through a pointer that is not among its arguments.
        if engine.contexts().is_capturing() {
            engine.graphs().add_to_captures(address);
        }
        let (users, (block, _)) = (users?, tensors::find(address)?);
        events::freed(address);
        if (with_events(engine, |it| it.add(engine, block, users)).flatten()).is_none() {
            // In a capture no event may be recorded, so a context fence must do.
            let _ = engine.free(address, Free::Deferred);
        }
        Some(block)
    }
    let engine = &state.engine;
    (ANY_USERS.load(Ordering::Relaxed) || engine.contexts().is_capturing())
        .then(|| if_in_use(engine, address))?
}

/// Frees the blocks whose users have finished. It never waits.
#[inline(always)]
pub fn poll(state: &State) {
    if ANY_WAITING.load(Ordering::Relaxed) {
        with_events(&state.engine, |freed| freed.poll(&state.engine));
    }
}

/// See [`ebbtide_manager::Frameworks::finish_a_free`].
pub fn finish_a_free(card: usize, timeout: Duration) -> bool {
    let Some(state) = state::built().filter(|_| ANY_WAITING.load(Ordering::Relaxed)) else {
        return false;
    };
    let deadline = Instant::now() + timeout;
    let poll = |freed: &mut Freed| {
        let waits = |freed: &Freed| {
            freed
                .waiting
                .values()
                .filter(|it| it.0.card == card)
                .count()
        };
        let before = waits(freed);
        freed.poll(&state.engine);
        (before, waits(freed))
    };
    let mut first = None;
    // Another thread's poll may free it, too.
    while let Some((before, after)) = with_events(&state.engine, poll) {
        if after < *first.get_or_insert(before) {
            return true;
        }
        if after == 0 || Instant::now() >= deadline {
            break;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    false
}

pub fn pending_bytes(card: usize) -> u64 {
    waiting_on(card).values().sum()
}

/// The size of each block that waits, by address.
pub fn waiting_on(card: usize) -> BTreeMap<u64, u64> {
    if process::is_fork() {
        return BTreeMap::new();
    }
    let mut waiting = BTreeMap::new();
    let visit = |address, (block, _): &mut (Block, usize)| {
        waiting.extend((block.card == card).then_some((address, block.bytes)));
    };
    scan(&FREED, |freed| &mut freed.waiting, visit);
    waiting
}

/// Runs `work` unless a capture is under way. No context ends meanwhile.
#[cold]
fn with_events<T>(engine: &Engine, work: impl FnOnce(&mut Freed) -> T) -> Option<T> {
    engine.contexts().outside_captures(|| {
        let mut freed = FREED.lock();
        let ended = engine.contexts().ended();
        if mem::replace(&mut freed.ended, ended) != ended {
            freed.forget_events(engine);
        }
        let outcome = work(&mut freed);
        ANY_WAITING.store(!freed.waiting.is_empty(), Ordering::Relaxed);
        outcome
    })
}

impl Freed {
    fn add(&mut self, engine: &Engine, block: Block, users: Vec<User>) -> Option<()> {
        let driver = engine.driver();
        let record = |(card, stream): User| {
            let context = match stream.is_default() {
                true => driver.active_primary(card as _).ok()??,
                false => driver.stream_context(stream).ok()?,
            };
            engine.contexts().card_of(context).ok()?;
            let event = match self.spare_events.iter().rposition(|it| it.0 == context) {
                Some(index) => self.spare_events.swap_remove(index).1,
                None => Event::new(driver, context).ok()?,
            };
            let _entered = driver.enter(context).ok()?;
            event.record(stream).ok()?;
            Some(((card, stream), context, event))
        };
        let recorded: Vec<_> = users.into_iter().map(record).collect::<Option<_>>()?;
        self.waiting.insert(block.address, (block, recorded.len()));
        for (user, context, event) in recorded {
            let entry = (event, block.address);
            match (self.queues.iter_mut()).find(|it| (it.user, it.context) == (user, context)) {
                Some(queue) => queue.events.push_back(entry),
                None => self.queues.push(Queue {
                    user,
                    context,
                    events: [entry].into(),
                }),
            }
        }
        Some(())
    }

    fn poll(&mut self, engine: &Engine) {
        for queue in &mut self.queues {
            // After a fault nothing runs any more.
            while (queue.events.front()).is_some_and(|(event, _)| event.is_done() != Ok(false)) {
                let (event, address) = queue.events.pop_front().expect("it has just been seen");
                self.spare_events.push((queue.context, event));
                let (_, events) = self.waiting.get_mut(&address).expect("it has an event");
                *events -= 1;
                if *events == 0 {
                    self.waiting.remove(&address);
                    let _ = engine.free(address, Free::InOwnOrder);
                }
            }
        }
        self.queues.retain(|queue| !queue.events.is_empty());
    }

    /// A context has ended, and has destroyed its events.
    fn forget_events(&mut self, engine: &Engine) {
        self.spare_events.drain(..).for_each(mem::forget);
        (self.queues.drain(..).flat_map(|queue| queue.events)).for_each(mem::forget);
        for address in mem::take(&mut self.waiting).into_keys() {
            let _ = engine.free(address, Free::Deferred);
        }
    }
}
