//! The blocks inside PyTorch's cache. Its allocator tells its profiler of each one through a function
//! in another of its libraries, so a preloaded library can listen. That costs far less than its
//! memory history, and leaves the history to the user. The name spells out the signature, so a
//! version that changes it simply goes unheard.

mod blocks;

use std::ffi::{CStr, CString, c_int, c_void};
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use ebbtide_cuda::Stream;
use ebbtide_manager::{SpinLock, process};
use ebbtide_sites::SiteId;

use self::blocks::{Blocks, Inner};
use crate::journal::{self, Birth};
use crate::{census, resolve, state};

/// How the ledger names it.
pub const LIBRARY: &str = "PyTorch";

const NAME: &CStr = c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE";
/// `c10::DeviceType::CUDA`.
const CUDA: i8 = 1;

/// `c10::Device`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Device {
    kind: i8,
    index: i8,
}

type Report = unsafe extern "C-unwind" fn(u64, i64, usize, usize, Device);

static BLOCKS: SpinLock<Blocks> = SpinLock::new(Blocks::new());
static HEARD: AtomicBool = AtomicBool::new(false);

/// Whether a block that no stream orders is a piece of the cache, whose contents we know.
pub fn is_segment(site: SiteId) -> bool {
    HEARD.load(Ordering::Relaxed) && ebbtide_sites::is_allocator_of(site, LIBRARY)
}

/// The live blocks on a card, by address.
pub fn blocks(card: usize) -> Vec<(u64, Inner)> {
    BLOCKS.lock().on(card as u32)
}

/// `c10::reportMemoryUsageToProfiler`. A negative size is a free.
///
/// # Safety
/// As for PyTorch's own, which may throw.
#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
pub unsafe extern "C-unwind" fn report(
    address: u64,
    bytes: i64,
    live: usize,
    held: usize,
    device: Device,
) {
    if device.kind == CUDA && process::is_running() {
        let _ = catch_unwind(|| note(address, bytes, device.index as usize));
    }
    if let Some(real) = real() {
        // SAFETY: these are its caller's arguments.
        unsafe { real(address, bytes, live, held, device) }
    }
}

#[inline]
fn note(address: u64, bytes: i64, card: usize) {
    if !(HEARD.load(Ordering::Relaxed) || first_block(address, bytes, card)) {
        return;
    }
    if bytes <= 0 {
        BLOCKS.lock().remove(address);
        return journal::freeing(address, Stream::LEGACY);
    }
    let (bytes, site) = (bytes as u64, ebbtide_sites::in_pytorchs_cache(bytes as u64));
    let block = Inner {
        bytes,
        site,
        card: card as u32,
    };
    BLOCKS.lock().insert(address, block);
    if journal::wants_births()
        && let Some(state) = state::built()
    {
        journal::allocated(state, Birth::on(card, address, bytes, Stream::LEGACY, site));
    }
}

/// Says whether it is the caching allocator that speaks: another's blocks are counted already.
#[cold]
fn first_block(address: u64, bytes: i64, card: usize) -> bool {
    let Some(state) = state::built().filter(|state| state.hooked && bytes > 0) else {
        return false;
    };
    let ordered = state
        .engine
        .block_at(address)
        .is_some_and(|block| block.ordered)
        || state
            .direct
            .get(address)
            .is_some_and(|entry| entry.context().is_none());
    if !ordered && !HEARD.swap(true, Ordering::Relaxed) && journal::is_recording() {
        // Until now its segments were recorded as blocks.
        census::each_block(state, card)
            .into_iter()
            .filter(|block| block.plain && is_segment(block.site))
            .for_each(|block| journal::freeing(block.name, Stream::LEGACY));
    }
    !ordered
}

#[inline]
fn real() -> Option<Report> {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    let mut address = REAL.load(Ordering::Relaxed);
    if address.is_null() {
        address = find_real();
        REAL.store(address, Ordering::Relaxed);
    }
    // SAFETY: the symbol's name gives its type.
    unsafe { std::mem::transmute::<*mut c_void, Option<Report>>(address) }
}

/// Python loads PyTorch's libraries privately, out of `RTLD_NEXT`'s reach, and under any file name.
#[cold]
fn find_real() -> *mut c_void {
    unsafe extern "C" fn list(
        info: *mut libc::dl_phdr_info,
        _: usize,
        names: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid entry, and the vector below.
        unsafe {
            if !(*info).dlpi_name.is_null() {
                (*names.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into());
            }
        }
        0
    }
    let mut names: Vec<CString> = Vec::new();
    // SAFETY: the names are C strings, and the library that has the symbol is kept open.
    unsafe {
        libc::dl_iterate_phdr(Some(list), (&raw mut names).cast());
        let found = names.iter().find_map(|name| {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let address =
                (!handle.is_null()).then(|| resolve::real_dlsym()(handle, NAME.as_ptr()))?;
            let is_real = !address.is_null() && address != report as *mut c_void;
            if !is_real {
                libc::dlclose(handle);
            }
            is_real.then_some(address)
        });
        libc::dlerror();
        found.unwrap_or(std::ptr::null_mut())
    }
}
