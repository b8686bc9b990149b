"""Rounds of trial swaps on resident rows. Trials run side by side, and only gains are kept.

Trial 0 of each round swaps nothing. It gets the same iterations as the others, so a swap is
credited only with its own gain. Swaps that pay in different places are then combined.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpukmeans.algorithms.costs import inertias
from gpukmeans.algorithms.lloyd import Lloyd
from gpukmeans.algorithms.swaps import Swaps
from gpukmeans.algorithms.transfers import transfer_rows
from gpukmeans.backends.exact import collapse
from gpukmeans.backends.protocol import Array
from gpukmeans.backends.resident import Resident

_ITERATIONS = 5, 8  # of repair in a trial: on all rows, and on a summary
_SETTLING_ITERATIONS = 2
_MOST_TRIALS = 24
_LEAST_GAIN = 1e-4  # a round that gains a smaller share has failed
_TRANSFER_ROWS_PER_CENTER = 32
_TINY_ROWS = 2000
_MAJOR_SHIFT = 0.02  # a centre belongs to a swap if its shift costs this share of a scatter

# Work is counted in units of about a nanosecond on one CPU core. Small data is allowed this much:
_ITERATION_WORK = 50_000, 120_000  # for all trials of a round, growing with the rows
_SEARCH_WORK = 2e7


class Budget(NamedTuple):
    trials: int  # in a round, beside trial 0
    iterations: int
    rounds: int
    patience: float  # failed rounds in a row that end the search
    transfers: bool  # whether trials end with single-row moves
    heeds_hope: bool  # whether to stop where no swap looks as if it could pay

    @classmethod
    def of(
        cls, shape: tuple[int, int], k: int, all_rows: int, iterations: int, rounds: int | None
    ) -> "Budget":
        """For a search on rows of this shape, after Lloyd took `iterations` on `all_rows`.

        Small data gets a fixed allowance, and large data about what Lloyd has already taken.
        """
        count, width = shape
        row_work = 3 + width / 4 + min(width * k / 200, 20 + width * k / 1000)
        trial_work = (count + 10 * k) * row_work  # the centres cost something too
        small = min(_ITERATION_WORK[0] + 25 * all_rows, _ITERATION_WORK[1])
        trials = min(int(max(small, all_rows * row_work / 8) / trial_work), _MOST_TRIALS)
        is_summary = count < all_rows
        repair = _ITERATIONS[is_summary]
        if rounds is not None:
            return cls(max(trials, 4), 2 * repair, rounds, math.inf, not is_summary, False)

        trials, size = min(max(trials, 1), 3 * k - 2), math.log2(1 + all_rows / 500)
        allowance = max(_SEARCH_WORK, all_rows * row_work * iterations / 2)
        affordable = 2 + allowance / (trials * trial_work * (repair + _SETTLING_ITERATIONS))
        return cls(
            trials,
            repair,
            rounds=int(min(1.2 + math.log2(k) / 2 + 2 * size, affordable)),
            patience=min(2 + size / 2, 4, k - 1),
            transfers=count < _TRANSFER_ROWS_PER_CENTER * k and trials > 1 and not is_summary,
            heeds_hope=all_rows > _TINY_ROWS,
        )


def search(
    rows: Resident,
    centers: Array,
    budget: Budget,
    rng: np.random.Generator,
    is_stopped: Callable[[Array], bool],
) -> Array:
    """The best (k, d) centres found from these."""
    k = centers.shape[0]
    best, least, failures = centers, math.inf, 0
    size = max(1.0, k / 10 / math.sqrt(budget.trials))  # swaps in a trial
    swaps = lloyd = None
    for _ in range(budget.rounds):
        if swaps is None or swaps.centers is not centers:
            swaps = Swaps(rows, centers)
        if (budget.heeds_hope and swaps.are_hopeless()) or is_stopped(best):
            return centers
        sizes, noise = _trials(budget.trials, size, swaps.obvious(), failures, k, rng)
        starts = swaps.propose(sizes, noise, rng)
        if lloyd is None:
            lloyd = Lloyd(rows, starts)
        else:
            lloyd.move_to(starts)  # its bounds and sums spare the rows that no swap reaches
        lloyd.overshoot(budget.iterations)
        lloyd.descend(_SETTLING_ITERATIONS, 0.0)
        if budget.transfers:
            transfer_rows(lloyd, 1, rng)

        scatter = lloyd.scatter()
        found = np.array(inertias(rows, scatter))
        winner = int(found.argmin())
        has_gained = found[winner] < min(found[0], least) * (1 - _LEAST_GAIN)
        if found[winner] < least:
            best, least = lloyd.centers[winner, ...], found[winner]
        centers = _combined(lloyd, scatter, found) if has_gained else best
        failures = 0 if has_gained else failures + 1
        size = max(1.0, (size + sizes[winner] * has_gained) / 2)
        if failures >= budget.patience and sizes[1] == 1:
            break
    return best


def _trials(
    trials: int, size: float, obvious: int, failures: int, k: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """How many swaps each trial makes, and how much chance has to do with their choice.

    Trial 1 makes the swaps that look best, and fewer of them after each failure.
    """
    sizes = np.rint(size * 2 ** rng.uniform(-1.5, 1, trials + 1)).astype(int)
    sizes[1] = obvious >> failures if obvious or trials > 1 else round(size)
    sizes = sizes.clip(1, max(1, k // 3))
    sizes[0] = 0
    noise = rng.random(trials + 1)
    noise[1] *= min(1, failures / 3)
    return sizes, noise


def _combined(lloyd: Lloyd, scatter: Array, found: np.ndarray) -> Array:
    """The best trial's centres, with those of other paying trials that it did not move."""
    rows, xp = lloyd.rows, lloyd.rows.xp
    shifts = rows.to_host(lloyd.centers - lloyd.centers[:1, ...])
    shifts = np.einsum("bkd,bkd->bk", shifts, shifts) * rows.to_host(lloyd.mass())[0]
    own = collapse(rows.to_host(scatter)[0])
    is_major = shifts > _MAJOR_SHIFT * (own + own.mean())
    claimed, kept = np.zeros(len(own), bool), []
    for trial in np.argsort(found, kind="stable")[: np.count_nonzero(found < found[0])]:
        if not (claimed & is_major[trial]).any():
            claimed |= is_major[trial]
            kept.append(trial)
    source = np.array(kept)[shifts[kept].argmax(axis=0)] * len(own) + np.arange(len(own))
    return xp.take(xp.reshape(lloyd.centers, (-1, rows.shape[1])), xp.asarray(source), axis=0)
