"""Choose which candidates of one round become centres. This is the only sequential step of seeding.

Candidates are considered in order of score. Each one that is accepted rejects those close to it.
"""

import numpy as np

from gpukmeans.backends.datatypes import Array, SeedCandidates, Seeds
from gpukmeans.backends.protocol import ResidentRows

MAX_CONSIDERED = 1024  # candidates in a round; kernels hold the distances of all their pairs


def select_seeds(rows: ResidentRows, candidates: SeedCandidates, seeds: Seeds) -> Array:
    """`ResidentRows.select_seeds`, with the sequential loop on the host."""
    xp, (problems, k, _) = rows.xp, seeds.centers.shape
    scores, distances, limits, considered = map(rows.to_host, candidates[:4])
    added = xp.tile(seeds.centers[:, :1, :], (1, min(candidates.max_considered, k), 1))
    for problem in np.flatnonzero(considered).tolist():
        order = np.argsort(-scores[problem], kind="stable")[: considered[problem]]
        ranked = rows.table_of(problem, problems).take(xp.asarray(order))
        is_open, count = distances[problem, order] > 0, int(seeds.counts[problem])
        for slot in range(k - count):
            if not is_open.any():
                break
            best = int(is_open.argmax())
            center, is_open[best] = ranked.take(xp.asarray([best])).as_centers(), False
            added[problem, slot, :] = seeds.centers[problem, count + slot, :] = center[0, :]
            seeds.counts[problem] += 1
            if is_open.any():
                is_open &= rows.to_host(ranked.least_distances(center)) > limits[problem, order]
    return added
