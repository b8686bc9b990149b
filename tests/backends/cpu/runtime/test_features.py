"""Each machine gets the integer instructions that it has, and no others."""

import runpy
import sys
from pathlib import Path

import pytest
from numba.core import config

from gpukmeans.backends.cpu.runtime import cache, features
from gpukmeans.backends.cpu.runtime.compiler import kernel
from tests.support.hosts import HOSTS, posing_as


def detected(host, **overrides):
    with posing_as(HOSTS[host], **overrides):
        return runpy.run_path(features.__file__)


@pytest.mark.parametrize(
    ("host", "int8", "has_int16"),
    [
        ("graviton3", "dotprod", True),
        ("unknown arm", "dotprod", True),
        ("raspberry pi 4", None, True),
        ("mac", "dotprod", True),
        ("snapdragon x", "dotprod", True),
        ("snapdragon 835", None, True),
        ("icelake", "vnni", True),
        ("skylake", "pairs", True),
        ("sse2", None, False),
    ],
)
def test_the_products_of_each_host(host, int8, has_int16):
    found = detected(host)
    assert (found["INT8_DOT"], found["HAS_INT16_DOT"]) == (int8, has_int16)


@pytest.mark.parametrize(
    ("host", "overrides", "int8"),
    [
        ("graviton3", {"cpu_name": "generic", "cpu_features": ""}, None),
        ("graviton3", {"cpu_name": "cortex-a72"}, None),
        ("graviton3", {"cpu_features": "+neon,-dotprod"}, None),
        ("raspberry pi 4", {"cpu_features": "+neon,+dotprod"}, "dotprod"),
    ],
)
def test_numbas_overrides_win_over_the_host(host, overrides, int8):
    assert detected(host, **overrides)["INT8_DOT"] == int8


@pytest.mark.skipif(
    not features.IS_ARM
    or sys.platform == "win32"
    or (config.CPU_NAME, config.CPU_FEATURES) != (None, None),
    reason="needs to compile for this machine's own Arm CPU, under Linux or macOS",
)
def test_this_arm_cpu_is_detected_as_its_system_describes_it():
    has_dotprod = sys.platform == "darwin" or "asimddp" in Path("/proc/cpuinfo").read_text()
    assert (features.INT8_DOT == "dotprod") == has_dotprod


def test_cpus_that_differ_only_in_dotprod_share_no_cached_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))

    def compiles(host):
        def double(value):
            return 2 * value

        monkeypatch.setattr(cache, "FLAGS", detected(host)["FLAGS"])
        compiled = kernel(double)
        assert compiled(3) == 6
        return bool(compiled.stats.cache_misses)

    hosts = ["snapdragon x", "snapdragon 835"] * 2
    assert list(map(compiles, hosts)) == [True, True, False, False]
