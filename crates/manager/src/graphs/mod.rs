//! The pooled blocks that each CUDA graph points into. They are noted as it is captured or built, and pass
//! to its clones, its parents and its executable graphs. Those of the frameworks stay mapped, even if
//! they are freed, until the last of these is destroyed.

mod tables;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::{HashMap, HashSet};

pub use self::tables::TABLE_BYTES;
use self::tables::Tables;
use crate::card::Cards;
use crate::contexts::Contexts;
use crate::launch_gate::LaunchGate;
use crate::options::Options;
use crate::streams::{GraphId, Heap};
use crate::sync::Mutex;
use crate::sync::thread::{self, ThreadId};

/// The driver's handle of a graph or of an executable graph.
type Handle = usize;

/// What one node points into, or all the work that was captured into one graph.
struct Inputs {
    cards: Arc<Cards>,
    id: GraphId,
    /// The address of each block. A block may have been freed since.
    blocks: Mutex<HashSet<u64>>,
    /// Those of them that may be tables of pointers.
    tables: Mutex<HashSet<u64>>,
}

#[derive(Default)]
struct Graph {
    /// Its nodes and child graphs, whose entries in [`State::owners`] go when it does.
    parts: Vec<Handle>,
    /// Those of the work that was captured into it.
    own: Option<Arc<Inputs>>,
    /// Those that queued that work, as autograd's do in a backward pass.
    threads: HashSet<ThreadId>,
    /// The others, by their node. A copy has its original's own under that graph's handle.
    included: HashMap<Handle, Vec<Arc<Inputs>>>,
    /// Only an executable graph has any.
    tables: Arc<Tables>,
}

#[derive(Default)]
struct State {
    graphs: HashMap<Handle, Graph>,
    /// The graphs that a capture has made and not yet handed to the program. If the capture fails,
    /// the driver destroys them unseen.
    unfinished: HashSet<Handle>,
    /// The graph that owns each node, each body of a conditional node, and each child that was moved.
    owners: HashMap<Handle, Handle>,
}

/// Follows the program's graphs.
pub struct Graphs {
    cards: Arc<Cards>,
    contexts: Arc<Contexts>,
    /// There is none without hooks, and then nobody tells of graphs either.
    gate: Option<&'static LaunchGate>,
    state: Mutex<State>,
    next_id: AtomicU64,
}

impl Inputs {
    fn add(&self, address: u64) {
        if let Ok((heap, offset)) = self.cards.heap_at(address)
            && let Some((block, is_kept)) = heap.add_to_graph(offset, self.id)
        {
            let start = address - offset + block.offset;
            self.blocks.lock().insert(start);
            if is_kept && block.bytes < TABLE_BYTES {
                self.tables.lock().insert(start);
            }
        }
    }
}

impl Drop for Inputs {
    fn drop(&mut self) {
        for &address in self.blocks.lock().iter() {
            if let Ok((heap, offset)) = self.cards.heap_at(address) {
                heap.remove_from_graph(offset, self.id);
            }
        }
        self.cards.heaps().for_each(|heap| heap.end_graph(self.id));
    }
}

impl State {
    fn owner(&self, graph: Handle) -> Handle {
        self.owners.get(&graph).copied().unwrap_or(graph)
    }

    fn inputs_of(&self, graph: Handle) -> impl Iterator<Item = &Arc<Inputs>> {
        let graph = self.graphs.get(&self.owner(graph)).into_iter();
        graph.flat_map(|it| it.own.iter().chain(it.included.values().flatten()))
    }

    fn forget(&mut self, graph: Handle) {
        for part in self
            .graphs
            .remove(&graph)
            .into_iter()
            .flat_map(|it| it.parts)
        {
            // The handle of a node that was destroyed may have gone to another graph.
            if self.owners.get(&part) == Some(&graph) {
                self.owners.remove(&part);
            }
        }
        self.unfinished.remove(&graph);
        self.owners.remove(&graph);
    }

    fn add_part(&mut self, part: Handle, graph: Handle) {
        let graph = self.owner(graph);
        if self.owners.insert(part, graph) != Some(graph) {
            self.graphs.entry(graph).or_default().parts.push(part);
        }
    }
}

impl Graphs {
    pub(crate) fn new(contexts: Arc<Contexts>, cards: Arc<Cards>, options: &Options) -> Self {
        Self {
            cards,
            contexts,
            gate: options.launch_gate,
            state: Mutex::default(),
            next_id: AtomicU64::new(0),
        }
    }

    fn new_inputs(&self) -> Arc<Inputs> {
        Arc::new(Inputs {
            cards: self.cards.clone(),
            id: self.next_id.fetch_add(1, Ordering::Relaxed),
            blocks: Mutex::default(),
            tables: Mutex::default(),
        })
    }

    /// Whether the pool has served any framework whose freed blocks graphs keep.
    pub fn may_keep_blocks(&self) -> bool {
        self.cards.heaps().any(Heap::has_had_keepers)
    }

    /// The program has an empty `graph` of its own.
    pub fn create(&self, graph: Handle) {
        let mut state = self.state.lock();
        state.forget(graph);
        state.graphs.insert(graph, Graph::default());
    }

