"""Keep the nearest centre and the two least distances, in a lane and across lanes.

The lowest label wins a tie, so the result does not depend on how the centres are shared out.
"""

from typing import Any

import numpy as np

from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper

Top2 = tuple[Any, Any, Any]  # the label, the least distance and the second least


@helper
def insert(label: Any, best: Any, second: Any, center: int, distance: Any) -> Top2:
    """Take in one more centre, whose number is higher than those of all before it."""
    second = ptx.fmin(ptx.fmax(distance, best), second)
    return (np.int32(center) if distance < best else label), ptx.fmin(distance, best), second


@helper
def merge(ours: Top2, theirs: Top2) -> Top2:
    """Combine the results for two disjoint sets of centres."""
    (label, best, second), (other, other_best, other_second) = ours, theirs
    if other_best < best or (other_best == best and other < label):
        label = other
    second = ptx.fmin(ptx.fmax(best, other_best), ptx.fmin(second, other_second))
    return label, ptx.fmin(best, other_best), second


@helper
def merge_lanes(found: Top2, steps: int) -> Top2:
    """Each lane gets the result of its run of 2**steps lanes. Five steps cover the warp."""
    for step in range(5):
        if step < steps:
            label, best, second = found
            mask = 1 << step
            other, other_best = ptx.shuffle_xor(label, mask), ptx.shuffle_xor(best, mask)
            found = merge(found, (other, other_best, ptx.shuffle_xor(second, mask)))
    return found
