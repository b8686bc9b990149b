"""The memory that a search on tensor cores needs, and what it gives up when memory is short."""

from typing import NamedTuple

from gpukmeans.backends.cuda.assign.anchors import MAX_ANCHORS
from gpukmeans.backends.cuda.assign.candidates import WORDS
from gpukmeans.backends.cuda.assign.quantize_float16 import PLANES, ROW_STATS
from gpukmeans.backends.cuda.assign.routing import Route, Screen
from gpukmeans.backends.cuda.runtime.memory import free_bytes

# For each row of a problem: 28 for the old and new label, two bounds and three queues; 16 for two
# moves; its list of candidates; and 24 for the distances that seeding and the inertia need later.
_BYTES_PER_ROW = 28 + 16 + 4 * WORDS + 24
_FEW_BYTES = 1 << 26  # this much is assumed to be free, which saves a driver call; an estimate


class SearchSize(NamedTuple):
    tables: int
    rows: int
    width: int
    problems: int
    k: int


def fit_in_memory(route: Route, size: SearchSize, limit: int | None, reusable: int) -> Route:
    """Cut a route down until it fits: first its groups, then its anchors, then the float16 copy.

    `reusable` is the size in bytes of an earlier float16 copy, which the new one would replace.
    """
    tables, rows, width, problems, k = size
    code = 2 * route.stride(width)
    least = rows * (tables * (code + 4 * ROW_STATS) + problems * _BYTES_PER_ROW)
    for_anchors = tables * rows + problems * MAX_ANCHORS * k * (code + 8 * PLANES)
    for_group = 4 * problems * rows
    budget = least + for_anchors + for_group * route.groups
    if budget > _FEW_BYTES:
        budget = free_bytes() + reusable
    spare = (budget if limit is None else min(budget, limit)) - least
    if spare < 0:
        return Route(Screen.TILES)
    route = route._replace(anchored=route.anchored and for_anchors <= spare)
    spare -= for_anchors * route.anchored
    return route.with_groups(min(route.groups, spare // for_group), k)
