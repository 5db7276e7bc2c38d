//! What made the context grow.

use std::fmt;

use ebbtide_settings::Bytes;
use serde::{Deserialize, Serialize};

use super::Origin;
use crate::Printable;

/// A large part of the context, and the call that took it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContextSource {
    /// Who made the call.
    #[serde(flatten)]
    pub origin: Origin,
    /// The kernel, or the module's file, where it is known.
    pub name: Option<String>,
    /// `local memory`, `compiled code and constants`, or else the cause.
    pub what: String,
    /// For local memory, what each thread of the kernel needs.
    pub local_bytes: Option<u64>,
    /// How much.
    pub context_bytes: u64,
}

impl fmt::Display for ContextSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (size, what) = (Bytes(self.context_bytes), Printable(&self.what));
        write!(f, "{size} of it is {what}")?;
        if let Some(name) = &self.name {
            write!(f, " for `{}`", Printable(name))?;
        }
        write!(f, ", from {}.", self.origin)?;
        self.local_bytes.iter().try_for_each(|&bytes| {
            write!(
                f,
                " The driver reserves the kernel's {} for every thread that the card can run, so \
                 make its local arrays smaller.",
                Bytes(bytes)
            )
        })
    }
}
