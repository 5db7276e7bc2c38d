//! Modules, libraries and launches. No code is ever read: every module has the kernels of
//! `crates/dev/testkit/kernels.ptx`, which run here as they do on a real card.

use std::ffi::{c_int, c_uint, c_void};
use std::time::Duration;

use crate::abi::{Out, Text, array, calls};
use crate::code::{INVALID_HANDLE, INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED, Result, require};
use crate::memory::{Place, READ, READ_WRITE};
use crate::state::{self, Call, Handle, State};
use crate::work::Work;

/// The most that a kernel handles between two checks of its addresses.
const STEP_BYTES: u64 = 1 << 20;
const LOCAL_ARRAY_BYTES: u64 = 16 << 10;
const LOCAL_SIZE_BYTES: c_int = 3;
const SPIN_PERIOD: Duration = Duration::from_micros(200);

#[derive(Clone, Copy)]
pub enum Kernel {
    /// `add(to, from, count, addend)` sets each of `count` 32-bit words to its source plus `addend`.
    Add,
    /// The same, with those four in one structure.
    AddPacked,
    /// `spin(flag)` ends once that 32-bit word is not 0.
    Spin,
    Nothing,
    /// `local_array(index)` has a local array, and changes nothing else.
    LocalArray,
}

/// What a handle of this file stands for.
#[derive(Clone, Copy)]
pub enum Code {
    Module,
    Library,
    /// A `CUfunction` of a module.
    Function(Kernel, Handle),
    /// A `CUkernel` of a library.
    Kernel(Kernel, Handle),
}

#[derive(Clone)]
pub struct Launch {
    kernel: Kernel,
    /// Packed, as the kernel gets them.
    arguments: Vec<u8>,
}

/// The leading fields of `CUlaunchConfig`.
#[repr(C)]
struct Configuration {
    _sizes: [c_uint; 7],
    stream: Handle,
}

/// The leading fields of `CUDA_KERNEL_NODE_PARAMS`.
#[repr(C)]
pub struct Node {
    function: Handle,
    _sizes: [c_uint; 7],
    arguments: *const *const u8,
    extra: *const usize,
}

impl Kernel {
    fn named(name: &Text) -> Result<Self> {
        match name.get().ok_or(INVALID_VALUE)? {
            "add" => Ok(Self::Add),
            "add_packed" => Ok(Self::AddPacked),
            "spin" => Ok(Self::Spin),
            "nothing" => Ok(Self::Nothing),
            "local_array" => Ok(Self::LocalArray),
            _ => Err(NOT_FOUND),
        }
    }

    /// The offset and the size of each.
    fn parameters(self) -> &'static [(usize, usize)] {
        match self {
            Self::Add => &[(0, 8), (8, 8), (16, 8), (24, 4)],
            Self::AddPacked => &[(0, 32)],
            Self::Spin | Self::LocalArray => &[(0, 8)],
            Self::Nothing => &[],
        }
    }

    fn local_bytes(self) -> u64 {
        match self {
            Self::LocalArray => LOCAL_ARRAY_BYTES,
            _ => 0,
        }
    }

    fn attribute(self, attribute: c_int, value: &Out<c_int>) -> Result {
        require(attribute == LOCAL_SIZE_BYTES, NOT_SUPPORTED)?;
        value.set(self.local_bytes() as c_int)
    }

    fn describe(self, index: usize, offset: &Out<usize>, bytes: &Out<usize>) -> Result {
        let parameter = self.parameters().get(index).ok_or(INVALID_VALUE)?;
        bytes.offer(parameter.1);
        offset.set(parameter.0)
    }

    /// # Safety
    /// `arguments` and `extra` must be those of a launch of this kernel.
    unsafe fn pack(self, arguments: *const *const u8, extra: *const usize) -> Result<Vec<u8>> {
        let mut packed = Vec::new();
        // SAFETY: the caller's promise.
        unsafe {
            for (index, &(offset, bytes)) in self.parameters().iter().enumerate() {
                let argument = match (arguments.is_null(), extra.is_null()) {
                    (false, true) => *arguments.add(index),
                    // The keys are 1 for the buffer and 2 for its size, in either order.
                    (true, false) => (*extra.add(if *extra == 1 { 1 } else { 3 }) + offset) as _,
                    _ => return Err(INVALID_VALUE),
                };
                packed.extend(array(argument, bytes)?);
            }
        }
        Ok(packed)
    }
}

