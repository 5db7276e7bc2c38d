//! Copies and memsets. Their addresses are checked when the work runs.

use std::ffi::c_int;
use std::sync::Arc;

use crate::abi::calls;
use crate::code::{ILLEGAL_ADDRESS, INVALID_VALUE, OUT_OF_MEMORY, Result, require};
use crate::memory::{Owner, Place, READ, READ_WRITE};
use crate::state::{self, Call, Handle, State};
use crate::work::Work;

/// The most that moves between two checks of the addresses.
const STEP_BYTES: u64 = 1 << 20;

/// One end of a transfer.
#[derive(Clone, Copy)]
pub enum End {
    /// Reached with the rights of the stream's context.
    Device(u64),
    /// Reached by the card that holds it, as in a staged copy between peers.
    Peer(u64),
    Host(u64),
}

#[derive(Clone)]
pub enum Source {
    At(End),
    /// Pageable memory, as it was when the copy was queued.
    Staged(Arc<Vec<u8>>),
    /// Four bytes to repeat.
    Pattern([u8; 4]),
}

#[derive(Clone)]
pub struct Transfer {
    pub target: End,
    pub source: Source,
    pub bytes: u64,
    /// See [`Work::on_host`].
    pub on_host: Option<[bool; 2]>,
}

impl End {
    /// Where the byte `skip` past this end is now, and how many go on from there.
    fn locate(self, skip: u64, context: Handle, wanted: u8) -> Result<(Place, u64)> {
        let (address, context) = match self {
            Self::Host(address) => return Ok((Place::Host(address + skip), u64::MAX)),
            Self::Device(address) => (address, Some(context)),
            Self::Peer(address) => (address, None),
        };
        state::lock()?.translate(address + skip, context, wanted)
    }
}

impl Place {
    pub fn read(&self, target: &mut [u8]) -> Result {
        match *self {
            Self::Store(ref store, offset) => {
                store.read(offset, target).map_err(|_| ILLEGAL_ADDRESS)?
            }
            // SAFETY: a program keeps the host memory of a copy valid until the copy has finished.
            Self::Host(address) => unsafe {
                target
                    .as_mut_ptr()
                    .copy_from(address as *const u8, target.len());
            },
        }
        Ok(())
    }

    pub fn write(&self, source: &[u8]) -> Result {
        match *self {
            Self::Store(ref store, offset) => {
                store.write(offset, source).map_err(|_| OUT_OF_MEMORY)?
            }
            // SAFETY: a program keeps the host memory of a copy valid until the copy has finished.
            Self::Host(address) => unsafe {
                (address as *mut u8).copy_from(source.as_ptr(), source.len());
            },
        }
        Ok(())
    }
}

impl Transfer {
    /// Does the work, taking the lock only to look up addresses.
    pub fn run(&self, context: Handle) -> Result {
        let step = self.bytes.min(STEP_BYTES) as usize;
        let mut buffer = match self.source {
            Source::At(_) => vec![0; step],
            Source::Staged(_) => Vec::new(),
            Source::Pattern(pattern) => pattern.repeat(step.div_ceil(4)),
        };
        let mut done = 0;
        while done < self.bytes {
            let (target, room) = self.target.locate(done, context, READ_WRITE)?;
            let room = room.min(self.bytes - done);
            if let (Source::Pattern([0, 0, 0, 0]), Place::Store(store, offset)) =
                (&self.source, &target)
                && store.zero(*offset, room)
            {
                done += room;
                continue;
            }
            let room = room.min(STEP_BYTES) as usize;
            let part = match &self.source {
                Source::Pattern(_) => &buffer[..room],
                Source::Staged(bytes) => &bytes[done as usize..][..room],
                Source::At(end) => {
                    let (source, available) = end.locate(done, context, READ)?;
                    let part = &mut buffer[..available.min(room as u64) as usize];
                    source.read(part)?;
                    part
                }
            };
            target.write(part)?;
            done += part.len() as u64;
        }
        Ok(())
    }
}

impl State {
    /// Tells host from device by the address alone.
    fn unified(&self, address: u64) -> End {
        match self.region_at(address).map(|(_, region)| region.owner) {
            Some(Owner::Host(..)) => End::Host(address),
            None if self.reservation_at(address).is_none() => End::Host(address),
            _ => End::Device(address),
        }
    }

    fn is_pageable(&self, end: End) -> bool {
        matches!(end, End::Host(address) if self.region_at(address).is_none())
    }
}

