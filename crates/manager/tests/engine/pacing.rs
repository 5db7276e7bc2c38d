//! Requests that keep a host from running far ahead of the GPU in memory.

use std::time::Duration;

use ebbtide_manager::{Free, NoFrameworks, Ordering, Request, STAGE_TIMEOUT};
use ebbtide_testkit::{GIB, Hold, MIB};

use crate::rig::{LARGE_CARD, Rig};

fn allocate(rig: &Rig, bytes: u64) -> u64 {
    let request = Request::new(bytes, Ordering::Synchronous);
    let cached = rig.engine.allocate_paced_cached(request).unwrap();
    let slowly = || rig.engine.allocate_paced(request, &NoFrameworks).unwrap();
    cached.unwrap_or_else(slowly).address
}

fn free(rig: &Rig, address: u64) {
    rig.engine.free(address, Free::InOwnOrder).unwrap();
}

#[test]
fn a_loop_that_runs_ahead_of_the_gpu_holds_little_more_than_is_live() {
    for sizes_mib in [&[64][..], &[1], &[3, 70, 20, 1, 45]] {
        let rig = Rig::new(true, LARGE_CARD, None);
        let queue = rig.stream();
        let mut field = allocate(&rig, MIB);
        for (step, mib) in sizes_mib.iter().cycle().take(400).enumerate() {
            let result = allocate(&rig, mib * MIB);
            if step % 100 == 0 {
                Hold::lasting(queue.get(), Duration::from_millis(200));
            }
            free(&rig, std::mem::replace(&mut field, result));
        }
        let usage = rig.usage();
        assert!(
            usage.peak_held_bytes <= usage.peak_live_bytes + 192 * MIB,
            "{usage:?}"
        );
        free(&rig, field);
        rig.assert_all_comes_back();
    }
}

#[test]
fn one_more_array_of_any_size_gets_new_memory_while_the_gpu_is_busy() {
    let rig = Rig::new(true, LARGE_CARD, None);
    let queue = rig.stream();
    let first = allocate(&rig, GIB);
    let hold = Hold::new(queue.get());
    free(&rig, first);
    let (small, second) = (allocate(&rig, 512), allocate(&rig, GIB));
    assert!(second.abs_diff(first) >= GIB);
    drop(hold);
    [small, second].into_iter().for_each(|it| free(&rig, it));
    rig.assert_all_comes_back();
}

#[test]
fn a_request_that_only_pending_memory_can_serve_outwaits_a_very_long_kernel() {
    let rig = Rig::new(true, LARGE_CARD, None);
    let queue = rig.stream();
    let first = allocate(&rig, 3 * GIB);
    Hold::lasting(queue.get(), STAGE_TIMEOUT + Duration::from_secs(2));
    free(&rig, first);
    free(&rig, allocate(&rig, 3 * GIB));
    rig.assert_all_comes_back();
}

#[test]
fn a_kernel_that_waits_for_the_host_only_delays_it() {
    let rig = Rig::new(true, LARGE_CARD, None);
    let queue = rig.stream();
    // It runs out, and fails the test, during a second wait.
    let hold = Hold::new(queue.get());
    (0..4).for_each(|_| free(&rig, allocate(&rig, 64 * MIB)));
    assert!(rig.usage().held_bytes >= 256 * MIB);
    drop(hold);
    rig.assert_all_comes_back();
}
