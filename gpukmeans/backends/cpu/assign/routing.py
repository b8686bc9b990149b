"""Which screen suits n rows, d columns and k centres on this host, and with how many bounds.

Every route gives the same labels, so these rules affect only speed and memory.
"""

import math
from enum import Enum
from typing import NamedTuple

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cpu.assign import direct_int16, quantize_int16
from gpukmeans.backends.cpu.assign.gemm import PANEL
from gpukmeans.backends.cpu.assign.quantize_int8 import MAX_INT8_COLUMNS
from gpukmeans.backends.cpu.runtime.features import F32_LANES, HAS_INT16_DOT, INT8_DOT, IS_ARM

# The choice of screen. The *work* of a row is k × (d + 2). The limits are where
# `python -m bench.routes` sees two routes cross.
_SMALL_PASS = 3e5  # with less work in all rows, no screen pays
_SMALL_SINGLE_PASS = 1.5e6  # the same, if the pass is not repeated
_FEW_ROWS = 48  # encoding a centre takes as long as measuring its distance to this many rows
_CACHED_CENTER_ROWS = 4096  # encoded centres that later calls reuse count as serving this many rows
_NARROW_COLUMNS = 12  # unless int16 wins, float32 differences win up to this width,
_DIFFERENCES_COLUMNS = 128  # and up to this one
_DIFFERENCES_WORK = 6000  # if the work is at most this
# Up to this work and width, int16 wins without bounds: in repeated passes, and in a single one.
_DIRECT_INT16_SHAPE, _SINGLE_DIRECT_INT16_SHAPE = (900, 32), (2500, 64)
_SINGLE_DIRECT_INT16_WORK = 130  # with less, encoding the rows costs more than it saves in one pass
_INT16_WORK = 700  # int16 needs at least this work, or twice as much in a single pass
_INT16_SHAPES = {80: math.inf, 200: 256, 512: 16}  # up to each d, the most k at which it wins
_INT16_SINGLE_WORK = 60_000 if INT8_DOT == "vnni" else math.inf  # any shape, without groups
_INT16_SINGLE_CENTERS = 0  # the least k at which int16 can win a single pass
_INT8_COLUMNS = 96 if INT8_DOT == "pairs" else 32  # from here on int8 beats float32
if IS_ARM:
    # These limits were not timed. They are where the routes cross in the instructions that they
    # execute under QEMU, weighted by the issue widths of narrow and wide cores. An instruction does
    # 4 products in int16, as in float32, and 16 in int8, so int16 wins only by its low overhead.
    _NARROW_COLUMNS, _DIFFERENCES_COLUMNS, _DIFFERENCES_WORK = 8, 256, 3000
    _INT16_WORK, _INT16_SINGLE_WORK, _INT16_SINGLE_CENTERS = 128, 0, 32
    _INT16_SHAPES = {24: math.inf, 64: 32, 256: 16}
    _INT8_COLUMNS = 24
    _DIRECT_INT16_SHAPE = _SINGLE_DIRECT_INT16_SHAPE = 0, 0  # its instructions were not counted

# The sizes of blocks and groups. These, the memory allowance and the times in `Route.nanoseconds`
# are estimates, with no recorded measurement.
_BLOCK_STEP = 64  # a multiple of the tiles that hold a row in each lane, on any host
_DIRECT_NANOSECONDS = 300  # times `_BLOCK_STEP`, the work to aim for in a block of `direct`
_MAX_DIRECT_STEPS = 32  # in such a block
_BLOCK_BYTES = 1 << 18  # a block's encoded rows stay in the L2 cache
_MIN_GEMM_BLOCK_ROWS, _MAX_GEMM_BLOCK_ROWS = 64, 512
_MAX_INT16_BLOCK_ROWS = 2048
_MIN_BLOCKS = 4  # so that a small table still gives several threads work
_MAX_GEMM_GROUPS = 256
_MAX_INT16_GROUPS = 64
_GROUPED_ROWS = 2048  # with fewer, ordering the centres and padding the tiles undo what groups save
_INT16_GROUP_SIZE = 32  # a bound pays only if screening its group takes far longer than updating it
_INT16_GROUP_COLUMNS = 32  # narrower rows are screened faster, so their groups are twice as large
_MIN_CANDIDATES, _CENTERS_PER_CANDIDATE = 4, 64  # for `Route.max_candidates`

