"""Compiling and launching kernels, their intrinsics, and their access to memory."""
