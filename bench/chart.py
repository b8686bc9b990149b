"""Draw the charts of docs/benchmarks.md from the tables on that page."""

import itertools
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# For each series of the overview, the heading above its table and the column of its ratios.
_SPEED_SERIES = {
    "30 iterations": ("30 iterations from the same start", "ratio"),
    "default fit, against scikit-learn": (
        "Whole fits against scikit-learn's default",
        "default ratio",
    ),
    "predict": ("`predict` on new rows", "ratio"),
}

Column = dict[str, str]  # the cells, by the first cell of their row


def table_under(heading: str) -> dict[str, Column]:
    """The columns of the first table under this heading, but for the one that names the rows."""
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8").replace("`", "")
    lines = page.split(f"# {heading}\n".replace("`", ""))[1].splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: line[:1] != "|", lines))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return {name: {row[0]: row[at] for row in rows} for at, name in enumerate(header) if at}


def _draw_ratios(axes: Axes, series: dict[str, Column], size: int) -> None:
    for (label, column), marker in zip(series.items(), "os^Dx", strict=False):
        ratios = [float(cell) for cell in column.values()]
        axes.scatter(ratios, [*column], size, marker=marker, label=label, alpha=0.7)
    axes.set(xscale="log", xlabel="Times as fast as the fastest peer", ylim=(len(column), -1))
    left, right = axes.get_xlim()
    left, _ = axes.set_xlim(min(left, 0.8), right)  # so that the shading does not widen the axis
    axes.axvspan(left, 1, color="0.92", zorder=0)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter("")
    axes.grid(alpha=0.25)


def overview() -> Figure:
    figure = Figure((10, 3.2), layout="constrained")
    speed, quality = figure.subplots(1, 2, width_ratios=(3, 2))
    series = {name: table_under(at)[column] for name, (at, column) in _SPEED_SERIES.items()}
    _draw_ratios(speed, series, 36)
    speed.set_xticks([1, 2, 5, 10, 20, 50])
    speed.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)

    excess = table_under("Quality")["Mean over instances"]
    colors = ["C0" if name.startswith("gpukmeans") else "0.6" for name in excess]
    bars = quality.barh([*excess], [float(cell[:-1]) for cell in excess.values()], color=colors)
    quality.bar_label(bars, [*excess.values()], padding=3)
    quality.set_xscale("symlog", linthresh=0.1)
    quality.set(xlabel="Inertia above the best known", xlim=(0, 5000), ylim=(len(excess), -1))
    quality.xaxis.set_major_formatter("{x:g}%")
    quality.set_xticks([0, 1, 10, 100])
    return figure


def features() -> Figure:
    series = table_under("Every feature")
    peers = series.pop("peers")
    figure = Figure((8, 1.2 + 0.17 * len(peers)), layout="constrained")
    axes = figure.subplots()
    _draw_ratios(axes, series, 16)
    axes.tick_params(labelsize=8)
    figure.legend(loc="outside upper center", ncols=3, fontsize=8, frameon=False)
    return figure


CHARTS = overview, features

if __name__ == "__main__":
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "features"}):
        for chart in CHARTS:
            chart().savefig(DOCS / f"{chart.__name__}.svg", metadata={"Date": None})
