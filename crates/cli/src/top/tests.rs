//! What `top` draws of made-up snapshots, and what its keys do.

use ebbtide_ledger::account::Figures;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;

use super::screen;
use super::view::{Answer, Reaction, View};
use crate::machine::{CardUsage, Identity, Process, Snapshot, State, Totals};

const MIB: u64 = 1 << 20;

fn process(pid: u32, mib: u64, command: &[&str]) -> Process {
    Process {
        identity: Identity {
            pid,
            user: Some("ada".into()),
            age_s: Some(3900),
            command: command.iter().map(|&word| word.into()).collect(),
            ..Identity::default()
        },
        driver_bytes: Some(mib * MIB),
        ..Process::default()
    }
}

fn card(index: u32, mut processes: Vec<Process>) -> CardUsage {
    processes.sort_by_key(|process| std::cmp::Reverse(process.bytes()));
    CardUsage {
        index: Some(index),
        uuid: format!("GPU-{index}"),
        name: Some("Test GPU".into()),
        total_bytes: Some(16384 * MIB),
        used_bytes: Some(processes.iter().filter_map(Process::bytes).sum()),
        processes,
        ..CardUsage::default()
    }
}

fn snapshot(cards: Vec<CardUsage>) -> Snapshot {
    Snapshot {
        cards,
        ..Snapshot::default()
    }
}

/// A managed trainer of this size, beside a stopped solver of 3000 MiB.
fn trainer_and_solver(mib: u64) -> Snapshot {
    let trainer = Process {
        managed: true,
        account: Some(Totals {
            figures: Figures {
                live_bytes: (mib - 1524) * MIB,
                cached_bytes: 1024 * MIB,
                ..Figures::default()
            },
            context_bytes: 500 * MIB,
            ..Totals::default()
        }),
        ..process(4100, mib, &["python", "train.py"])
    };
    let solver = Process {
        state: State::Stopped,
        ..process(977, 3000, &["./solver", "\x1b[2Ja b"])
    };
    snapshot(vec![card(0, vec![trainer, solver])])
}

fn growing() -> View {
    let mut view = View::new(trainer_and_solver(4096));
    view.update(trainer_and_solver(8192));
    view.update(trainer_and_solver(12288));
    view
}

fn lines(terminal: &mut Terminal<TestBackend>, view: &mut View) -> Vec<String> {
    terminal.draw(|frame| screen::draw(frame, view)).unwrap();
    let buffer = terminal.backend().buffer();
    let rows = buffer.content.chunks(buffer.area.width.max(1).into());
    let text = rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>());
    text.map(|line| line.trim_end().to_owned()).collect()
}

fn text(view: &mut View, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    lines(&mut terminal, view).join("\n")
}

#[test]
fn the_overview_at_80_by_24_and_after_resizing() {
    let mut terminal = Terminal::new(TestBackend::new(80, 24)).unwrap();
    let mut view = growing();
    let large = lines(&mut terminal, &mut view);
    assert_eq!(
        large[..10].join("\n"),
        include_str!("screens/80x24.txt").trim_end()
    );
    assert!(large[10..23].iter().all(String::is_empty));
    assert!(large[23].starts_with("q quit"));

    terminal.backend_mut().resize(44, 6);
    let small = lines(&mut terminal, &mut view).join("\n");
    assert_eq!(small, include_str!("screens/44x6.txt").trim_end());

    terminal.backend_mut().resize(80, 24);
    assert_eq!(lines(&mut terminal, &mut view), large);
}

#[test]
fn every_screen_can_be_drawn_at_any_size() {
    let mut detail = growing();
    detail.press(KeyCode::Enter.into());
    for mut view in [growing(), detail, View::new(Snapshot::default())] {
        for width in [0, 1, 2, 9, 40, 300] {
            for height in [0, 1, 2, 3, 19, 90] {
                let text = text(&mut view, width, height);
                assert!(!text.contains('\x1b'));
                assert!(width < 9 || height < 1 || text.contains("q quit"));
            }
        }
    }
}

#[test]
fn one_key_opens_a_processs_call_sites_and_another_closes_them() {
    let mut view = growing();
    assert_eq!(
        view.press(KeyCode::Enter.into()),
        Reaction::Focus(Some(4100))
    );
    assert!(text(&mut view, 80, 24).contains("Asking it"));

    let sites = (0..40)
        .map(|line| format!("CuPy \x07train.py:{line}\n"))
        .collect();
    view.answer = Some(Answer {
        pid: 4100,
        text: sites,
    });
    let screen = text(&mut view, 80, 24);
    assert!(
        screen.contains(r"CuPy \u{7}train.py:0") && !screen.contains("py:39"),
        "{screen}"
    );
    view.press(KeyCode::End.into());
    assert!(text(&mut view, 80, 24).contains("py:39"));

    view.update(snapshot(vec![card(0, Vec::new())]));
    assert!(text(&mut view, 80, 24).contains("Process 4100 has left the card"));
    assert_eq!(view.press(KeyCode::Esc.into()), Reaction::Focus(None));
    assert!(text(&mut view, 80, 24).contains("no processes"));
    assert_eq!(view.press(KeyCode::Char('q').into()), Reaction::Quit);
}

#[test]
fn the_mark_follows_its_process_when_the_order_changes() {
    let mut view = growing();
    view.update(trainer_and_solver(2048));
    assert_eq!(view.table.selected(), Some(1));
    view.press(KeyCode::Up.into());
    assert_eq!(
        view.press(KeyCode::Enter.into()),
        Reaction::Focus(Some(977))
    );
    assert!(text(&mut view, 80, 24).contains("not a managed process"));
}

#[test]
fn the_last_of_many_cards_and_processes_can_be_reached() {
    let processes = |card: u32| (0..9).map(move |it| process(9000 + card * 10 + it, 1, &["x"]));
    let cards = (0..16).map(|index| card(index, processes(index).collect()));
    let mut view = View::new(snapshot(cards.collect()));
    assert!(!text(&mut view, 80, 24).contains("GPU 15"));
    view.press(KeyCode::End.into());
    let screen = text(&mut view, 80, 24);
    assert!(
        screen.contains("GPU 15  Test GPU") && screen.contains("15 9158"),
        "{screen}"
    );
}
