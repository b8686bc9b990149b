"""A stand-in for PyTorch's CUDA tensors, on the emulated GPUs. Its current stream is its own."""

from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.support.cuda import cupy_model

_streams = [cupy_model.Stream.null]


@contextmanager
def _stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


class Tensor:
    layout, is_cuda = "strided", True

    def __init__(self, array):
        self.array, self.dtype, self.itemsize = array, array.dtype, array.itemsize
        self.device = SimpleNamespace(type="cuda", index=array.device.id)

    def detach(self, *_):
        return self

    resolve_conj = resolve_neg = to = detach

    def is_floating_point(self):
        return self.dtype.kind == "f"

    def __dlpack_device__(self):
        return 2, self.device.index

    def __dlpack__(self, stream):
        stream.wait_for(_streams[-1])
        return self.array

    def clone(self):
        cupy_model.note_foreign_read(self.array.held, _streams[-1])
        return asarray(self.array.held, self.device)

    def tolist(self):
        cupy_model.check_order(self.array.held, _streams[-1])
        _streams[-1].synchronize()
        return self.array.held.tolist()


def asarray(values, device):
    """In PyTorch's own memory, which is safe to reuse on its own stream."""
    device = cupy_model.Device(getattr(device, "index", None) if device != "cuda" else None)
    with device, _streams[-1], cupy_model.using_allocator(cupy_model.Memory):
        return Tensor(cupy_model.array(values))


torch = ModuleType("torch")
vars(torch).update(
    {name: np.dtype(name) for name in ("int32", "int64", "float16", "float32", "float64")},
    Tensor=Tensor,
    strided=Tensor.layout,
    asarray=asarray,
    empty=lambda shape, dtype, device: asarray(np.full(shape, -1, dtype), device),
    from_dlpack=lambda array: Tensor(array.__dlpack__(stream=_streams[-1])),
    cuda=SimpleNamespace(stream=_stream, Stream=lambda: cupy_model.Stream(non_blocking=True)),
)
