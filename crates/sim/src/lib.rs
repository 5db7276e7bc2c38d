//! A simulated libcuda.so.1 on host memory.
