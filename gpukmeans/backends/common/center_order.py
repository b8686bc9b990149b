"""Order the centres so that consecutive ones are close to each other.

The Yinyang screens keep one bound for each group of consecutive centres. A compact group is far
from most rows, so its bound prunes more. The order affects only the speed.
"""

import numpy as np

from gpukmeans.backends.common.integers import ceil_div

POWER_STEPS = 2  # of power iteration; a rough principal axis splits about as well as an exact one


def locality_order(centers: np.ndarray, group_size: int) -> np.ndarray:
    """A permutation of (k, d) centres, by recursive bisection along their principal axis."""
    pending, finished = [np.arange(len(centers))], []
    while pending:
        members = pending.pop()
        if len(members) <= group_size:
            finished.append(members)
            continue
        offsets = centers[members]
        offsets -= offsets.mean(axis=0)
        offsets /= max(offsets.max(), -offsets.min()) or 1
        # einsum, because the threads of a BLAS call would go on spinning beside our own.
        positions = np.einsum("ij,j->i", offsets, offsets[0])
        for _ in range(POWER_STEPS):
            axis = np.einsum("ij,i->j", offsets, positions / (np.abs(positions).max() or 1))
            positions = np.einsum("ij,j->i", offsets, axis)
        members = members[np.argsort(positions)]
        cut = ceil_div(len(members), group_size) // 2 * group_size
        pending += [members[cut:], members[:cut]]
    return np.concatenate(finished)
