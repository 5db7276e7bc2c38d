//! An engine on a card of its own, told what the hooks would tell it.

use std::sync::mpsc;
use std::sync::{Arc, MutexGuard};
use std::thread;
use std::time::Duration;

use ebbtide_cuda::{Context, Driver, Entered, OwnedStream, Stream};
use ebbtide_manager::{Engine, Options, Sight, Stats, TRIM_PATIENCE};
use ebbtide_testkit::{GIB, Hold, MIB};

const CONTEXT_BYTES: u64 = 32 * MIB;
const CARD_BYTES: [u64; 2] = [4 * GIB, CONTEXT_BYTES + 64 * MIB];
pub const LARGE_CARD: usize = 0;
pub const SMALL_CARD: usize = 1;
/// No page is larger, however the pool is tuned.
pub const PAGE_BOUND_BYTES: u64 = 32 * MIB;

pub fn driver() -> &'static Driver {
    ebbtide_testkit::simulated_driver(&CARD_BYTES)
}

pub struct Rig {
    pub engine: Arc<Engine>,
    pub sight: Sight,
    pub card: usize,
    pub context: Context,
    free_at_first_bytes: u64,
    _entered: Entered<'static>,
    _alone: MutexGuard<'static, ()>,
}

impl Rig {
    /// The figures that take no driver call to read.
    pub fn usage(&self) -> ebbtide_manager::Usage {
        self.engine.usage(self.card)
    }

    pub fn new(sight: Sight, card: usize, limit_bytes: Option<u64>) -> Self {
        let _alone = ebbtide_testkit::lock();
        let context = driver().retain_primary(card as i32).unwrap();
        let _entered = driver().enter(context).unwrap();
        let free_at_first_bytes = driver().free_bytes().unwrap();
        assert_eq!(
            free_at_first_bytes,
            CARD_BYTES[card] - CONTEXT_BYTES,
            "another test failed first, and left memory on the card"
        );
        let options = Options {
            capacity_bytes: limit_bytes,
            ..Options::new(sight)
        };
        let engine = Engine::new(driver(), options);
        if sight == Sight::Hooked {
            engine.note_context(context);
        }
        Self {
            engine,
            sight,
            card,
            context,
            free_at_first_bytes,
            _entered,
            _alone,
        }
    }

    /// A new stream in the current context.
    pub fn stream(&self) -> Queue<'_> {
        Queue {
            hooks: (self.sight == Sight::Hooked).then_some(&*self.engine),
            stream: Some(OwnedStream::new(driver()).unwrap()),
        }
    }

    /// Also fails if any work has touched an unmapped address.
    #[track_caller]
    pub fn synchronize(&self) {
        driver().synchronize(self.context).unwrap();
    }

    pub fn trim(&self) -> u64 {
        self.engine.trim(Some(self.card), TRIM_PATIENCE).unwrap()
    }

    /// What the driver says has left the card.
    pub fn taken_bytes(&self) -> u64 {
        self.free_at_first_bytes - driver().free_bytes().unwrap()
    }

    #[track_caller]
    pub fn assert_sums(&self, live_bytes: u64) -> Stats {
        let stats = self.engine.stats(self.card).unwrap();
        assert_eq!(stats.live_bytes, live_bytes, "{stats:?}");
        let free_bytes = stats.pending_bytes + stats.cached_bytes + stats.stranded_bytes;
        assert_eq!(live_bytes + free_bytes, stats.held_bytes, "{stats:?}");
        stats
    }

    #[track_caller]
    pub fn assert_all_comes_back(&self) {
        self.synchronize();
        let held_bytes = self.assert_sums(0).held_bytes;
        assert_eq!(self.trim(), held_bytes);
        assert_eq!(self.assert_sums(0).held_bytes, 0);
        assert_eq!(self.taken_bytes(), 0, "the driver still counts some");
    }
}

/// A stream whose end a hooked engine hears of.
pub struct Queue<'e> {
    hooks: Option<&'e Engine>,
    stream: Option<OwnedStream>,
}

impl Queue<'_> {
    pub fn get(&self) -> Stream {
        self.stream.as_ref().unwrap().get()
    }
}

impl Drop for Queue<'_> {
    fn drop(&mut self) {
        if let Some(engine) = self.hooks {
            engine.end_stream(self.get(), || self.stream = None);
        }
    }
}

/// Keeps `stream` busy during `body`, but lets go soon if `body` waits for it, as it may when
/// memory is short.
pub fn while_busy<T>(stream: Stream, body: impl FnOnce() -> T) -> T {
    let hold = Hold::new(stream);
    thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            let _ = ended.recv_timeout(Duration::from_millis(100));
            drop(hold);
        });
        body()
    })
}
