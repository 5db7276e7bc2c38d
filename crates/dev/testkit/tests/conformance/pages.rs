//! Reserved addresses, physical pages and their mappings.

use ebbtide_cuda::{Page, PageFeatures, Reservation, Stream};
use ebbtide_testkit::{GIB, Hold};

use crate::support::*;

#[test]
fn addresses_cost_nothing() {
    let card = Card::new();
    let before = card.free_bytes();
    let range = Reservation::new(card.driver, 8192 * GIB).unwrap();
    assert_eq!(range.base() % PAGE, 0);
    assert_eq!(card.blocks_taken_since(before), 0);
}

#[test]
fn addresses_can_be_reserved_piece_by_piece_and_a_page_may_lie_across_two() {
    let card = Card::new();
    let range = Reservation::on_demand(card.driver, 70 << 40, GIB);
    // The first page and the last each lie across the end of a reservation.
    let pages = [
        (15 * PAGE, 8 * PAGE),
        (23 * PAGE, PAGE),
        (24 * PAGE, 9 * PAGE),
    ];
    let base = range.base();
    // The second round takes addresses that have been given back.
    for word in [41, 42] {
        for (offset, bytes) in pages {
            assert_eq!(range.claim(offset, bytes), Ok(true));
            range.map(offset, &card.page(bytes)).unwrap();
        }
        let stranger = Reservation::on_demand(card.driver, base, GIB);
        assert_eq!(stranger.claim(0, PAGE), Ok(false));
        assert_eq!(range.offset_of(base + 33 * PAGE - 1), Some(33 * PAGE - 1));
        assert_eq!(range.offset_of(base + 33 * PAGE), None);
        range.allow(15 * PAGE, 18 * PAGE, &[0]).unwrap();
        // Each end of this copy crosses from one reservation to the next.
        write(base + 32 * PAGE + 4, word, Stream::LEGACY);
        ok!(cuMemcpyDtoD_v2(
            base + 16 * PAGE - 4,
            base + 32 * PAGE - 4,
            12usize
        ));
        assert_eq!(read(base + 16 * PAGE + 4), word);
        for (offset, bytes) in pages {
            range.unmap(offset, bytes).unwrap();
        }
    }
}

#[test]
fn a_page_is_a_multiple_of_the_granularity_that_fits_the_card() {
    let card = Card::new();
    let code = |bytes| {
        Page::new(card.driver, 0, bytes, PageFeatures::NONE)
            .err()
            .map(|it| it.code)
    };
    let too_much = card.driver.total_bytes(0).unwrap().next_multiple_of(PAGE) + PAGE;
    assert_eq!(code(3 * PAGE), None);
    assert_eq!(code(PAGE / 2), Some(INVALID_VALUE));
    assert_eq!(code(too_much), Some(OUT_OF_MEMORY));
}

#[test]
fn a_page_comes_back_when_released_and_unmapped_everywhere() {
    let card = Card::new();
    let before = card.free_bytes();
    let (range, page) = (
        Reservation::new(card.driver, GIB).unwrap(),
        card.page(BLOCK),
    );
    assert_eq!(card.blocks_taken_since(before), 1);
    range.map(0, &page).unwrap();
    range.map(BLOCK, &page).unwrap();
    drop(page);
    range.unmap(0, BLOCK).unwrap();
    assert_eq!(card.blocks_taken_since(before), 1);
    range.unmap(BLOCK, BLOCK).unwrap();
    assert_eq!(card.blocks_taken_since(before), 0);
}

#[test]
fn a_page_keeps_its_data_when_it_moves() {
    let card = Card::new();
    let (range, page) = (Reservation::new(card.driver, GIB).unwrap(), card.page(PAGE));
    for offset in [0, 5 * PAGE] {
        range.map(offset, &page).unwrap();
        range.allow(offset, PAGE, &[0]).unwrap();
    }
    write(range.base() + 8, 42, Stream::LEGACY);
    assert_eq!(read(range.base() + 5 * PAGE + 8), 42);
    range.unmap(0, PAGE).unwrap();
    assert_eq!(read(range.base() + 5 * PAGE + 8), 42);
    range.unmap(5 * PAGE, PAGE).unwrap();
}

