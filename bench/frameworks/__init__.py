"""Whole programs in CuPy, Numba, JAX and PyTorch, timed with ebbtide and without."""
