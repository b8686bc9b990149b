"""Kernels as the host sees them: compiled for the arguments they get, and launched through CuPy.

A launch is `kernel[problems, tasks](*arguments)`. It goes to the current stream of the current GPU
and does not wait. Each problem gets some blocks, which share out its tasks by `ptx.my_tasks`.
Arrays arrive as bare pointers, and a dtype stands for a null pointer to such numbers.
"""

import ctypes
import struct
from collections.abc import Callable
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cuda.runtime import compiler

_WAVES = 4  # of blocks, when there are several problems, since some of them may have no work
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # the driver's number for this attribute of a function
_SCALARS = {int: "q", bool: "q", float: "d", np.float64: "d", np.int64: "q", np.float32: "f"}

NO_DOUBLES, NO_SINGLES, NO_IDS = np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.uint32)
NO_BYTES, NO_LABELS = np.dtype(np.uint8), np.dtype(np.int32)

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # the driver's keys for parameters in one buffer


class Generation(Enum):
    """Of tensor cores, as far as the kernels tell them apart."""

    TURING = "mma.sync"
    AMPERE = "mma.sync with asynchronous copies"
    HOPPER = "wgmma"


class DeviceProperties(NamedTuple):
    gpu: int
    capability: int  # 90 for 9.0
    processors: int
    shared_bytes: int  # the most that one block can have
    double_cost: int  # the time of a float64 operation, in float32 ones

    @property
    def generation(self) -> Generation:
        if self.capability == 90:  # later cards have dropped wgmma
            return Generation.HOPPER
        return Generation.AMPERE if self.capability >= 80 else Generation.TURING


def current_properties() -> DeviceProperties:
    import cupy

    return _describe(cupy, cupy.cuda.runtime.getDevice())


@cache
def _describe(cupy: Any, gpu: int) -> DeviceProperties:
    device = cupy.cuda.Device(gpu)
    names = (
        "MultiProcessorCount",
        "MaxSharedMemoryPerBlockOptin",
        "SingleToDoublePrecisionPerfRatio",
    )
    return DeviceProperties(
        gpu, int(device.compute_capability), *(device.attributes[name] for name in names)
    )


def pieces(count: int, each: int) -> int:
    """How many pieces of `each` hold `count` things."""
    return (count + each - 1) // each


compiler.helper(pieces)


class Launch:
    """A kernel with its parameters packed, to be started any number of times.

    It calls the driver itself: CuPy makes an object for each parameter, of which a screen has a
    hundred, and takes longer over that than many a kernel runs.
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
        """`leading` replace the first arguments, and are of the same kinds."""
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
        resident: int,
        variant: Any,
    ) -> None:
        self.function, self.threads, self.shared_bytes = function, threads, shared_bytes
        self.name = function.__name__ + ("" if variant is None else f"[{variant}]")
        self.resident = resident
        self._loaded: dict[Any, tuple[Any, int]] = {}

    def build(self, kinds: compiler.Kind, capability: int) -> compiler.Binary:
        limits = self.threads, self.resident
        return compiler.build(self.function, self.name, kinds, limits, capability)

    def __getitem__(self, work: tuple[int, int]) -> Callable[..., None]:
        return lambda *arguments: self.bind(work, *arguments)()

    def bind(self, work: tuple[int, int], *arguments: Any) -> Launch:
        """A launch to repeat. It spares the host the work on the arguments."""
        (problems, tasks), flat = work, _Arguments(arguments)
        if problems == 0 or tasks == 0:
            return Launch(None, flat)
        function, at_once = self._loaded_for(current_properties(), flat.kinds)
        # A queue may be empty, and blocks that start only to find that out still take their time.
        blocks = at_once if problems == 1 else pieces(_WAVES * at_once, problems)
        # Only the first axis of a grid goes past 65,535.
        grid, block = (problems, min(tasks, blocks), 1), (self.threads, 1, 1)
        return Launch((function.ptr, *grid, *block, self.shared_bytes), flat)

    def _loaded_for(self, card: DeviceProperties, kinds: compiler.Kind) -> tuple[Any, int]:
        """The function on this card, and how many of its blocks the card runs at once."""
        if (loaded := self._loaded.get((card, kinds))) is None:
            import cupy

            binary = self.build(kinds, card.capability)
            module, driver = cupy.cuda.Module(), cupy.cuda.driver
            module.load(binary.cubin)
            function = module.get_function(binary.entry)
            driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes)
            resident = driver.occupancyMaxActiveBlocksPerMultiprocessor(
                function.ptr, self.threads, self.shared_bytes
            )
            loaded = self._loaded[card, kinds] = function, max(resident, 1) * card.processors
        return loaded


def kernel(
    threads: int, shared_bytes: int = 0, resident: int = 4, variant: Any = None
) -> Callable[[Callable[..., Any]], Kernel]:
    """`resident` blocks should share a processor. `variant` is what a closure holds."""
    return lambda function: Kernel(function, threads, shared_bytes, resident, variant)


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
