"""Descriptions of this machine's devices, for the command line."""

from typing import NamedTuple

from gpukmeans.backends import cuda
from gpukmeans.placement.selection import parse_device
from gpukmeans.utils.threads import default_threads

_INT8_INSTRUCTIONS = {"vnni": "VNNI", "pairs": "AVX2", "dotprod": "dotprod"}


class DeviceInfo(NamedTuple):
    name: str  # a value for `device=`
    description: str
    usable: bool = True


def check_device_name(name: str) -> None:
    """Raise `ValueError` unless the name is a valid `device=`."""
    parse_device(name)


def devices() -> list[DeviceInfo]:
    """The CPU, then each GPU. The description of an unusable one says what to do about it."""
    return [_cpu(), *_gpus()]


def _cpu() -> DeviceInfo:
    from gpukmeans.backends.cpu.runtime import features

    threads = default_threads()
    instructions = _INT8_INSTRUCTIONS.get(features.INT8_DOT or "")
    int8 = f"int8 screen through {instructions}" if instructions else "no int8 instructions"
    vectors = f"{32 * features.F32_LANES}-bit vectors"
    return DeviceInfo("cpu", f"{features.NAME or 'generic'}, {vectors}, {int8}, threads: {threads}")


def _gpus() -> list[DeviceInfo]:
    if reason := cuda.unavailable_reason():
        return [DeviceInfo("cuda", reason, usable=False)]
    from cupy.cuda import runtime

    major, minor = divmod(runtime.driverGetVersion() // 10, 100)
    found = []
    for gpu in range(runtime.getDeviceCount()):
        info = runtime.getDeviceProperties(gpu)
        description = (
            f"{info['name'].decode()}, compute capability {info['major']}.{info['minor']}, "
            f"{info['totalGlobalMem'] / 2**30:.0f} GiB, driver for CUDA {major}.{minor}"
        )
        reason = cuda.unavailable_reason(gpu)
        found.append(DeviceInfo(f"cuda:{gpu}", reason or description, usable=reason is None))
    return found
