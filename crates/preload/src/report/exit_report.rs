//! Prints the out-of-memory report if the failure turns out to end the program: by `exit`, by `_exit`
//! as in `MPI_Abort`, or by a crash. The last two may happen in a signal handler, so the text is made
//! beforehand, and printing it takes no lock.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering,
};
use std::sync::{Once, OnceLock};

use ebbtide_os::{Image, process, stdio};

use crate::frameworks::python;
use crate::tracking::{events, recorder};

const MOST_BYTES: usize = 4096;
/// A program may make some more requests before it looks at their results.
const CHECKING_MS: u64 = 1_000;
/// A program that has gone on for so long has ended for another reason.
const STALE_MS: u64 = 60_000;
/// Python takes its time over exiting.
const PYTHON_EXIT_MS: u64 = 5_000;

static TEXT: [AtomicU8; MOST_BYTES] = [const { AtomicU8::new(0) }; MOST_BYTES];
/// 0 when there is nothing to print.
static LENGTH: AtomicUsize = AtomicUsize::new(0);
static FAILED_AT_MS: AtomicU64 = AtomicU64::new(0);
/// Forks, and above all `vfork`'s children, must not print their parent's report.
static OWNER: AtomicU32 = AtomicU32::new(0);
static IN_FORTRAN: AtomicBool = AtomicBool::new(false);
static ABORT_BEFORE: OnceLock<libc::sigaction> = OnceLock::new();
static REAL_EXIT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

unsafe extern "C" {
    pub fn on_exit(handler: extern "C" fn(c_int, *mut c_void), data: *mut c_void) -> c_int;
}

fn now_ms() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

/// Keeps the report of the latest failure ready.
pub fn prepare(report: &str) {
    static WATCHING: Once = Once::new();
    let mut lines = report.bytes().take(MOST_BYTES).enumerate();
    let length = lines
        .rfind(|&(_, byte)| byte == b'\n')
        .map_or(0, |(at, _)| at + 1);
    (TEXT.iter().zip(report.bytes())).for_each(|(slot, byte)| slot.store(byte, Ordering::Relaxed));
    FAILED_AT_MS.store(now_ms(), Ordering::Relaxed);
    LENGTH.store(length, Ordering::Release);
    // Not `dlsym`, which would wait for the loader's lock.
    let gfortran = Image::find(|image| image.symbol(c"_gfortran_stop_string"));
    let fortran = gfortran.is_some() || ebbtide_sites::nvidia_fortran_is_loaded();
    IN_FORTRAN.store(fortran, Ordering::Relaxed);
    note_owner();
    WATCHING.call_once(watch);
}

/// Lets `_exit` know this process from its children.
pub fn note_owner() {
    OWNER.store(std::process::id(), Ordering::Relaxed);
}

/// Python has printed a fuller report.
pub fn withdraw() {
    LENGTH.store(0, Ordering::Relaxed);
}

fn watch() {
    // SAFETY: the handlers are plain functions of a library that is never unloaded, and all zeros is
    // a valid `sigaction`.
    unsafe {
        on_exit(exiting, std::ptr::null_mut());
        let mut ours: libc::sigaction = std::mem::zeroed();
        ours.sa_sigaction = crashing as extern "C" fn(c_int) as usize;
        ours.sa_flags = libc::SA_ONSTACK;
        for signal in [libc::SIGABRT, libc::SIGSEGV] {
            let mut before: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut before);
            // Some runtimes handle a fault and go on, but none goes on after an abort.
            if signal == libc::SIGABRT {
                ABORT_BEFORE.get_or_init(|| before);
            } else if before.sa_sigaction != libc::SIG_DFL {
                continue;
            }
            libc::sigaction(signal, &ours, std::ptr::null_mut());
        }
    }
}

fn is_owner() -> bool {
    OWNER.load(Ordering::Relaxed) == std::process::id()
}

fn print(ends_badly: bool) {
    let age_ms = now_ms().saturating_sub(FAILED_AT_MS.load(Ordering::Relaxed));
    let (short, fresh) = (events::is_short(), age_ms <= CHECKING_MS);
    let fatal = if python::is_set() {
        ends_badly && short && age_ms <= PYTHON_EXIT_MS
    } else if ends_badly {
        short && age_ms <= STALE_MS || fresh
    } else {
        // Fortran's `stop` exits with 0, whatever the reason.
        short && fresh && IN_FORTRAN.load(Ordering::Relaxed)
    };
    if fatal && is_owner() && stdio::has_stderr() {
        let length = LENGTH.swap(0, Ordering::Acquire);
        // SAFETY: the length is within the array, whose elements are bytes.
        process::without_broken_pipes(|| unsafe {
            libc::write(libc::STDERR_FILENO, TEXT.as_ptr().cast(), length)
        });
    }
}

extern "C" fn exiting(status: c_int, _: *mut c_void) {
    print(status != 0);
}

extern "C" fn crashing(signal: c_int) {
    print(true);
    // SAFETY: both calls are safe in a handler. The signal is blocked until this returns, and then
    // meets what it would have met without us.
    unsafe {
        let default = std::mem::zeroed();
        let before = ABORT_BEFORE.get().filter(|_| signal == libc::SIGABRT);
        libc::sigaction(signal, before.unwrap_or(&default), std::ptr::null_mut());
        libc::raise(signal);
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    // SAFETY: the name is a C string. `black_box` rules out a tail call, so "next" counts from us.
    let real = std::hint::black_box(unsafe { libc::dlsym(libc::RTLD_NEXT, c"_exit".as_ptr()) });
    REAL_EXIT.store(real, Ordering::Relaxed);
}

/// Wraps `_exit`, which runs no exit handler.
#[unsafe(no_mangle)]
pub extern "C" fn _exit(status: c_int) -> ! {
    if OWNER.load(Ordering::Relaxed) != 0 && is_owner() {
        print(status != 0);
        recorder::end_at_once(status);
    }
    let real = REAL_EXIT.load(Ordering::Relaxed);
    // SAFETY: that is the type of `_exit`. Before our constructor has run, the system call must do.
    unsafe {
        if let Some(real) =
            std::mem::transmute::<*mut c_void, Option<extern "C" fn(c_int) -> !>>(real)
        {
            real(status);
        }
        loop {
            libc::syscall(libc::SYS_exit_group, status);
        }
    }
}
