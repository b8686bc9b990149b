"""Send small jobs to the methods for large ones, and record the methods that a fit reaches."""

from contextlib import contextmanager

import pytest

from gpukmeans.algorithms import kmeans, size_limits
from gpukmeans.algorithms.annealing import anneal, regions
from gpukmeans.algorithms.refits import duplicates, imbalance, outliers

_STAGES = {
    "local search": (kmeans, "refine"),
    "one column": (kmeans, "optimal_centers"),
    "annealing": (anneal, "anneal"),
    "polishing": (anneal, "polish"),
    "regions": (regions, "rebalance"),
    "refit of duplicates": (duplicates, "refine"),
    "refit of imbalance": (imbalance, "anneal"),
    "refit of outliers": (outliers, "extend_greedily"),
    "limits": (size_limits, "_finish"),
    "limits, summary": (size_limits, "stratified_shares"),
    "limits, sample": (size_limits, "_on_sample"),
}


def lower_thresholds(patch, rng, k, is_brief):
    """Choose how a job of k clusters is fitted, and return the name of that choice.

    `is_brief` cuts the number of steps, for the slow targets.
    """
    name = rng.choice(["usual", "annealed", "by regions"], p=[0.5, 0.3, 0.2])
    if name != "usual":
        patch.setattr(anneal, "_MIN_ROWS", 0)
        patch.setattr(anneal, "_MIN_CENTERS", 2)
        patch.setattr(anneal, "_MIN_CENTERS_IF_FEW_VALUES", 2)
    if name == "by regions":
        patch.setattr(regions, "MIN_CENTERS", 2)
        patch.setattr(regions, "MIN_CENTERS_ON_GPU", 2)
        patch.setattr(regions, "_REGION_CENTERS", max(2, k // int(rng.integers(1, 6))))
        patch.setattr(regions, "_MAX_REGION_ROWS", int(k * 10 ** rng.uniform(0.3, 3)))
    if rng.random() < 0.5:
        patch.setattr(imbalance, "_MIN_COLUMNS", 1)
    if is_brief or rng.random() < 0.5:
        patch.setattr(size_limits, "_MIN_BUDGET", 1)
    if is_brief:
        patch.setattr(anneal, "STEPS", 8)
        patch.setattr(anneal, "_RELOCATIONS", 2)
        patch.setattr(anneal, "_run_length", lambda k, width: 1)
        patch.setattr(size_limits, "_TRIAL_FAST_STEPS", 3)
    return name


@contextmanager
def recording(reached):
    """Add the names of the stages that run to a set."""

    def recorded(name, stage):
        return lambda *given, **named: reached.add(name) or stage(*given, **named)

    with pytest.MonkeyPatch.context() as patch:
        for name, (module, function) in _STAGES.items():
            patch.setattr(module, function, recorded(name, getattr(module, function)))
        yield
