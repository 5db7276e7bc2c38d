//! The calls that work before the driver has started: finding entry points, and starting it.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use crate::abi::{Entry, Out, Text, base_name, calls, is_per_thread};
use crate::code::{INVALID_VALUE, NOT_FOUND, Result, require};
use crate::{
    capture, checkpoint, code, context, copy, copy_node, device, event, graph, host, ipc, kernel,
    memory, page, pointer, pool, settings, state, stream, thread, unsupported,
};

const PER_THREAD_DEFAULT_STREAM: u64 = 2;

/// `CUdriverProcAddressQueryResult`.
#[repr(C)]
#[derive(Clone, Copy)]
enum Status {
    Found,
    NoSuchSymbol,
    VersionTooOld,
}

const MODULES: &[&[Entry]] = &[
    ENTRIES,
    capture::ENTRIES,
    checkpoint::ENTRIES,
    code::ENTRIES,
    context::ENTRIES,
    copy::ENTRIES,
    copy_node::ENTRIES,
    device::ENTRIES,
    event::ENTRIES,
    graph::ENTRIES,
    host::ENTRIES,
    ipc::ENTRIES,
    kernel::ENTRIES,
    memory::ENTRIES,
    page::ENTRIES,
    pointer::ENTRIES,
    pool::ENTRIES,
    stream::ENTRIES,
    thread::ENTRIES,
    unsupported::ENTRIES,
];

/// The newest signature of `name` that a program built for `version` knows.
fn find(name: &Text, version: c_int, flags: u64) -> Result<(*const c_void, Status)> {
    let name = name.get().ok_or(INVALID_VALUE)?;
    require(flags <= PER_THREAD_DEFAULT_STREAM, INVALID_VALUE)?;
    let mut known = MODULES
        .iter()
        .copied()
        .flatten()
        .filter(|entry| base_name(entry.symbol) == name)
        .filter(|entry| entry.since <= settings::driver_version())
        .filter(|entry| flags == PER_THREAD_DEFAULT_STREAM || !is_per_thread(entry.symbol))
        .peekable();
    if known.peek().is_none() {
        return Ok((ptr::null(), Status::NoSuchSymbol));
    }
    Ok(known
        .filter(|entry| entry.since <= version)
        .max_by_key(|entry| (entry.since, is_per_thread(entry.symbol)))
        .map_or((ptr::null(), Status::VersionTooOld), |entry| {
            (entry.address, Status::Found)
        }))
}

calls! {
    stateless;
    [cuGetProcAddress since 11030]
    (name: Text, function: Out<*const c_void>, version: c_int, flags: u64) |_| {
        let (address, _) = find(&name, version, flags)?;
        function.set(address)?;
        require(!address.is_null(), NOT_FOUND)
    }
    [cuGetProcAddress_v2 since 12000]
    (name: Text, function: Out<*const c_void>, version: c_int, flags: u64, status: Out<Status>)
    |_| {
        let (address, found) = find(&name, version, flags)?;
        status.offer(found);
        function.set(address)
    }
    [cuDriverGetVersion since 2020] (version: Out<c_int>) |_| {
        version.set(settings::driver_version())
    }
    [cuInit since 2000] (flags: c_uint) |_| {
        require(flags == 0, INVALID_VALUE)?;
        state::start()
    }
}
