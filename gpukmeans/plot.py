"""Plots, on a new figure or on given Matplotlib axes. Each function returns its axes."""

from typing import Any

from gpukmeans.metrics.choice import Choice


def elbow(choice: Choice, ax: Any = None) -> Any:
    """Inertia and silhouette over k, for a result of `choose_k`."""
    ax = _new_axes() if ax is None else ax
    for axes, values, name, color, marker in (
        (ax, choice.inertia, "inertia", "C0", "o"),
        (ax.twinx(), choice.silhouette, "silhouette", "C1", "s"),
    ):
        axes.plot(choice.ks, values, color=color, marker=marker, markersize=4)
        axes.set_ylabel(name, color=color)
    ax.axvline(choice.k, color="0.4", linestyle="--", linewidth=1)
    ax.set(xlabel="k", title=f"The best silhouette is at k = {choice.k}")
    ax.set_ylim(bottom=0)
    ax.locator_params(axis="x", integer=True)
    return ax


def _new_axes() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need Matplotlib, which the extra 'plot' installs") from error
    return pyplot.subplots(layout="constrained")[1]
