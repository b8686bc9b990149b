"""Numba's compiler, cut down to what the kernels need. It relies on Numba's internals.

Numba treats each function that a kernel calls as a program of its own: it optimises it, generates
machine code for it, and then inlines it and does both again. Here a helper is only typed and
lowered, and LLVM optimises each kernel once.

Kernels and helpers are therefore written in a subset of Numba's Python. They have no inner
functions, comprehensions, generators, `with`, exceptions or array expressions. They pass positional
arguments only, and do not call kernels.
"""
