"""Every kernel compiles, with no driver, to the machine code that it was written for."""

import re
import subprocess
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gpukmeans.backends import cuda
from gpukmeans.backends.common import pairwise
from gpukmeans.backends.common.batches import Batch
from gpukmeans.backends.cuda.assign import anchors, center_order, routing
from gpukmeans.backends.cuda.birch import leader_phase
from gpukmeans.backends.cuda.checks import accumulator, self_check
from gpukmeans.backends.cuda.runtime import launch
from gpukmeans.backends.datatypes import BirchLimits, SeedCandidates, Seeds, Subclusters
from gpukmeans.backends.protocol import RowGroups
from tests.support.cuda import ON_HARDWARE, emulate
from tests.support.cuda.cases import GROUPED, TENSOR, TILES, both, send

pytestmark = pytest.mark.skipif(ON_HARDWARE, reason="needs no GPU")

SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
CAPABILITIES = pytest.mark.parametrize("capability", SHARED_BYTES)


ROWS = {
    "float32": (np.float32, False),
    "float16": (np.float16, False),
    "float64": (np.float64, False),
    "cosine": (np.float32, True),
}
# Each takes about 15 seconds, so the other rows get the capability that the executor needs anyway.
TARGETS = pytest.mark.parametrize(
    ("capability", "kind"),
    [
        *((capability, "float32") for capability in SHARED_BYTES if capability != 90),
        *((90, kind) for kind in ROWS),
    ],
)


@cache
def binaries(capability, kind):
    """(kernel, kinds, binary) for all that the backend launches on one kind of `ROWS`."""
    found, (dtype, cosine) = {}, ROWS[kind]

    def load(kernel, properties, kinds):
        found[kernel, kinds] = kernel.build(kinds, capability)
        return SimpleNamespace(ptr=None), 1

    with pytest.MonkeyPatch.context() as monkeypatch:
        emulate(monkeypatch, capability=capability, shared_bytes=SHARED_BYTES[capability])
        monkeypatch.setattr(launch.Kernel, "_loaded_for", load)
        monkeypatch.setattr(launch.Launch, "__call__", lambda *_: None)
        monkeypatch.setattr(self_check, "verify", lambda *_: None)
        # No kernel runs, so the host gets the answers that it needs from the reference.
        rows, reference = both(np.repeat(np.eye(2, 16, dtype=dtype), 8, axis=0), cosine=cosine)
        rows._profile = reference.profile
        rows.sample = reference.points(), send(reference.points())
        centers, yes = send(np.ones((1, 2, 16))), send(np.ones((16, 2), bool))
        rows._anchors = anchors.Anchors.single(rows.framing)._replace(number=2)
        anchors.find_anchors[1, 1](rows.source, rows.framing, rows._anchors)
        center_order.put_in_order(rows, centers[0], 1, *send(np.zeros((2, 2), np.uint32)))
        for route in [*routing.possible(rows.properties, 16), GROUPED]:
            with routing.forced(route):
                assignment = rows.new_assignment(1, 2)
                totals = [assignment.assign(centers, yes[0]) for _ in range(2)][-1]
                if route in (TILES, TENSOR):
                    rows.nearest(centers, assignment.labels)
                    rows.gains(centers, centers[0], centers[0, 0])
        accumulator.is_fine_enough(rows.xp, rows.properties.generation)
        rows.new_averages(centers[0], 1.0).totals(Batch(0, 2, 0))
        rows.magnitudes()
        rows.points()
        rows.churn(totals, 0.0)
        rows.means(totals, centers, yes[:1])
        assignment.scatter(centers, [1.0])
        distances = rows.update_min_distances(rows.distances(centers[0])[None, :, 0], centers)
        ids, _, costs = rows.draw(distances, distances)
        rows.gains(centers, distances, costs)
        rows.farthest_steps(distances, 1)
        rows.select_seeds(SeedCandidates(*[distances] * 3, ids[0], 1), Seeds(centers, ids[0]))
        rows.group_distances(RowGroups(rows, np.arange(3)), yes, pairwise.LEAST)
        limits = BirchLimits(1.0, 1.0, True, 9)
        leader_phase._Phase(
            rows, Subclusters.zeros(rows.xp, 9, 16), limits, 16, ids[0], assignment.labels
        )
    return [(*key, binary) for key, binary in found.items()]


