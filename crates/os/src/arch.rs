//! Everything that depends on the processor, apart from the instruction encoder of `ebbtide-detour`.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("ebbtide supports Linux on x86-64 only");

use std::arch::x86_64::{
    _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
};
use std::arch::{asm, naked_asm};
use std::ffi::{c_char, c_void};

/// The size of a page of host memory.
pub const PAGE_BYTES: usize = 4096;
const LINE_BYTES: usize = 64;

/// Copies with stores that bypass the cache. Below a page, or without AVX, it is `memcpy`.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
pub unsafe fn copy_non_temporal(target: *mut u8, source: *const u8, bytes: usize) {
    // SAFETY: the caller's promise, and AVX is used only where the CPU has it.
    unsafe {
        if bytes >= PAGE_BYTES && is_x86_feature_detected!("avx") {
            return copy_avx(target, source, bytes);
        }
        target.copy_from_nonoverlapping(source, bytes);
    }
}

/// # Safety
/// As for [`copy_non_temporal`], with at least a cache line to copy.
#[target_feature(enable = "avx")]
unsafe fn copy_avx(target: *mut u8, source: *const u8, bytes: usize) {
    let mut done = target.addr().wrapping_neg() % LINE_BYTES;
    // SAFETY: every access is below `bytes`, and the stores start at a line of the target. A
    // prefetch cannot fault. The fence orders the stores before whatever announces them.
    unsafe {
        target.copy_from_nonoverlapping(source, done);
        while bytes - done >= PAGE_BYTES {
            for line in 0..PAGE_BYTES / LINE_BYTES {
                let at = done + line * LINE_BYTES;
                _mm_prefetch::<_MM_HINT_T1>(source.wrapping_add(at + PAGE_BYTES).cast());
                for at in [at, at + LINE_BYTES / 2] {
                    let value = _mm256_loadu_si256(source.add(at).cast());
                    _mm256_stream_si256(target.add(at).cast(), value);
                }
            }
            done += PAGE_BYTES;
        }
        _mm_sfence();
        target
            .add(done)
            .copy_from_nonoverlapping(source.add(done), bytes - done);
    }
}

/// The processor's part of unwind tables.
pub mod dwarf {
    /// The register number of `rbp`.
    pub const FRAME_POINTER: u16 = 6;
    /// The register number of `rsp`.
    pub const STACK_POINTER: u16 = 7;
    /// The column of the return address.
    pub const RETURN_ADDRESS: u16 = 16;
    /// Where a call leaves its return address, counted from the canonical frame address.
    pub const RETURN_ADDRESS_OFFSET: isize = -8;
}

/// Starts loading `address` into the processor's caches. It need not be valid.
#[inline(always)]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch is only a hint, and does not fault at any address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address as *const i8) };
}

/// A number that no other running thread has, and that is not 0. Unlike a thread-local variable of a
/// shared library, it takes no call.
#[inline(always)]
pub fn thread_identity() -> usize {
    let identity;
    // SAFETY: the ABI has the first word of a thread's control block point to that block.
    unsafe {
        asm!("mov {}, fs:[0]", out(reg) identity, options(nostack, pure, readonly, preserves_flags))
    };
    identity
}

/// Where an interrupted thread resumes when its signal handler returns.
pub fn instruction_pointer(context: &mut libc::ucontext_t) -> &mut libc::greg_t {
    &mut context.uc_mcontext.gregs[libc::REG_RIP as usize]
}

