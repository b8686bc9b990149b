"""Facts about this machine's devices, for the command line."""

from typing import NamedTuple

from gpukmeans import options, placement
from gpukmeans.backends import cuda
from gpukmeans.backends.partitioned.devices import Cpu


class Device(NamedTuple):
    name: str  # a value for `device=`
    description: str
    usable: bool = True


def check_device_name(name: str) -> None:
    placement.named_device(name)


def free_bytes() -> int:
    return Cpu().free_bytes()


def devices() -> list[Device]:
    """The CPU, then each GPU. The description of an unusable one says what to do about it."""
    return [_cpu(), *_gpus()]


def _cpu() -> Device:
    from gpukmeans.backends.cpu import host

    threads = options.setting("euclidean", None, None).threads
    products = {"vnni": "VNNI", "pairs": "AVX2", "dotprod": "dotprod"}.get(host.BYTE_PRODUCTS or "")
    return Device(
        "cpu",
        f"{host.NAME or 'generic'}, {32 * host.SINGLES}-bit vectors, "
        f"{f'int8 screen through {products}' if products else 'no int8 instructions'}, "
        f"threads: {threads}",
    )


def _gpus() -> list[Device]:
    if obstacle := cuda.obstacle():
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
        obstacle = cuda.obstacle(gpu)
        found.append(Device(f"cuda:{gpu}", obstacle or description, usable=obstacle is None))
    return found
