"""Which search suits n rows, d columns and k centres on this host. Every route gives the same labels."""

from enum import Enum
from typing import NamedTuple

from gpukmeans.backends.cpu.encoding import MOST_CODED_COLUMNS
from gpukmeans.backends.cpu.host import BYTE_PRODUCTS, SINGLES
from gpukmeans.backends.cpu.panels import PANEL

_SMALL_PASS = 3e5
_SMALL_SINGLE_PASS = 4e6
_NARROW_COLUMNS = 12
_NARROW_WORK = 1500
_CODED_COLUMNS = 40 if BYTE_PRODUCTS == "vnni" else 96
_BLOCK_BYTES = 1 << 18  # a block's encoded rows stay in the L2 cache
_MOST_GROUPS = 256
_BYTES_PER_ROW = 28  # labels, old labels, the upper bound and the final distances
_FACT_BYTES = 16

# An exact distance costs as much as this many screened in int8, and float32 costs this many.
_EXACT_COST, _SINGLE_COST = (48, 3.5) if BYTE_PRODUCTS == "vnni" else (18, 1.7)


class Screen(Enum):
    NONE = "the float64 sweep"
    DIFFERENCES = "float32 differences"
    SINGLES = "float32 dot products"
    BYTES = "int8 dot products"


class Route(NamedTuple):
    screen: Screen
    block: int  # rows in a task
    nanoseconds: float  # roughly, for a row to meet all centres
    groups: int = 1  # lower bounds a row
    keeps_codes: bool = False


def choose(
    count: int, width: int, k: int, problems: int, repeated: bool, memory_limit: int | None
) -> Route:
    """The route for one pass, or for `repeated` passes with moving centres."""
    work = k * (width + 2)
    if count * problems * work < (_SMALL_PASS if repeated else _SMALL_SINGLE_PASS) or k < 2:
        return _sweeping(Screen.NONE, work * 0.6 / SINGLES + width)
    if width <= _NARROW_COLUMNS or work <= _NARROW_WORK:
        return _sweeping(Screen.DIFFERENCES, work * 0.2 / SINGLES + width / 4 + 2)

    coded = BYTE_PRODUCTS is not None and _CODED_COLUMNS <= width <= MOST_CODED_COLUMNS
    block = min(max(_BLOCK_BYTES // (width * (1 if coded else 4)), 64), 512)
    nanoseconds = (k + 2 * PANEL) * (width + 16) * (0.05 if coded else 0.15) / SINGLES
    route = Route(Screen.BYTES if coded else Screen.SINGLES, block, nanoseconds)
    if not repeated:
        return route
    spare = 3 * width + 40
    if memory_limit is not None:
        spare = min(spare, memory_limit // count)
    spare -= _BYTES_PER_ROW * problems
    keeps_codes = coded and spare >= width + SINGLES + _FACT_BYTES + 4
    spare -= keeps_codes * (width + SINGLES + _FACT_BYTES)
    groups = max(1, min(-(-k // PANEL), spare // (4 * problems), _MOST_GROUPS))
    return route._replace(groups=groups, keeps_codes=keeps_codes)


def _sweeping(screen: Screen, nanoseconds: float) -> Route:
    return Route(screen, 64 * min(max(int(300 / nanoseconds), 1), 32), nanoseconds)


def bytes_are_too_coarse(screened: int, rechecked: int) -> bool:
    """Whether the int8 screen left so many pairs undecided that float32 would have been faster."""
    return rechecked * _EXACT_COST > screened * (_SINGLE_COST - 1)