# Memory. The bounds and cached codes of a row may take roughly what the row does in float32.
_SPARE_BYTES_PER_COLUMN, _SPARE_BYTES = 3, 40
_BYTES_PER_ROW = 29  # two labels, the upper bound, `float32_passes` and the final distances
_BOUND_BYTES = 5  # of those
_COLUMN_CODE_BYTES = 6  # int16 codes by column take two bytes a column, and this
_CODE_BYTES = F32_LANES + 16  # int8 codes take a byte a column, and this for padding and `stats`


class Screen(Enum):
    NONE = "float64 differences"
    DIFFERENCES = "float32 differences"
    DIRECT_INT16 = "int16 dot products, without bounds"
    INT16 = "int16 dot products"
    FLOAT32 = "float32 dot products"
    INT8 = "int8 dot products"


INT16_SCREENS = Screen.DIRECT_INT16, Screen.INT16


class Route(NamedTuple):
    screen: Screen
    block: int  # rows in a task
    nanoseconds: float  # the estimated time to compare a row with all centres
    groups: int = 1  # of centres; a row has a lower bound for each
    group_size: int = 0  # centres in a group
    keeps_codes: bool = False  # all rows are encoded once, rather than in every pass
    max_candidates: int = 0  # a row that int8 leaves with more is screened again in float32


