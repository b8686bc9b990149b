"""Load the values of a `Source` as float64. This is the only code that depends on their dtype.

It branches on the dtype at run time, so that one compiled kernel serves them all. The CPU predicts
that branch, since it goes the same way for every load of a pass.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from numba import from_dtype, types

from gpukmeans.backends.cpu.runtime import simd
from gpukmeans.backends.cpu.runtime.emitter import FLOAT16, I64, Emitter, Vector, intrinsic, typed
from gpukmeans.backends.cpu.runtime.jit.arguments import array_of

DTYPES = tuple(map(np.dtype, ("f4", "f8", "f2", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8")))
# How common the first two are beside any other. These are guesses, which make LLVM test for
# float32 before it uses a jump table.
_WEIGHTS = 100, 20


def _viewed_as(e: Emitter, dtype: np.dtype) -> Emitter:
    """The same call, with a matrix of this dtype in place of the `Source` that comes first."""
    source, build = e.types[0], e.build
    field = source.fields.index("values")
    raw = e.context.make_array(source[field])(
        e.context, build, build.extract_value(e.values[0], field)
    )
    kind = types.Array(from_dtype(FLOAT16 if dtype == np.float16 else dtype), 2, "C")
    data = build.bitcast(raw.data, e.context.get_data_type(kind.dtype).as_pointer())
    shape = [build.extract_value(raw.shape, axis) for axis in range(2)]
    viewed = copy(e)
    viewed.types = kind, *e.types[1:]
    viewed.values = array_of(e.context, build, kind, data, shape), *e.values[1:]
    return viewed


def _for_its_dtype(e: Emitter, emit: Callable[[Emitter], Any]) -> Any:
    """Emit a load for each dtype, and a branch to that of the `Source`."""
    build, outcomes = e.build, []
    invalid, done = build.append_basic_block(), build.append_basic_block()
    switch = build.switch(
        build.extract_value(e.values[0], e.types[0].fields.index("dtype")), invalid
    )
    for index, dtype in enumerate(DTYPES):
        build.position_at_end(build.append_basic_block())
        switch.add_case(I64(index), build.block)
        outcomes.append((emit(_viewed_as(e, dtype)), build.block))
        build.branch(done)
    switch.set_weights([0, *_WEIGHTS, *[1] * (len(DTYPES) - len(_WEIGHTS))])
    build.position_at_end(invalid)
    build.unreachable()
    build.position_at_end(done)
    return e.phi(outcomes)


@intrinsic(prefer_literal=True)
def load_values(_: Any, source: Any, offset: Any, lanes: Any) -> Any:
    """`simd.load`."""
    kind = Vector(types.float64, lanes.literal_value)

    def emit(e: Emitter) -> Any:
        return e.load_float64(0, e.number(1), kind.lanes)

    return typed(kind, (source, offset, lanes), lambda e: _for_its_dtype(e, emit))


@intrinsic(prefer_literal=True)
def load_some_values(_: Any, source: Any, offset: Any, count: Any, lanes: Any) -> Any:
    """`simd.load_part`."""
    kind = Vector(types.float64, lanes.literal_value)

    def emit(e: Emitter) -> Any:
        return e.whole_or_part(
            e.number(2), kind.lanes, lambda mask: e.load_float64(0, e.number(1), kind.lanes, mask)
        )

    return typed(kind, (source, offset, count, lanes), lambda e: _for_its_dtype(e, emit))


@intrinsic
def load_value_square(_: Any, source: Any, ids: Any, at: Any, column: Any) -> Any:
    """`simd.load_square`."""
    arguments = source, ids, at, column
    return typed(simd.SQUARE, arguments, lambda e: _for_its_dtype(e, simd.emit_square))
