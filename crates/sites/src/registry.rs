//! Interns the process's stacks, and gives each an id.

use std::sync::Arc;

use ebbtide_ledger::Site;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::lock::Lock;
use crate::native::{CUPY, Call, NUMBA};
use crate::python::{self, Line};
use crate::{Framework, SiteId};

/// The program, with no frames.
pub const UNKNOWN: SiteId = 0;

// As ids run out, new stacks keep only their innermost calls, and then only their library.
const SHORTEN_FROM: usize = 48_000;
const FRAMELESS_FROM: usize = 64_000;
const MAX_SITES: usize = u16::MAX as usize;
const SHORT_CALLS: usize = 6;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Stack {
    /// `None` if no frame identifies one.
    pub library: Option<Arc<str>>,
    /// Whether the request came from the library's caching allocator, or from RMM's default resource.
    pub by_allocator: bool,
    pub purpose: Option<&'static str>,
    /// See [`crate::sample`]. The count is given as a power of two.
    pub sample: Option<(SiteId, u8)>,
    /// Native calls, innermost first. The Python lines are in the same order.
    pub calls: Vec<Call>,
    pub lines: Vec<Arc<Line>>,
}

impl Stack {
    pub fn library(&self) -> &str {
        self.library.as_deref().unwrap_or(Site::PROGRAM)
    }

    fn shorten(&mut self, sites: usize) {
        if sites >= FRAMELESS_FROM {
            (self.calls, self.lines, self.sample) = Default::default();
        } else if sites >= SHORTEN_FROM {
            self.calls.truncate(SHORT_CALLS);
            let own = python::own_line(&self.lines);
            self.lines = Vec::from_iter(own.map(|own| self.lines[own].clone()));
        }
    }
}

#[derive(Default)]
struct Registry {
    stacks: Vec<Arc<Stack>>,
    ids: FxHashMap<Arc<Stack>, SiteId>,
    /// Interned too, since stacks have most of their lines in common.
    lines: FxHashSet<Arc<Line>>,
}

impl Registry {
    fn new() -> Self {
        let mut registry = Self::default();
        for library in [None, Some(CUPY), Some(NUMBA)] {
            registry.intern(Stack {
                library: library.map(Arc::from),
                ..Stack::default()
            });
        }
        registry
    }

    fn intern(&mut self, mut stack: Stack) -> SiteId {
        if let Some(&id) = self.ids.get(&stack) {
            return id;
        }
        stack.shorten(self.stacks.len());
        match self.ids.get(&stack) {
            Some(&id) => id,
            None if self.stacks.len() == MAX_SITES => UNKNOWN,
            None => self.add(stack),
        }
    }

    fn add(&mut self, mut stack: Stack) -> SiteId {
        for line in &mut stack.lines {
            match self.lines.get(line) {
                Some(known) => *line = known.clone(),
                None => _ = self.lines.insert(line.clone()),
            }
        }
        let (id, stack) = (self.stacks.len() as SiteId, Arc::new(stack));
        self.stacks.push(stack.clone());
        self.ids.insert(stack, id);
        id
    }
}

fn with<T>(work: impl FnOnce(&mut Registry) -> T) -> Option<T> {
    static REGISTRY: Lock<Option<Registry>> = Lock::new(None);
    Some(work(REGISTRY.lock()?.get_or_insert_with(Registry::new)))
}

/// The site of a framework with no frames. [`Registry::new`] interns these first, in this order.
pub const fn frameless(framework: Framework) -> SiteId {
    match framework {
        Framework::Cupy => 1,
        Framework::Numba => 2,
    }
}

pub const EARLIER: &str = "allocated before install()";

pub fn earlier(library: &str, by_allocator: bool) -> SiteId {
    let stack = Stack {
        library: Some(library.into()),
        by_allocator,
        purpose: Some(EARLIER),
        ..Stack::default()
    };
    intern(stack).unwrap_or(UNKNOWN)
}

pub fn intern(stack: Stack) -> Option<SiteId> {
    with(|registry| registry.intern(stack))
}

pub fn any(matches: impl Fn(&Stack) -> bool) -> bool {
    with(|registry| registry.stacks.iter().any(|stack| matches(stack))).unwrap_or(false)
}

/// An id that was never handed out has an empty stack.
pub fn stack(site: SiteId) -> Arc<Stack> {
    with(|registry| registry.stacks.get(site as usize).cloned())
        .flatten()
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::python::Origin;

    fn stack(own: u32, outer: u32) -> Stack {
        let line = |line| {
            Arc::new(Line {
                file: "train.py".into(),
                function: "step".into(),
                line,
                origin: Origin::User,
            })
        };
        Stack {
            library: Some("PyTorch".into()),
            lines: vec![line(own), line(outer)],
            ..Stack::default()
        }
    }

    #[test]
    fn as_ids_run_out_the_line_is_kept_and_then_the_library() {
        let mut registry = Registry::new();
        let first = registry.intern(stack(1, 0));
        let mut last = |make: fn(u32) -> Stack| {
            let id = (0..70_000).map(|n| registry.intern(make(n))).max().unwrap();
            (id as usize, registry.stacks[id as usize].clone())
        };

        let (id, short) = last(|n| stack(1, n));
        assert_eq!(id, SHORTEN_FROM);
        assert_eq!(short.lines, stack(1, 0).lines[..1]);

        let (id, frameless) = last(|n| stack(n, 0));
        assert_eq!(id, FRAMELESS_FROM);
        assert_eq!((frameless.library(), frameless.lines.len()), ("PyTorch", 0));
        assert_eq!(registry.intern(stack(1, 0)), first);
    }
}
