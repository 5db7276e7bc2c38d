//! The contexts that we know of. We hold no reference to any: each is forgotten when it ends.

use std::sync::atomic::{AtomicU64, Ordering};

use ebbtide_cuda::sys::CUdevice;
use ebbtide_cuda::{Context, Driver};
use foldhash::HashMap;

use crate::Error;
use crate::sync::Mutex;

struct Known {
    device: CUdevice,
    id: Option<u64>,
    /// Whether it has had a stream that synchronises with its legacy stream.
    has_blocking_streams: bool,
}

#[derive(Default)]
pub(crate) struct Contexts {
    known: Mutex<HashMap<Context, Known>>,
    ended: AtomicU64,
}

impl Contexts {
    /// Remembers a live context, and returns its card.
    pub fn note(&self, driver: &Driver, context: Context) -> Result<CUdevice, Error> {
        if let Some(known) = self.known.lock().get(&context) {
            return Ok(known.device);
        }
        let known = Known {
            device: driver.device_of(context)?,
            id: driver.context_id(context).ok(),
            has_blocking_streams: false,
        };
        Ok(self.known.lock().entry(context).or_insert(known).device)
    }

    pub fn forget(&self, context: Context) {
        self.known.lock().remove(&context);
        self.ended.fetch_add(1, Ordering::Relaxed);
    }

    #[inline]
    pub fn ended(&self) -> u64 {
        self.ended.load(Ordering::Relaxed)
    }

    /// The live contexts that are on one of `devices`, or among `others`.
    pub fn reaching(&self, devices: &[CUdevice], others: &[Context]) -> Vec<Context> {
        let known = self.known.lock();
        let reaching = known
            .iter()
            .filter(|(context, known)| devices.contains(&known.device) || others.contains(context));
        reaching.map(|(&context, _)| context).collect()
    }

    /// The live contexts on one card.
    pub fn on(&self, device: CUdevice) -> Vec<Context> {
        self.reaching(&[device], &[])
    }

    pub fn any_on(&self, device: CUdevice) -> bool {
        !self.on(device).is_empty()
    }

    pub fn has_blocking_streams(&self, context: Context) -> bool {
        self.known
            .lock()
            .get(&context)
            .is_some_and(|known| known.has_blocking_streams)
    }

    /// Says whether this is news.
    pub fn note_blocking_stream(&self, context: Context) -> bool {
        self.known
            .lock()
            .get_mut(&context)
            .is_some_and(|known| !std::mem::replace(&mut known.has_blocking_streams, true))
    }

    /// The contexts that were reset since they were noted. Without hooks, nobody tells us.
    pub fn ended_unseen(&self, driver: &Driver) -> Vec<Context> {
        let ids: Vec<_> = self
            .known
            .lock()
            .iter()
            .filter_map(|(&context, known)| Some((context, known.id?)))
            .collect();
        let ended = |&(context, id): &(Context, u64)| match driver.context_id(context) {
            Ok(now) => now != id,
            Err(error) => error.is_context_gone(),
        };
        ids.into_iter()
            .filter(ended)
            .map(|(context, _)| context)
            .collect()
    }
}