fn locate(address: u64, context: Handle, wanted: u8) -> Result<(Place, u64)> {
    state::lock()?.translate(address, Some(context), wanted)
}

impl Launch {
    fn argument<const BYTES: usize>(&self, offset: usize) -> [u8; BYTES] {
        std::array::from_fn(|index| self.arguments[offset + index])
    }

    /// Does the work, taking the lock only to look up addresses.
    pub fn run(&self, context: Handle) -> Result {
        let word = |index: usize| u64::from_ne_bytes(self.argument(8 * index));
        match self.kernel {
            Kernel::Nothing | Kernel::LocalArray => {}
            Kernel::Spin => loop {
                let mut flag = [0; 4];
                locate(word(0), context, READ)?.0.read(&mut flag)?;
                if flag != [0; 4] {
                    break;
                }
                std::thread::sleep(SPIN_PERIOD);
            },
            Kernel::Add | Kernel::AddPacked => {
                let (bytes, addend) = (4 * word(2), u32::from_ne_bytes(self.argument(24)));
                let mut done = 0;
                while done < bytes {
                    let (target, room) = locate(word(0) + done, context, READ_WRITE)?;
                    let (source, available) = locate(word(1) + done, context, READ)?;
                    let step = room.min(available).min(bytes - done).min(STEP_BYTES);
                    let mut part = vec![0; step as usize];
                    source.read(&mut part)?;
                    for value in part.as_chunks_mut().0 {
                        *value = u32::from_ne_bytes(*value)
                            .wrapping_add(addend)
                            .to_ne_bytes();
                    }
                    target.write(&part)?;
                    done += step;
                }
            }
        }
        Ok(())
    }
}

impl State {
    fn add_code(&mut self, code: Code) -> Result<Handle> {
        let handle = self.new_handle();
        self.code.insert(handle, code);
        Ok(handle)
    }

    fn code(&self, handle: Handle) -> Result<Code> {
        self.code.get(&handle).copied().ok_or(INVALID_HANDLE)
    }

    /// # Safety
    /// As for [`Kernel::pack`].
    unsafe fn prepare(
        &self,
        function: Handle,
        arguments: *const *const u8,
        extra: *const usize,
    ) -> Result<Work> {
        let (Code::Function(kernel, _) | Code::Kernel(kernel, _)) = self.code(function)? else {
            return Err(INVALID_HANDLE);
        };
        // SAFETY: the caller's promise.
        let arguments = unsafe { kernel.pack(arguments, extra) }?;
        Ok(Work::Launch(Launch { kernel, arguments }))
    }

    /// The work of a graph's node.
    pub fn kernel_node(&self, node: Option<&Node>) -> Result<Work> {
        let node = node.ok_or(INVALID_VALUE)?;
        // SAFETY: only a C caller can make a node, and it answers for the pointers.
        unsafe { self.prepare(node.function, node.arguments, node.extra) }
    }

    fn unload(&mut self, handle: Handle) -> Result {
        let stays =
            |it: &Code| !matches!(*it, Code::Function(_, of) | Code::Kernel(_, of) if of == handle);
        self.code.retain(|_, it| stays(it));
        self.code.remove(&handle).map(drop).ok_or(INVALID_HANDLE)
    }
}

impl Call {
    /// # Safety
    /// As for [`Kernel::pack`].
    unsafe fn launch(
        &mut self,
        function: Handle,
        stream: Handle,
        arguments: *const *const u8,
        extra: *const usize,
    ) -> Result {
        let stream = self.stream(stream)?;
        // SAFETY: the caller's promise.
        let work = unsafe { self.prepare(function, arguments, extra) }?;
        if let Work::Launch(launch) = &work {
            self.reserve_local_memory(launch.kernel.local_bytes())?;
        }
        self.submit(stream, work)
    }
}

