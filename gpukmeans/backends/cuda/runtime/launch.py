"""Kernels as the host sees them: compiled for the arguments they get, and launched through CuPy.

A launch is `kernel[problems, tasks](*arguments)`. It goes to the current stream of the current GPU
and does not wait. Each problem gets some blocks, which share out its tasks by `threads.my_tasks`.
Arrays arrive as bare pointers, and a dtype stands for a null pointer to such numbers.
"""

import ctypes
import struct
from collections.abc import Callable
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.runtime import compiler
from gpukmeans.backends.cuda.runtime.threads import WARP

THREADS = 256  # in a block of most kernels; the customary size, not tuned by timing
WARPS = THREADS // WARP

# With several problems, some may have no work. So the grid has this many times the blocks that the
# GPU runs at once. It is an estimate.
_WAVES = 4
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # the driver's number for this attribute of a function
_SCALARS = {int: "q", bool: "q", float: "d", np.float64: "d", np.int64: "q", np.float32: "f"}

NULL_FLOAT64, NULL_FLOAT32 = np.dtype(np.float64), np.dtype(np.float32)
NULL_UINT32, NULL_INT32, NULL_UINT8 = np.dtype(np.uint32), np.dtype(np.int32), np.dtype(np.uint8)

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # the driver's keys for parameters in one buffer


class Generation(Enum):
    """The generations of tensor cores that need different kernels."""

    TURING = "mma.sync"
    AMPERE = "mma.sync with asynchronous copies"
    HOPPER = "wgmma"


class DeviceProperties(NamedTuple):
    gpu: int
    capability: int  # 90 for 9.0
    sm_count: int  # streaming multiprocessors (SMs)
    shared_bytes: int  # the most that one block can have
    float64_cost: int  # how many float32 operations take as long as one in float64

    @property
    def generation(self) -> Generation:
        if self.capability == 90:  # later GPUs have dropped wgmma
            return Generation.HOPPER
        return Generation.AMPERE if self.capability >= 80 else Generation.TURING


def current_properties() -> DeviceProperties:
    import cupy

    return _describe(cupy, cupy.cuda.runtime.getDevice())


@cache
def _describe(cupy: Any, gpu: int) -> DeviceProperties:
    device = cupy.cuda.Device(gpu)
    return DeviceProperties(
        gpu,
        int(device.compute_capability),
        device.attributes["MultiProcessorCount"],
        device.attributes["MaxSharedMemoryPerBlockOptin"],
        device.attributes["SingleToDoublePrecisionPerfRatio"],
    )


class Launch:
    """A kernel with its parameters packed, to be started any number of times.

    It calls the driver itself. CuPy would make an object for each parameter, and with the hundred
    parameters of a screen that would take longer than many kernels run.
    """

    def __init__(self, configuration: tuple[int, ...] | None, arguments: "_Arguments") -> None:
        """`configuration` is the function, grid, block and shared bytes, or None for no work."""
        import cupy

        self._configuration, self._cuda, self._kinds = configuration, cupy.cuda, arguments.kinds
        self.arrays = arguments.arrays  # which must outlive the launch
        packed = struct.pack("".join(arguments.codes), *arguments.values)
        self._parameters = ctypes.create_string_buffer(packed, len(packed))
        self._options = options = (ctypes.c_size_t * 6)()
        size_at = ctypes.addressof(options) + 5 * ctypes.sizeof(ctypes.c_size_t)
        buffer = ctypes.addressof(self._parameters)
        options[:] = [_BUFFER_POINTER, buffer, _BUFFER_SIZE, size_at, _END, len(packed)]
        self.replacements: list[Any] = []

    def __call__(self, *leading: Any) -> None:
        """Start the kernel. `leading` replace its first arguments, and must have their kinds."""
        if self._configuration is None:
            return
        if leading:
            new = _Arguments(leading)
            assert new.kinds == self._kinds[: len(leading)]
            struct.pack_into("".join(new.codes), self._parameters, 0, *new.values)
            self.replacements = new.arrays
        stream, options = self._cuda.get_current_stream().ptr, ctypes.addressof(self._options)
        self._cuda.driver.launchKernel(*self._configuration, stream, 0, options)


