"""Numba kernels for the CPU. `rows` implements the protocol with those of the subpackages."""

from gpukmeans.utils.interrupts import deferred_interrupt

with deferred_interrupt():  # Numba cannot be imported again after Ctrl-C has cut that short
    import numba  # noqa: F401