def machine_code(binary, folder):
    """The instructions, in order."""
    nvidia = import_module("nvidia")
    tools = [tool for path in nvidia.__path__ for tool in Path(path).glob("*/bin/nvdisasm")]
    if not tools:
        pytest.skip("nvidia-cuda-nvdisasm is not installed")
    (folder / "kernel.cubin").write_bytes(binary.cubin)
    listing = subprocess.check_output([tools[0], "-c", folder / "kernel.cubin"], text=True)
    return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d\s+)?([A-Z]\w*)", listing)


def test_no_kernel_is_left_out():
    source = "".join(file.read_text("utf-8") for file in Path(cuda.__file__).parent.rglob("*.py"))
    written = set(re.findall(r"@kernel\(.*\n\s*def (\w+)", source))
    assert {kernel.function.__name__ for kernel, _, _ in binaries(90, "float32")} == written


@TARGETS
def test_everything_stays_in_registers(capability, kind):
    clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    reports = {
        kernel.name: frame
        for kernel, _, binary in binaries(capability, kind)
        for frame in re.findall(r"\d+ bytes stack frame.*loads", binary.report) or ["no report"]
        if frame != clean
    }
    assert not reports


def test_hopper_runs_as_many_blocks_at_once_as_were_asked_for():
    """On other GPUs and dtypes, a kernel may run fewer blocks at once to avoid a spill."""
    for kernel, _, binary in binaries(90, "float32"):
        assert f".minnctapersm {kernel.blocks_per_sm}" in binary.ptx, kernel.name


@TARGETS
def test_float64_is_never_fused(capability, kind):
    for kernel, _, binary in binaries(capability, kind):
        assert not re.search(r"\b(fma|mad)[.\w]*\.f64|\s(add|sub|mul)\.f(32|64)", binary.ptx), (
            kernel.name
        )


@CAPABILITIES
def test_the_assembler_does_not_fuse_either(capability, tmp_path):
    """Division and the square root are made of fused operations, and round as one."""
    plain = [
        b
        for _, _, b in binaries(capability, "float32")
        if not re.search(r"(div|sqrt)\.rn\.f64", b.ptx)
    ]
    plain = [binary for binary in plain if "mul.rn.f64" in binary.ptx]
    assert len(plain) >= 5
    for binary in plain:
        instructions = machine_code(binary, tmp_path)
        assert "DMUL" in instructions and "DFMA" not in instructions, binary.entry


@CAPABILITIES
def test_screens_do_no_float64_arithmetic(capability):
    screens = [
        (kernel.name, binary)
        for kernel, kinds, binary in binaries(capability, "float32")
        if kernel.name.startswith(("screen", "loosen", "form"))
        or (kernel.name == "search_direct" and kinds[1])
    ]
    assert len(screens) >= 7
    for name, binary in screens:
        # The split-k reduction stores its results as float64, so conversions are allowed.
        assert not re.search(r"(add|sub|mul|div|sqrt|min|max|selp)[.\w]*\.f64", binary.ptx), name


@CAPABILITIES
def test_the_tensor_screen_uses_tensor_cores(capability, tmp_path):
    _, _, binary = next(
        each for each in binaries(capability, "float32") if "tensor" in each[0].name
    )
    instructions, tiling = machine_code(binary, tmp_path), routing.LIGHT
    if capability == 90:
        assert instructions.count("HGMMA") == tiling.warp_rows * tiling.depth // (16 * 16)
    else:
        products = tiling.warp_rows * tiling.centers * tiling.depth
        assert instructions.count("HMMA") == products // (16 * 8 * (8 if capability < 80 else 16))
    assert ("LDGSTS" in instructions) == (capability >= 80)


@pytest.mark.parametrize("kind", ROWS)
def test_wgmma_runs_asynchronously(kind):
    """The assembler quietly waits for each one in a kernel that calls a function."""
    reports = [binary.report for _, _, binary in binaries(90, kind) if "wgmma" in binary.ptx]
    assert reports and not any("Performance Loss" in report for report in reports)
