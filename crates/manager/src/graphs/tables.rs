//! Tables of pointers in GPU memory, as batched and fused kernels take them. A graph that points into a
//! table reaches what the table points into, so an executable graph's small inputs are read as it
//! first points into each. A program may update the graph at each step, so none is read again.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use ebbtide_cuda::OwnedStream;
use ebbtide_os::process;
use foldhash::{HashMap, HashSet};

use super::Inputs;
use crate::contexts::{Contexts, Deadline};
use crate::launch_gate::LaunchGate;
use crate::sync::Mutex;

/// A block of this size or more is taken to be data.
pub const TABLE_BYTES: u64 = 1 << 20;
/// A copy may queue up behind a kernel that spins until the caller goes on.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The blocks that have been read for one executable graph, by address.
#[derive(Default)]
pub(super) struct Tables(Mutex<HashMap<u64, Table>>);

#[derive(Clone)]
struct Table {
    /// Tells it from a later block at the same address.
    buffer_id: u64,
    /// The pooled addresses in it.
    addresses: Arc<[u64]>,
}

/// One reading, of one graph's inputs.
struct Reading<'a> {
    contexts: &'a Contexts,
    gate: &'a LaunchGate,
    deadline: Deadline,
    /// By card.
    streams: HashMap<usize, OwnedStream>,
}

impl Tables {
    /// Adds to each of `all` what its tables point into. A copy has no timeout, so another thread makes them.
    pub fn follow(
        self: Arc<Self>,
        contexts: &Arc<Contexts>,
        gate: &'static LaunchGate,
        mut all: Vec<Arc<Inputs>>,
    ) {
        all.retain(|inputs| !self.extend(inputs, None));
        if all.is_empty() {
            return;
        }
        let read = move |contexts: &Contexts| {
            let mut deadline = Deadline::after(TIMEOUT);
            let _guard = loop {
                match contexts.use_guard_beside_captures() {
                    Some(guard) => break guard,
                    None if deadline.pause(contexts) => {}
                    None => return false,
                }
            };
            let read_all = || {
                // Only a relaxed thread may wait for its own stream while another captures.
                let _relaxed = contexts.driver().relax().ok()?;
                let mut reading = Reading {
                    contexts,
                    gate,
                    deadline,
                    streams: HashMap::default(),
                };
                (all.iter()).for_each(|inputs| _ = self.extend(inputs, Some(&mut reading)));
                Some(())
            };
            process::in_background(read_all).is_some()
        };
        contexts.on_another_thread(c"ebbtide-tables", Deadline::after(TIMEOUT), read);
    }

    /// Adds what the tables lead to, through further tables too. Says whether none is left unread.
    fn extend(&self, inputs: &Inputs, mut reading: Option<&mut Reading<'_>>) -> bool {
        let (mut seen, mut is_whole) = (HashSet::default(), true);
        loop {
            let unseen = Vec::from_iter(inputs.tables.lock().difference(&seen).copied());
            if unseen.is_empty() {
                return is_whole;
            }
            for at in unseen {
                seen.insert(at);
                let heap = inputs.cards.heap_at(at).ok();
                let Some(buffer_id) = heap.and_then(|(heap, offset)| heap.buffer_id(offset)) else {
                    continue;
                };
                let known =
                    (self.0.lock().get(&at).cloned()).filter(|it| it.buffer_id == buffer_id);
                let read = || Some(reading.as_mut()?.read(inputs, at)?.into());
                let Some(addresses) = known.map(|it| it.addresses).or_else(read) else {
                    is_whole = false;
                    continue;
                };
                addresses.iter().for_each(|&it| inputs.add(it));
                self.0.lock().insert(
                    at,
                    Table {
                        buffer_id,
                        addresses,
                    },
                );
            }
        }
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        for (card, stream) in self.streams.drain() {
            let _entered = (self.contexts.any_on(card)).map(|it| self.contexts.driver().enter(it));
            drop(stream);
        }
    }
}

impl Reading<'_> {
    /// The pooled addresses in the block at `table`.
    fn read(&mut self, inputs: &Inputs, table: u64) -> Option<Vec<u64>> {
        let has_time = process::is_running() && !self.deadline.remaining().is_zero();
        let (heap, offset) = inputs.cards.heap_at(table).ok().filter(|_| has_time)?;
        let (driver, card) = (self.contexts.driver(), heap.card());
        let _entered = driver.enter(self.contexts.any_on(card)?).ok()?;
        let stream = match self.streams.entry(card) {
            Entry::Occupied(known) => known.get().get(),
            Entry::Vacant(new) => new.insert(OwnedStream::new(driver).ok()?).get(),
        };
        let contents = heap.with_graph_input(offset, inputs.id, |bytes| {
            let mut contents = (bytes < TABLE_BYTES).then(|| vec![0; bytes as usize])?;
            let _pass = self.gate.pass();
            // SAFETY: the block stays mapped for as long as this closure and the pass last.
            unsafe { driver.download(&mut contents, table, stream) }.ok()?;
            Some(contents)
        })??;
        let words = contents
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_ne_bytes);
        Some(
            words
                .filter(|&it| inputs.cards.heap_at(it).is_ok())
                .collect(),
        )
    }
}
