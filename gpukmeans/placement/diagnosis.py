"""Facts about this machine's devices, for the command line."""

from typing import NamedTuple

from gpukmeans.backends import cuda
from gpukmeans.inputs import options
from gpukmeans.placement.devices import Cpu
from gpukmeans.placement.selection import named_device


class Device(NamedTuple):
    name: str  # a value for `device=`
    description: str
    usable: bool = True


def check_device_name(name: str) -> None:
    named_device(name)


def free_bytes() -> int:
    return Cpu().free_bytes()


def devices() -> list[Device]:
    """The CPU, then each GPU. The description of an unusable one says what to do about it."""
    return [_cpu(), *_gpus()]


def _cpu() -> Device:
    from gpukmeans.backends.cpu.runtime import features

    threads = options.setting("euclidean", None, None).threads
    products = {"vnni": "VNNI", "pairs": "AVX2", "dotprod": "dotprod"}.get(
        features.BYTE_PRODUCTS or ""
    )
    return Device(
        "cpu",
        f"{features.NAME or 'generic'}, {32 * features.F32_LANES}-bit vectors, "
        f"{f'int8 screen through {products}' if products else 'no int8 instructions'}, "
        f"threads: {threads}",
    )


def _gpus() -> list[Device]:
    if obstacle := cuda.unavailable_reason():
        return [Device("cuda", obstacle, usable=False)]
    from cupy.cuda import runtime

    major, minor = divmod(runtime.driverGetVersion() // 10, 100)
    found = []
    for gpu in range(runtime.getDeviceCount()):
        facts = runtime.getDeviceProperties(gpu)
        description = (
            f"{facts['name'].decode()}, compute capability {facts['major']}.{facts['minor']}, "
            f"{facts['totalGlobalMem'] / 2**30:.0f} GiB, driver for CUDA {major}.{minor}"
        )
        obstacle = cuda.unavailable_reason(gpu)
        found.append(Device(f"cuda:{gpu}", obstacle or description, usable=obstacle is None))
    return found
