"""Relocation by cost: a centre that is cheap to remove splits a cluster whose halves lie far apart.

Both are priced by Ward's formula (1963): joining masses a and b whose means are at distance D costs
D·ab / (a + b). Removal costs at most the join with the nearest centre, and a split gains the join
of the halves. So the choice needs a few numbers for each centre, and no row's runner-up.
"""

import numpy as np

from gpukmeans.backends.datatypes import SplitStatistics

_INDEX_BITS = 24  # k is at most 2**24


def relocations(found: SplitStatistics, boldness: float) -> np.ndarray:
    """The (k,) argument of `MovingAverages.relocate`.

    A move is made if its gain, times `boldness`, is above its cost.
    """
    mass = found.lower_mass + found.upper_mass
    gains, costs = move_values(found)
    gains *= boldness
    removed = _ascending(costs, (costs < gains.max()) & _removable(costs, mass, found.neighbor))
    split = _ascending(gains, gains > costs.min())[::-1]
    removed = removed[: paying_count(costs[removed], gains[split])]

    is_removed = np.zeros(len(mass), bool)
    is_removed[removed] = True
    split = split[~is_removed[split]]
    count = paying_count(costs[removed], gains[split])
    removed, split = removed[:count], split[:count]
    halves = np.full(len(mass), -1)
    halves[split], halves[removed] = 2 * split, 2 * split + 1
    return halves


def move_values(found: SplitStatistics) -> tuple[np.ndarray, np.ndarray]:
    """(k,) what splitting each cluster would gain, and what removing its centre would cost."""
    mass = found.lower_mass + found.upper_mass
    gains = _ward(found.lower_mass, found.upper_mass, found.separation)
    return gains, _ward(mass, mass[found.neighbor], found.gap)


def _ward(mass: np.ndarray, other_mass: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Written so that a pair gets the same bits from both sides."""
    return mass * other_mass / (mass + other_mass) * distance


def _removable(costs: np.ndarray, mass: np.ndarray, neighbor: np.ndarray) -> np.ndarray:
    """A centre is cheap to remove only while its neighbour stays. The cheaper of the two may go."""
    other_costs, other_mass = costs[neighbor], mass[neighbor]
    is_lighter = (mass < other_mass) | ((mass == other_mass) & (np.arange(len(mass)) > neighbor))
    goes_first = (costs < other_costs) | ((costs == other_costs) & is_lighter)
    return goes_first | ~goes_first[neighbor]


def paying_count(rising_costs: np.ndarray, falling_gains: np.ndarray) -> int:
    count = min(len(rising_costs), len(falling_gains))
    return int(np.count_nonzero(rising_costs[:count] < falling_gains[:count]))


def _ascending(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The indices of the wanted values, none negative, by their first 28 bits and then by index.

    A GPU waits for this, and a stable `argsort` takes ten times as long as sorting packed keys.
    """
    indices = np.flatnonzero(wanted)
    keys = values[indices].view(np.int64) >> _INDEX_BITS << _INDEX_BITS | indices
    return np.sort(keys) & ((1 << _INDEX_BITS) - 1)
