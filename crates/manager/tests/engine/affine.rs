//! Stream-affine blocks, and what a stream that has captured keeps.

use ebbtide_cuda::Stream;
use ebbtide_manager::{Allocation, Free, Ordering, Request};
use ebbtide_testkit::{Hold, MIB};

use crate::pattern::Patterned;
use crate::rig::{LARGE_CARD, OnStreams, Rig};

fn allocate(rig: &Rig, bytes: u64, stream: Stream) -> Allocation {
    rig.engine
        .allocate_as(bytes, Ordering::StreamAffine(stream))
        .unwrap()
}

fn free(rig: &Rig, block: Allocation) {
    rig.engine.free(block.address, Free::InOwnOrder).unwrap();
}

fn capture(rig: &Rig, stream: Stream) {
    rig.engine.lifecycle().begin_capture(stream, || true);
    rig.engine.lifecycle().end_capture(stream, || ());
}

fn release_private(rig: &Rig) {
    rig.engine.cards().get(rig.card).unwrap().release_private();
}

#[test]
fn another_stream_waits_for_the_whole_context() {
    let rig = Rig::new(true, LARGE_CARD, None);
    let [owner, other, bystander] = [(); 3].map(|()| rig.stream());
    let block = allocate(&rig, 32 * MIB, owner.get());

    // The owner's stream is idle, so only a context-wide fence knows that the block may be in use.
    let hold = Hold::new(bystander.get());
    free(&rig, block);
    let elsewhere = allocate(&rig, 32 * MIB, other.get());
    assert!(elsewhere.address.abs_diff(block.address) >= 32 * MIB);
    assert_eq!(rig.usage().held_bytes, 64 * MIB);

    let request = Request::new(32 * MIB, Ordering::StreamAffine(owner.get()));
    let again = rig.engine.allocate_cached(request).unwrap().unwrap();
    assert_eq!(again.address, block.address);
    drop((hold, owner));
    for block in [again, elsewhere] {
        free(&rig, block);
    }
    rig.assert_all_comes_back();
}

#[test]
fn what_one_stream_has_finished_with_serves_the_next_while_that_is_busy() {
    let rig = Rig::new(true, LARGE_CARD, None);
    let streams = [(); 4].map(|()| rig.stream());
    for stream in streams.iter().cycle().take(12).map(|it| it.get()) {
        let input = allocate(&rig, 2 * MIB, stream);
        rig.synchronize();
        // A fence that started only now would wait for this.
        let hold = Hold::new(stream);
        let output = allocate(&rig, 256 * MIB, stream);
        [input, output].into_iter().for_each(|it| free(&rig, it));
        drop(hold);
    }
    assert!(rig.usage().peak_held_bytes < 300 * MIB, "{:?}", rig.usage());
    drop(streams);
    rig.assert_all_comes_back();
}

#[test]
fn a_captured_stream_keeps_its_frees_mapped_and_to_itself() {
    let rig = Rig::new(true, LARGE_CARD, None);
    let [captured, other] = [(); 2].map(|()| rig.stream());
    let [temporary, kept] = [(); 2].map(|()| allocate(&rig, 32 * MIB, captured.get()));
    capture(&rig, captured.get());
    let in_graph = Patterned::new(temporary.address, 32 * MIB, 1, captured.get());
    free(&rig, temporary);

    // Each of these would take, move or release its pages on any other arena.
    rig.trim();
    let blocks = [(32, &other), (48, &captured)].map(|(mib, stream)| {
        let block = allocate(&rig, mib * MIB, stream.get());
        Patterned::new(block.address, mib * MIB, 2, stream.get());
        block
    });
    rig.synchronize();
    rig.trim();
    in_graph.assert_intact(Stream::LEGACY);

    for block in blocks.into_iter().chain([kept]) {
        free(&rig, block);
    }
    release_private(&rig);
    rig.assert_all_comes_back();
}

#[test]
fn a_stream_inherits_nothing_from_an_earlier_one_with_its_handle() {
    let rig = Rig::new(true, LARGE_CARD, None);
    let earlier = rig.stream();
    let (handle, outlives) = (earlier.get(), allocate(&rig, 32 * MIB, earlier.get()));
    capture(&rig, handle);
    drop(earlier);
    let later = rig.stream();
    assert_eq!(later.get(), handle);

    // The earlier stream's graph may still use this one.
    free(&rig, outlives);
    let block = allocate(&rig, 32 * MIB, handle);
    assert_ne!(block.address, outlives.address);
    free(&rig, block);
    assert_eq!((rig.trim(), rig.taken_bytes()), (32 * MIB, 32 * MIB));
    release_private(&rig);
    rig.assert_all_comes_back();
}
