//! The Python part of a stack, read from the calling thread's own frames without the GIL. They stand
//! still while it is in native code, and they keep their code objects alive.

mod code;
mod ending;
mod glance;
mod interpreter;
mod layout;
mod lines;
mod origin;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::SiteId;
use crate::registry::{self, Stack, UNKNOWN};
use code::Codes;
use ending::{Readers, Reading};
use glance::{Glance, Path};
use interpreter::Interpreter;
pub use interpreter::{adopt, is_loaded, search};
pub use origin::Origin;

const MOST_FRAMES: usize = 1024;
const MOST_LINES: usize = 128;
const MOST_STACKS: usize = 16_384;
const USERS_WEIGHT: u8 = Origin::User.rank() + 1;

/// The site of the `backward()` under way, or [`UNKNOWN`]. PyTorch runs it on threads of its own, and
/// another thread's frames cannot be read safely. But the caller first allocates the initial gradient.
static BACKWARD: AtomicU32 = AtomicU32::new(UNKNOWN);

/// All but the main thread, which as a rule is the one that finalises, and is spared the counting.
static READERS: Readers = Readers::new();

pub fn has_ended() -> bool {
    Interpreter::get().is_some_and(Interpreter::is_finalizing)
}

pub fn end() {
    READERS.close(Duration::from_secs(1));
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Line {
    pub file: Arc<str>,
    pub function: Arc<str>,
    pub line: u32,
    pub origin: Origin,
}

/// The innermost of the lines that are most the user's own.
pub fn own_line(lines: &[Arc<Line>]) -> Option<usize> {
    let best = lines.iter().map(|line| line.origin.rank()).max()?;
    (lines.iter()).position(|line| best > 0 && line.origin.rank() == best)
}

#[derive(Clone, Copy)]
struct Seen {
    site: SiteId,
    /// Whether the innermost frame is where PyTorch starts a backward pass.
    in_backward: bool,
}

/// One thread's Python stacks.
pub struct Stacks {
    codes: Codes,
    /// By a glance's hash, the native site and the backward pass that is being served.
    seen: FxHashMap<(u64, SiteId, SiteId), Seen>,
    path: Path,
    is_main: bool,
    serves_backward: bool,
    /// The addresses of some code that has asked for scalars. PyTorch's own is never freed, so it
    /// cannot come to lie at one of them.
    not_backward: [usize; 8],
    /// What this thread has put in [`BACKWARD`].
    announced: SiteId,
}

impl Stacks {
    pub fn new() -> Self {
        let mut name = [0u8; 16];
        // SAFETY: a thread's name has at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        Self {
            codes: Codes::new(),
            seen: FxHashMap::default(),
            path: Path::new(),
            // SAFETY: neither call takes an argument.
            is_main: unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() },
            serves_backward: name.starts_with(b"pt_autograd"),
            not_backward: Default::default(),
            announced: UNKNOWN,
        }
    }

    /// The interpreter, and what keeps it from freeing this thread's frames meanwhile.
    #[inline]
    fn enter(&self) -> Option<(&'static Interpreter, Option<Reading<'static>>)> {
        let python = Interpreter::get()?;
        let reading = if self.is_main {
            None
        } else {
            Some(READERS.enter()?)
        };
        Some((python, reading))
    }

    /// `native`, with the Python lines that have led to it.
    #[inline(never)]
    pub fn site(&mut self, native: SiteId, whole: bool) -> Option<SiteId> {
        let Some((python, _reading)) = self.enter() else {
            return Some(native);
        };
        let key = self.key(python, native, whole);
        let seen = match self.seen.get(&key) {
            Some(&seen) => seen,
            None => self.learn(python, native, whole)?,
        };
        self.announce(seen);
        Some(seen.site)
    }

    /// How far the latest call of [`Self::site`] had to go.
    #[inline]
    pub fn links_followed(&self) -> u32 {
        self.path.links as u32
    }

    /// Whether this thread is starting a backward pass.
    #[inline]
    pub fn begins_backward(&mut self) -> bool {
        let mut begins = false;
        if !self.serves_backward
            && let Some((python, _reading)) = self.enter()
        {
            python.frames(|innermost| {
                let known = &mut self.not_backward[code::slot(innermost.code, 3)];
                if *known != innermost.code {
                    let index = innermost.frame().map(|frame| self.codes.of(frame).index);
                    begins =
                        index.is_some_and(|index| self.codes[index].origin == Origin::Backward);
                    *known = if begins { 0 } else { innermost.code };
                }
                false
            });
        }
        begins
    }

    #[inline]
    fn key(&mut self, python: &Interpreter, native: SiteId, whole: bool) -> (u64, SiteId, SiteId) {
        let least_frames = if whole { MOST_LINES } else { 0 };
        let glance = Glance::take(python, &mut self.codes, &mut self.path, least_frames);
        let backward = if self.serves_backward && (whole || !glance.has_users_line) {
            BACKWARD.load(Ordering::Relaxed)
        } else {
            UNKNOWN
        };
        (glance.hash, native, backward)
    }

    /// The lines of all frames, or only of the innermost and those that are more the user's than any before.
    fn read(&mut self, python: &Interpreter, whole: bool) -> Vec<Arc<Line>> {
        let room = if whole { MOST_LINES } else { 0 };
        let (mut lines, mut best, mut frames) = (Vec::new(), 0, 0);
        python.frames(|entry| {
            if let Some(frame) = entry.frame() {
                let code = self.codes.of(frame);
                if code.weight > best || frames < room {
                    lines.push(Arc::new(self.codes[code.index].line(frame.instruction())));
                    best = best.max(code.weight);
                }
                frames += 1;
            }
            frames < room || (best < USERS_WEIGHT && frames < MOST_FRAMES)
        });
        lines
    }

    #[cold]
    fn learn(&mut self, python: &Interpreter, native: SiteId, whole: bool) -> Option<Seen> {
        if self.codes.is_full() || self.seen.len() >= MOST_STACKS {
            self.codes = Codes::new();
            self.seen.clear();
        }
        let mut stack = Stack::clone(&registry::stack(native));
        stack.lines = self.read(python, whole);
        // Only now are all these codes known, and so is the key that the next glance will give.
        let key = self.key(python, native, whole);
        let in_backward = (stack.lines.first()).is_some_and(|line| line.origin == Origin::Backward);
        if stack.library.is_none() {
            stack.library = stack.lines.iter().find_map(|line| line.origin.library());
        }
        let callers = registry::stack(key.2);
        let callers = callers.lines.iter();
        (stack.lines).extend(
            callers
                .skip_while(|line| line.origin == Origin::Backward)
                .cloned(),
        );
        if !whole {
            let own = own_line(&stack.lines);
            stack.lines = Vec::from_iter(own.map(|own| stack.lines[own].clone()));
        }
        let site = registry::intern(stack)?;
        let seen = Seen { site, in_backward };
        self.seen.insert(key, seen);
        Some(seen)
    }

    /// Tells PyTorch's threads of a backward pass, until this thread allocates for anything else.
    fn announce(&mut self, seen: Seen) {
        if seen.in_backward && !self.serves_backward {
            self.announced = seen.site;
            BACKWARD.store(seen.site, Ordering::Relaxed);
        } else {
            self.end_backward();
        }
    }

    #[inline]
    pub fn end_backward(&mut self) {
        if self.announced != UNKNOWN {
            let over = std::mem::replace(&mut self.announced, UNKNOWN);
            _ = BACKWARD.compare_exchange(over, UNKNOWN, Ordering::Relaxed, Ordering::Relaxed);
        }
    }
}