#[test]
fn a_page_maps_whole_and_only_at_a_vacant_address() {
    let card = Card::new();
    let range = card.mapped(2 * PAGE);
    let vacant = range.base() + 8 * PAGE;
    // Pinned, with no shareable handle, on card 0.
    let properties = [1i32, 0, 1, 0, 0, 0, 0, 0];
    let page = get!(u64, cuMemCreate(2 * PAGE, &properties, 0u64));
    assert_ne!(cu!(cuMemMap(vacant, PAGE, 0u64, page, 0u64)), 0);
    assert_ne!(cu!(cuMemMap(vacant, PAGE, PAGE, page, 0u64)), 0);
    assert_ne!(cu!(cuMemMap(range.base(), 2 * PAGE, 0u64, page, 0u64)), 0);
    ok!(cuMemRelease(page));
    assert!(range.allow(8 * PAGE, PAGE, &[0]).is_err());
    assert!(range.unmap(0, PAGE).is_err());
    assert_ne!(cu!(cuMemAddressFree(range.base(), GIB)), 0);
    range.unmap(0, 2 * PAGE).unwrap();
}

#[test]
fn one_call_covers_a_run_of_pages() {
    let card = Card::new();
    let range = card.mapped(PAGE);
    range.map(PAGE, &card.page(2 * PAGE)).unwrap();
    range.allow(0, 3 * PAGE, &[0]).unwrap();
    ok!(cuMemsetD8_v2(range.base() + PAGE - 2, 3u8, 4usize));
    assert_eq!(read(range.base() + PAGE - 2), 0x0303_0303);
    range.unmap(0, 3 * PAGE).unwrap();
}

#[test]
fn a_host_page_maps_beside_the_cards_and_costs_the_card_nothing() {
    const HOST_NUMA_ID: i32 = 134;
    let card = Card::new();
    let range = card.mapped(PAGE);
    let before = card.free_bytes();
    // A host without NUMA answers -1, and takes node 0.
    let node = get!(i32, cuDeviceGetAttribute(HOST_NUMA_ID, 0i32)).max(0);
    // Pinned, with no shareable handle, on that node.
    let properties = [1i32, 0, 3, node, 0, 0, 0, 0];
    let granularity = get!(u64, cuMemGetAllocationGranularity(&properties, 0i32));
    assert_eq!(PAGE % granularity, 0);
    let page = get!(u64, cuMemCreate(BLOCK, &properties, 0u64));
    ok!(cuMemMap(range.base() + PAGE, BLOCK, 0u64, page, 0u64));
    ok!(cuMemRelease(page));
    range.allow(PAGE, BLOCK, &[0]).unwrap();
    ok!(cuMemsetD8_v2(range.base() + PAGE - 4, 3u8, 8usize));
    assert_eq!(read(range.base() + PAGE - 4), 0x0303_0303);
    assert_eq!(read(range.base() + PAGE), 0x0303_0303);
    assert_eq!(card.blocks_taken_since(before), 0);
    // The hooks correct the type and the ordinal, but only in a call that has succeeded.
    let (address, [kind, pointer, ordinal]) = (range.base() + PAGE, [2i32, 3, 9]);
    assert_eq!(get!(u32, cuPointerGetAttribute(kind, address)), 1);
    assert_eq!(get!(u64, cuPointerGetAttribute(pointer, address)), address);
    get!(i32, cuPointerGetAttribute(ordinal, address));
    range.unmap(0, PAGE + BLOCK).unwrap();
}

#[test]
fn page_calls_do_not_wait_for_work() {
    let card = Card::new();
    let stream = card.stream();
    let _busy = Hold::new(stream.get());
    card.mapped(PAGE).unmap(0, PAGE).unwrap();
    assert_eq!(card.driver.stream_is_idle(stream.get()), Ok(false));
}

#[test]
fn a_mapping_answers_as_its_page_and_has_no_legacy_handle() {
    let card = Card::new();
    let (range, mut bytes) = (card.mapped(PAGE), 0u64);
    range.map(PAGE, &card.page(2 * PAGE)).unwrap();
    range.allow(PAGE, 2 * PAGE, &[0]).unwrap();
    let inside = range.base() + 2 * PAGE + 1;
    let base = get!(u64, cuMemGetAddressRange_v2(&raw mut bytes, inside));
    assert_eq!((base, bytes), (range.base() + PAGE, 2 * PAGE));
    let attribute = |which: i32| get!(u64, cuPointerGetAttribute(which, inside));
    assert_eq!([2, 9, 11, 12].map(attribute), [2, 0, range.base(), GIB]);
    assert_ne!(cu!(cuIpcGetMemHandle(&mut [0u64; 8], range.base())), 0);
    range.unmap(0, 3 * PAGE).unwrap();
}
