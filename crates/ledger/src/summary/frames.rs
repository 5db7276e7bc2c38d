//! What the frames inside the user's line say. They are known by their paths alone, so that
//! recordings of any age are read alike.

use super::Role;
use super::names::is_internal;
use crate::Frame;
use crate::recording::Stack;

#[rustfmt::skip]
const FRAMEWORK_FOLDERS: [&str; 8] = [
    "/torch/", "/jax/", "/jaxlib/", "/cupy/", "/cupyx/", "/numba/", "/numba_cuda/", "/ebbtide/",
];

/// What a frame that is not the user's line belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Native,
    /// A decorator, generated code or the standard library.
    PassThrough,
    Framework,
    /// A framework's code for one kind of layer.
    Layer,
    /// Any other Python code, such as a model's or a trainer's.
    Package,
}

/// The path from its package's folder on, with a leading slash. The folders above say nothing: an
/// environment may well lie in `/opt/torch`.
fn installed_path(frame: &Frame) -> Option<&str> {
    let after = |site| frame.file.rfind(site).map(|it| it + str::len(site) - 1);
    let start = after("/site-packages/").or_else(|| after("/dist-packages/"))?;
    Some(&frame.file[start..])
}

fn is_installed(frame: &Frame) -> bool {
    installed_path(frame).is_some()
}

pub(super) fn own_path(frame: &Frame) -> &str {
    installed_path(frame).unwrap_or(&frame.file)
}

impl Owner {
    pub fn of(frame: &Frame) -> Self {
        let (file, function) = (own_path(frame), frame.function.as_str());
        let name = function.rsplit('.').next().unwrap_or_default();
        if !frame.module.is_empty() || file.is_empty() {
            Self::Native
        } else if file.contains("/torch/nn/modules/") && name == "forward" {
            Self::Layer
        } else if FRAMEWORK_FOLDERS.iter().any(|it| file.contains(it)) {
            Self::Framework
        } else if !file.ends_with(".py")
            || (file.contains("/python3.") && !is_installed(frame))
            || file.contains("/torchinductor_")
            || name.contains("wrap")
        {
            Self::PassThrough
        } else {
            Self::Package
        }
    }
}

/// A recording's frames.
#[derive(Default)]
pub struct Frames {
    frames: Vec<Frame>,
    owners: Vec<Owner>,
    roles: Vec<Option<Role>>,
}

impl Frames {
    pub fn new(frames: Vec<Frame>) -> Self {
        Self {
            owners: frames.iter().map(Owner::of).collect(),
            roles: frames.iter().map(Role::under).collect(),
            frames,
        }
    }

    pub fn get(&self, number: u32) -> &Frame {
        &self.frames[number as usize]
    }

    fn inside(&self, stack: &Stack) -> impl Iterator<Item = (u32, Owner)> + Clone {
        let inside = stack.frames[..stack.own.unwrap_or(0)].iter();
        inside.map(|&number| (number, self.owners[number as usize]))
    }

    /// The frames inside the user's line that tell one part of a model from another, innermost first.
    /// `Linear.forward` is everywhere, so a framework's layers count only where there is no other.
    pub fn telling(&self, stack: &Stack) -> impl Iterator<Item = u32> {
        let has_package = self.inside(stack).any(|it| it.1 == Owner::Package);
        let wanted = if has_package {
            Owner::Package
        } else {
            Owner::Layer
        };
        (self.inside(stack)).filter_map(move |(number, owner)| (owner == wanted).then_some(number))
    }

    pub fn role(&self, stack: &Stack) -> Role {
        let innermost = stack.frames.iter().find_map(|&it| self.roles[it as usize]);
        (innermost.filter(|_| stack.purpose.is_none())).unwrap_or(Role::Other)
    }

    /// Whether the user's own line makes the array, and could fill an existing one instead.
    pub fn could_reuse_a_buffer(&self, stack: &Stack) -> bool {
        let is_users = (stack.own).is_some_and(|own| !is_installed(self.get(stack.frames[own])));
        let is_direct = |(_, owner)| match owner {
            Owner::Native => true,
            // These make their arrays in Python. PyTorch's Python code makes only its own temporaries.
            Owner::Framework | Owner::PassThrough => matches!(&*stack.library, "CuPy" | "Numba"),
            Owner::Layer | Owner::Package => false,
        };
        // JAX's arrays cannot be written to, and in training autograd decides what lasts.
        is_users
            && !is_internal(&stack.library)
            && stack.library != "JAX"
            && self.inside(stack).all(is_direct)
            && self.role(stack) == Role::Other
    }
}