impl Call {
    /// Queues a copy. With no `stream` it is one of the synchronous calls, on the default stream.
    ///
    /// As on a real driver, those wait only if the host is at one end. An asynchronous call reads
    /// pageable memory before it returns, and waits if it has to write any.
    fn copy(&mut self, target: End, source: End, bytes: u64, stream: Option<Handle>) -> Result {
        let synchronous = stream.is_none();
        let stream = self.stream(stream.unwrap_or(0))?;
        if bytes == 0 {
            return Ok(());
        }
        for End::Device(address) | End::Peer(address) | End::Host(address) in [target, source] {
            require_range(address, bytes)?;
        }
        let with_host = matches!(target, End::Host(_)) || matches!(source, End::Host(_));
        if synchronous && with_host {
            self.forbid_capture_of(stream)?;
        }
        let captured = self.capture_for_work(stream)?.is_some();
        let waits = !captured && (synchronous && with_host || self.is_pageable(target));
        let on_host = captured.then(|| [target, source].map(|end| self.is_on_host(end, bytes)));
        let source = match source {
            End::Host(address) if !captured && !waits && self.is_pageable(source) => {
                let mut staged = Vec::new();
                staged
                    .try_reserve_exact(bytes as usize)
                    .map_err(|_| OUT_OF_MEMORY)?;
                staged.resize(bytes as usize, 0);
                Place::Host(address).read(&mut staged)?;
                Source::Staged(Arc::new(staged))
            }
            _ => Source::At(source),
        };
        self.submit(
            stream,
            Work::Transfer(Transfer {
                target,
                source,
                bytes,
                on_host,
            }),
        )?;
        if waits {
            let marks = self.streams.tail(stream);
            self.wait(&marks);
            self.healthy(stream.context)?;
        }
        Ok(())
    }

    /// Queues the writing of `count` copies of `element`. Even the synchronous calls do not wait.
    fn fill(&mut self, address: u64, element: &[u8], count: u64, stream: Handle) -> Result {
        let stream = self.stream(stream)?;
        let width = element.len() as u64;
        let bytes = count.checked_mul(width).ok_or(INVALID_VALUE)?;
        if bytes == 0 {
            return Ok(());
        }
        require_range(address, bytes)?;
        require(address.is_multiple_of(width), INVALID_VALUE)?;
        let transfer = Transfer {
            target: End::Device(address),
            source: Source::Pattern(std::array::from_fn(|at| element[at % element.len()])),
            bytes,
            on_host: None,
        };
        self.submit(stream, Work::Transfer(transfer))
    }
}

/// One end of a `CUDA_MEMCPY3D` or `CUDA_MEMCPY3D_PEER`.
#[repr(C)]
#[derive(Default)]
pub struct Pitched {
    pub origin: [u64; 3],
    _level: u64,
    pub kind: c_int,
    pub host: u64,
    pub address: u64,
    _array_and_context: [u64; 2],
    pitch: u64,
    height: u64,
}

#[repr(C)]
pub struct Copy3D {
    pub source: Pitched,
    pub target: Pitched,
    pub extent: [u64; 3],
}

/// One end of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rows {
    origin: [u64; 2],
    kind: c_int,
    _host: u64,
    address: u64,
    _array: u64,
    pitch: u64,
}

#[repr(C)]
struct Copy2D {
    source: Rows,
    target: Rows,
    extent: [u64; 2],
}

impl Call {
    /// Only between device addresses, a row at a time.
    fn copy_2d(&mut self, copy: &Copy2D, stream: Handle) -> Result {
        let (source, target, [width, height]) = (&copy.source, &copy.target, &copy.extent);
        require_addresses([source.kind, target.kind])?;
        (0..*height).try_for_each(|y| {
            let row = |it: &Rows| {
                let [left, top] = it.origin;
                End::Device(it.address + (top + y) * it.pitch + left)
            };
            self.copy(row(target), row(source), *width, Some(stream))
        })
    }

    /// The same in three dimensions.
    fn copy_3d(&mut self, copy: &Copy3D, end: fn(u64) -> End, stream: Handle) -> Result {
        let (source, target, [width, height, depth]) = (&copy.source, &copy.target, &copy.extent);
        require_addresses([source.kind, target.kind])?;
        for (y, z) in (0..*depth).flat_map(|z| (0..*height).map(move |y| (y, z))) {
            let row = |it: &Pitched| {
                let [left, top, front] = it.origin;
                end(it.address + ((front + z) * it.height + top + y) * it.pitch + left)
            };
            self.copy(row(target), row(source), *width, Some(stream))?;
        }
        Ok(())
    }
}

fn require_addresses(kinds: [c_int; 2]) -> Result {
    // `CUmemorytype`.
    const DEVICE: c_int = 2;
    const UNIFIED: c_int = 4;
    require(
        matches!(kinds, [DEVICE | UNIFIED, DEVICE | UNIFIED]),
        INVALID_VALUE,
    )
}

fn require_range(address: u64, bytes: u64) -> Result {
    require(
        address > 0 && address.checked_add(bytes).is_some(),
        INVALID_VALUE,
    )
}

