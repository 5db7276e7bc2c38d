//! How many addresses a heap reserves.

use std::sync::atomic::{AtomicU64, Ordering};

use ebbtide_cuda::{Driver, Error, Reservation};
use ebbtide_pool::{GRANULE, LEAST_ADDRESS_BYTES};

/// A moved page's old address stays in use until the GPU catches up, so this is many times the size.
pub(super) fn wanted_bytes(most_bytes: u64) -> u64 {
    (most_bytes.min(1 << 40).next_multiple_of(GRANULE) * 32).clamp(256 << 30, 8 << 40)
}

/// Addresses count towards `ulimit -v`. A heap takes its own at once only if they are at most this
/// fraction of what that leaves.
const NEGLIGIBLE_SHARE: u64 = 16;

/// Reserves what a heap of `most_bytes` wants: at once, or under a limit as its pages need them.
pub(super) fn reserve(driver: &'static Driver, most_bytes: u64) -> Result<Reservation, Error> {
    let (left, wanted) = (ebbtide_os::addresses_left_bytes(), wanted_bytes(most_bytes));
    let on_demand = (wanted > left / NEGLIGIBLE_SHARE).then(|| on_demand(driver, wanted));
    (on_demand.flatten()).map_or_else(|| at_once(driver, most_bytes, left), Ok)
}

/// `None` if the driver does not reserve where it is asked to.
fn on_demand(driver: &'static Driver, bytes: u64) -> Option<Reservation> {
    /// Linux puts executables above 85 TiB, and other mappings below the stack or, if that has no
    /// limit, at 21 or 43 TiB.
    static NEXT: AtomicU64 = AtomicU64::new(48 << 40);
    let bytes = bytes.min(4 << 40).next_multiple_of(1 << 30);
    let range = Reservation::on_demand(driver, NEXT.fetch_add(bytes, Ordering::Relaxed), bytes);
    let probes = [0, bytes - GRANULE];
    let works = probes
        .iter()
        .all(|&at| range.claim(at, GRANULE) == Ok(true));
    probes.into_iter().for_each(|at| range.unclaim(at));
    works.then_some(range)
}

/// It takes at most half of the `left` addresses, and down to a quarter if the driver could not
/// otherwise place `most_bytes` itself.
fn at_once(driver: &'static Driver, most_bytes: u64, left: u64) -> Result<Reservation, Error> {
    let allowed = left.saturating_sub(most_bytes).clamp(left / 4, left / 2);
    let mut bytes = wanted_bytes(most_bytes).min(allowed);
    loop {
        bytes = (bytes / GRANULE * GRANULE).max(LEAST_ADDRESS_BYTES);
        match Reservation::new(driver, bytes) {
            Err(error) if error.is_out_of_memory() && bytes > LEAST_ADDRESS_BYTES => bytes /= 2,
            outcome => return outcome,
        }
    }
}
