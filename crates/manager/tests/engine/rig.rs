//! An engine on a card of its own, told what the hooks would tell it.

use std::sync::MutexGuard;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ebbtide_cuda::{Context, Driver, Entered, OwnedStream, Stream};
use ebbtide_manager::{
    Block, Engine, Error, Free, NoFrameworks, Options, Ordering, Request, Stats, TRIM_TIMEOUT,
};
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

/// Shorthands for what most tests do.
pub trait OnStreams {
    fn allocate_on(&self, card: Option<usize>, bytes: u64, stream: Stream) -> Result<u64, Error>;
    fn allocate_as(
        &self,
        bytes: u64,
        ordering: Ordering,
    ) -> Result<ebbtide_manager::Allocation, Error>;
    fn free_on(&self, address: u64, stream: Stream) -> Result<Block, Error>;
    /// Tells a hooked engine that a context has been made.
    fn note_new(&self, context: Context);
}

impl OnStreams for Engine {
    fn allocate_on(&self, card: Option<usize>, bytes: u64, stream: Stream) -> Result<u64, Error> {
        let request = Request {
            card,
            ..Request::new(bytes, Ordering::StreamOrdered(stream))
        };
        Ok(self.allocate(request, &NoFrameworks)?.address)
    }

    fn allocate_as(
        &self,
        bytes: u64,
        ordering: Ordering,
    ) -> Result<ebbtide_manager::Allocation, Error> {
        self.allocate(Request::new(bytes, ordering), &NoFrameworks)
    }

    fn free_on(&self, address: u64, stream: Stream) -> Result<Block, Error> {
        self.free(address, Free::StreamOrdered(stream))
    }

    fn note_new(&self, context: Context) {
        self.contexts().note(context, true).unwrap();
    }
}

pub struct Rig {
    pub engine: Engine,
    pub hooked: bool,
    pub card: usize,
    pub context: Context,
    free_at_first_bytes: u64,
    _entered: Entered<'static>,
    _alone: MutexGuard<'static, ()>,
}

impl Rig {
    /// The figures that take no driver call to read.
    pub fn usage(&self) -> ebbtide_manager::Usage {
        self.engine.cards().open(self.card).unwrap().usage()
    }

    pub fn new(hooked: bool, card: usize, limit_bytes: Option<u64>) -> Self {
        let options = Options {
            capacity_bytes: limit_bytes,
            hooked,
            ..Options::default()
        };
        Self::with(card, options)
    }

    pub fn with(card: usize, options: Options) -> Self {
        let _alone = ebbtide_testkit::lock();
        let context = driver().retain_primary(card as i32).unwrap();
        let _entered = driver().enter(context).unwrap();
        let free_at_first_bytes = driver().free_bytes().unwrap();
        assert_eq!(
            free_at_first_bytes,
            CARD_BYTES[card] - CONTEXT_BYTES,
            "another test failed first, and left memory on the card"
        );
        let hooked = options.hooked;
        let engine = Engine::new(driver(), options);
        if hooked {
            engine.note_new(context);
        }
        Self {
            engine,
            hooked,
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
            hooks: (self.hooked).then_some(&self.engine),
            stream: Some(OwnedStream::new(driver()).unwrap()),
        }
    }

    /// Also fails if any work has touched an unmapped address.
    #[track_caller]
    pub fn synchronize(&self) {
        driver().synchronize(self.context).unwrap();
    }

    pub fn trim(&self) -> u64 {
        self.engine.trim(TRIM_TIMEOUT).unwrap()
    }

    /// What the driver says has left the card.
    pub fn taken_bytes(&self) -> u64 {
        self.free_at_first_bytes - driver().free_bytes().unwrap()
    }

    #[track_caller]
    pub fn assert_sums(&self, live_bytes: u64) -> Stats {
        let stats = self.engine.stats(self.card).unwrap();
        assert_eq!(stats.live_bytes, live_bytes, "{stats:?}");
        // Only a live block or a pending free can strand memory, and each pins at most two pages.
        let mut blocks = 0;
        self.engine
            .cards()
            .get(self.card)
            .unwrap()
            .each_block(|_| blocks += 1);
        if stats.pending_bytes == 0 {
            assert!(
                stats.stranded_bytes <= blocks * 2 * PAGE_BOUND_BYTES,
                "{stats:?}"
            );
        }
        assert!(stats.held_bytes <= self.taken_bytes(), "{stats:?}");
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
            engine
                .lifecycle()
                .destroy_stream(self.get(), || self.stream = None);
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
