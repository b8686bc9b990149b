"""How much swap search a fit gets.

The budget is counted in estimated work, never by the clock, so the result does not depend on the
machine. A unit of work is about a nanosecond on one CPU core.

The numbers for medium tables were found by varying each in turn, for the least time at a given
inertia on the sets of `python -m bench.quality --tables medium_sets`. The others are estimates, for
which no measurement is recorded. The other tables of `bench.quality` show their joint effect.
"""

import math
from bisect import bisect
from typing import NamedTuple

import numpy as np

from gpukmeans.backends.datatypes import Steps

# A table is *medium* between these numbers of rows. Its search is a few rounds with relaxation.
_MAX_TINY_ROWS, _MAX_MEDIUM_ROWS = 1280, 12_000

# The Lloyd steps that follow the swaps of a trial:
_STEPS, _STEPS_ON_SUMMARY, _MEDIUM_STEPS = Steps(5, 2), Steps(8, 2), Steps(7, 1)

_MAX_TRIALS = 24
_MIN_TRIALS_IF_ROUNDS_GIVEN = 4
# Few centres allow only few different swaps, so the trials are at most so many × k, less 2.
_TRIALS_PER_CENTER, _MEDIUM_TRIALS_PER_CENTER = 3, 5
_HARTIGAN_ROWS_PER_CENTER = 32  # with fewer, each trial ends with a round of Hartigan moves

# One step of all trials may take a fixed amount of work plus some for each row, up to a limit.
_STEP_WORK, _STEP_WORK_PER_ROW = 50_000, 25
_SUMMARY_STEP_WORK, _SUMMARY_STEP_WORK_PER_ROW = 25_000, 4
_MAX_STEP_WORK = 120_000
_LARGE_STEP_SHARE = 1 / 8  # or it may take this share of a pass over all rows, if that is more
_MIN_SEARCH_WORK = 2e7  # the whole search may always take this much,
_SHARE_OF_LLOYD = 0.5  # or this share of the first descent's work,
_FREE_ROUNDS = 2  # and then so many rounds more

# The rounds worth making, and the failures worth waiting out, grow each time that k doubles, and
# each time that the rows do, counted in units of `_ROWS_UNIT`.
_ROWS_UNIT = 500
_BASE_ROUNDS, _ROUNDS_PER_K_DOUBLING, _ROUNDS_PER_ROWS_DOUBLING = 1.2, 0.5, 2
_BASE_PATIENCE, _PATIENCE_PER_ROWS_DOUBLING, _MAX_PATIENCE = 2, 0.5, 4

# Medium tables:
_MEDIUM_STEP_WORK, _MIN_MEDIUM_TRIALS = 120_000, 2
_MEDIUM_ROUNDS, _CENTERS_FOR_ANOTHER_ROUND = 2, (16, 28)
_MEDIUM_EXTRA_ROUNDS = 2
_MEDIUM_PATIENCE = 2
# Costlier steps, as on wide sparse rows, get the budget of large data. On two TF-IDF tables above
# this, the medium budget took about twice as long and gained 0.05% and 0.3% of inertia.
_MAX_MEDIUM_TRIAL_WORK = 1e7
_EASY_CENTERS, _EASY_VALUES = 8, 1 << 15  # within both, one failed round ends the search

# Relaxation:
_MIN_NOISY_CENTERS_IF_TINY = 16  # with fewer, the swaps of a tiny table are enough
_NOISY_TRIALS, _CHEAP_TRIAL_WORK = 2, 20_000  # a relaxation has one trial if a step is more work
_MAX_NOISY_COLUMNS = 12  # wider centres gain little from noise
_MAX_NOISY_CENTERS = 512  # bounds the memory of the noise

# The work of a Lloyd step for one row: a fixed part, a part for reading each column, and a part for
# each of the k × d values of the centres. Many values go to a faster screen, which has a setup.
_ROW_WORK, _COLUMN_WORK = 3, 1 / 4
_VALUE_WORK, _SCREEN_WORK, _SCREENED_VALUE_WORK = 1 / 200, 20, 1 / 1000
_ROWS_PER_CENTER = 10  # updating a centre takes as long as labelling so many rows


