"""The kernels compile to vector code for CPUs that this machine cannot run."""

import json

import pytest

from tests.support.processes import python

# Numba's IR is the same for every 64-bit little-endian CPU, so it is generated here, with the other
# CPU's features, and assembled for that CPU without being run.
PROGRAM = """
import json, re, sys
import numpy as np
from llvmlite import binding
from numba import njit
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from gpukmeans.backends.cpu.runtime import features as host

kernel, triple, cpu, host.F32_LANES, host.BYTE_PRODUCTS = json.loads(%r)
host.F64_LANES, host.MANY_REGISTERS = host.F32_LANES // 2, True
host.PAIR_PRODUCTS = kernel == "assign_int16"
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu)


def assemble(library):
    library._finalized = True
    if library.name.startswith(kernel):
        module = binding.parse_assembly(str(library._final_module))
        module.triple, module.data_layout = triple, str(machine.target_data)
        assembly = machine.emit_assembly(module).replace("{vex}", "")
        print(*set(re.findall(r"^\\s+([a-z][\\w.]*)", assembly, re.M)))
        sys.exit()


njit(lambda: 0)()  # Numba's own runtime is still compiled for this CPU
JITCodeLibrary._finalize_final_module = assemble
JITCodeLibrary._optimize_final_module = JITCPUCodegen.set_env = lambda *_: None
JITCodeLibrary.get_pointer_to_function = lambda *_: 1
from gpukmeans.backends.cpu.rows import CpuRows
from gpukmeans.backends.cpu.assign.centers import SearchCenters
from gpukmeans.backends.datatypes import Setting

SearchCenters._encode = lambda _: None
X = np.ones((5000, 200), np.float32)
CpuRows(X, None, Setting()).nearest(np.ones((1, 99, 200)))
"""

X86 = "x86_64-linux-gnu"


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        (("assign_gemm", "aarch64-linux-gnu", "neoverse-n1", 4, "dotprod"), {"sdot", "fmla"}),
        (("assign_gemm", X86, "icelake-server", 16, "vnni"), {"vpdpbusd", "vpcompressd"}),
        (("assign_gemm", X86, "skylake-avx512", 16, "pairs"), {"vpmaddubsw", "vpcompressd"}),
        (("assign_int16", X86, "skylake-avx512", 16, "pairs"), {"vpmaddwd", "vpternlogd"}),
        (("assign_int16", X86, "alderlake", 8, "vnni"), {"vpdpwssd"}),
    ],
    ids=lambda value: f"{value[0]}-{value[2]}" if isinstance(value, tuple) else "",
)
def test_the_dot_product_screens_compile(target, instructions, tmp_path):
    found = python(PROGRAM % json.dumps(target), NUMBA_CACHE_DIR=str(tmp_path)).split()
    assert instructions <= set(found)