/// Defines a function of one integer that calls `unsafe extern "C" fn handler(record: usize, argument)`
/// and returns its result. `record` points to the caller's frame pointer, followed by the return
/// address: all that an unwinder needs to start from.
#[macro_export]
macro_rules! with_frame_record {
    ($(#[$attribute:meta])* $visibility:vis extern "C" fn $name:ident($argument:ident: $type:ty) -> $result:ty => $handler:path) => {
        $(#[$attribute])*
        #[unsafe(naked)]
        $visibility extern "C" fn $name($argument: $type) -> $result {
            ::core::arch::naked_asm!(
                ".cfi_startproc",
                "push rbp",
                ".cfi_adjust_cfa_offset 8",
                "mov rsi, rdi",
                "mov rdi, rsp",
                "call {handler}",
                "pop rbp",
                ".cfi_adjust_cfa_offset -8",
                "ret",
                ".cfi_endproc",
                handler = sym $handler,
            )
        }
        const _: unsafe extern "C" fn(usize, $type) -> $result = $handler;
    };
}

/// Defines a hook for a detour of any signature. It calls `extern "C" fn handler(original)`, and then
/// jumps to the original, which it got in `r11`, with the caller's arguments and stack.
#[macro_export]
macro_rules! before_any_call {
    ($(#[$attribute:meta])* fn $name:ident => $handler:path) => {
        $(#[$attribute])*
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            ::core::arch::naked_asm!(
                ".cfi_startproc",
                ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax, r11",
                "push \\register",
                ".cfi_adjust_cfa_offset 8",
                ".endr",
                "sub rsp, 136",
                ".cfi_adjust_cfa_offset 136",
                ".irp index, 0, 1, 2, 3, 4, 5, 6, 7",
                "movups [rsp + 16 * \\index], xmm\\index",
                ".endr",
                "mov rdi, r11",
                "call {handler}",
                ".irp index, 0, 1, 2, 3, 4, 5, 6, 7",
                "movups xmm\\index, [rsp + 16 * \\index]",
                ".endr",
                "add rsp, 136",
                ".cfi_adjust_cfa_offset -136",
                ".irp register, r11, rax, r9, r8, rcx, rdx, rsi, rdi",
                "pop \\register",
                ".cfi_adjust_cfa_offset -8",
                ".endr",
                "jmp r11",
                ".cfi_endproc",
                handler = sym $handler,
            )
        }
        const _: extern "C" fn(*mut ::core::ffi::c_void) = $handler;
    };
}

/// Defines the unwinder's functions that Rust calls, so that `libgcc_s` is loaded only when a stack is
/// unwound, as glibc does. Use it once in each shared library. The symbols are hidden, so that they
/// replace nothing of the program's.
///
/// A process gets one library of each name. Were ours to depend on `libgcc_s`, the system's would be
/// loaded first, and an extension that brings a newer one would not load. Nor can we link in an
/// unwinder of our own: `pthread_exit` and C++ exceptions unwind our frames with the process's, whose
/// state another cannot read.
#[macro_export]
macro_rules! load_unwinder_lazily {
    () => {
        std::arch::global_asm!(
            ".irp name, Backtrace, DeleteException, FindEnclosingFunction, GetCFA, GetDataRelBase, \
             GetIP, GetIPInfo, GetLanguageSpecificData, GetRegionStart, GetTextRelBase, \
             RaiseException, Resume, SetGR, SetIP",
            ".pushsection .text.unwinder, \"ax\"",
            ".globl _Unwind_\\name",
            ".hidden _Unwind_\\name",
            "_Unwind_\\name:",
            "lea rax, [rip + 2f]",
            "jmp {forward}",
            "2: .asciz \"_Unwind_\\name\"",
            ".popsection",
            ".endr",
            forward = sym $crate::arch::forward_to_libgcc,
        );
    };
}

/// Jumps to the function that `rax` names, leaving no frame for it to unwind. None of them has more
/// than three arguments.
///
/// # Safety
/// Only [`load_unwinder_lazily`] may use it.
#[doc(hidden)]
#[unsafe(naked)]
pub unsafe extern "C" fn forward_to_libgcc() {
    naked_asm!(
        "push rdi",
        "push rsi",
        "push rdx",
        "mov rdi, rax",
        "call {find}",
        "pop rdx",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        find = sym find_in_libgcc,
    )
}

unsafe extern "C" fn find_in_libgcc(name: *const c_char) -> *mut c_void {
    // SAFETY: both names are C strings, and the library is never closed.
    unsafe {
        let library = libc::dlopen(c"libgcc_s.so.1".as_ptr(), libc::RTLD_LAZY);
        if library.is_null() {
            libc::abort();
        }
        libc::dlsym(library, name)
    }
}
