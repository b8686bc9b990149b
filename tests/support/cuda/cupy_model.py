"""A stand-in for CuPy on host memory, as strict as CuPy or stricter.

Its arrays never turn into NumPy's by themselves, and never mix with them or with those of another
GPU, nor are they used while another stream may still be writing them.
Fresh memory is poisoned, and every wait for the GPU is counted. Memory is finite, and comes from
pools that keep and split their blocks. Where the real CuPy is installed, each call must also fit
the real function's signature.
"""

import gc
import inspect
import itertools
import operator
import sys
import threading
import weakref
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial, partialmethod
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np

if find_spec("cupy"):
    import cupy as real_cupy
else:
    real_cupy = None

_TYPES = """bool_ dtype finfo float16 float32 float64 floating iinfo inf int8 int16 int32 int64
    integer intp issubdtype nan newaxis pi uint8 uint16 uint32 uint64 complex64 complex128"""
_FUNCTIONS = """abs add all any arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh argmax
    argmin argsort ascontiguousarray broadcast_to ceil clip concatenate count_nonzero cumsum diff
    empty empty_like exp expand_dims eye flip floor full full_like invert isfinite isinf isnan
    left_shift log logical_and logical_not logical_or max maximum mean min minimum moveaxis nonzero
    ones ones_like power repeat reshape result_type right_shift roll round searchsorted sort sqrt
    square squeeze stack sum swapaxes take take_along_axis tile transpose unique where zeros
    zeros_like"""
_METHODS = "all any argmax argmin astype copy fill max min ravel reshape sum transpose view"
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_COMPARISONS = "lt le eq ne ge gt neg abs invert"
_SIZED_BY_VALUES = {"nonzero", "unique"}
_NEED_NO_KERNEL = """broadcast_to empty empty_like expand_dims moveaxis ravel reshape result_type
    squeeze swapaxes transpose view""".split()  # noqa: SIM905


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes (so far: {total:,} bytes).")


class CUDARuntimeError(RuntimeError):
    pass


def _no_memory():
    return CUDARuntimeError("cudaErrorMemoryAllocation: out of memory")


class Memory:
    """A block from the driver. Only its size is modelled: the values live in NumPy arrays."""

    def __init__(self, size):
        if machine.reserved + size > machine.memory:
            raise _no_memory()
        self.ptr, self.size = id(self), size
        machine.reserved += size
        machine.mallocs += 1
        weakref.finalize(self, _subtract, machine, "reserved", size)


def _subtract(owner, name, size):
    vars(owner)[name] -= size


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self.owner = ptr, size, owner


class _Allocation:
    def __init__(self, mem, offset):
        self.mem = mem


class MemoryPool:
    """Keeps its blocks, serves a request from the best fit on the same stream, and can release a
    block only when no part of it is in use.
    """

    def __init__(self, allocator=lambda size: _Allocation(Memory(size), 0)):
        self.allocator, self.blocks, self.limit = allocator, [], 0

    def malloc(self, size):
        arena = current.gpu, get_current_stream()
        fitting = [b for b in self.blocks if b.mem.size - b.used >= size and b.arena == arena]
        if not (block := min(fitting, key=lambda b: b.mem.size - b.used, default=None)):
            block = SimpleNamespace(mem=self._grow(size), used=0, arena=arena)
            self.blocks.append(block)
        block.used += size
        piece = UnownedMemory(block.mem.ptr, size, block, current.gpu)
        weakref.finalize(piece, _subtract, block, "used", size)
        return _Allocation(piece, 0)

    def _grow(self, size):
        for prepare in (lambda: None, self.free_all_blocks, gc.collect, self.free_all_blocks):
            prepare()
            if not self.limit or self.total_bytes() + size <= self.limit:
                with suppress(CUDARuntimeError):
                    return self.allocator(size).mem
        raise OutOfMemoryError(size, self.total_bytes(), self.limit)

    def free_all_blocks(self):
        self.blocks = [block for block in self.blocks if block.used]

    def total_bytes(self):
        return sum(block.mem.size for block in self.blocks)

    def used_bytes(self):
        return sum(block.used for block in self.blocks)

    def free_bytes(self):
        return self.total_bytes() - self.used_bytes()

    def get_limit(self):
        return self.limit

    def set_limit(self, size):
        self.limit = size


