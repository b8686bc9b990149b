"""Groups of near centres, with a lower bound for each row and group (Yinyang: Ding et al. 2015).

The tensor-core screen keeps the centres in an order in which near ones are neighbours. A centre's
position in it is its *place*, and a group is a run of places: one tile of centres, or several.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpukmeans.backends.cuda.compiler import helper
from gpukmeans.backends.cuda.launch import NO_IDS, NO_SINGLES, pieces
from gpukmeans.backends.cuda.ptx import Pointer, my_problem, present
from gpukmeans.backends.grouping import neighbourly_order
from gpukmeans.backends.protocol import Array, Setting

if TYPE_CHECKING:
    from gpukmeans.backends.cuda.rows import CudaRows

MOST_GROUPS = 32  # a set of groups is the bits of a word
_LANDMARKS = 256


class Groups(NamedTuple):
    number: int
    shift: int  # a group has 2**shift places
    members: Pointer  # (b, k) uint32: the centre at each place; null if there is one group
    places: Pointer  # (b, k) the place of each centre; null likewise
    lower: Pointer  # (b, number, n) bounds on the distance to the members, but the row's own centre


ONE_GROUP = Groups(1, 30, NO_IDS, NO_IDS, NO_SINGLES)


def group_size(k: int, tile: int, most: int) -> int:
    """The least power of two, no less than a `tile`, that cuts k centres into `most` groups."""
    return max(tile, 1 << (pieces(k, most) - 1).bit_length())


def groups_of(rows: CudaRows, centers: Array, size: int) -> Groups:
    """For (b, k, d) centres. They move little later on, so the first groups are kept."""
    xp, (problems, k, _) = rows.xp, centers.shape
    members = np.array([_order(rows, own, size) for own in centers], np.uint32)
    places, count = np.argsort(members).astype(np.uint32), pieces(k, size)
    lower = xp.empty((problems, count, rows.shape[0]), dtype=xp.float32)
    return Groups(count, size.bit_length() - 1, xp.asarray(members), xp.asarray(places), lower)


def _order(rows: CudaRows, centers: Array, size: int) -> np.ndarray:
    """The host orders only a few landmarks, and each centre goes beside its nearest one."""
    xp, step = rows.xp, pieces(len(centers), _LANDMARKS)
    landmarks = rows.to_host(centers[::step, :])
    landmarks = landmarks[neighbourly_order(landmarks, max(1, size // step))]
    distances = type(rows)(centers, None, Setting()).distances(xp.asarray(landmarks))
    return np.argsort(rows.to_host(xp.argmin(distances, axis=1)), kind="stable")


@helper
def looked_up(table: Pointer, k: int, index: int) -> int:
    """An entry of `members` or `places`, in this block's problem."""
    return np.int64(table[my_problem() * k + index]) if present(table) else index  # type: ignore[return-value]
