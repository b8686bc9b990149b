"""How much local search a job gets. It is counted in work, never by the clock."""

import math
from typing import NamedTuple

import numpy as np

_ITERATIONS = 5, 8  # of repair in a trial: on all rows, and on a summary
_SETTLING = 2
_MOST_TRIALS = 24
_TRANSFER_ROWS_PER_CENTER = 32
_TINY_ROWS = 2000

# The unit of work is about a nanosecond on one CPU core. Small data is allowed this much:
_ITERATION_WORK = (50_000, 25), (25_000, 4)  # and more a row: on all rows, and on a summary
_MOST_ITERATION_WORK = 120_000  # both are for one iteration of all trials
_SEARCH_WORK = 2e7


class Budget(NamedTuple):
    trials: int  # in a round, beside trial 0
    iterations: tuple[int, int]  # of a trial: those that overshoot, and plain ones
    rounds: np.ndarray  # (t,)
    patience: float  # failed rounds in a row that end the search
    transfers: bool  # whether trials end with single-row moves
    heeds_hope: bool  # whether to stop where no swap looks as if it could pay

    @classmethod
    def of(
        cls, shape: tuple[int, int], k: int, all_rows: int, taken: list[int], rounds: int | None
    ) -> "Budget":
        """For tables of this shape, after Lloyd has `taken` iterations on `all_rows` of each.

        Small data gets a fixed allowance, and large data about what Lloyd has already taken.
        """
        count, (row_work, trial_work) = shape[0], _work(shape, k)
        is_summary, trials = count < all_rows, trial_count(shape, k, all_rows, rounds)
        repair = _ITERATIONS[is_summary]
        if rounds is not None:
            limits = np.full(len(taken), float(rounds))
            return cls(trials, (2 * repair, _SETTLING), limits, math.inf, not is_summary, False)

        size = math.log2(1 + all_rows / 500)
        allowance = np.maximum(_SEARCH_WORK, all_rows * row_work / 2 * np.array(taken))
        affordable = 2 + allowance / (trials * trial_work * (repair + _SETTLING))
        return cls(
            trials,
            (repair, _SETTLING),
            rounds=np.floor(np.minimum(1.2 + math.log2(k) / 2 + 2 * size, affordable)),
            patience=min(2 + size / 2, 4, k - 1),
            transfers=count < _TRANSFER_ROWS_PER_CENTER * k and trials > 1 and not is_summary,
            heeds_hope=all_rows > _TINY_ROWS,
        )


def trial_count(shape: tuple[int, int], k: int, all_rows: int, rounds: int | None) -> int:
    """`Budget.trials`."""
    row_work, trial_work = _work(shape, k)
    least, each = _ITERATION_WORK[shape[0] < all_rows]
    small = min(least + each * all_rows, _MOST_ITERATION_WORK)
    trials = min(int(max(small, all_rows * row_work / 8) / trial_work), _MOST_TRIALS)
    return min(max(trials, 1), 3 * k - 2) if rounds is None else max(trials, 4)


def _work(shape: tuple[int, int], k: int) -> tuple[float, float]:
    """Of an iteration: for one row, and for one trial."""
    count, width = shape
    row_work = 3 + width / 4 + min(width * k / 200, 20 + width * k / 1000)
    return row_work, (count + 10 * k) * row_work  # the centres cost something too