class Budget(NamedTuple):
    trials: int  # in a round, beside trial 0, which swaps nothing
    steps: Steps  # in a trial
    rounds: np.ndarray  # (t,) the most for each table
    patience: float  # so many failed rounds in a row end the search
    moves_rows: bool = False  # whether each trial ends with a round of Hartigan moves
    stops_early: bool = False  # whether the search ends as soon as `Swaps.can_improve` is false
    extra_rounds: int = 0  # beyond `rounds`, each made only if the one before has gained much
    noisy_trials: int = 0  # in a relaxation, which follows every other round

    @classmethod
    def of(
        cls, shape: tuple[int, int], k: int, all_rows: int, n_iter: list[int], rounds: int | None
    ) -> "Budget":
        """The budget for searching tables of this shape, which may be summaries of `all_rows`.

        Lloyd has taken `n_iter` iterations on each table. Unless `rounds` are given, small data
        gets a fixed amount of work, and large data about half of what Lloyd has taken.
        """
        count, (row_work, trial_work) = shape[0], _step_work(shape, k)
        is_summary, trials = count < all_rows, trial_count(shape, k, all_rows, rounds)
        steps = _STEPS_ON_SUMMARY if is_summary else _STEPS
        if rounds is not None:
            steps = steps._replace(over_relaxed=2 * steps.over_relaxed)
            return cls(trials, steps, np.full(len(n_iter), rounds * 1.0), math.inf, not is_summary)
        if _has_medium_budget(all_rows, trial_work):
            return cls._for_medium_table(shape, k, all_rows, len(n_iter))

        doublings = math.log2(1 + all_rows / _ROWS_UNIT)
        worthwhile = _BASE_ROUNDS + _ROUNDS_PER_K_DOUBLING * math.log2(k)
        worthwhile += _ROUNDS_PER_ROWS_DOUBLING * doublings
        lloyd_work = all_rows * row_work * np.array(n_iter)
        allowance = np.maximum(_MIN_SEARCH_WORK, _SHARE_OF_LLOYD * lloyd_work)
        round_work = trials * trial_work * (steps.over_relaxed + steps.plain)
        is_tiny = all_rows <= _MAX_TINY_ROWS
        relaxes = is_tiny and k >= _MIN_NOISY_CENTERS_IF_TINY
        patience = _BASE_PATIENCE + _PATIENCE_PER_ROWS_DOUBLING * doublings
        return cls(
            trials,
            steps,
            rounds=np.floor(np.minimum(worthwhile, _FREE_ROUNDS + allowance / round_work)),
            patience=min(patience, _MAX_PATIENCE, k - 1),
            moves_rows=count < _HARTIGAN_ROWS_PER_CENTER * k and trials > 1 and not is_summary,
            stops_early=not is_tiny,  # tiny rounds are too cheap to be worth saving
            noisy_trials=_noisy_trial_count(shape, k) if relaxes else 0,
        )

    @classmethod
    def _for_medium_table(
        cls, shape: tuple[int, int], k: int, all_rows: int, tables: int
    ) -> "Budget":
        rounds = _MEDIUM_ROUNDS + bisect(_CENTERS_FOR_ANOTHER_ROUND, k)
        is_easy = k <= _EASY_CENTERS and all_rows * shape[1] <= _EASY_VALUES
        return cls(
            trial_count(shape, k, all_rows, None),
            _MEDIUM_STEPS,
            rounds=np.full(tables, rounds),
            patience=1 if is_easy else _MEDIUM_PATIENCE,
            stops_early=True,
            extra_rounds=_MEDIUM_EXTRA_ROUNDS,
            noisy_trials=_noisy_trial_count(shape, k),
        )


def is_medium(count: int) -> bool:
    return _MAX_TINY_ROWS < count <= _MAX_MEDIUM_ROWS


def _has_medium_budget(all_rows: int, trial_work: float) -> bool:
    return is_medium(all_rows) and trial_work <= _MAX_MEDIUM_TRIAL_WORK


def trial_count(shape: tuple[int, int], k: int, all_rows: int, rounds: int | None) -> int:
    """`Budget.trials`, which the memory estimate needs before Lloyd has run."""
    row_work, trial_work = _step_work(shape, k)
    if shape[0] < all_rows:
        allowance = _SUMMARY_STEP_WORK + _SUMMARY_STEP_WORK_PER_ROW * all_rows
    else:
        allowance = _STEP_WORK + _STEP_WORK_PER_ROW * all_rows
    work = max(min(allowance, _MAX_STEP_WORK), all_rows * row_work * _LARGE_STEP_SHARE)
    trials = min(int(work / trial_work), _MAX_TRIALS)
    if rounds is not None:
        return max(trials, _MIN_TRIALS_IF_ROUNDS_GIVEN)
    if _has_medium_budget(all_rows, trial_work):
        trials = max(int(_MEDIUM_STEP_WORK / trial_work), _MIN_MEDIUM_TRIALS)
        return min(trials, _MAX_TRIALS, _MEDIUM_TRIALS_PER_CENTER * k - 2)
    return min(max(trials, 1), _TRIALS_PER_CENTER * k - 2)


def _noisy_trial_count(shape: tuple[int, int], k: int) -> int:
    if shape[1] > _MAX_NOISY_COLUMNS or k > _MAX_NOISY_CENTERS:
        return 0
    return _NOISY_TRIALS if _step_work(shape, k)[1] <= _CHEAP_TRIAL_WORK else 1


def _step_work(shape: tuple[int, int], k: int) -> tuple[float, float]:
    """The work of a Lloyd step for one row, and for a trial."""
    count, width = shape
    to_centers = min(k * width * _VALUE_WORK, _SCREEN_WORK + k * width * _SCREENED_VALUE_WORK)
    row_work = _ROW_WORK + width * _COLUMN_WORK + to_centers
    return row_work, (count + _ROWS_PER_CENTER * k) * row_work
