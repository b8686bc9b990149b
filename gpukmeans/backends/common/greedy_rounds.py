"""Rounds of greedy D² sampling: draw candidates, measure their gains, and accept the best."""

from gpukmeans.backends.datatypes import Array, GreedyRounds, SeedCandidates, Seeds
from gpukmeans.backends.protocol import ResidentRows

# A candidate is rejected if a better one is nearer to it than this share of its distance to the
# seeds. At 1, a round would add a single centre among one-hot rows, which are equally far apart.
BELOW_TIE = 1 - 2.0**-20
# A wide row counts towards a candidate's gain only below this share of its present distance. At 1,
# the screen could not rule out the many near ties, and each would need its exact distance.
_CLEARLY_NEARER, _WIDE_COLUMNS = 1 - 2.0**-6, 64


def share_to_beat(width: int) -> float:
    """A row's gain from a candidate is measured from this share of its distance to the seeds."""
    return _CLEARLY_NEARER if width >= _WIDE_COLUMNS else 1.0


def greedy_rounds(
    rows: ResidentRows, rounds: GreedyRounds, distances: Array, seeds: Seeds
) -> tuple[Array, Array | None]:
    """`ResidentRows.greedy_rounds`. The host does not wait for the device."""
    xp, strata, share, added = rows.xp, rounds.strata, share_to_beat(rows.shape[1]), None
    stack = rows if strata == 1 else rows.like(rows.values, rows.weights, strata)
    for to_add, shares in zip(rounds.to_add, rounds.shares, strict=True):
        if added is not None:
            distances = rows.update_min_distances(distances, added)

        # Draw the candidates of each problem, or of each stratum.
        by_stratum = xp.reshape(distances, (len(shares), -1))
        ids, to_seeds, costs = stack.draw(by_stratum, xp.asarray(shares))
        drawn = stack.take(ids)

        # Measure how much each would lower the cost.
        centers = xp.reshape(drawn.as_centers(), (*ids.shape, -1))
        gains = stack.gains(centers, by_stratum if share == 1 else by_stratum * share, 2 * costs)
        if rounds.extra_weights is not None:
            # A sampled row also stands for rows that were left out. A centre on it would not bring
            # their distance to 0, so that part of its gain is taken back.
            extra = xp.take(rounds.extra_weights, xp.reshape(ids, (-1,)))
            gains -= xp.reshape(extra, ids.shape) * to_seeds
        gains = xp.where(to_seeds > 0, gains, -xp.inf)  # padding goes last
        if strata > 1:
            drawn = drawn.like(drawn.values, drawn.weights)
            gains, to_seeds = xp.reshape(gains, (1, -1)), xp.reshape(to_seeds, (1, -1))

        # Accept the best, but not one that is nearer to a better candidate than to the seeds: the
        # two were credited with the same gain. The next best does not take its place, which was
        # measured to cost 1 to 2% of the starting inertia.
        limits = to_seeds * BELOW_TIE
        candidates = SeedCandidates(gains, to_seeds, limits, xp.asarray(to_add), max(to_add))
        added = drawn.select_seeds(candidates, seeds)
    return distances, added
