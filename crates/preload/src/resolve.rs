//! The three ways in which a program finds a driver call: by linking, by `dlsym`, and by
//! `cuGetProcAddress`. Exported symbols cover the first. For the others we ask the real resolver,
//! and swap its answer where that is a function we hook: this picks the right ABI and stream variant.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use ebbtide_cuda::{LIBRARY, Lookup};

use crate::hooks::{HOOKS, REAL};

/// The driver's own function behind a hook.
pub struct Real {
    pub name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Real {
    pub const fn new(name_with_nul: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else {
            panic!("not a C string")
        };
        Self {
            name,
            address: AtomicPtr::new(ptr::null_mut()),
        }
    }

    /// Null if there is no driver, or if it lacks the call.
    #[inline]
    pub fn get(&self) -> *mut c_void {
        let address = self.address.load(Ordering::Relaxed);
        if address.is_null() {
            find_reals(0);
            return self.address.load(Ordering::Relaxed);
        }
        address
    }
}

/// Fills in every [`Real`], and says whether the driver is there.
#[cold]
fn find_reals(flags: libc::c_int) -> bool {
    static FOUND: AtomicBool = AtomicBool::new(false);
    if FOUND.load(Ordering::Acquire) {
        return true;
    }
    // SAFETY: the names are C strings. The handle is never closed, so the addresses stay valid.
    unsafe {
        let library = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL | flags);
        if !library.is_null() {
            for hook in HOOKS {
                hook.real.address.store(
                    real_dlsym()(library, hook.real.name.as_ptr()),
                    Ordering::Relaxed,
                );
            }
            FOUND.store(true, Ordering::Release);
        }
        // What we failed to find is not the program's business.
        libc::dlerror();
        !library.is_null()
    }
}

/// Our hook for `function`, or else `function` itself.
pub fn swap(function: *mut c_void) -> *mut c_void {
    if function.is_null() || !find_reals(libc::RTLD_NOLOAD) {
        return function;
    }
    HOOKS
        .iter()
        .find(|hook| hook.real.get() == function)
        .map_or(function, |hook| (hook.ours)())
}

/// The C library's `dlsym`.
pub fn real_dlsym() -> Lookup {
    static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    let mut address = ADDRESS.load(Ordering::Relaxed);
    // SAFETY: the names are C strings, and every x86-64 glibc has `dlsym` under this version.
    unsafe {
        if address.is_null() {
            address = libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr());
            if address.is_null() {
                address = behind_us();
            }
            ADDRESS.store(address, Ordering::Relaxed);
        }
        std::mem::transmute::<*mut c_void, Lookup>(address)
    }
}

/// `dlsym` from the C library by name, for when it was loaded before us and so is not "next".
#[cold]
fn behind_us() -> *mut c_void {
    let find = |library: &CStr| {
        // SAFETY: the names are C strings, and the handle is checked.
        unsafe {
            let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY);
            (!handle.is_null())
                .then(|| libc::dlvsym(handle, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()))
        }
    };
    [c"libc.so.6", c"libdl.so.2"]
        .into_iter()
        .filter_map(find)
        .find(|address| !address.is_null())
        .expect("the C library has dlsym")
}

/// Whether the program's calls reach our hooks, as they do if we were preloaded or linked first.
pub fn is_interposed() -> bool {
    // A program that takes a function's address can own that symbol, so this asks for an obscure one.
    let ours = [
        (c"dlsym", dlsym as *mut c_void),
        (
            REAL.cuCtxDetach.name,
            crate::hooks::cuCtxDetach as *mut c_void,
        ),
    ];
    // SAFETY: a null name opens the program itself, and the other names are C strings.
    unsafe {
        let program = libc::dlopen(ptr::null(), libc::RTLD_LAZY);
        ours.into_iter()
            .all(|(name, address)| real_dlsym()(program, name.as_ptr()) == address)
    }
}

/// Wraps `dlsym`. Its answer for `RTLD_DEFAULT` and `RTLD_NEXT` depends on its return address, so
/// this must leave by a jump, with the stack as it found it.
///
/// # Safety
/// As for the C library's `dlsym`.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 24",
        ".cfi_adjust_cfa_offset 24",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "call {choose}",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "add rsp, 24",
        ".cfi_adjust_cfa_offset -24",
        "jmp rax",
        ".cfi_endproc",
        choose = sym choose,
    )
}

/// Picks the function that is to answer. Allocators and sanitisers call `dlsym` before they are
/// ready, so for any other name than the driver's this allocates nothing and calls no `str` function.
unsafe extern "C" fn choose(handle: *mut c_void, name: *const c_char) -> Lookup {
    // SAFETY: `name` is a C string, so a byte that is not its end has another after it.
    let hook = unsafe {
        if name.is_null() || *name != b'c' as c_char || *name.add(1) != b'u' as c_char {
            return real_dlsym();
        }
        let name = CStr::from_ptr(name);
        HOOKS.iter().find(|hook| hook.real.name == name)
    };
    match hook {
        None => real_dlsym(),
        Some(_) if handle != libc::RTLD_DEFAULT && handle != libc::RTLD_NEXT => swapping,
        Some(hook) if find_reals(libc::RTLD_NOLOAD) && !hook.real.get().is_null() => real_dlsym(),
        // Our export must not make a program believe in a call that its driver lacks.
        Some(_) => past_us,
    }
}

unsafe extern "C" fn swapping(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the program's own arguments. With a real handle, the caller's address does not matter.
    swap(unsafe { real_dlsym()(handle, name) })
}

unsafe extern "C" fn past_us(_handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the program's own name. `black_box` rules out a tail call, so "next" counts from us.
    std::hint::black_box(unsafe { real_dlsym()(libc::RTLD_NEXT, name) })
}
