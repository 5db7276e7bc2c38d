//! Drawing `top`. In a small terminal the graphs go first, and then the lesser columns.

use ebbtide_ledger::Printable;
use itertools::Itertools;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{self, Block, Paragraph, RenderDirection, Sparkline, Table, Wrap};

use super::view::{Row, View};
use crate::machine::text::{Column, Mib};
use crate::machine::{CardUsage, Process, State};

const GRAPH_HEIGHT: u16 = 6;
const MIN_HEIGHT_FOR_GRAPHS: u16 = 18;
const MIN_COMMAND_WIDTH: usize = 16;
const DROPPED_FIRST: [Column; 8] = [
    Column::Context,
    Column::Age,
    Column::User,
    Column::Cached,
    Column::MaxSpilled,
    Column::Moved,
    Column::Live,
    Column::Spilled,
];

pub fn draw(frame: &mut Frame, view: &mut View) {
    let [body, keys] = Layout::vertical([Fill(1), Length(1)]).areas(frame.area());
    let help = if view.detail().is_some() {
        draw_detail(frame, body, view);
        "q quit  Esc back  ↑↓ scroll"
    } else {
        draw_overview(frame, body, view);
        "q quit  ↑↓ select  Enter call sites"
    };
    frame.render_widget(Line::from(help).dim(), keys);
}

fn graph_height(area: Rect) -> u16 {
    if area.height >= MIN_HEIGHT_FOR_GRAPHS {
        GRAPH_HEIGHT
    } else {
        0
    }
}

fn draw_overview(frame: &mut Frame, area: Rect, view: &mut View) {
    let remarks = remarks(view);
    let cards_height = (view.snapshot.cards.len() as u16).min((area.height / 3).max(1));
    let remarks_height = if remarks.is_empty() {
        0
    } else {
        (area.height / 7).min(4)
    };
    let heights = [cards_height, graph_height(area)].map(Length);
    let [cards, graphs, table, below] =
        Layout::vertical([heights[0], heights[1], Fill(1), Length(remarks_height)]).areas(area);

    let selected = view.selected();
    let card = selected
        .and_then(|row| row.card)
        .or(view.snapshot.cards.first());
    draw_cards(frame, cards, view, card);
    let [left, right] = Layout::horizontal([Fill(1), Fill(1)]).areas(graphs);
    if let Some(card) = card {
        let title = format!(" {} ", card.label());
        let graph = graph(view, Row::whole(card)).max(card.total_bytes.unwrap_or(0));
        frame.render_widget(graph.block(Block::bordered().title(title)), left);
    }
    if let Some(row) = selected {
        draw_process_graph(frame, right, view, row);
    }
    draw_table(frame, table, view);
    frame.render_widget(Paragraph::new(remarks).wrap(Wrap { trim: true }), below);
}

/// What concerns the selected process comes first.
fn remarks(view: &View) -> Vec<Line<'static>> {
    let pid = (view.selected().and_then(|row| row.process)).map(|it| it.identity.pid);
    let mut advice: Vec<_> = view.snapshot.advice.iter().collect();
    advice.sort_by_key(|advice| !pid.is_some_and(|pid| advice.pids.contains(&pid)));
    let notes = view
        .snapshot
        .notes
        .iter()
        .map(|it| Printable(it).to_string());
    let remarks = advice.iter().map(ToString::to_string).chain(notes);
    remarks.map(Line::from).collect()
}

