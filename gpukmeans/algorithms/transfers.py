"""Hartigan's move (1975): a row changes cluster if that pays once both means have followed it.

Lloyd misses these moves. They matter most where clusters have few rows for their dimension.
"""

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.algorithms.rivalry import Rivalry
from gpukmeans.backends.exact import TINIEST
from gpukmeans.backends.resident import Resident, ResidentAssignment

_SHARE = 0.7  # of the paying moves made at once: two rows that trade places can undo both gains


def transfer_rows(lloyd: Lloyd, rounds: int, rng: np.random.Generator) -> bool:
    """Make many moves a round, on resident rows. Returns whether any was found.

    Moves made together need not pay, so the caller compares inertias.
    """
    rows, assignment, xp = lloyd.rows, lloyd.assignment, lloyd.rows.xp
    assert isinstance(rows, Resident) and isinstance(assignment, ResidentAssignment)
    weights = 1.0 if rows.weights is None else rows.weights
    for done in range(rounds):
        found, mass = Rivalry.of(rows, lloyd.centers, assignment.owners), lloyd.mass()
        own, other = (
            xp.take_along_axis(mass, xp.astype(labels, xp.int64), axis=1)
            for labels in (found.labels, found.rivals)
        )
        saved = found.distances * (own / xp.where(own > weights, own - weights, xp.inf))
        pays = saved > found.rival_distances * (other / (other + weights + TINIEST))
        if not bool(xp.any(pays)):
            return done > 0
        moves = pays & xp.asarray(rng.random(rows.shape[0]) < _SHARE)
        totals = rows.totals(xp.where(moves, found.rivals, found.labels), mass.shape[1])
        lloyd.move_to(rows.means(totals, lloyd.centers, mass > 0))
        lloyd.move_to(rows.means(lloyd.totals, lloyd.centers, mass > 0))
    return True
