"""The cut-down compiler agrees with Python. These tests guard its use of Numba's internals."""

import gc
import re
from typing import Any, NamedTuple

import numpy as np
import pytest
from numba.core import config, errors, event

from gpukmeans.backends.cpu.runtime.compiler import helper, kernel, subroutine
from gpukmeans.errors import DeviceError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))


class Nested(NamedTuple):
    matrix: Any
    pair: Any
    flag: bool


@helper
def ordered(a, b):
    return min(a, b), max(a, b, -100)


@subroutine
def describe(nested):
    matrix, (scale, offsets) = nested.matrix, nested.pair
    low, high = ordered(matrix[2, 1] * scale, offsets[-1])
    return low, high, matrix.size, matrix.strides[0], matrix[1:][0, 2], not nested.flag


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda x: x[::-2, 1:]])
def test_arguments_pass_from_python_through_a_subroutine(layout):
    def run(nested):
        return describe(nested)

    matrix = layout(np.arange(30, dtype=np.int16).reshape(6, 5))
    nested = Nested(matrix, (np.float32(0.5), np.array([1.0, 7.25])), True)
    assert kernel(run)(nested) == run(nested)


def test_ranges():
    def digest(start, stop, step):
        total = 0
        for i in range(start, stop, step):
            for j in range(i):
                if j == 3:
                    continue
                for last in range(j, 2):
                    total = (total * 31 + i + last) % 1_000_003
            total += i
        return total

    compiled = kernel(digest)
    for bounds in (0, 9, 1), (2, 9, 3), (2, 8, 3), (9, -3, -2), (4, 4, 1), (5, 2, 1), (2, 5, -1):
        assert compiled(*bounds) == digest(*bounds)


def test_variables_that_only_some_paths_assign():
    def run(count, scale):
        if scale:
            doubled = 2 * scale
        a, b, total = 0, 1, 0.0
        for i in range(count):
            if i % 3 == 0:
                latest = i * i
            total += latest
            a, b = b, a + b
        return a, total, doubled if scale else -1.0

    compiled = kernel(run)
    for arguments in (0, 0.0), (1, 1.5), (7, 0.0), (7, -2.0):
        assert compiled(*arguments) == run(*arguments)


def test_only_the_kernel_is_compiled_and_only_subroutines_stay_calls():
    def run(nested):
        return describe(nested)[0] + ordered(1.0, nested.pair[0])[0]

    compiled = kernel(run)
    with event.install_recorder("numba:compile") as recorder:
        compiled(Nested(np.ones((3, 3)), (2.0, np.ones(1)), False))
    assert {recorded.data["dispatcher"] for _, recorded in recorder.buffer} == {compiled}
    (code,) = compiled.inspect_llvm().values()
    assert re.findall(r'^define internal .*@"?(\w+)', code, re.M) == ["describe"]


def test_what_would_be_miscompiled_is_refused():
    def catch(index):
        try:
            return (1, 2)[index]
        except Exception:
            return -1

    def count(start, stop, step):
        total = 0
        for _ in range(start, stop, step):
            total += 1
        return total

    with pytest.raises(errors.TypingError, match="cannot use `try`"):
        kernel(catch)(5)
    bounds = 0, 2**31 - 1, 2**30
    with pytest.raises(errors.TypingError, match="could overflow"):
        kernel(count)(*map(np.int32, bounds))
    assert kernel(count)(*bounds) == 2


def test_a_disabled_compiler_is_named(monkeypatch):
    monkeypatch.setattr(config, "DISABLE_JIT", 1)
    compiled = kernel(lambda: 1)
    with pytest.raises(DeviceError, match="unset NUMBA_DISABLE_JIT"):
        compiled()


def test_a_kernel_cannot_call_a_kernel():
    @kernel
    def inner(values):
        return values[0]

    def outer(values):
        return inner(values)

    with pytest.raises(errors.TypingError, match="only helpers and subroutines"):
        kernel(outer)(np.ones(1))
    assert gc.isenabled()
