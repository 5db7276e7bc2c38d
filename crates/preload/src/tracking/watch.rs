//! A recording in memory of the blocks that one stretch of a program allocates, such as a test: what
//! they came to at their peak, and what is left of them. Earlier blocks play no part.

use ebbtide_os::process;
use ebbtide_sites::SiteId;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::events::{self, AllocEvent};

static WATCH: Mutex<Option<Watch>> = Mutex::new(None);

/// Some live blocks.
#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub bytes: u64,
    pub blocks: u64,
}

/// What one site has on one card.
#[derive(Clone, Copy)]
pub struct Share {
    pub card: usize,
    pub site: SiteId,
    pub at_peak: Amount,
    pub live: Amount,
}

#[derive(Clone, Copy)]
struct Block {
    card: usize,
    site: SiteId,
    bytes: u64,
}

#[derive(Default)]
struct CardTally {
    live_bytes: u64,
    peak_bytes: u64,
}

/// So that a new peak need not visit every site, each notes its part at its first change after one.
#[derive(Default)]
struct SiteTally {
    live: Amount,
    /// The card's peak when this last changed, and the site's part of that.
    noted: (u64, Amount),
}

impl SiteTally {
    fn part_of(&self, peak_bytes: u64) -> Amount {
        match self.noted {
            (noted_bytes, part) if noted_bytes == peak_bytes => part,
            _ => self.live,
        }
    }
}

#[derive(Default)]
struct Watch {
    is_closed: bool,
    blocks: HashMap<u64, Block>,
    /// Those whose free may yet be refused.
    being_freed: HashMap<u64, Block>,
    cards: HashMap<usize, CardTally>,
    sites: HashMap<(usize, SiteId), SiteTally>,
}

impl Watch {
    fn add(&mut self, address: u64, block: Block) {
        self.tally(block, u64::wrapping_add);
        self.blocks.insert(address, block);
    }

    fn remove(&mut self, address: u64) -> Option<Block> {
        let block = self.blocks.remove(&address)?;
        self.tally(block, u64::wrapping_sub);
        Some(block)
    }

    fn tally(&mut self, block: Block, change: fn(u64, u64) -> u64) {
        let card = self.cards.entry(block.card).or_default();
        let site = self.sites.entry((block.card, block.site)).or_default();
        site.noted = (card.peak_bytes, site.part_of(card.peak_bytes));
        site.live.bytes = change(site.live.bytes, block.bytes);
        site.live.blocks = change(site.live.blocks, 1);
        card.live_bytes = change(card.live_bytes, block.bytes);
        card.peak_bytes = card.peak_bytes.max(card.live_bytes);
    }

    fn shares(&self) -> Vec<Share> {
        let share = |(&(card, site), tally): (&(usize, SiteId), &SiteTally)| Share {
            card,
            site,
            at_peak: tally.part_of(self.cards[&card].peak_bytes),
            live: tally.live,
        };
        self.sites.iter().map(share).collect()
    }
}

fn with_watch<T>(action: impl FnOnce(&mut Watch) -> T) -> Option<T> {
    let is_on = events::is_watching() && !process::is_fork();
    is_on.then(|| WATCH.lock().as_mut().map(action))?
}

/// Starts a watch in place of any other, or ends it.
pub fn set(on: bool) {
    if !process::is_fork() {
        *WATCH.lock() = on.then(Watch::default);
        events::set_watching(on);
        // Otherwise only a sample of the small blocks would have lines.
        ebbtide_sites::keep_whole_stacks(events::is_recording());
    }
}

/// From now on only frees count.
pub fn close() {
    with_watch(|watch| watch.is_closed = true);
}

pub fn shares() -> Vec<Share> {
    with_watch(|watch| watch.shares()).unwrap_or_default()
}

/// A work space is left out, since it falls to whichever code first calls its library.
pub fn allocated(event: AllocEvent) {
    if events::is_watching() && !ebbtide_sites::is_work_space(event.site) {
        let (card, site, bytes) = (event.card, event.site, event.bytes);
        with_watch(|watch| {
            if !watch.is_closed {
                watch.add(event.address, Block { card, site, bytes });
            }
        });
    }
}

/// The block goes at once, since another thread may get its address before the free has returned.
pub fn begin_free(address: u64) {
    with_watch(|watch| {
        let block = watch.remove(address)?;
        watch.being_freed.insert(address, block)
    });
}

pub fn end_free(address: u64, succeeded: bool) {
    with_watch(|watch| {
        if let Some(block) = watch.being_freed.remove(&address).filter(|_| !succeeded) {
            watch.add(address, block);
        }
    });
}
