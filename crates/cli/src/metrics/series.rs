//! Which series a snapshot has, and their labels.

use ebbtide_ledger::account::Figures;
use strum::VariantArray;

use super::exposition::{Exposition, Labels, Metric};
use crate::machine::proc::started_unix_s;
use crate::machine::{CardUsage, Process, Snapshot, State, Totals};

/// A program may load any number of libraries that allocate. The smaller ones share a label.
const MOST_LIBRARIES: usize = 10;
const OTHER_LIBRARIES: &str = "other";
const MOST_COMMAND_LETTERS: usize = 100;

pub fn of(snapshot: &Snapshot, has_nvml: bool) -> Exposition {
    let (mut out, none) = (Exposition::default(), Labels::default());
    out.set(Metric::NvmlUp, &none, u64::from(has_nvml));
    for card in &snapshot.cards {
        add_card(&mut out, card);
    }
    for process in snapshot.processes() {
        add_process(&mut out, process);
    }
    for process in &snapshot.unplaced {
        add_usage(&mut out, &none, process);
    }
    out
}

fn add_card(out: &mut Exposition, card: &CardUsage) {
    let none = Labels::default();
    let numbered = card.index.map(|index| none.with("gpu", index));
    let labels = numbered.unwrap_or(none).with("uuid", &card.uuid);
    let name = card.name.as_deref().unwrap_or_default();
    out.set(Metric::CardInfo, &labels.with("name", name), 1);
    out.set(Metric::CardSizeBytes, &labels, card.total_bytes);
    for (state, bytes) in [
        ("used", card.used_bytes),
        ("free", card.free_bytes),
        ("reserved", card.reserved_bytes),
    ] {
        out.set(Metric::CardMemoryBytes, &labels.with("state", state), bytes);
    }
    out.set(Metric::CardOutsideBytes, &labels, card.outside_bytes);
    for process in &card.processes {
        add_usage(out, &labels, process);
    }
}

/// What is the same on each of its cards.
fn add_process(out: &mut Exposition, process: &Process) {
    let identity = &process.identity;
    let labels = Labels::default().with("pid", identity.pid);
    let info = (labels.with("user", identity.user_text()))
        .with("command", short_command(&identity.command))
        .with("managed", process.managed);
    out.set(Metric::ProcessInfo, &info, 1);
    for &state in State::VARIANTS {
        let is_in_it = u64::from(state == process.state);
        out.set(Metric::ProcessState, &labels.with("state", state), is_in_it);
    }
    let started_s = started_unix_s(identity);
    out.set(Metric::ProcessStartTimeSeconds, &labels, started_s);
    if process.managed {
        let has_answered = process.pinned_bytes.is_some();
        out.set(Metric::ProcessUp, &labels, u64::from(has_answered));
    }
    out.set(Metric::ProcessPinnedBytes, &labels, process.pinned_bytes);
}

/// What it has on one card.
fn add_usage(out: &mut Exposition, card: &Labels, process: &Process) {
    let labels = card.with("pid", process.identity.pid);
    out.set(Metric::ProcessDriverBytes, &labels, process.driver_bytes);
    out.set(Metric::ProcessPausedBytes, &labels, process.paused_bytes);
    let Some(account) = &process.account else {
        return;
    };
    add_libraries(out, &labels, account);
    let moves = &account.moves;
    for (metric, figure) in [
        (Metric::ProcessContextBytes, account.context_bytes),
        (Metric::ProcessFailuresTotal, account.failures),
        (Metric::ProcessPeakSpilledBytes, moves.peak_spilled_bytes),
        (Metric::ProcessCompactedBytesTotal, moves.compacted_bytes),
    ] {
        out.set(metric, &labels, figure);
    }
    for (to, bytes) in [
        ("host", moves.moved_out_bytes),
        ("card", moves.moved_back_bytes),
    ] {
        out.set(
            Metric::ProcessMovedBytesTotal,
            &labels.with("to", to),
            bytes,
        );
    }
    out.set(Metric::ProcessLimitBytes, &labels, account.limit_bytes);
    *out.value(Metric::ProcessMovingSecondsTotal, &labels) = moves.moving_ns as f64 / 1e9;
    if let Some(bytes) = account.unexplained_bytes {
        *out.value(Metric::ProcessUnexplainedBytes, &labels) = bytes as f64;
    }
}

