"""Numba kernels for the CPU. `routing` picks among them; `rows` puts them behind the protocol."""
