//! The reclaim sequence: what is tried, in order, for a request that the driver or a limit refuses.
//! Pooled and forwarded requests from any language go through [`Reclaimer::reclaim`].

mod idle;
mod neighbours;
mod pacing;
mod pooled;
mod spill;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_os::process;

pub(crate) use self::idle::IdleThread;
pub use self::neighbours::Neighbours;
pub(crate) use self::pacing::Pacer;
pub(crate) use self::pooled::Pooled;
pub use self::spill::Spill;
use crate::card::{Card, Cards};
use crate::contexts::{Contexts, Deadline};
use crate::error::Error;
use crate::moving::{Means, Mover, Wait};
use crate::options::{Demand, Frameworks, Options};
use crate::sync::Mutex;

/// How long one stage waits for the GPU, a framework or a neighbour.
pub const STAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it waits for the GPU if another request has lately waited that long in vain.
const REPEAT_TIMEOUT: Duration = Duration::from_millis(100);
/// How long a request whose own card is done waits for other cards, whose work may be waiting for it.
const OTHER_CARDS_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a trim waits for the GPU before it leaves the rest to the background thread.
pub const TRIM_TIMEOUT: Duration = Duration::from_secs(5);
/// What is freed beyond a request's size at each try. The driver takes a little more than it is asked
/// for, and another thread may take the room first.
const MARGINS_BYTES: [u64; 6] = [0, 4 << 20, 16 << 20, 64 << 20, 64 << 20, 64 << 20];
/// What is freed first for a request of unknown size. It doubles at each try.
const FIRST_GUESS_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy)]
enum Stage {
    /// What our pool and the driver's can give without waiting for the GPU.
    FreePages,
    /// The same, once the GPU has finished with pending frees.
    PendingFrees,
    Frameworks(Demand),
    /// Stranded memory.
    Compaction,
    Neighbours,
    Spill,
    /// Freed blocks that graphs may still use. The frameworks' own caches let go of them too.
    GraphMemory,
    /// Pending frees again, for as long as the GPU takes, as with a collective whose peer is late.
    BusyGpu,
}

const STAGES: [Stage; 10] = [
    Stage::FreePages,
    Stage::PendingFrees,
    Stage::Frameworks(Demand::Caches),
    Stage::Frameworks(Demand::Garbage),
    Stage::Frameworks(Demand::WorkAreas),
    Stage::Compaction,
    Stage::Neighbours,
    Stage::Spill,
    Stage::GraphMemory,
    Stage::BusyGpu,
];

impl Stage {
    /// While a program spills, every request is refused at first, and cannot afford these.
    fn is_costly(self) -> bool {
        matches!(
            self,
            Self::Frameworks(Demand::Garbage | Demand::WorkAreas)
                | Self::Compaction
                | Self::GraphMemory
                | Self::BusyGpu
        )
    }
}

/// A request that has been refused. Each method returns true once it has its answer, which may be
/// another error than a lack of memory.
pub(crate) trait Refused {
    /// Tries again with the pool's free memory, and with what the GPU finishes with by the deadline.
    fn retry(&mut self, deadline: &mut Deadline) -> bool;

    fn can_go_on_host(&self) -> bool {
        false
    }

    /// Whether the program would, without us, have waited for that memory in a `cuMemFree`.
    fn waits_for_a_busy_gpu(&self) -> bool {
        false
    }

    /// Tries again with host pages for what the card lacks. An error is the host's, and is no answer.
    fn retry_on_host(&mut self) -> Result<bool, Error> {
        Ok(false)
    }

    fn may_take_graph_memory(&self) -> bool {
        false
    }
}

/// A call that goes to the driver, which needs our free pages back before it can use them.
struct Forwarded<'a, F>(&'a Card, F);

impl<F: FnMut() -> bool> Refused for Forwarded<'_, F> {
    fn retry(&mut self, deadline: &mut Deadline) -> bool {
        // The background thread may have released pages since the refusal, so a retry is due even
        // if this finds nothing.
        let _ = self.0.trim_heap(0, deadline);
        (self.1)()
    }
}

/// Finds room for requests.
pub struct Reclaimer {
    contexts: Arc<Contexts>,
    cards: Arc<Cards>,
    neighbours: Arc<Neighbours>,
    mover: Arc<Mover>,
    spill: Spill,
    frameworks: &'static dyn Frameworks,
    /// When a request last waited for the GPU in vain.
    timed_out_at: Mutex<Option<Instant>>,
}

