import pytest

from tests.support.processes import python

COMPILES = """
import io, sys
import numpy as np
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.datatypes import Setting
from gpukmeans.utils import terminal

class Stream(io.StringIO):
    isatty = lambda _: {watched}

terminal.SECONDS_OF_SILENCE, sys.stderr = {seconds}, Stream()
for dtype in "float32", "float64":
    CpuRows(np.ones((2, 2), dtype), None, Setting()).magnitudes()
print(sys.stderr.getvalue().count("gpukmeans: compiling"))
"""


@pytest.mark.parametrize(("watched", "seconds"), [(True, 0), (False, 0), (True, 1000)])
def test_only_a_long_compilation_in_a_terminal_is_explained_and_only_once(
    tmp_path, watched, seconds
):
    code, is_explained = COMPILES.format(watched=watched, seconds=seconds), watched and not seconds
    assert int(python(code, NUMBA_CACHE_DIR=str(tmp_path))) == is_explained
    if is_explained:
        assert int(python(code, NUMBA_CACHE_DIR=str(tmp_path))) == 0
