//! The context's part of the account.

use std::cmp::Reverse;

use ebbtide_ledger::account::{ContextOverhead, ContextSource};
use ebbtide_manager::{Cause, ContextOverhead as Overhead, Sources};
use foldhash::HashMap;

use super::account::origin;

/// Less is the ordinary cost of loading kernels.
const LARGE_BYTES: u64 = 16 << 20;

pub fn by_cause(overhead: &Overhead, sources: &Sources) -> Vec<ContextOverhead> {
    let of_cause = |(cause, context_bytes): (Cause, u64)| ContextOverhead {
        cause: cause.to_string(),
        context_bytes,
        sources: large(cause, sources),
    };
    overhead.iter().map(of_cause).collect()
}

/// Calls that are small by themselves count together, by their line.
fn large(cause: Cause, sources: &Sources) -> Vec<ContextSource> {
    let (mut merged, mut origins) = (HashMap::<_, u64>::default(), HashMap::default());
    let of_cause = sources.iter().filter(|it| it.0 == cause);
    // Naming a site reads debug information.
    if of_cause.map(|it| it.2).sum::<u64>() < LARGE_BYTES {
        return Vec::new();
    }
    for (_, source, bytes) in sources.iter().filter(|it| it.0 == cause) {
        let origin = (origins.entry(source.site)).or_insert_with(|| origin(source.site));
        let name = source.name.clone().filter(|_| bytes >= LARGE_BYTES);
        let key = (origin.clone(), name, source.local_bytes);
        *merged.entry(key).or_default() += bytes;
    }
    let large = merged.into_iter().filter(|it| it.1 >= LARGE_BYTES);
    let large = large.map(|((origin, name, local_bytes), context_bytes)| {
        let what = match (cause, local_bytes, &name) {
            (_, Some(_), _) => "local memory".into(),
            (Cause::Modules, ..) | (Cause::Launches, _, Some(_)) => {
                "compiled code and constants".into()
            }
            _ => cause.to_string(),
        };
        ContextSource {
            origin,
            name: name.as_deref().map(ebbtide_sites::demangled),
            what,
            local_bytes,
            context_bytes,
        }
    });
    let mut large: Vec<_> = large.collect();
    large.sort_by_key(|it| (Reverse(it.context_bytes), it.name.clone()));
    large
}
