"""Numba's compiler, cut down to what the kernels need. All use of its compiler's internals is here.

Numba treats each function that a kernel calls as a program of its own: it optimises it, generates
machine code for it, and then inlines it and does both again. Here a helper is only typed and
lowered, and LLVM optimises each kernel once. Kernels neither count references nor raise exceptions,
so the code for both is left out as well.
"""
