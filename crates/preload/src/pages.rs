//! Counts the pages that the program creates itself. Such memory lasts until its handle is released
//! and it is mapped nowhere, in either order.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ebbtide_cuda::Stream;
use ebbtide_cuda::sys::{self, CUmemAllocationProp, CUresult};
use ebbtide_manager::Engine;
use ebbtide_sites::SiteId;
use parking_lot::Mutex;

use crate::alloc;
use crate::census::{Found, Source};
use crate::hooks::Call;
use crate::journal::{self, Birth};
use crate::room::{self, Asked};

struct Counted {
    engine: &'static Engine,
    card: usize,
    bytes: u64,
    site: SiteId,
    /// What a recording calls it, since it has no address of its own.
    name: u64,
}

/// Above every address.
static NEXT_NAME: AtomicU64 = AtomicU64::new(1 << 60);

impl Drop for Counted {
    fn drop(&mut self) {
        journal::freeing(self.name, Stream::LEGACY);
        self.engine.remove_forwarded(self.card, self.bytes);
    }
}

#[derive(Default)]
struct Tables {
    /// An entry for each reference to the handle.
    handles: HashMap<u64, Vec<Arc<Counted>>>,
    mappings: BTreeMap<u64, Arc<Counted>>,
}

/// Entries leave before the driver's call and come back if it fails, because another thread may be
/// given the same handle or address before it returns.
#[derive(Default)]
pub struct Pages(Mutex<Tables>);

impl Pages {
    /// The pages on a card, each once.
    pub fn on(&self, card: usize) -> Vec<Found> {
        let tables = self.0.lock();
        let unmapped = tables.handles.values().flatten().map(|page| (0, page));
        let mapped = tables
            .mappings
            .iter()
            .map(|(&address, page)| (address, page));
        let found = unmapped
            .chain(mapped)
            .filter(|(_, page)| page.card == card)
            .map(|(address, page)| {
                let Counted {
                    name, bytes, site, ..
                } = **page;
                (
                    name,
                    Found {
                        name,
                        address,
                        bytes,
                        site,
                        plain: true,
                        source: Source::Driver,
                    },
                )
            });
        found.collect::<HashMap<_, _>>().into_values().collect()
    }

    fn mapped_at(&self, address: u64) -> Option<Arc<Counted>> {
        let tables = self.0.lock();
        let (start, page) = tables.mappings.range(..=address).next_back()?;
        (address - start < page.bytes).then(|| page.clone())
    }

    fn add_handle(&self, handle: u64, page: Option<Arc<Counted>>) {
        if let Some(page) = page {
            self.0.lock().handles.entry(handle).or_default().push(page);
        }
    }
}

/// # Safety
/// The arguments must be those of the call, here and below.
pub unsafe fn create(
    call: &Call<impl Fn() -> CUresult>,
    out: *mut u64,
    bytes: usize,
    properties: *const CUmemAllocationProp,
) -> CUresult {
    let (engine, bytes) = (&*call.state.engine, bytes as u64);
    // SAFETY: the caller's promise.
    let card = unsafe { properties.as_ref() }.and_then(|properties| properties.location.card());
    let site = ebbtide_sites::here();
    let count = |card| {
        let name = NEXT_NAME.fetch_add(1, Ordering::Relaxed);
        let page = engine.add_forwarded(card, bytes).ok().map(|()| {
            Arc::new(Counted {
                engine,
                card,
                bytes,
                site,
                name,
            })
        });
        // SAFETY: the driver has just written through it.
        call.state.pages.add_handle(unsafe { *out }, page);
        Birth::on(card, name, bytes, Stream::LEGACY, site)
    };
    let asked = Asked::exactly(bytes, site);
    room::counted(call, asked, card, count, alloc::note_plain)
}

pub unsafe fn retain(call: &Call<impl Fn() -> CUresult>, out: *mut u64, address: u64) -> CUresult {
    let (result, pages) = (call.forward(), &call.state.pages);
    if result == sys::CUDA_SUCCESS {
        // SAFETY: the driver has just written through it.
        pages.add_handle(unsafe { *out }, pages.mapped_at(address));
    }
    result
}

pub fn release(call: &Call<impl Fn() -> CUresult>, handle: u64) -> CUresult {
    let pages = &call.state.pages;
    let page = {
        let handles = &mut pages.0.lock().handles;
        let mut references = handles.remove(&handle).unwrap_or_default();
        let page = references.pop();
        handles.extend((!references.is_empty()).then_some((handle, references)));
        page
    };
    let result = call.forward();
    pages.add_handle(handle, page.filter(|_| result != sys::CUDA_SUCCESS));
    result
}

pub fn map(call: &Call<impl Fn() -> CUresult>, address: u64, handle: u64) -> CUresult {
    let result = room::unseen(call);
    let tables = &mut *call.state.pages.0.lock();
    if let Some(page) = tables
        .handles
        .get(&handle)
        .and_then(|references| references.first())
        .filter(|_| result == sys::CUDA_SUCCESS)
    {
        tables.mappings.insert(address, page.clone());
    }
    result
}

pub fn unmap(call: &Call<impl Fn() -> CUresult>, address: u64, bytes: usize) -> CUresult {
    let pages = &call.state.pages;
    let unmapped: Vec<_> = {
        let mappings = &mut pages.0.lock().mappings;
        let starts: Vec<u64> = mappings
            .range(address..address.saturating_add(bytes as u64))
            .map(|(&start, _)| start)
            .collect();
        starts
            .iter()
            .filter_map(|start| mappings.remove_entry(start))
            .collect()
    };
    let result = call.forward();
    if result != sys::CUDA_SUCCESS {
        pages.0.lock().mappings.extend(unmapped);
    }
    result
}
