"""Rounds of trial swaps on resident rows. Trials run side by side, and only gains are kept.

Trial 0 of each round swaps nothing. It gets the same iterations as the others, so a swap is
credited only with its own gain. Swaps that pay in different places are then combined.

Each of t tables has m trials, and goes its own way: `live` marks those that are still searching.
The host waits only to choose the swaps and to judge them.
"""

import math
from collections.abc import Callable

import numpy as np

from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.algorithms.local_search.budget import Budget
from gpukmeans.algorithms.local_search.hartigan import transfer_rows
from gpukmeans.algorithms.local_search.swaps import Perturbation, Swaps
from gpukmeans.algorithms.sampling import Generators
from gpukmeans.backends.datatypes import Array
from gpukmeans.backends.protocol import ResidentRows

_LEAST_GAIN = 1e-4  # a round that gains a smaller share has failed
_MAJOR_SHIFT = 0.15  # a centre belongs to a swap if its shift costs this share of a scatter
_HOPELESS_COST = 2.0  # times the round's first inertia: no trial is measured beyond that
_ONE_LIMB = [4 * _HOPELESS_COST]  # a grid on which sums up to that are exact
_UNITS = 1e-300, 1e200  # the least unit, and the largest that can be multiplied by:
_MOST_UNITS = 1e100  # the units at which a distance is cut off, lest it overflow


def search(
    rows: ResidentRows,
    centers: Array,
    budget: Budget,
    rngs: Generators,
    is_stopped: Callable[[Array], bool],
) -> Array:
    """The best (t, k, d) centres found from these."""
    xp, (tables, k, _), each = rows.xp, centers.shape, np.arange(len(rngs))
    best, least, failures = centers, np.full(tables, np.inf), np.zeros(tables, np.int64)
    size = np.full(tables, max(1.0, k / 10 / math.sqrt(budget.trials)))  # swaps in a trial
    live, done, swaps, lloyd = budget.rounds > 0, 0, None, None
    while live.any() and not is_stopped(best):
        if swaps is None or swaps.centers is not centers:
            swaps = Swaps(rows, centers)
            hopeless = live & (~swaps.have_hope() if budget.heeds_hope else swaps.inertias == 0)
            if hopeless.any():
                best = xp.where(xp.asarray(hopeless)[:, None, None], centers, best)
                live = live & ~hopeless
                continue
        sizes, chance = _trials(budget.trials, size, swaps.obvious(), failures, k, rngs, live)
        starts, active = swaps.propose(sizes, chance), xp.asarray(live.repeat(sizes.shape[1]))
        if lloyd is None:
            lloyd = Lloyd(rows, starts)
        else:
            lloyd.move_to(starts, active)  # its bounds and sums spare the rows that no swap reaches
        lloyd.glide(*budget.iterations, active)
        if budget.transfers:
            transfer_rows(lloyd, done, active)

        scatter = _scatter(lloyd, swaps.inertias)
        found = scatter.sum(axis=2)
        winners = found.argmin(axis=1)
        lowest = np.where(live, found[each, winners], np.inf)
        has_gained = lowest < np.minimum(found[:, 0], least) * (1 - _LEAST_GAIN)
        if (is_better := lowest < least).any():
            best = _chosen(lloyd, best, is_better, winners[:, None])
            least = np.minimum(least, lowest)
        centers = best
        if has_gained.any():
            centers = _chosen(lloyd, best, has_gained, _combined(lloyd, scatter, found))
        done, failures = done + 1, np.where(has_gained, 0, failures + 1)
        size = np.maximum(1.0, (size + sizes[each, winners] * has_gained) / 2)
        live = live & (done < budget.rounds) & ((failures < budget.patience) | (sizes[:, 1] > 1))
    return best


