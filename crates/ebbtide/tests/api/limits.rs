//! The limit, and asking whether a block fits.

use ebbtide::{Error, Manager};
use ebbtide_testkit::MIB;

use crate::support::{Card, MEBIBYTE};

#[test]
fn a_limit_counts_the_context_and_ends_with_its_guard() {
    let _card = Card::new();
    let manager = Manager::new(0).unwrap();
    let (stream, context_bytes) = (manager.stream().unwrap(), manager.stats().context_bytes);
    assert!(context_bytes > 0);
    manager.set_limit(Some(512 * MIB)).unwrap();

    let guard = manager.limit(context_bytes + 64 * MIB).unwrap();
    let _all = stream.alloc::<u8>(64 * MEBIBYTE).unwrap();
    assert!(
        matches!(stream.alloc::<u8>(1), Err(Error::OutOfMemory(text)) if text.contains("limit"))
    );
    drop(guard);

    assert_eq!(manager.stats().limit_bytes, 512 * MIB);
    stream.alloc::<u8>(1).unwrap();
    manager.set_limit(None).unwrap();
    stream.alloc::<u8>(600 * MEBIBYTE).unwrap();
}

#[test]
fn lowering_the_limit_gives_free_pages_back_and_keeps_live_ones() {
    let card = Card::new();
    let manager = Manager::new(0).unwrap();
    let stream = manager.stream().unwrap();
    let kept = stream.upload(&[7u8; 1000]).unwrap();
    drop(stream.alloc::<u8>(256 * MEBIBYTE).unwrap());

    manager.set_limit(Some(1)).unwrap();
    assert_eq!(card.taken_bytes(), 2 * MIB);
    assert_eq!(kept.to_vec().unwrap(), [7; 1000]);
}

#[test]
fn fits_counts_the_cache_and_agrees_with_an_allocation() {
    let _card = Card::new();
    let manager = Manager::new(0).unwrap();
    let stream = manager.stream().unwrap();
    let first = stream.alloc::<u8>(700 * MEBIBYTE).unwrap();
    assert!(!manager.fits(700 * MIB).unwrap());
    assert!(stream.alloc::<u8>(700 * MEBIBYTE).is_err());

    drop(first);
    assert!(manager.fits(900 * MIB).unwrap());
    stream.alloc::<u8>(900 * MEBIBYTE).unwrap();
    assert!(!manager.fits(u64::MAX).unwrap());
}
