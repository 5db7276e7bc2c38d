//! How memory returns to the driver: by a trim, in the background, and with the manager's end.

use std::thread;
use std::time::Duration;

use ebbtide::Manager;
use ebbtide_testkit::{calls, eventually};

use crate::support::{Card, MEBIBYTE, driver, hold, queue_fill};

#[test]
fn a_trim_returns_free_pages_and_says_how_much() {
    let card = Card::new();
    let manager = Manager::new(0).unwrap();
    assert_eq!(manager.trim(), Ok(0));
    let stream = manager.stream().unwrap();
    let kept = stream.upload(&[9u8; 1024]).unwrap();
    assert!(card.taken_bytes() <= 4 << 20, "a tiny program stays tiny");
    drop(stream.alloc::<u8>(200 * MEBIBYTE).unwrap());

    let before = manager.stats();
    assert_eq!(before.held_bytes, card.taken_bytes());
    let released_bytes = manager.trim().unwrap();
    let after = manager.stats();
    assert_eq!(released_bytes, before.held_bytes - after.held_bytes);
    assert_eq!(after.held_bytes, card.taken_bytes());
    assert!(after.held_bytes <= 4 << 20);
    assert_eq!(after.peak_live_bytes, (200 << 20) + 1024);
    assert_eq!(kept.to_vec().unwrap(), [9; 1024]);
}

#[test]
fn keep_returns_memory_unasked_once_the_gpu_has_finished() {
    let card = Card::new();
    let manager = Manager::builder(0).keep(Duration::ZERO).build().unwrap();
    let stream = manager.stream().unwrap();
    let buffer = stream.alloc::<u8>(64 * MEBIBYTE).unwrap();
    let hold = hold(&stream);
    queue_fill(&buffer, 1);
    let polls = calls("cuEventQuery");
    drop(buffer);
    eventually("the thread looks", || calls("cuEventQuery") > polls + 3);
    assert!(card.taken_bytes() >= 64 << 20);

    drop(hold);
    eventually("the memory returns", || card.taken_bytes() == 0);
    stream.synchronize().unwrap();
}

#[test]
fn memory_stays_cached_by_default_and_with_a_long_keep() {
    for builder in [Manager::builder(0), Manager::builder(0).keep(Duration::MAX)] {
        let card = Card::new();
        let manager = builder.build().unwrap();
        drop(manager.stream().unwrap().alloc::<u8>(8 * MEBIBYTE).unwrap());
        // Gives a thread that ought to release nothing the chance to show that it does.
        thread::sleep(Duration::from_millis(300));
        assert!(manager.stats().cached_bytes >= 8 << 20);
        drop(manager);
        assert_eq!(card.taken_bytes(), 0);
    }
}

#[test]
fn the_pool_ends_with_its_last_buffer_and_returns_everything() {
    let card = Card::new();
    let manager = Manager::new(0).unwrap();
    let stream = manager.clone().stream().unwrap();
    drop(stream.alloc::<u8>(100 * MEBIBYTE).unwrap());
    let last = stream.upload(&[4u8; 16]).unwrap();
    drop((manager, stream));
    assert_eq!(last.to_vec().unwrap(), [4; 16]);
    queue_fill(&last, 5);
    drop(last);
    assert_eq!(card.taken_bytes(), 0);
    driver().synchronize(card.context).unwrap();
}

#[test]
fn a_manager_keeps_no_context_alive_after_its_end() {
    let _card = Card::new();
    let manager = Manager::new(1).unwrap();
    drop(manager.stream().unwrap().zeroed::<u8>(1).unwrap());
    assert_eq!(driver().primary_is_active(1), Ok(true));
    drop(manager);
    assert_eq!(driver().primary_is_active(1), Ok(false));
}
