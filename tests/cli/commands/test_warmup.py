import pytest

from gpukmeans.cli import main
from tests.support.processes import python

UNUSED = """
import importlib, pkgutil
from numba.core.dispatcher import Dispatcher
from gpukmeans.backends import cpu, host, sparse
from gpukmeans.cli import main

assert main(["warmup", "--dtype", "float32"]) == 0
for package in cpu, host, sparse:
    for found in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        for name, value in vars(importlib.import_module(found.name)).items():
            if isinstance(value, Dispatcher) and not value.signatures:
                print("unused", name)
"""


def test_it_reaches_every_kernel():
    from gpukmeans.backends.cpu.runtime import features

    if not (features.HAS_INT16_DOT and features.INT8_DOT):
        pytest.skip("this CPU has no use for the integer screens")
    ready, *unused = python(UNUSED, GPUKMEANS_COMPILE="").splitlines()
    assert ready.startswith("float32: ready")
    assert not unused


def test_an_unknown_dtype_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["warmup", "--dtype", "complex64"])
    assert "invalid choice: 'complex64'" in capsys.readouterr().err
