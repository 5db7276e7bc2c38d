//! PyTorch's tensors in the pool.
//!
//! PyTorch's pluggable allocator loses statistics, compiled graphs, IPC and the error type. So its
//! native allocator stays in place, and some of its virtual methods are replaced with ours. What the
//! pool does not serve goes on to the native allocator, and is watched there.
//!
//! | Module | Job |
//! |---|---|
//! | `slots` | Our methods, and their installation |
//! | `tensors` | Decides who serves a request, and serves it |
//! | `choices` | Says when the program wants what only the native allocator can do |
//! | `probe` | Proves PyTorch's layouts on one block, before any is pooled |
//! | `refusal` | Has the native allocator throw PyTorch's own error |
//! | `uses` | Holds back a freed block that other streams may still use |
//! | `private` | Follows graphs' pools and `MemPool`, which stay with PyTorch |
//! | `received` | Closes the IPC handles of received tensors without waiting for the GPU |
//! | `stats` | Adds the pooled blocks to PyTorch's statistics |
//! | `watcher`, `blocks` | Hear of the blocks inside the native allocator's segments |
//! | `native`, `vtable`, `c10` | Find PyTorch's functions by their signatures, and declare its types |
//!
//! A C++ exception may pass through any call of PyTorch's, so none is made under `catch_unwind`.

mod blocks;
mod c10;
mod choices;
mod native;
mod private;
mod probe;
mod received;
mod refusal;
mod slots;
mod stats;
mod tensors;
mod uses;
mod vtable;
mod watcher;

use std::sync::{Once, OnceLock};

use ebbtide_os::process::say;
use ebbtide_settings::PoolMode;
use ebbtide_sites::SiteId;

pub use self::c10::{CURRENT_STREAM, REPORT};
pub use self::choices::{apply_settings, set_pooling};
pub use self::private::{
    PrivatePool, add_earlier_private, note_capture, private_pool_in, released_pools,
};
pub use self::received::close_later;
pub use self::refusal::{Growth, exceeds_the_fraction, growth};
pub use self::slots::{bypass_on_this_thread, hook_allocator};
pub use self::stats::rounded;
pub use self::tensors::pooled_tensors;
pub use self::uses::{finish_a_free, pending_bytes, waiting_on};
pub use self::watcher::{add_earlier, blocks, hook_profiler, is_segment};
use crate::state::State;

/// How the ledger names it.
pub const LIBRARY: &str = "PyTorch";

/// Why this PyTorch cannot be pooled, if that has been found.
static UNSUPPORTED: OnceLock<String> = OnceLock::new();

/// The methods of PyTorch's allocator that are newer than this adapter.
pub fn unknown_methods() -> &'static [String] {
    native::get().map_or(&[], |native| &native.unknown)
}

/// A block has come from the driver. Only a program that uses the GPU hears that it is not pooled.
pub fn note_forwarded(state: &State, site: SiteId) {
    static SAID: Once = Once::new();
    if let Some(reason) = UNSUPPORTED.get()
        && state.pool() != PoolMode::None
        && ebbtide_sites::is_allocator_of(site, LIBRARY)
    {
        SAID.call_once(|| say(format_args!("PyTorch is only counted: {reason}")));
    }
}

/// A sentence for the account, if PyTorch's new tensors come from its own allocator.
pub fn why_unpooled(state: &State) -> Option<String> {
    let reason = (UNSUPPORTED.get().map(String::as_str)).or_else(choices::why_native)?;
    (state.pool() != PoolMode::None && ebbtide_sites::has_allocated(LIBRARY))
        .then(|| format!("PyTorch's tensors come from its own allocator: {reason}."))
}
