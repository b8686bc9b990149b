"""Relocation by cost: a centre that is cheap to remove splits a cluster whose halves lie far apart.

Both sides of the move come from Ward's formula (1963): merging masses a and b whose means are at
distance D costs D·ab / (a + b). Removing a centre costs at most the merger with its nearest
neighbour, and a split gains what merging the two halves would cost. So the choice needs only a few
numbers for each centre, and no row's second nearest centre.
"""

import numpy as np

from gpukmeans.backends.datatypes import SplitStatistics

_INDEX_BITS = 24  # k is at most 2**24


def choose_relocations(splits: SplitStatistics, gain_factor: float) -> np.ndarray:
    """Pair the cheapest removals with the best splits, as long as gain × `gain_factor` > cost.

    Returns the (k,) `halves` that `MovingAverages.relocate` takes.
    """
    mass = splits.lower_mass + splits.upper_mass
    gains, removal_costs = ward_values(splits)
    gains *= gain_factor
    is_removable = _is_removable(removal_costs, mass, splits.neighbor)
    removed = _argsort(removal_costs, (removal_costs < gains.max()) & is_removable)
    split = _argsort(gains, gains > removal_costs.min())[::-1]
    removed = removed[: count_paying(removal_costs[removed], gains[split])]

    # A cluster cannot be both removed and split.
    is_removed = np.zeros(len(mass), bool)
    is_removed[removed] = True
    split = split[~is_removed[split]]
    count = count_paying(removal_costs[removed], gains[split])
    removed, split = removed[:count], split[:count]
    halves = np.full(len(mass), -1)
    halves[split], halves[removed] = 2 * split, 2 * split + 1
    return halves


def is_removed_by(halves: np.ndarray) -> np.ndarray:
    """(k,) whether each cluster is replaced by the upper half of another."""
    return (halves >= 0) & (halves % 2 == 1)


def ward_values(splits: SplitStatistics) -> tuple[np.ndarray, np.ndarray]:
    """(k,) what splitting each cluster would gain, and what removing its centre would cost."""
    mass = splits.lower_mass + splits.upper_mass
    gains = ward(splits.lower_mass, splits.upper_mass, splits.separation)
    return gains, ward(mass, mass[splits.neighbor], splits.gap)


def ward(mass: np.ndarray, other_mass: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """The order of operations gives the same bits if the two masses are exchanged."""
    return mass * other_mass / (mass + other_mass) * distance


def _is_removable(removal_costs: np.ndarray, mass: np.ndarray, neighbor: np.ndarray) -> np.ndarray:
    """A centre is cheap to remove only while its neighbour stays.

    So it may go if it comes before its neighbour, or if that neighbour does not come before its
    own. The cheaper centre comes first, then the lighter one, and then the higher index.
    """
    other_costs, other_mass = removal_costs[neighbor], mass[neighbor]
    is_lighter = (mass < other_mass) | ((mass == other_mass) & (np.arange(len(mass)) > neighbor))
    comes_first = (removal_costs < other_costs) | ((removal_costs == other_costs) & is_lighter)
    return comes_first | ~comes_first[neighbor]


def choose_mergers(
    removal_costs: np.ndarray, mass: np.ndarray, neighbor: np.ndarray, most: int
) -> np.ndarray:
    """At least one of the `most` cheapest clusters, to be merged into neighbours that stay."""
    removed = np.argsort(removal_costs, kind="stable")[:most]
    chosen = removed[_is_removable(removal_costs, mass, neighbor)[removed]]
    chosen = chosen[~np.isin(neighbor[chosen], chosen)]
    return chosen if len(chosen) else removed[:1]


def count_paying(rising_costs: np.ndarray, falling_gains: np.ndarray) -> int:
    """How many moves gain more than they cost, if costs and gains are paired in these orders."""
    count = min(len(rising_costs), len(falling_gains))
    return int(np.count_nonzero(rising_costs[:count] < falling_gains[:count]))


def _argsort(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The indices of the wanted values in rising order. No value may be negative.

    Each index replaces the low bits of its value, so values that agree in 28 bits of mantissa go by
    index. A GPU waits for this sort, and a stable `np.argsort` takes ten times as long.
    """
    indices = np.flatnonzero(wanted)
    keys = values[indices].view(np.int64) >> _INDEX_BITS << _INDEX_BITS | indices
    return np.sort(keys) & ((1 << _INDEX_BITS) - 1)