@dataclass
class Machine:
    """The state of the emulated GPUs. Tests may change it."""

    count: int = 2
    capability: int = 90
    processors: int = 2
    shared_bytes: int = 227 * 1024
    memory: int = 1 << 33
    sum_bits: int = 24  # that tensor cores keep
    used: int = 0  # by arrays
    reserved: int = 0  # from the driver, for arrays and by pools
    mallocs: int = 0
    pinnable: int = 1 << 33
    pool: MemoryPool = field(default_factory=MemoryPool)
    early_frees: int = 0  # of arrays that a stream other than their own may still be reading
    products: int = 0  # on tensor cores
    waits: int = 0
    covered_waits: int = 0  # waits during which the GPU has later work queued
    calls: int = 0  # of CuPy's own kernels
    pinned: list = field(default_factory=list)  # the size of each pinned buffer
    launches: list = field(default_factory=list)  # (kernel, gpu, stream)


machine = Machine()


class _Current(threading.local):
    gpu, allocator = 0, None

    def __init__(self):
        self.outer_gpus, self.streams = [], {}


current = _Current()


def get_allocator():
    return current.allocator or machine.pool.malloc


@contextmanager
def using_allocator(allocator):
    outer, current.allocator = current.allocator, allocator
    try:
        yield
    finally:
        current.allocator = outer


@dataclass(frozen=True)
class Device:
    id: int | None = None

    def __post_init__(self):
        chosen = current.gpu if self.id is None else getattr(self.id, "id", self.id)
        object.__setattr__(self, "id", chosen)

    def __enter__(self):
        current.outer_gpus.append(current.gpu)
        current.gpu = self.id
        return self

    def __exit__(self, *_):
        current.gpu = current.outer_gpus.pop()

    def synchronize(self):
        machine.waits += 1
        _device_finished[self.id] = next(_clock)

    @property
    def compute_capability(self):
        return str(machine.capability)

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": machine.processors,
            "MaxSharedMemoryPerBlockOptin": machine.shared_bytes,
            "SingleToDoublePrecisionPerfRatio": 2,
        }


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.non_blocking, self.finished = id(self), non_blocking, {}
        self.awaited = {}  # for each other stream, the time up to which this one has waited for it
        self.copies = []  # to the host, which arrive only when an event after them is awaited

    def wait_for(self, other):
        """What an event does."""
        self.awaited[other] = next(_clock)

    def __enter__(self):
        current.streams.setdefault(current.gpu, []).append(self)
        return self

    def __exit__(self, *_):
        current.streams[current.gpu].pop()

    def synchronize(self):
        machine.waits += 1
        self.finished[current.gpu] = next(_clock)


Stream.null = Stream()


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.copies = None

    def record(self):
        stream = get_current_stream()
        self.copies, stream.copies, self.launches = stream.copies, [], len(machine.launches)

    def synchronize(self):
        if self.copies is not None:
            machine.waits += 1
            machine.covered_waits += len(machine.launches) > self.launches
            for target, values in self.copies:
                target[...] = values
        self.copies = None


def get_current_stream():
    return (current.streams.get(current.gpu) or [Stream.null])[-1]


_clock = itertools.count(1)
_writes = {}  # for each allocation: the GPU, the stream and the time of its last write
_foreign_reads = {}  # for each allocation: the stream and time of another library's last read
_device_finished = {}


def _allocation(held):
    return id(held if held.base is None else held.base)


def note_write(held, stream=None):
    _writes[_allocation(held)] = current.gpu, stream or get_current_stream(), next(_clock)


def _comes_after(stream, gpu, other, time):
    """Whether a stream's next work on the current GPU follows what another was given by then."""
    by_default = Stream.null in (stream, other) and not (stream.non_blocking or other.non_blocking)
    finished = max(other.finished.get(gpu, 0), _device_finished.get(gpu, 0))
    is_queued_after = stream is other or by_default or time <= stream.awaited.get(other, 0)
    return time <= finished or (gpu == current.gpu and is_queued_after)


def check_order(held, stream=None):
    """Returns whether the stream, by default the current one, last wrote the array."""
    gpu, writer, time = _writes.get(_allocation(held), (None, Stream.null, 0))
    reader = stream or get_current_stream()
    if not _comes_after(reader, gpu, writer, time):
        raise RuntimeError("an array is used while another stream may still be writing it")
    return (gpu, writer) == (current.gpu, reader)


