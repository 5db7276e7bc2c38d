//! A recording, as a trace.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;

use ebbtide_ledger::Count;
use ebbtide_ledger::recording::{Reader, Record};

use super::lines::MAX_LINES;
use super::trace::{Builder, Op, Trace};
use crate::output::say;

/// The allocations and frees of the card that has most. Rows are numbered as the recording's events.
pub fn read(file: impl Read) -> Result<Trace, String> {
    let mut reader = Reader::new(file).map_err(|error| error.to_string())?;
    let mut builders = BTreeMap::<u32, Builder>::new();
    // The card of each live block.
    let mut live = HashMap::new();
    let mut events = 0;
    for record in &mut reader {
        let block = match record.map_err(|error| error.to_string())? {
            Record::Allocate {
                card,
                address,
                bytes,
                stream,
                ..
            } => Some((address, stream, Some((card, Op::Alloc { bytes })))),
            Record::Free {
                address, stream, ..
            } => Some((address, stream, None)),
            Record::Failure { .. } => None,
            Record::Thinned { .. } => {
                return Err(format!(
                    "it was thinned after {}, and a replay needs every event: record a shorter run",
                    Count(events.into(), "event")
                ));
            }
            _ => continue,
        };
        events += 1;
        if events > MAX_LINES {
            return Err(format!(
                "too long: a replay may have {MAX_LINES} events at most"
            ));
        }
        if let Some((address, stream, allocation)) = block {
            // An address that comes again has been freed, and a free of one that is not live is ignored.
            let free = live.remove(&address).map(|card| (card, Op::Free));
            live.extend(allocation.map(|(card, _)| (address, card)));
            for (card, op) in free.into_iter().chain(allocation) {
                let builder = builders.entry(card).or_default();
                builder.add(events, op, address, address, stream)?;
            }
        }
    }
    let (count, builders) = (builders.len(), builders.into_iter().rev());
    let busiest = builders.max_by_key(|(_, builder)| builder.trace.rows.len());
    let (card, Builder { trace, .. }) = busiest.ok_or("it records no allocations")?;
    if count > 1 {
        say(format_args!(
            "the recording has {count} cards: replaying GPU {card}, the busiest"
        ));
    }
    if reader.is_cut_off() {
        say("the recording stops before the program's exit: replaying what it has");
    }
    Ok(Trace {
        recorded: true,
        ..trace
    })
}
