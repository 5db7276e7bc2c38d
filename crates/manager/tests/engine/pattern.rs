//! Blocks with known contents. Writes stand in for kernels: one that comes late shows in the next
//! owner's block, or faults if its address is gone.

use ebbtide_cuda::Stream;
use ebbtide_cuda::sys::CUDA_SUCCESS;
use ebbtide_testkit::MIB;

use crate::rig::driver;

const LAST_USE: u8 = 0xFF;

#[derive(Clone, Copy, Debug)]
pub struct Patterned {
    pub address: u64,
    pub bytes: u64,
    value: u8,
}

impl Patterned {
    /// Queues the writing of a pattern that depends on `serial`.
    pub fn new(address: u64, bytes: u64, serial: usize, stream: Stream) -> Self {
        let block = Self {
            address,
            bytes,
            value: (serial % 254) as u8 + 1,
        };
        block.write(block.value, stream);
        block
    }

    /// The ends, and places between that other blocks on the same pages write too. Filling whole
    /// blocks would cost the host as much memory.
    fn spots(self) -> impl Iterator<Item = (u64, usize)> {
        let end = self.address + self.bytes;
        let stride = (self.bytes / 16).next_power_of_two().max(2 * MIB);
        let between = (self.address.next_multiple_of(stride)..end).step_by(stride as usize);
        let head = (self.address, self.bytes.min(4096) as usize);
        between.chain([end - 1]).map(|at| (at, 1)).chain([head])
    }

    fn write(self, value: u8, stream: Stream) {
        let memset = driver().table.cuMemsetD8Async.unwrap();
        for (address, bytes) in self.spots() {
            // SAFETY: the spot is inside a live block, and the stream is alive.
            let code = unsafe { memset(address, value, bytes, stream.as_raw()) };
            assert_eq!(code, CUDA_SUCCESS);
        }
    }

    /// Queues the work that a free must wait for.
    pub fn use_for_the_last_time(self, stream: Stream) {
        self.write(LAST_USE, stream);
    }

    /// Waits for `stream`.
    #[track_caller]
    pub fn assert_intact(self, stream: Stream) {
        for (address, bytes) in self.spots() {
            let mut found = vec![0; bytes];
            // SAFETY: the spot is inside a live block.
            unsafe { driver().download(&mut found, address, stream) }.unwrap();
            let wrong = found.iter().find(|&&byte| byte != self.value);
            assert_eq!(wrong, None, "at {address:#x} in {self:x?}");
        }
    }
}
