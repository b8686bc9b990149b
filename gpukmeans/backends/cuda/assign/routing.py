"""Which search suits n rows, d columns and k centres on a GPU. Every route gives the same labels.

The limits and the tilings come from counting operations, and have not been timed on a GPU.
`python -m bench.hardware --only variants` times every route, and says which was fastest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import NamedTuple

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.assign import quantize_float16
from gpukmeans.backends.cuda.assign.gemm import Tiling
from gpukmeans.backends.cuda.assign.groups import MAX_GROUPS, group_size
from gpukmeans.backends.cuda.pairwise.distances import TILE
from gpukmeans.backends.cuda.runtime.launch import DeviceProperties, Generation

NARROW_COLUMNS = 16  # rows of up to this many columns stay in registers
_SMALL_PASS = 3e6  # float32 operations on each SM that take about as long as a screen's launches
_SEARCH_SET_UP = 10 * _SMALL_PASS  # the same for the allocations and launches of a new search
_GAINS_CANDIDATES = 128  # with more, screening the gains pays even where float64 is fast
_FAST_FLOAT64_COST = 2  # that of data-centre GPUs
_TENSOR_CENTERS = 32  # with fewer, a single pass does not repay the encoding of the rows
_RANKING_COLUMNS = 128  # ranking a score costs about as much as this many products
_LONG_PASS = 2e10  # products; a shorter pass does not repay the search for anchors or groups
_ANCHORED_CENTERS, _GROUPED_CENTERS = 64, 192  # the least k for anchors, and for groups
_RESERVED_BYTES = 1024  # of shared memory that the driver takes for each block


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
        """This route with the number of groups that k centres really make, at most `most`."""
        if most < 2 or self.tiling is None:
            return self._replace(groups=1)
        return self._replace(groups=ceil_div(k, self._replace(groups=most).group_size(k)))

    def stride(self, width: int) -> int:
        """Columns in a row of float16 codes."""
        assert self.tiling is not None
        return ceil_div(width, self.tiling.depth) * self.tiling.depth


# Rows of few columns stay in shared memory. Wider ones are fetched again for each tile of centres,
# which favours tiles of many centres. SMALL is for GPUs with little shared memory.
LIGHT = Tiling(128, 64, 32, depth=32, stages=4, row_stages=4, blocks_per_sm=3)
SHORT = Tiling(128, 128, 32, depth=32, stages=4, row_stages=3, blocks_per_sm=2)
SQUARE = Tiling(128, 128, 32, depth=64, stages=4, row_stages=2, blocks_per_sm=2)
LONG = Tiling(128, 128, 32, depth=32, stages=5, row_stages=5, blocks_per_sm=2)
BROAD = Tiling(128, 256, 16, depth=64, stages=4, row_stages=4, blocks_per_sm=1)
EIGHT_WARPS = Tiling(128, 128, 16, depth=32, stages=4, row_stages=4, blocks_per_sm=1)
SMALL = Tiling(128, 64, 32, depth=32, stages=2, row_stages=2, blocks_per_sm=2)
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


def possible(properties: DeviceProperties, width: int) -> list[Route]:
    routes = [Route(Screen.NONE), Route(Screen.TILES)]
    if width <= NARROW_COLUMNS:
        routes.append(Route(Screen.NARROW))
    if width <= quantize_float16.MAX_COLUMNS:
        tilings = WGMMA_TILINGS if properties.generation is Generation.HOPPER else MMA_TILINGS
        limit = properties.shared_bytes
        fitting = (t for t in tilings if t.shared_bytes <= limit and t.takes(width))
        routes += [Route(Screen.TENSOR, tiling) for tiling in fitting]
    return routes


def choose(
    properties: DeviceProperties, count: int, width: int, k: int, problems: int, repeated: bool
) -> Route:
    """The route for one pass, or for `repeated` passes with moving centres."""
    if k < 2:
        return Route(Screen.NONE)
    if (route := _forced.get()) and Route(*route[:2]) in possible(properties, width):
        return route.with_groups(route.groups if repeated else 1, k)
    work = _exact_work(properties, problems * count * max(k, TILE), width)
    if work < _SMALL_PASS * properties.sm_count:
        return Route(Screen.NONE)
    if width <= NARROW_COLUMNS:
        return Route(Screen.NARROW)
    if width > quantize_float16.MAX_COLUMNS or (k < _TENSOR_CENTERS and not repeated):
        return Route(Screen.TILES)
    is_long = count * k * (width + _RANKING_COLUMNS) >= _LONG_PASS
    groups = MAX_GROUPS if repeated and is_long and k >= _GROUPED_CENTERS else 1
    anchored = is_long and k >= _ANCHORED_CENTERS
    route = Route(Screen.TENSOR, _tiling(properties, width, k), anchored=anchored)
    return route.with_groups(groups, k)


def screens_gains(properties: DeviceProperties, count: int, width: int, m: int) -> bool:
    """Whether to screen the gains of m candidates in float32.

    With few candidates the screen leaves too many pairs, so it pays only where float64 is slow.
    """
    route = choose(properties, count, width, m, 1, repeated=False)
    is_float64_slow = properties.float64_cost > _FAST_FLOAT64_COST
    is_worth_it = m > _GAINS_CANDIDATES or is_float64_slow or _forced.get() is not None
    return route.screen is not Screen.NONE and is_worth_it


def lowers_exactly(properties: DeviceProperties, count: int, width: int, m: int) -> bool:
    """Whether one float64 launch over m new centres ends before a search could be set up."""
    work = _exact_work(properties, count * ceil_div(m, TILE) * TILE, width)
    return work < _SEARCH_SET_UP * properties.sm_count


def _exact_work(properties: DeviceProperties, pairs: int, width: int) -> int:
    """The cost of exact distances in float32 operations, at three operations for each column."""
    return pairs * (width + 2) * 3 * properties.float64_cost


def _tiling(properties: DeviceProperties, width: int, k: int) -> Tiling:
    if properties.generation is not Generation.HOPPER:
        return _tiling_without_wgmma(properties, width, k)
    if k <= LIGHT.centers or width <= LIGHT.depth:
        return LIGHT
    if SQUARE.takes(width):
        return SHORT if -width % SQUARE.depth >= SHORT.depth else SQUARE
    return BROAD if -k % BROAD.centers <= k // 8 else LONG


def _tiling_without_wgmma(properties: DeviceProperties, width: int, k: int) -> Tiling:
    has_room_for_two = 2 * LIGHT.shared_bytes + _RESERVED_BYTES <= properties.shared_bytes
    if k <= LIGHT.centers or (has_room_for_two and width <= LIGHT.row_stages * LIGHT.depth):
        return LIGHT if has_room_for_two else SMALL
    return EIGHT_WARPS if EIGHT_WARPS.shared_bytes <= properties.shared_bytes else SMALL
