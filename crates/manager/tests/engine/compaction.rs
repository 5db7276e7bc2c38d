//! No memory is stranded: partly free pages are replaced before a request fails.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use ebbtide_cuda::Stream;
use ebbtide_manager::{Error, Free, GRANULE};
use ebbtide_testkit::{GIB, MIB};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::mover::{PAGE_BYTES, Program};
use crate::pattern::Patterned;
use crate::rig::{OnStreams, SMALL_CARD, driver};

/// Each of eight pages keeps a quarter of its size.
fn quarters(program: &mut Program) -> Vec<Patterned> {
    let kept = program.fragment(&[(4 * MIB, true), (12 * MIB, false)].repeat(8));
    assert_eq!(program.stats().stranded_bytes, 96 * MIB);
    kept
}

#[test]
fn the_holes_between_arrays_serve_one_large_request_on_a_full_card() {
    let mut program = Program::new();
    let sizes = (0..24).map(|index| {
        (
            6 * MIB + index * 7 * MIB % (16 * MIB) + 1000,
            index % 2 == 0,
        )
    });
    program.fragment(&Vec::from_iter(sizes));
    program.leave_free(0);
    let before = program.stats();
    program.allocate((before.held_bytes - before.live_bytes) - 12 * 2 * GRANULE);
    let after = program.check();
    assert!(after.compacted_bytes > 0 && after.moving_ns > 0);
    let spill = [
        after.spilled_bytes,
        after.peak_spilled_bytes,
        after.moved_out_bytes,
    ];
    assert_eq!(spill, [0; 3]);
    program.finish();
}

#[test]
fn a_launch_that_outlasts_one_closing_of_the_gate_only_delays_compaction() {
    let mut program = Program::new();
    quarters(&mut program);
    program.leave_free(0);
    let (gate, has_a_pass) = (program.gate, Barrier::new(2));
    thread::scope(|scope| {
        scope.spawn(|| {
            let _pass = gate.pass();
            has_a_pass.wait();
            thread::sleep(Duration::from_millis(2500));
        });
        has_a_pass.wait();
        assert!(program.forward(20 * MIB, 20 * MIB));
    });
    program.finish();
}

#[test]
fn compaction_goes_only_as_far_as_the_request_needs() {
    for told_bytes in [20 * MIB, 0] {
        let mut program = Program::new();
        quarters(&mut program);
        program.leave_free(0);
        assert!(program.forward(20 * MIB, told_bytes));
        let most_bytes = if told_bytes > 0 { 24 * MIB } else { 48 * MIB };
        assert!((20 * MIB..=most_bytes).contains(&program.stats().compacted_bytes));
        program.finish();
    }
}

#[test]
fn a_request_that_compaction_could_not_serve_moves_nothing() {
    let mut program = Program::new();
    // Most of what is stranded here lies in granules that live blocks have a part of.
    program.fragment(&[(3 * MIB, true), (3 * MIB, false)].repeat(16));
    program.leave_free(0);
    let refusal = program.try_allocate(program.stats().stranded_bytes);
    assert!(matches!(refusal, Err(Error::OutOfMemory(_))));
    assert_eq!(program.stats().moving_ns, 0);
    program.finish();
}

#[test]
fn compaction_never_takes_the_process_past_its_limit() {
    let mut program = Program::new();
    quarters(&mut program);
    let limit_bytes = program.stats().context_bytes + 8 * PAGE_BYTES;
    let limit = limit_bytes.to_string().parse().unwrap();
    program.engine.set_limit(None, Some(limit)).unwrap();
    let (context, is_done) = (program.context, AtomicBool::new(false));
    let used_bytes = || {
        let _entered = driver().enter(context).unwrap();
        driver().total_bytes(0).unwrap() - driver().free_bytes().unwrap()
    };
    let context_bytes = used_bytes() - 8 * PAGE_BYTES;
    thread::scope(|scope| {
        let samples = || std::iter::repeat_with(used_bytes);
        let is_done = &is_done;
        let peak = scope.spawn(move || samples().take_while(|_| !is_done.load(Relaxed)).max());
        let served = program.try_allocate(90 * MIB);
        is_done.store(true, Relaxed);
        assert!(peak.join().unwrap() <= Some(context_bytes + 8 * PAGE_BYTES));
        served.unwrap();
    });
    program.finish();
}

