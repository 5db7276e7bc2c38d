//! Launches, and what can be found out about their arguments, also in a capture.

use std::ffi::{CStr, c_void};
use std::ptr::null;

use ebbtide_cuda::{KernelKind, Stream};

use crate::support::*;

const PTX: &str = concat!(include_str!("../../kernels.ptx"), "\0");
const GLOBAL_MODE: i32 = 0;

/// The same kernel as a `CUfunction` and as a `CUkernel`. They stay loaded.
fn load(name: &CStr) -> [usize; 2] {
    let (name, none) = (name.as_ptr(), null::<c_void>());
    let module = get!(usize, cuModuleLoadData(PTX.as_ptr()));
    let library = get!(
        usize,
        cuLibraryLoadData(PTX.as_ptr(), none, none, 0u32, none, none, 0u32)
    );
    [
        get!(usize, cuModuleGetFunction(module, name)),
        get!(usize, cuLibraryGetKernel(library, name)),
    ]
}

fn parameter_bytes(card: &Card, kernel: usize) -> Vec<usize> {
    // SAFETY: the kernel stays loaded.
    unsafe { card.driver.parameter_bytes(kernel as *mut c_void) }.collect()
}

fn local_bytes(card: &Card, [function, kernel]: [usize; 2]) -> [Option<u64>; 2] {
    let kinds = [
        (function, KernelKind::Function),
        (kernel, KernelKind::Kernel),
    ];
    // SAFETY: the kernels stay loaded.
    kinds.map(|(handle, kind)| unsafe { card.driver.local_bytes(handle as *mut c_void, kind) })
}

fn launch(kernel: usize, stream: Stream, arguments: *const *const u64, extra: *const usize) {
    let stream = stream.as_raw();
    ok!(cuLaunchKernel(
        kernel, 1u32, 1u32, 1u32, 32u32, 1u32, 1u32, 0u32, stream, arguments, extra
    ));
}

/// Queues the addition of 1 to a word.
fn increment(add: usize, address: u64, stream: Stream) {
    let values = [address, address, 1, 1];
    launch(
        add,
        stream,
        values.each_ref().map(|it| &raw const *it).as_ptr(),
        null(),
    );
}

#[test]
fn a_handle_of_either_kind_tells_the_sizes_of_its_parameters() {
    let card = Card::new();
    for (name, sizes) in [
        (c"add", &[8, 8, 8, 4][..]),
        (c"add_packed", &[32]),
        (c"nothing", &[]),
    ] {
        for kernel in load(name) {
            assert_eq!(parameter_bytes(&card, kernel), sizes, "{name:?}");
        }
    }
}

#[test]
fn arguments_come_one_by_one_in_a_structure_or_in_a_buffer() {
    let _card = Card::new();
    let (address, stream) = (allocate(PAGE), Stream::LEGACY);
    let (values, bytes) = ([address, address, 1, 1], 28usize);
    write(address, 10, stream);
    for (add, add_packed) in load(c"add").into_iter().zip(load(c"add_packed")) {
        increment(add, address, stream);
        launch(add_packed, stream, [values.as_ptr()].as_ptr(), null());
        let extra = [1, values.as_ptr() as usize, 2, &raw const bytes as usize, 0];
        launch(add, stream, null(), extra.as_ptr());
    }
    assert_eq!(read(address), 16);
    ok!(cuMemFree_v2(address));
}

#[test]
fn a_capture_survives_questions_about_its_graph_and_its_kernels() {
    let card = Card::new();
    let ([stream, joined, other], address) = ([(); 3].map(|()| card.stream()), allocate(PAGE));
    let (stream, joined, kernels) = (stream.get(), joined.get(), load(c"add"));
    write(address, 10, Stream::LEGACY);
    kernels
        .iter()
        .for_each(|&add| increment(add, address, Stream::LEGACY));
    card.synchronize();
    let [fork, join] = [(); 2].map(|()| card.event());

    ok!(cuStreamBeginCapture_v2(stream.as_raw(), GLOBAL_MODE));
    fork.record(stream)
        .and_then(|()| fork.precede(joined))
        .unwrap();
    let sizes = kernels.map(|add| {
        increment(add, address, joined);
        let _relaxed = card.driver.relax().unwrap();
        parameter_bytes(&card, add)
    });
    let relaxed = card.driver.relax().unwrap();
    assert_eq!(local_bytes(&card, kernels), [Some(0); 2]);
    drop(relaxed);
    let graphs =
        [stream, joined, other.get(), Stream::PER_THREAD].map(|it| card.driver.captured_graph(it));
    join.record(joined)
        .and_then(|()| join.precede(stream))
        .unwrap();
    let mut graph = 0usize;
    ok!(cuStreamEndCapture(stream.as_raw(), &raw mut graph));

    assert_eq!(sizes, [[8, 8, 8, 4]; 2]);
    assert_eq!(graphs, [Some(graph), Some(graph), None, None]);
    let executable = get!(usize, cuGraphInstantiateWithFlags(graph, 0u64));
    ok!(cuGraphDestroy(graph));
    ok!(cuGraphLaunch(executable, stream.as_raw()));
    card.synchronize();
    assert_eq!(read(address), 14);
    ok!(cuGraphExecDestroy(executable));
    ok!(cuMemFree_v2(address));
}

#[test]
fn a_launch_itself_takes_local_memory_for_far_more_threads_than_it_has() {
    isolated(|| {
        let card = Card::new();
        let (kernels, index) = (load(c"local_array"), 1u64);
        let free_bytes = card.free_bytes();
        launch(
            kernels[0],
            Stream::LEGACY,
            [&raw const index].as_ptr(),
            null(),
        );
        let threads = free_bytes.saturating_sub(card.free_bytes()) / (16 << 10);
        assert!((1 << 10..1 << 20).contains(&threads), "{threads}");
        assert_eq!(local_bytes(&card, kernels), [Some(16 << 10); 2]);
        card.synchronize();
    });
}
