"""The picture that `--plot` writes."""

import warnings
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from gpukmeans.plot import elbow
from gpukmeans.plot.panels import PANEL_INCHES, draw_panels, panel_count
from gpukmeans.prediction.description import Description, LabelledRows


def draw(draft: Path, name: str, rows: LabelledRows, description: Description, choice: Any) -> None:
    """Plot the clusters into `draft`, and the elbow curve beside them if k was chosen."""
    cluster_panels = panel_count(description)
    panels = cluster_panels + (choice is not None)
    with matplotlib.rc_context({"text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = Figure((panels * PANEL_INCHES[0], PANEL_INCHES[1]), dpi=130, layout="constrained")
        axes = figure.subplots(1, panels, squeeze=False)[0]
        draw_panels(list(axes[:cluster_panels]), rows, description)
        if choice is not None:
            elbow(choice, axes[-1])
        figure.savefig(draft, format=Path(name).suffix[1:].lower())
