"""Set up a search: choose its route, fit that in memory, and run its self-check."""

from gpukmeans.backends.cuda.assign import footprint, routing
from gpukmeans.backends.cuda.assign.search import Search, search_along
from gpukmeans.backends.cuda.base import CudaRowsBase
from gpukmeans.backends.cuda.checks import self_check


def new_search(
    rows: CudaRowsBase, problems: int, k: int, repeated: bool, anchored: bool = True
) -> Search:
    """Pass `anchored=False` if the rows' values will change, since anchors are chosen only once."""
    route = routing.choose(rows.properties, *rows.shape, k, problems, repeated)
    route = route._replace(anchored=route.anchored and anchored)
    if route.tiling:
        held = rows.latest_codes
        if held and held.anchors.number > 1:  # rather than encode the rows again
            route = route._replace(anchored=True)
        size = footprint.SearchSize(rows.tables, *rows.shape, problems, k)
        reusable = held.codes.nbytes if held else 0
        route = footprint.fit_in_memory(route, size, rows.setting.memory_limit, reusable)
    self_check.verify(rows, route, repeated)
    return search_along(route, rows, problems, k, repeated)
