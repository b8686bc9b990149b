"""The driver's part, on the CPU: load a compiled kernel, and launch it on `cupy_model` arrays."""

import ctypes
import struct
import sys
import threading
from functools import cache
from types import SimpleNamespace

import numpy as np

from gpukmeans.backends.cuda.runtime import launch
from tests.support.cuda import cupy_model, scheduler
from tests.support.cuda.translation import Program

_DEFAULT_SHARED_BYTES = 48 * 1024
_build = launch.Kernel.build
_start = launch.Launch.__call__
_one_launch = threading.Lock()
_starting = threading.local()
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

    def run(self, grid, block, shared_bytes, buffer, arrays):
        machine, program = cupy_model.machine, self.program
        assert grid[0] < 2**31 and grid[1] < 2**16 and grid[2] == 1
        assert block == (program.threads, 1, 1)
        assert shared_bytes <= self.shared_bytes and self.gpu == cupy_model.current.gpu
        layout = "".join({4: "I", 8: "q"}[size] for size in program.parameter_bytes)
        parameters, extents = np.array(struct.unpack(layout, buffer), np.int64), []
        for array in arrays:
            if array.data.ptr in parameters:  # it may have been replaced
                assert array.device.id == self.gpu
                if cupy_model.check_order(array.held):
                    cupy_model.note_write(array.held)
                extents += array.data.ptr, array.data.ptr + array.nbytes
        with _one_launch:
            machine.launches.append((self.name, self.gpu, cupy_model.get_current_stream()))
            registers = _registers[: block[0] * program.registers].reshape(block[0], -1)
            seed = len(machine.launches)
            fault, products = scheduler.run_grid(
                program.address,
                parameters,
                extents,
                registers,
                grid[:2],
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


def _noting_start(own, *leading):
    """The driver sees only addresses. The checks need the arrays too."""
    _starting.launch = own
    _start(own, *leading)
    del _starting.launch


def _launch_kernel(function, *numbers):
    *grid_and_block, shared_bytes, stream, parameters, options = numbers
    assert stream == cupy_model.get_current_stream().ptr and not parameters
    pointer_key, buffer, size_key, size, end = (ctypes.c_size_t * 5).from_address(options)
    assert (pointer_key, size_key, end) == (1, 2, 0)
    packed = ctypes.string_at(buffer, ctypes.c_size_t.from_address(size).value)
    arrays = _starting.launch.arrays + _starting.launch.replacements
    grid, block = tuple(grid_and_block[:3]), tuple(grid_and_block[3:])
    function.run(grid, block, shared_bytes, packed, arrays)


cupy_model.cupy.cuda.Module = Module
cupy_model.cupy.cuda.driver = SimpleNamespace(
    funcSetAttribute=_set_attribute,
    launchKernel=_launch_kernel,
    occupancyMaxActiveBlocksPerMultiprocessor=lambda *_: 2,
)


def install(monkeypatch, **properties):
    """Give the process emulated GPUs, whose `Machine` has these fields and is returned."""
    for name, module in cupy_model.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(cupy_model, "machine", cupy_model.Machine(**properties))
    monkeypatch.setattr(launch.Kernel, "build", _recording_build)
    monkeypatch.setattr(launch.Launch, "__call__", _noting_start)
    launch._describe.cache_clear()
    return cupy_model.machine
