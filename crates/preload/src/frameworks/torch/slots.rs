//! The methods that take the place of the native allocator's. Each passes on to the native one what
//! does not concern a pooled block.
//!
//! Pooled blocks have the native deleter too, whose code is redirected here. PyTorch tells its own
//! blocks by that address, in `record_stream` and in compiled graphs.
//!
//! # Safety
//! Only PyTorch calls these, with arguments that are valid for the method that each replaces.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Duration;

use ebbtide_cuda::sys::{self, CUresult, CUstream};
use ebbtide_cuda::{LIBRARY, Stream};
use ebbtide_detour::{Detour, Threads};
use ebbtide_manager::{Keeper, TRIM_TIMEOUT};
use ebbtide_os::process;

use super::c10::{
    CppString, DataPtr, Device, Exports, PoolId, SharedHandle, StreamInfo, TorchStream, cast,
};
use super::choices::{self, Reason};
use super::native::{self, Native, This, Word};
use super::tensors::{self, Answer, Request};
use super::vtable::Vtable;
use super::{UNSUPPORTED, private, probe, refusal, stats, uses};
use crate::state;

static DELETER: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

thread_local!(static BYPASS: Cell<bool> = const { Cell::new(false) });

/// While it is set, this thread's statistics and `empty_cache` concern the native allocator alone.
pub fn bypass_on_this_thread(on: bool) {
    BYPASS.set(on);
}

/// Hooks `libc10_cuda.so`, which is open for good. It need not have run its constructors.
pub fn hook_allocator(library: *mut c_void, (path, bias): (&CStr, usize), threads: Threads) {
    fn pair<F: Copy>(theirs: F, ours: F) -> (*mut c_void, *mut c_void) {
        // SAFETY: every `F` below is a function pointer, or an optional one.
        unsafe {
            (
                std::mem::transmute_copy(&theirs),
                std::mem::transmute_copy(&ours),
            )
        }
    }
    // SAFETY: the library stays loaded, and each replacement has its original's type. Nothing is
    // pooled until the last three are in place.
    let install = || unsafe {
        let vtable = Vtable::read(path, bias)?;
        let native = native::adopt(&vtable, Exports::find(library)?)?;
        let deleter = Detour {
            target: vtable.deleter,
            hook: delete as *const c_void,
            original: &DELETER,
        };
        ebbtide_detour::install(&[deleter, refusal::detour(&native.c10)], threads)
            .map_err(|error| error.to_string())?;
        (vtable.replace(&[
            pair(native.raw_delete, raw_delete),
            pair(native.record_stream, record_stream),
            pair(native.base_allocation, base_allocation),
            pair(native.share, share),
            pair(native.enable, enable),
            pair(native.empty_cache, empty_cache),
            pair(native.cache_info, cache_info),
            pair(native.stats, statistics),
            pair(native.reset_peaks, reset_peaks),
            pair(native.reset_sums, reset_sums),
            pair(native.set_fraction, set_fraction),
            pair(native.begin_pool, begin_pool),
            pair(native.end_pool, end_pool),
            pair(native.release_pool, release_pool),
            pair(native.record_history, record_history),
            pair(native.attach_tracker, attach_tracker),
            pair(native.annotate, Some(annotate)),
            pair(native.stream_info, Some(stream_info)),
            pair(native.allocate, allocate),
            pair(native.raw_alloc, raw_alloc),
            pair(native.raw_alloc_with_stream, raw_alloc_with_stream),
        ]))
        .map_err(|error| format!("cannot write to its allocator's vtable: {error}"))
    };
    if let Err(reason) = install() {
        UNSUPPORTED.get_or_init(|| reason);
    }
}

#[inline]
fn native() -> &'static Native {
    native::get().expect("the methods are found before any is replaced")
}

unsafe extern "C-unwind" fn allocate(out: *mut DataPtr, this: This, bytes: usize) -> *mut DataPtr {
    let native = native();
    // SAFETY: the caller's arguments.
    let natively = || unsafe { (*(native.allocate)(out, this, bytes)).data };
    let Some(request) = Request::on_current_stream(native, this, bytes) else {
        natively();
        return out;
    };
    match request.try_the_pool() {
        // SAFETY: the probe has shown this to be the layout of what `out` has room for.
        Answer::Pooled(address) => unsafe {
            out.write(DataPtr {
                data: address,
                deleter: native.deleter,
                context: address,
                device: Device::cuda(request.card),
            })
        },
        Answer::Native(growth) => _ = request.natively(growth, &natively),
    }
    out
}

unsafe extern "C-unwind" fn raw_alloc(this: This, bytes: usize) -> u64 {
    // SAFETY: the caller's arguments.
    let natively = || unsafe { (native().raw_alloc)(this, bytes) };
    Request::on_current_stream(native(), this, bytes)
        .map_or_else(natively, |it| it.serve(&natively))
}

