//! Calls that go to the driver. When it or the limit refuses one, memory is reclaimed and the call
//! is made again.

use std::time::Instant;

use ebbtide_cuda::Stream;
use ebbtide_cuda::sys::{self, CUresult};
use ebbtide_manager::{Card, Shortage};
use ebbtide_os::process;
use ebbtide_sites::SiteId;

use super::{Call, graphs};
use crate::frameworks::torch::{self, Growth};
use crate::frameworks::{AnyThread, python};
use crate::load;
use crate::report::failure::{self, Told};
use crate::state::State;
use crate::tracking::events::AllocEvent;

/// A request of the program's.
#[derive(Clone, Copy)]
pub struct Asked {
    /// 0 if the amount is unknown.
    pub bytes: u64,
    /// The most that the driver may take for it.
    pub most_bytes: u64,
    pub site: SiteId,
}

impl Asked {
    pub fn exactly(bytes: u64, site: SiteId) -> Self {
        Self {
            bytes,
            most_bytes: bytes,
            site,
        }
    }
}

/// Whether work on `stream` can go straight to the driver.
#[inline(always)]
pub fn is_ordinary(stream: Stream) -> bool {
    stream != Stream::PER_THREAD && !graphs::may_be_capturing()
}

/// Forwards a call that queues work.
pub fn submit(call: &Call<impl Fn() -> CUresult>, stream: Stream) -> CUresult {
    if load::is_catching_up() {
        let _ = call.state.engine.contexts().is_captured(stream);
    }
    let result = with_retry(call);
    if result == sys::CUDA_SUCCESS {
        // SAFETY: the driver has just accepted them.
        unsafe { graphs::note_work(call.state, stream, call.operands) };
    }
    result
}

/// Forwards a call that may need an unknown amount of memory on the current context's card.
#[inline(always)]
pub fn with_retry(call: &Call<impl Fn() -> CUresult>) -> CUresult {
    match call.forward() {
        sys::CUDA_ERROR_OUT_OF_MEMORY => retry_unsized(
            call,
            call.state.engine.contexts().current().ok().map(|it| it.1),
        ),
        result => result,
    }
}

/// For such a call on `card`, which the driver has just refused.
#[cold]
pub fn retry_unsized(call: &Call<impl Fn() -> CUresult>, card: Option<usize>) -> CUresult {
    match card.and_then(|card| call.state.engine.cards().open(card).ok()) {
        Some(card) => retry(call, Asked::exactly(0, ebbtide_sites::here()), card),
        None => sys::CUDA_ERROR_OUT_OF_MEMORY,
    }
}

#[cold]
fn retry(call: &Call<impl Fn() -> CUresult>, asked: Asked, card: &Card) -> CUresult {
    let (mut result, frameworks) = (sys::CUDA_ERROR_OUT_OF_MEMORY, AnyThread(Some(asked.site)));
    let began = Instant::now();
    (call.state.engine.reclaimer()).retry_forwarded(card, asked.most_bytes, &frameworks, || {
        result = call.forward();
        result != sys::CUDA_ERROR_OUT_OF_MEMORY
    });
    // Reclaim gives up on the most that the driver may take, and less may do.
    if result == sys::CUDA_ERROR_OUT_OF_MEMORY && asked.bytes < asked.most_bytes {
        result = call.forward();
    }
    if result == sys::CUDA_ERROR_OUT_OF_MEMORY && process::is_running() {
        let shortage: Shortage = card.budget().shortage(asked.bytes);
        failure::note(call.state, &shortage, asked.site, Told::Nothing, began);
    }
    result
}

/// Forwards a request on `card`, if the limit admits it. If it succeeds, `count` notes it before anyone
/// else is admitted. `report` comes after that, since naming a site may read debug information.
pub fn counted(
    call: &Call<impl Fn() -> CUresult>,
    asked: Asked,
    card: Option<usize>,
    count: impl Fn(&'static Card) -> AllocEvent,
    report: fn(&'static State, AllocEvent),
) -> CUresult {
    let engine = &call.state.engine;
    let card = card.filter(|_| asked.most_bytes > 0 && process::is_running());
    // A card that we cannot open is the driver's to complain of.
    let Some(card) = card.and_then(|card| engine.cards().open(card).ok()) else {
        return call.forward();
    };
    let attempt = || {
        let admission = engine.cards().may_be_limited().then(|| {
            // The limit must also hold against what the context takes unseen.
            engine.start_background();
            card.budget().admit(asked.most_bytes)
        });
        let result = match admission {
            Some(None) => sys::CUDA_ERROR_OUT_OF_MEMORY,
            _ => call.forward(),
        };
        if result == sys::CUDA_SUCCESS {
            let event = count(card);
            drop(admission);
            report(call.state, event);
        }
        result
    };
    python::while_in_the_driver(|| match attempt() {
        sys::CUDA_ERROR_OUT_OF_MEMORY if torch::growth() == Growth::Unlimited => {
            retry(&call.with(attempt), asked, card)
        }
        result => result,
    })
}
