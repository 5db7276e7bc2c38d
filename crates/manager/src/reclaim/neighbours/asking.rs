//! Asking other processes for room.
//!
//! They first say what they could give, which disturbs nothing. Only if that could be enough are
//! they asked to trim: first their pools, and then the frameworks' caches. All are asked at once,
//! and the request is tried again at each answer. Last, idle ones that may spill are asked in turn to
//! make way. No lock is held meanwhile.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use ebbtide_control::protocol::{Offer, Request, Trimmed};
use ebbtide_control::{Calls, Error, Peer, peers};
use ebbtide_os::process;

use crate::reclaim::STAGE_TIMEOUT;
use crate::sync::{Mutex, thread};

/// An offer takes microseconds, unless the process is paused or hung.
const OFFER_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How long a neighbour is to wait for its GPU work.
const GPU_TIMEOUT_MS: u32 = 3000;
/// How often those that are slow to trim are asked whether it is still worth waiting.
const RECHECK_PERIOD: Duration = Duration::from_millis(500);
/// A busy neighbour may take its memory again before we do. And two that are short may each take
/// half of what one needs, and both let go. A pause of random length gets them out of step.
const MOST_ROUNDS: usize = 4;
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How far a request's cost may be from its size, by rounding and by what the driver keeps back.
pub(super) const MARGIN_BYTES: u64 = 64 << 20;
/// The most that a neighbour is to move for one request, which then takes about a second.
const MOST_MOVED_BYTES: u64 = 4 << 30;

/// What one bound lacks for a request, and whose memory would help.
pub(super) struct Want {
    pub missing_bytes: u64,
    /// For a limit, those who share it. For the card, anyone.
    pub from: Option<Vec<u32>>,
    /// Whether they are to make way even while they work.
    pub even_if_busy: bool,
}

impl Want {
    fn concerns(&self, peer: &Peer) -> bool {
        (self.from.as_ref()).is_none_or(|pids| pids.contains(&peer.pid))
    }

    fn movable_bytes(&self, (peer, offer): &(Peer, Offer)) -> u64 {
        offer.movable_bytes * u64::from(self.concerns(peer) && (self.even_if_busy || !offer.busy))
    }

    fn could_be_met(&self, offers: &[(Peer, Offer)]) -> bool {
        let offers = offers.iter().filter(|(peer, _)| self.concerns(peer));
        let parts =
            offers.flat_map(|it| [it.1.pools_bytes, it.1.caches_bytes, self.movable_bytes(it)]);
        match parts.fold(0, u64::saturating_add) {
            0 => self.missing_bytes == 0,
            offered_bytes => self.missing_bytes <= offered_bytes.saturating_add(MARGIN_BYTES),
        }
    }
}

fn offers(peers: impl IntoIterator<Item = Peer>, uuid: &str) -> Vec<(Peer, Offer)> {
    let request = Request::Offer { uuid: uuid.into() };
    let (began, mut offers, mut busy) = (Instant::now(), Vec::new(), Vec::new());
    for (peer, outcome) in Calls::start(peers, &request).finish(OFFER_TIMEOUT) {
        match outcome {
            Ok(offer) => offers.push((peer, offer)),
            Err(Error::TimedOut(_)) => busy.push(peer),
            Err(_) => {}
        }
    }
    // One that turns a caller away at once may only have dozens of others before it.
    if !busy.is_empty() && began.elapsed() < OFFER_TIMEOUT {
        thread::sleep(RETRY_PAUSE);
        let outcomes = Calls::start(busy, &request)
            .finish(OFFER_TIMEOUT)
            .into_iter();
        offers.extend(outcomes.filter_map(|(peer, outcome)| Some((peer, outcome.ok()?))));
    }
    offers
}

/// The offers of those who matter, if they could be enough. No `wants` means that nothing could be.
pub(super) fn sufficient_offers(
    uuid: &str,
    wants: impl Fn() -> Option<Vec<Want>>,
) -> Option<Vec<(Peer, Offer)>> {
    let first = wants()?;
    let mut peers = peers();
    peers.retain(|peer| !peer.is_own() && first.iter().any(|want| want.concerns(peer)));
    let offers = offers(peers, uuid);
    // Read again, since those who share a limit correct their figures as they offer.
    (wants()?.iter().all(|want| want.could_be_met(&offers))).then_some(offers)
}

/// One request's appeal to the neighbours.
struct Appeal<'a> {
    uuid: &'a str,
    deadline: Instant,
    /// A request has lately waited for their GPU work in vain, so this one does not.
    repeats: bool,
    /// Whether any has given anything back, or is busy doing so for many others.
    promising: bool,
}

