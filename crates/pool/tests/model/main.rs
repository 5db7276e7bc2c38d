//! Random calls on the pool, checked against a plain model of pages, mappings, lanes and fences.
//! Only promises are asserted, never where a block lands or how large a page is.
//!
//! Each run tries the same sequences. `PROPTEST_RNG_SEED` and `PROPTEST_CASES` choose others.

mod account;
mod memory;
mod order;
mod paging;
mod steps;
mod world;

use proptest::collection::vec;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use world::World;

fn check(address_bytes: u64) {
    let mut config = Config {
        failure_persistence: None,
        ..Config::default()
    };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(address_bytes);
    }
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 600;
    }
    let outcome = TestRunner::new(config).run(&vec(steps::any_step(), 0..200), |steps| {
        let mut world = World::new(address_bytes);
        steps.iter().for_each(|step| world.take(step));
        world.wind_up();
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}

#[test]
fn the_pool_keeps_its_promises() {
    check(world::ROOMY_ADDRESS_BYTES);
}

/// Here unmapped addresses are soon used again, and some plans find none.
#[test]
fn the_pool_keeps_its_promises_when_addresses_are_scarce() {
    check(1 << 30);
}
