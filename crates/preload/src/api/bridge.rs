//! The library's side of the private table that the Python extension calls.

use std::ffi::{CStr, c_char, c_void};

use ebbtide_bridge::{Block, Bridge, Client, Command, LAYOUT, Receiver};
use ebbtide_cuda::Stream;
use ebbtide_ledger::account::Detail;
use ebbtide_manager::{Card, Error, Free, Ordering, Request};
use ebbtide_os::{process, stdio};
use ebbtide_settings::Settings;
use ebbtide_sites::Framework;

use super::abi::{self, EBBTIDE_INVALID_ARGUMENT, EBBTIDE_UNAVAILABLE};
use super::status::{self, Failed, card_or_all, fail, guarded, started};
use crate::frameworks::{AnyThread, python, searches, torch};
use crate::hooks::alloc;
use crate::load;
use crate::report::failure::{self, Told};
use crate::report::{account, exit_report, watched};
use crate::state::{self, State};
use crate::tracking::events::{self, AllocEvent};
use crate::tracking::{recorder, watch};

static BRIDGE: Bridge = Bridge {
    last_error: abi::ebbtide_last_error,
    command,
    set_helper: python::set_helper,
    on_this_thread: python::on_this_thread,
    outside_captures,
    allocate,
    free,
};

/// Not part of the C ABI.
///
/// # Safety
/// `layout` must be null or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ebbtide_private_bridge(layout: *const c_char) -> Option<&'static Bridge> {
    // SAFETY: the caller's promise.
    let layout = (!layout.is_null()).then(|| unsafe { CStr::from_ptr(layout) })?;
    (layout.to_bytes() == LAYOUT.to_string().as_bytes()).then_some(&BRIDGE)
}

/// Python never uses the driver without the hooks, unless the system forbids them.
#[inline]
fn hooked() -> Result<&'static State, Failed> {
    load::attach();
    Ok(state::get()?)
}

fn invalid(error: impl ToString) -> Failed {
    fail(EBBTIDE_INVALID_ARGUMENT, error)
}

unsafe extern "C" fn command(json: *const c_char, receiver: Receiver, data: *mut c_void) -> i32 {
    guarded(|| {
        // SAFETY: the extension passes a C string.
        let command = serde_json::from_slice(unsafe { CStr::from_ptr(json) }.to_bytes());
        let answer = perform(command.map_err(invalid)?)?;
        // SAFETY: the bytes outlive the call, and `data` came with the receiver.
        unsafe { receiver(answer.as_ptr(), answer.len(), data) };
        Ok(())
    })
}

fn perform(command: Command) -> Result<String, Failed> {
    fn json(answer: impl serde::Serialize) -> String {
        serde_json::to_string(&answer).expect("answers are plain data")
    }
    // With no driver, these questions still have an answer.
    let engine = || hooked().ok().map(|state| &state.engine);
    let mut answer = json(());
    match command {
        Command::NoteStartedWithoutStderr => stdio::note_started_without_stderr(),
        Command::WasAtTheStart => answer = json(load::was_at_the_start()),
        Command::Attach => {
            if let Some(reason) = hooked().map(|_| load::refusal())? {
                return Err(fail(EBBTIDE_UNAVAILABLE, reason));
            }
        }
        Command::Manage => _ = state::built().inspect(|it| it.manage(&Settings::from_env().0)),
        Command::ShareLimit(limit) => {
            let limit = limit.parse().map_err(invalid)?;
            let _ = engine().map(|it| it.cards().share_limit(limit));
        }
        Command::NameEarlier(library, ranges) => load::name_earlier(hooked()?, &library, ranges),
        Command::AddEarlierTensors(card, blocks) => torch::add_earlier(card, &blocks),
        Command::FindCaptures(handles) => {
            // SAFETY: the package passes live streams.
            let stream = |&it: &usize| unsafe { Stream::from_raw(it as _, Stream::LEGACY) };
            let streams: Vec<_> = handles.iter().map(stream).collect();
            hooked()?.engine.contexts().find_captures(&streams);
            crate::hooks::watch_captures();
        }
        Command::AddEarlierPrivateSegment(card, pool, segment) => {
            torch::add_earlier_private(card, pool, segment)
        }
        Command::PoolTensors(on) => torch::set_pooling(on),
        Command::ApplyTorchSettings(options) => torch::apply_settings(&options),
        Command::BypassTensors(on) => torch::bypass_on_this_thread(on),
        Command::PooledTensors => {
            answer = json(
                state::built()
                    .map(torch::pooled_tensors)
                    .unwrap_or_default(),
            );
        }
        Command::ReleasedTorchPools => answer = json(torch::released_pools()),
        Command::UnknownTorchMethods => answer = json(torch::unknown_methods()),
        Command::CardCount => {
            let (engine, _) = started(hooked()?, 0)?;
            answer = json(engine.driver().device_count().map_err(Error::from)?);
        }
        Command::CardBytes(card) => {
            let (engine, card) = started(hooked()?, card)?;
            answer = json(engine.cards().open(card)?.device().total_bytes());
        }
        Command::CardsWithAContext => {
            let running = engine().filter(|_| process::is_running());
            answer = json(running.map(|it| it.contexts().cards()).unwrap_or_default());
        }
        Command::CurrentCard => {
            answer = json(engine().and_then(|it| Some(it.contexts().current().ok()?.1)));
        }
        Command::Stats(card) => {
            let state = hooked()?;
            answer = json(state.stats(started(state, card)?.1)?);
        }
        Command::PinnedBytes(addresses) => {
            let running = hooked().ok().filter(|_| process::is_running());
            answer = json(running.map_or(0, |state| match addresses {
                Some(addresses) => state.pinned.bytes_at(&addresses),
                None => state.pinned.bytes(),
            }));
        }
        Command::Trim(timeout) => {
            answer = json(hooked()?.engine.trim(timeout)?);
            load::forget_freed(hooked()?);
        }
        Command::Available(card) => {
            let (engine, card) = started(hooked()?, card)?;
            answer = json(engine.available_bytes(card)?);
        }
        Command::SetLimit(card, size) => {
            let size = size.map(|it| it.parse()).transpose().map_err(invalid)?;
            let state = hooked()?;
            state.engine.set_limit(card_or_all(state, card)?, size)?;
        }
        Command::WaitUntilIdle(timeout) => {
            answer = json(engine().is_some_and(|it| it.wait_until_idle(timeout) == Ok(true)));
        }
        Command::EverCaptured => {
            answer = json(state::built().is_some_and(|it| it.engine.contexts().ever_captured()));
        }
        Command::ReleasePrivate => {
            _ = engine().map(|it| it.cards().current().map(Card::release_private))
        }
        Command::Account => {
            answer = json(account::take(hooked()?, Detail::Sites));
        }
        Command::Failure => answer = json(failure::last()),
        Command::Answer(account) => python::answer(serde_json::from_str(&account).ok()),
        Command::NoteReported => exit_report::withdraw(),
        Command::NoteSearch(begins) => searches::note(begins),
        Command::SearchMustEnd => answer = json(searches::must_end()),
        Command::EndSearches => _ = searches::end(|| false),
        Command::Mark(label) => recorder::mark(&label),
        Command::Watch(on) => watch::set(on),
        Command::CloseWatch => watch::close(),
        Command::Watched => answer = json(watched::cards()),
    }
    Ok(answer)
}

