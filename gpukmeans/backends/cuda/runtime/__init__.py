"""Compiling and launching kernels, their intrinsics, and the GPU's memory."""
