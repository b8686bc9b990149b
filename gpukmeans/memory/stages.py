"""What an algorithm holds beside the rows. It states the counts, and `budget.py` prices them."""

from typing import NamedTuple


class Stage(NamedTuple):
    """The stages of a job run one after another, so the largest one counts."""

    clusters: int = 0  # centres, with their exact sums
    averages: int = 0  # centres with `MovingAverages`
    centers: int = 0  # further float64 vectors of d values
    sample: int = 0  # rows that are copied into one piece
    cells: int = 0  # means in a summary, with the exact sums that make them
    labels: int = 0  # further sets of n labels
    trials: int = 0  # of local search, side by side, each with `clusters` of its own
    gathers: bool = False  # whether all rows must be in one piece
    sums_halves: bool = False  # whether `averages` take totals of all rows, and not of a batch
    leads: bool = False  # whether it is BIRCH's leader phase
    limits_sizes: bool = False  # whether the rows have shortlists
    refines: bool = False  # whether `refine=0` would leave it out

    def for_stack(self, tables: int) -> "Stage":
        """Labels grow with the rows of the stack anyway."""
        return self._replace(
            clusters=tables * self.clusters,
            centers=tables * self.centers,
            sample=tables * self.sample,
            cells=tables * self.cells,
        )


Needs = tuple[Stage, ...]