unsafe extern "C-unwind" fn raw_alloc_with_stream(this: This, bytes: usize, on: CUstream) -> u64 {
    // SAFETY: the caller's arguments.
    let natively = || unsafe { (native().raw_alloc_with_stream)(this, bytes, on) };
    // SAFETY: the caller vouches for its stream.
    let stream = unsafe { Stream::from_raw(on, Stream::LEGACY) };
    Request::on_current_stream(native(), this, bytes)
        .map_or_else(natively, |it| Request { stream, ..it }.serve(&natively))
}

pub unsafe extern "C-unwind" fn delete(address: u64) {
    if !tensors::free(address) {
        // SAFETY: `DELETER` is set before this can run.
        unsafe {
            cast::<unsafe extern "C-unwind" fn(u64)>(DELETER.load(Ordering::Relaxed))(address)
        }
    }
}

unsafe extern "C-unwind" fn raw_delete(this: This, address: u64) {
    // With caching off this frees the driver's blocks too, which may be pooled ones of another kind.
    if !(tensors::find(address).is_some() && tensors::free(address)) {
        // SAFETY: the caller's arguments.
        unsafe { (native().raw_delete)(this, address) }
    }
}

unsafe extern "C-unwind" fn record_stream(this: This, tensor: &DataPtr, user: TorchStream) {
    let native = native();
    // With another deleter the memory is not PyTorch's, though it may be pooled.
    match (tensor.deleter == native.deleter)
        .then(|| tensors::find(tensor.data))
        .flatten()
    {
        Some((block, own)) => {
            let user = (user.device.card(), native.c10.stream(user));
            (user != (block.card, own)).then(|| uses::note(block.address, user));
        }
        // SAFETY: the caller's arguments.
        None => unsafe { (native.record_stream)(this, tensor, user) },
    }
}

unsafe extern "C-unwind" fn base_allocation(this: This, at: u64, bytes: Option<&mut usize>) -> u64 {
    let Some((block, _)) = tensors::find(at) else {
        // SAFETY: the caller's arguments.
        return unsafe { (native().base_allocation)(this, at, bytes) };
    };
    if let Some(bytes) = bytes {
        *bytes = stats::rounded(block.bytes) as usize;
    }
    at
}

/// The receiver takes a handle of exactly the driver's size for one of `cudaMalloc` memory.
unsafe extern "C-unwind" fn share(
    out: *mut SharedHandle,
    this: This,
    at: u64,
) -> *mut SharedHandle {
    type Export = unsafe extern "C" fn(&mut [u8; 64], u64) -> CUresult;
    let native = native();
    let (Some((block, _)), Some(state)) = (tensors::find(at), state::built()) else {
        // SAFETY: the caller's arguments.
        return unsafe { (native.share)(out, this, at) };
    };
    let mut handle = [0; 64];
    // SAFETY: the driver is loaded for good, and this is its function's type. It is looked up anew,
    // since our own calls pass the hooks by.
    let export = || unsafe {
        let driver = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        cast::<Export>(libc::dlsym(driver, c"cuIpcGetMemHandle".as_ptr()))(&mut handle, at)
    };
    // A queue's feeder thread has no context.
    match tensors::in_primary_context(state, block.card, export) {
        Some(sys::CUDA_SUCCESS) => {}
        code => native.c10.throw(&format!(
            "CUDA error: cuIpcGetMemHandle failed with code {}",
            code.unwrap_or(sys::CUDA_ERROR_INVALID_CONTEXT)
        )),
    }
    // SAFETY: `out` has room for the result, whose string is made before it is assigned.
    unsafe {
        (&raw mut (*out).offset).write(0);
        (native.c10.new_string)(&raw mut (*out).bytes);
        (native.c10.assign)(&raw mut (*out).bytes, handle.as_ptr(), handle.len());
    }
    out
}

unsafe extern "C-unwind" fn enable(this: This, on: bool) {
    // SAFETY: the caller's arguments.
    unsafe { (native().enable)(this, on) };
    Reason::Uncached.set(!on);
}

unsafe extern "C-unwind" fn empty_cache(this: This, pool: PoolId) {
    let native = native();
    // SAFETY: the caller's arguments.
    unsafe { tensors::empty_the_native_cache(native, this, pool) };
    let is_for_all = !native.empties_by_pool || pool == PoolId::default();
    if let Some(state) = state::built().filter(|_| is_for_all && probe::passed() && !BYPASS.get()) {
        // No fence can be recorded during a capture, and PyTorch does not wait then either.
        let timeout = match state.engine.contexts().is_capturing() {
            true => Duration::ZERO,
            false => TRIM_TIMEOUT,
        };
        tensors::guarded(|| {
            for card in state.engine.cards().iter() {
                card.release_graph_inputs(Some(Keeper::Torch));
            }
            state.engine.trim(timeout)
        });
    }
}

