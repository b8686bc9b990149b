"""Numba kernels for the CPU. `rows` implements the protocol with those of the subpackages."""
