//! What PyTorch's blocks are for, going by where they were allocated. A recording has no objects to ask.

use serde::Serialize;

use super::frames::own_path;
use crate::Frame;

/// A part of training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Building, loading or moving a module.
    Parameters,
    /// A module's forward pass.
    Activations,
    /// The backward pass.
    Gradients,
    /// An optimiser's step.
    OptimizerState,
    /// Anywhere else.
    Other,
}

impl Role {
    /// The role of what is allocated under this frame, unless a frame inside it has another.
    pub(super) fn under(frame: &Frame) -> Option<Self> {
        let name = frame.function.rsplit('.').next().unwrap_or_default();
        let in_torch = own_path(frame).rsplit_once("/torch/").map_or("", |it| it.1);
        let in_modules = in_torch.starts_with("nn/modules/");
        match name {
            "from_pretrained" => Some(Self::Parameters),
            "__init__" | "_apply" if in_modules => Some(Self::Parameters),
            "_call_impl" if in_modules => Some(Self::Activations),
            "backward" | "grad" if !in_torch.is_empty() => Some(Self::Gradients),
            // An optimiser calls it, and it does the rest of the step.
            "closure" => Some(Self::Other),
            _ => (in_torch.starts_with("optim/")).then_some(Self::OptimizerState),
        }
    }

    /// For a table.
    pub fn title(self) -> &'static str {
        match self {
            Self::Parameters => "parameters",
            Self::Activations => "activations",
            Self::Gradients => "gradients and the backward pass",
            Self::OptimizerState => "optimiser state and its temporaries",
            Self::Other => "the rest",
        }
    }
}
