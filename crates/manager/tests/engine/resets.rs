//! A card's reset ends its streams and events, whose handles then name new ones. Pages survive it.

use ebbtide_cuda::sys::{CUDA_SUCCESS, CUdevice, CUresult};
use ebbtide_cuda::{Event, OwnedStream, Stream};
use ebbtide_manager::{Free, Ordering};
use ebbtide_testkit::{Hold, MIB};

use crate::mover::Program;
use crate::pattern::Patterned;
use crate::rig::{OnStreams, Rig, SMALL_CARD, driver};

with_and_without_hooks!(
    pending_memory_serves_requests_after_a_reset,
    a_trim_after_a_reset_returns_everything,
    blocks_of_every_ordering_can_be_reused_after_a_reset,
    the_programs_new_events_are_left_alone_after_a_reset,
);

/// An unhooked engine is not told.
fn reset(rig: &Rig) {
    let address = ebbtide_testkit::symbol(c"cuDevicePrimaryCtxReset_v2");
    assert!(!address.is_null());
    // SAFETY: that is its signature.
    let reset: extern "C" fn(CUdevice) -> CUresult = unsafe { std::mem::transmute(address) };
    let end = || {
        assert_eq!(reset(rig.card as CUdevice), CUDA_SUCCESS);
        true
    };
    match rig.hooked {
        true => rig.engine.lifecycle().end_context(rig.context, end, || ()),
        false => assert!(end()),
    }
    let context = driver().retain_primary(rig.card as CUdevice).unwrap();
    assert_eq!(context, rig.context);
    if rig.hooked {
        rig.engine.note_new(context);
    }
}

/// An engine that had events, a live block and most of the card pending when it was reset.
fn after_a_reset(hooked: bool) -> (Rig, Patterned) {
    let rig = Rig::new(hooked, SMALL_CARD, None);
    let (engine, stream) = (&rig.engine, OwnedStream::new(driver()).unwrap());
    let allocate = |bytes, stream| engine.allocate_on(None, bytes, stream).unwrap();
    let survivor = Patterned::new(allocate(MIB, stream.get()), MIB, 0, stream.get());
    for trimmed in [true, false] {
        let blocks = [stream.get(), Stream::LEGACY].map(|on| (allocate(20 * MIB, on), on));
        for (address, on) in blocks {
            engine.free_on(address, on).unwrap();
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

fn pending_memory_serves_requests_after_a_reset(hooked: bool) {
    let (rig, survivor) = after_a_reset(hooked);
    let queue = rig.stream();
    for stream in [Stream::LEGACY, queue.get()] {
        let address = rig.engine.allocate_on(None, 48 * MIB, stream).unwrap();
        Patterned::new(address, 48 * MIB, 1, stream).assert_intact(stream);
        rig.engine.free_on(address, stream).unwrap();
    }
    survivor.assert_intact(queue.get());
    rig.engine.free_on(survivor.address, queue.get()).unwrap();
    rig.assert_all_comes_back();
}

fn blocks_of_every_ordering_can_be_reused_after_a_reset(hooked: bool) {
    for ordering in [
        Ordering::Synchronous,
        Ordering::StreamAffine(Stream::LEGACY),
    ] {
        let rig = Rig::new(hooked, SMALL_CARD, None);
        let use_most_of_the_card = || {
            let block = rig.engine.allocate_as(48 * MIB, ordering).unwrap();
            rig.engine.free(block.address, Free::Deferred).unwrap();
        };
        use_most_of_the_card();
        // This leaves the engine with a context fence's event, which the reset destroys.
        rig.trim();
        reset(&rig);
        use_most_of_the_card();
        use_most_of_the_card();
        rig.assert_all_comes_back();
    }
}

fn a_trim_after_a_reset_returns_everything(hooked: bool) {
    let (rig, survivor) = after_a_reset(hooked);
    rig.engine
        .free_on(survivor.address, Stream::LEGACY)
        .unwrap();
    rig.trim();
    assert_eq!(rig.taken_bytes(), 0);
}

fn the_programs_new_events_are_left_alone_after_a_reset(hooked: bool) {
    let (rig, survivor) = after_a_reset(hooked);
    let (busy, other) = (rig.stream(), rig.stream());
    let events = [(); 32].map(|()| Event::new(driver(), rig.context).unwrap());
    let hold = Hold::new(busy.get());
    events.iter().for_each(|it| it.record(busy.get()).unwrap());

    rig.engine.free_on(survivor.address, other.get()).unwrap();
    driver().synchronize_stream(other.get()).unwrap();
    assert_eq!(rig.assert_sums(0).pending_bytes, 0);
    assert!(events.iter().all(|event| event.is_done() == Ok(false)));

    drop((hold, busy, other));
    rig.assert_all_comes_back();
    drop(rig.engine);
    assert!(events.iter().all(|event| event.is_done() == Ok(true)));
}

#[test]
fn pages_that_are_on_the_host_at_a_reset_come_back_in_the_next_context() {
    let mut program = Program::spilling(true, 64 * MIB, 64 * MIB);
    let block = program.allocate(8 * MIB);
    assert_eq!(program.make_way(u64::MAX), 8 * MIB);
    reset(&program);
    program.name(&[block]);
    assert_eq!(program.stats().moved_back_bytes, 8 * MIB);
    program.finish();
}
