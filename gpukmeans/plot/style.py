"""The colours, text options and figures that the plots share."""

from typing import Any

import numpy as np

AS_TEXT: Any = {"parse_math": False, "usetex": False}  # a column's name may hold $ or \


def cluster_colors(k: int) -> np.ndarray:
    """(k, 4). The dark shades of the palette come first, and it repeats after 20."""
    from matplotlib import colormaps

    clusters = np.arange(k)
    return colormaps["tab20"](clusters % 10 * 2 + clusters // 10 % 2)


def new_figure(**options: Any) -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need Matplotlib, which the extra 'plot' installs") from error
    return pyplot.figure(layout="constrained", **options)
