//! `demo` on the simulated card.

use crate::support::{EBBTIDE, Machine, fails, json, succeeds};

#[test]
fn ebbtide_wins_each_case_within_a_budget_that_suits_the_card() {
    let machine = Machine::without_driver();
    let mut command = machine.ebbtide("run --simulate 6G");
    let report = json(command.args([EBBTIDE, "demo", "--json"]));
    assert_eq!(report["simulated"], true);
    let budget = report["budget_bytes"].as_u64().unwrap();
    assert_eq!(budget, 2 << 30);

    let case = |name| {
        let mut cases = report["cases"].as_array().unwrap().iter();
        cases.find(|case| case["name"] == name).unwrap()
    };
    let held = |name, side| case(name)[side]["held_bytes"].as_u64().unwrap();
    for name in ["give_back", "survivor"] {
        assert!(held(name, "without") > budget * 9 / 10, "{report}");
        assert!(held(name, "with") <= 64 << 20, "{report}");
    }
    assert!(held("survivor", "with") >= 2 << 20, "{report}");
    for (side, fits) in [("without", false), ("with", true)] {
        for (name, most) in [
            ("fragments", budget),
            ("compaction", budget / 4),
            ("streaming", budget / 16),
        ] {
            assert_eq!(case(name)[side]["fits"], fits, "{report}");
            assert_eq!(case(name)[side]["intact"], true, "{report}");
            assert!(held(name, side) <= most, "{report}");
        }
    }
}

#[test]
fn a_card_with_no_room_for_the_demo_or_even_its_context_names_the_way_out() {
    let machine = Machine::without_driver();
    for card in ["512M", "16M"] {
        let mut command = machine.ebbtide(&format!("run --simulate {card}"));
        command.args([EBBTIDE, "demo"]);
        fails(1, &mut command, &["CUDA_VISIBLE_DEVICES="]);
    }
}

#[test]
fn the_text_fits_a_small_screen_and_says_what_it_compares() {
    let machine = Machine::without_driver();
    let shown = succeeds(&mut machine.ebbtide("demo"));
    assert_eq!(shown.stderr, "");
    let text = shown.stdout;
    assert!(text.lines().count() <= 24, "{text}");
    assert!(text.lines().all(|line| line.len() < 80), "{text}");
    for words in ["simulated", "caching allocator", "out of memory", "fits"] {
        assert!(text.to_lowercase().contains(words), "{text}");
    }
}
