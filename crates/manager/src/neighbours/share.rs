//! A card's part in the limits that the process shares.
//!
//! The figure that the others see is never less than what the process has, unseen growth aside. It
//! rises by a claim before memory is taken, and falls only with a new measurement: a block freed to
//! one of the driver's pools has left our count, but not the card.

use std::sync::Once;
use std::sync::atomic::Ordering;

use ebbtide_control::{Others, Quota};
use ebbtide_settings::{Bytes, SharedLimit};

use crate::card::Card;
use crate::process::{self, say};
use crate::sync::thread;
use crate::{Engine, NO_LIMIT};

/// How often a claim is made again after it has met another's, and both have stepped back.
const MOST_COLLISIONS: usize = 64;

pub(crate) struct Share {
    /// Each limit in bytes.
    limits: Vec<(u64, Quota)>,
    /// What the process had at the last count, and has been granted since.
    counted_bytes: u64,
    /// What the driver served itself at the last count.
    forwarded_bytes: u64,
    /// What it is in the middle of taking.
    claimed_bytes: u64,
    /// What all had together, and the limit, when unseen growth of ours took them past it.
    overrun: Option<(u64, u64)>,
}

/// How one limit stands.
pub(crate) struct Standing {
    pub limit_bytes: u64,
    /// By all, this process included.
    pub taken_bytes: u64,
    pub others: Others,
}

impl Standing {
    pub fn left_bytes(&self) -> u64 {
        self.limit_bytes.saturating_sub(self.taken_bytes)
    }
}

impl Share {
    /// Publishes our figure with `more_bytes`, and reads the others'.
    fn exchange(&mut self, more_bytes: u64) -> Vec<Standing> {
        let own_bytes = self.counted_bytes + self.claimed_bytes + more_bytes;
        let standing = |(limit_bytes, quota): &mut (u64, Quota)| {
            let others = quota.exchange(own_bytes).unwrap_or_else(|error| {
                static SAID: Once = Once::new();
                SAID.call_once(|| {
                    say(format_args!(
                        "the limit cannot be shared, so it binds this process alone: {error}"
                    ))
                });
                Others::default()
            });
            Standing {
                limit_bytes: *limit_bytes,
                taken_bytes: own_bytes + others.taken_bytes,
                others,
            }
        };
        self.limits.iter_mut().map(standing).collect()
    }

    fn claim(&mut self, bytes: u64) -> bool {
        for _ in 0..MOST_COLLISIONS {
            if (self.exchange(bytes).iter()).all(|it| it.taken_bytes <= it.limit_bytes) {
                self.claimed_bytes += bytes;
                return true;
            }
            // Of those that collide, the last to step back sees room here.
            if self.exchange(0).iter().any(|it| it.left_bytes() < bytes) {
                break;
            }
            thread::yield_now();
        }
        false
    }
}

/// Room that no other process can take. When dropped it counts as taken, until the next count.
pub(crate) struct Claim<'c> {
    card: &'c Card,
    bytes: u64,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        if let Some(share) = self.card.budget.share.get() {
            let mut share = share.lock();
            share.claimed_bytes -= self.bytes;
            share.counted_bytes += self.bytes;
        }
    }
}

impl Card {
    pub(super) fn join(&self, limits: &[SharedLimit], uuid: &str) {
        let part = |it: &SharedLimit| (it.size.of(self.total_bytes), Quota::new(&it.name, uuid));
        if !limits.is_empty() && !self.is_twin() {
            let share = Share {
                limits: limits.iter().map(part).collect(),
                counted_bytes: 0,
                forwarded_bytes: 0,
                claimed_bytes: 0,
                overrun: None,
            };
            self.budget.share.get_or_init(|| share.into());
            let least_bytes = self.least_shared_limit();
            (self.budget.limit_bytes).fetch_min(least_bytes, Ordering::Relaxed);
        }
    }

    /// The process's own limit is never above this.
    pub(crate) fn least_shared_limit(&self) -> u64 {
        let share = self.budget.share.get();
        let least = share.and_then(|it| it.lock().limits.iter().map(|limit| limit.0).min());
        least.unwrap_or(NO_LIMIT)
    }

