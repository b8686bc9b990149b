"""From a Python kernel to a cubin, with no need of a driver, and the disk cache of the results."""

import hashlib
import json
import os
import re
import time
import zipfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from gpukmeans.backends.common import birch, bounds, exact, integers
from gpukmeans.backends.common.digest import source_digest
from gpukmeans.errors import DeviceError
from gpukmeans.utils.files import atomic_write
from gpukmeans.utils.terminal import CompileNotice

if not hasattr(np, "row_stack"):  # NumPy 2.5 dropped it, and numba-cuda 0.30 still looks it up
    np.row_stack = np.vstack  # type: ignore[attr-defined]  # noqa: NPY201

from cuda.bindings.driver import CUDA_VERSION
from llvmlite import ir
from numba.cuda import compiler, dispatcher, types
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvvm
from numba.cuda.extending import register_jitable
from numba.cuda.np.numpy_support import from_dtype

CACHE_VARIABLE = "GPUKMEANS_CUDA_CACHE"
_DIGEST = source_digest("cpu", "host", "partitioned", "sparse")
_notice = CompileNotice("kernels for this GPU")
_ENTRY_NAME = re.compile(r"\w+-sm\d+-([0-9a-f]{24})\.zip")
# Installations share the cache folder, so a recent entry of another digest may still be in use.
_SECONDS_TO_KEEP_OTHERS = 7 * 24 * 3600
_INLINES_SHUFFLES = 90  # the first capability whose relocatable code has its shuffles inlined
_NEWEST_PTX = 90  # libnvvm's PTX for later GPUs spills registers, so they get this PTX too

# An argument's *kind* is None, the character of a scalar's dtype, that character and "*" for a
# pointer, or for a named tuple its class followed by the kinds of its fields.
Kind = Any


class Binary(NamedTuple):
    entry: str
    ptx: str
    report: str  # the assembler's, on registers and spills
    cubin: bytes


def helper(function: Callable[..., Any]) -> Any:
    """Let kernels call a function."""
    return register_jitable(forceinline=True)(function)


for _rules in (exact, bounds, birch, integers):
    for _shared in _rules.SCALAR_RULES:
        helper(_shared)


def build(
    function: Callable[..., Any], name: str, kinds: Kind, limits: tuple[int, int], capability: int
) -> Binary:
    """Compile a kernel for these kinds of arguments, or read it from the disk cache.

    `name` tells apart the closures of one function. `limits` are the launch bounds: the threads of
    a block, and the blocks for each SM. The latter is lowered until no register is spilled.
    """
    identity = repr((name, kinds, limits, capability, _toolchain()))
    digest = _DIGEST + hashlib.sha256(identity.encode()).hexdigest()[:16]
    path = cache_folder() / f"{function.__name__}-sm{capability}-{digest}.zip"
    with suppress(OSError, zipfile.BadZipFile, zlib.error), zipfile.ZipFile(path) as archive:
        return Binary(*json.loads(archive.read("text.json")), archive.read("kernel.cubin"))  # type: ignore[call-arg]
    # Numba keeps its stack frames in reference cycles. On this thread they would include the
    # caller's frames, and keep its GPU arrays alive.
    with _notice.compiling(), ThreadPoolExecutor(1, "gpukmeans-compile") as thread:
        ptx = thread.submit(_translate, function, kinds, limits, capability).result()
    # Some GPUs and dtypes need more registers than the limits leave.
    for blocks_per_sm in range(limits[1], 0, -1):
        ptx = re.sub(r"\.minnctapersm \d+", f".minnctapersm {blocks_per_sm}", ptx)
        binary = Binary(re.findall(r"\.entry (\w+)", ptx)[0], ptx, *assemble(ptx, capability))
        if not re.search(r"[1-9]\d* bytes spill", binary.report):
            break
    with suppress(OSError):  # with nowhere to write, each process compiles for itself
        _store(binary, path)
        _drop_old_entries(path.parent)
    return binary


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gpukmeans")


@cache
def _toolchain() -> list[str]:
    """The versions of the compilers, as far as they are Python packages."""
    names = ["numba-cuda", "nvidia-nvvm", "nvidia-nvjitlink"]
    names += ["nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink-cu12"]
    found = (each for name in names for each in metadata.distributions(name=name))
    return [str(CUDA_VERSION), *(each.version for each in found)]


