"""Which search suits n rows, d columns and k centres on this host. All give the same labels."""

import math
from enum import Enum
from typing import NamedTuple

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign import quantize_int16
from gpukmeans.backends.cpu.assign.gemm import PANEL
from gpukmeans.backends.cpu.assign.quantize_int8 import MOST_CODED_COLUMNS
from gpukmeans.backends.cpu.runtime.features import BYTE_PRODUCTS, F32_LANES, PAIR_PRODUCTS

# *Work* is k × (d + 2) a row. The limits are where `python -m bench.routes` sees two routes cross.
_SMALL_PASS = 3e5
_SMALL_SINGLE_PASS = 1.5e6
_FEW_ROWS = 48  # encoding a centre takes as long as measuring it against so many
_KEPT_SHARE = 4096  # rows that count as sharing that cost, if later calls reuse the encoding
_NARROW_COLUMNS = 12, 128  # without int16, differences win up to the first, never past the second
_NARROW_WORK = 6000
_LATTICE_WORK = 700  # int16 wins beyond this, and a single pass beyond twice as much
_LATTICE_SHAPES = (80, math.inf), (200, 256), (512, 16)  # the most d and k at which it beats int8
_LATTICE_SINGLE_WORK = 60_000 if BYTE_PRODUCTS == "vnni" else math.inf  # and in a single pass
_CODED_COLUMNS = 96 if BYTE_PRODUCTS == "pairs" else 32
_BLOCK_BYTES = 1 << 18  # a block's encoded rows stay in the L2 cache
_BLOCK_ROWS = 64, 512
_LATTICE_BLOCK_ROWS = 2048
_LEAST_BLOCKS = 4
_MOST_GROUPS = 256
_LATTICE_GROUPS = 64
_GROUPED_ROWS = 2048  # with fewer, ordering the centres and padding the tiles undo what groups save
_BYTES_PER_ROW = 29  # two labels, the upper bound, the int8 screen's verdict and final distances
_CODE_BYTES = F32_LANES + 16  # beside one a column: padding and facts


class Screen(Enum):
    NONE = "the float64 sweep"
    DIFFERENCES = "float32 differences"
    INT16 = "int16 dot products"
    FLOAT32 = "float32 dot products"
    INT8 = "int8 dot products"


class Route(NamedTuple):
    screen: Screen
    block: int  # rows in a task
    nanoseconds: float  # roughly, for a row to meet all centres
    groups: int = 1  # lower bounds a row
    group_size: int = 0  # centres
    keeps_codes: bool = False
    most_candidates: int = 0  # that int8 may leave


def choose(
    count: int,
    width: int,
    k: int,
    problems: int,
    repeated: bool,
    memory_limit: int | None,
    suits_lattice: bool,
    keeps_centers: bool = False,
) -> Route:
    """The route for one pass, or for `repeated` passes with moving centres."""
    met, work = max(count * problems, _KEPT_SHARE * keeps_centers), k * (width + 2)
    screen = choose_screen(met, width, k, repeated, suits_lattice)
    if screen in (Screen.NONE, Screen.DIFFERENCES):
        nanoseconds = (work / F32_LANES + 2 * width + 8) * (0.6 if screen is Screen.NONE else 0.2)
        return Route(screen, 64 * min(max(int(300 / nanoseconds), 1), 32), nanoseconds)

    spare = 3 * width + 40 if repeated else 0
    if memory_limit is not None:
        spare = min(spare, memory_limit // count)
    spare -= _BYTES_PER_ROW * problems
    if screen is Screen.INT16:
        return _grouped(count, width, k, problems, repeated, spare)

    coded, panels = screen is Screen.INT8, ceil_div(k, PANEL)
    keeps_codes = coded and spare >= width + _CODE_BYTES + 4 * problems
    spare -= keeps_codes * (width + _CODE_BYTES)
    most_groups = min(max(spare // (4 * problems), 1), _MOST_GROUPS)
    panels_per_group = ceil_div(panels, most_groups) if count >= _GROUPED_ROWS else panels
    # A bound for each centre (Elkan 2003) pays while the bounds are short beside the row.
    are_single = k <= min(PANEL, most_groups, width // 4)
    return Route(
        screen,
        block=min(
            max(_BLOCK_BYTES // (width * (1 if coded else 4)), _BLOCK_ROWS[0]),
            _BLOCK_ROWS[1],
            count // _LEAST_BLOCKS + 1,
        ),
        nanoseconds=(k + 2 * PANEL) * (width + 16) * (0.05 if coded else 0.15) / F32_LANES,
        groups=k if are_single else ceil_div(panels, panels_per_group),
        group_size=panels_per_group * PANEL,
        keeps_codes=keeps_codes,
        most_candidates=min(4 + k // 64, PANEL),
    )


def _grouped(count: int, width: int, k: int, problems: int, repeated: bool, spare: int) -> Route:
    keeps_codes = spare >= 2 * width + 2 + 4 * problems
    spare -= keeps_codes * (2 * width + 2)
    # A group is worth a bound once meeting it takes far longer than ageing that.
    worthwhile = (
        ceil_div(k, 32 if width >= 32 else 64) if repeated and count >= _GROUPED_ROWS else 1
    )
    groups = min(max(spare // (4 * problems), 1), worthwhile, _LATTICE_GROUPS)
    group_size = ceil_div(k, groups * quantize_int16.QUAD) * quantize_int16.QUAD
    block = min(_BLOCK_BYTES // (2 * width), _LATTICE_BLOCK_ROWS, count // _LEAST_BLOCKS + 1)
    return Route(
        Screen.INT16,
        block=ceil_div(block, 64) * 64,
        nanoseconds=(k + 16) * (width + 8) * 0.07 / F32_LANES + 3,
        groups=ceil_div(k, group_size),
        group_size=group_size,
        keeps_codes=keeps_codes,
    )


def _lattice_wins(count: int, width: int, k: int, repeated: bool) -> bool:
    work = k * (width + 2)
    if not PAIR_PRODUCTS or width > quantize_int16.MOST_COLUMNS or k > quantize_int16.MOST_CENTERS:
        return False
    if work < _LATTICE_WORK * (1 if repeated else 2):
        return False
    is_short = (not repeated or count < _GROUPED_ROWS) and work <= _LATTICE_SINGLE_WORK
    return is_short or any(width <= most_d and k <= most_k for most_d, most_k in _LATTICE_SHAPES)


def choose_screen(count: int, width: int, k: int, repeated: bool, suits_lattice: bool) -> Screen:
    work = k * (width + 2)
    is_small = count * work < (_SMALL_PASS if repeated else _SMALL_SINGLE_PASS)
    if is_small or count <= _FEW_ROWS or k < 2:
        return Screen.NONE
    if suits_lattice and _lattice_wins(count, width, k, repeated):
        return Screen.INT16
    if width <= _NARROW_COLUMNS[0] or (width <= _NARROW_COLUMNS[1] and work <= _NARROW_WORK):
        return Screen.DIFFERENCES
    if BYTE_PRODUCTS and _CODED_COLUMNS <= width <= MOST_CODED_COLUMNS:
        return Screen.INT8
    return Screen.FLOAT32


def screen_for_gains(count: int, width: int, candidates: int) -> Screen:
    """Early on, when candidates are few, each wins so many rows that a screen rules out little."""
    if width <= _NARROW_COLUMNS[0] or candidates < PANEL // 2:
        return Screen.NONE
    screen = choose_screen(count, width, candidates, repeated=False, suits_lattice=False)
    return Screen.FLOAT32 if screen is Screen.DIFFERENCES else screen