#[test]
fn after_compaction_each_live_block_strands_at_most_two_granules() {
    let config = Config {
        cases: 8,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let size = prop_oneof![1..MIB, MIB..4 * MIB, 4 * MIB..22 * MIB];
    let cases = (
        vec((size, prop::bool::weighted(0.4)), 10..30),
        any::<bool>(),
    );
    let outcome = TestRunner::new(config).run(&cases, |(blocks, is_full)| {
        let mut program = Program::new();
        let kept = program.fragment(&blocks);
        is_full.then(|| program.leave_free(0));
        // A request of unknown size, which nothing satisfies, compacts all that can be.
        assert!(!program.forward(8 * GIB, 0));
        let stats = program.check();
        assert!(
            stats.stranded_bytes <= kept.len() as u64 * 2 * GRANULE,
            "{stats:?}"
        );
        assert_eq!(stats.held_bytes, stats.live_bytes + stats.stranded_bytes);
        // The pool goes on working among the small pages.
        program.clear_the_card();
        kept.iter()
            .step_by(2)
            .for_each(|&block| program.free(block));
        blocks
            .iter()
            .for_each(|block| _ = program.allocate(block.0));
        program.finish();
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn nothing_moves_without_a_gate_or_during_a_capture() {
    let mut program = Program::with(|options| options.launch_gate = None);
    quarters(&mut program);
    program.leave_free(0);
    assert!(program.try_allocate(32 * MIB).is_err());
    program.finish();

    let mut program = Program::new();
    quarters(&mut program);
    program.leave_free(0);
    let captured = program.stream();
    (program.engine.lifecycle()).begin_capture(captured.get(), || true);
    assert!(!program.forward(32 * MIB, 32 * MIB));
    (program.engine.lifecycle()).end_capture(captured.get(), || ());
    assert!(program.forward(32 * MIB, 32 * MIB));
    drop(captured);
    program.finish();
}

#[test]
fn a_pinned_page_stays() {
    let mut program = Program::new();
    let kept = quarters(&mut program);
    for block in &kept[..6] {
        program.engine.set_sync_memops(block.address, true).unwrap();
    }
    program.leave_free(0);
    assert!(program.try_allocate(26 * MIB).is_err());
    program.allocate(24 * MIB);
    assert!(!program.forward(GIB, 0));
    assert_eq!(program.stats().stranded_bytes, 6 * 12 * MIB);
    program.finish();
}

#[test]
fn what_a_graph_may_still_use_is_kept_like_a_live_block() {
    let mut program = Program::new();
    quarters(&mut program);
    let captured = program.stream();
    let in_graph = program.allocate_affine(4 * MIB, captured.get());
    (program.engine.lifecycle()).begin_capture(captured.get(), || true);
    (program.engine.lifecycle()).end_capture(captured.get(), || ());
    program.engine.free(in_graph, Free::InOwnOrder).unwrap();
    let in_graph = Patterned::new(in_graph, 4 * MIB, 99, Stream::LEGACY);
    assert!(!program.forward(8 * GIB, 0));
    assert_eq!(program.stats().compacted_bytes, 92 * MIB);
    in_graph.assert_intact(Stream::LEGACY);
    program.card().release_private();
    drop(captured);
    program.finish();
}

#[test]
fn a_peer_can_still_reach_the_blocks() {
    let mut program = Program::new();
    let kept = quarters(&mut program);
    program.card().allow_peer(SMALL_CARD).unwrap();
    let far = driver().retain_primary(SMALL_CARD as i32).unwrap();
    program.engine.note_new(far);
    assert!(!program.forward(8 * GIB, 0));
    assert_eq!(program.stats().stranded_bytes, 0);
    let entered = driver().enter(far).unwrap();
    kept.iter().for_each(|it| it.assert_intact(Stream::LEGACY));
    drop(entered);
    program.finish();
}

#[test]
fn a_page_that_has_moved_while_free_gives_its_memory_back_too() {
    let mut program = Program::new();
    let [left, _, right] = [GIB, 64 * MIB, 64 * MIB].map(|bytes| program.allocate(bytes));
    program.free(left);
    program.free(right);
    // It takes the free pages to new addresses, and the old ones stay mapped for now.
    let whole = program.allocate(GIB + 48 * MIB);
    program.free(whole);
    let blocks = [4 * MIB, 12 * MIB].repeat(8).into_iter();
    let blocks = Vec::from_iter(blocks.map(|bytes| program.allocate(bytes)));
    blocks
        .iter()
        .skip(1)
        .step_by(2)
        .for_each(|&it| program.free(it));
    program.leave_free(0);
    let stats = program.stats();
    program.allocate(stats.held_bytes - stats.live_bytes - 16 * MIB);
    assert!(program.stats().compacted_bytes > 0);
    program.finish();
}
