//! Contexts: their life, their cost, their sticky errors and their access to peers.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_uint, c_void};

use crate::abi::{Out, calls};
use crate::code::{
    CONTEXT_IS_DESTROYED, Code, INVALID_CONTEXT, INVALID_VALUE, PEER_ACCESS_ALREADY_ENABLED,
    PEER_ACCESS_NOT_ENABLED, PEER_ACCESS_UNSUPPORTED, Result, require,
};
use crate::state::{Call, Handle, State};
use crate::stream;

const CONTEXT_BYTES: u64 = 32 << 20;
/// Local memory is reserved for them all, however few a launch has.
const RESIDENT_THREADS: u64 = 4096;

pub struct Context {
    /// Unlike a primary context's handle, it changes with each reset.
    id: u64,
    flags: c_uint,
    pub device: usize,
    pub legacy: stream::Id,
    /// The contexts whose `cuMemAlloc` memory this one can reach.
    pub peers: BTreeSet<Handle>,
    /// The error that device work ran into. Only the context's end clears it.
    pub fault: Option<Code>,
    local_bytes: u64,
}

impl State {
    /// A context that is alive, faulted or not.
    pub fn context(&self, handle: Handle) -> Result<&Context> {
        self.contexts.get(&handle).ok_or(CONTEXT_IS_DESTROYED)
    }

    /// A context that can do work.
    pub fn healthy(&self, handle: Handle) -> Result<&Context> {
        let context = self.context(handle)?;
        context.fault.map_or(Ok(context), Err)
    }

    /// The calling thread's context, if it can do work.
    pub fn current(&self) -> Result<Handle> {
        let handle = self.top_context().ok_or(INVALID_CONTEXT)?;
        self.healthy(handle).map(|_| handle)
    }

    pub fn current_device(&self) -> Result<usize> {
        Ok(self.context(self.current()?)?.device)
    }

    /// Takes a context argument in which null means the current one.
    pub fn or_current(&self, handle: Handle) -> Result<Handle> {
        match handle {
            0 => self.top_context().ok_or(INVALID_CONTEXT),
            _ => Ok(handle),
        }
    }

    pub fn is_primary(&self, handle: Handle) -> bool {
        self.cards.iter().any(|card| card.primary == handle)
    }

    fn open_context(&mut self, handle: Handle, device: usize, flags: c_uint) -> Result {
        self.charge(device, CONTEXT_BYTES)?;
        let context = Context {
            id: self.new_handle() as u64,
            flags,
            device,
            legacy: self.streams.create(handle, stream::Kind::Legacy, 0),
            peers: BTreeSet::new(),
            fault: None,
            local_bytes: 0,
        };
        self.contexts.insert(handle, context);
        Ok(())
    }

    /// Enlarges the current context's local memory to that much for each thread. It never shrinks.
    pub fn reserve_local_memory(&mut self, thread_bytes: u64) -> Result {
        let handle = self.current()?;
        let Context {
            device,
            local_bytes,
            ..
        } = *self.context(handle)?;
        let more_bytes = (thread_bytes * RESIDENT_THREADS).saturating_sub(local_bytes);
        if more_bytes > 0 {
            self.charge(device, more_bytes)?;
            self.contexts
                .entry(handle)
                .and_modify(|it| it.local_bytes += more_bytes);
        }
        Ok(())
    }

    fn create_context(&mut self, flags: c_uint, ordinal: c_int) -> Result<Handle> {
        let (device, handle) = (self.device(ordinal)?, self.new_handle());
        self.open_context(handle, device, flags)?;
        self.thread().stack.push(handle);
        Ok(handle)
    }

    fn retain_primary(&mut self, device: usize) -> Result<Handle> {
        let handle = self.cards[device].primary;
        if !self.contexts.contains_key(&handle) {
            self.open_context(handle, device, self.cards[device].primary_flags)?;
        }
        self.cards[device].primary_references += 1;
        Ok(handle)
    }

    fn current_peers(&mut self) -> Result<&mut BTreeSet<Handle>> {
        let handle = self.current()?;
        Ok(&mut self.contexts.get_mut(&handle).ok_or(INVALID_CONTEXT)?.peers)
    }
}

impl Call {
    /// Waits for the work queued in a context so far.
    pub fn drain(&mut self, context: Handle) {
        let marks = self.streams.tails(context, |_| true);
        self.wait(&marks);
    }

    fn synchronize(&mut self, context: Handle) -> Result {
        let context = self.or_current(context)?;
        self.healthy(context)?;
        self.forbid_captures_in(context)?;
        self.drain(context);
        self.after_synchronizing(context)
    }

    /// Ends a context, with its streams, events and plain allocations. Pages and stream-ordered
    /// blocks belong to the card, and stay.
    fn close_context(&mut self, handle: Handle) {
        self.drain(handle);
        let Some(context) = self.contexts.remove(&handle) else {
            return;
        };
        self.abandon_captures_in(handle);
        self.streams.retire_all_in(handle);
        self.events.retain(|_, event| event.context != handle);
        self.free_all_in(handle);
        for thread in self.threads.values_mut() {
            thread.streams.remove(&handle);
        }
        for other in self.contexts.values_mut() {
            other.peers.remove(&handle);
        }
        self.share
            .give(context.device, CONTEXT_BYTES + context.local_bytes);
    }

