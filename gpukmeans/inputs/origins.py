"""Where an input came from, so that results can go back there.

PyTorch and JAX arrays are viewed through DLPack, as NumPy on the host and as CuPy on a GPU.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array, is_dask_array, is_jax_array, is_torch_array

from gpukmeans.backends import cuda
from gpukmeans.errors import DeviceError
from gpukmeans.inputs.derived import Derived


@dataclass(frozen=True)
class Origin:
    restore: Callable[[Any], Any]  # a copy of a result, in the caller's library and on its device
    on_host: bool = True  # whether `restore` wants NumPy, rather than the backend's own arrays
    row_chunks: tuple[int, ...] | None = None  # those of a Dask array

    def restore_rows(self, array: Any) -> Any:
        """`restore`, for a result with one value a row. For Dask it is a Dask array."""
        if self.row_chunks is None:
            return self.restore(array)
        import dask.array

        if is_dask_array(array):
            return array.copy()
        return dask.array.from_array(self.restore(array), (self.row_chunks,), name=False)


def to_numpy(array: Any) -> np.ndarray:
    if is_dask_array(array):
        array = array.compute()
        if is_cupy_array(array):  # Dask's threads have their own current streams
            array.device.synchronize()
    return array.get() if is_cupy_array(array) else np.asarray(array)


def _numpy_copy(array: Any) -> np.ndarray:
    return np.array(to_numpy(array))


NUMPY = Origin(np.array)


def is_exotic(dtype: np.dtype) -> bool:
    """bfloat16, float8, int4: types that `ml_dtypes` adds to NumPy, and that float32 holds."""
    return not issubclass(dtype.type, np.number | np.bool) and np.can_cast(dtype, np.float32)


def converted(array: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> Any:
    """A table is converted only as it is read, so that `memory_limit` covers the copy."""
    return Derived(array, convert) if array.ndim == 2 else convert(array)


def beside(array: Any) -> AbstractContextManager[None]:
    """New CuPy arrays go to this array's GPU, if it is on one."""
    return cuda.allocating_on(array.device.id) if is_cupy_array(array) else nullcontext()


def viewed(data: Any, name: str) -> tuple[Any, Origin]:
    """Another library's array as NumPy, CuPy or Dask, and the way back. Others are unchanged."""
    if is_cupy_array(data):
        return data, _cupy_origin(data.device)
    if is_torch_array(data):
        return _view_torch(data, name)
    if is_jax_array(data):
        return _view_jax(data)
    if is_dask_array(data):
        # Counting the rows changes the array that it is called on.
        data = data.copy().compute_chunk_sizes() if np.isnan(data.size) else data
        return data, Origin(_numpy_copy, on_host=False, row_chunks=data.chunks[0])
    return data, NUMPY


def _cupy_origin(device: Any) -> Origin:
    import cupy

    def restore(array: Any) -> Any:
        with device:
            if is_cupy_array(array) and array.device.id != device.id:
                return cuda.send(array, device.id)
            return cupy.array(array)

    return Origin(restore, on_host=False)


def _view_on_gpu(array: Any) -> tuple[Any, Origin]:
    try:
        import cupy
    except ImportError:
        raise DeviceError(
            "the array is on a GPU, and CuPy is missing: install the cuda12 or cuda13 extra, "
            "or move the array to the CPU"
        ) from None
    with cupy.cuda.Device(array.__dlpack_device__()[1]) as device:
        return cupy.from_dlpack(array), _cupy_origin(device)


def _view_torch(tensor: Any, name: str) -> tuple[Any, Origin]:
    import torch

    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is a sparse tensor; pass a dense one, or a SciPy sparse matrix")
    tensor, device = tensor.detach().resolve_conj().resolve_neg(), tensor.device
    # DLPack's readers lack bfloat16 and float8. float32 holds them.
    widens = tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16
    if tensor.is_cuda:
        values, _ = _view_on_gpu(tensor.float() if widens else tensor)
        return values, Origin(partial(_as_cuda_tensor, device=device), on_host=False)
    if widens:
        bits = tensor.cpu().view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy()
        values = converted(
            bits, lambda rows: torch.asarray(rows).view(tensor.dtype).float().numpy()
        )
    else:
        values = np.from_dlpack(tensor.cpu())

    def restore(array: Any) -> Any:
        if device.type == "mps" and array.dtype == np.float64:
            return np.array(array)
        return torch.from_dlpack(np.array(array)).to(device)

    return values, Origin(restore)


def _as_cuda_tensor(array: Any, device: Any) -> Any:
    """A copy in PyTorch's own memory. A block of CuPy's would be reused on CuPy's stream as soon as
    the tensor died, while PyTorch's stream might still be reading it.
    """
    import cupy
    import torch

    with cuda.allocating_on(device.index):
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=device)
        target = cupy.from_dlpack(tensor)  # CuPy's stream waits for PyTorch's
        target[...] = cuda.send(array, device.index)
        torch.from_dlpack(target)  # and PyTorch's stream waits for the copy
    return tensor


def _view_jax(array: Any) -> tuple[Any, Origin]:
    import jax

    device, *others = sorted(array.devices(), key=lambda device: device.id)
    if device.platform == "gpu" and not others:
        values, inner = _view_on_gpu(array.astype(np.float32) if is_exotic(array.dtype) else array)
        gpu = values.device.id
    else:
        values, inner = np.asarray(array), NUMPY  # on one CPU, a view

    def restore(result: Any) -> Any:
        if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
            return _numpy_copy(result)  # JAX would narrow 64 bits without a word
        if inner.on_host:
            return jax.device_put(inner.restore(result), device)
        with cuda.allocating_on(gpu):
            return jax.device_put(jax.numpy.from_dlpack(inner.restore(result)), device)

    return values, Origin(restore, inner.on_host)
