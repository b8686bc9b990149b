"""Which of many candidates become centres in one round: the only sequential step of seeding."""

import numpy as np

from gpukmeans.backends.datatypes import Array, SeedCandidates, Seeds
from gpukmeans.backends.protocol import ResidentRows

MAX_CONSIDERED = 1024  # in a round, which compares them all with each other


def select_seeds(rows: ResidentRows, candidates: SeedCandidates, seeds: Seeds) -> Array:
    """`ResidentRows.select_seeds`, by way of the host."""
    xp, (problems, k, _) = rows.xp, seeds.centers.shape
    scores, distances, limits, considered = map(rows.to_host, candidates[:4])
    added = xp.tile(seeds.centers[:, :1, :], (1, min(candidates.max_considered, k), 1))
    for problem in np.flatnonzero(considered).tolist():
        order = np.argsort(-scores[problem], kind="stable")[: considered[problem]]
        listed = rows.table_of(problem, problems).take(xp.asarray(order))
        is_open, count = distances[problem, order] > 0, int(seeds.counts[problem])
        for place in range(k - count):
            if not is_open.any():
                break
            turn = int(is_open.argmax())
            center, is_open[turn] = listed.take(xp.asarray([turn])).as_centers(), False
            added[problem, place, :] = seeds.centers[problem, count + place, :] = center[0, :]
            seeds.counts[problem] += 1
            if is_open.any():
                is_open &= rows.to_host(listed.least_distances(center)) > limits[problem, order]
    return added
