//! The processes of our own pid namespace, from /proc.
//!
//! The `procfs` crate is not used: it fails on a name, an argument or a socket that is not UTF-8.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use clap::builder::RangedI64ValueParser;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use rustix::time::{ClockId, clock_gettime};

use super::{Identity, State};
use crate::failure::Failure;

/// The kernel's fixed number for the host's pid namespace.
const HOST_NAMESPACE: u64 = 0xEFFF_FFFC;
const MAX_COMMAND_BYTES: u64 = 32 << 10;

/// Parses an argument that is a pid.
pub fn pid_parser() -> RangedI64ValueParser<u32> {
    RangedI64ValueParser::new().range(1..=i32::MAX.into())
}

pub fn kernel_pid(pid: u32) -> Option<Pid> {
    Pid::from_raw(pid.try_into().ok()?)
}

/// A pid from /proc must mean the same process to a signal.
pub fn check_mount() -> Result<(), Failure> {
    let own = PathBuf::from(std::process::id().to_string());
    match fs::read_link("/proc/self") {
        Ok(pid) if pid == own => Ok(()),
        _ => Err(Failure::system(
            "/proc is not mounted for this pid namespace, so processes cannot be told apart",
        )),
    }
}

pub fn namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(HOST_NAMESPACE, |it| it.ino())
}

pub fn in_container() -> bool {
    namespace() != HOST_NAMESPACE
}

/// When a process started, in Unix time. Unlike now less its age, this is the same at each look.
pub fn started_unix_s(identity: &Identity) -> Option<u64> {
    identity.age_s?;
    let stat = fs::read_to_string("/proc/stat").ok()?;
    let boot_s = stat.lines().find_map(|line| line.strip_prefix("btime "))?;
    let started_s = identity.started_ticks / rustix::param::clock_ticks_per_second();
    Some(boot_s.parse::<u64>().ok()? + started_s)
}

pub fn pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// What a process's descriptors lead to, unless it is gone or another user's.
pub fn open_files(pid: u32) -> Option<impl Iterator<Item = PathBuf>> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
    Some(entries.filter_map(|entry| fs::read_link(entry.path()).ok()))
}

/// A process that is alive.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalProcess {
    pub pid: u32,
    /// After boot. It is 0 where /proc hides the process.
    pub started_ticks: u64,
    pub stopped: bool,
    /// Whether it is in the foreground of a terminal.
    pub foreground: bool,
}

impl LocalProcess {
    pub fn find(pid: u32) -> Option<Self> {
        if let Ok(stat) = fs::read(format!("/proc/{pid}/stat")) {
            return Self::parse(pid, &String::from_utf8_lossy(&stat));
        }
        // With `hidepid`, other users' processes have no folder. They are not dead.
        (test_kill_process(kernel_pid(pid)?) != Err(Errno::SRCH)).then(|| Self {
            pid,
            ..Self::default()
        })
    }

    fn parse(pid: u32, stat: &str) -> Option<Self> {
        // The name, in brackets, may hold anything. The fields after it are numbered as in proc(5).
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3).copied();
        let (state, group, foreground_group, threads) =
            (field(3)?, field(5)?, field(8)?, field(20)?);
        // A process whose first thread has ended looks like a zombie while the others go on.
        if matches!(state, "Z" | "X") && matches!(threads, "0" | "1") {
            return None;
        }
        Some(Self {
            pid,
            started_ticks: field(22)?.parse().ok()?,
            stopped: matches!(state, "T" | "t"),
            foreground: group == foreground_group,
        })
    }

    /// One of its files, or nothing if that cannot be read.
    pub fn read(&self, name: &str) -> String {
        let bytes = fs::read(format!("/proc/{}/{name}", self.pid));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }

    pub fn uid(&self) -> Option<u32> {
        let status = self.read("status");
        let ids = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
        ids.split_whitespace().next()?.parse().ok()
    }

    pub fn identity(&self) -> Identity {
        let uid = self.uid();
        let user = uid.and_then(uzers::get_user_by_uid);
        let started_s = self.started_ticks / rustix::param::clock_ticks_per_second();
        let now_s = clock_gettime(ClockId::Boottime).tv_sec as u64;
        Identity {
            pid: self.pid,
            uid,
            user: user.map(|user| user.name().to_string_lossy().into_owned()),
            age_s: uid.map(|_| now_s.saturating_sub(started_s)),
            command: self.command(),
            started_ticks: self.started_ticks,
        }
    }

    fn command(&self) -> Vec<String> {
        let mut line = Vec::new();
        if let Ok(file) = fs::File::open(format!("/proc/{}/cmdline", self.pid)) {
            let _ = file.take(MAX_COMMAND_BYTES).read_to_end(&mut line);
        }
        let mut line = String::from_utf8_lossy(&line).into_owned();
        if line.is_empty() {
            line = self.read("comm").trim_end().to_owned();
        }
        // A program that retitles itself pads its arguments with NULs.
        let words = line.trim_end_matches('\0').split_terminator('\0');
        words.map(str::to_owned).collect()
    }

    pub fn state(&self) -> State {
        if self.stopped {
            State::Stopped
        } else if self.reads_its_terminal() {
            State::Waiting
        } else {
            State::Running
        }
    }

    fn reads_its_terminal(&self) -> bool {
        let is_terminal = |descriptor: u64| {
            fs::read_link(format!("/proc/{}/fd/{descriptor}", self.pid)).is_ok_and(|path| {
                path.starts_with("/dev/pts") || path.to_string_lossy().starts_with("/dev/tty")
            })
        };
        let call = self.read("syscall");
        match call.split_whitespace().collect::<Vec<_>>()[..] {
            [number, descriptor, ..] => {
                number.parse() == Ok(libc::SYS_read)
                    && u64::from_str_radix(descriptor.trim_start_matches("0x"), 16)
                        .is_ok_and(is_terminal)
            }
            [_running] => false,
            // That file needs the right to trace. This is the next best sign.
            [] => {
                self.foreground
                    && is_terminal(0)
                    && matches!(&*self.read("wchan"), "n_tty_read" | "wait_woken")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str, state: char, threads: u32) -> Option<LocalProcess> {
        let stat =
            format!("7 ({name}) {state} 1 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 4321 0");
        LocalProcess::parse(7, &stat)
    }

    #[test]
    fn a_name_cannot_pass_for_the_fields_after_it() {
        let local = parse("x) Z 1 (\n", 'T', 1).unwrap();
        assert_eq!((local.started_ticks, local.stopped), (4321, true));
    }

    #[test]
    fn a_zombie_is_dead_unless_other_threads_go_on() {
        assert_eq!(parse("x", 'Z', 1), None);
        assert!(parse("x", 'Z', 3).is_some());
    }
}
