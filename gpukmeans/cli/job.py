"""What `fit` and `predict` do alike."""

import json
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpukmeans
from gpukmeans.cli.columns import Columns
from gpukmeans.cli.outputs import STANDARD_OUTPUT, STANDARD_STREAM, check_out, write_labelled
from gpukmeans.cli.rows import Rows
from gpukmeans.cli.summary import as_text
from gpukmeans.cli.tables import Reading, Table, open_table
from gpukmeans.cli.tables.notation import MISSING_WORDS
from gpukmeans.prediction.description import Description, Labelled, describe
from gpukmeans.utils.files import naming
from gpukmeans.utils.text import listed


class Outcome(NamedTuple):
    report: dict[str, Any]  # what `--json` prints
    rows: Labelled
    description: Description


def load_model(arguments: Namespace, name: str) -> Any:
    """What the model's fit read as missing is added to the arguments."""
    model = gpukmeans.load(name)
    arguments.missing = list(dict.fromkeys([*model.missing, *arguments.missing]))
    return model


@contextmanager
def opened(arguments: Namespace, files: Sequence[str]) -> Iterator[Table]:
    """The table that the arguments name. The library's warnings join its notes."""
    missing = MISSING_WORDS | {text.strip().casefold() for text in arguments.missing}
    reading = Reading(
        arguments.delimiter,
        arguments.decimal,
        arguments.header,
        arguments.encoding,
        missing,
        arguments.sheet,
    )
    shown = listed(["standard input" if name == "-" else name for name in arguments.data], 2)
    with open_table(shown, files, reading) as table, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: table.notes.append(f"{message}.")  # type: ignore[assignment,misc]
        check_out(table, arguments.out)
        yield table


def conclude(
    arguments: Namespace,
    drafts: Mapping[str, Path],
    columns: Columns,
    rows: Rows,
    model: Any,
    labels: np.ndarray,
) -> Outcome:
    """Write the labelled rows, and return the part of the report that both commands have."""
    table, clusters = columns.table, rows.spread(labels)
    if arguments.out is not None:
        write_labelled(columns, clusters, arguments.out, drafts.get("--out"), arguments.verbatim)
        if table.cluster_column != "cluster":
            table.notes.append(f"The new clusters are in the column {table.cluster_column}.")
    labelled = Labelled(model._model, model._matching_table(rows.values), labels)
    description = describe(labelled)
    centers = description.centers
    report = {
        "file": table.name,
        "files": list(table.files),
        "k": len(centers),
        "rows": table.rows,
        "rows_used": len(labels),
        "rows_left": [skipped._asdict() for skipped in rows.skipped],
        "columns": [column.name for column in columns.used],
        "columns_left": {column.name: reason for column, reason in columns.left.items()},
        "scale": "none" if model.scaling is None else "standard",
        "metric": model.metric,
        "counts": description.counts.tolist(),
        "centers": centers.tolist(),
        "traits": description.traits,
        "label": None,
        "notes": table.notes,
    }
    if label := columns.label:
        counts: list[dict[str, int]] = [{} for _ in centers]
        for cluster, text, count in table.tally(label, clusters):
            counts[cluster][text] = count
        purity = sum(max(each.values(), default=0) for each in counts) / len(labels)
        report["label"] = {"column": label.name, "purity": purity, "counts": counts}
    return Outcome(report, labelled, description)


def show(arguments: Namespace, outcome: Outcome) -> None:
    """Call this before the drafts replace anything, since it too can fail."""
    report, _, description = outcome
    text = json.dumps(report, allow_nan=False) if arguments.json else as_text(report, description)
    stream, name = sys.stdout, STANDARD_OUTPUT
    if arguments.out == STANDARD_STREAM:
        stream, name = sys.stderr, "standard error"
    # A reader such as `head` has seen all that it wants, and the files are still to be written.
    with suppress(BrokenPipeError), naming(name):
        print(text, file=stream, flush=True)
