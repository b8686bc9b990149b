"""The executor and the self-check can fail: each bug planted in a kernel's source is caught."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

from gpukmeans import DeviceError
from gpukmeans.backends.cuda import assign
from gpukmeans.backends.cuda.assign import routing, search
from gpukmeans.backends.cuda.checks import self_check
from gpukmeans.backends.cuda.runtime import launch
from tests.support.cuda import emulate
from tests.support.cuda.cases import GROUPED, TENSOR, both, send

RACE, UNDEFINED = "race in shared memory", "holds no value"
WRONG_LABELS, WRONG_BOUND = "labels differ", "exceeds its bound"

# The module, the text in it, what replaces it, and the complaint.
BUGS = {
    "no barrier": ("yinyang_gemm", "ptx.barrier()  # before the last slab", "pass  #", RACE),
    "slab replaced early": ("gemm", "tiling.stages - overlap", "tiling.stages", UNDEFINED),
    "no wait": ("gemm", "lead - 2", "lead - 1", UNDEFINED),
    "no proxy fence": ("gemm", "    fence_async_proxy()", "    pass", "no proxy fence"),
    "misaligned": ("yinyang_gemm", "tiling.slab_bytes", "tiling.slab_bytes - 8", "misaligned"),
    "past the centres": (
        "yinyang_gemm",
        "if first != _END",
        "if first <= _END",
        "outside every array",
    ),
    "a tile's top is lost": (
        "maxima",
        "ptx.fmax(kept, ptx.shuffle_xor(given, mask))",
        "kept",
        WRONG_BOUND,
    ),
    "bounds not loosened": (
        "tiles",
        "= lower = loosen_lower(lowers[i], by)",
        "= lower = lowers[i]",
        f"{WRONG_LABELS}|{WRONG_BOUND}",
    ),
    "read among atomics": ("tiles", "needs[i])\n        ptx.barrier()", "needs[i])", RACE),
    "wrong swizzle": ("gemm", "chunks >> 3", "chunks >> 2", f"{WRONG_LABELS}|add more coarsely"),
    "error the wrong way": (
        "yinyang_gemm",
        "ptx.shuffle(terms.factor, owner(r))",
        "-9 * ptx.shuffle(terms.factor, owner(r))",
        WRONG_BOUND,
    ),
    "a candidate is missed": (
        "maxima",
        "range(strips + OFFSETS)",
        "range(strips + 1)",
        WRONG_LABELS,
    ),
    "rows never leave": ("incremental_sums", "(sign < 0)", "(sign < -1)", "means or counts differ"),
    "last on a tie": ("top2", "and other < label", "and other > label", WRONG_LABELS),
    "divergent shuffle": (
        "candidates",
        "    estimate = _estimate(",
        "    if not is_real:\n        return True\n    estimate = _estimate(",
        "diverge",
    ),
}
# A module of helpers reaches the GPU through the kernels of another.
COMPILED_INTO = {"gemm": "yinyang_gemm", "maxima": "yinyang_gemm", "top2": "candidates"}


def copy_of(name, right=None, wrong=None):
    folder = "update" if name == "incremental_sums" else "assign"
    original = import_module(f"gpukmeans.backends.cuda.{folder}.{name}")
    source, copy = Path(original.__file__).read_text("utf-8"), ModuleType(original.__name__)
    if right:
        assert source.count(right) == 1
        source = source.replace(right, wrong)
    exec(source, vars(copy))
    return copy


@pytest.mark.parametrize("bug", BUGS)
def test_it_is_caught(machine, monkeypatch, bug):
    from tests.support.cuda.executor import KernelFault

    name, right, wrong, complaint = BUGS[bug]
    planted = copy_of(name, right, wrong)
    if name in COMPILED_INTO:
        monkeypatch.setitem(sys.modules, planted.__name__, planted)
        monkeypatch.setattr(assign, name, planted)  # for `from ...assign import name`
        name, planted = COMPILED_INTO[name], copy_of(COMPILED_INTO[name])
    build = launch.Kernel.build

    def build_apart(kernel, *arguments):
        if kernel.function.__globals__ is vars(planted):
            kernel.name += repr(BUGS[bug])  # keeps it from the real kernel's place in the cache
        return build(kernel, *arguments)

    monkeypatch.setattr(launch.Kernel, "build", build_apart)
    monkeypatch.setattr(self_check if name == "incremental_sums" else search, name, planted)
    monkeypatch.setattr(self_check, "passed", set())
    with routing.forced(GROUPED), pytest.raises((KernelFault, DeviceError), match=complaint):
        both(np.eye(200, dtype=np.float32))[0].new_assignment(1, 100)


@pytest.mark.parametrize("capability", [75, 90])
def test_tensor_cores_that_keep_a_bit_less_are_refused(machine, monkeypatch, capability):
    emulate(monkeypatch, capability=capability, sum_bits=23)
    monkeypatch.setattr(self_check, "passed", set())
    with routing.forced(TENSOR), pytest.raises(DeviceError, match="add more coarsely"):
        both(np.eye(20, dtype=np.float32))[0].new_assignment(1, 3)


def test_the_self_check_reaches_every_part(machine, monkeypatch):
    monkeypatch.setattr(self_check, "passed", set())
    rows = both(np.eye(20, dtype=np.float32))[0]
    self_check.verify(rows, GROUPED)
    self_check.verify_leader_phase(rows)
    launched = {name for name, *_ in machine.launches}
    assert launched >= {"find_anchors", "form_tiles", "commit_guesses", "commit_sequentially"}


def test_arrays_do_not_cross_to_the_host_unseen(machine):
    on_gpu = send(np.ones(3))
    for crossing in (np.asarray, lambda array: array + np.ones(3)):
        with pytest.raises(TypeError):
            crossing(on_gpu)
    before = machine.waits
    assert float(on_gpu[0]) == on_gpu[on_gpu > 0].size - 2
    assert machine.waits == before + 2
