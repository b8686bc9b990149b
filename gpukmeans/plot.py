"""Plots, on a new figure or on given Matplotlib axes. Each function returns its axes."""

from typing import Any

from gpukmeans.metrics.choice import Choice


def elbow(choice: Choice, ax: Any = None) -> Any:
    """Inertia and silhouette over k, for a result of `choose_k`."""
    return choice.plot(ax)
