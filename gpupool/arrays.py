"""The kinds of array that users bring, and moving them between the host and the GPU."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import backend, dtypes
from gpupool.cuda import device
from gpupool.operation import Spec
from gpupool.views import Array


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for an optional library: if it was never imported, nothing can be of its types."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dask(array: object) -> bool:
    return _is_instance(array, "dask.array", "Array")


def is_masked(array: Any) -> bool:
    return _is_instance(array._meta if is_dask(array) else array, "numpy.ma", "MaskedArray")


def on_device(array: object) -> bool:
    """For an accepted array."""
    return device.array_type is not None and isinstance(array, device.array_type)


def accept(value: Any, name: str) -> Array:
    """`value` as a NumPy, masked, CuPy or Dask array, with no copy unless it is no array yet."""
    if type(value) is np.ndarray:
        return value
    if _is_instance(value, "torch", "Tensor"):
        raise TypeError(
            f"{name} is a PyTorch tensor; call the function of the same name in gpupool.torch, "
            "which keeps autograd and PyTorch's stream"
        )
    if is_dask(value) or is_masked(value):
        return value
    if getattr(getattr(value, "mask", None), "shape", None) is not None:
        raise TypeError(
            f"{name} is a {type(value).__name__} with a mask, which would be lost; pass "
            f'numpy.ma.masked_array(data, mask), or set those cells to NaN and pass nan_policy="omit" or "interpolate"'
        )
    if isinstance(value, (list, tuple)) and _holds_masks(value):
        return np.ma.stack([accept(item, name) for item in value])
    if not isinstance(value, np.ndarray) and device.is_array(value):
        return device.adopt(value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


def _holds_masks(items: list[Any] | tuple[Any, ...]) -> bool:
    """NumPy drops the masks of arrays inside a list."""
    if all(issubclass(kind, (int, float, np.generic)) for kind in set(map(type, items))):
        return False
    return any(_holds_masks(item) if isinstance(item, (list, tuple)) else hasattr(item, "mask") for item in items)


def accept_parameter(value: Any, name: str) -> Array | None:
    """A weight, a bias or a gradient, in memory."""
    if value is None:
        return None
    array = accept(value, name)
    if is_masked(array):
        raise TypeError(f"{name} cannot be masked; say what its masked cells hold, as with {name}.filled(0)")
    return _computed(array)


def _computed(array: Array) -> Array:
    return accept(array.compute(), "a chunk") if is_dask(array) else array


def spec(array: Array | None, name: str) -> Spec | None:
    if array is None:
        return None
    if not all(isinstance(extent, (int, np.integer)) for extent in array.shape):
        raise ValueError(f"{name} has unknown sizes {array.shape}; call {name}.compute_chunk_sizes() first")
    return Spec(tuple(map(int, array.shape)), dtypes.checked(array.dtype, name), is_masked(array))


def to_host(array: Array | None) -> Any:
    return device.download(array) if on_device(array) else array


def to_device(array: Array | None, device_id: int, name: str) -> Any:
    """A host array is copied to the device. An array on another device is a mistake that a copy would hide."""
    if array is None:
        return None
    if not on_device(array):
        with device.selected(device_id):
            return device.upload(array)
    if array.data.device_id != device_id:
        raise ValueError(f"{name} is on GPU {array.data.device_id}, but input is on GPU {device_id}")
    return array


def asarray(x: Any) -> Array:
    """`x` on the GPU if one is usable, else as a NumPy array. Under the "numpy" backend it is always NumPy's.

    >>> gp.asnumpy(gp.asarray([[1, 2], [3, 4]])).tolist()
    [[1, 2], [3, 4]]
    """
    array = accept(x, "x")
    if is_masked(array):
        raise TypeError(
            "a GPU array has no mask; pass the masked array to the operation as it is, "
            'or use x.filled(numpy.nan) with nan_policy="omit" or "interpolate"'
        )
    dtypes.checked(array.dtype, "x")
    array = _computed(array)
    name = backend.get_backend()
    if name == "cuda":
        device.require_usable()
    if name == "numpy" or device.unusable_reason():
        return to_host(array)
    return array if on_device(array) else device.upload(array)


def asnumpy(x: Any) -> NDArray[Any]:
    """`x` as a NumPy array on the host. A masked array keeps its mask, and a Dask array is computed.

    >>> gp.asnumpy(gp.max_pool1d(gp.asarray([1, 5, 2, 3]), 2)).tolist()
    [5, 3]
    """
    host: NDArray[Any] = to_host(_computed(accept(x, "x")))
    return host
