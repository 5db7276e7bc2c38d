//! Counting calls, failing chosen ones, and running the host out of pages. All variants of a call go
//! by its base name.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::abi::{Text, base_name};
use crate::code::{Code, OUT_OF_MEMORY, Result};
use crate::{settings, state};

struct Failure {
    /// `None` matches every call.
    name: Option<String>,
    /// How many matching calls from now the failing one is. `None` fails them all.
    countdown: Option<u64>,
    code: Code,
}

struct Calls {
    counts: BTreeMap<&'static str, u64>,
    failures: Vec<Failure>,
    last_failed: &'static str,
    /// What to run before the next call of a name.
    before: Option<(String, extern "C" fn())>,
}

static CALLS: Mutex<Calls> = Mutex::new(Calls {
    counts: BTreeMap::new(),
    failures: Vec::new(),
    last_failed: "",
    before: None,
});

/// What the process's host pages take, and the most that they may.
static HOST_PAGE_BYTES: AtomicU64 = AtomicU64::new(0);
static MOST_HOST_PAGE_BYTES: AtomicU64 = AtomicU64::new(u64::MAX);

pub fn take_host_page(bytes: u64) -> Result {
    let add =
        |taken: u64| Some(taken + bytes).filter(|&it| it <= MOST_HOST_PAGE_BYTES.load(Relaxed));
    (HOST_PAGE_BYTES
        .fetch_update(Relaxed, Relaxed, add)
        .map(drop))
    .map_err(|_| OUT_OF_MEMORY)
}

pub fn give_host_page(bytes: u64) {
    HOST_PAGE_BYTES.fetch_sub(bytes, Relaxed);
}

/// `None` in a forked child, where the lock may have been copied while held.
fn calls() -> Option<MutexGuard<'static, Calls>> {
    (!state::is_forked()).then(|| CALLS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Counts a call, and fails it if its turn has come.
pub fn admit(symbol: &'static str) -> Result {
    let Some(mut calls) = calls() else {
        return Ok(());
    };
    let name = base_name(symbol);
    *calls.counts.entry(name).or_default() += 1;
    let mut result = Ok(());
    calls.failures.retain_mut(|failure| {
        if failure.name.as_deref().is_none_or(|wanted| wanted == name) {
            failure.countdown = failure.countdown.map(|left| left - 1);
            if failure.countdown.unwrap_or(0) == 0 {
                result = Err(failure.code);
            }
        }
        failure.countdown != Some(0)
    });
    if result.is_err() {
        calls.last_failed = name;
    }
    let before = calls.before.take_if(|(wanted, _)| wanted == name);
    drop(calls);
    before.inspect(|(_, action)| action());
    result
}

fn plan(name: Option<&str>, nth: u64, code: Code) {
    if let Some(mut calls) = calls() {
        calls.failures.push(Failure {
            name: name.map(|name| base_name(name).to_owned()),
            countdown: (nth > 0).then_some(nth),
            code,
        });
    }
}

fn parse(item: &str) -> Option<(&str, u64, Code)> {
    let (name, rest) = item.split_once(':')?;
    let (nth, code) = match rest.split_once(':') {
        Some((nth, code)) => (nth, code.parse().ok().filter(|&code| code > 0)?),
        None => (rest, OUT_OF_MEMORY),
    };
    Some((name, nth.parse().ok()?, code))
}

/// Plans the failures that `EBBTIDE_SIM_FAIL` lists.
pub fn plan_from_environment() -> std::result::Result<(), String> {
    let list = settings::variable("EBBTIDE_SIM_FAIL");
    for item in list.iter().flat_map(|list| list.split(',')) {
        let (name, nth, code) = parse(item)
            .ok_or_else(|| format!("EBBTIDE_SIM_FAIL: {item:?} is not NAME:NTH[:CODE]"))?;
        plan(Some(name), nth, code);
    }
    Ok(())
}

/// Fails the `nth` call of `name` from now with `code`. A null name means any call, and an `nth`
/// of 0 means every one.
#[unsafe(no_mangle)]
unsafe extern "C" fn ebbtide_sim_fail(name: Text, nth: u64, code: Code) {
    plan(name.get(), nth, code);
}

/// Has the next call of `name` run `action` first, on its own thread and with no lock held.
#[unsafe(no_mangle)]
unsafe extern "C" fn ebbtide_sim_before(name: Text, action: extern "C" fn()) {
    if let Some(mut calls) = calls() {
        calls.before = name.get().map(|name| (base_name(name).to_owned(), action));
    }
}

/// Drops the planned failures, and answers how many were left.
#[unsafe(no_mangle)]
extern "C" fn ebbtide_sim_clear_failures() -> usize {
    calls().map_or(0, |mut calls| std::mem::take(&mut calls.failures).len())
}

/// Whether the last call that was failed on purpose had this name.
#[unsafe(no_mangle)]
unsafe extern "C" fn ebbtide_sim_last_failed(name: Text) -> bool {
    calls().is_some_and(|calls| name.get().map(base_name) == Some(calls.last_failed))
}

/// How many calls of `name` the process has made. A null name means any call.
#[unsafe(no_mangle)]
unsafe extern "C" fn ebbtide_sim_calls(name: Text) -> u64 {
    calls().map_or(0, |calls| match name.get() {
        Some(name) => calls.counts.get(base_name(name)).copied().unwrap_or(0),
        None => calls.counts.values().sum(),
    })
}

/// What the process's host pages take.
#[unsafe(no_mangle)]
extern "C" fn ebbtide_sim_host_page_bytes() -> u64 {
    HOST_PAGE_BYTES.load(Relaxed)
}

/// Refuses host pages beyond `bytes` in all, as a full host does.
#[unsafe(no_mangle)]
extern "C" fn ebbtide_sim_bound_host_pages(bytes: u64) {
    MOST_HOST_PAGE_BYTES.store(bytes, Relaxed);
}