fn graph(view: &View, row: Row<'_>) -> Sparkline<'static> {
    let graph = Sparkline::default().data(view.history(row));
    graph.direction(RenderDirection::RightToLeft).cyan()
}

fn draw_process_graph(frame: &mut Frame, area: Rect, view: &View, row: Row<'_>) {
    let Some(process) = row.process else { return };
    let peak = view.history(row).max().unwrap_or(0);
    let title = format!(" {}, peak {} ", process.identity.pid, Mib(peak));
    let graph = graph(view, row).block(Block::bordered().title(title));
    frame.render_widget(graph, area);
}

/// A line for each card that fits, `current` among them.
fn draw_cards(frame: &mut Frame, area: Rect, view: &View, current: Option<&CardUsage>) {
    let cards = &view.snapshot.cards;
    let is_current = |card: &CardUsage| current.is_some_and(|it| it.uuid == card.uuid);
    let position = cards.iter().position(is_current).unwrap_or(0);
    let first = (position + 1).saturating_sub(area.height.into());
    let text = |card: &CardUsage| Line::from(format!("{}  {} ", card.title(), card.usage()));
    let width = cards.iter().map(|card| text(card).width()).max();
    let widths = [Length(width.unwrap_or(0) as u16), Fill(1)];
    for (card, line) in cards.iter().skip(first).zip(area.rows()) {
        let [left, right] = Layout::horizontal(widths).areas(line);
        frame.render_widget(text(card).bold(), left);
        let graph = graph(view, Row::whole(card)).max(card.total_bytes.unwrap_or(0));
        frame.render_widget(graph, right);
    }
}

fn draw_table(frame: &mut Frame, area: Rect, view: &mut View) {
    let rows = view.rows();
    if rows.is_empty() {
        return frame.render_widget(Line::from("no processes"), area);
    }
    // Each column's cells, its title first. `None` is the column of cards.
    let mut columns: Vec<(Option<Column>, Vec<String>)> = Vec::new();
    if view.snapshot.cards.len() > 1 {
        let index = |row: &Row| row.card.and_then(|card| card.index);
        let cells = (rows.iter().map(index)).map(|it| it.map_or("?".into(), |it| it.to_string()));
        columns.push((None, ["GPU".into()].into_iter().chain(cells).collect()));
    }
    for column in Column::shown(view.snapshot.processes()) {
        let cells = rows.iter().map(|row| match (row.process, row.card) {
            (Some(process), _) => column.cell(process),
            (None, card) => card.map(|it| column.outside_cell(it)).unwrap_or_default(),
        });
        let cells = [column.to_string()].into_iter().chain(cells);
        columns.push((Some(column), cells.collect()));
    }
    let width = |(column, cells): &(Option<Column>, Vec<String>)| match column {
        Some(Column::Command) => MIN_COMMAND_WIDTH,
        _ => (cells.iter().map(|it| Line::from(&**it).width()).max()).unwrap_or(0),
    };
    for dropped in DROPPED_FIRST {
        if columns.iter().map(|it| width(it) + 1).sum::<usize>() > area.width.into() {
            columns.retain(|(column, _)| *column != Some(dropped));
        }
    }

    let line = |index: usize| {
        widgets::Row::new(columns.iter().map(|(column, cells)| {
            let cell = Line::from(cells[index].clone());
            if column.is_none_or(Column::is_figure) {
                cell.right_aligned()
            } else {
                cell
            }
        }))
    };
    let widths = columns.iter().map(|it| match it.0 {
        Some(Column::Command) => Fill(1),
        _ => Length(width(it) as u16),
    });
    let lines = (rows.iter().enumerate()).map(|(index, row)| line(index + 1).style(style(*row)));
    let table = Table::new(lines, widths)
        .header(line(0).bold())
        .row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(table, area, &mut view.table);
}

fn style(row: Row<'_>) -> Style {
    match row.process.map(|process| process.state) {
        Some(State::Dead) => Style::new().red(),
        Some(State::Stopped | State::Waiting | State::Paused) => Style::new().yellow(),
        Some(State::Running) | None => Style::new(),
    }
}

fn draw_detail(frame: &mut Frame, area: Rect, view: &mut View) {
    let Some((pid, row)) = view.detail() else {
        return;
    };
    let Some((row, process)) = row.and_then(|row| Some((row, row.process?))) else {
        let gone = Line::from(format!("Process {pid} has left the card."));
        return frame.render_widget(gone, area);
    };
    let heights = [Length(1), Length(graph_height(area)), Fill(1)];
    let [title, graph, body] = Layout::vertical(heights).areas(area);
    let columns = [
        Column::Pid,
        Column::User,
        Column::Memory,
        Column::State,
        Column::Command,
    ];
    let cells = columns.map(|column| column.cell(process));
    frame.render_widget(Line::from(cells.join("  ")).bold(), title);
    draw_process_graph(frame, graph, view, row);

    let text = detail_text(view, process);
    // Long lines wrap, so any line may have to come first for the last to be seen.
    view.scroll = view.scroll.min(text.lines().count().saturating_sub(1));
    let lines = text.lines().skip(view.scroll);
    let lines = lines
        .map(|it| Line::from(Printable(it).to_string()))
        .collect_vec();
    frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: false }), body);
}

fn detail_text(view: &View, process: &Process) -> String {
    let pid = process.identity.pid;
    let advice = (view.snapshot.advice.iter()).filter(|advice| advice.pids.contains(&pid));
    let advice: String = advice.map(|advice| format!("{advice}\n")).collect();
    let answer = view.answer.as_ref().filter(|answer| answer.pid == pid);
    let account = match (process.state, answer) {
        (State::Dead, _) => (process.kept_by.iter())
            .map(|fork| format!("  {}  {}\n", fork.pid, fork.command_text()))
            .collect(),
        _ if !process.managed => {
            "It is not a managed process of yours. To see its libraries and call \
                                  sites, start it with `ebbtide run`, or call `ebbtide.install()`."
                .into()
        }
        (State::Stopped | State::Paused, _) => "It cannot give its account until it runs.".into(),
        (_, Some(answer)) => answer.text.clone(),
        (_, None) => "Asking it…".into(),
    };
    advice + &account
}
