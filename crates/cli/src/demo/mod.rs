//! `ebbtide demo`: the same allocations through a caching allocator and through ebbtide.

mod caching;
mod cases;
mod side;

use std::fmt;

use ebbtide_settings::Bytes;
use serde::Serialize;

use self::caching::Caching;
use self::cases::{CASES, Outcome};
use self::side::{Pool, Side};
use crate::card::OpenCard;
use crate::failure::Failure;
use crate::output;

const SIMULATED_CARD_BYTES: u64 = 16 << 30;
/// The budgets to choose from. Others may be using the card, so half of what is free stays free.
const BUDGETS_BYTES: [u64; 4] = [4 << 30, 2 << 30, 1 << 30, 512 << 20];

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    card: String,
    simulated: bool,
    budget_bytes: u64,
    cases: Vec<Comparison>,
}

#[derive(Serialize)]
struct Comparison {
    name: &'static str,
    title: &'static str,
    steps: String,
    without: Outcome,
    with: Outcome,
}

pub fn main(args: Args) -> Result<(), Failure> {
    let card = OpenCard::open(SIMULATED_CARD_BYTES)?;
    let budget_bytes = budget(card.free_bytes()?)?;
    let _entered = card.driver.enter(card.context)?;
    let mut cases = Vec::new();
    for case in CASES {
        // Each side is dropped before the next is made, or it would show in the next one's figures.
        let share_bytes = budget_bytes / case.share_of_budget;
        let run = |allocator| (case.run)(&mut Side::new(&card, share_bytes, allocator)?);
        cases.push(Comparison {
            name: case.name,
            title: case.title,
            steps: (case.steps)(share_bytes),
            without: run(Box::new(Caching::new(card.driver, share_bytes)))?,
            with: run(Box::new(Pool::new(share_bytes, case.compacts)?))?,
        });
    }
    let report = Report {
        card: card.name.clone(),
        simulated: card.simulated,
        budget_bytes,
        cases,
    };
    output::show(&report, args.json)
}

fn budget(free_bytes: u64) -> Result<u64, Failure> {
    let [.., least_bytes] = BUDGETS_BYTES;
    let budget = BUDGETS_BYTES.into_iter().find(|&it| it <= free_bytes / 2);
    budget.ok_or_else(|| {
        Failure::does_not_fit(format!(
            "the demo needs {} free on the card, which has {}; to use a simulated card, run \
             `CUDA_VISIBLE_DEVICES= ebbtide demo`",
            Bytes(2 * least_bytes),
            Bytes(free_bytes)
        ))
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn line(f: &mut fmt::Formatter<'_>, text: &str, without: &str, with: &str) -> fmt::Result {
            let line = format!("{text:<51}{without:>14}{with:>14}");
            writeln!(f, "{}", line.trim_end())
        }
        let budget = Bytes(self.budget_bytes);
        let card = if self.simulated {
            "a simulated card (no GPU)"
        } else {
            &self.card
        };
        writeln!(f, "On {card}, with {budget} for each side.\n")?;
        line(f, "", "without", "with ebbtide")?;
        for case in &self.cases {
            writeln!(f, "{}", case.title)?;
            let (steps, question) = case.steps.rsplit_once('\n').unwrap_or(("", &case.steps));
            for step in steps.lines() {
                writeln!(f, "  {step}")?;
            }
            let (without, with) = (case.without.to_string(), case.with.to_string());
            line(f, &format!("  {question}"), &without, &with)?;
            writeln!(f)?;
        }
        writeln!(
            f,
            "\"Without\" is a small caching allocator over cuMemAlloc, of the kind that\n\
             frameworks keep. \"Held\" is the drop in the driver's figure for free memory."
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_leaves_half_of_what_is_free() {
        assert_eq!(budget(80 << 30).unwrap(), 4 << 30);
        assert_eq!(budget(3 << 30).unwrap(), 1 << 30);
        let failure = budget(900 << 20).unwrap_err();
        assert!(failure.message.contains("900.0 MiB"), "{failure:?}");
    }
}
