"""`gpukmeans fit`: cluster the rows of the user's files."""

import math
from argparse import Namespace
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import gpukmeans
from gpukmeans.cli.arguments import AUTO_KS, INITS
from gpukmeans.cli.commands import shared
from gpukmeans.cli.output.advice import advice
from gpukmeans.cli.output.drafts import draft_files
from gpukmeans.cli.output.labelled_rows import write_labelled
from gpukmeans.cli.output.report import Outcome, build_report, print_report
from gpukmeans.cli.reading.paths import list_files
from gpukmeans.cli.reading.reader import Reader
from gpukmeans.cli.selection.columns import ColumnSelection
from gpukmeans.cli.selection.model_columns import match_columns
from gpukmeans.cli.selection.rows import select_rows
from gpukmeans.prediction.description import LabelledRows
from gpukmeans.utils.files import naming_file
from gpukmeans.utils.text import counted, install_command

_LIBRARY_OPTIONS = "device", "metric", "refine", "seed", "scale"
# The Dunn index may compare all pairs of rows, so it is skipped above this many rows² × columns.
# The limit is an estimate of what takes seconds, and was not measured.
_MAX_WORK_FOR_DUNN = 1e10
_LONGEST_INTEGER = 2**53  # that float64 is sure to hold


def run(arguments: Namespace) -> int:
    if arguments.plot is not None and find_spec("matplotlib") is None:
        raise ValueError(f"--plot needs Matplotlib: {install_command('plot')}")
    outputs = {"--out": arguments.out, "--save": arguments.save, "--plot": arguments.plot}
    init = None if arguments.init in INITS else _load_initial_model(arguments)
    data = list_files(arguments.data, arguments.out)
    # The initial model is not protected as an input, since `--save` may replace it on purpose.
    with draft_files(outputs, data) as drafts:
        with shared.open_data(arguments, data) as reader:
            outcome = _fit(arguments, reader, drafts, init)
        print_report(arguments, outcome)
    return 0


def _load_initial_model(arguments: Namespace) -> Any:
    """Load the model of `--init MODEL`, and copy its k, metric and scaling into the arguments."""
    model = shared.load_model(arguments, arguments.init)
    scale = "none" if model.scaling is None else "standard"
    for option, saved in ("k", len(model.counts)), ("metric", model.metric), ("scale", scale):
        if (asked := getattr(arguments, option)) not in (None, saved):
            raise ValueError(
                f"--init {arguments.init} keeps the model's {option}, which is {saved}, not {asked}"
            )
        setattr(arguments, option, saved)
    return model


def _fit(arguments: Namespace, reader: Reader, drafts: Mapping[str, Path], init: Any) -> Outcome:
    columns = ColumnSelection(reader, arguments)
    if init is None:
        columns.choose_automatically()
    else:
        match_columns(columns, init.columns, init.centers.shape[1])
    rows = select_rows(columns, arguments.metric, arguments.scale == "standard")
    result, choice = _cluster(rows.values, arguments, init)
    names = None if columns.embedding else [column.name for column in columns.used]
    model = result.with_columns(result.columns or names, missing=arguments.missing)
    reader.notes += advice(columns, choice)
    write_labelled(arguments, drafts, columns, rows.expand_labels(model.labels))
    outcome = build_report(columns, rows, model, model.labels)
    report, labelled, description = outcome
    reader.notes += filter(None, [description.warning])
    report |= {
        "inertia": model.inertia,
        "dunn": _dunn(labelled, arguments.device),
        "n_iter": model.n_iter,
        "converged": model.converged,
        "device": model.device,
        "seed": model.seed,
        "choice": choice and _scores(choice),
    }
    if "--save" in drafts:
        model.save(drafts["--save"])
    if "--plot" in drafts:
        from gpukmeans.cli.output.figure import draw

        with naming_file(arguments.plot):
            draw(drafts["--plot"], arguments.plot, labelled, description, choice)
    return outcome


def _cluster(values: np.ndarray, arguments: Namespace, init: Any) -> tuple[Any, Any]:
    """Returns the `Clustering`, and the `Choice` if `-k` was a range."""
    k, given = arguments.k, {name: getattr(arguments, name) for name in _LIBRARY_OPTIONS}
    options = {name: value for name, value in given.items() if value not in (None, "none")}
    least = k.start if isinstance(k, range) else k
    if least > len(values):
        raise ValueError(f"-k {least} is more than the {counted(len(values), 'complete row')}")
    if isinstance(k, range):
        # With few rows to a cluster, the silhouette says little.
        most = len(values) // 2 if k is AUTO_KS else len(values)
        ks = range(least, max(least, min(k[-1], most)) + 1)
        choice = gpukmeans.choose_k(values, ks, **options)
        return choice.best, choice
    options |= arguments.sizes | {"init": init or arguments.init, "n_init": arguments.n_init}
    result = gpukmeans.fit(values, k, **options)
    # The library cannot see that numbers were rounded while they were read.
    if not result.counts.all() and float(np.abs(result.centers).max()) >= _LONGEST_INTEGER:
        raise ValueError(
            f"fewer than {k} rows differ once numbers are rounded to 16 digits; lower -k, or "
            "subtract the least value from each column of long numbers"
        )
    return result, None


def _dunn(rows: LabelledRows, device: str) -> float | None:
    model, table, labels = rows
    if len(labels) * table.values.size > _MAX_WORK_FOR_DUNN:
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
