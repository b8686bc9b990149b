"""Swap search: rounds of trials that run side by side, of which only improvements are kept.

A *trial* makes some swaps (`swaps.py`) and then takes a few Lloyd steps. Trial 0 of each round
swaps nothing but takes the same steps, so a swap is credited only with its own gain. Trials that
gain in different places are combined for the next round, and `relaxation.py` may improve on that.

Each of t tables has m trials, and stops on its own. The host waits for the device only to choose
the swaps and to judge them.
"""

import math
from collections.abc import Callable

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.algorithms.local_search.budget import Budget
from gpukmeans.algorithms.local_search.hartigan import hartigan_round
from gpukmeans.algorithms.local_search.relaxation import relax
from gpukmeans.algorithms.local_search.swaps import Perturbation, Swaps
from gpukmeans.algorithms.local_search.trials import take_centers, trial_scatter
from gpukmeans.algorithms.sampling import Generators
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows

# These are estimates, for which no measurement is recorded. `python -m bench.quality` shows their
# joint effect.
_MIN_GAIN = 1e-4  # a round that lowers the inertia by a smaller share has failed
_GAIN_FOR_EXTRA_ROUND = 5e-4  # a round that lowers it by this share earns an extra one
_CENTERS_PER_SWAP = 10  # in the first round of a search with a single trial
_MIN_CENTERS_PER_SWAP = 3  # a trial swaps at most one centre in so many
# A trial's number of swaps is log-uniform between these multiples of the typical number.
_MIN_MULTIPLE, _MAX_MULTIPLE = 0.35, 2.0
_MAX_NOISE = 1.0  # the standard deviation that is added to the logs of a trial's scores
_FAILURES_TO_FULL_NOISE = 3  # of trial 1
_ROUNDS_PER_RELAXATION = 2  # the first follows round 1, if the budget has any
# A trial has changed a cluster if its centre's shift costs this share of the cluster's scatter
# plus the mean scatter.
_MAJOR_SHIFT = 0.15


def search_swaps(
    rows: ResidentRows,
    centers: Array,
    budget: Budget,
    rngs: Generators,
    is_stopped: Callable[[Array], bool],
) -> Array:
    """The best (t, k, d) centres that a search from these finds."""
    xp, (tables, k, _), each_table = rows.xp, centers.shape, np.arange(len(rngs))
    best, best_inertias, failures = centers, np.full(tables, np.inf), np.zeros(tables, np.int64)
    # The typical number of swaps in a trial. It follows that of the trials that win.
    typical = np.full(tables, max(1.0, k / _CENTERS_PER_SWAP / math.sqrt(budget.trials)))
    running, done, swaps, lloyd = budget.rounds > 0, 0, None, None
    while running.any() and not is_stopped(best):
        if swaps is None or swaps.centers is not centers:
            swaps = Swaps(rows, centers)
            ends = running & (~swaps.can_improve() if budget.stops_early else swaps.inertias == 0)
            if ends.any():
                best = xp.where(xp.asarray(ends)[:, None, None], centers, best)
                running = running & ~ends
                continue
        counts, noise = _plan_trials(swaps, budget.trials, typical, failures, rngs, running)
        starts, active = swaps.propose(counts, noise), xp.asarray(running.repeat(counts.shape[1]))
        if lloyd is None:
            lloyd = Lloyd(rows, starts)
        else:
            lloyd.move_to(starts, active)  # its bounds and sums skip the rows that no swap affects
        lloyd.take_steps(budget.steps, active)
        if budget.moves_rows:
            hartigan_round(lloyd, done, active)

        scatter = trial_scatter(lloyd, swaps.inertias)
        inertias = scatter.sum(axis=2)
        winners = inertias.argmin(axis=1)
        lowest = np.where(running, inertias[each_table, winners], np.inf)
        to_beat = np.minimum(inertias[:, 0], best_inertias)
        has_gained = lowest < to_beat * (1 - _MIN_GAIN)
        max_rounds = budget.rounds + budget.extra_rounds * (
            lowest < to_beat * (1 - _GAIN_FOR_EXTRA_ROUND)
        )
        if (is_better := lowest < best_inertias).any():
            best = take_centers(lloyd, best, is_better, winners[:, None])
            best_inertias = np.minimum(best_inertias, lowest)
        centers = best
        if has_gained.any():
            centers = take_centers(lloyd, best, has_gained, _combine(lloyd, scatter, inertias))
        done, failures = done + 1, np.where(has_gained, 0, failures + 1)
        typical = np.maximum(1.0, (typical + counts[each_table, winners] * has_gained) / 2)
        # Failures do not end the search before trial 1 is down to a single swap.
        running &= (done < max_rounds) & ((failures < budget.patience) | (counts[:, 1] > 1))
        if budget.noisy_trials and done % _ROUNDS_PER_RELAXATION == 1 and running.any():
            centers = relax(rows, centers, best_inertias, budget.noisy_trials, rngs, running)
    return best


