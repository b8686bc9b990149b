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
from gpukmeans.cli.arguments import AUTO_KS, INITS
from gpukmeans.cli.columns import Columns
from gpukmeans.cli.matching import match
from gpukmeans.cli.outputs import drafts
from gpukmeans.cli.rows import select_rows
from gpukmeans.cli.sources import files_of
from gpukmeans.cli.tables import Table
from gpukmeans.prediction.description import Labelled
from gpukmeans.utils.files import naming
from gpukmeans.utils.text import counted, install_command

_PASSED_ON = "device", "metric", "refine", "seed", "scale"
_MOST_WORK_FOR_DUNN = 1e10  # rows² × columns, were no pair spared


def run(arguments: Namespace) -> int:
    if arguments.plot is not None and find_spec("matplotlib") is None:
        raise ValueError(f"--plot needs Matplotlib: {install_command('plot')}")
    asked = {"--out": arguments.out, "--save": arguments.save, "--plot": arguments.plot}
    start = None if arguments.init in INITS else _earlier_model(arguments)
    data = files_of(arguments.data, arguments.out)
    # The model is not among the inputs, since `--save` may bring it up to date.
    with drafts(asked, data) as files:
        with job.opened(arguments, data) as table:
            outcome = _fit(arguments, table, files, start)
        job.show(arguments, outcome)
    return 0


def _earlier_model(arguments: Namespace) -> Any:
    model = job.load_model(arguments, arguments.init)
    scale = "none" if model.scaling is None else "standard"
    for option, own in ("k", len(model.counts)), ("metric", model.metric), ("scale", scale):
        if (asked := getattr(arguments, option)) not in (None, own):
            raise ValueError(
                f"--init {arguments.init} keeps the model's {option}, which is {own}, not {asked}"
            )
        setattr(arguments, option, own)
    return model


def _fit(arguments: Namespace, table: Table, files: Mapping[str, Path], start: Any) -> job.Outcome:
    columns = Columns(table, arguments)
    if start is None:
        columns.judge()
    else:
        match(columns, start.columns, start.centers.shape[1])
    rows = select_rows(columns, arguments.metric, arguments.scale == "standard")
    result, choice = _cluster(rows.values, arguments, start)
    names = None if columns.embedding else [column.name for column in columns.used]
    model = result.with_columns(result.columns or names, missing=arguments.missing)
    table.notes += advice(columns, choice)
    outcome = job.conclude(arguments, files, columns, rows, model, model.labels)
    report, labelled, description = outcome
    table.notes += filter(None, [description.warning])
    report |= {
        "inertia": model.inertia,
        "dunn": _dunn(labelled, arguments.device),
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
            draw(files["--plot"], arguments.plot, labelled, description, choice)
    return outcome


def _cluster(values: np.ndarray, arguments: Namespace, start: Any) -> tuple[Any, Any]:
    """The clustering and, if k was chosen, the choice."""
    k, given = arguments.k, {name: getattr(arguments, name) for name in _PASSED_ON}
    shared = {name: value for name, value in given.items() if value not in (None, "none")}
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
    shared |= arguments.sizes | {"init": start or arguments.init, "n_init": arguments.n_init}
    return gpukmeans.fit(values, k, **shared), None


def _dunn(rows: Labelled, device: str) -> float | None:
    model, table, labels = rows
    if len(labels) * table.values.size > _MOST_WORK_FOR_DUNN:
        return None
    if not 2 <= np.count_nonzero(model.counts) < len(labels):
        return None
    return _finite(gpukmeans.metrics.dunn(table.values, labels, device=device, metric=model.metric))


def _scores(choice: Any) -> dict[str, Any]:
    return {
        "ks": choice.ks.tolist(),
        "inertia": choice.inertia.tolist(),
        "silhouette": [_finite(score) for score in choice.silhouette.tolist()],
        "elbow": choice.elbow,
    }


def _finite(score: float) -> float | None:
    return score if math.isfinite(score) else None
