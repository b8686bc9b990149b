"""Time every feature beside its best peer, or with --scaling at ten times the rows."""

import argparse
import tracemalloc
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from bench.features.cases import INPUTS, Feature, Input, mixture
from bench.timing import Timed, describe_machine, print_header, print_row, race

AREAS = "fitting", "models", "estimators", "libraries", "measures", "sparse", "parts", "commands"
_SCALING_ROWS, _SCALING_COLUMNS, _SCALING_K = 50_000, 16, 32


def compare(features: list[Feature], inputs: Sequence[Input], rounds: int, times: bool) -> None:
    loaded = [(given.load(), given.k) for given in inputs]
    shapes = (f"{len(X):,} × {X.shape[1]}, k={k}" for X, k in loaded)
    print_header("The fastest peer's time over ours", ["feature", "peers", *shapes])
    for feature in features:
        cells = []
        names: dict[str, Timed] = {}
        for X, k in loaded:
            timed = race(feature.prepare(X[: feature.most_rows], k), rounds)
            ours = timed.pop("ours").seconds
            names |= timed
            ratio = min(peer.seconds for peer in timed.values()) / ours
            cells.append(f"{ratio:.3g}" + f" ({1e3 * ours:.3g} ms)" * times)
        print_row([feature.name, ", ".join(names), *cells])


def _peak_bytes(call: Callable[[int], Any]) -> int:
    tracemalloc.start()
    try:
        call(0)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def scale(features: list[Feature], rounds: int) -> None:
    X = mixture(10 * _SCALING_ROWS, _SCALING_COLUMNS)
    print_header("Growth at ten times the rows", ["feature", "rows", "time", "peak memory"])
    for feature in features:
        large = X[: feature.most_rows]
        sizes = {"few": large[: len(large) // 10], "many": large}
        calls = {name: feature.prepare(rows, _SCALING_K)["ours"] for name, rows in sizes.items()}
        few, many = (timed.seconds for timed in race(calls, rounds).values())
        less, more = map(_peak_bytes, calls.values())
        print_row([feature.name, f"{len(large):,}", many / few, more / less])


def _generated(shape: str) -> Input:
    count, width, k = map(int, shape.split("x"))
    return Input(shape, lambda: mixture(count, width), k)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.features", description=__doc__)
    parser.add_argument("--areas", nargs="+", choices=AREAS, default=AREAS)
    parser.add_argument("--inputs", nargs="+", choices=[given.name for given in INPUTS])
    parser.add_argument(
        "--shapes", nargs="+", metavar="NxDxK", type=_generated, help="other inputs, generated"
    )
    parser.add_argument("--match", default="", help="only features with this in their name")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--times", action="store_true", help="show our time beside each ratio")
    parser.add_argument("--scaling", action="store_true")
    asked = parser.parse_args()
    warnings.simplefilter("ignore")
    modules = (import_module(f"bench.features.{area}") for area in asked.areas)
    features = [own for module in modules for own in module.FEATURES if asked.match in own.name]
    print(describe_machine())
    if asked.scaling:
        scale(features, asked.rounds)
    else:
        inputs = [given for given in INPUTS if not asked.inputs or given.name in asked.inputs]
        compare(features, asked.shapes or inputs, asked.rounds, asked.times)


if __name__ == "__main__":
    main()
