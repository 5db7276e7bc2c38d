//! A card's reset ends its streams and events, whose handles then name new ones. Pages survive it.

use ebbtide_cuda::sys::{CUDA_SUCCESS, CUdevice, CUresult};
use ebbtide_cuda::{Event, OwnedStream, Stream};
use ebbtide_manager::Sight;
use ebbtide_testkit::{Hold, MIB};

use crate::pattern::Patterned;
use crate::rig::{Rig, SMALL_CARD, driver};

for_both_sights!(
    pending_memory_serves_requests_after_a_reset,
    a_trim_after_a_reset_returns_everything,
    the_programs_new_events_are_left_alone_after_a_reset,
);

/// A blind engine is not told.
fn reset(rig: &Rig) {
    let address = ebbtide_testkit::symbol(c"cuDevicePrimaryCtxReset_v2");
    assert!(!address.is_null());
    // SAFETY: that is its signature.
    let reset: extern "C" fn(CUdevice) -> CUresult = unsafe { std::mem::transmute(address) };
    let end = || {
        assert_eq!(reset(rig.card as CUdevice), CUDA_SUCCESS);
        true
    };
    match rig.sight {
        Sight::Hooked => rig.engine.end_context(rig.context, end, || ()),
        Sight::Blind => assert!(end()),
    }
    let context = driver().retain_primary(rig.card as CUdevice).unwrap();
    assert_eq!(context, rig.context);
    if rig.sight == Sight::Hooked {
        rig.engine.note_context(context);
    }
}

/// An engine that had events, a live block and most of the card pending when it was reset.
fn after_a_reset(sight: Sight) -> (Rig, Patterned) {
    let rig = Rig::new(sight, SMALL_CARD, None);
    let (engine, stream) = (&rig.engine, OwnedStream::new(driver()).unwrap());
    let allocate = |bytes, stream| engine.allocate(None, bytes, stream).unwrap();
    let survivor = Patterned::new(allocate(MIB, stream.get()), MIB, 0, stream.get());
    for trimmed in [true, false] {
        let blocks = [stream.get(), Stream::LEGACY].map(|on| (allocate(20 * MIB, on), on));
        for (address, on) in blocks {
            engine.free(address, on).unwrap();
        }
        if trimmed {
            rig.trim();
        }
    }
    rig.synchronize();
    // The reset destroys it.
    std::mem::forget(stream);
    reset(&rig);
    (rig, survivor)
}

fn pending_memory_serves_requests_after_a_reset(sight: Sight) {
    let (rig, survivor) = after_a_reset(sight);
    let queue = rig.stream();
    for stream in [Stream::LEGACY, queue.get()] {
        let address = rig.engine.allocate(None, 48 * MIB, stream).unwrap();
        Patterned::new(address, 48 * MIB, 1, stream).assert_intact(stream);
        rig.engine.free(address, stream).unwrap();
    }
    survivor.assert_intact(queue.get());
    rig.engine.free(survivor.address, queue.get()).unwrap();
    rig.assert_all_comes_back();
}

fn a_trim_after_a_reset_returns_everything(sight: Sight) {
    let (rig, survivor) = after_a_reset(sight);
    rig.engine.free(survivor.address, Stream::LEGACY).unwrap();
    rig.trim();
    assert_eq!(rig.taken_bytes(), 0);
}

fn the_programs_new_events_are_left_alone_after_a_reset(sight: Sight) {
    let (rig, survivor) = after_a_reset(sight);
    let (busy, other) = (rig.stream(), rig.stream());
    let events = [(); 32].map(|()| Event::new(driver(), rig.context).unwrap());
    let hold = Hold::new(busy.get());
    events.iter().for_each(|it| it.record(busy.get()).unwrap());

    rig.engine.free(survivor.address, other.get()).unwrap();
    driver().synchronize_stream(other.get()).unwrap();
    assert_eq!(rig.assert_sums(0).pending_bytes, 0);
    assert!(events.iter().all(|event| event.is_done() == Ok(false)));

    drop((hold, busy, other));
    rig.assert_all_comes_back();
    drop(rig.engine);
    assert!(events.iter().all(|event| event.is_done() == Ok(true)));
}
