//! What is remembered of each allocation beyond the pool's own entry, and the recording.

pub mod blocks;
pub mod events;
pub mod pages;
pub mod pinned;
pub mod recorder;
mod scan;
pub mod watch;

use ebbtide_sites::SiteId;

pub use self::scan::scan;

/// A block that no stream orders, or one that the driver serves.
#[derive(Clone, Copy)]
pub struct Found {
    /// What a recording calls it. For a page that the program has created, that is no address.
    pub name: u64,
    /// Where it starts, or 0 for a page that is not mapped.
    pub address: u64,
    pub bytes: u64,
    pub site: SiteId,
    pub synchronous: bool,
    pub source: Source,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Driver,
    Pool,
}
