//! Moving buffers between streams, and streams that another library owns.

use std::ptr;

use ebbtide::Manager;
use ebbtide_cuda::OwnedStream;

use crate::support::{Card, assert_fails, driver, handle, hold, queue_fill};

#[test]
fn a_move_makes_the_new_stream_wait_and_not_the_host() {
    let _card = Card::new();
    let manager = Manager::new(0).unwrap();
    let (old, new) = (manager.stream().unwrap(), manager.stream().unwrap());
    let mut buffer = old.upload(&[1u8; 64]).unwrap();
    let hold = hold(&old);
    queue_fill(&buffer, 2);
    buffer.move_to(&new).unwrap();
    assert_eq!(buffer.stream().as_raw(), new.as_raw());
    assert!(!driver().stream_is_idle(handle(&new)).unwrap());
    drop(hold);
    assert_eq!(buffer.to_vec().unwrap(), [2; 64]);
}

#[test]
fn a_moved_buffer_is_freed_in_the_new_streams_order() {
    let _card = Card::new();
    let manager = Manager::new(0).unwrap();
    let (old, new) = (manager.stream().unwrap(), manager.stream().unwrap());
    let mut buffer = old.alloc::<u8>(4096).unwrap();
    buffer.move_to(&new).unwrap();
    let _hold = hold(&new);
    drop(buffer);
    old.synchronize().unwrap();
    assert!(manager.stats().pending_bytes >= 4096);
}

#[test]
fn a_move_to_another_manager_is_refused_and_changes_nothing() {
    let _card = Card::new();
    let [own, foreign] = [0, 1].map(|card| Manager::new(card).unwrap().stream().unwrap());
    let mut buffer = own.upload(&[7u8]).unwrap();
    assert_fails!(buffer.move_to(&foreign), InvalidArgument, "another manager");
    assert_eq!(buffer.stream().as_raw(), own.as_raw());
    assert_eq!(buffer.to_vec().unwrap(), [7]);
}

#[test]
fn a_borrowed_stream_is_used_and_not_destroyed() {
    let card = Card::new();
    let _entered = driver().enter(card.context).unwrap();
    let (manager, theirs) = (
        Manager::new(0).unwrap(),
        OwnedStream::new(driver()).unwrap(),
    );
    // SAFETY: `theirs` outlives the result and its buffer.
    let borrowed = unsafe { manager.borrow_stream(theirs.get().as_raw()) }.unwrap();
    assert_eq!(borrowed.as_raw(), theirs.get().as_raw());
    assert_eq!(borrowed.upload(&[5u8]).unwrap().to_vec().unwrap(), [5]);
    drop((borrowed, manager));
    assert_eq!(driver().stream_is_idle(theirs.get()), Ok(true));
    assert_eq!(card.taken_bytes(), 0);
}

#[test]
fn null_is_the_managers_default_stream_whatever_context_is_current() {
    let card = Card::new();
    let _entered = driver().enter(card.context).unwrap();
    let manager = Manager::new(1).unwrap();
    // SAFETY: null is allowed.
    let default = unsafe { manager.borrow_stream(ptr::null_mut()) }.unwrap();
    let buffer = default.upload(&[3u32]).unwrap();
    assert_eq!(buffer.to_vec().unwrap(), [3]);
    assert_eq!((manager.stats().live_bytes, card.taken_bytes()), (4, 0));
    drop(buffer);
    assert_eq!(manager.stats().live_bytes, 0);
    assert_eq!(driver().current_context(), Some(card.context));
}

#[test]
fn streams_that_cannot_be_borrowed_are_refused() {
    let _card = Card::new();
    let manager = Manager::new(0).unwrap();
    let far = Manager::new(1).unwrap().stream().unwrap();
    for (raw, reason) in [
        (far.as_raw(), "not in the primary context"),
        (ebbtide_cuda::Stream::PER_THREAD.as_raw(), "per-thread"),
    ] {
        // SAFETY: both are streams, and outlive the result.
        let borrowed = unsafe { manager.borrow_stream(raw) };
        assert_fails!(borrowed, InvalidArgument, reason);
    }
}
