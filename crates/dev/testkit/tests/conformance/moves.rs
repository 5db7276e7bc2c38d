//! What moving live pages relies on.

use ebbtide_cuda::sys::{CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_UNIFIED, CUDA_MEMCPY3D, CUstream};
use ebbtide_cuda::{Event, OwnedStream, Page, PageFeatures, Reservation, Stream};
use ebbtide_testkit::GIB;

use crate::support::*;

const LARGE_PAGE: u64 = 8 * PAGE;

fn host_page(card: &Card, bytes: u64) -> Page {
    let features = PageFeatures {
        exportable: true,
        rdma: false,
    };
    Page::on_host(card.driver, 0, bytes, features).unwrap()
}

fn map(range: &Reservation, offset: u64, page: &Page) {
    range.map(offset, page).unwrap();
    range.allow(offset, page.bytes(), &[0]).unwrap();
}

/// Fills `page` from `offset` on, and puts it in the place of the `old` mapping, as the manager does.
fn replace(card: &Card, range: &Reservation, old: (u64, u64), offset: u64, page: &Page) {
    let staging = Reservation::new(card.driver, LARGE_PAGE).unwrap();
    map(&staging, 0, page);
    let own = OwnedStream::new(card.driver).ok();
    let stream = own.as_ref().map_or(Stream::LEGACY, OwnedStream::get);
    let (source, bytes) = (range.base() + offset, page.bytes());
    ok!(cuMemcpyDtoDAsync_v2(
        staging.base(),
        source,
        bytes,
        stream.as_raw()
    ));
    let copied = Event::new(card.driver, card.context).unwrap();
    copied.record(stream).unwrap();
    copied.wait().unwrap();
    range.unmap_only(old.0, old.1).unwrap();
    map(range, offset, page);
    range.divide_claim(old.0, [(offset, bytes)].into_iter());
    staging.unmap(0, bytes).unwrap();
}

#[test]
fn a_page_is_replaced_at_its_address_by_a_host_page_and_by_a_part_of_itself() {
    let card = Card::new();
    let at_once = Reservation::new(card.driver, GIB).unwrap();
    for range in [at_once, Reservation::on_demand(card.driver, 71 << 40, GIB)] {
        assert_eq!(range.claim(0, LARGE_PAGE), Ok(true));
        map(&range, 0, &card.page(LARGE_PAGE));
        let (whole, part, word) = (
            (0, LARGE_PAGE),
            (3 * PAGE, PAGE),
            range.base() + 3 * PAGE + 8,
        );
        // The host page is used again, as one from a cache is.
        let host = host_page(&card, LARGE_PAGE);
        for (round, page) in (1..).zip([&host, &card.page(LARGE_PAGE), &host]) {
            write(word, round, Stream::LEGACY);
            card.synchronize();
            replace(&card, &range, whole, 0, page);
            assert_eq!(read(word), round);
        }
        replace(&card, &range, whole, part.0, &card.page(PAGE));
        assert_eq!(read(word), 3);
        // What the part has left can have other pages.
        assert_eq!(range.claim(0, 2 * PAGE), Ok(true));
        map(&range, 0, &card.page(2 * PAGE));
        range.unmap(0, 2 * PAGE).unwrap();
        range.unmap(part.0, part.1).unwrap();
    }
}

#[test]
fn a_page_goes_to_the_host_on_a_full_card_and_its_memory_can_be_had_at_once() {
    let card = Card::new();
    let range = card.mapped(LARGE_PAGE);
    write(range.base(), 7, Stream::LEGACY);
    card.synchronize();
    let mut ballast = Vec::new();
    for bytes in [GIB, LARGE_PAGE, PAGE] {
        let page = || Page::new(card.driver, 0, bytes, PageFeatures::NONE).ok();
        ballast.extend(std::iter::from_fn(page));
    }
    replace(
        &card,
        &range,
        (0, LARGE_PAGE),
        0,
        &host_page(&card, 7 * PAGE),
    );
    replace(&card, &range, (0, 7 * PAGE), 0, &card.page(7 * PAGE));
    assert_eq!(read(range.base()), 7);
    range.unmap(0, 7 * PAGE).unwrap();
}

#[test]
fn a_copy_node_cannot_be_updated_across_sides_until_its_parameters_are_set_again() {
    update_across_sides(|to, from, stream| ok!(cuMemcpyDtoDAsync_v2(to, from, 8usize, stream)));
}

#[test]
fn nor_can_one_whose_direction_the_driver_has_found() {
    update_across_sides(|to, from, stream| ok!(cuMemcpyAsync(to, from, 8usize, stream)));
}

fn update_across_sides(queue_copy: impl Fn(u64, u64, CUstream)) {
    let card = Card::new();
    let (source, target) = (card.mapped(PAGE), card.mapped(PAGE));
    let own = OwnedStream::new(card.driver).unwrap();
    let stream = own.get().as_raw();
    write(source.base(), 7, Stream::LEGACY);
    card.synchronize();
    replace(&card, &source, (0, PAGE), 0, &host_page(&card, PAGE));
    ok!(cuStreamBeginCapture_v2(stream, 0));
    queue_copy(target.base(), source.base(), stream);
    let mut graph = std::ptr::null_mut();
    ok!(cuStreamEndCapture(stream, &raw mut graph));
    // SAFETY: the graph is ours.
    let [(node, captured)] = unsafe { card.driver.copy_nodes(graph) }[..] else {
        panic!("the graph has one copy");
    };
    assert_eq!(
        (captured.srcDevice, captured.WidthInBytes),
        (source.base(), 8)
    );
    let kinds = [CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_UNIFIED];
    assert!(
        kinds.contains(&captured.srcMemoryType),
        "{}",
        captured.srcMemoryType
    );
    replace(&card, &source, (0, PAGE), 0, &card.page(PAGE));

    let copy = CUDA_MEMCPY3D {
        dstDevice: target.base() + 8,
        ..captured
    };
    let update = || {
        let executable = get!(usize, cuGraphInstantiateWithFlags(graph, 0u64));
        let context = card.context.as_raw();
        let code = cu!(cuGraphExecMemcpyNodeSetParams(
            executable,
            node,
            &raw const copy,
            context
        ));
        ok!(cuGraphLaunch(executable, stream));
        ok!(cuStreamSynchronize(stream));
        ok!(cuGraphExecDestroy(executable));
        code
    };
    assert_eq!((update(), read(target.base())), (1, 7));
    ok!(cuGraphMemcpyNodeSetParams(node, &raw const captured));
    assert_eq!((update(), read(target.base() + 8)), (0, 7));
    ok!(cuGraphDestroy(graph));
    [source, target]
        .iter()
        .for_each(|it| it.unmap(0, PAGE).unwrap());
}