calls! {
    started;
    [cuMemcpy, cuMemcpy_ptds since 4000] (to: u64, from: u64, bytes: u64) |call| {
        let (to, from) = (call.unified(to), call.unified(from));
        call.copy(to, from, bytes, None)
    }
    [cuMemcpyAsync, cuMemcpyAsync_ptsz since 4000]
    (to: u64, from: u64, bytes: u64, stream: Handle) |call| {
        let (to, from) = (call.unified(to), call.unified(from));
        call.copy(to, from, bytes, Some(stream))
    }
    [cuMemcpyHtoD_v2, cuMemcpyHtoD_v2_ptds since 3020] (to: u64, from: u64, bytes: u64) |call| {
        call.copy(End::Device(to), End::Host(from), bytes, None)
    }
    [cuMemcpyHtoDAsync_v2, cuMemcpyHtoDAsync_v2_ptsz since 3020]
    (to: u64, from: u64, bytes: u64, stream: Handle) |call| {
        call.copy(End::Device(to), End::Host(from), bytes, Some(stream))
    }
    [cuMemcpyDtoH_v2, cuMemcpyDtoH_v2_ptds since 3020] (to: u64, from: u64, bytes: u64) |call| {
        call.copy(End::Host(to), End::Device(from), bytes, None)
    }
    [cuMemcpyDtoHAsync_v2, cuMemcpyDtoHAsync_v2_ptsz since 3020]
    (to: u64, from: u64, bytes: u64, stream: Handle) |call| {
        call.copy(End::Host(to), End::Device(from), bytes, Some(stream))
    }
    [cuMemcpyDtoD_v2, cuMemcpyDtoD_v2_ptds since 3020] (to: u64, from: u64, bytes: u64) |call| {
        call.copy(End::Device(to), End::Device(from), bytes, None)
    }
    [cuMemcpyDtoDAsync_v2, cuMemcpyDtoDAsync_v2_ptsz since 3020]
    (to: u64, from: u64, bytes: u64, stream: Handle) |call| {
        call.copy(End::Device(to), End::Device(from), bytes, Some(stream))
    }
    [cuMemcpyPeer, cuMemcpyPeer_ptds since 4000]
    (to: u64, _to_context: Handle, from: u64, _from_context: Handle, bytes: u64) |call| {
        call.copy(End::Peer(to), End::Peer(from), bytes, None)
    }
    [cuMemcpyPeerAsync, cuMemcpyPeerAsync_ptsz since 4000]
    (to: u64, _to_context: Handle, from: u64, _from_context: Handle, bytes: u64, stream: Handle)
    |call| {
        call.copy(End::Peer(to), End::Peer(from), bytes, Some(stream))
    }
    [cuMemcpy2DAsync_v2, cuMemcpy2DAsync_v2_ptsz since 3020]
    (copy: Option<&Copy2D>, stream: Handle) |call| {
        call.copy_2d(copy.ok_or(INVALID_VALUE)?, stream)
    }
    [cuMemcpy3DAsync_v2, cuMemcpy3DAsync_v2_ptsz since 3020]
    (copy: Option<&Copy3D>, stream: Handle) |call| {
        call.copy_3d(copy.ok_or(INVALID_VALUE)?, End::Device, stream)
    }
    [cuMemcpy3DPeerAsync, cuMemcpy3DPeerAsync_ptsz since 4000]
    (copy: Option<&Copy3D>, stream: Handle) |call| {
        call.copy_3d(copy.ok_or(INVALID_VALUE)?, End::Peer, stream)
    }
    [cuMemsetD8_v2, cuMemsetD8_v2_ptds since 3020] (to: u64, value: u8, count: u64) |call| {
        call.fill(to, &[value], count, 0)
    }
    [cuMemsetD16_v2, cuMemsetD16_v2_ptds since 3020] (to: u64, value: u16, count: u64) |call| {
        call.fill(to, &value.to_ne_bytes(), count, 0)
    }
    [cuMemsetD32_v2, cuMemsetD32_v2_ptds since 3020] (to: u64, value: u32, count: u64) |call| {
        call.fill(to, &value.to_ne_bytes(), count, 0)
    }
    [cuMemsetD8Async, cuMemsetD8Async_ptsz since 3020]
    (to: u64, value: u8, count: u64, stream: Handle) |call| {
        call.fill(to, &[value], count, stream)
    }
    [cuMemsetD16Async, cuMemsetD16Async_ptsz since 3020]
    (to: u64, value: u16, count: u64, stream: Handle) |call| {
        call.fill(to, &value.to_ne_bytes(), count, stream)
    }
    // No real driver has this. It stands for a call that is newer than ebbtide.
    [cuMemsetD64Async since 13000] (to: u64, value: u64, count: u64, stream: Handle) |call| {
        (0..2 * count).try_for_each(|half| {
            call.fill(to + 4 * half, &value.to_ne_bytes()[half as usize % 2 * 4..][..4], 1, stream)
        })
    }
    [cuMemsetD32Async, cuMemsetD32Async_ptsz since 3020]
    (to: u64, value: u32, count: u64, stream: Handle) |call| {
        call.fill(to, &value.to_ne_bytes(), count, stream)
    }
}