def note_foreign_read(held, stream):
    check_order(held, stream)
    _foreign_reads[_allocation(held)] = stream, next(_clock)


class MemoryPointer:
    def __init__(self, array):
        self.ptr, self.size, self.array = array.held.ctypes.data, array.nbytes, array


class ndarray:
    __hash__ = None
    __array_priority__ = 100

    def __init__(self, held, device):
        self.held, self.device = held, device

    data = property(MemoryPointer)
    _c_contiguous = property(lambda self: self.flags.c_contiguous)
    T = property(lambda self: ndarray(self.held.T, self.device))

    def __len__(self):
        return len(self.held)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __repr__(self):
        return f"cupy_model({self.held!r})"

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return _call(getattr(ufunc, method), *arguments, **options)

    def __array_function__(self, function, _, arguments, options):
        return getattr(cupy, function.__name__)(*arguments, **options)

    def __dlpack__(self, stream):
        stream.wait_for(get_current_stream())
        return self

    def get(self, out=None, blocking=True):
        with self.device:
            check_order(self.held)
            if not blocking:
                assert (out.dtype, out.shape) == (self.dtype, self.shape)
                out.view(np.uint8).fill(0xFF)
                get_current_stream().copies.append((out, self.held.copy()))
                return out
            get_current_stream().synchronize()
        return np.array(self.held, order="C")

    def set(self, values, stream=None):
        assert (values.dtype, values.shape) == (self.dtype, self.shape) and self.flags.c_contiguous
        self.held[...] = values
        note_write(self.held, stream)

    def __getitem__(self, index):
        index = _index(index)
        with self.device:
            return _adopted(self.held[index])

    def __setitem__(self, index, values):
        _held(self)[_index(index)] = _held(values)
        note_write(self.held)
        machine.calls += 1


def _method(self, name, *arguments, **options):
    result = _call(getattr(np.ndarray, name), self, *arguments, **options)
    if name == "astype" and {self.dtype.char, result.dtype.char} == {"f", "d"}:
        # CuPy compiles its kernels to flush float32's subnormals.
        result.held[np.abs(result.held) < np.finfo(np.float32).tiny] = 0
    return result


for _name in ("shape", "dtype", "size", "ndim", "nbytes", "itemsize", "flags", "strides"):
    setattr(ndarray, _name, property(operator.attrgetter(f"held.{_name}")))
for _name in ("__bool__", "__int__", "__float__", "item", "tolist"):
    setattr(ndarray, _name, lambda self, name=_name: getattr(self.get(), name)())
for _name in (
    *_METHODS.split(),
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")),
    *(f"__{name}__" for name in _COMPARISONS.split()),
):
    setattr(ndarray, _name, partialmethod(_method, _name))


def _index(index):
    parts = [
        part.held if isinstance(part, ndarray) else part
        for part in (index if isinstance(index, tuple) else (index,))
    ]
    machine.waits += any(getattr(part, "dtype", None) == np.bool_ for part in parts)
    machine.calls += any(isinstance(part, np.ndarray) for part in parts)
    return (*parts, ...) if all(part is not ... for part in parts) else tuple(parts)


def _held(value):
    if isinstance(value, ndarray):
        if value.device.id != current.gpu:
            raise ValueError(f"an array of GPU {value.device.id} is used on GPU {current.gpu}")
        check_order(value.held)
        return value.held
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(map(_held, value)) if type(value) in (list, tuple) else value


_allocations = {}


def _release(owner, key, size, gpu, stream):
    owner.used -= size
    del _allocations[key]
    _writes.pop(key, None)
    if read := _foreign_reads.pop(key, None):
        owner.early_frees += not _comes_after(stream, gpu, *read)


def _adopted(result):
    if isinstance(result, tuple | list):
        return tuple(map(_adopted, result))
    if not isinstance(result, np.ndarray | np.generic):
        return result
    result = np.asarray(result)
    if result.base is None and id(result) not in _allocations:
        _allocations[id(result)] = get_allocator()(result.nbytes)
        machine.used += result.nbytes
        note_write(result)
        arena = current.gpu, get_current_stream()
        weakref.finalize(result, _release, machine, id(result), result.nbytes, *arena)
    return ndarray(result, Device())


