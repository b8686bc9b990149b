"""Make Numba, NumPy and Windows describe another machine, as they would describe it there."""

import ctypes
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from numba.core import config
from numba.core.codegen import JITCPUCodegen
from numba.core.registry import cpu_target
from numpy._core._multiarray_umath import __cpu_features__


class Host(NamedTuple):
    platform: str
    triple: str
    name: str  # as LLVM knows the CPU
    flags: str  # as LLVM lists them
    has_dotprod: bool = False


_LINUX_ARM = "linux", "aarch64-unknown-linux-gnu"
_LINUX_X86 = "linux", "x86_64-unknown-linux-gnu"
_WINDOWS_ARM = "win32", "aarch64-pc-windows-msvc"
_NEON = "+crc,+fp-armv8,+neon"
_AVX512 = "+avx,+avx2,+avx512bw"
HOSTS = {
    "graviton3": Host(*_LINUX_ARM, "neoverse-v1", f"{_NEON},+lse,+sve", True),
    "unknown arm": Host(*_LINUX_ARM, "generic", f"{_NEON},+lse,-sve", True),
    "raspberry pi 4": Host(*_LINUX_ARM, "cortex-a72", f"{_NEON},-lse,-sve"),
    "mac": Host("darwin", "arm64-apple-darwin24.0.0", "apple-m1", "", True),
    "snapdragon x": Host(*_WINDOWS_ARM, "generic", _NEON, True),
    "snapdragon 835": Host(*_WINDOWS_ARM, "generic", _NEON),
    "icelake": Host(*_LINUX_X86, "icelake-server", f"{_AVX512},+avx512vnni"),
    "skylake": Host(*_LINUX_X86, "skylake-avx512", f"{_AVX512},-avx512vnni"),
    "alderlake": Host(*_LINUX_X86, "alderlake", "+avx,+avx2,+avxvnni"),
    "sse2": Host(*_LINUX_X86, "x86-64", "+sse2,-avx"),
}


@contextmanager
def posing_as(host, cpu_name=None, cpu_features=None):
    """The last two stand for NUMBA_CPU_NAME and NUMBA_CPU_FEATURES."""
    cpu_target.target_context.codegen()  # it is made once, and must be this machine's
    target = (
        host.triple,
        cpu_name or host.name,
        host.flags if cpu_features is None else cpu_features,
    )
    kernel32 = SimpleNamespace(IsProcessorFeaturePresent={43: int(host.has_dotprod)}.get)
    with (
        mock.patch.object(JITCPUCodegen, "magic_tuple", return_value=target),
        mock.patch.multiple(config, CPU_NAME=cpu_name, CPU_FEATURES=cpu_features),
        mock.patch.dict(__cpu_features__, ASIMDDP=host.has_dotprod and host.platform != "win32"),
        mock.patch.object(ctypes, "windll", SimpleNamespace(kernel32=kernel32), create=True),
        mock.patch.object(sys, "platform", host.platform),
    ):
        yield