def _trials(
    trials: int,
    size: np.ndarray,
    obvious: np.ndarray,
    failures: np.ndarray,
    k: int,
    rngs: Generators,
    live: np.ndarray,
) -> tuple[np.ndarray, Perturbation]:
    """How many swaps each trial makes, and how chance bends their choice.

    Trial 1 makes the swaps that look best, and fewer of them after each failure.
    """
    uniform = np.zeros((len(rngs), trials + 1, k + 2))
    normal = np.zeros((len(rngs), 2, trials + 1, k))
    for table in live.nonzero()[0].tolist():
        rngs[table].random(out=uniform[table])
        rngs[table].standard_normal(out=normal[table])
    sizes = np.rint(size[:, None] * np.exp2(2.5 * uniform[..., k] - 1.5))
    sizes[:, 1] = np.where((obvious > 0) | (trials > 1), obvious >> failures, np.rint(size))
    sizes = np.minimum(np.maximum(sizes, 1), max(1, k // 3)).astype(np.int64) * live[:, None]
    sizes[:, 0] = 0
    uniform[:, 1, k + 1] *= np.minimum(1, failures / 3)
    normal *= uniform[:, None, :, k + 1 :]
    return sizes, Perturbation(normal[:, 0], normal[:, 1], uniform[..., :k])


def _scatter(lloyd: Lloyd, inertias: np.ndarray) -> np.ndarray:
    """(t, m, k) the cost of each cluster. It is summed on a scale that each table sets itself."""
    assignment, (problems, k, _) = lloyd.assignment.resident, lloyd.centers.shape
    assert assignment is not None
    rows = assignment.rows
    xp, units = rows.xp, np.maximum(inertias, _UNITS[0])[:, None]
    distances = xp.reshape(rows.own_distances(lloyd.centers, assignment.labels), (len(units), -1))
    distances = xp.minimum(distances, xp.asarray(np.minimum(units, _UNITS[1]) * _MOST_UNITS))
    terms = xp.reshape(distances / xp.asarray(units), (problems, -1))
    sums = rows.to_host(rows.segment_sum(assignment.labels, terms, k, _ONE_LIMB))
    return np.minimum(sums.reshape(len(units), -1, k), _HOPELESS_COST) * units[..., None]


def _chosen(lloyd: Lloyd, others: Array, marked: np.ndarray, trials: np.ndarray) -> Array:
    """(t, k, d): in the marked tables, each centre as it is in its one of (t, k) `trials`."""
    xp, (tables, k, width) = lloyd.rows.xp, others.shape
    centers = xp.reshape(lloyd.centers, (-1, width))
    firsts = np.arange(0, centers.shape[0], centers.shape[0] // tables)[:, None]
    source = xp.asarray((firsts + trials * k + np.arange(k)).ravel())
    chosen = xp.reshape(xp.take(centers, source, axis=0), others.shape)
    return chosen if marked.all() else xp.where(xp.asarray(marked)[:, None, None], chosen, others)


def _combined(lloyd: Lloyd, scatter: np.ndarray, found: np.ndarray) -> np.ndarray:
    """(t, k) whose centres to take: the best trial's, and those of others that pay elsewhere."""
    shifts = _shifts(lloyd, len(found))
    own = scatter[:, :1]
    is_major = (shifts > _MAJOR_SHIFT * (own + own.mean(axis=2, keepdims=True))).astype(np.float32)
    clashes = (is_major @ is_major.transpose(0, 2, 1) > 0).tolist()
    ranked, paying = found.argsort(kind="stable"), (found < found[:, :1]).sum(axis=1)
    is_kept = np.zeros(found.shape, bool)
    for table in paying.nonzero()[0].tolist():
        kept: list[int] = []
        for trial in ranked[table, : paying[table]].tolist():
            if not any(map(clashes[table][trial].__getitem__, kept)):
                kept.append(trial)
        is_kept[table, kept] = True
    return np.where(is_kept[..., None], shifts, -1).argmax(axis=1)


def _shifts(lloyd: Lloyd, tables: int) -> np.ndarray:
    """(t, m, k) what it would cost to put each centre of trial 0 where another trial has it."""
    rows, xp, (problems, k, width) = lloyd.rows, lloyd.rows.xp, lloyd.centers.shape
    unswapped = xp.reshape(lloyd.centers[:: problems // tables, ...], (-1, width))
    # As rows, they get the exact distance, which is the same on every device.
    unswapped = xp.astype(unswapped, rows.centers_dtype)
    same = xp.broadcast_to(xp.arange(k, dtype=xp.int32), (problems, k))
    distances = rows.like(unswapped, None, tables).own_distances(lloyd.centers, same)
    mass = lloyd.mass()[:: problems // tables, None, :]
    return rows.to_host(xp.reshape(distances, (tables, -1, k)) * mass)