/// cuDNN's search for an algorithm asks this for the most work space that it may try.
unsafe extern "C-unwind" fn cache_info(this: This, card: i8, largest_bytes: &mut usize) {
    // SAFETY: the caller's arguments.
    unsafe { (native().cache_info)(this, card, largest_bytes) };
    if let Some(state) =
        state::built().filter(|_| probe::passed() && !choices::want_native(native()))
        && let Some(Ok(bytes)) = tensors::guarded(|| state.engine.available_bytes(card as usize))
    {
        *largest_bytes = (*largest_bytes).max(bytes as usize);
    }
}

unsafe extern "C-unwind" fn statistics(out: *mut i64, this: This, card: i8) -> *mut i64 {
    // SAFETY: the caller's arguments, of which the native method has checked the card.
    unsafe {
        (native().stats)(out, this, card);
        if let (Some(state), Some(layout)) = (state::built(), probe::layout())
            && !BYPASS.get()
            && !process::is_fork()
        {
            let words = std::slice::from_raw_parts_mut(out, layout.words());
            stats::add_pooled(state, card as usize, layout, words);
        }
    }
    out
}

unsafe extern "C-unwind" fn reset_peaks(this: This, card: i8) {
    // SAFETY: the caller's arguments.
    unsafe { (native().reset_peaks)(this, card) };
    stats::reset_peaks(card as usize);
}

unsafe extern "C-unwind" fn reset_sums(this: This, card: i8) {
    // SAFETY: the caller's arguments.
    unsafe { (native().reset_sums)(this, card) };
    stats::reset_sums(card as usize);
}

unsafe extern "C-unwind" fn set_fraction(this: This, fraction: f64, card: i8) {
    // SAFETY: the caller's arguments.
    unsafe { (native().set_fraction)(this, fraction, card) };
    tensors::set_fraction(card as usize, fraction);
}

unsafe extern "C-unwind" fn begin_pool(this: This, card: i8, pool: PoolId, filter: Word) {
    // SAFETY: the caller's arguments.
    unsafe { (native().begin_pool)(this, card, pool, filter) };
    private::begin(card as usize, pool);
}

unsafe extern "C-unwind" fn end_pool(this: This, card: i8, pool: PoolId) {
    private::end(card as usize, pool);
    // SAFETY: the caller's arguments.
    unsafe { (native().end_pool)(this, card, pool) }
}

unsafe extern "C-unwind" fn release_pool(this: This, card: i8, pool: PoolId) {
    // SAFETY: the caller's arguments, which both methods check in the same way.
    unsafe {
        if (native().pool_users)(this, card, pool) <= 1 {
            private::release(card as usize, pool);
        }
        (native().release_pool)(this, card, pool);
    }
    stats::doubt_reserved(card as usize);
}

#[allow(clippy::too_many_arguments)]
#[rustfmt::skip]
unsafe extern "C-unwind" fn record_history(
    this: This, on: bool, a: Word, b: Word, c: Word, d: Word, e: Word, f: Word, g: Word, h: Word,
) {
    // SAFETY: the caller's arguments.
    unsafe { (native().record_history)(this, on, a, b, c, d, e, f, g, h) };
    Reason::History.set(on);
}

unsafe extern "C-unwind" fn attach_tracker(this: This, tracker: Word) {
    Reason::Tracker.set(true);
    // SAFETY: the caller's arguments.
    unsafe { (native().attach_tracker)(this, tracker) }
}

/// A block is pooled only if it is older than the history, in which it then has no entry to annotate.
unsafe extern "C-unwind" fn annotate(this: This, address: u64, text: *const CppString) {
    if let Some(annotate) = native()
        .annotate
        .filter(|_| tensors::find(address).is_none())
    {
        // SAFETY: the caller's arguments.
        unsafe { annotate(this, address, text) }
    }
}

unsafe extern "C-unwind" fn stream_info(
    out: *mut StreamInfo,
    this: This,
    at: u64,
) -> *mut StreamInfo {
    let native = native();
    let Some((block, stream)) = tensors::find(at) else {
        // SAFETY: the caller's arguments.
        return native
            .stream_info
            .map_or(out, |info| unsafe { info(out, this, at) });
    };
    // SAFETY: the probe has shown this to be the layout of what `out` has room for.
    unsafe {
        out.write(StreamInfo {
            stream: (native.c10.external_stream)(tensors::handle_of(stream) as _, block.card as i8),
            capture: 0,
            in_private_pool: 0,
            padding: [0; 7],
            is_some: 1,
        });
    }
    out
}