def _store(binary: Binary, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("text.json", json.dumps(binary[:3]))
        archive.writestr("kernel.cubin", binary.cubin)


def _drop_old_entries(folder: Path) -> None:
    for entry in folder.iterdir():
        name = _ENTRY_NAME.fullmatch(entry.name)
        is_other = name and not name[1].startswith(_DIGEST)
        if is_other and entry.stat().st_mtime < time.time() - _SECONDS_TO_KEEP_OTHERS:
            entry.unlink()


def _numba_type(kind: Kind) -> Any:
    if kind is None:
        return types.none
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types([_numba_type(field) for field in kind[1:]], kind[0])
    number = from_dtype(np.dtype(np.uint8 if kind[0] == "?" else kind[0]))
    return types.CPointer(number) if kind.endswith("*") else number


def _translate(
    function: Callable[..., Any], kinds: Kind, limits: tuple[int, int], capability: int
) -> str:
    if not nvvm.is_available():
        raise DeviceError(
            "CUDA cannot be used: libnvvm, which compiles the kernels, was not found; "
            'run pip install "numba-cuda[cu13]", or [cu12] under CUDA 12'
        )
    target = divmod(min(capability, _NEWEST_PTX), 10)
    # Numba asks the driver which GPU to compile a helper for, whatever the kernel's target.
    device = SimpleNamespace(compute_capability=target)
    with global_compiler_lock, mock.patch.object(dispatcher, "get_current_device", lambda: device):
        # Numba's public functions cannot turn `fma` off. Without it each operation gets an explicit
        # rounding mode, which also stops the assembler from fusing.
        signature, options = tuple(map(_numba_type, kinds)), {"opt": 3, "fma": False}
        result = compiler.compile_cuda(
            function, types.void, signature, nvvm_options=options, cc=target
        )
        entry = result.library.get_function(result.fndesc.llvm_func_name)
        compiler.kernel_fixup(entry, debug=False)
        nvvm.set_launch_bounds(entry, limits)
        return str(result.library.get_asm_str(cc=target))


def assemble(ptx: str, capability: int) -> tuple[str, bytes]:
    """The assembler's report, and the cubin, which unlike PTX loads under an older driver too."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    target = f"sm_{capability}"
    if "wgmma" in ptx:  # Hopper's own instructions have a target of their own
        ptx, target = ptx.replace(f".target {target}", f".target {target}a"), f"{target}a"
    options = LinkerOptions(arch=target, verbose=True, ptxas_options=["-v"], no_cache=True)
    try:
        code = ObjectCode.from_ptx(ptx.encode())
        if capability < _INLINES_SHUFFLES:
            code = ObjectCode.from_ltoir(_as_whole_program(ptx))
            options.link_time_optimization = True
        linker = Linker(code, options=options)
        cubin = bytes(linker.link("cubin").code)
    except Exception as error:  # its class depends on the linker that cuda.core has found
        raise DeviceError(f"CUDA cannot be used: {_why_not_assembled(ptx, error)}") from error
    return linker.get_info_log(), cubin


def _as_whole_program(ptx: str) -> bytes:
    """An empty module for link-time optimisation, with the PTX as its inline assembly.

    The linker assembles plain PTX as relocatable code. Before Hopper that turns shuffles in loops
    into function calls, around which hundreds of registers are spilled.
    """
    module = ir.Module()
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", nvvm.NVVM().data_layout
    nvvm.add_ir_version(module)
    body = ptx.partition(".address_size 64")[2].replace('"', r"\22")
    text = f'{module}\nmodule asm "{body}"'
    return bytes(nvvm.compile_ir(text, arch="compute_75", **{"gen-lto": None}))


def _why_not_assembled(ptx: str, error: Exception) -> str:
    from cuda.bindings import nvjitlink

    release, linker = re.findall(r"release (\d+)\.(\d+)", ptx)[0], nvjitlink.version()
    if tuple(map(int, release)) <= linker:
        return f"a kernel failed to assemble: {error}"
    newer, older = "{}.{}".format(*release), "{}.{}".format(*linker)
    package = "nvidia-nvjitlink-cu12" if release[0] == "12" else "nvidia-nvjitlink"
    return (
        f"libnvvm {newer} writes code that the older nvJitLink {older} cannot read; run pip "
        f'install "{package}>={newer}", or install libnvvm {older}'
    )
