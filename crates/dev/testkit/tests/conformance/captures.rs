//! Graph captures: what they record, and which calls invalidate them.

use std::thread;

use ebbtide_cuda::{Allocation, OwnedStream, Stream};

use crate::support::*;

const GLOBAL: i32 = 0;
const THREAD_LOCAL: i32 = 1;
const RELAXED: i32 = 2;
const INVALIDATED: i32 = 901;

fn begin(stream: Stream, mode: i32) {
    ok!(cuStreamBeginCapture_v2(stream.as_raw(), mode));
}

fn end(stream: Stream) -> Result<usize, i32> {
    let mut graph = 0usize;
    match cu!(cuStreamEndCapture(stream.as_raw(), &raw mut graph)) {
        0 => Ok(graph),
        code => Err(code),
    }
}

/// Runs a graph twice, and destroys it.
fn replay(graph: usize, stream: Stream) {
    let executable = get!(usize, cuGraphInstantiateWithFlags(graph, 0u64));
    for _ in 0..2 {
        ok!(cuGraphLaunch(executable, stream.as_raw()));
    }
    ok!(cuStreamSynchronize(stream.as_raw()));
    ok!(cuGraphExecDestroy(executable));
    ok!(cuGraphDestroy(graph));
}

/// Whether a capture of `stream` is still valid after `action`.
fn survives<T>(stream: Stream, mode: i32, action: impl FnOnce() -> T) -> bool {
    begin(stream, mode);
    action();
    match end(stream) {
        Ok(graph) => cu!(cuGraphDestroy(graph)) == 0,
        Err(code) => {
            assert_eq!(code, INVALIDATED);
            false
        }
    }
}

/// [`survives`] for an action of another thread, in each of these pairs of modes.
fn survives_other_thread<T>(card: &Card, action: impl Fn(Stream) -> T + Sync) -> [bool; 4] {
    let (driver, context, owned) = (card.driver, card.context, card.stream());
    let stream = owned.get();
    let capture_and_thread = [
        (GLOBAL, GLOBAL),
        (GLOBAL, RELAXED),
        (THREAD_LOCAL, GLOBAL),
        (RELAXED, GLOBAL),
    ];
    capture_and_thread.map(|(capture_mode, mut thread_mode)| {
        let act = || {
            let _entered = driver.enter(context).unwrap();
            ok!(cuThreadExchangeStreamCaptureMode(&raw mut thread_mode));
            action(stream);
        };
        survives(stream, capture_mode, || {
            thread::scope(|scope| scope.spawn(act).join().unwrap())
        })
    })
}

const ALWAYS: [bool; 4] = [true; 4];
const NEVER: [bool; 4] = [false; 4];
const UNLESS_BOTH_GLOBAL: [bool; 4] = [false, true, true, true];

#[test]
fn a_context_wide_fence_or_wait_invalidates_in_every_mode() {
    let card = Card::new();
    let (fence, context) = (card.event(), card.context);
    assert_eq!(
        survives_other_thread(&card, |_| fence.record_context(context)),
        NEVER
    );
    assert_eq!(
        survives_other_thread(&card, |_| cu!(cuCtxSynchronize())),
        NEVER
    );
}

#[test]
fn asking_whether_the_capturing_stream_is_done_invalidates_in_every_mode() {
    let card = Card::new();
    let driver = card.driver;
    assert_eq!(
        survives_other_thread(&card, |it| driver.stream_is_idle(it)),
        NEVER
    );
    assert_eq!(
        survives_other_thread(&card, |it| driver.synchronize_stream(it)),
        NEVER
    );
}

#[test]
fn asking_for_the_id_or_flags_of_the_capturing_stream_invalidates() {
    let card = Card::new();
    let driver = card.driver;
    assert_eq!(
        survives_other_thread(&card, |it| driver.stream_id(it)),
        NEVER
    );
    assert_eq!(
        survives_other_thread(&card, |it| driver.stream_is_blocking(it)),
        NEVER
    );
}

#[test]
fn the_modes_govern_queries_of_other_work() {
    let card = Card::new();
    let (driver, other) = (card.driver, card.stream());
    let event = card.event_on(other.get());
    let outcomes = [
        survives_other_thread(&card, |_| event.is_done()),
        survives_other_thread(&card, |_| driver.stream_is_idle(other.get())),
        survives_other_thread(&card, |_| driver.synchronize_stream(other.get())),
    ];
    assert_eq!(outcomes, [UNLESS_BOTH_GLOBAL; 3]);
}

#[test]
fn a_relaxed_thread_may_download_on_a_stream_of_its_own() {
    let card = Card::new();
    let (driver, block) = (card.driver, Allocation::new(card.driver, PAGE).unwrap());
    let address = block.address();
    let outcome = survives_other_thread(&card, |_| {
        let (_relaxed, own) = (driver.relax().unwrap(), OwnedStream::new(driver).unwrap());
        // SAFETY: the block outlives the copy.
        unsafe { driver.download(&mut vec![0; 1 << 19], address, own.get()) }.unwrap();
    });
    assert_eq!(outcome, ALWAYS);
}

#[test]
fn the_modes_govern_plain_allocation() {
    let card = Card::new();
    let outcome = survives_other_thread(&card, |_| {
        let mut block = 0u64;
        cu!(cuMemAlloc_v2(&raw mut block, PAGE)) == 0 && cu!(cuMemFree_v2(block)) == 0
    });
    assert_eq!(outcome, UNLESS_BOTH_GLOBAL);
}

