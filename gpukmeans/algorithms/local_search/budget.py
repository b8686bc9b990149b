"""How much swap search a fit gets.

The budget is counted in estimated work, never by the clock, so the result does not depend on the
machine. A unit of work is about a nanosecond on one CPU core.

The numbers and formulas here are estimates, for which no measurement is recorded.
`python -m bench.quality` shows their joint effect on inertia and time.
"""

import math
from typing import NamedTuple

import numpy as np

from gpukmeans.backends.datatypes import Steps

# The Lloyd steps that follow the swaps of a trial:
_OVER_RELAXED_STEPS, _OVER_RELAXED_STEPS_ON_SUMMARY = 5, 8
_PLAIN_STEPS = 2

_MAX_TRIALS = 24
_MIN_TRIALS_IF_ROUNDS_GIVEN = 4
_HARTIGAN_ROWS_PER_CENTER = 32  # with fewer, each trial ends with a round of Hartigan moves
_TINY_ROWS = 2000  # up to here rounds are so cheap that they run even if no swap looks promising

# One step of all trials may take a fixed amount of work plus some for each row, up to a limit.
_STEP_WORK, _STEP_WORK_PER_ROW = 50_000, 25
_SUMMARY_STEP_WORK, _SUMMARY_STEP_WORK_PER_ROW = 25_000, 4
_MAX_STEP_WORK = 120_000
_LARGE_STEP_SHARE = 1 / 8  # or it may take this share of a pass over all rows, if that is more
_MIN_SEARCH_WORK = 2e7  # the whole search may always take this much


class Budget(NamedTuple):
    trials: int  # in a round, beside trial 0, which swaps nothing
    steps: Steps  # in a trial
    rounds: np.ndarray  # (t,) the most for each table
    patience: float  # so many failed rounds in a row end the search
    moves_rows: bool  # whether each trial ends with a round of Hartigan moves
    stops_early: bool  # whether the search ends as soon as `Swaps.can_improve` is false
    noisy_trials: int = 0  # in a relaxation, which follows every other round
    noisy_steps: int = 0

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
        steps = _OVER_RELAXED_STEPS_ON_SUMMARY if is_summary else _OVER_RELAXED_STEPS
        if rounds is not None:
            limits = np.full(len(n_iter), float(rounds))
            return cls(
                trials, Steps(2 * steps, _PLAIN_STEPS), limits, math.inf, not is_summary, False
            )

        # The rounds worth making grow with the logarithms of k and of the rows.
        log_rows = math.log2(1 + all_rows / 500)
        allowance = np.maximum(_MIN_SEARCH_WORK, all_rows * row_work / 2 * np.array(n_iter))
        affordable = 2 + allowance / (trials * trial_work * (steps + _PLAIN_STEPS))
        return cls(
            trials,
            Steps(steps, _PLAIN_STEPS),
            rounds=np.floor(np.minimum(1.2 + math.log2(k) / 2 + 2 * log_rows, affordable)),
            patience=min(2 + log_rows / 2, 4, k - 1),
            moves_rows=count < _HARTIGAN_ROWS_PER_CENTER * k and trials > 1 and not is_summary,
            stops_early=all_rows > _TINY_ROWS,
        )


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
    return min(max(trials, 1), 3 * k - 2)  # few centres allow only few different swaps


def _step_work(shape: tuple[int, int], k: int) -> tuple[float, float]:
    """The work of a Lloyd step for one row, and for a trial. A centre counts as 10 rows."""
    count, width = shape
    row_work = 3 + width / 4 + min(width * k / 200, 20 + width * k / 1000)
    return row_work, (count + 10 * k) * row_work