/// The other libraries get whatever the listed ones leave of the totals. So the series always sum to
/// those, also when nothing is held.
fn add_libraries(out: &mut Exposition, process: &Labels, account: &Totals) {
    let mut add = |library: &str, figures: &Figures, sign: f64| {
        let labels = process.with("library", library);
        for (state, bytes) in [
            ("live", figures.live_bytes),
            ("pending", figures.pending_bytes),
            ("cached", figures.cached_bytes),
            ("stranded", figures.stranded_bytes),
        ] {
            let labels = labels.with("state", state);
            *out.value(Metric::ProcessHeldBytes, &labels) += sign * bytes as f64;
        }
        *out.value(Metric::ProcessSpilledBytes, &labels) += sign * figures.spilled_bytes as f64;
    };
    add(OTHER_LIBRARIES, &account.figures, 1.0);
    for each in account.libraries.iter().take(MOST_LIBRARIES) {
        add(&each.library, &each.figures, 1.0);
        add(OTHER_LIBRARIES, &each.figures, -1.0);
    }
}

/// The program's name, and for Python its script or module. Other arguments may hold secrets, such as
/// a notebook server's token, and metrics are kept for long and widely read.
fn short_command(command: &[String]) -> String {
    let name = |path: &str| path.rsplit('/').next().unwrap_or(path).to_owned();
    let mut words = command.iter().map(String::as_str);
    // A program that retitles itself may put its arguments in the first word.
    let program = words.next().unwrap_or_default();
    let mut short = name(program.split(' ').next().unwrap_or(program));
    if short.starts_with("python") {
        // After any other option, the next word might be code or that option's value.
        let is_plain_option =
            |word: &&str| matches!(*word, "-u" | "-m" | "-O" | "-B" | "-I" | "-s");
        let script = words.find(|word| !is_plain_option(word));
        if let Some(script) = script.filter(|word| !word.starts_with('-')) {
            short = format!("{short} {}", name(script));
        }
    }
    short.chars().take(MOST_COMMAND_LETTERS).collect()
}

#[cfg(test)]
mod tests {
    use ebbtide_ledger::account::Library;

    use super::*;

    #[test]
    fn a_command_has_no_argument_but_pythons_script() {
        for (command, short) in [
            ("/opt/bin/solver|secret", "solver"),
            (
                "/env/bin/python3.12|-u|src/train.py|secret",
                "python3.12 train.py",
            ),
            ("python|-m|vllm.serve|--api-key|secret", "python vllm.serve"),
            ("python|-c|secret", "python"),
            ("python|-|secret", "python"),
            ("/opt/server --token=a/secret", "server"),
            ("gunicorn: worker password=secret", "gunicorn:"),
            ("", ""),
        ] {
            let words: Vec<_> = command.split_terminator('|').map(Into::into).collect();
            assert_eq!(short_command(&words), short);
        }
    }

    /// The library and value of each series of live bytes, for libraries of 1, 2, 3... bytes.
    fn live_series(names: &[String]) -> Vec<(String, f64)> {
        let mut account = Totals::default();
        for (live_bytes, name) in (1..).zip(names) {
            let figures = Figures {
                live_bytes,
                ..Figures::default()
            };
            let library = name.clone();
            account.figures += figures;
            account.libraries.insert(0, Library { library, figures });
        }
        let mut out = Exposition::default();
        add_libraries(&mut out, &Labels::default(), &account);
        let parse = |line: &str| {
            let line = line.strip_prefix("ebbtide_process_held_bytes{library=\"")?;
            let (library, value) = line.split_once("\",state=\"live\"} ")?;
            Some((library.to_owned(), value.parse().unwrap()))
        };
        out.into_text().lines().filter_map(parse).collect()
    }

    #[test]
    fn the_smaller_of_many_libraries_share_a_series() {
        let series = live_series(&Vec::from_iter((1..=100).map(|it| format!("lib{it}"))));
        assert_eq!(series.len(), MOST_LIBRARIES + 1);
        assert!(series.contains(&("lib100".into(), 100.0)));
        assert_eq!(series.iter().map(|it| it.1).sum::<f64>(), 5050.0);
    }

    #[test]
    fn libraries_whose_labels_are_the_same_are_summed() {
        let series = live_series(&["a\n", "a\\n", "other"].map(Into::into));
        assert_eq!(series, [(r"a\\n".into(), 3.0), ("other".into(), 3.0)]);
    }
}
