//! `ebbtide._native`: a thin layer over `libebbtide.so`, which holds all the state.
//! `python/ebbtide/_native.pyi` documents it.

mod blocks;
mod callbacks;
mod cupy;
mod heap;
mod id_set;
mod library;
mod streaming;

ebbtide_os::load_unwinder_lazily!();

#[pyo3::pymodule]
mod _native {
    use std::collections::BTreeMap;

    use ebbtide_bridge::Command;
    use ebbtide_ledger::account::{Account, CardAccount, Failure};
    use ebbtide_settings::{Bytes, Settings, Size};
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::blocks::{Block, allocate};
    #[pymodule_export]
    use super::callbacks::{reclaim_on_this_thread, set_helper, when_idle};
    #[pymodule_export]
    use super::cupy::CupyAllocator;
    #[pymodule_export]
    use super::heap::HeapScan;
    #[pymodule_export]
    use super::id_set::IdSet;
    #[pymodule_export]
    use super::library::{Error, NoDriver, OutOfMemory, OverCap, open};
    use super::library::{ask, ask_json, timeout, valid};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::streaming::register(module)
    }

    #[pyfunction]
    fn settings(py: Python<'_>) -> PyResult<(bool, bool, String, f64)> {
        let (found, preloaded) = (Settings::from_env().0, ask(py, Command::WasAtTheStart)?);
        let (pool, keep_s) = (found.pool.to_string(), found.keep.as_secs_f64());
        Ok((preloaded, found.disabled, pool, keep_s))
    }

    #[pyfunction]
    fn check_limits(sizes: Vec<Option<String>>) -> PyResult<()> {
        (sizes.iter().flatten()).try_for_each(|size| valid(size.parse::<Size>()).map(drop))
    }

    #[pyfunction]
    fn parse_size(text: &str, card_bytes: u64) -> PyResult<u64> {
        Ok(valid(Size::parse_request(text))?.of(card_bytes))
    }

    #[pyfunction]
    fn format_size(nbytes: u64) -> String {
        Bytes(nbytes).to_string()
    }

    #[pyfunction]
    fn account_text(account: &str) -> PyResult<String> {
        Ok(valid(serde_json::from_str::<Account>(account))?.to_string())
    }

    #[pyfunction]
    fn lines_text(card: &str) -> PyResult<String> {
        Ok(valid(serde_json::from_str::<CardAccount>(card))?.lines_text())
    }

    #[pyfunction]
    fn failure_text(failure: &str) -> PyResult<String> {
        Ok(valid(serde_json::from_str::<Failure>(failure))?.to_string())
    }

    #[pyfunction]
    fn ways_out(failure: &str) -> PyResult<String> {
        let ways = valid(serde_json::from_str::<Failure>(failure))?.ways_out();
        valid(serde_json::to_string(&ways))
    }

    #[pyfunction]
    fn stats(py: Python<'_>, card: i32) -> PyResult<BTreeMap<String, Option<u64>>> {
        let mut stats: BTreeMap<_, Option<u64>> = ask(py, Command::Stats(card))?;
        (stats.values_mut()).for_each(|value| _ = value.take_if(|it| *it == u64::MAX));
        Ok(stats)
    }

    #[pyfunction]
    #[pyo3(signature = (addresses = None))]
    fn pinned_bytes(py: Python<'_>, addresses: Option<Vec<u64>>) -> PyResult<u64> {
        ask(py, Command::PinnedBytes(addresses))
    }

    #[pyfunction]
    fn free_staging_slots(py: Python<'_>) {
        py.detach(ebbtide_pipeline::free_idle_slots);
    }

    #[pyfunction]
    fn set_limit(py: Python<'_>, card: Option<u16>, size: Option<String>) -> PyResult<()> {
        check_limits(vec![size.clone()])?;
        ask(py, Command::SetLimit(card.map_or(-1, i32::from), size))
    }

    #[pyfunction]
    fn account(py: Python<'_>) -> PyResult<String> {
        ask_json(py, Command::Account)
    }

    #[pyfunction]
    fn failure(py: Python<'_>) -> PyResult<Option<String>> {
        Ok(Some(ask_json(py, Command::Failure)?).filter(|json| json != "null"))
    }

    #[pyfunction]
    fn mark(py: Python<'_>, label: &str) -> PyResult<()> {
        ask(py, Command::Mark(label.replace('\0', "\u{fffd}")))
    }

    #[pyfunction]
    fn watch(py: Python<'_>, on: bool) -> PyResult<()> {
        ask(py, Command::Watch(on))
    }

    #[pyfunction]
    fn close_watch(py: Python<'_>) -> PyResult<()> {
        ask(py, Command::CloseWatch)
    }

    #[pyfunction]
    fn watched(py: Python<'_>) -> PyResult<String> {
        ask_json(py, Command::Watched)
    }

    #[pyfunction]
    fn attach(py: Python<'_>) -> PyResult<()> {
        ask(py, Command::Attach)
    }

    #[pyfunction]
    fn manage(py: Python<'_>) -> PyResult<()> {
        ask(py, Command::Manage)
    }

    #[pyfunction]
    fn share_limit(py: Python<'_>, name_and_size: String) -> PyResult<()> {
        ask(py, Command::ShareLimit(name_and_size))
    }

    #[pyfunction]
    fn name_earlier(py: Python<'_>, library: String, ranges: Vec<[u64; 2]>) -> PyResult<()> {
        ask(py, Command::NameEarlier(library, ranges))
    }

    #[pyfunction]
    fn add_earlier_tensors(py: Python<'_>, card: usize, blocks: Vec<[u64; 2]>) -> PyResult<()> {
        ask(py, Command::AddEarlierTensors(card, blocks))
    }

    #[pyfunction]
    fn find_captures(py: Python<'_>, streams: Vec<usize>) -> PyResult<()> {
        ask(py, Command::FindCaptures(streams))
    }

    #[pyfunction]
    fn add_earlier_private_segment(
        py: Python<'_>,
        card: usize,
        pool: [u64; 2],
        segment: [u64; 2],
    ) -> PyResult<()> {
        ask(py, Command::AddEarlierPrivateSegment(card, pool, segment))
    }

    #[pyfunction]
    fn pool_tensors(py: Python<'_>, on: bool) -> PyResult<()> {
        ask(py, Command::PoolTensors(on))
    }

    #[pyfunction]
    fn apply_torch_settings(py: Python<'_>, options: String) -> PyResult<()> {
        ask(py, Command::ApplyTorchSettings(options))
    }

    #[pyfunction]
    fn bypass_tensors(py: Python<'_>, on: bool) -> PyResult<()> {
        ask(py, Command::BypassTensors(on))
    }

    #[pyfunction]
    fn pooled_tensors(py: Python<'_>) -> PyResult<String> {
        ask_json(py, Command::PooledTensors)
    }

    #[pyfunction]
    fn released_torch_pools(py: Python<'_>) -> PyResult<u64> {
        ask(py, Command::ReleasedTorchPools)
    }

    #[pyfunction]
    fn unknown_torch_methods(py: Python<'_>) -> PyResult<Vec<String>> {
        ask(py, Command::UnknownTorchMethods)
    }

    #[pyfunction]
    fn card_count(py: Python<'_>) -> PyResult<usize> {
        ask(py, Command::CardCount)
    }

    #[pyfunction]
    fn card_bytes(py: Python<'_>, card: i32) -> PyResult<u64> {
        ask(py, Command::CardBytes(card))
    }

    #[pyfunction]
    fn cards_with_a_context(py: Python<'_>) -> PyResult<Vec<u32>> {
        ask(py, Command::CardsWithAContext)
    }

    #[pyfunction]
    fn current_card(py: Python<'_>) -> PyResult<Option<usize>> {
        ask(py, Command::CurrentCard)
    }

    #[pyfunction]
    fn trim(py: Python<'_>, wait_s: f64) -> PyResult<u64> {
        ask(py, Command::Trim(timeout(wait_s)))
    }

    #[pyfunction]
    fn available(py: Python<'_>, card: i32) -> PyResult<u64> {
        ask(py, Command::Available(card))
    }

    #[pyfunction]
    fn ever_captured(py: Python<'_>) -> PyResult<bool> {
        ask(py, Command::EverCaptured)
    }

    #[pyfunction]
    fn answer(py: Python<'_>, account: String) -> PyResult<()> {
        ask(py, Command::Answer(account))
    }

    #[pyfunction]
    fn note_search(py: Python<'_>, begins: bool) -> PyResult<()> {
        ask(py, Command::NoteSearch(begins))
    }

    #[pyfunction]
    fn search_must_end(py: Python<'_>) -> PyResult<bool> {
        ask(py, Command::SearchMustEnd)
    }

    #[pyfunction]
    fn end_searches(py: Python<'_>) -> PyResult<()> {
        ask(py, Command::EndSearches)
    }

    #[pyfunction]
    fn note_reported(py: Python<'_>) -> PyResult<()> {
        ask(py, Command::NoteReported)
    }
}
