from importlib.util import find_spec

import pytest

from tests.cuda import ON_HARDWARE, emulate

if find_spec("numba_cuda") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def cupy(monkeypatch):
    """CuPy on the real GPU, or its model on emulated ones."""
    if not ON_HARDWARE:
        emulate(monkeypatch)
    import cupy

    return cupy


@pytest.fixture
def machine(monkeypatch):
    """Emulated GPUs, for tests that look inside them."""
    if ON_HARDWARE:
        pytest.skip("needs the emulated GPU")
    return emulate(monkeypatch)
