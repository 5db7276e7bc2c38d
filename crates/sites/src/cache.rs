//! Blocks inside PyTorch's cache, of which a training step makes thousands. Under Python their native
//! stacks all say the same, except for a cuBLAS work space. So once a thread has seen enough of them,
//! it reads one only for a size that a work space may have.

use crate::registry::{self, Stack};
use crate::{SiteId, here_for, python, thread};

const ENOUGH_ALIKE: u32 = 1000;
const MIB: u64 = 1 << 20;

/// What one thread's native stacks have said.
#[derive(Default)]
pub struct Usual {
    site: SiteId,
    seen: u32,
}

/// PyTorch's are powers of two, or 8 MiB and an eighth, and it adds up to 1 MiB rather than split a block.
fn may_be_work_space(bytes: u64) -> bool {
    if bytes < 8 * MIB {
        bytes >= MIB / 8 && bytes.is_power_of_two()
    } else {
        bytes - (1 << bytes.ilog2()) <= 2 * MIB
    }
}

/// As [`here_for`], for a block that PyTorch's caching allocator is handing out.
#[inline]
pub fn in_pytorchs_cache(bytes: u64) -> SiteId {
    let mut learning = false;
    let quick = thread::with(|memory| {
        learning = memory.usual.seen < ENOUGH_ALIKE;
        if learning || may_be_work_space(bytes) {
            None
        } else {
            memory.with_lines(memory.usual.site, bytes)
        }
    });
    quick.unwrap_or_else(|| with_native_stack(bytes, learning))
}

#[cold]
#[inline(never)]
fn with_native_stack(bytes: u64, learning: bool) -> SiteId {
    let site = here_for(bytes);
    if learning && python::is_loaded() {
        learn(site);
    }
    site
}

#[cold]
fn learn(site: SiteId) {
    let stack = registry::stack(site);
    // A stack with calls has some of the user's own native code in it, and is not the usual one.
    if stack.purpose.is_none() && stack.calls.is_empty() {
        let lines = Vec::new();
        let bare = registry::intern(Stack {
            lines,
            ..Stack::clone(&stack)
        });
        thread::with(|memory| {
            memory.usual = Usual {
                site: bare?,
                seen: memory.usual.seen + 1,
            };
            Some(())
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pytorchs_work_spaces_are_always_looked_at() {
        for bytes in [
            MIB / 8,
            MIB,
            8 * MIB + MIB / 8,
            9 * MIB + MIB / 8,
            32 * MIB,
            33 * MIB,
        ] {
            assert!(may_be_work_space(bytes), "{bytes}");
        }
        for bytes in [512, 3072, 3 * MIB, 12 * MIB] {
            assert!(!may_be_work_space(bytes), "{bytes}");
        }
    }
}
