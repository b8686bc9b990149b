"""What an algorithm holds besides the rows. It states counts, which `estimate` turns into bytes."""

from typing import NamedTuple


class Stage(NamedTuple):
    """What is held at the same time during one stage of a job, on n rows of d columns."""

    clusters: int = 0  # centres of Lloyd's algorithm, each with its exact sums
    averages: int = 0  # centres that are `MovingAverages`, each with the sums of two halves
    centers: int = 0  # further float64 vectors of d values, such as saved centres or candidates
    sample: int = 0  # rows that are copied to the device as a resident sample
    cells: int = 0  # weighted means that summarise the rows, each with its exact sums
    labels: int = 0  # further arrays of n labels, or their equivalent at 4 bytes a row
    trials: int = 0  # trials of local search that run at once, each with `clusters` centres
    resident_only: bool = False  # whether the stage needs all rows resident, and so cannot stream
    sums_halves: bool = False  # whether the `averages` get totals of all rows, not of one batch
    runs_birch: bool = False  # whether it is BIRCH's leader phase, which the GPU's trial covers
    limits_sizes: bool = False  # whether sizes are limited, so that each row has a shortlist
    refines: bool = False  # whether `refine=0` omits it, which a refusal then suggests

    def for_stack(self, tables: int) -> "Stage":
        """The stage for a stack of tables. `labels` stays, since n then counts all their rows."""
        return self._replace(
            clusters=tables * self.clusters,
            centers=tables * self.centers,
            sample=tables * self.sample,
            cells=tables * self.cells,
        )


# The stages of a job. They run one after another, so the job needs as much as the largest one.
Needs = tuple[Stage, ...]
