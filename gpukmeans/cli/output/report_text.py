"""The text that `fit` and `predict` print. It is made from the report of `report.py`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gpukmeans.prediction.description import MAX_PRINTED_CLUSTERS, MAX_PRINTED_COLUMNS, Description
from gpukmeans.utils.text import aligned_columns, counted, format_numbers, listed, printable

_LABELS_PER_CLUSTER = 4


def as_text(report: Mapping[str, Any], description: Description) -> str:
    parts = [_inputs(report), _choice(report), _clusters(report, description), _labels(report)]
    parts += [_quality(report), (f"Note: {note}" for note in report["notes"])]
    return "\n\n".join(filter(None, ("\n".join(map(printable, part)) for part in parts)))


def _inputs(report: Mapping[str, Any]) -> Iterator[str]:
    files = f" ({len(report['files']):,} files)" if len(report["files"]) > 1 else ""
    yield (
        f"{report['file']}{files}: {report['rows_used']:,} of {counted(report['rows'], 'row')} "
        f"in {counted(report['k'], 'cluster')}"
    )
    scaled = ", standardised" if report["scale"] == "standard" else ""
    scaled += ", by cosine" if report["metric"] == "cosine" else ""
    yield f"Columns used{scaled}: {listed(report['columns'], MAX_PRINTED_COLUMNS)}"
    by_reason: dict[str, list[str]] = {}
    for name, reason in report["columns_left"].items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        yield f"Columns left ({reason}): {listed(names, MAX_PRINTED_COLUMNS)}"
    for skipped in report["rows_left"]:
        where = skipped["first"] if skipped["rows"] == 1 else f"the first on {skipped['first']}"
        yield f"Rows left ({skipped['rows']:,}, {where}): {skipped['reason']}"


def _choice(report: Mapping[str, Any]) -> Iterator[str]:
    if choice := report.get("choice"):
        marks = {choice["elbow"]: "elbow", report["k"]: "chosen"}
        yield from aligned_columns(
            [
                ["k", *map(str, choice["ks"])],
                ["inertia", *format_numbers(choice["inertia"])],
                ["silhouette", *("" if s is None else f"{s:.3f}" for s in choice["silhouette"])],
                ["", *(marks.get(k, "") for k in choice["ks"])],
            ]
        )


def _clusters(report: Mapping[str, Any], description: Description) -> Iterator[str]:
    if "model" in report:
        yield f"The rows are this file's. The centres are the model's, from {report['model']}."
    yield from str(replace(description, warning=None)).splitlines()


def _labels(report: Mapping[str, Any]) -> Iterator[str]:
    if label := report["label"]:
        yield f"{label['column']}: {label['purity']:.1%} of rows match their cluster's majority"
        for cluster, counts in enumerate(label["counts"][:MAX_PRINTED_CLUSTERS]):
            items = [f"{text or 'empty'} ({count:,})" for text, count in counts.items()]
            yield f"{cluster:>7}  {listed(items, _LABELS_PER_CLUSTER)}"


def _quality(report: Mapping[str, Any]) -> Iterator[str]:
    units = " in standard units" if report["scale"] == "standard" else ""
    dunn = "" if report.get("dunn") is None else f", Dunn index {report['dunn']:.4g}"
    yield f"Inertia {report['inertia']:.7g}{units}{dunn}"
    if "n_iter" in report:
        ending = "Converged" if report["converged"] else "Stopped before it converged"
        yield f"{ending} on {report['device']}, with seed {report['seed']}"
