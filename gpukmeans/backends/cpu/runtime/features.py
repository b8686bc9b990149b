"""The vector instructions that kernels may use: the host's, or those of NUMBA_CPU_FEATURES."""

import ctypes
import sys

from numba.core import config
from numba.core.registry import cpu_target
from numpy._core._multiarray_umath import __cpu_features__

_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43  # from Windows' winnt.h


def _host_has_dotprod() -> bool:
    """Whether this Arm CPU has `sdot`, which LLVM's list of host features leaves out."""
    if sys.platform == "win32":  # here NumPy knows only what it was built for
        is_present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        return bool(is_present(_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE))
    return bool(__cpu_features__["ASIMDDP"])


_TRIPLE, NAME, _NUMBA_FLAGS = cpu_target.target_context.codegen().magic_tuple()
IS_ARM = _TRIPLE.startswith(("aarch64", "arm64"))
# Whoever names a CPU or its features may be compiling for another machine.
_IS_FOR_HOST = all(getattr(config, name) is None for name in ("CPU_NAME", "CPU_FEATURES"))
_ADDED_FLAGS = "+dotprod" if IS_ARM and _IS_FOR_HOST and _host_has_dotprod() else ""
FLAGS = ",".join(filter(None, (_NUMBA_FLAGS, _ADDED_FLAGS)))  # in LLVM's notation
FEATURES = frozenset(flag[1:] for flag in FLAGS.split(",") if flag.startswith("+"))

F32_LANES = 16 if "avx512bw" in FEATURES else 8 if "avx" in FEATURES else 4  # in one register
F64_LANES = F32_LANES // 2
MANY_REGISTERS = F32_LANES == 16 or IS_ARM  # 32 vector registers rather than 16

# The instructions for int8 dot products, or None. "pairs" is the multiply-add of AVX2.
if "avx512vnni" in FEATURES or "avxvnni" in FEATURES:
    INT8_DOT: str | None = "vnni"
elif "avx2" in FEATURES:
    INT8_DOT = "pairs"
elif "dotprod" in FEATURES:
    INT8_DOT = "dotprod"
else:
    INT8_DOT = None
HAS_INT16_DOT = IS_ARM or INT8_DOT is not None  # whether int16 dot products exist
