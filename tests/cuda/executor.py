"""The driver's part, on the CPU: load a compiled kernel, and launch it on `cupy_model` arrays."""

import struct
import sys
import threading
from functools import cache
from types import SimpleNamespace

import numpy as np

from gpukmeans.backends.cuda import launch
from tests.cuda import cupy_model, scheduler
from tests.cuda.translation import Program

_DEFAULT_SHARED_BYTES = 48 * 1024
_build = launch.Kernel.build
_one_launch = threading.Lock()
_registers = np.empty(1 << 23, np.int64)

built = {}  # for each cubin that the backend has asked for: its kernel, argument kinds and binary


class KernelFault(Exception):
    pass


def _recording_build(kernel, kinds, capability):
    binary = _build(kernel, kinds, capability)
    built[binary.cubin] = kernel, kinds, binary
    return binary


@cache
def _program(ptx):
    return Program(ptx)


class Function:
    def __init__(self, name, program):
        self.name, self.program, self.ptr = name, program, self
        self.gpu, self.shared_bytes = cupy_model.current.gpu, _DEFAULT_SHARED_BYTES

    def __call__(self, grid, block, arguments, shared_bytes):
        machine, program = cupy_model.machine, self.program
        assert grid[0] < 2**31 and grid[1] < 2**16 and block == (program.threads,)
        assert shared_bytes <= self.shared_bytes and self.gpu == cupy_model.current.gpu
        packed, extents = [], []
        for argument, size in zip(arguments, program.parameter_bytes, strict=True):
            if isinstance(argument, cupy_model.MemoryPointer):
                assert argument.array.device.id == self.gpu
                if cupy_model.check_order(argument.array.held):
                    cupy_model.note_write(argument.array.held)
                extents += argument.ptr, argument.ptr + argument.size
                argument = argument.ptr if argument.size else 0
            code = {int: "q", float: "d", np.float64: "d", np.float32: "f"}[type(argument)]
            assert struct.calcsize(code) == size
            packed.append(struct.pack(code, argument).ljust(8, b"\0"))
        parameters = np.frombuffer(b"".join(packed), np.int64)
        with _one_launch:
            machine.launches.append((self.name, self.gpu, cupy_model.get_current_stream()))
            registers = _registers[: block[0] * program.registers].reshape(block[0], -1)
            seed = len(machine.launches)
            fault, products = scheduler.run_grid(
                program.address,
                parameters,
                extents,
                registers,
                grid,
                shared_bytes,
                seed,
                machine.sum_bits,
            )
            machine.products += products
        if fault:
            raise KernelFault(f"{self.name}: {fault}")


class Module:
    def load(self, cubin):
        self.kernel, _, self.binary = built[cubin]

    def get_function(self, name):
        assert name == self.binary.entry
        return Function(self.kernel.function.__name__, _program(self.binary.ptx))


def _set_attribute(function, attribute, value):
    assert attribute == 8 and value <= cupy_model.machine.shared_bytes
    function.shared_bytes = value


cupy_model.cupy.cuda.Module = Module
cupy_model.cupy.cuda.driver = SimpleNamespace(
    funcSetAttribute=_set_attribute, occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: 2
)


def install(monkeypatch, **card):
    """Give the process emulated GPUs, whose `Machine` has these fields and is returned."""
    for name, module in cupy_model.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(cupy_model, "machine", cupy_model.Machine(**card))
    monkeypatch.setattr(launch.Kernel, "build", _recording_build)
    launch._describe.cache_clear()
    return cupy_model.machine
