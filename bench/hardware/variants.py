"""Time every route and tiling on one shape, so that one run on a GPU can tune `routing.py`."""

import math
from functools import partial
from typing import Any

import numpy as np

from bench import timing
from bench.hardware.cases import ITERATIONS, KINDS, Shape, lloyd, make_data, race
from bench.hardware.journal import carrying_on
from gpukmeans.backends.cuda.assign import routing
from gpukmeans.backends.cuda.rows import CudaRows
from gpukmeans.backends.cuda.runtime import launch
from gpukmeans.backends.datatypes import Setting


def time_routes(shape: Shape) -> None:
    """One dense pass along every route and tiling, with the rows already encoded."""
    import cupy

    values = make_data(shape, "noise")
    rows, centers = CudaRows(values, None, Setting()), values[None, : shape.k].astype(cupy.float64)
    copying = 2 * values.nbytes / race({"copy": values.copy})["copy"].seconds
    names = ["route", "ms", "TFLOP/s", "share of a copy's bandwidth"]
    timing.print_header(f"One dense pass: {shape}", names)
    times = {}
    for route in routing.possible(rows.properties, shape.width):
        with carrying_on(str(route)), routing.forced(route):
            seconds = times[route] = race({"": lambda: rows.nearest(centers)})[""].seconds
            read = 2 * shape.rows * route.stride(shape.width) if route.tiling else values.nbytes
            rates = 2e-12 * math.prod(shape) / seconds, read / seconds / copying
            timing.print_row([str(route), 1e3 * seconds, *rates])
    print(f"\nFastest: {min(times, key=times.__getitem__)}.")


def counted_work(values: Any, start: Any, iterations: int) -> list[float]:
    """Three means over Lloyd's passes on tensor cores.

    They are the share of a dense pass's products that are made, the share of rows that have
    candidates, and the share of rows that go on to the float32 screen.
    """
    rows: Any = CudaRows(values, None, Setting())
    xp, count, k = rows.xp, len(values), len(start)
    assignment, centers = rows.new_assignment(1, k), xp.astype(start, xp.float64)[None]
    search, everyone, shares = assignment.search, xp.ones((1, k), dtype=xp.bool), []
    tile_rows = search.route.tiling.rows
    for number in range(iterations + 1):
        centers = rows.means(assignment.assign(centers, everyone[:, 0]), centers, everyone)
        met = int(search.unsettled.sizes[0]) if number else count
        if tiles := int(search.tiles.counts[0]):
            wanted = search.tiles.records[0, :tiles, 3].get()
            met = tile_rows * np.bitwise_count(wanted).sum() / search.groups.number
        left = search.candidates.queue, search.for_float32
        shares.append([met, *(int(queue.sizes[0]) for queue in left)])
    return list(np.mean(shares, axis=0) / count)


def time_variants(shape: Shape) -> None:
    """Lloyd with and without groups and anchors, and then with both on each tiling."""
    properties = launch.current_properties()
    chosen = routing.choose(properties, *shape, 1, repeated=True)
    tensor = [route for route in routing.possible(properties, shape.width) if route.tiling]
    base = chosen if chosen.tiling else tensor[0]
    routes = [chosen]
    routes += [base._replace(groups=most, anchored=a) for most in (1, 8, 32) for a in (False, True)]
    routes += [route._replace(groups=32, anchored=True) for route in tensor]
    shares = "share of products", "of rows with candidates", "of float32 rows"
    names = ["data", "route", "ms", *shares]
    timing.print_header(f"Variants of Lloyd, the chosen one first: {shape}", names)
    for kind in KINDS:
        values = make_data(shape, kind)
        start = values[: shape.k].copy()
        for route in dict.fromkeys(route.with_groups(route.groups, shape.k) for route in routes):
            with carrying_on(f"{kind}, {route}"), routing.forced(route):
                seconds = race({"": partial(lloyd, values, start)}, rounds=1)[""].seconds
                work = counted_work(values, start, ITERATIONS) if route.tiling else ["-"] * 3
                timing.print_row([kind, str(route), 1e3 * seconds, *work])
