//! What a call site costs once its thread has seen it.
//!
//! `cargo run --release -p ebbtide-sites --example timing [-- PATH/TO/libpython3.12.so]`

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::hint::black_box;
use std::time::Instant;
use std::{env, mem, thread};

use ebbtide_sites::{Framework, here, in_python, keep_whole_stacks};

/// Calls `timed` from a line of the user's, under frames of an installed package.
const SCRIPT: &str = r#"
import ctypes
timed = ctypes.CFUNCTYPE(None, ctypes.c_int)(ADDRESS)
for depth in (4, 40):
    source = "".join(f"\ndef f{n}(): f{n + 1}()" for n in range(1, depth))
    exec(compile(f"{source}\ndef f{depth}(): timed(depth)", "/site-packages/torch/nn.py", "exec"))
    f1()
"#;

fn time(what: &str, calls: u32, work: impl Fn()) {
    const ROUNDS: u32 = 2_000;
    let once = |_| {
        let began = Instant::now();
        (0..ROUNDS).for_each(|_| work());
        began.elapsed()
    };
    let best = (0..50).map(once).min().unwrap_or_default();
    let each_ns = best.as_secs_f64() * 1e9 / f64::from(ROUNDS * calls);
    println!("{each_ns:7.1} ns  {what}");
}

extern "C" fn from_python(depth: c_int) {
    time(&format!("under {depth} Python frames"), 1, || {
        _ = black_box(here())
    });
    time("  its Python part alone", 1, || {
        _ = black_box(in_python(Framework::Cupy))
    });
}

fn run_python(library: &str) {
    let script = SCRIPT.replace("ADDRESS", &(from_python as *const () as usize).to_string());
    let [library, script] = [library, &script].map(|text| CString::new(text).expect("no NUL"));
    // SAFETY: CPython's signatures, and the handle is checked.
    unsafe {
        let python = libc::dlopen(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL);
        assert!(!python.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
        let [start, run] = [c"Py_Initialize", c"PyRun_SimpleString"]
            .map(|name| libc::dlsym(python, name.as_ptr()));
        mem::transmute::<*mut c_void, extern "C" fn()>(start)();
        mem::transmute::<*mut c_void, extern "C" fn(*const c_char) -> c_int>(run)(script.as_ptr());
    }
}

fn native() {
    time("one line", 1, || _ = black_box(here()));
    time("four lines in turn", 4, || {
        _ = black_box([here(), here(), here(), here()])
    });
}

fn main() {
    for title in ["The user's line", "Whole stacks"] {
        println!("{title}");
        thread::spawn(native).join().expect("no panic");
        if let Some(library) = env::args().nth(1) {
            run_python(&library);
        }
        keep_whole_stacks(true);
    }
}