impl Appeal<'_> {
    /// Has one kind of memory trimmed where it was offered, until `retry` succeeds.
    fn trim(
        &mut self,
        offered: &[(Peer, Offer)],
        caches: bool,
        retry: &mut impl FnMut() -> bool,
    ) -> bool {
        let with_any = |offers: &[(Peer, Offer)]| -> Vec<Peer> {
            let offers = offers.iter().filter(|(_, offer)| match caches {
                true => offer.caches_bytes > 0 && !offer.short,
                false => offer.pools_bytes > 0,
            });
            offers.map(|(peer, _)| peer.clone()).collect()
        };
        let request = Request::Trim {
            uuid: Some(self.uuid.into()),
            caches,
            timeout_ms: if self.repeats { 0 } else { GPU_TIMEOUT_MS },
        };
        let mut calls = Calls::<Trimmed>::start(with_any(offered), &request);
        while process::is_running() && Instant::now() < self.deadline {
            if let Some((_, outcome)) =
                calls.next_by(self.deadline.min(Instant::now() + RECHECK_PERIOD))
            {
                self.promising |= match outcome {
                    Ok(trimmed) => trimmed.released_bytes > 0,
                    Err(error) => matches!(error, Error::TimedOut(_)),
                };
                if retry() {
                    return true;
                }
                continue;
            }
            let awaited = calls.awaited();
            if awaited.is_empty() || (self.repeats && caches) {
                break;
            }
            // One that has run short itself may hold the very lock that emptying its caches needs,
            // and be waiting for us. One that was paused meanwhile offers nothing.
            let offers = offers(awaited, self.uuid);
            let emptying = with_any(&offers);
            calls.retain(|peer| match caches {
                true => emptying.contains(peer),
                false => offers.iter().any(|(each, _)| each == peer),
            });
            if retry() {
                return true;
            }
        }
        false
    }
}

/// Has live pages moved to the host where that was offered, as far as needed for `retry` to succeed.
fn have_way_made(
    uuid: &str,
    offered: &[(Peer, Offer)],
    wants: impl Fn() -> Option<Vec<Want>>,
    retry: &mut impl FnMut() -> bool,
) -> bool {
    let would_move = |it: &(Peer, Offer)| {
        it.1.movable_bytes > 0
            && wants()
                .iter()
                .flatten()
                .any(|want| want.movable_bytes(it) > 0)
    };
    if !offered.iter().any(would_move) {
        return false;
    }
    // What they offered before their trims may have turned out to be live.
    let mut offered = offers(offered.iter().map(|(peer, _)| peer.clone()), uuid);
    (offered.iter_mut()).for_each(|(_, offer)| (offer.pools_bytes, offer.caches_bytes) = (0, 0));
    offered.retain(would_move);
    offered.sort_by_key(|(_, offer)| offer.movable_bytes);
    let mut margin_bytes = MARGIN_BYTES;
    while let Some((peer, offer)) = offered.last().cloned() {
        let could_be_met = |wants: &Vec<Want>| wants.iter().all(|it| it.could_be_met(&offered));
        let Some(wants) = wants().filter(|it| process::is_running() && could_be_met(it)) else {
            break;
        };
        let concerned = wants.iter().filter(|want| want.concerns(&peer));
        let missing_bytes = concerned.map(|want| want.missing_bytes).max();
        let released_bytes = missing_bytes.map_or(0, |missing_bytes| {
            let request = Request::MakeWay {
                uuid: Some(uuid.into()),
                bytes: (missing_bytes + margin_bytes).min(MOST_MOVED_BYTES),
                even_if_busy: wants.iter().any(|want| want.even_if_busy),
            };
            let outcomes = Calls::<Trimmed>::start([peer.clone()], &request).finish(STAGE_TIMEOUT);
            (outcomes
                .into_iter()
                .flat_map(|it| it.1)
                .map(|it| it.released_bytes))
            .sum()
        });
        if retry() {
            return true;
        }
        // The request's size may be unknown.
        if missing_bytes == Some(0) {
            margin_bytes = (2 * margin_bytes).min(MOST_MOVED_BYTES);
        }
        offered.pop();
        if (1..offer.movable_bytes).contains(&released_bytes) {
            let movable_bytes = offer.movable_bytes - released_bytes;
            offered.push((
                peer,
                Offer {
                    movable_bytes,
                    ..offer
                },
            ));
        }
    }
    false
}

/// Asks until `retry` succeeds. `timed_out_at` is when a request last waited long for them in vain.
pub(super) fn ask(
    uuid: &str,
    timed_out_at: &Mutex<Option<Instant>>,
    wants: impl Fn() -> Option<Vec<Want>>,
    mut retry: impl FnMut() -> bool,
) -> bool {
    let began = Instant::now();
    let mut appeal = Appeal {
        uuid,
        deadline: began + STAGE_TIMEOUT,
        repeats: (timed_out_at.lock()).is_some_and(|at| at.elapsed() < STAGE_TIMEOUT),
        promising: false,
    };
    for round in 0..MOST_ROUNDS {
        let Some(offers) = sufficient_offers(uuid, &wants) else {
            break;
        };
        if round > 0 {
            let percent = (RandomState::new().hash_one(round) % 100) as u32;
            thread::sleep(began.elapsed().min(LONGEST_PAUSE) * percent / 100);
        }
        // The offers alone may have made room, or a neighbour may have ended.
        if retry()
            || appeal.trim(&offers, false, &mut retry)
            || appeal.trim(&offers, true, &mut retry)
            || have_way_made(uuid, &offers, &wants, &mut retry)
        {
            return true;
        }
        let may_yet = |(_, offer): &(Peer, Offer)| offer.short && offer.caches_bytes > 0;
        if !(appeal.promising || offers.iter().any(may_yet)) || Instant::now() >= appeal.deadline {
            break;
        }
    }
    if !appeal.repeats && began.elapsed() >= Duration::from_millis(GPU_TIMEOUT_MS.into()) {
        *timed_out_at.lock() = Some(Instant::now());
    }
    false
}