def _call(function, *arguments, **options):
    with np.errstate(all="ignore"):
        result = function(*_held(arguments), **{k: _held(v) for k, v in options.items()})
    is_unchanged = arguments and result is getattr(arguments[0], "held", ...)
    name = getattr(function, "__name__", "")
    machine.calls += name.startswith("__i") if is_unchanged else name not in _NEED_NO_KERNEL
    return arguments[0] if is_unchanged else _adopted(result)


@cache
def _check_signature(name, positional, keywords):
    if real_cupy is not None and inspect.isfunction(function := getattr(real_cupy, name)):
        inspect.signature(function).bind(*range(positional), **dict.fromkeys(keywords))


def _function(name):
    def function(*arguments, **options):
        _check_signature(name, len(arguments), tuple(options))
        machine.waits += name in _SIZED_BY_VALUES
        result = _call(getattr(np, name), *arguments, **options)
        if name.startswith("empty"):
            result.held.reshape(-1, order="A").view(np.uint8).fill(0xFF)
        return result

    function.__name__ = name
    return function


def array(values, dtype=None, copy=True, order="K", blocking=False):
    if isinstance(values, ndarray):
        check_order(values.held)
        copy = True if values.device.id != current.gpu else (copy or None)
        return _adopted(np.array(values.held, dtype, copy=copy, order=order))
    values = np.array(values, dtype, order=order)
    result = _adopted(values.astype(values.dtype.newbyteorder("="), copy=False))
    if blocking:
        get_current_stream().synchronize()
    return result


def asarray(values, dtype=None, order="K", *, blocking=False):
    return array(values, dtype, None, order, blocking)


def from_dlpack(source):
    return source.__dlpack__(stream=get_current_stream())


ndarray.copy = lambda self: array(self, order="C")  # onto the current GPU


class _Generator:
    def __init__(self, seed):
        generator = np.random.default_rng(seed)
        self.integers = partial(_call, generator.integers)
        self.standard_normal = partial(_call, generator.standard_normal)


def _alloc_pinned_memory(size):
    if size > machine.pinnable:
        raise _no_memory()
    machine.pinned.append(size)
    return bytearray(size)


cupy = ModuleType("cupy")
cupy.__spec__ = sys.modules[__name__].__spec__
cupy.__version__ = "14"
vars(cupy).update({name: getattr(np, name) for name in _TYPES.split()})
vars(cupy).update({name: _function(name) for name in _FUNCTIONS.split()})
vars(cupy).update(
    ndarray=ndarray, array=array, asarray=asarray, asnumpy=ndarray.get, from_dlpack=from_dlpack
)
cupy.random = SimpleNamespace(default_rng=_Generator)
cupy.get_default_memory_pool = lambda: machine.pool
cupy.cuda = SimpleNamespace(
    Memory=Memory,
    MemoryPointer=_Allocation,
    MemoryPool=MemoryPool,
    UnownedMemory=UnownedMemory,
    get_allocator=get_allocator,
    using_allocator=using_allocator,
    Device=Device,
    Event=Event,
    Stream=Stream,
    get_current_stream=get_current_stream,
    alloc_pinned_memory=_alloc_pinned_memory,
    memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=SimpleNamespace(
        deviceSynchronize=lambda: Device().synchronize(),
        getDevice=lambda: current.gpu,
        setDevice=lambda gpu: setattr(current, "gpu", gpu),
        driverGetVersion=lambda: 13000,
        getDeviceProperties=lambda gpu: {"name": b"the executor"},
        getDeviceCount=lambda: machine.count,
        memGetInfo=lambda: (machine.memory - machine.reserved, machine.memory),
    ),
)


def _array_api_namespace():
    """The real array-api-compat, over this model."""
    name, unused = "array_api_compat.cupy", ModuleType("unused")
    stand_ins = {"cupy": cupy, "cupy.cuda.device": SimpleNamespace(Device=Device)}
    stand_ins |= {f"{name}.linalg": unused, f"{name}.fft": unused}
    package = import_module("array_api_compat")
    with mock.patch.dict(sys.modules, stand_ins), mock.patch.dict(vars(package)):
        for module in (name, f"{name}._aliases", f"{name}._info", f"{name}._typing"):
            sys.modules.pop(module, None)
        namespace = import_module(name)
    namespace.linalg = SimpleNamespace(vector_norm=partial(_call, np.linalg.vector_norm))
    return namespace


MODULES = {"cupy": cupy, "array_api_compat.cupy": _array_api_namespace()}