impl Reclaimer {
    pub(crate) fn new(contexts: Arc<Contexts>, cards: Arc<Cards>, options: &Options) -> Self {
        let mover = Arc::new(Mover::new(
            options.launch_gate,
            contexts.clone(),
            cards.clone(),
        ));
        let neighbours = Neighbours::new(contexts.clone(), cards.clone(), mover.clone(), options);
        Self {
            neighbours: Arc::new(neighbours),
            spill: Spill::new(cards.clone(), mover.clone()),
            mover,
            contexts,
            cards,
            frameworks: options.frameworks,
            timed_out_at: Mutex::new(None),
        }
    }

    /// The user's other processes.
    pub fn neighbours(&self) -> &Arc<Neighbours> {
        &self.neighbours
    }

    #[inline]
    pub(crate) fn mover(&self) -> &Arc<Mover> {
        &self.mover
    }

    /// How much may spill to host memory.
    pub fn spill(&self) -> &Spill {
        &self.spill
    }

    /// Lets the frameworks free what they have held back, as far as the GPU gets by the deadline.
    pub(crate) fn finish_frees(&self, card: &Card, deadline: &Deadline) {
        while (self.frameworks).finish_a_free(card.device().index(), deadline.remaining()) {}
    }

    /// Makes room for a driver call that needs `bytes`, or an unknown amount if 0. `call` makes it
    /// again, and says whether it now has another answer than a lack of memory.
    pub fn retry_forwarded(
        &self,
        card: &Card,
        bytes: u64,
        frameworks: &dyn Frameworks,
        call: impl FnMut() -> bool,
    ) {
        if process::is_running() {
            self.reclaim(card, bytes, frameworks, &mut Forwarded(card, call));
        }
    }

    /// Goes through the stages until `request` has its answer.
    pub(crate) fn reclaim(
        &self,
        card: &Card,
        bytes: u64,
        frameworks: &dyn Frameworks,
        request: &mut dyn Refused,
    ) {
        let _short = self.neighbours.mark_short();
        let cheap_first = self.spill.is_under_way();
        let cheap = STAGES.iter().filter(|it| cheap_first && !it.is_costly());
        for &stage in cheap.chain(&STAGES) {
            if self.run(stage, card, bytes, frameworks, request) {
                return;
            }
        }
    }

    /// A stage that could not free enough is skipped, so a request that can never fit fails at once
    /// and disturbs no one.
    fn run(
        &self,
        stage: Stage,
        card: &Card,
        bytes: u64,
        frameworks: &dyn Frameworks,
        request: &mut dyn Refused,
    ) -> bool {
        let use_own_memory = |request: &mut dyn Refused, deadline: &mut Deadline| {
            self.use_own_memory(card, bytes, request, deadline)
        };
        match stage {
            Stage::FreePages => use_own_memory(request, &mut Deadline::after(Duration::ZERO)),
            Stage::PendingFrees => self.waiting_for_the_gpu(|it| use_own_memory(request, it)),
            Stage::Frameworks(demand) => {
                let give_back = || frameworks.give_back(demand);
                self.could_fit_after(demand, card, bytes)
                    && self.spill.run_timed(demand, give_back)
                    && self.waiting_for_the_gpu(|it| use_own_memory(request, it))
            }
            Stage::Compaction => self.move_pages(card, bytes, Means::Compaction, request),
            Stage::Neighbours => self.neighbours.ask(card, bytes, || {
                // Our own free memory may be needed on top of theirs.
                self.waiting_for_the_gpu(|it| use_own_memory(request, it))
                    || (bytes > 0 && self.move_pages(card, bytes, Means::Compaction, request))
            }),
            Stage::Spill => self.spill_for(card, bytes, request),
            Stage::BusyGpu if request.waits_for_a_busy_gpu() => {
                self.until_the_gpu_catches_up(card, |it| use_own_memory(request, it))
                    || self.move_pages(card, bytes, Means::Compaction, request)
            }
            Stage::GraphMemory
                if self.contexts.ever_captured()
                    && self.could_fit_after(Demand::Garbage, card, bytes) =>
            {
                let takes_private = request.may_take_graph_memory();
                takes_private.then(|| card.release_private());
                // In a capture nothing is fenced, so the graphs would lose their inputs in vain.
                let took_inputs = !self.contexts.is_capturing()
                    && card.budget().shortage(bytes).could_fit(0)
                    && card.release_graph_inputs(None);
                (takes_private || took_inputs)
                    && (self.waiting_for_the_gpu(|deadline| request.retry(deadline))
                        || self.move_pages(card, bytes, Means::Compaction, request)
                        || self.spill_for(card, bytes, request))
            }
            Stage::GraphMemory | Stage::BusyGpu => false,
        }
    }

