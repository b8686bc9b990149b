"""Whatever state the disk cache is in, a process gets the right kernels."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import FULL_DISK, ROOT, needs_posix, python

# One small kernel, with results in dtypes of one size: Numba would not notice one's code run on the
# other.
SCAN = """
import numpy as np
from gpukmeans.backends.cpu.runtime import source
from gpukmeans.backends.cpu.runtime.task_queue import serial_queue
for dtype in {}:
    found = np.zeros((1, 2), dtype)
    source.scan(serial_queue(range(1)), source.source_of(np.array([[3, 70]])), found)
    assert found.tolist() == [[3, 70]]
print(sum(source.scan.stats.cache_misses.values()))
"""
DTYPES = "float32", "int32"


def compilations(cache, dtypes=DTYPES, before=""):
    return int(python(before + SCAN.format(dtypes), NUMBA_CACHE_DIR=str(cache)))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """By processes that start together."""
    cache = tmp_path_factory.mktemp("cache")
    with ThreadPoolExecutor(3) as pool:
        counts = pool.map(compilations, [cache] * 3, [DTYPES[:1], DTYPES[1:], DTYPES[:1]])
        assert sum(counts) >= 2
    return cache


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


def test_processes_share_a_cold_cache(cache):
    assert compilations(cache) == 0
    assert len([path for path in cache.rglob("*") if path.is_file()]) == 2


def test_loading_does_not_import_the_compiler(cache):
    code = SCAN.format(DTYPES) + "import sys; print('numba.np.arraymath' in sys.modules)"
    assert python(code, NUMBA_CACHE_DIR=str(cache)).split() == ["0", "False"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda one, other: (one[: len(one) // 2], b""),
        lambda one, other: (other, one[:-900] + bytes(100) + one[-800:]),
    ],
    ids=["cut short", "swapped and overwritten"],
)
def test_damaged_entries_are_replaced(cache, damage):
    paths = sorted(cache.rglob("*.nbc"))
    for path, content in zip(paths, damage(*(p.read_bytes() for p in paths)), strict=True):
        path.write_bytes(content)
    assert compilations(cache) == 2
    assert compilations(cache) == 0


@needs_posix
def test_a_full_disk_costs_only_the_cache(tmp_path):
    assert compilations(tmp_path, DTYPES[:1], FULL_DISK) == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def install(folder):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "gpukmeans", folder / "gpukmeans", ignore=ignore)


def test_an_edit_in_a_subfolder_replaces_the_entries(tmp_path):
    backends = install(tmp_path) / "backends"

    def run():
        count = int(python(SCAN.format(DTYPES[:1]), tmp_path, NUMBA_CACHE_DIR=""))
        return count, len(list(tmp_path.rglob("*.nbc")))

    assert run() == (1, 1)
    for file, expected in ("cuda/assign/search.py", 0), ("cpu/assign/search.py", 1):
        with (backends / file).open("a") as source:
            source.write("# edited\n")
        assert run() == (expected, 1)


def test_an_install_with_nowhere_to_cache(tmp_path):
    package = install(tmp_path)
    # Files where the folders would go stop even root.
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    code = """
import gpukmeans
print(gpukmeans.__file__, *gpukmeans.Clustering.from_centers([[0.], [5.]]).predict([[4.]]))
"""
    home = str(tmp_path / "home")
    found = python(code, tmp_path, HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR="")
    assert found.strip() == f"{tmp_path / 'gpukmeans/__init__.py'} 1"
    assert not list(tmp_path.rglob("*.nbc"))
