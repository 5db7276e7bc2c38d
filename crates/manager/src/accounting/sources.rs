//! Which calls made the context grow.

use std::sync::Arc;

use super::Cause;

/// Past this many, growth is known only by its cause.
const MOST_SOURCES: usize = 4096;

/// One call inside which the context grew.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Source {
    /// Where the program made it.
    pub site: u32,
    /// The kernel's symbol or the module's file, if it is known.
    pub name: Option<Arc<str>>,
    /// What each thread of the kernel needs, if the memory is for that.
    pub local_bytes: Option<u64>,
}

/// What each call has taken, and not yet given back.
#[derive(Clone, Debug, Default)]
pub struct Sources(Vec<(Cause, Source, u64)>);

impl Sources {
    /// In the order of the calls.
    pub fn iter(&self) -> impl Iterator<Item = (Cause, &Source, u64)> {
        (self.0.iter()).map(|(cause, source, bytes)| (*cause, source, *bytes))
    }

    pub(super) fn add(&mut self, cause: Cause, source: Source, bytes: u64) {
        if self.0.len() < MOST_SOURCES {
            self.0.push((cause, source, bytes));
        }
    }

    /// The driver does not say whose memory it gave back. As a rule it is all of one call's, so a
    /// fall comes off the latest call that is nearest to it in size.
    pub(super) fn remove(&mut self, cause: Cause, mut bytes: u64) {
        while bytes > 0 {
            let of_cause = self.0.iter_mut().rev().filter(|it| it.0 == cause);
            let Some(nearest) = of_cause.min_by_key(|it| it.2.abs_diff(bytes)) else {
                return;
            };
            let paid = bytes.min(nearest.2);
            (nearest.2, bytes) = (nearest.2 - paid, bytes - paid);
            self.0.retain(|it| it.2 > 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fall_comes_off_the_call_of_its_cause_that_is_nearest_in_size() {
        let mut sources = Sources::default();
        let causes = [Cause::Modules, Cause::Modules, Cause::Launches];
        for (site, (cause, bytes)) in (0..).zip(causes.into_iter().zip([100, 30, 100])) {
            let source = Source {
                site,
                ..Source::default()
            };
            sources.add(cause, source, bytes);
        }
        sources.remove(Cause::Modules, 110);
        let left = sources.iter().map(|(_, it, bytes)| (it.site, bytes));
        assert_eq!(Vec::from_iter(left), [(1, 20), (2, 100)]);
    }
}
