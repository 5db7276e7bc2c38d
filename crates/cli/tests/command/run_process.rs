//! A program under `run` starts and ends as it would without it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use crate::support::{EBBTIDE, Machine, exits_with, fails, succeeds};

#[test]
fn arguments_arrive_byte_for_byte() {
    let machine = Machine::with_driver();
    let arguments: [&[u8]; 7] = [b"--help", b"--", b"--pool", b"", b"a b", b"\xff\xfe", b"-V"];
    for start in ["run printf [%s]", "run --keep 2s -- printf [%s]"] {
        let mut command = machine.ebbtide(start);
        let output = command.args(arguments.map(OsStr::from_bytes)).output();
        let output = output.unwrap();
        assert_eq!(output.stdout, b"[--help][--][--pool][][a b][\xff\xfe][-V]");
        assert_eq!(output.stderr, b"", "nothing is said, and no cuInit is made");
    }
}

#[test]
fn what_directly_follows_the_program_is_the_programs_too() {
    let machine = Machine::with_driver();
    for arguments in ["-- x", "--pool all", "--help x", "-h"] {
        let echoed = succeeds(&mut machine.ebbtide(&format!("run echo {arguments}")));
        assert_eq!(echoed.stdout.trim_end(), arguments);
    }
}

#[test]
fn the_exit_status_is_the_programs() {
    let machine = Machine::with_driver();
    exits_with(42, machine.ebbtide("run sh -c").arg("exit 42"));
}

#[test]
fn a_program_that_cannot_start_gives_a_shells_status() {
    let machine = Machine::with_driver();
    machine.write("data", "");
    fails(127, &mut machine.ebbtide("run no\x1bpe"), &["not found"]);
    fails(126, &mut machine.ebbtide("run ./data"), &["./data"]);
    fails(126, &mut machine.ebbtide("run /"), &["denied"]);
    let crlf = r#"printf '#!/bin/sh\r\n' > script; chmod +x script; "$0" run ./script"#;
    fails(127, &mut machine.shell(crlf), &["interpreter is missing"]);
}

#[test]
fn the_program_has_our_pid_and_dies_of_our_signal() {
    let machine = Machine::with_driver();
    let mut command = machine.ebbtide("run sh -c");
    command.arg("echo $$; read line").stdin(Stdio::piped());
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let (_open_input, mut pid) = (child.stdin.take(), String::new());
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    stdout.read_line(&mut pid).unwrap();
    assert_eq!(pid.trim(), child.id().to_string());
    succeeds(&mut machine.shell(&format!("kill -TERM {pid}")));
    assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGTERM));
}

#[test]
fn ignored_and_blocked_signals_stay_as_they_were() {
    let machine = Machine::with_driver();
    let source = "#include <signal.h>
        #include <unistd.h>
        int main(int count, char **arguments) {
            sigset_t set;
            sigemptyset(&set);
            sigaddset(&set, SIGUSR1);
            sigprocmask(SIG_BLOCK, &set, 0);
            signal(SIGPIPE, SIG_IGN);
            signal(SIGHUP, SIG_IGN);
            return execvp(arguments[1], arguments + 1);
        }";
    machine.compile(source, &["-o", "mask"]);
    let signals = |prefix: &str| {
        let script = format!("{prefix} grep -E '^Sig(Blk|Ign)' /proc/self/status");
        succeeds(&mut machine.shell(&script)).stdout
    };
    assert_ne!(signals("./mask"), signals(""));
    assert_eq!(signals("\"$0\" run"), signals(""));
    assert_eq!(signals("./mask \"$0\" run"), signals("./mask"));
}

#[test]
fn closed_standard_descriptors_stay_closed() {
    let machine = Machine::with_driver();
    let any_open = "test -e /proc/$$/fd/0 -o -e /proc/$$/fd/1 -o -e /proc/$$/fd/2";
    for options in ["", "--simulate 1G"] {
        let script = format!("\"$0\" run {options} sh -c '{any_open}'");
        succeeds(&mut machine.shell(&script));
        exits_with(1, &mut machine.shell(&format!("{script} <&- >&- 2>&-")));
    }
}

#[test]
fn a_message_that_nobody_reads_does_not_stop_the_program() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let machine = Machine::without_driver();
    let ran = succeeds(machine.ebbtide("run echo ran").stderr(writer));
    assert_eq!(ran.stdout, "ran\n");
}

#[test]
fn the_program_gets_the_terminal() {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    grantpt(&master).unwrap();
    unlockpt(&master).unwrap();
    let name = ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
    let machine = Machine::with_driver();
    // The leader of a new session gets as its own the first terminal that it opens.
    let script = format!(
        "exec <{name} >{name} 2>&1; exec \"$0\" run sh -c \
         'test -t 0 -a -t 1 -a -t 2 && echo \"on $(tty)\" >/dev/tty'"
    );
    let mut command = machine.command("setsid");
    succeeds(command.args(["--wait", "sh", "-c", &script, EBBTIDE]));
    let mut line = String::new();
    let mut screen = BufReader::new(File::from(master));
    screen.read_line(&mut line).unwrap();
    assert_eq!(line.trim_end(), format!("on {name}"));
}
