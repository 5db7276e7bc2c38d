//! What a thinned recording still shows.

use proptest::collection::vec;
use proptest::prelude::*;

use super::library_loops::{Trainer, is_sound, names_the_layer};
use super::{MIB, Program, SECOND_NS};
use crate::recording::{Reader, Record};
use crate::summary::{Step, Summary};

const STEPS: u32 = 1500;

/// Ten minutes of training, of which the first few seconds are kept whole.
fn train(mut each: impl FnMut(&mut Trainer, u32)) -> Program {
    let mut trainer = Trainer::new(Program::thinned_after(2000));
    trainer.program.event_ns = SECOND_NS / 220;
    (0..STEPS).for_each(|step| each(&mut trainer, step));
    trainer.program.exit();
    trainer.program
}

#[test]
fn a_leak_is_found_whenever_it_begins() {
    for first in [0, 1000] {
        let program = train(|it, step| _ = it.step(step, step >= first));
        names_the_layer(&program, (STEPS - first).into());
    }
}

#[test]
fn a_line_that_only_leaks_and_an_array_that_is_enlarged_both_grow() {
    let mut history = None;
    let program = train(|it, step| {
        it.step(step, false);
        it.program.allocate("cuBLAS", 8, 2 * MIB);
        let larger = it.program.allocate("CuPy", 9, u64::from(step + 1) * MIB);
        (history.replace(larger).into_iter()).for_each(|old| it.program.free(old));
    });
    let growth = &program.summary().cards[0].growth;
    let found = growth.iter().map(|it| (&*it.origin.library, it.step));
    assert_eq!(
        Vec::from_iter(found),
        [("cuBLAS", Step::Block), ("CuPy", Step::Minute)]
    );
}

#[test]
fn a_cache_that_is_warm_only_after_thinning_begins_is_no_growth() {
    is_sound(&train(|it, step| {
        it.step(step, step < 500);
        if step < 500 {
            it.program.allocate("PyTorch", 9, MIB);
        }
    }));
}

#[test]
fn its_size_goes_by_time_whatever_the_program_does() {
    let mut program = Program::thinned_after(0);
    let (seconds, each_second) = (60, 1000);
    program.event_ns = SECOND_NS / each_second / 3;
    for _ in 0..seconds * each_second / 200 {
        let blocks = [(); 200].map(|()| program.allocate("CuPy", 1, MIB));
        for block in blocks {
            program.mark("step");
            program.free(block);
        }
    }
    let day_bytes = program.file.len() as u64 / seconds * 24 * 3600;
    assert!(day_bytes < 700 * MIB, "{day_bytes}");
}

#[test]
fn a_failure_is_written_at_once_but_a_flood_of_them_is_not() {
    let mut program = Program::thinned_after(0);
    program.temporary("CuPy", 1, 2 * MIB);
    program.allocate("CuPy", 1, MIB);
    program.fail("CuPy", 2, 99 * MIB);
    let failure = &program.summary().cards[0].failures[0];
    assert_eq!((failure.asked_bytes, failure.live_bytes), (99 * MIB, MIB));
    (0..200_000).for_each(|_| program.fail("CuPy", 2, MIB));
    assert!(program.summary().cards[0].failures[0].count < 100_000);
}

#[test]
fn the_last_event_that_may_be_kept_does_not_thin_it() {
    for (whole_events, is_thinned) in [(2, false), (1, true)] {
        let mut program = Program::thinned_after(whole_events);
        program.temporary("CuPy", 1, MIB);
        program.exit();
        assert_eq!(program.summary().thinned.is_some(), is_thinned);
    }
}

fn exact_parts(summary: &Summary) -> serde_json::Value {
    let cards = summary.cards.iter().map(|card| {
        let lines = [&card.peak, &card.end].map(|set| {
            let line = |it: &crate::summary::LiveLine| {
                let place = it.origin.place.as_ref().unwrap();
                (place.line, it.live_bytes, it.blocks)
            };
            std::collections::BTreeSet::from_iter(set.sites.iter().map(line))
        });
        (card.peak.time_ns, card.peak_held_bytes, lines)
    });
    let omitted_events = summary.thinned.map_or(0, |it| it.omitted_events);
    serde_json::json!([summary.events + omitted_events, Vec::from_iter(cards)])
}

proptest! {
    #[test]
    fn each_cards_peak_and_survivors_are_exact(
        whole_events in 0..40u64,
        events in vec((0..6, 0..2u32, 0..12u64, 1..100u64, 0..SECOND_NS / 8), 1..300),
    ) {
        let [whole, thinned] = [u64::MAX, whole_events].map(|whole_events| {
            let mut program = Program::thinned_after(whole_events);
            program.put(|_| Record::Card { card: 1, uuid: String::new(), total_bytes: 1 });
            let mut live = std::collections::BTreeSet::new();
            for &(kind, card, address, bytes, pause_ns) in &events {
                program.time_ns += pause_ns;
                let (site, stream) = (program.site("CuPy", bytes as u32 % 5), 0);
                if kind == 0 {
                    program.put(|time_ns| Record::Sample {
                        time_ns, card, held_bytes: bytes, context_bytes: 0, driver_bytes: None,
                    });
                } else if live.insert(address) {
                    program.put(|time_ns| Record::Allocate { time_ns, card, address, bytes, stream, site });
                } else {
                    live.remove(&address);
                    program.free(address);
                }
            }
            program.exit();
            program
        });
        prop_assert_eq!(exact_parts(&thinned.summary()), exact_parts(&whole.summary()));
        let read = |it: &Program| Reader::new(&it.file[..]).unwrap().flatten().collect::<Vec<_>>();
        let all = read(&whole);
        for record in read(&thinned) {
            let is_the_note = matches!(record, Record::Thinned { .. });
            prop_assert!(is_the_note || all.contains(&record));
        }
    }
}
