//! The pooled blocks that something outside the process can reach: those with an IPC handle, and
//! those that may be registered for RDMA. If the program frees one that an importer has open, it stays live in
//! its heap until the last lease on it ends.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ebbtide_control::ipc::{Handle, LeaseFile};
use ebbtide_os::process::say;

use crate::error::Error;
use crate::request::{Block, Free};
use crate::sync::Mutex;

/// Time for a receiver to start, import its framework and open a handle.
const OPEN_EXPECTED_WITHIN: Duration = Duration::from_secs(60);

struct Entry {
    block: Block,
    handle: Option<Handle>,
    /// Whether an importer has ever been given its pages.
    was_opened: bool,
    sync_memops: bool,
    is_freed: bool,
}

/// A receiver without our hooks fails without our hearing of it. The only sign is that no handle is
/// ever opened, so the remedy is printed then.
#[derive(Default)]
enum Remedy {
    #[default]
    NothingExported,
    DueAt(Instant),
    /// It has been printed, or a handle has been opened.
    Settled,
}

#[derive(Default)]
struct State {
    /// By the block's address.
    entries: BTreeMap<u64, Entry>,
    /// The address of each exported block that the program still has, by its serial number.
    live: HashMap<u32, u64>,
    /// The same for those that it has freed, with the way to complete the free.
    freed: BTreeMap<u32, (u64, Free)>,
    remedy: Remedy,
}

/// The blocks that other processes and network cards can reach.
#[derive(Default)]
pub struct Exports {
    state: Mutex<State>,
    /// Mirrors whether there are any, for the fast path.
    any: AtomicBool,
}

impl State {
    fn entry(&mut self, block: Block) -> &mut Entry {
        self.entries.entry(block.address).or_insert(Entry {
            block,
            handle: None,
            was_opened: false,
            sync_memops: false,
            is_freed: false,
        })
    }
}

fn leased_until(serial: u32) -> Option<u64> {
    LeaseFile::own().ok()?.leased_until(serial)
}

impl Exports {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        !self.any.load(Ordering::Relaxed)
    }

    fn change<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.state.lock();
        let outcome = action(state);
        self.any.store(!state.entries.is_empty(), Ordering::Relaxed);
        outcome
    }

    fn has(&self, address: u64, property: impl FnOnce(&Entry) -> bool) -> bool {
        !self.is_empty()
            && self
                .state
                .lock()
                .entries
                .get(&address)
                .is_some_and(property)
    }

    /// Whether a block starts at `address` whose free must go through [`Self::defer_free`].
    pub(crate) fn contains(&self, address: u64) -> bool {
        self.has(address, |_| true)
    }

    /// Whether the block that starts at `address` is live only because another process has it open.
    pub fn is_freed(&self, address: u64) -> bool {
        self.has(address, |entry| entry.is_freed)
    }

    /// Whether the program has set `SYNC_MEMOPS` on the block that starts at `address`.
    pub fn has_sync_memops(&self, address: u64) -> bool {
        self.has(address, |entry| entry.sync_memops)
    }

    /// Whether any of these blocks overlaps a page's addresses. If so, that page must stay under them.
    pub fn pins(&self, page: Range<u64>) -> bool {
        let state = self.state.lock();
        let last = state.entries.range(..page.end).next_back();
        last.is_some_and(|(address, entry)| address + entry.block.bytes > page.start)
    }

    /// Keeps a live block's pages where they are until it is freed. It may be about to be registered.
    pub fn pin(&self, block: Block) {
        self.change(|state| _ = state.entry(block));
    }

    pub(crate) fn set_sync_memops(&self, block: Block, on: bool) {
        self.change(|state| state.entry(block).sync_memops = on);
    }

    /// A live block's handle, which is made at the first call.
    pub(crate) fn handle(&self, block: Block) -> io::Result<Handle> {
        let leases = LeaseFile::own()?;
        self.change(|state| {
            let handle = (state.entry(block).handle).map_or_else(|| leases.new_handle(), Ok)?;
            state.entry(block).handle = Some(handle);
            state.live.insert(handle.serial, block.address);
            if let Remedy::NothingExported = state.remedy {
                state.remedy = Remedy::DueAt(Instant::now() + OPEN_EXPECTED_WITHIN);
            }
            Ok(handle)
        })
    }

    /// The block that an importer asks for, unless the program has freed it. The importer has its
    /// lease already, so a free that comes after this will see that.
    pub(crate) fn open(&self, serial: u32) -> Option<Block> {
        let state = &mut *self.state.lock();
        state.remedy = Remedy::Settled;
        let entry = state.entries.get_mut(state.live.get(&serial)?)?;
        entry.was_opened = true;
        Some(entry.block)
    }

    /// Takes the program's free of a block. Returns the block if it must stay, and otherwise forgets it.
    pub(crate) fn defer_free(&self, address: u64, later: Free) -> Result<Option<Block>, Error> {
        let (kept, was_the_last) = self.change(|state| {
            let Some(entry) = state.entries.get_mut(&address) else {
                return Ok((None, false));
            };
            if std::mem::replace(&mut entry.is_freed, true) {
                return Err(Error::NotLive(address));
            }
            let serial = entry.handle.map(|handle| handle.serial);
            serial.inspect(|serial| _ = state.live.remove(serial));
            if let Some(serial) =
                serial.filter(|&it| entry.was_opened && leased_until(it).is_some())
            {
                state.freed.insert(serial, (address, later));
                return Ok((Some(entry.block), false));
            }
            state.entries.remove(&address);
            Ok((None, state.live.is_empty()))
        })?;
        self.print_remedy_if(|_| was_the_last);
        Ok(kept)
    }

    /// Calls `free`, which must not call the driver, for each freed block whose leases have all ended.
    pub(crate) fn finish_frees(&self, free: impl Fn(u64, Free)) {
        self.change(|State { entries, freed, .. }| {
            let mut leased_below = 0;
            freed.retain(|&serial, &mut (address, when)| {
                if u64::from(serial) >= leased_below {
                    leased_below = leased_until(serial).unwrap_or(0);
                }
                let stays = u64::from(serial) < leased_below;
                if !stays {
                    entries.remove(&address);
                    free(address, when);
                }
                stays
            });
        });
        self.print_remedy_if(|due| due <= Instant::now());
    }

    /// Whether the process has ever exported a block.
    pub fn were_used(&self) -> bool {
        !matches!(self.state.lock().remedy, Remedy::NothingExported)
    }

    /// Prints what to do about a receiver that has no hooks, unless a handle has been opened.
    pub fn at_exit(&self) {
        self.print_remedy_if(|_| true);
    }

    fn print_remedy_if(&self, is_time: impl FnOnce(Instant) -> bool) {
        let mut state = self.state.lock();
        if matches!(state.remedy, Remedy::DueAt(due) if is_time(due)) {
            state.remedy = Remedy::Settled;
            drop(state);
            say(
                "no process has opened the CUDA IPC handles of this one's pooled memory. If one \
                 failed to, start it with `ebbtide run` too, or run this one with --pool none",
            );
        }
    }
}
