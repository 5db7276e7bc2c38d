//! A driver failure at any call of a move loses no byte, and leaves every address mapped.

use ebbtide_cuda::Stream;
use ebbtide_cuda::sys::{CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN};
use ebbtide_testkit::{Failure, HostBound, MIB, eventually};

use crate::mover::Program;
use crate::pattern::Patterned;
use crate::rig::OnStreams;

/// Runs `moves` once for each of its driver calls, with that call failing. Then it must work again.
fn sweep<T>(prepare: impl Fn() -> (Program, T), moves: impl Fn(&Program, &T) -> bool) {
    for nth in 1.. {
        let mut happened = false;
        for code in [CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN] {
            println!("failing call {nth} with {code}");
            let (program, blocks) = prepare();
            program.synchronize();
            let failure = Failure::at_any(nth, code);
            let has_worked = moves(&program, &blocks);
            happened = failure.happened();
            assert!(happened || has_worked);
            program.check();
            if !has_worked {
                eventually("the move works", || moves(&program, &blocks));
            }
            program.finish();
        }
        if !happened {
            return assert!(nth > 30);
        }
    }
}

/// Two pages, one of them with two blocks to keep.
fn fragmented() -> (Program, ()) {
    let mut program = Program::new();
    let sizes = [
        (2, true),
        (6, false),
        (2, true),
        (6, false),
        (2, true),
        (14, false),
    ];
    program.fragment(&sizes.map(|(mib, is_kept)| (mib * MIB, is_kept)));
    program.leave_free(0);
    (program, ())
}

fn compact(program: &Program, (): &()) -> bool {
    let address = program.engine.allocate_on(None, 20 * MIB, Stream::LEGACY);
    let free = |address| {
        program
            .engine
            .free(address, ebbtide_manager::Free::Deferred)
    };
    address.and_then(free).is_ok()
}

/// A block that is partly on the host, beside one that the program has left behind.
fn left_behind() -> (Program, Patterned) {
    let mut program = Program::spilling(false, 4 * MIB, 64 * MIB);
    let [old, _] = [(); 2].map(|()| program.allocate(4 * MIB));
    program.name(&[old]);
    (program, old)
}

/// The same once the two have changed places a few times, so that the host pages have homes.
fn left_behind_again() -> (Program, Patterned) {
    let mut program = Program::spilling(false, 4 * MIB, 64 * MIB);
    let blocks = [(); 2].map(|()| program.allocate(4 * MIB));
    for block in blocks.into_iter().cycle().take(4) {
        assert!(program.turn_to(block));
    }
    (program, blocks[0])
}

fn exchange(program: &Program, &old: &Patterned) -> bool {
    program.name(&[old]);
    program.spilled_bytes(old) == 0
}

#[test]
fn in_a_compaction_on_a_full_card() {
    sweep(fragmented, compact);
}

#[test]
fn in_an_exchange() {
    sweep(left_behind, exchange);
}

#[test]
fn in_an_exchange_of_host_pages_that_are_used_again() {
    let turn = |program: &Program, &block: &Patterned| program.turn_to(block);
    sweep(left_behind_again, turn);
}

#[test]
fn nor_do_further_failures_while_the_old_page_is_put_back() {
    for (call, nth) in ["cuMemMap", "cuMemSetAccess", "cuMemUnmap"]
        .into_iter()
        .flat_map(|call| (1..9).map(move |nth| (call, nth)))
    {
        let (program, ()) = fragmented();
        let failures = [0, 1].map(|later| Failure::at(call, nth + later, CUDA_ERROR_UNKNOWN));
        compact(&program, &());
        drop(failures);
        program.finish();
    }
}

#[test]
fn a_full_host_stops_a_compaction_that_needs_it() {
    let (program, ()) = fragmented();
    let bound = HostBound::new(0);
    assert!(!compact(&program, &()));
    drop(bound);
    assert!(compact(&program, &()));
    program.finish();
}

#[test]
fn pages_move_on_a_card_that_has_no_room_for_a_stream() {
    let (program, ()) = fragmented();
    let failure = Failure::always("cuStreamCreate", CUDA_ERROR_OUT_OF_MEMORY);
    assert!(compact(&program, &()));
    drop(failure);
    program.finish();
}
