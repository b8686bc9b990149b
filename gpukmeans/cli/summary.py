"""A report as text for a terminal."""

import math
import shutil
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpukmeans.cli.wording import counted, listed, printable

_MOST_CLUSTERS = 50
_MOST_COLUMNS = 40
_LABELS_PER_CLUSTER = 4
_SIGNIFICANT_DIGITS = 4
_GAP = "  "


def as_text(report: Mapping[str, Any]) -> str:
    parts = [_inputs(report), _choice(report), _clusters(report), _labels(report)]
    parts += [_quality(report), (f"Note: {note}" for note in report["notes"])]
    return "\n\n".join(filter(None, ("\n".join(map(printable, part)) for part in parts)))


def _inputs(report: Mapping[str, Any]) -> Iterator[str]:
    yield (
        f"{report['file']}: {report['rows_used']:,} of {counted(report['rows'], 'row')} "
        f"in {counted(report['k'], 'cluster')}"
    )
    scaled = ", standardised" if report["scale"] == "standard" else ""
    yield f"Columns used{scaled}: {listed(report['columns'], _MOST_COLUMNS)}"
    by_reason: dict[str, list[str]] = {}
    for name, reason in report["columns_left"].items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        yield f"Columns left ({reason}): {listed(names, _MOST_COLUMNS)}"
    for skipped in report["rows_left"]:
        where = skipped["first"] if skipped["rows"] == 1 else f"the first on {skipped['first']}"
        yield f"Rows left ({skipped['rows']:,}, {where}): {skipped['reason']}"


def _choice(report: Mapping[str, Any]) -> Iterator[str]:
    if choice := report.get("choice"):
        marks = {choice["elbow"]: "elbow", report["k"]: "chosen"}
        yield from _aligned(
            [
                ["k", *map(str, choice["ks"])],
                ["inertia", *_numbers(choice["inertia"])],
                ["silhouette", *("" if s is None else f"{s:.3f}" for s in choice["silhouette"])],
                ["", *(marks.get(k, "") for k in choice["ks"])],
            ]
        )


def _clusters(report: Mapping[str, Any]) -> Iterator[str]:
    counts, centers = report["counts"][:_MOST_CLUSTERS], report["centers"][:_MOST_CLUSTERS]
    names = report["columns"][:_MOST_COLUMNS]
    columns = [
        ["cluster", *map(str, range(len(counts)))],
        ["rows", *(f"{count:,}" for count in counts)],
        *([name, *_numbers([center[at] for center in centers])] for at, name in enumerate(names)),
    ]
    lines = _aligned(columns)
    if _width(lines[0]) > shutil.get_terminal_size((100, 0)).columns:
        turned = _aligned(list(zip(*columns, strict=True)))
        lines = min(lines, turned, key=lambda table: _width(table[0]))
    if "model" in report:
        yield f"The rows are this file's. The centres are the model's, from {report['model']}."
    yield from lines
    if len(counts) < report["k"] or len(names) < len(report["columns"]):
        yield "(--json gives all the centres)"


def _labels(report: Mapping[str, Any]) -> Iterator[str]:
    if label := report["label"]:
        yield f"{label['column']}: {label['purity']:.1%} of rows match their cluster's majority"
        for cluster, counts in enumerate(label["counts"][:_MOST_CLUSTERS]):
            items = [f"{text or 'empty'} ({count:,})" for text, count in counts.items()]
            yield f"{cluster:>7}{_GAP}{listed(items, _LABELS_PER_CLUSTER)}"


def _quality(report: Mapping[str, Any]) -> Iterator[str]:
    units = " in standard units" if report["scale"] == "standard" else ""
    dunn = "" if report.get("dunn") is None else f", Dunn index {report['dunn']:.4g}"
    yield f"Inertia {report['inertia']:.7g}{units}{dunn}"
    if "n_iter" in report:
        ending = "Converged" if report["converged"] else "Stopped before it converged"
        yield f"{ending} on {report['device']}, with seed {report['seed']}"


def _numbers(values: Sequence[float]) -> list[str]:
    """With one number of decimals, enough to tell the values apart."""
    largest = max(map(abs, values))
    if largest and not 1e-4 <= largest < 1e15:
        return [f"{value:.{_SIGNIFICANT_DIGITS}g}" for value in values]
    spread = max(10 * (max(values) - min(values)), 1e-8 * largest) if len(set(values)) > 1 else 1e15
    decimals = _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(min(largest, spread) or 1))
    return [f"{value:.{max(0, decimals)}f}" for value in values]


def _aligned(columns: Sequence[Sequence[str]]) -> list[str]:
    padded = []
    for column in columns:
        cells = [printable(cell) for cell in column]
        width = max(map(_width, cells))
        padded.append([" " * (width - _width(cell)) + cell for cell in cells])
    return [_GAP.join(row).rstrip() for row in zip(*padded, strict=True)]


def _width(text: str) -> int:
    """In a terminal's cells."""
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(unicodedata.combining(char) > 0 for char in text)
