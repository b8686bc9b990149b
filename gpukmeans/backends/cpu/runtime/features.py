"""The vector instructions that Numba compiles for: the host's, or those of NUMBA_CPU_FEATURES."""

from llvmlite import binding
from numba.core.registry import cpu_target

_TRIPLE, NAME, _FLAGS = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(flag[1:] for flag in _FLAGS.split(",") if flag.startswith("+"))
_IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))

F32_LANES = 16 if "avx512bw" in FEATURES else 8 if "avx" in FEATURES else 4  # in one register
F64_LANES = F32_LANES // 2
MANY_REGISTERS = F32_LANES == 16 or _IS_ARM  # 32 vector registers rather than 16

# The instructions for int8 dot products, or None. "pairs" is the multiply-add of AVX2.
if "avx512vnni" in FEATURES or "avxvnni" in FEATURES:
    BYTE_PRODUCTS: str | None = "vnni"
elif "avx2" in FEATURES:
    BYTE_PRODUCTS = "pairs"
elif "dotprod" in FEATURES:
    BYTE_PRODUCTS = "dotprod"
else:
    BYTE_PRODUCTS = None
PAIR_PRODUCTS = BYTE_PRODUCTS in ("vnni", "pairs")  # whether int16 dot products exist too
