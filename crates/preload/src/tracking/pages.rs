//! The pages that the program creates itself. Such memory lasts until its handle is released and it
//! is mapped nowhere, in either order.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use ebbtide_manager::Card;
use ebbtide_sites::SiteId;
use parking_lot::Mutex;

use super::{Found, Source, events, scan};

/// It counts towards its card until the last reference is dropped.
pub struct Page {
    card: &'static Card,
    bytes: u64,
    site: AtomicU32,
    /// What a recording calls it, since it has no address of its own.
    pub name: u64,
}

impl Page {
    pub fn new(card: &'static Card, bytes: u64, site: SiteId) -> Arc<Self> {
        /// Above every address.
        static NEXT_NAME: AtomicU64 = AtomicU64::new(1 << 60);
        card.meter().add_forwarded(bytes);
        Arc::new(Self {
            card,
            bytes,
            site: site.into(),
            name: NEXT_NAME.fetch_add(1, Ordering::Relaxed),
        })
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        events::freed(self.name);
        self.card.meter().remove_forwarded(self.bytes);
    }
}

#[derive(Default)]
struct Tables {
    /// An entry for each reference to the handle.
    handles: BTreeMap<u64, Vec<Arc<Page>>>,
    mappings: BTreeMap<u64, Arc<Page>>,
}

#[derive(Default)]
pub struct Pages(Mutex<Tables>);

impl Pages {
    /// The pages on a card, each once.
    pub fn on(&self, card: usize) -> Vec<Found> {
        let mut found = Vec::new();
        let mut note = |address, page: &Page| {
            found.extend((page.card.device().index() == card).then(|| Found {
                name: page.name,
                address,
                bytes: page.bytes,
                site: page.site.load(Ordering::Relaxed),
                synchronous: true,
                source: Source::Driver,
            }));
        };
        let unmapped = |_, pages: &mut Vec<Arc<Page>>| pages.iter().for_each(|it| note(0, it));
        scan(&self.0, |it| &mut it.handles, unmapped);
        scan(&self.0, |it| &mut it.mappings, |at, page| note(at, page));
        let by_name: HashMap<_, _> = found.into_iter().map(|page| (page.name, page)).collect();
        by_name.into_values().collect()
    }

    pub fn mapped_at(&self, address: u64) -> Option<Arc<Page>> {
        let tables = self.0.lock();
        let (start, page) = tables.mappings.range(..=address).next_back()?;
        (address - start < page.bytes).then(|| page.clone())
    }

    pub fn add_handle(&self, handle: u64, page: Arc<Page>) {
        self.0.lock().handles.entry(handle).or_default().push(page);
    }

    pub fn take_handle(&self, handle: u64) -> Option<Arc<Page>> {
        let handles = &mut self.0.lock().handles;
        let mut references = handles.remove(&handle)?;
        let page = references.pop();
        handles.extend((!references.is_empty()).then_some((handle, references)));
        page
    }

    pub fn map(&self, address: u64, handle: u64) {
        let tables = &mut *self.0.lock();
        let page = (tables.handles.get(&handle)).and_then(|references| references.first());
        tables.mappings.extend(page.map(|it| (address, it.clone())));
    }

    pub fn take_mappings(&self, address: u64, bytes: u64) -> Vec<(u64, Arc<Page>)> {
        let mappings = &mut self.0.lock().mappings;
        let within = mappings.range(address..address.saturating_add(bytes));
        let starts: Vec<u64> = within.map(|(&start, _)| start).collect();
        starts
            .iter()
            .filter_map(|it| mappings.remove_entry(it))
            .collect()
    }

    pub fn add_mappings(&self, mappings: Vec<(u64, Arc<Page>)>) {
        self.0.lock().mappings.extend(mappings);
    }

    /// Counts a page that was mapped before the hooks came, if it `is_there` still, and returns its name.
    pub fn adopt(
        &self,
        card: &'static Card,
        address: u64,
        bytes: u64,
        site: SiteId,
        is_there: impl Fn() -> bool,
    ) -> Option<u64> {
        let mappings = &mut self.0.lock().mappings;
        let is_new = !mappings.contains_key(&address) && is_there();
        is_new.then(|| {
            (mappings
                .entry(address)
                .or_insert(Page::new(card, bytes, site)))
            .name
        })
    }

    /// `rename` gets each mapped page's address, size and site, and returns its new site.
    pub fn rename(&self, rename: impl Fn(u64, u64, SiteId) -> SiteId) {
        let visit = |address, page: &mut Arc<Page>| {
            let site = rename(address, page.bytes, page.site.load(Ordering::Relaxed));
            page.site.store(site, Ordering::Relaxed);
        };
        scan(&self.0, |it| &mut it.mappings, visit);
    }
}