calls! {
    started;
    [cuModuleLoad, cuModuleLoadData since 2000] (module: Out<Handle>, _image: *const c_void) |call| {
        module.fill(|| call.add_code(Code::Module))
    }
    [cuLibraryLoadData since 12000] (library: Out<Handle>, _image: *const c_void) |call| {
        library.fill(|| call.add_code(Code::Library))
    }
    [cuModuleUnload since 2000; cuLibraryUnload since 12000] (handle: Handle) |call| {
        call.unload(handle)
    }
    [cuModuleGetFunction since 2000] (function: Out<Handle>, module: Handle, name: Text) |call| {
        require(matches!(call.code(module)?, Code::Module), INVALID_HANDLE)?;
        function.fill(|| call.add_code(Code::Function(Kernel::named(&name)?, module)))
    }
    [cuLibraryGetKernel since 12000] (kernel: Out<Handle>, library: Handle, name: Text) |call| {
        require(matches!(call.code(library)?, Code::Library), INVALID_HANDLE)?;
        kernel.fill(|| call.add_code(Code::Kernel(Kernel::named(&name)?, library)))
    }
    [cuKernelGetFunction since 12000] (function: Out<Handle>, kernel: Handle) |call| {
        match call.code(kernel)? {
            Code::Kernel(kernel, of) => function.fill(|| call.add_code(Code::Function(kernel, of))),
            _ => Err(INVALID_HANDLE),
        }
    }
    [cuFuncGetAttribute since 2000] (value: Out<c_int>, attribute: c_int, function: Handle) |call| {
        match call.code(function)? {
            Code::Function(kernel, _) => kernel.attribute(attribute, &value),
            _ => Err(INVALID_HANDLE),
        }
    }
    [cuKernelGetAttribute since 12000]
    (value: Out<c_int>, attribute: c_int, kernel: Handle, _device: c_int) |call| {
        match call.code(kernel)? {
            Code::Kernel(kernel, _) => kernel.attribute(attribute, &value),
            _ => Err(INVALID_HANDLE),
        }
    }
    [cuFuncGetParamInfo since 12040]
    (function: Handle, index: usize, offset: Out<usize>, bytes: Out<usize>) |call| {
        match call.code(function)? {
            Code::Function(kernel, _) => kernel.describe(index, &offset, &bytes),
            _ => Err(INVALID_HANDLE),
        }
    }
    [cuKernelGetParamInfo since 12040]
    (kernel: Handle, index: usize, offset: Out<usize>, bytes: Out<usize>) |call| {
        match call.code(kernel)? {
            Code::Kernel(kernel, _) => kernel.describe(index, &offset, &bytes),
            _ => Err(INVALID_HANDLE),
        }
    }
    [cuLaunchKernel, cuLaunchKernel_ptsz since 4000]
    (function: Handle, _gx: c_int, _gy: c_int, _gz: c_int, _bx: c_int, _by: c_int, _bz: c_int,
     _shared: c_int, stream: Handle, arguments: *const *const u8, extra: *const usize) |call| {
        // SAFETY: the arguments are the caller's.
        unsafe { call.launch(function, stream, arguments, extra) }
    }
    [cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz since 9000]
    (function: Handle, _gx: c_int, _gy: c_int, _gz: c_int, _bx: c_int, _by: c_int, _bz: c_int,
     _shared: c_int, stream: Handle, arguments: *const *const u8) |call| {
        // SAFETY: the arguments are the caller's.
        unsafe { call.launch(function, stream, arguments, std::ptr::null()) }
    }
    [cuLaunchKernelEx, cuLaunchKernelEx_ptsz since 11060]
    (configuration: Option<&Configuration>, function: Handle, arguments: *const *const u8,
     extra: *const usize) |call| {
        let stream = configuration.ok_or(INVALID_VALUE)?.stream;
        // SAFETY: the arguments are the caller's.
        unsafe { call.launch(function, stream, arguments, extra) }
    }
}
