"""The arrays that every assignment kernel reads and writes."""

from typing import Any, NamedTuple

from gpukmeans.backends.common.bounds import Frame
from gpukmeans.backends.cpu.runtime.compiler import helper
from gpukmeans.backends.cpu.runtime.features import F32_LANES
from gpukmeans.backends.cpu.runtime.simd import load_part, store_part


class SearchState(NamedTuple):
    """The centres, labels and bounds of a pass. A task is a block of rows in one problem."""

    centers: Any  # (b, k, d)
    active: Any  # (b,)
    excluded: Any  # (b, n) the centre that each row must not take, or empty
    labels: Any  # (b, n)
    previous: Any  # (b, n) receives the labels from before the pass, or empty
    upper: Any  # (b, n) bounds on the distance to the row's centre, or empty
    lower: Any  # (b, n, groups) bounds on the distance to the other centres of each group
    by_group: bool  # `lower` is (b, groups, n) instead
    drift: Any  # (b, k) how far each centre has moved since the bounds held
    group_drift: Any  # (b, groups + F32_LANES) the largest in each group, repeated cyclically
    frame: Frame
    fresh: Any  # (1,) whether there are no bounds yet
    needs_check: Any  # (1,) set if a distance is NaN, or at least `direct.HUGE_DISTANCE`
    block: int  # rows in a task


@helper
def start_task(state: SearchState, task: int) -> tuple[int, int, int]:
    """Copy a task's labels to `previous`.

    Returns its problem, first row and number of rows. The number is 0 if the problem is inactive.
    """
    count = state.labels.shape[1]
    blocks = (count + state.block - 1) // state.block
    problem, first = task // blocks, task % blocks * state.block
    size = min(state.block, count - first) if state.active[problem] else 0
    if state.previous.size:
        stop = problem * count + first + size
        for at in range(stop - size, stop, F32_LANES):
            labels = load_part(state.labels, at, stop - at, F32_LANES)
            store_part(state.previous, at, labels, stop - at)
    return problem, first, size
