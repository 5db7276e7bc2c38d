//! A set of objects' ids. Python's own stalls other threads as it grows to millions, and as it goes.

use foldhash::HashMap;
use pyo3::prelude::*;

/// Objects are aligned to at least this.
const ALIGNMENT: usize = 8;
const WORD_BITS: usize = u64::BITS as usize;
const WORDS_IN_A_CHUNK: usize = 128;

/// One bit for each address, in chunks, since objects lie close together.
#[derive(Default)]
#[pyclass(module = "ebbtide._native")]
pub struct IdSet {
    chunks: HashMap<usize, Box<[u64; WORDS_IN_A_CHUNK]>>,
}

/// The chunk, the word in that, and the bit.
fn locate(id: usize) -> (usize, usize, u64) {
    let (word, bit) = (id / ALIGNMENT / WORD_BITS, id / ALIGNMENT % WORD_BITS);
    (word / WORDS_IN_A_CHUNK, word % WORDS_IN_A_CHUNK, 1 << bit)
}

#[pymethods]
impl IdSet {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn __contains__(&self, id: usize) -> bool {
        let (chunk, word, bit) = locate(id);
        self.chunks
            .get(&chunk)
            .is_some_and(|it| it[word] & bit != 0)
    }

    #[pyo3(signature = (id, /))]
    fn add(&mut self, id: usize) {
        let (chunk, word, bit) = locate(id);
        let empty = || Box::new([0; WORDS_IN_A_CHUNK]);
        self.chunks.entry(chunk).or_insert_with(empty)[word] |= bit;
    }
}
