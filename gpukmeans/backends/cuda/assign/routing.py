"""Which search suits n rows, d columns and k centres on a card. Every route gives the same labels.

The limits come from counting operations, not from timings. `python -m bench.hardware` times every
route on each of its shapes, and says which was fastest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import NamedTuple

from gpukmeans.backends.cuda.assign import quantize_float16
from gpukmeans.backends.cuda.assign.gemm import Tiling
from gpukmeans.backends.cuda.assign.groups import MOST_GROUPS, group_size
from gpukmeans.backends.cuda.runtime.launch import DeviceProperties, Generation, pieces

NARROW_COLUMNS = 16
_SMALL_PASS = 3e6  # float32 operations a processor, about as long as a screen's launches take
_SEARCH_SET_UP = 10 * _SMALL_PASS  # its allocations and launches
_GAINS_CANDIDATES = 128
_TENSOR_CENTERS = 32  # with fewer, a single pass does not repay the encoding of the rows
_RANKING_COLUMNS = 128  # ranking a score costs about as much as so many products
_LONG_PASS = 2e10  # products; a shorter pass does not repay the host's search for anchors or groups
_ANCHORED_CENTERS, _GROUPED_CENTERS = 64, 192
_RESERVED_BYTES = 1024  # of shared memory, by the driver, for each block


class Screen(Enum):
    NONE = "float64"
    NARROW = "float32 in registers"
    TILES = "float32 in tiles"
    TENSOR = "float16 on tensor cores"


class Route(NamedTuple):
    screen: Screen
    tiling: Tiling | None = None  # this and the rest are for tensor cores only
    groups: int = 1  # the most lower bounds that a row keeps
    anchored: bool = False  # whether rows may have several anchors

    def __str__(self) -> str:
        parts = [f"{self.screen.value} {self.tiling}" if self.tiling else self.screen.value]
        parts += [f"{self.groups} groups"] * (self.groups > 1) + ["anchored"] * self.anchored
        return ", ".join(parts)

    def group_size(self, k: int) -> int:
        assert self.tiling is not None
        return group_size(k, self.tiling.centers, self.groups)

    def with_groups(self, most: int, k: int) -> "Route":
        """With as many groups as k centres really make, given so many at most."""
        if most < 2 or self.tiling is None:
            return self._replace(groups=1)
        return self._replace(groups=pieces(k, self._replace(groups=most).group_size(k)))

    def stride(self, width: int) -> int:
        """Columns in a row of float16 codes."""
        assert self.tiling is not None
        return pieces(width, self.tiling.depth) * self.tiling.depth


# Short rows stay in shared memory. Long rows are fetched again for each tile of centres, which
# favours a broad one. SMALL is for cards with little shared memory.
LIGHT = Tiling(128, 64, 32, depth=32, stages=4, row_stages=4, resident=3)
SHORT = Tiling(128, 128, 32, depth=32, stages=4, row_stages=3, resident=2)
SQUARE = Tiling(128, 128, 32, depth=64, stages=4, row_stages=2, resident=2)
LONG = Tiling(128, 128, 32, depth=32, stages=5, row_stages=5, resident=2)
BROAD = Tiling(128, 256, 16, depth=64, stages=4, row_stages=4, resident=1)
EIGHT_WARPS = Tiling(128, 128, 16, depth=32, stages=4, row_stages=4, resident=1)
SMALL = Tiling(128, 64, 32, depth=32, stages=2, row_stages=2, resident=2)
# Unlike wgmma, mma.sync takes its operands from registers, which leaves room for half the sums.
WGMMA_TILINGS, MMA_TILINGS = (LIGHT, SHORT, SQUARE, LONG, BROAD), (LIGHT, EIGHT_WARPS, SMALL)

_forced: ContextVar[Route | None] = ContextVar("forced", default=None)


@contextmanager
def forced(route: Route | None) -> Iterator[None]:
    """For tests and benchmarks: take this route wherever it is possible."""
    token = _forced.set(route)
    try:
        yield
    finally:
        _forced.reset(token)


def possible(card: DeviceProperties, width: int) -> list[Route]:
    routes = [Route(Screen.NONE), Route(Screen.TILES)]
    if width <= NARROW_COLUMNS:
        routes.append(Route(Screen.NARROW))
    if width <= quantize_float16.MOST_COLUMNS:
        tilings = WGMMA_TILINGS if card.generation is Generation.HOPPER else MMA_TILINGS
        fitting = (t for t in tilings if t.shared_bytes <= card.shared_bytes and t.takes(width))
        routes += [Route(Screen.TENSOR, tiling) for tiling in fitting]
    return routes


def choose(
    card: DeviceProperties, count: int, width: int, k: int, problems: int, repeated: bool
) -> Route:
    """The route for one pass, or for `repeated` passes with moving centres."""
    if k < 2:
        return Route(Screen.NONE)
    if (route := _forced.get()) and Route(*route[:2]) in possible(card, width):
        return route.with_groups(route.groups if repeated else 1, k)
    exact_work = problems * count * max(k, 64) * (width + 2) * 3 * card.double_cost
    if exact_work < _SMALL_PASS * card.processors:
        return Route(Screen.NONE)
    if width <= NARROW_COLUMNS:
        return Route(Screen.NARROW)
    if width > quantize_float16.MOST_COLUMNS or (k < _TENSOR_CENTERS and not repeated):
        return Route(Screen.TILES)
    is_long = count * k * (width + _RANKING_COLUMNS) >= _LONG_PASS
    groups = MOST_GROUPS if repeated and is_long and k >= _GROUPED_CENTERS else 1
    anchored = is_long and k >= _ANCHORED_CENTERS
    return Route(Screen.TENSOR, _tiling(card, width, k), anchored=anchored).with_groups(groups, k)


def screens_gains(card: DeviceProperties, count: int, width: int, m: int) -> bool:
    """Few candidates leave the screen too many pairs to measure, unless float64 is slow."""
    route = choose(card, count, width, m, 1, repeated=False)
    is_worth_it = m > _GAINS_CANDIDATES or card.double_cost > 2 or _forced.get() is not None
    return route.screen is not Screen.NONE and is_worth_it


def lowers_exactly(card: DeviceProperties, count: int, width: int, m: int) -> bool:
    """Whether one launch in float64 is done before a search could be set up."""
    work = count * pieces(m, 64) * 64 * (width + 2) * 3 * card.double_cost
    return work < _SEARCH_SET_UP * card.processors


def _tiling(card: DeviceProperties, width: int, k: int) -> Tiling:
    if card.generation is not Generation.HOPPER:
        return _tiling_without_wgmma(card, width, k)
    if k <= LIGHT.centers or width <= LIGHT.depth:
        return LIGHT
    if SQUARE.takes(width):
        return SHORT if -width % SQUARE.depth >= SHORT.depth else SQUARE
    return BROAD if -k % BROAD.centers <= k // 8 else LONG


def _tiling_without_wgmma(card: DeviceProperties, width: int, k: int) -> Tiling:
    has_room_for_two = 2 * LIGHT.shared_bytes + _RESERVED_BYTES <= card.shared_bytes
    if k <= LIGHT.centers or (has_room_for_two and width <= LIGHT.row_stages * LIGHT.depth):
        return LIGHT if has_room_for_two else SMALL
    return EIGHT_WARPS if EIGHT_WARPS.shared_bytes <= card.shared_bytes else SMALL