extern "C" fn outside_captures(action: extern "C" fn(*mut c_void), data: *mut c_void) {
    guarded(|| {
        let engine = &hooked()?.engine;
        engine.contexts().outside_captures(|| {
            // On a thread with no context, the CUDA runtime would make one on card 0.
            let (driver, cards) = (engine.driver(), engine.contexts().cards());
            let wanted = cards.iter().filter(|_| driver.current_context().is_none());
            let primary = wanted
                .copied()
                .find_map(|it| driver.active_primary(it).ok()?);
            let _entered = primary.map(|context| driver.enter(context));
            action(data)
        });
        Ok(())
    });
}

unsafe extern "C" fn allocate(asked: ebbtide_bridge::Request, block: &mut Block) -> i32 {
    let (stream, ordering, framework) = match asked.client {
        Client::Cupy(stream) => {
            // SAFETY: the extension passes a live stream, or null.
            let stream = unsafe { Stream::from_raw(stream as _, Stream::LEGACY) };
            (stream, Ordering::StreamAffine(stream), Framework::Cupy)
        }
        _ => (Stream::LEGACY, Ordering::Synchronous, Framework::Numba),
    };
    let is_paced = matches!(asked.client, Client::Numba);
    guarded(|| {
        let state = hooked()?;
        let (bytes, site) = (asked.bytes.max(1), ebbtide_sites::in_python(framework));
        let request = Request {
            site,
            ..Request::new(bytes, ordering)
        };
        // The extension asks first with the GIL and no callback, and gets no block if that would
        // take a wait. Then it asks again without the GIL.
        let found = if asked.callback.is_some() {
            let before = python::on_this_thread(asked.callback);
            let found = match is_paced {
                true => (state.engine.allocate_paced(request, &AnyThread(None)))
                    .inspect_err(|error| alloc::refused(state, error, site, Told::Figures)),
                false => alloc::pooled(state, request, &AnyThread(None), Told::Figures),
            };
            python::on_this_thread(before);
            Some(found?)
        } else if is_paced {
            state.engine.allocate_paced_cached(request)?
        } else {
            state.engine.allocate_cached(request)?
        };
        if let Some(found) = found {
            let event = AllocEvent::on(found.card, found.address, bytes, stream, site);
            events::allocated(state, event);
            *block = found;
        }
        Ok(())
    })
}

/// A synchronous block has no arena, so it waits for a context fence.
extern "C" fn free(block: &Block) {
    status::entry(|state| {
        events::freed(block.address);
        state.engine.free(block.address, Free::InOwnOrder)?;
        Ok(())
    });
}
