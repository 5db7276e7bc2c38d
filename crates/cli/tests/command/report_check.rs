//! `report --check` and `--max-peak` on made-up recordings. tests/sim/cli/test_check.py has real runs.

use std::fs;

use ebbtide_ledger::recording::Record;
use serde_json::{Value, json};

use crate::recordings::{SAMPLE, Writer};
use crate::support::{Machine, exits_with, fails};

const GIB: u64 = 1 << 30;
const END: Record = Record::End { time_ns: 0 };

/// A rank that keeps one block on its second card, of 16 GiB, and has not ended yet.
fn rank(run: &str, rank: u32, bytes: u64) -> Writer {
    let mut writer = Writer::new(run, 10 + rank, Some(rank));
    writer.allocate(1, 1, bytes);
    writer
}

/// What the command says on standard error.
fn verdict(status: i32, machine: &Machine, arguments: &str) -> String {
    exits_with(status, &mut machine.ebbtide(&format!("report {arguments}"))).stderr
}

#[test]
fn the_version_1_sample_fails_for_both_reasons_and_is_still_reported() {
    let machine = Machine::without_driver();
    machine.write("sample", SAMPLE);
    let plain = exits_with(0, &mut machine.ebbtide("report sample"));
    let checked = exits_with(1, &mut machine.ebbtide("report sample --check --html page"));
    assert_eq!(checked.stdout, plain.stdout);
    assert!(fs::read(machine.path("page")).unwrap().len() > 1000);
    let said: Vec<_> = checked.stderr.lines().collect();
    assert_eq!(said[0], "ebbtide: the check failed:");
    assert!(said[1].starts_with("  cuBLAS at solve.f90:21 grows by"));
    assert!(said[2].starts_with("  Out of memory after"));

    for (options, kinds) in [
        ("--check", json!(["growth", "failure"])),
        ("--max-peak 100%", json!(["failure"])),
        (
            "--check --max-peak 1M",
            json!(["growth", "failure", "peak"]),
        ),
    ] {
        let mut command = machine.ebbtide(&format!("report sample --json {options}"));
        let report: Value = serde_json::from_str(&exits_with(1, &mut command).stdout).unwrap();
        let reasons = report["check"]["reasons"].as_array().unwrap().iter();
        assert_eq!(
            Value::from_iter(reasons.map(|it| it["kind"].clone())),
            kinds
        );
        assert_eq!(report["check"]["verdict"], "failed");
    }
}

#[test]
fn each_process_is_held_to_the_peak_to_the_byte() {
    let machine = Machine::without_driver();
    machine.write("out.rank0", &rank("a", 0, 4 * GIB).put(&END).file);
    machine.write("out.rank1", &rank("a", 1, 4 * GIB + 1).put(&END).file);
    let passed = verdict(0, &machine, "out --max-peak 4294967297");
    assert!(passed.contains("passed") && passed.contains("4.0 GiB live"));
    for size in ["4GiB", "25%"] {
        let said = verdict(1, &machine, &format!("out --max-peak {size}"));
        assert!(
            said.contains("1 B over the --max-peak of 4.0 GiB"),
            "{said}"
        );
        assert!(said.contains("[rank 1, pid 11 on node, GPU 1]") && !said.contains("rank 0"));
    }
    for size in ["4", "-1G", "much"] {
        let mut command = machine.ebbtide(&format!("report out --max-peak {size}"));
        fails(2, &mut command, &["--max-peak", size]);
    }
}

#[test]
fn a_run_that_is_partly_missing_can_fail_but_cannot_pass() {
    let machine = Machine::without_driver();
    machine.write("out.rank0", &rank("a", 0, GIB).put(&END).file);
    let whole = rank("a", 1, GIB).put(&END).file.clone();
    for (length, words) in [
        (whole.len() - 1, "stops before its program's exit"),
        (20, "inside its header"),
        (0, "is empty"),
    ] {
        machine.write("out.rank1", &whole[..length]);
        let said = verdict(3, &machine, "out --check");
        let (_, gaps) = said.split_once("the check is incomplete").unwrap();
        assert!(gaps.contains("out.rank1") && gaps.contains(words), "{said}");
        verdict(1, &machine, "out --max-peak 512M");
        verdict(0, &machine, "out");
    }
    machine.write("out.rank1", whole);
    verdict(0, &machine, "out --check");
}

#[test]
fn a_status_of_0_is_no_recovery_unless_a_later_request_succeeded() {
    let machine = Machine::without_driver();
    for (goes_on, status) in [(true, 0), (false, 1)] {
        let mut writer = rank("a", 0, GIB);
        writer.put(&Record::Failure {
            time_ns: 0,
            card: 0,
            bytes: 20 * GIB,
            site: 0,
        });
        if goes_on {
            writer.allocate(1, 2, GIB);
        }
        machine.write(
            "out",
            &writer.put(&END).put(&Record::Exit { status: 0 }).file,
        );
        verdict(status, &machine, "out --check");
    }
}

#[test]
fn a_run_that_exits_with_an_error_cannot_pass() {
    let machine = Machine::without_driver();
    let mut writer = rank("a", 0, GIB);
    writer.put(&END).put(&Record::Exit { status: 1 });
    machine.write("out", &writer.file);
    let said = verdict(3, &machine, "out --max-peak 2GiB");
    assert!(said.contains("exited with status 1"), "{said}");
}

#[test]
fn a_thinned_recording_is_checked_like_any_other() {
    let machine = Machine::without_driver();
    let mut writer = rank("a", 0, GIB);
    writer.put(&Record::Thinned { omitted_events: 9 });
    machine.write("out", &writer.allocate(1, 2, GIB).put(&END).file);
    verdict(0, &machine, "out --check --max-peak 2G");
    verdict(1, &machine, "out --check --max-peak 1G");
}

#[test]
fn a_missing_empty_or_stale_recording_gets_no_verdict() {
    let machine = Machine::without_driver();
    let mut check = machine.ebbtide("report out --check");
    fails(2, &mut check, &["No such file"]);
    machine.write("out", &Writer::new("old", 5, None).put(&END).file);
    fails(2, &mut check, &["no request for GPU memory"]);

    let mut old = Writer::new("old", 5, None);
    machine.write("out", &old.allocate(0, 1, GIB).put(&END).file);
    verdict(0, &machine, "out --check");
    machine.write("out.rank0", &rank("new", 0, GIB).put(&END).file);
    fails(2, &mut check, &["\"out.rank0\" is from a later run"]);
    verdict(0, &machine, "out ./out.rank0 --check");
}
