//! Each error has its kind and its figures, and leaves the manager as it was.

use ebbtide::Manager;
use ebbtide_cuda::sys::{CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_UNKNOWN};
use ebbtide_testkit::Failure;

use crate::support::{Card, MEBIBYTE, assert_fails};

#[test]
fn a_missing_card_is_named() {
    let _card = Card::new();
    assert_fails!(Manager::new(2), InvalidArgument, "no GPU 2", "sees 2");
    assert_fails!(Manager::new(1 << 32), InvalidArgument, "4294967296");
}

#[test]
fn a_full_card_gives_the_figures() {
    let _card = Card::new();
    let stream = Manager::new(1).unwrap().stream().unwrap();
    let first = stream.alloc::<u8>(128 * MEBIBYTE).unwrap();
    let second = || stream.alloc::<u8>(200 * MEBIBYTE);
    assert_fails!(
        second(),
        OutOfMemory,
        "GPU 1",
        "asked for 200",
        "free of 256",
        "(128"
    );
    drop(first);
    assert!(second().is_ok());
}

#[test]
fn a_limit_binds_and_is_named() {
    let card = Card::new();
    let manager = Manager::builder(0).capacity(64 << 20).build().unwrap();
    let stream = manager.stream().unwrap();
    let all = stream.alloc::<u8>(64 * MEBIBYTE).unwrap();
    assert_fails!(stream.alloc::<u8>(1), OutOfMemory, "a limit of 64");
    drop(all);
    assert!(manager.stream().unwrap().alloc::<u8>(1).is_ok());
    assert_eq!(manager.stats().peak_held_bytes, 64 << 20);
    assert!(card.taken_bytes() <= 64 << 20);
}

#[test]
fn a_limit_of_nothing_allows_only_empty_buffers() {
    let _card = Card::new();
    let manager = Manager::builder(0).capacity(0).build().unwrap();
    let stream = manager.stream().unwrap();
    assert_fails!(stream.alloc::<u8>(1), OutOfMemory, "a limit of 0");
    assert!(stream.alloc::<u8>(0).is_ok());
}

#[test]
fn sizes_near_and_past_the_largest_number_are_refused() {
    let card = Card::new();
    let stream = Manager::new(0).unwrap().stream().unwrap();
    // This one would wrap round to 8 bytes.
    let len = (1 << 61) + 1;
    assert_fails!(
        stream.zeroed::<u64>(len),
        OutOfMemory,
        &len.to_string(),
        "8 bytes"
    );
    for len in [usize::MAX, usize::MAX - 511, 1 << 63] {
        assert_fails!(stream.alloc::<u8>(len), OutOfMemory, "asked for");
    }
    assert_eq!(card.taken_bytes(), 0);
}

#[test]
fn a_copy_of_another_length_gives_both() {
    let _card = Card::new();
    let stream = Manager::new(0).unwrap().stream().unwrap();
    let mut buffer = stream.upload(&[1, 2, 3]).unwrap();
    assert_fails!(
        buffer.copy_from(&[0; 4]),
        InvalidArgument,
        "4 elements",
        "of 3"
    );
    assert_fails!(buffer.copy_from(&[]), InvalidArgument, "0 elements", "of 3");
    assert_eq!(buffer.to_vec().unwrap(), [1, 2, 3]);
}

#[test]
fn a_drivers_refusal_names_the_call_and_leaks_nothing() {
    let _card = Card::new();
    let manager = Manager::new(0).unwrap();
    let stream = manager.stream().unwrap();
    for call in ["cuMemMap", "cuMemcpyHtoDAsync"] {
        let _failure = Failure::always(call, CUDA_ERROR_UNKNOWN);
        assert_fails!(stream.upload(&[1u8]), Driver, call, "CUDA_ERROR_UNKNOWN");
        assert_eq!(manager.stats().live_bytes, 0);
    }
    let _failure = Failure::always("cuStreamCreate", CUDA_ERROR_OUT_OF_MEMORY);
    assert_fails!(manager.stream(), OutOfMemory, "cuStreamCreate");
}

#[test]
fn a_driver_failure_during_a_drop_loses_nothing() {
    let _card = Card::new();
    let mut leaking_calls = Vec::new();
    for nth in 1.. {
        let manager = Manager::new(0).unwrap();
        let stream = manager.stream().unwrap();
        let buffer = stream.alloc::<u8>(MEBIBYTE).unwrap();
        let failure = Failure::at_any(nth, CUDA_ERROR_UNKNOWN);
        drop(buffer);
        let happened = failure.happened();
        manager.trim().unwrap();
        if manager.stats().held_bytes > 0 {
            leaking_calls.push(nth);
        }
        if !happened {
            break;
        }
    }
    assert_eq!(leaking_calls, [0u64; 0], "these failures leaked the buffer");
}
