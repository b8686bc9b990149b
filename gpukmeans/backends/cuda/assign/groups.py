"""Groups of near centres, with a lower bound for each row and group (Yinyang: Ding et al. 2015).

The tensor-core screen keeps the centres in an order in which near ones are neighbours. A centre's
position in it is its *place*, and a group is a run of places: one tile of centres, or several.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.integers import ceil_div
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.launch import NULL_FLOAT32, NULL_UINT32
from gpukmeans.backends.cuda.runtime.pointers import Pointer, present
from gpukmeans.backends.cuda.runtime.threads import my_problem

MAX_GROUPS = 32  # a set of groups is the bits of a word


class CenterGroups(NamedTuple):
    number: int
    shift: int  # a group has 2**shift places
    members: Pointer  # (b, k) uint32: the centre at each place; null if there is one group
    places: Pointer  # (b, k) the place of each centre; null likewise
    lower: Pointer  # (b, number, n) lower bounds for each group, without the row's own centre


ONE_GROUP = CenterGroups(1, 30, NULL_UINT32, NULL_UINT32, NULL_FLOAT32)


def group_size(k: int, tile: int, most: int) -> int:
    """The least power of two, no less than `tile`, that cuts k centres into at most `most` runs."""
    return max(tile, 1 << (ceil_div(k, most) - 1).bit_length())


@helper
def look_up(permutation: Pointer, k: int, index: int) -> Any:
    """An entry of `members` or `places` in this block's problem. Null stands for the identity."""
    return np.int64(permutation[my_problem() * k + index]) if present(permutation) else index