    fn destroy_context(&mut self, handle: Handle) -> Result {
        require(handle != 0, INVALID_VALUE)?;
        let created = self.contexts.contains_key(&handle) && !self.is_primary(handle);
        require(created, INVALID_CONTEXT)?;
        self.close_context(handle);
        self.thread().stack.pop_if(|top| *top == handle);
        Ok(())
    }

    fn release_primary(&mut self, ordinal: c_int) -> Result {
        let device = self.device(ordinal)?;
        let handle = self.cards[device].primary;
        if self.cards[device].primary_references == 1 {
            // Before the count drops, since another thread may retain the context meanwhile.
            self.drain(handle);
        }
        let references = &mut self.cards[device].primary_references;
        *references = references.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        if *references == 0 {
            self.close_context(handle);
        }
        Ok(())
    }
}

calls! {
    started;
    [cuCtxCreate_v2 since 3020] (context: Out<Handle>, flags: c_uint, device: c_int) |call| {
        context.fill(|| call.create_context(flags, device))
    }
    [cuCtxCreate_v3 since 11040]
    (context: Out<Handle>, _affinity: *const c_void, _count: c_int, flags: c_uint, device: c_int)
    |call| {
        context.fill(|| call.create_context(flags, device))
    }
    [cuCtxCreate_v4 since 12050]
    (context: Out<Handle>, _parameters: *const c_void, flags: c_uint, device: c_int) |call| {
        context.fill(|| call.create_context(flags, device))
    }
    [cuCtxDestroy since 2000; cuCtxDestroy_v2 since 4000] (context: Handle) |call| {
        call.destroy_context(context)
    }
    [cuCtxSynchronize since 2000] () |call| { call.synchronize(0) }
    [cuCtxSynchronize_v2 since 13000] (context: Handle) |call| { call.synchronize(context) }
    [cuCtxGetDevice since 2000] (device: Out<c_int>) |call| {
        device.set(call.context(call.or_current(0)?)?.device as c_int)
    }
    [cuCtxGetDevice_v2 since 13000] (device: Out<c_int>, context: Handle) |call| {
        device.set(call.context(call.or_current(context)?)?.device as c_int)
    }
    [cuCtxGetId since 12000] (context: Handle, id: Out<u64>) |call| {
        id.set(call.context(call.or_current(context)?)?.id)
    }
    [cuCtxEnablePeerAccess since 4000] (peer: Handle, flags: c_uint) |call| {
        require(flags == 0, INVALID_VALUE)?;
        let device = call.contexts.get(&peer).ok_or(INVALID_CONTEXT)?.device;
        require(device != call.current_device()?, PEER_ACCESS_UNSUPPORTED)?;
        require(call.current_peers()?.insert(peer), PEER_ACCESS_ALREADY_ENABLED)
    }
    [cuCtxDisablePeerAccess since 4000] (peer: Handle) |call| {
        require(call.current_peers()?.remove(&peer), PEER_ACCESS_NOT_ENABLED)
    }
    [cuDevicePrimaryCtxRetain since 7000] (context: Out<Handle>, device: c_int) |call| {
        let device = call.device(device)?;
        context.fill(|| call.retain_primary(device))
    }
    [cuDevicePrimaryCtxRelease since 7000; cuDevicePrimaryCtxRelease_v2 since 11000]
    (device: c_int) |call| {
        call.release_primary(device)
    }
    [cuDevicePrimaryCtxReset since 7000; cuDevicePrimaryCtxReset_v2 since 11000]
    (device: c_int) |call| {
        // The references survive: each holder still releases its own.
        let handle = call.cards[call.device(device)?].primary;
        call.close_context(handle);
        Ok(())
    }
    [cuDevicePrimaryCtxGetState since 7000]
    (device: c_int, flags: Out<c_uint>, active: Out<c_int>) |call| {
        let card = &call.cards[call.device(device)?];
        flags.set(card.primary_flags)?;
        active.set(call.contexts.contains_key(&card.primary).into())
    }
    [cuDevicePrimaryCtxSetFlags_v2 since 11000] (device: c_int, flags: c_uint) |call| {
        let device = call.device(device)?;
        call.cards[device].primary_flags = flags;
        Ok(())
    }
    [cuCtxGetFlags since 7000] (flags: Out<c_uint>) |call| {
        flags.set(call.context(call.or_current(0)?)?.flags)
    }
    [cuCtxSetFlags since 12010] (flags: c_uint) |call| {
        let handle = call.current()?;
        call.contexts.get_mut(&handle).ok_or(INVALID_CONTEXT)?.flags = flags;
        Ok(())
    }
    [cuCtxGetApiVersion since 3020] (context: Handle, version: Out<c_uint>) |call| {
        call.context(call.or_current(context)?)?;
        version.set(3020)
    }
}