    /// Repeats `attempt` until the GPU has finished the work that is queued now. Other threads may
    /// keep it busy for ever, so it need not become idle.
    fn until_the_gpu_catches_up(
        &self,
        card: &Card,
        mut attempt: impl FnMut(&mut Deadline) -> bool,
    ) -> bool {
        let (heap, for_other_cards) = (card.heap(), Deadline::after(OTHER_CARDS_TIMEOUT));
        let wanted = heap.with_pool(|pool| pool.now());
        loop {
            let is_last_try = heap.with_pool(|pool| pool.fenced() >= wanted)
                || (for_other_cards.remaining().is_zero() && !heap.is_busy_at_home(wanted));
            let mut deadline = Deadline::after(REPEAT_TIMEOUT);
            if attempt(&mut deadline) {
                return true;
            }
            // An attempt ends early once nothing is pending. A capture may be waiting for this thread.
            if is_last_try
                || !deadline.remaining().is_zero()
                || self.contexts.is_capturing()
                || heap.advance_fence_by(&deadline).is_err()
            {
                return false;
            }
        }
    }

    fn use_own_memory(
        &self,
        card: &Card,
        bytes: u64,
        request: &mut dyn Refused,
        deadline: &mut Deadline,
    ) -> bool {
        self.cards.finish_deferred_frees();
        let index = card.device().index();
        let more_bytes =
            card.device().pools().cached_bytes() + self.frameworks.pending_bytes(index);
        let mut retry_after_their_frees = |deadline: &mut Deadline| loop {
            match request.retry(deadline) {
                false if self.frameworks.finish_a_free(index, deadline.remaining()) => {}
                answered => return answered,
            }
        };
        card.budget().shortage(bytes).could_fit(more_bytes)
            && (retry_after_their_frees(deadline)
                || (card
                    .trim_driver_pools(deadline)
                    .is_ok_and(|bytes| bytes > 0)
                    && request.retry(deadline)))
    }

    /// Moves live pages until the request has its answer, or no more can be freed that way.
    fn move_pages(&self, card: &Card, bytes: u64, means: Means, request: &mut dyn Refused) -> bool {
        let guesses: [u64; 16] = std::array::from_fn(|round| FIRST_GUESS_BYTES << round);
        let has_a_fallback = means == Means::Eviction && request.can_go_on_host();
        for &more_bytes in if bytes > 0 {
            &MARGINS_BYTES[..]
        } else {
            &guesses
        } {
            let make_room =
                |wait: Wait<'_>| self.mover.make_room(card, (bytes, more_bytes), means, wait);
            let has_made_room = match has_a_fallback {
                true => make_room(Wait::Briefly),
                false => self.waiting_for_the_gpu(|deadline| make_room(Wait::Until(deadline))),
            };
            if !has_made_room {
                break;
            }
            if request.retry(&mut Deadline::after(Duration::ZERO)) {
                return true;
            }
        }
        false
    }

    /// The coldest pages go to the host. Only if they cannot does the request itself.
    fn spill_for(&self, card: &Card, bytes: u64, request: &mut dyn Refused) -> bool {
        self.spill.run(card, bytes, || {
            Ok(
                self.move_pages(card, bytes, Means::Eviction, request)
                    || request.retry_on_host()?,
            )
        })
    }

    fn could_fit_after(&self, demand: Demand, card: &Card, bytes: u64) -> bool {
        let usage = card.heap().usage();
        if demand != Demand::Caches {
            // Any live block may be garbage.
            let card_bytes = card.device().total_bytes().min(card.budget().limit_bytes());
            return bytes.saturating_sub(self.cards.allowance().bytes(card.device())) <= card_bytes;
        }
        // A framework's cache is made of blocks that no stream orders.
        let most_cached_bytes = usage.live_bytes - usage.ordered_bytes
            + self.frameworks.pending_bytes(card.device().index());
        let driver_bytes = card.device().pools().cached_bytes();
        (card.budget().shortage(bytes)).could_fit(most_cached_bytes + driver_bytes)
            || self.neighbours.could_help(card, bytes, most_cached_bytes)
    }

    /// Gives `attempt` its deadline. Later stages and requests do not sit out the same wait again.
    fn waiting_for_the_gpu(&self, attempt: impl FnOnce(&mut Deadline) -> bool) -> bool {
        let repeats = (self.timed_out_at.lock()).is_some_and(|at| at.elapsed() < STAGE_TIMEOUT);
        let mut deadline = Deadline::after(if repeats {
            REPEAT_TIMEOUT
        } else {
            STAGE_TIMEOUT
        });
        let answered = attempt(&mut deadline);
        if !answered && !repeats && deadline.remaining().is_zero() {
            *self.timed_out_at.lock() = Some(Instant::now());
        }
        answered
    }
}
