"""The kernels compile to vector code for CPUs that this machine cannot run."""

import pytest

from tests.support.processes import python

# Numba's IR is the same for every 64-bit little-endian CPU, so it is generated here, with the other
# CPU's features, and assembled for that CPU without being run.
PROGRAM = """
import re, sys
import numpy as np
from llvmlite import binding
from numba import njit
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from tests.support.hosts import HOSTS, posing_as
import gpukmeans.backends.cpu.runtime

screen, host = %r, HOSTS[%r]
kernel = {"INT8": "assign_gemm", "INT16": "assign_int16"}[screen]
with posing_as(host):
    import gpukmeans.backends.cpu.runtime.features
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(host.triple).create_target_machine(host.name, host.flags)


def assemble(library):
    library._finalized = True
    if library.name.startswith(kernel):
        module = binding.parse_assembly(str(library._final_module))
        module.triple, module.data_layout = host.triple, str(machine.target_data)
        assembly = machine.emit_assembly(module).replace("{vex}", "")
        print(*set(re.findall(r"^\\s+([a-z][\\w.]*)", assembly, re.M)))
        sys.exit()


njit(lambda: 0)()  # Numba's own runtime is still compiled for this CPU
JITCodeLibrary._finalize_final_module = assemble
JITCodeLibrary._optimize_final_module = JITCPUCodegen.set_env = lambda *_: None
JITCodeLibrary.get_pointer_to_function = lambda *_: 1
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.cpu.assign import routing
from gpukmeans.backends.cpu.assign.centers import SearchCenters
from gpukmeans.backends.datatypes import Setting

routing.choose_screen = lambda *_, **__: routing.Screen[screen]
SearchCenters._encode = lambda _: None
X = np.ones((5000, 200), np.float32)
CpuRows(X, None, Setting()).nearest(np.ones((1, 99, 200)))
"""


@pytest.mark.parametrize(
    ("screen", "host", "instructions"),
    [
        ("INT8", "unknown arm", "sdot fmla"),  # neither its name nor its flags allow sdot
        ("INT16", "raspberry pi 4", "smlal smlal2"),
        ("INT8", "icelake", "vpdpbusd vpcompressd"),
        ("INT8", "skylake", "vpmaddubsw vpcompressd"),
        ("INT16", "skylake", "vpmaddwd vpternlogd"),
        ("INT16", "alderlake", "vpdpwssd"),
    ],
)
def test_the_dot_product_screens_compile(screen, host, instructions, tmp_path):
    found = python(PROGRAM % (screen, host), NUMBA_CACHE_DIR=str(tmp_path)).split()
    assert set(instructions.split()) <= set(found)
