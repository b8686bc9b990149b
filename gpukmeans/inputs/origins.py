"""The array library and device that an input came from, so that results can be returned there.

PyTorch and JAX arrays are viewed through DLPack, as NumPy on the host and as CuPy on a GPU.
"""

import copy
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
    restore: Callable[[Any], Any]  # copies a result to the caller's library and device
    on_host: bool = True  # whether `restore` takes NumPy, rather than the backend's own arrays
    row_chunks: tuple[int, ...] | None = None  # the chunk sizes, if the input is a Dask array

    def restore_rows(self, array: Any) -> Any:
        """`restore` for a result with one value for each row. For Dask input it is a Dask array."""
        if self.row_chunks is None:
            return self.restore(array)
        import dask.array

        if is_dask_array(array):
            return copy.copy(array)  # with query planning, it has no `copy` method
        return dask.array.from_array(self.restore(array), (self.row_chunks,), name=False)


def materialize(array: Any) -> Any:
    """The array in NumPy or CuPy. A lazy one is computed."""
    if is_dask_array(array):
        array = array.compute()
        if is_cupy_array(array):  # Dask's threads have their own current streams
            array.device.synchronize()
    return array if is_cupy_array(array) else np.asarray(array)


def to_numpy(array: Any) -> np.ndarray:
    array = materialize(array)
    return array.get() if is_cupy_array(array) else array


def _numpy_copy(array: Any) -> np.ndarray:
    return np.array(to_numpy(array))


NUMPY = Origin(np.array)


def is_ml_dtype(dtype: np.dtype) -> bool:
    """Whether `ml_dtypes` adds it to NumPy, like bfloat16, float8 and int4. All fit in float32."""
    return not issubclass(dtype.type, np.number | np.bool) and np.can_cast(dtype, np.float32)


def convert_lazily(array: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Convert a 2-D array only as it is read, so that the copies stay within `memory_limit`."""
    return Derived(array, convert) if array.ndim == 2 else convert(array)


def allocating_beside(array: Any) -> AbstractContextManager[None]:
    """In the block, new CuPy arrays go to this array's GPU, if it is on one."""
    return cuda.allocating_on(array.device.id) if is_cupy_array(array) else nullcontext()


def view_array(data: Any, name: str) -> tuple[Any, Origin]:
    """View an array as NumPy, CuPy or Dask, and give its origin. Other data is left unchanged."""
    if is_cupy_array(data):
        return data, _cupy_origin(data.device)
    if is_torch_array(data):
        return _view_torch(data, name)
    if is_jax_array(data):
        return _view_jax(data)
    if is_dask_array(data):
        from gpukmeans.utils.dask_arrays import with_known_sizes

        data = with_known_sizes(data)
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
    # NumPy and CuPy cannot read bfloat16 or float8 through DLPack, so those become float32.
    upcast = tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16
    if tensor.is_cuda:
        values, _ = _view_on_gpu(tensor.float() if upcast else tensor)
        return values, Origin(partial(_as_cuda_tensor, device=device), on_host=False)
    if upcast:
        bits = tensor.cpu().view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy()
        values = convert_lazily(
            bits, lambda rows: torch.asarray(rows).view(tensor.dtype).float().numpy()
        )
    else:
        values = np.from_dlpack(tensor.cpu())

    def restore(array: Any) -> Any:
        if device.type == "mps" and array.dtype == np.float64:
            return np.array(array)  # Apple's GPUs have no float64
        return torch.from_dlpack(np.array(array)).to(device)

    return values, Origin(restore)


def _as_cuda_tensor(array: Any, device: Any) -> Any:
    """Copy a result into memory that PyTorch owns.

    If the tensor shared CuPy's memory, CuPy could reuse that on its own stream as soon as the
    tensor was freed, while PyTorch's stream might still be reading it.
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
        values, inner = _view_on_gpu(
            array.astype(np.float32) if is_ml_dtype(array.dtype) else array
        )
        gpu = values.device.id
    else:
        values, inner = np.asarray(array), NUMPY  # on one CPU, a view

    def restore(result: Any) -> Any:
        if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
            return _numpy_copy(result)  # JAX would silently cut 64 bits to 32
        if inner.on_host:
            return jax.device_put(inner.restore(result), device)
        with cuda.allocating_on(gpu):
            return jax.device_put(jax.numpy.from_dlpack(inner.restore(result)), device)

    return values, Origin(restore, inner.on_host)
