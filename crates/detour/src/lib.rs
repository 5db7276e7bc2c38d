//! Redirects functions of a running process by overwriting their first bytes with a jump.
//!
//! The jump reaches 2 GiB, so it goes to a nearby *relay*, which jumps to the hook. The overwritten
//! instructions are relocated to a *trampoline*, which then jumps to the rest of the function.
//!
//! Nothing here takes the loader's lock or starts a thread, so a library's constructor may call it.

mod memory;
mod threads;
mod x86_64;

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::time::Duration;
use std::{io, process, thread};

use crate::memory::{Code, Slots};
use crate::x86_64::{JUMP_BYTES, Patch};

/// One function to redirect.
pub struct Detour<'a> {
    /// The function.
    pub target: *mut c_void,
    /// What its callers get instead. It also gets the original in `r11`, so that one hook from
    /// [`ebbtide_os::before_any_call`] can serve many targets.
    pub hook: *const c_void,
    /// Receives a function that behaves as the target did.
    pub original: &'a AtomicPtr<c_void>,
}

/// Where the process's other threads may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// None can be inside a target: its library is only now being loaded.
    Outside,
    /// They are stopped with a signal while the targets are written. As with any signal, calls such
    /// as `poll` and `nanosleep` return `EINTR` in them.
    Anywhere,
}

/// Why [`install`] failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// One target cannot be redirected safely.
    #[error("the function at {target:#x} {reason}")]
    Target {
        /// Its address.
        target: usize,
        /// The rest of the sentence.
        reason: &'static str,
    },
    /// The process's mappings are unknown.
    #[error("cannot read /proc/self/maps: {0}")]
    Maps(io::Error),
    /// There is nowhere to put the trampolines.
    #[error("cannot map executable memory: {0}")]
    Map(io::Error),
    /// The system forbids changes to code.
    #[error("cannot write to code, with mprotect or through /proc/self/mem: {0}")]
    Write(io::Error),
    /// The other threads cannot be listed or signalled.
    #[error("cannot stop the other threads: {0}")]
    Stop(io::Error),
}

/// Makes every call of each `target` go to its `hook`, for the life of the process. Each `original`
/// is set before any hook can run. A function may appear only once in a call.
///
/// After an error no target has changed, unless the system refused a write that it had allowed a
/// moment before. The `original` of a changed target is callable even then.
///
/// # Safety
/// Each target must be the start of a function, and its hook must have the same signature. Both
/// must stay loaded, and so must this crate. `threads` must be true.
pub unsafe fn install(detours: &[Detour], threads: Threads) -> Result<(), Error> {
    let _lock = InstallLock::acquire();
    let mut targets: Vec<_> = detours.iter().map(|d| d.target as usize).collect();
    targets.sort_unstable();
    if let Some(pair) = targets.windows(2).find(|p| p[1] - p[0] < JUMP_BYTES) {
        let (target, reason) = (pair[0], "is listed twice, or overlaps another");
        return Err(Error::Target { target, reason });
    }

    let mappings = ebbtide_os::mappings().map_err(Error::Maps)?;
    let mut slots = Slots::default();
    let mut patches = Vec::new();
    for detour in detours {
        let target = detour.target as usize;
        let refuse = |reason| Error::Target { target, reason };
        let code = Code::at(target, &mappings).ok_or(refuse("is not in readable code"))?;
        let slot = slots.near(target)?;
        // SAFETY: the target stays loaded.
        let bytes = unsafe { code.read(x86_64::SCANNED_BYTES) };
        let patch = Patch::new(&bytes, target, detour.hook as usize, slot.start).map_err(refuse)?;
        // SAFETY: nothing uses the slot yet. The target gets the bytes that it already has, which
        // shows that it can be written before any target changes.
        unsafe {
            slot.write(&patch.slot)?;
            code.write(&bytes[..JUMP_BYTES])?;
        }
        patches.push((code, patch));
    }

    for (detour, (_, patch)) in detours.iter().zip(&patches) {
        (detour.original).store(patch.trampoline as *mut c_void, Ordering::SeqCst);
    }
    let write_jumps = || {
        // SAFETY: no thread is running in these bytes, and none resumes in the middle of them.
        (patches.iter()).try_for_each(|(code, patch)| unsafe { code.write(&patch.jump) })
    };
    match threads {
        Threads::Outside => write_jumps(),
        Threads::Anywhere => {
            let relocated = patches.iter().flat_map(|(_, patch)| &patch.relocated);
            threads::while_stopped(relocated.copied().collect(), write_jumps)
                .map_err(Error::Stop)?
        }
    }
}

/// Serialises installs. It records the holder's process id, so that the child of a fork can take a
/// lock whose holder exists only in the parent.
struct InstallLock;

static HOLDER: AtomicU32 = AtomicU32::new(0);

impl InstallLock {
    fn acquire() -> Self {
        while HOLDER.swap(process::id(), Ordering::Acquire) == process::id() {
            thread::sleep(Duration::from_millis(1));
        }
        Self
    }
}

impl Drop for InstallLock {
    fn drop(&mut self) {
        HOLDER.store(0, Ordering::Release);
    }
}
