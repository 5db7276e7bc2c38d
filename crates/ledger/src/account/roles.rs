//! What PyTorch's memory is for.

use std::fmt;

use ebbtide_settings::Bytes;
use serde::{Deserialize, Serialize};

use crate::Printable;

/// PyTorch's live and spilled memory on one card. A storage counts once, in the first role that fits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Roles {
    /// Those of modules and optimisers.
    pub parameters_bytes: u64,
    /// The parameters' `.grad`.
    pub gradients_bytes: u64,
    /// What optimisers keep between steps.
    pub optimizer_state_bytes: u64,
    /// What autograd graphs have saved for a backward pass.
    pub saved_activations_bytes: u64,
    /// The rest.
    pub other_bytes: u64,
    /// The largest modules, largest first. None is part of another.
    pub modules: Vec<Module>,
}

/// A `torch.nn.Module`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Module {
    /// An expression that leads to it, such as `model.layers`.
    pub name: String,
    /// The name of its class.
    pub class: String,
    /// Its parameters, with their gradients and optimiser state.
    pub size_bytes: u64,
}

impl fmt::Display for Roles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let roles = [
            (self.parameters_bytes, "parameters"),
            (self.gradients_bytes, "gradients"),
            (self.optimizer_state_bytes, "optimiser state"),
            (self.saved_activations_bytes, "saved activations"),
            (self.other_bytes, "other"),
        ];
        let roles: Vec<_> = (roles.iter().filter(|(bytes, _)| *bytes > 0))
            .map(|&(bytes, role)| format!("{} {role}", Bytes(bytes)))
            .collect();
        writeln!(f, "  PyTorch by role: {}.", roles.join(", "))?;
        let modules: Vec<_> = (self.modules.iter())
            .map(|it| format!("{} `{}` ({})", Bytes(it.size_bytes), it.name, it.class))
            .collect();
        if !modules.is_empty() {
            writeln!(f, "  Largest modules: {}.", Printable(&modules.join(", ")))?;
        }
        Ok(())
    }
}