    /// Work has been captured into `graph`. `words` shows its visitor whatever in that may be an address.
    pub fn capture(&self, graph: Handle, words: impl FnOnce(&mut dyn FnMut(u64))) {
        let mut state = self.state.lock();
        let graph = state.owner(graph);
        if !state.graphs.contains_key(&graph) {
            state.unfinished.insert(graph);
        }
        let Graph { own, threads, .. } = state.graphs.entry(graph).or_default();
        threads.insert(thread::current().id());
        let inputs = own.get_or_insert_with(|| self.new_inputs()).clone();
        drop(state);
        words(&mut |word| inputs.add(word));
    }

    /// These `nodes` are in `graph`.
    pub fn add_nodes(&self, graph: Handle, nodes: impl IntoIterator<Item = Handle>) {
        let mut state = self.state.lock();
        nodes
            .into_iter()
            .for_each(|node| state.add_part(node, graph));
    }

    /// A node has new parameters, in an executable graph or else in its own.
    pub fn set_node(
        &self,
        executable: Option<Handle>,
        node: Handle,
        words: impl FnOnce(&mut dyn FnMut(u64)),
    ) {
        let inputs = self.new_inputs();
        words(&mut |word| inputs.add(word));
        self.include(executable, node, vec![inputs]);
    }

    /// The same for a node that now does what the graph `child` does.
    pub fn set_child(&self, executable: Option<Handle>, node: Handle, child: Handle) {
        let inputs = self.state.lock().inputs_of(child).cloned().collect();
        self.include(executable, node, inputs);
    }

    fn include(&self, executable: Option<Handle>, node: Handle, inputs: Vec<Arc<Inputs>>) {
        let mut state = self.state.lock();
        let graph = executable.or_else(|| state.owners.get(&node).copied());
        let Some(graph) = graph.and_then(|it| state.graphs.get_mut(&it)) else {
            return;
        };
        graph.included.insert(node, inputs.clone());
        let tables = graph.tables.clone();
        drop(state);
        if executable.is_some() {
            self.follow(tables, inputs);
        }
    }

    fn follow(&self, tables: Arc<Tables>, inputs: Vec<Arc<Inputs>>) {
        (self.gate).inspect(|gate| tables.follow(&self.contexts, gate, inputs));
    }

    /// Shows `visit` the address of each block that a graph points into, perhaps several times.
    pub fn each_block(&self, graph: Handle, mut visit: impl FnMut(u64)) {
        for inputs in self.state.lock().inputs_of(graph) {
            inputs.blocks.lock().iter().copied().for_each(&mut visit);
        }
    }

    /// Counts a block among the inputs of each graph that this thread helps to capture. Other threads go
    /// on with work of their own, which must reuse what it frees.
    pub fn add_to_captures(&self, address: u64) {
        let (has_begun_one, here) = (self.contexts.is_capturing_here(), thread::current().id());
        let state = self.state.lock();
        let is_helped = |graph: &&Graph| has_begun_one || graph.threads.contains(&here);
        let own = |graph| state.graphs.get(graph).filter(is_helped)?.own.as_ref();
        (state.unfinished.iter().filter_map(own)).for_each(|inputs| inputs.add(address));
    }

    /// A capture has ended, and has handed `graph` to the program.
    pub fn finish(&self, graph: Handle) {
        self.state.lock().unfinished.remove(&graph);
    }

    /// No capture is under way, so those that have not finished have failed.
    pub fn forget_unfinished(&self) {
        let mut state = self.state.lock();
        for graph in std::mem::take(&mut state.unfinished) {
            state.forget(graph);
        }
    }

    /// The new `executable` does what `graph` does.
    pub fn instantiate(&self, graph: Handle, executable: Handle) {
        self.destroy(executable);
        self.update(graph, executable);
    }

    /// `executable` now does what `graph` does.
    pub fn update(&self, graph: Handle, executable: Handle) {
        let tables = (self.state.lock().graphs.get(&executable)).map(|it| it.tables.clone());
        let tables = tables.unwrap_or_default();
        self.copy(graph, executable);
        let mut state = self.state.lock();
        state.graphs.entry(executable).or_default().tables = tables.clone();
        let inputs = state.inputs_of(executable).cloned().collect();
        drop(state);
        self.follow(tables, inputs);
    }

    /// `copy` now does what `graph` does, as its clone or its executable graph.
    pub fn copy(&self, graph: Handle, copy: Handle) {
        let mut state = self.state.lock();
        let original = state.graphs.get(&state.owner(graph));
        let mut included = original.map(|it| it.included.clone()).unwrap_or_default();
        included.extend(original.and_then(|it| Some((graph, vec![it.own.clone()?]))));
        state.forget(copy);
        state.graphs.entry(copy).or_default().included = included;
    }

    /// `graph` is a part of `parent` from now on, and ends with it.
    pub fn give_to(&self, graph: Handle, parent: Handle) {
        let mut state = self.state.lock();
        state.forget(graph);
        state.add_part(graph, parent);
    }

    /// The program is about to destroy a graph or an executable graph.
    pub fn destroy(&self, graph: Handle) {
        self.state.lock().forget(graph);
    }
}
