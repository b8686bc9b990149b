"""The report of `fit` and `predict`: a dictionary that is printed as JSON or as text."""

import json
import sys
from argparse import Namespace
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.cli.output.report_text import as_text
from gpukmeans.cli.selection.columns import ColumnSelection
from gpukmeans.cli.selection.rows import RowSelection
from gpukmeans.prediction.description import Description, LabelledRows, describe, outline
from gpukmeans.utils.files import naming_stream


class Outcome(NamedTuple):
    report: dict[str, Any]  # what `--json` prints
    rows: LabelledRows
    description: Description


def build_report(
    columns: ColumnSelection,
    rows: RowSelection,
    model: Any,
    labels: np.ndarray,
    is_brief: bool = False,
) -> Outcome:
    """The entries that both commands have. Each command then adds its own.

    A brief report is only printed as text, which shows no traits of an embedding.
    That saves a pass over the rows.
    """
    reader = columns.reader
    labelled = LabelledRows(model._model, model._matching_table(rows.values), labels)
    description = outline(labelled)
    if not (is_brief and description.is_embedding):
        description = describe(labelled)
    centers = description.centers
    report = {
        "file": reader.name,
        "files": list(reader.files),
        "k": len(centers),
        "rows": reader.rows,
        "rows_used": len(labels),
        "rows_left": [skipped._asdict() for skipped in rows.skipped],
        "columns": [column.name for column in columns.used],
        "columns_left": {column.name: reason for column, reason in columns.unused.items()},
        "scale": "none" if model.scaling is None else "standard",
        "metric": model.metric,
        "counts": description.counts.tolist(),
        "centers": centers.tolist(),
        "traits": description.traits,
        "label": None,
        "notes": reader.notes,
    }
    if label := columns.label:
        counts: list[dict[str, int]] = [{} for _ in centers]
        for cluster, text, count in reader.count_classes(label, rows.expand_labels(labels)):
            counts[cluster][text] = count
        purity = sum(max(each.values(), default=0) for each in counts) / len(labels)
        report["label"] = {"column": label.name, "purity": purity, "counts": counts}
    return Outcome(report, labelled, description)


def print_report(arguments: Namespace, outcome: Outcome) -> None:
    """Call this before the drafts replace any file, since printing can fail too."""
    report, _, description = outcome
    text = json.dumps(report, allow_nan=False) if arguments.json else as_text(report, description)
    stream, name = sys.stdout, "standard output"
    if arguments.out == "-":
        stream, name = sys.stderr, "standard error"
    # If a program such as `head` closes the pipe, the output files must still be written.
    with suppress(BrokenPipeError), naming_stream(name):
        print(text, file=stream, flush=True)