def choose(
    count: int,
    width: int,
    k: int,
    problems: int,
    repeated: bool,
    memory_limit: int | None,
    suits_int16: bool,
    caches_centers: bool = False,
) -> Route:
    """The route for one pass, or for `repeated` passes with moving centres."""
    total_rows, work = max(count * problems, _CACHED_CENTER_ROWS * caches_centers), k * (width + 2)
    screen = choose_screen(total_rows, width, k, repeated, suits_int16)
    if screen is Screen.DIRECT_INT16:
        # It pays in repeated passes only if the codes are cached. They take the place of bounds.
        needed = 2 * width + _COLUMN_CODE_BYTES + (_BYTES_PER_ROW - _BOUND_BYTES) * problems
        if not repeated or memory_limit is None or needed <= memory_limit // count:
            return _direct_int16_route(count, width, k, keeps_codes=repeated)
        screen = choose_screen(total_rows, width, k, repeated, False)
    if screen in (Screen.NONE, Screen.DIFFERENCES):
        nanoseconds = (work / F32_LANES + 2 * width + 8) * (0.6 if screen is Screen.NONE else 0.2)
        steps = min(max(int(_DIRECT_NANOSECONDS / nanoseconds), 1), _MAX_DIRECT_STEPS)
        return Route(screen, steps * _BLOCK_STEP, nanoseconds)

    # The bytes that each row may spend on bounds and cached codes. A single pass keeps neither.
    spare = _SPARE_BYTES_PER_COLUMN * width + _SPARE_BYTES if repeated else 0
    if memory_limit is not None:
        spare = min(spare, memory_limit // count)
    spare -= _BYTES_PER_ROW * problems
    if screen is Screen.INT16:
        return _int16_route(count, width, k, problems, repeated, spare)

    is_int8, panels = screen is Screen.INT8, ceil_div(k, PANEL)
    keeps_codes = is_int8 and spare >= width + _CODE_BYTES + 4 * problems
    spare -= keeps_codes * (width + _CODE_BYTES)
    max_groups = min(max(spare // (4 * problems), 1), _MAX_GEMM_GROUPS)
    panels_per_group = ceil_div(panels, max_groups) if count >= _GROUPED_ROWS else panels
    # A bound for each centre (Elkan 2003) pays if the bounds take much less memory than the row.
    per_center = k <= min(PANEL, max_groups, width // 4)
    block = max(_BLOCK_BYTES // (width * (1 if is_int8 else 4)), _MIN_GEMM_BLOCK_ROWS)
    return Route(
        screen,
        block=min(block, _MAX_GEMM_BLOCK_ROWS, count // _MIN_BLOCKS + 1),
        nanoseconds=(k + 2 * PANEL) * (width + 16) * (0.05 if is_int8 else 0.15) / F32_LANES,
        groups=k if per_center else ceil_div(panels, panels_per_group),
        group_size=panels_per_group * PANEL,
        keeps_codes=keeps_codes,
        max_candidates=min(_MIN_CANDIDATES + k // _CENTERS_PER_CANDIDATE, PANEL),
    )


def _direct_int16_route(count: int, width: int, k: int, keeps_codes: bool) -> Route:
    block = min(_MAX_INT16_BLOCK_ROWS, count // _MIN_BLOCKS + 1)
    return Route(
        Screen.DIRECT_INT16,
        block=ceil_div(block, _BLOCK_STEP) * _BLOCK_STEP,
        nanoseconds=(k + 4) * (width + 8) * 0.05 / F32_LANES + (not keeps_codes) * (2 + width / 8),
        group_size=ceil_div(k, quantize_int16.QUAD) * quantize_int16.QUAD,
        keeps_codes=keeps_codes,
    )


def _int16_route(
    count: int, width: int, k: int, problems: int, repeated: bool, spare: int
) -> Route:
    keeps_codes = spare >= 2 * width + 2 + 4 * problems
    spare -= keeps_codes * (2 * width + 2)
    min_group_size = _INT16_GROUP_SIZE * (1 if width >= _INT16_GROUP_COLUMNS else 2)
    worthwhile = ceil_div(k, min_group_size) if repeated and count >= _GROUPED_ROWS else 1
    groups = min(max(spare // (4 * problems), 1), worthwhile, _MAX_INT16_GROUPS)
    group_size = ceil_div(k, groups * quantize_int16.QUAD) * quantize_int16.QUAD
    block = min(_BLOCK_BYTES // (2 * width), _MAX_INT16_BLOCK_ROWS, count // _MIN_BLOCKS + 1)
    return Route(
        Screen.INT16,
        block=ceil_div(block, _BLOCK_STEP) * _BLOCK_STEP,
        nanoseconds=(k + 16) * (width + 8) * 0.07 / F32_LANES + 3,
        groups=ceil_div(k, group_size),
        group_size=group_size,
        keeps_codes=keeps_codes,
    )


def _direct_int16_wins(width: int, k: int, repeated: bool) -> bool:
    work = k * (width + 2)
    if not HAS_INT16_DOT or k > direct_int16.MAX_CENTERS:
        return False
    max_work, max_width = _DIRECT_INT16_SHAPE if repeated else _SINGLE_DIRECT_INT16_SHAPE
    return (0 if repeated else _SINGLE_DIRECT_INT16_WORK) <= work <= max_work and width <= max_width


def _int16_wins(count: int, width: int, k: int, repeated: bool) -> bool:
    work = k * (width + 2)
    if not HAS_INT16_DOT or width > quantize_int16.MAX_COLUMNS or k > quantize_int16.MAX_CENTERS:
        return False
    if work < _INT16_WORK * (1 if repeated else 2) or (k < _INT16_SINGLE_CENTERS and not repeated):
        return False
    has_one_group = (not repeated or count < _GROUPED_ROWS) and work <= _INT16_SINGLE_WORK
    suits_shape = any(width <= max_d and k <= max_k for max_d, max_k in _INT16_SHAPES.items())
    return has_one_group or suits_shape


def choose_screen(count: int, width: int, k: int, repeated: bool, suits_int16: bool) -> Screen:
    work = k * (width + 2)
    is_small = count * work < (_SMALL_PASS if repeated else _SMALL_SINGLE_PASS)
    if is_small or count <= _FEW_ROWS or k < 2:
        return Screen.NONE
    if suits_int16 and _direct_int16_wins(width, k, repeated):
        return Screen.DIRECT_INT16
    if suits_int16 and _int16_wins(count, width, k, repeated):
        return Screen.INT16
    if width <= _NARROW_COLUMNS or (width <= _DIFFERENCES_COLUMNS and work <= _DIFFERENCES_WORK):
        return Screen.DIFFERENCES
    if INT8_DOT and _INT8_COLUMNS <= width <= MAX_INT8_COLUMNS:
        return Screen.INT8
    return Screen.FLOAT32


def screen_for_gains(count: int, width: int, candidates: int) -> Screen:
    """The screen for seeding. If candidates are few, each wins too many rows for one to pay."""
    if width <= _NARROW_COLUMNS or candidates < PANEL // 2:
        return Screen.NONE
    screen = choose_screen(count, width, candidates, repeated=False, suits_int16=False)
    return Screen.FLOAT32 if screen is Screen.DIFFERENCES else screen
