from importlib.util import find_spec

import pytest

from tests.support.cuda import ON_HARDWARE, emulate


class _Skipped(pytest.Module):
    def collect(self):
        pytest.skip("numba-cuda is not installed")


def pytest_pycollect_makemodule(module_path, parent):
    """Without numba-cuda these modules cannot even be imported."""
    return None if find_spec("numba_cuda") else _Skipped.from_parent(parent, path=module_path)


@pytest.fixture
def cupy(request):
    """CuPy on the real GPU, or its model on emulated ones."""
    if not ON_HARDWARE:
        request.getfixturevalue("machine")
    import cupy

    return cupy


@pytest.fixture
def machine(monkeypatch):
    """Emulated GPUs, for tests that look inside them."""
    if ON_HARDWARE:
        pytest.skip("needs the emulated GPU")
    return emulate(monkeypatch)
