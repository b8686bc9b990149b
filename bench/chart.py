"""Draw docs/features.svg from the table of features in docs/benchmarks.md."""

import itertools
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def feature_table() -> list[list[str]]:
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    rest = itertools.dropwhile(lambda line: not line.startswith("| feature | peers |"), lines)
    return [line.strip("| ").split(" | ") for line in itertools.takewhile(bool, rest)]


def draw() -> Figure:
    (_, _, *shapes), _, *rows = feature_table()
    figure = Figure((8, 1.2 + 0.17 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [row[0].replace("`", "") for row in rows]
    for column, (shape, marker) in enumerate(zip(shapes, "xo^sD", strict=True), 2):
        axes.scatter([float(row[column]) for row in rows], names, 16, marker=marker, label=shape)
    axes.set(xscale="log", xlabel="The fastest peer's time over ours", ylim=(len(rows), -1))
    left, _ = axes.set_xlim(axes.get_xlim())  # so that the shading does not widen the axis
    axes.axvspan(left, 1, color="0.92", zorder=0)
    axes.axvline(2, color="0.4", linestyle=":")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(labelsize=8)
    axes.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, fontsize=8, frameon=False)
    return figure


if __name__ == "__main__":
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "features"}):
        draw().savefig(DOCS / "features.svg", metadata={"Date": None})
