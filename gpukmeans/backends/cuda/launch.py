"""Kernels as the host sees them: compiled for the arguments they get, and launched through CuPy.

A launch is `kernel[problems, tasks](*arguments)`. It goes to the current stream of the current GPU
and does not wait. Each problem gets some blocks, which share out its tasks by `ptx.my_tasks`.
Arrays arrive as bare pointers, and a dtype stands for a null pointer to such numbers.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cuda import compiler

_WAVES = 4  # of blocks, when there are several problems, since some of them may have no work
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # the driver's number for this attribute of a function
_SCALARS = {int: "q", bool: "q", float: "d", np.float64: "d", np.int64: "q", np.float32: "f"}

NO_DOUBLES, NO_SINGLES, NO_IDS = np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.uint32)
NO_BYTES = np.dtype(np.uint8)

Launch = Callable[[], None]


class Card(NamedTuple):
    gpu: int
    capability: int  # 90 for 9.0
    processors: int
    shared_bytes: int  # the most that one block can have
    double_cost: int  # the time of a float64 operation, in float32 ones

    @property
    def asynchronous(self) -> bool:
        """Whether it has asynchronous copies, and the longer multiplication."""
        return self.capability >= 80


def current_card() -> Card:
    import cupy

    return _describe(cupy, cupy.cuda.runtime.getDevice())


@cache
def _describe(cupy: Any, gpu: int) -> Card:
    device = cupy.cuda.Device(gpu)
    names = (
        "MultiProcessorCount",
        "MaxSharedMemoryPerBlockOptin",
        "SingleToDoublePrecisionPerfRatio",
    )
    return Card(gpu, int(device.compute_capability), *(device.attributes[name] for name in names))


def pieces(count: int, each: int) -> int:
    """How many pieces of `each` hold `count` things."""
    return (count + each - 1) // each


compiler.helper(pieces)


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
        problems, tasks = work
        if problems == 0 or tasks == 0:
            return lambda: None
        card = current_card()
        flat: list[Any] = []
        function, at_once = self._loaded_for(card, _flatten(arguments, flat))
        # A queue may be empty, and blocks that start only to find that out still take their time.
        blocks = at_once if problems == 1 else pieces(_WAVES * at_once, problems)
        # Only the first axis of a grid goes past 65,535.
        grid = problems, min(tasks, blocks)
        return partial(function, grid, (self.threads,), flat, self.shared_bytes)

    def _loaded_for(self, card: Card, kinds: compiler.Kind) -> tuple[Any, int]:
        """The function on this card, and how many of its blocks the card runs at once."""
        if (card, kinds) not in self._loaded:
            import cupy

            binary = self.build(kinds, card.capability)
            module, driver = cupy.cuda.Module(), cupy.cuda.driver
            module.load(binary.cubin)
            function = module.get_function(binary.entry)
            driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, self.shared_bytes)
            resident = driver.occupancyMaxActiveBlocksPerMultiprocessor(
                function.ptr, self.threads, self.shared_bytes
            )
            self._loaded[card, kinds] = function, max(resident, 1) * card.processors
        return self._loaded[card, kinds]


def kernel(
    threads: int, shared_bytes: int = 0, resident: int = 4, variant: Any = None
) -> Callable[[Callable[..., Any]], Kernel]:
    """`resident` blocks should share a processor. `variant` is what a closure holds."""
    return lambda function: Kernel(function, threads, shared_bytes, resident, variant)


def _flatten(arguments: tuple[Any, ...], flat: list[Any]) -> compiler.Kind:
    """Append each parameter to `flat`, in the order in which Numba unpacks tuples."""
    kinds: list[compiler.Kind] = []
    for argument in arguments:
        if scalar := _SCALARS.get(type(argument)):
            kinds.append(scalar)
            flat.append(int(argument) if scalar == "q" else argument)
        elif isinstance(argument, tuple):
            kinds.append((type(argument), *_flatten(argument, flat)))
        elif argument is None or isinstance(argument, np.dtype):
            kinds.append(None if argument is None else argument.char + "*")
            flat.append(0)
        elif argument.flags.c_contiguous:
            kinds.append(argument.dtype.char + "*")
            flat.append(argument.data)
        else:
            raise ValueError("a kernel was given an array that is not C-contiguous")
    return tuple(kinds)
