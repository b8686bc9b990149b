"""What a search on tensor cores holds in memory, and what it gives up when that is short."""

from typing import NamedTuple

from gpukmeans.backends.cuda.assign.anchors import MOST_ANCHORS
from gpukmeans.backends.cuda.assign.candidates import WORDS
from gpukmeans.backends.cuda.assign.quantize_float16 import PLANES, ROW_FACTS
from gpukmeans.backends.cuda.assign.routing import Route, Screen
from gpukmeans.backends.cuda.runtime.memory import free_bytes

# For each row of a problem: labels old and new, two bounds and three queues; two moves; its
# candidates; and the distances that seeding and the inertia need later.
_BYTES_PER_ROW = 28 + 16 + 4 * WORDS + 24
_FEW_BYTES = 1 << 26  # not worth asking the driver about


class Size(NamedTuple):
    tables: int
    rows: int
    width: int
    problems: int
    k: int


def affordable(route: Route, size: Size, limit: int | None, reusable: int) -> Route:
    """The route, less the groups, then the anchors, then the float16 copy, that do not fit.

    `reusable` bytes are held already, by an earlier copy.
    """
    tables, rows, width, problems, k = size
    code = 2 * route.stride(width)
    least = rows * (tables * (code + 4 * ROW_FACTS) + problems * _BYTES_PER_ROW)
    for_anchors = tables * rows + problems * MOST_ANCHORS * k * (code + 8 * PLANES)
    for_group = 4 * problems * rows
    room = least + for_anchors + for_group * route.groups
    if room > _FEW_BYTES:
        room = free_bytes() + reusable
    spare = (room if limit is None else min(room, limit)) - least
    if spare < 0:
        return Route(Screen.TILES)
    route = route._replace(anchored=route.anchored and for_anchors <= spare)
    spare -= for_anchors * route.anchored
    return route.with_groups(min(route.groups, spare // for_group), k)