def _plan_trials(
    swaps: Swaps,
    trials: int,
    typical: np.ndarray,
    failures: np.ndarray,
    rngs: Generators,
    running: np.ndarray,
) -> tuple[np.ndarray, Perturbation]:
    """The (t, m) number of swaps in each trial, and the noise added to their scores.

    Trial 0 makes none. Trial 1 is greedy: it makes the swaps that look as if they pay, and after
    each failure half as many, with more noise. The others draw their number and their noise level.
    """
    k, promising = swaps.centers.shape[1], swaps.count_promising()
    uniform = np.zeros((len(rngs), trials + 1, k + 2))
    normal = np.zeros((len(rngs), 2, trials + 1, k))
    for table in running.nonzero()[0].tolist():
        rngs[table].random(out=uniform[table])
        rngs[table].standard_normal(out=normal[table])
    shares, sizes, noise_levels = uniform[..., :k], uniform[..., k], uniform[..., k + 1]
    counts = np.rint(typical[:, None] * _MIN_MULTIPLE * (_MAX_MULTIPLE / _MIN_MULTIPLE) ** sizes)
    counts[:, 1] = np.where((promising > 0) | (trials > 1), promising >> failures, np.rint(typical))
    counts = np.minimum(np.maximum(counts, 1), max(1, k // _MIN_CENTERS_PER_SWAP)).astype(np.int64)
    counts[:, 0] = 0
    noise_levels[:, 1] *= np.minimum(1, failures / _FAILURES_TO_FULL_NOISE)
    normal *= _MAX_NOISE * noise_levels[:, None, :, None]
    return counts * running[:, None], Perturbation(normal[:, 0], normal[:, 1], shares)


def _combine(lloyd: Lloyd, scatter: np.ndarray, inertias: np.ndarray) -> np.ndarray:
    """(t, k) the trial that each centre should be taken from.

    The trials that beat trial 0 are kept, best first, unless they change a cluster that a kept one
    has changed. Each centre comes from the kept trial that has shifted it most.
    """
    shifts, base = _shift_costs(lloyd, len(inertias)), scatter[:, :1]
    changes = (shifts > _MAJOR_SHIFT * (base + base.mean(axis=2, keepdims=True))).astype(np.float32)
    overlaps = (changes @ changes.transpose(0, 2, 1) > 0).tolist()
    ranked, paying = inertias.argsort(kind="stable"), (inertias < inertias[:, :1]).sum(axis=1)
    is_kept = np.zeros(inertias.shape, bool)
    for table in paying.nonzero()[0].tolist():
        kept: list[int] = []
        for trial in ranked[table, : paying[table]].tolist():
            if not any(map(overlaps[table][trial].__getitem__, kept)):
                kept.append(trial)
        is_kept[table, kept] = True
    return np.where(is_kept[..., None], shifts, -1).argmax(axis=1)


def _shift_costs(lloyd: Lloyd, tables: int) -> np.ndarray:
    """(t, m, k) each cluster's mass in trial 0 × the distance to its centre in each trial."""
    rows, xp, (problems, k, width) = lloyd.rows, lloyd.rows.xp, lloyd.centers.shape
    unswapped = xp.reshape(lloyd.centers[:: problems // tables, ...], (-1, width))
    # Taken as rows, these centres get the exact distance, which is the same on every device.
    unswapped = xp.astype(unswapped, rows.centers_dtype)
    same_index = xp.broadcast_to(xp.arange(k, dtype=xp.int32), (problems, k))
    distances = rows.like(unswapped, None, tables).own_distances(lloyd.centers, same_index)
    mass = lloyd.mass()[:: problems // tables, None, :]
    return rows.to_host(xp.reshape(distances, (tables, -1, k)) * mass)
