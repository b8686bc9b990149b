"""`gpukmeans fit`."""

import math
from argparse import Namespace
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import gpukmeans
from gpukmeans.cli import job
from gpukmeans.cli.advice import advice
from gpukmeans.cli.arguments import AUTO_KS
from gpukmeans.cli.columns import Columns
from gpukmeans.cli.outputs import drafts
from gpukmeans.cli.rows import select_rows
from gpukmeans.cli.tables import Table
from gpukmeans.cli.wording import counted, install_command
from gpukmeans.files import naming

_MOST_WORK_FOR_DUNN = 1e10  # rows² × columns, were no pair spared


def run(arguments: Namespace) -> int:
    if arguments.plot is not None and find_spec("matplotlib") is None:
        raise ValueError(f"--plot needs Matplotlib: {install_command('plot')}")
    asked = {"--out": arguments.out, "--save": arguments.save, "--plot": arguments.plot}
    with drafts(asked, [arguments.data]) as files:
        with job.opened(arguments) as table:
            report = _fit(arguments, table, files)
        job.show(arguments, report)
    return 0


def _fit(arguments: Namespace, table: Table, files: Mapping[str, Path]) -> job.Report:
    columns = Columns(table, arguments)
    columns.judge()
    rows = select_rows(columns.cells, columns.used)
    scaling = rows.standard_scaling() if arguments.scale == "standard" else None
    values = rows.values if scaling is None else rows.scaled(scaling)
    result, choice = _cluster(values, arguments)
    names = [column.name for column in columns.used]
    model = result.with_columns(names, scaling, arguments.missing)
    labels = model.labels
    table.notes += advice(columns, scaling is not None, choice)
    report = job.conclude(arguments, files, columns, rows, model, labels) | {
        "inertia": model.inertia,
        "dunn": _dunn(values, labels, arguments.device),
        "n_iter": model.n_iter,
        "converged": model.converged,
        "device": model.device,
        "seed": model.seed,
        "choice": choice and _scores(choice),
    }
    if "--save" in files:
        model.save(files["--save"])
    if "--plot" in files:
        from gpukmeans.cli.figure import draw

        with naming(arguments.plot):
            draw(files["--plot"], arguments.plot, report, rows.values, model, choice)
    return report


def _cluster(values: np.ndarray, arguments: Namespace) -> tuple[Any, Any]:
    """The clustering and, if k was chosen, the choice."""
    k, shared = arguments.k, {"seed": arguments.seed, "device": arguments.device}
    least = k.start if isinstance(k, range) else k
    if least > len(values):
        raise ValueError(f"-k {least} is more than the {counted(len(values), 'complete row')}")
    if isinstance(k, range):
        # With few rows to a cluster, the silhouette says little.
        most = len(values) // 2 if k is AUTO_KS else len(values)
        choice = gpukmeans.choose_k(
            values, range(least, max(least, min(k[-1], most)) + 1), **shared
        )
        return choice.best, choice
    return gpukmeans.fit(values, k, init=arguments.init, n_init=arguments.n_init, **shared), None


def _dunn(values: np.ndarray, labels: np.ndarray, device: str) -> float | None:
    if len(values) * values.size > _MOST_WORK_FOR_DUNN:
        return None
    if not 2 <= len(np.unique(labels)) < len(values):
        return None
    return _finite(gpukmeans.metrics.dunn(values, labels, device=device))


def _scores(choice: Any) -> dict[str, Any]:
    return {
        "ks": choice.ks.tolist(),
        "inertia": choice.inertia.tolist(),
        "silhouette": [_finite(score) for score in choice.silhouette.tolist()],
        "elbow": choice.elbow,
    }


def _finite(score: float) -> float | None:
    return score if math.isfinite(score) else None
