//! Machines on which the driver cannot be used. Each test puts its own `libcuda.so.1` first on the
//! library path, so that a real one makes no difference.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ebbtide::Manager;

use crate::support::{assert_fails, in_child};

fn with_driver(program: PathBuf, name: &str, install: impl FnOnce(PathBuf)) -> Command {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    install(folder.join("libcuda.so.1"));
    let mut command = Command::new(program);
    command.env("LD_LIBRARY_PATH", folder);
    command
}

#[test]
fn a_driver_that_does_not_load_is_an_error_each_time() {
    let launch = |program| with_driver(program, "empty-driver", |at| fs::write(at, "").unwrap());
    in_child(launch, || {
        for _ in 0..2 {
            assert_fails!(
                Manager::new(0),
                NoDriver,
                "no NVIDIA driver",
                "libcuda.so.1"
            );
        }
    });
}

#[test]
fn a_driver_that_finds_no_card_is_an_error() {
    let link = |at| std::os::unix::fs::symlink(ebbtide_testkit::simulator_path(), at).unwrap();
    let launch = |program| {
        let mut command = with_driver(program, "driver-without-card", link);
        command.env("EBBTIDE_SIM_FAIL", "cuInit:0:100");
        command
    };
    in_child(launch, || {
        assert_fails!(Manager::new(0), NoDriver, "no usable GPU", "cuInit", "100");
    });
}
