//! libebbtide.so: the C ABI and the driver hooks.
