"""Count what groups and anchors save, on the executor: `python -m tests.support.cuda.work`."""

import pytest

from bench import timing
from bench.hardware.cases import KINDS, Shape, make_data
from bench.hardware.variants import counted_work
from gpukmeans.backends.cuda.assign import routing
from tests.support.cuda import emulate
from tests.support.cuda.cases import GROUPED, TENSOR

SHAPE, ITERATIONS = Shape(8192, 64, 512), 7


def main():
    emulate(pytest.MonkeyPatch())
    names = ["data", "route", "% of products", "% of rows with candidates", "% in float32"]
    timing.print_header(str(SHAPE), names)
    for kind in KINDS:
        values = make_data(SHAPE, kind)
        for route in (TENSOR, GROUPED):
            with routing.forced(route):
                shares = counted_work(values, values[: SHAPE.k], ITERATIONS)
            timing.print_row([kind, str(route), *(100 * share for share in shares)])


if __name__ == "__main__":
    main()
