//! ebbtide's memory and streams, handed to cudarc. Both work in the card's primary context.
//!
//! Run it with `cargo run --example cudarc`, or with no GPU under `ebbtide run --simulate 1GiB`.

use std::error::Error;

use cudarc::driver::{CudaContext, result};
use ebbtide::Manager;

fn main() -> Result<(), Box<dyn Error>> {
    // First, since it reports a missing driver as an error.
    let manager = Manager::new(0)?;
    let context = CudaContext::new(0)?;

    // ebbtide's stream and pointer, in one of cudarc's calls.
    let stream = manager.stream()?;
    let sevens = stream.alloc::<u8>(1024)?;
    // SAFETY: the buffer has that many bytes, and the work goes on its own stream.
    unsafe {
        result::memset_d8_async(sevens.device_ptr(), 7, sevens.len(), stream.as_raw().cast())
    }?;
    assert_eq!(sevens.to_vec()?, [7; 1024]);

    // cudarc's stream, with ebbtide's memory as a `CudaSlice` for its safe calls and launches.
    let theirs = context.new_stream()?;
    // SAFETY: `theirs` is declared first, so it outlives the borrowed stream and its buffer.
    let borrowed = unsafe { manager.borrow_stream(theirs.cu_stream().cast()) }?;
    let numbers = borrowed.zeroed::<f32>(3)?;
    // SAFETY: the buffer has that many elements, and `leak` below keeps cudarc from freeing it.
    let mut slice =
        unsafe { theirs.upgrade_device_ptr::<f32>(numbers.device_ptr(), numbers.len()) };
    let copied = theirs.memcpy_htod(&[1.0, 2.0, 3.0], &mut slice);
    slice.leak();
    copied?;
    assert_eq!(numbers.to_vec()?, [1.0, 2.0, 3.0]);

    println!(
        "cudarc wrote to {} bytes of ebbtide's memory",
        manager.stats().live_bytes
    );
    Ok(())
}
