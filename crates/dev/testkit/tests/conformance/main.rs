//! The driver's behaviour that ebbtide relies on. The same tests run on the simulated card and,
//! with `EBBTIDE_TEST_REAL_CARD=1`, on a real one that nothing else is using.

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod captures;
mod contexts;
mod entry_points;
mod faults;
mod kernels;
mod memory;
mod moves;
mod pages;
mod pools;
mod sharing;
mod streams;

fn driver() -> &'static ebbtide_cuda::Driver {
    ebbtide_testkit::driver(support::CARDS)
}
