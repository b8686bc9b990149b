"""The panels that show a clustering: its rows, and beside them the profiles of its centres."""

from collections.abc import Sequence
from typing import Any

from gpukmeans.plot.profiles import draw_profiles
from gpukmeans.plot.scatter import draw_scatter
from gpukmeans.prediction.description import Description, LabelledRows

PANEL_INCHES = 7, 6


def panel_count(description: Description) -> int:
    return 1 if description.is_embedding else 2


def draw_panels(axes: Sequence[Any], rows: LabelledRows, description: Description) -> None:
    draw_scatter(axes[0], rows, description)
    if len(axes) > 1:
        draw_profiles(axes[1], description)
