//! `replay` on the simulated card.

use std::fs::{self, File};

use crate::recordings::{SAMPLE, Writer};
use crate::support::{EBBTIDE, Machine, fails, json, succeeds};

const GIB: u64 = 1 << 30;

/// At most 2 GiB are live. A block is freed on another stream, and one has no bytes.
const TRACE: &str = "time_us,op,id,bytes,stream

0,alloc,0,1073741824,0
1,alloc,1,0,1
2,free,0,1073741824,1
3,free,1,0,0
4,alloc,0,1073741824,1
5,alloc,1,1073741824,0
";

fn with_trace(machine: Machine) -> Machine {
    machine.write("trace.csv", TRACE);
    machine
}

#[test]
fn every_benchmark_trace_is_held_in_little_more_than_it_needs() {
    let machine = Machine::without_driver();
    let traces = concat!(env!("CARGO_MANIFEST_DIR"), "/../../bench/traces");
    let traces = fs::read_dir(traces).unwrap().map(|it| it.unwrap().path());
    let traces: Vec<_> = traces
        .filter(|path| path.extension().is_some_and(|it| it == "gz"))
        .collect();
    assert!(traces.len() >= 6);
    for trace in traces {
        let report = json(machine.ebbtide("replay --json").arg(&trace));
        let figure = |key| report[key].as_u64().unwrap() as f64;
        let efficiency = figure("peak_live_bytes") / figure("peak_held_bytes");
        assert!((0.95..=1.0).contains(&efficiency), "{trace:?}: {report}");
    }
}

#[test]
fn the_report_has_integers_and_no_simulated_speed() {
    let machine = with_trace(Machine::without_driver());
    let report = json(&mut machine.ebbtide("replay trace.csv --card 3g --json"));
    assert_eq!(report["simulated"], true);
    assert_eq!(report["limit_bytes"], 3 * GIB);
    assert_eq!(report["peak_live_bytes"], 2 * GIB);
    assert!((2 * GIB..=3 * GIB).contains(&report["peak_held_bytes"].as_u64().unwrap()));
    assert!(report["driver_calls"].as_u64().unwrap() > 0);
    assert_eq!(report.get("elapsed_us"), None);

    let text = succeeds(&mut machine.ebbtide("replay trace.csv")).stdout;
    assert!(text.to_lowercase().contains("simulated"), "{text}");
    assert!(text.contains("2.0 GiB") && !text.contains("elapsed"));
}

#[test]
fn a_driver_with_no_card_gives_way_to_the_simulated_one() {
    let machine = with_trace(Machine::with_driver());
    let mut command = machine.shell("cat trace.csv | \"$0\" replay /dev/stdin --json");
    let report = json(command.env("CUDA_VISIBLE_DEVICES", ""));
    assert_eq!(report["simulated"], true);
    assert_eq!(report["rows"], 6);
}

#[test]
fn a_trace_that_does_not_fit_names_the_row() {
    let machine = with_trace(Machine::without_driver());
    let mut command = machine.ebbtide("replay trace.csv --card 1.5GiB");
    fails(1, &mut command, &["does not fit", "row 8", "1.0 GiB live"]);
    fails(
        1,
        &mut machine.ebbtide("replay trace.csv --card 0"),
        &["row 3"],
    );

    machine.write("huge.csv", format!("{TRACE}6,alloc,2,{},0", 1u64 << 50));
    fails(1, &mut machine.ebbtide("replay huge.csv"), &["row 9"]);
}

#[test]
fn under_a_simulated_run_it_uses_that_card_and_notes_a_larger_limit() {
    let machine = with_trace(Machine::without_driver());
    let replay = |card| {
        let mut command = machine.ebbtide("run --simulate 8G");
        command.args([EBBTIDE, "replay", "trace.csv", "--json", "--card", card]);
        command
    };
    let report = json(&mut replay("50%"));
    assert_eq!(report["simulated"], true);
    assert_eq!(report["limit_bytes"], 4 * GIB);
    let note = succeeds(&mut replay("9G")).stderr;
    assert!(note.contains("--card asks for 9.0 GiB"), "{note}");
}

#[test]
fn a_recording_is_replayed_from_a_pipe_too() {
    let machine = Machine::without_driver();
    machine.write("sample", SAMPLE);
    let recorded = json(&mut machine.ebbtide("report sample --json"));
    let replayed = json(&mut machine.shell("cat sample | \"$0\" replay /dev/stdin --json"));
    let peak = &recorded["recordings"][0]["cards"][0]["peak"];
    assert_eq!(replayed["peak_live_bytes"], peak["live_bytes"]);
    let mut command = machine.ebbtide("replay sample --card 1MiB");
    fails(
        1,
        &mut command,
        &["does not fit at event 1 of the recording"],
    );
}

#[test]
fn a_recordings_busiest_card_is_replayed_and_stray_frees_are_ignored() {
    let machine = Machine::without_driver();
    let mut writer = Writer::new("run", 1, None);
    machine.write("idle", &writer.file);
    fails(2, &mut machine.ebbtide("replay idle"), &["no allocations"]);

    writer.allocate(0, 0x1000, 4 * GIB).free(0x9000);
    writer.allocate(1, 0x2000, GIB).allocate(1, 0x2000, 2 * GIB);
    machine.write("two", &writer.file);
    let text = succeeds(&mut machine.ebbtide("replay two"));
    assert!(
        text.stdout.contains("peak live     2.0 GiB"),
        "{}",
        text.stdout
    );
    assert!(text.stderr.contains("GPU 1") && text.stderr.contains("stops before"));
}

#[test]
fn bad_input_is_named() {
    let machine = with_trace(Machine::without_driver());
    machine.write("empty.csv", "");
    machine.write("bad.csv", format!("{TRACE}6,\x1b[2J,2,8,0"));
    machine.write("cut.gz", b"\x1f\x8b\x08\0");
    for (arguments, words) in [
        ("missing.csv", ["missing.csv", "No such file"]),
        (".", ["\".\"", "directory"]),
        ("empty.csv", ["empty.csv", "is empty"]),
        ("cut.gz", ["cut.gz", "cut short"]),
        ("bad.csv", ["row 9", "\\u{1b}[2J"]),
        ("trace.csv --card -1G", ["--card", "negative"]),
    ] {
        let mut command = machine.ebbtide(&format!("replay {arguments}"));
        fails(2, &mut command, &words);
    }
}

#[test]
fn a_closed_pipe_is_no_error_but_a_full_disk_is() {
    let machine = with_trace(Machine::without_driver());
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = machine.ebbtide("replay trace.csv");
    assert_eq!(succeeds(command.stdout(writer)).stderr, "");
    let full = File::options().write(true).open("/dev/full").unwrap();
    fails(125, command.stdout(full), &["cannot write"]);
}

#[test]
fn a_thinned_recording_says_so_in_its_report_and_is_not_replayed() {
    let machine = Machine::without_driver();
    let mut writer = Writer::new("run", 1, None);
    writer.allocate(0, 0x1000, GIB).free(0x1000);
    let omitted_events = 4000;
    writer.put(&ebbtide_ledger::recording::Record::Thinned { omitted_events });
    machine.write("long", &writer.file);
    let mut replay = machine.ebbtide("replay long");
    fails(2, &mut replay, &["thinned after 2 events"]);
    let text = succeeds(&mut machine.ebbtide("report long")).stdout;
    assert!(text.contains("It is thinned after") && text.contains("lacks 4,000 events"));
    let report = json(&mut machine.ebbtide("report long --json"));
    assert_eq!(report["recordings"][0]["thinned"]["omitted_events"], 4000);
}
