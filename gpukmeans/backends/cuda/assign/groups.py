"""Groups of near centres, with a lower bound for each row and group (Yinyang: Ding et al. 2015).

The tensor-core screen keeps the centres in an order in which near ones are neighbours. A centre's
position in it is its *place*, and a group is a run of places: one tile of centres, or several.
"""

from typing import NamedTuple

import numpy as np

from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import NO_IDS, NO_SINGLES, pieces
from gpukmeans.backends.cuda.runtime.ptx import Pointer, my_problem, present

MOST_GROUPS = 32  # a set of groups is the bits of a word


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


@helper
def looked_up(table: Pointer, k: int, index: int) -> int:
    """An entry of `members` or `places`, in this block's problem."""
    return np.int64(table[my_problem() * k + index]) if present(table) else index  # type: ignore[return-value]
