"""Run one numbered case on one target."""

import warnings
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest

from tests.stress import cases, methods, promises, targets

EVERY_DTYPE = (*cases.FLOATS * 8, *cases.OTHER_DTYPES)
_CHECKS_PER_CASE = 4
_LEAST_WORK_FOR_ALL_STEPS = 1e7


@dataclass
class Tally:
    """How many cases had each check, stage and route, and lay at each edge between two routes."""

    checks: Counter = field(default_factory=Counter)
    stages: Counter = field(default_factory=Counter)
    routes: Counter = field(default_factory=Counter)
    edges: Counter = field(default_factory=Counter)


def _shape(target, number, most_work):
    """Of every four numbers, the first two lie on either side of one edge, which is named.

    One of every sixteen has a single column, which has a method of its own.
    """
    rng, side = np.random.default_rng(number // 4), number % 4
    if side < 2 and (edges := cases.edges(rng, most_work, target.route_of)):
        name = cases.pick(rng, sorted(edges))
        return edges[name][side], [name]
    n, d, k = cases.random_shape(np.random.default_rng([number, 1]), most_work)
    return (n, 1 if number % 16 == 3 else d, k), []


def run(name, number, tally, dtypes=EVERY_DTYPE, size=1.0, only=None):
    """Raises at the first broken promise. `size` scales the largest job.

    `only` names the checks to make, in place of random ones.
    """
    target, reached, stages = targets.TARGETS[name], set(), set()
    with targets.entered(name), warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("error", RuntimeWarning)
        warnings.filterwarnings("ignore", "overflow encountered in cast")  # distances over 3.4e38
        rng = np.random.default_rng([number, *name.encode()])
        shape, edge = _shape(target, number, size * target.most_work)
        case = cases.draw(rng, shape, dtypes)
        is_brief = size * target.most_work < _LEAST_WORK_FOR_ALL_STEPS
        method = methods.lower_thresholds(patch, rng, case.k, is_brief)
        drawn = rng.choice(promises.SOMETIMES, _CHECKS_PER_CASE, False)
        checks = [*promises.ALWAYS, *(only or drawn)]
        before = case.X.tobytes()
        try:
            with targets.recording(name, reached), methods.recording(stages):
                trial = promises.Trial(case, target.convert, rng)
                for check in checks:
                    getattr(trial, check)()
            assert case.X.tobytes() == before, "X has changed"
        except (Exception, pytest.fail.Exception) as error:
            error.add_note(f"case {number} on {name}, {method}: {case.description}")
            raise
    tally.checks.update(map(str, checks))
    tally.stages.update(f"{name}: {stage}" for stage in stages)
    tally.routes.update(reached)
    tally.edges.update(edge)
