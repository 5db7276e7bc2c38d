//! When the pool takes new pages where it could move free ones.

use std::time::Duration;

use super::{MIB, OneStream};

/// Has `live_mib` in one block, and then three holes of 16 MiB.
fn with_holes(live_mib: u64) -> OneStream {
    let mut stream = OneStream::new();
    stream.allocate(live_mib * MIB);
    // With no pages ahead of need.
    stream.pool.note_shortage();
    let blocks: Vec<_> = (0..64).map(|_| stream.allocate(16 * MIB)).collect();
    [40, 50, 60]
        .into_iter()
        .for_each(|at| stream.free(blocks[at]));
    stream
}

#[test]
fn a_little_slack_saves_a_move_unless_memory_was_short_lately() {
    for (seconds, moves) in [(1, true), (60, false)] {
        let mut stream = with_holes(8192);
        stream.pool.set_time(Duration::from_secs(seconds));
        stream.allocate(40 * MIB);
        assert_eq!(stream.moved_pages > 0, moves, "after {seconds} s");
    }
}

/// Replaces blocks by others of changing sizes, with `pause` between two. Returns how many pages the
/// second half of the loop moved.
fn churn(stream: &mut OneStream, most_mib: u64, pause: Duration) -> usize {
    let (mut blocks, mut random) = ([None; 8], 1u64);
    for step in 0..8000 {
        if step == 4000 {
            stream.moved_pages = 0;
        }
        random = random.wrapping_mul(6364136223846793005).wrapping_add(1);
        stream.pool.set_time(pause * step);
        let block = &mut blocks[(random >> 61) as usize];
        block.take().inspect(|&block| stream.free(block));
        *block = Some(stream.allocate(((random >> 33) % most_mib + 1) * MIB));
        if step % 64 == 0 {
            stream.fence();
        }
    }
    stream.moved_pages
}

fn spare_bytes(stream: &OneStream) -> u64 {
    let usage = stream.pool.usage();
    usage.peak_held_bytes - usage.peak_live_bytes
}

#[test]
fn only_a_loop_that_spends_its_time_on_moves_earns_more() {
    let [mut tight, mut slow] = [(); 2].map(|()| OneStream::new());
    let moved_when_tight = churn(&mut tight, 64, Duration::from_micros(20));
    let moved_when_slow = churn(&mut slow, 64, Duration::from_millis(20));
    assert!(
        moved_when_tight < moved_when_slow / 2,
        "{moved_when_tight} and {moved_when_slow}"
    );
    assert!(spare_bytes(&slow) <= 32 * MIB, "{:?}", slow.pool.usage());
}

#[test]
fn a_large_pool_earns_only_a_few_percent() {
    let mut stream = OneStream::new();
    churn(&mut stream, 2048, Duration::from_micros(20));
    let peak_bytes = stream.pool.usage().peak_live_bytes;
    assert!((peak_bytes / 32..peak_bytes / 20).contains(&spare_bytes(&stream)));
}

#[test]
fn an_old_peak_allows_no_slack_once_its_pages_have_gone() {
    let mut stream = OneStream::new();
    let large = stream.allocate(8192 * MIB);
    stream.free(large);
    stream.trim();
    churn(&mut stream, 64, Duration::from_millis(20));
    assert!(stream.pool.usage().held_bytes <= 8 * 64 * MIB);
}

#[test]
fn a_pool_that_has_been_idle_grows_back_in_large_steps_and_no_further() {
    let mut stream = OneStream::new();
    let mut serve = |count: usize| {
        stream.mapped_pages = 0;
        let blocks: Vec<_> = (0..count).map(|_| stream.allocate(3 * MIB)).collect();
        let figures = (stream.mapped_pages, stream.pool.usage().held_bytes);
        blocks.into_iter().for_each(|block| stream.free(block));
        stream.trim();
        figures
    };
    let (first, again) = (serve(100), serve(100));
    assert!(again.0 < first.0 / 3, "{first:?}, then {again:?}");
    assert!(again.1 <= first.1 + 16 * MIB, "{first:?}, then {again:?}");
    assert!(serve(1).1 <= 4 * MIB);
}