#[test]
fn the_capturing_thread_must_relax_before_it_queries() {
    let card = Card::new();
    let stream = card.stream();
    let event = card.event_on(stream.get());
    let relaxed = || card.driver.relax().map(|_relaxed| event.is_done());
    assert!(!survives(stream.get(), THREAD_LOCAL, || event.is_done()));
    assert!(survives(stream.get(), GLOBAL, relaxed));
}

#[test]
fn page_calls_and_other_streams_leave_a_capture_alone() {
    let card = Card::new();
    let (stream, other) = (card.stream(), card.stream());
    assert!(survives(stream.get(), GLOBAL, || {
        card.mapped(PAGE).unmap(0, PAGE).unwrap();
        card.event_on(other.get()).precede(Stream::LEGACY).unwrap();
        card.driver.stream_id(other.get()).unwrap();
        card.free_bytes()
    }));
}

#[test]
fn describing_the_capturing_stream_leaves_a_capture_alone() {
    let card = Card::new();
    let driver = card.driver;
    let outcomes = [
        survives_other_thread(&card, |it| driver.stream_is_capturing(it)),
        survives_other_thread(&card, |it| driver.stream_context(it)),
    ];
    assert_eq!(outcomes, [ALWAYS; 2]);
}

#[test]
fn the_legacy_stream_invalidates_only_the_capture_of_a_blocking_stream() {
    let card = Card::new();
    let (blocking, non_blocking, event) = (blocking_stream(), card.stream(), card.event());
    let ask = || {
        card.driver
            .stream_is_capturing(Stream::LEGACY)
            .map_err(|it| it.code)
    };
    assert!(!survives(blocking, RELAXED, || event.record(Stream::LEGACY)));
    assert!(survives(blocking, RELAXED, || assert_eq!(ask(), Err(906))));
    assert!(survives(non_blocking.get(), RELAXED, || event.record(Stream::LEGACY)));
    assert_eq!(cu!(cuStreamBeginCapture_v2(0usize, RELAXED)), 900);
    ok!(cuStreamDestroy_v2(blocking.as_raw()));
}

#[test]
fn a_capture_cannot_depend_on_outside_work_or_show_its_own() {
    let card = Card::new();
    let (stream, other) = (card.stream(), card.stream());
    let (stream, outside) = (stream.get(), card.event_on(other.get()));
    assert!(!survives(stream, RELAXED, || outside.precede(stream)));
    assert!(!survives(stream, RELAXED, || card
        .event_on(stream)
        .is_done()));
}

#[test]
fn an_invalidated_capture_lasts_until_it_is_ended() {
    let card = Card::new();
    let (stream, word) = (card.stream(), allocate(4));
    let raw = stream.get().as_raw();
    begin(stream.get(), RELAXED);
    assert_eq!(cu!(cuStreamQuery(raw)), 900);
    assert_eq!(card.driver.stream_is_capturing(stream.get()), Ok(true));
    assert_eq!(cu!(cuMemsetD8Async(word, 0u8, 4usize, raw)), INVALIDATED);
    assert_eq!(end(stream.get()), Err(INVALIDATED));
    assert_eq!(card.driver.stream_is_capturing(stream.get()), Ok(false));
    ok!(cuMemFree_v2(word));
}

#[test]
fn an_event_draws_a_stream_into_the_capture_and_it_must_join_back() {
    let card = Card::new();
    let (origin, branch, word) = (card.stream(), card.stream(), allocate(4));
    let (origin, branch) = (origin.get(), branch.get());
    let fork = || {
        begin(origin, GLOBAL);
        card.event_on(origin).precede(branch).unwrap();
        assert_eq!(card.driver.stream_is_capturing(branch), Ok(true));
        write(word, 4, branch);
    };
    fork();
    card.event_on(branch).precede(origin).unwrap();
    replay(end(origin).unwrap(), origin);
    assert_eq!(read(word), 4);
    fork();
    assert_eq!(end(origin), Err(904));
    ok!(cuMemFree_v2(word));
}

#[test]
fn captured_work_and_allocation_happen_at_each_launch() {
    let card = Card::new();
    let (stream, result) = (card.stream(), allocate(4));
    let raw = stream.get().as_raw();
    write(result, 0, Stream::LEGACY);
    card.synchronize();
    begin(stream.get(), GLOBAL);
    let scratch = get!(u64, cuMemAllocAsync(PAGE, raw));
    write(scratch, 3, stream.get());
    ok!(cuMemcpyDtoDAsync_v2(result, scratch, 4usize, raw));
    ok!(cuMemFreeAsync(scratch, raw));
    let graph = end(stream.get()).unwrap();
    assert_eq!(read(result), 0);
    replay(graph, stream.get());
    assert_eq!(read(result), 3);
    ok!(cuMemFree_v2(result));
    ok!(cuDeviceGraphMemTrim(0));
}

#[test]
fn a_capture_cannot_free_a_block_from_outside_it() {
    let card = Card::new();
    let stream = card.stream();
    let raw = stream.get().as_raw();
    let (block, mut code) = (get!(u64, cuMemAllocAsync(PAGE, raw)), 0);
    survives(stream.get(), GLOBAL, || {
        code = cu!(cuMemFreeAsync(block, raw))
    });
    ok!(cuMemFreeAsync(block, raw));
    card.synchronize();
    assert_eq!(code, INVALID_VALUE);
}