class Kernel:
    def __init__(
        self,
        function: Callable[..., Any],
        threads: int,
        shared_bytes: int,
        blocks_per_sm: int,
        variant: Any,
    ) -> None:
        self.function, self.threads, self.shared_bytes = function, threads, shared_bytes
        self.name = function.__name__ + ("" if variant is None else f"[{variant}]")
        self.blocks_per_sm = blocks_per_sm
        self._loaded: dict[Any, tuple[Any, int]] = {}

    def build(self, kinds: compiler.Kind, capability: int) -> compiler.Binary:
        limits = self.threads, self.blocks_per_sm
        return compiler.build(self.function, self.name, kinds, limits, capability)

    def __getitem__(self, work: tuple[int, int]) -> Callable[..., None]:
        return lambda *arguments: self.bind(work, *arguments)()

    def bind(self, work: tuple[int, int], *arguments: Any) -> Launch:
        """Pack the arguments once, for a launch that can be repeated. `work` is problems, tasks."""
        (problems, tasks), flat = work, _Arguments(arguments)
        if problems == 0 or tasks == 0:
            return Launch(None, flat)
        function, at_once = self._loaded_for(current_properties(), flat.kinds)
        # A queue may be empty, and blocks that start only to find that out still take their time.
        blocks = at_once if problems == 1 else ceil_div(_WAVES * at_once, problems)
        # Only the first axis of a grid goes past 65,535.
        grid, block = (problems, min(tasks, blocks), 1), (self.threads, 1, 1)
        return Launch((function.ptr, *grid, *block, self.shared_bytes), flat)

    def _loaded_for(self, properties: DeviceProperties, kinds: compiler.Kind) -> tuple[Any, int]:
        """The function loaded on this GPU, and how many of its blocks the GPU runs at once."""
        if (loaded := self._loaded.get((properties, kinds))) is None:
            import cupy

            binary = self.build(kinds, properties.capability)
            module, driver = cupy.cuda.Module(), cupy.cuda.driver
            module.load(binary.cubin)
            function = module.get_function(binary.entry)
            driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes)
            blocks_per_sm = driver.occupancyMaxActiveBlocksPerMultiprocessor(
                function.ptr, self.threads, self.shared_bytes
            )
            at_once = max(blocks_per_sm, 1) * properties.sm_count
            loaded = self._loaded[properties, kinds] = function, at_once
        return loaded


def kernel(
    threads: int, shared_bytes: int = 0, blocks_per_sm: int = 4, variant: Any = None
) -> Callable[[Callable[..., Any]], Kernel]:
    """Make a function a kernel. `variant` tells apart the closures of one function in the cache.

    `blocks_per_sm` is the launch bound that limits the registers of a thread. The tests check that
    each kernel meets its own on Hopper without spilling. None was tuned by timing.
    """
    return lambda function: Kernel(function, threads, shared_bytes, blocks_per_sm, variant)


class _Arguments:
    """A launch's parameters, in the order in which Numba unpacks tuples."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.values: list[Any] = []
        self.codes: list[str] = []  # for `struct`, whose native alignment is the GPU's too
        self.arrays: list[Any] = []
        self.kinds = self._add(arguments)

    def _add(self, arguments: tuple[Any, ...]) -> compiler.Kind:
        kinds: list[compiler.Kind] = []
        for argument in arguments:
            if kind := _SCALARS.get(type(argument)):
                code, value = kind, argument
            elif isinstance(argument, tuple):
                kinds.append((type(argument), *self._add(argument)))
                continue
            elif argument is None or isinstance(argument, np.dtype):
                kind, code, value = None if argument is None else argument.char + "*", "Q", 0
            elif argument._c_contiguous:
                kind, code, value = argument.dtype.char + "*", "Q", argument.data.ptr
                self.arrays.append(argument)
            else:
                raise ValueError("a kernel was given an array that is not C-contiguous")
            kinds.append(kind)
            self.codes.append(code)
            self.values.append(value)
        return tuple(kinds)