    /// Claims what [`Self::room`] has just shown to be there. `None` if another process was quicker.
    pub(crate) fn claim(&self, bytes: u64) -> Option<Claim<'_>> {
        let share = self.budget.share.get().filter(|_| bytes > 0);
        (share.is_none_or(|share| share.lock().claim(bytes))).then(|| Claim { card: self, bytes })
    }

    /// Measures the process, tells the others, and says how each shared limit stands. It needs the
    /// pager's lock, under which no claim ends.
    pub(crate) fn recount(&self) -> Vec<Standing> {
        self.recount_as(|| self.driver.current_device() == Ok(self.device))
    }

    /// The figure falls only if it is `exact`.
    fn recount_as(&self, exact: impl FnOnce() -> bool) -> Vec<Standing> {
        let Some(share) = self.budget.share.get() else {
            return Vec::new();
        };
        // The meter trusts its last figure while the rest of the card stands still, but a sibling can
        // shrink by just as much as the driver has kept for us.
        let forwarded_bytes = self.usage().forwarded_bytes;
        let before = std::mem::replace(&mut share.lock().forwarded_bytes, forwarded_bytes);
        if before != forwarded_bytes {
            self.budget.meter.lock().doubt();
        }
        let (used_bytes, exact) = (self.used_bytes(), exact());
        let mut share = share.lock();
        let grew = used_bytes > share.counted_bytes + share.claimed_bytes;
        if exact || used_bytes > share.counted_bytes {
            share.counted_bytes = used_bytes;
        }
        let standings = share.exchange(0);
        let passed = standings.iter().find(|it| it.taken_bytes > it.limit_bytes);
        if let Some(passed) = passed.filter(|it| grew && it.others.taken_bytes > 0) {
            share.overrun = Some((passed.taken_bytes, passed.limit_bytes));
        }
        standings
    }

    /// What all had together and their limit, if this process has grown past it since the last call.
    pub(crate) fn take_overrun(&self) -> Option<(u64, u64)> {
        self.budget.share.get()?.lock().overrun.take()
    }
}

/// Room under the shared limits for a context, until it exists and is measured.
pub struct ContextClaim<'e>(Option<(&'e Engine, Claim<'e>)>);

impl Drop for ContextClaim<'_> {
    fn drop(&mut self) {
        if let Some((engine, claim)) = self.0.take() {
            let card = claim.card;
            let pager = card.pager.lock();
            drop(claim);
            drop(pager);
            engine.settle_share(card);
            // The context grows unseen from here on, and the others must hear of that.
            engine.start_background();
        }
    }
}

/// A context's size is known only afterwards. It goes with the number of multiprocessors, which goes
/// roughly with the card's memory: 526 MiB on an H100 or an H200.
fn likely_context_bytes(card: &Card) -> u64 {
    (card.total_bytes / 64).min(640 << 20)
}

impl Engine {
    /// Brings the figure that others see up to date, and says how each shared limit stands.
    pub(crate) fn settle_share(&self, card: &Card) -> Vec<Standing> {
        if card.budget.share.get().is_none() || !process::is_running() {
            return Vec::new();
        }
        self.in_a_context(card, || {
            let _pager = card.pager.lock();
            card.recount_as(|| {
                !self.contexts.any_on(card.device)
                    || self.driver.current_device() == Ok(card.device)
            })
        })
    }

    /// Admits the process's first context on a card. `None`, which is explained on standard error,
    /// means that the others under its limit have left no room, even when asked.
    pub fn admit_context(&self, card: usize) -> Option<ContextClaim<'_>> {
        let shares = (self.neighbourhood()).is_some_and(|it| !it.shared_limits.is_empty());
        let card = (shares && process::is_running()).then(|| self.introduced(card).ok());
        let card = card
            .flatten()
            .filter(|card| !self.contexts.any_on(card.device));
        let Some((card, share)) = card.and_then(|card| Some((card, card.budget.share.get()?)))
        else {
            return Some(ContextClaim(None));
        };
        // A guess must not keep out a process that is alone under its limit.
        let bytes = likely_context_bytes(card).min(card.least_shared_limit());
        let mut claim = None;
        let mut attempt = || {
            let mut share = share.lock();
            // Another thread may be creating this very context.
            let bytes = bytes.saturating_sub(share.counted_bytes + share.claimed_bytes);
            claim = (bytes == 0 || share.claim(bytes)).then(|| Claim { card, bytes });
            claim.is_some()
        };
        if !attempt() {
            self.ask_siblings(card, bytes, attempt);
        }
        if claim.is_none() {
            self.explain_refused_context(card);
        }
        claim.map(|claim| ContextClaim(Some((self, claim))))
    }

    fn explain_refused_context(&self, card: &Card) {
        static SAID: Once = Once::new();
        let standings = self.settle_share(card);
        if let Some(tightest) = standings.iter().min_by_key(|it| it.left_bytes()) {
            SAID.call_once(|| {
                say(format_args!(
                    "no room for a context on GPU {}: it takes about {}, and the run's other \
                     processes have {} of their limit of {}; start fewer at once, or raise --limit",
                    card.index(),
                    Bytes(likely_context_bytes(card)),
                    Bytes(tightest.others.taken_bytes),
                    Bytes(tightest.limit_bytes),
                ))
            });
        }
    }
}
