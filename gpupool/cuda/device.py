"""The only module that touches CuPy: allocate, copy, launch, describe the GPU."""

import functools
import importlib
import math
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpupool import dtypes
from gpupool.cuda.plan.gpu import Gpu
from gpupool.errors import BackendError
from gpupool.views import WIDEST_ACCESS, Order, Shape, View, inverse, memory_order

DeviceArray: TypeAlias = Any
Kernel: TypeAlias = Callable[..., None]
# Makes something new on the current device, and gives it with its address.
Maker: TypeAlias = Callable[[], tuple[Any, int]]
# All that a plan depends on: (shape, strides in bytes, dtype, address modulo 16, device), or None for no array.
Signature: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], dtypes.DType, int, int] | None

INSTALL = 'install gpupool with the extra that matches your driver: pip install ".[cuda13]" or ".[cuda12]"'
LANES = 8  # the streams of a device that carry slabs of host arrays, for all threads together
_OLDEST_CAPABILITY = 75
_DEFAULT_SHARED_BYTES = 48 * 1024
_DLPACK_CUDA = (2, 13)  # device and managed memory

# cupy.ndarray, once CuPy is loaded. Until then no call can have been given one that it has seen before.
array_type: type | None = None
_forked_after_start = False


def _import_cupy() -> Any:
    return importlib.import_module("cupy")


@functools.cache
def cupy() -> Any:
    global array_type
    try:
        module = _import_cupy()
    except Exception as error:  # a broken installation raises more than ImportError
        raise BackendError(f"CuPy cannot be imported ({error}); {INSTALL}") from error
    array_type = module.ndarray
    return module


@functools.cache
def unusable_reason() -> str | None:
    """What stops the CUDA backend from running, or None."""
    if _forked_after_start:
        return 'this process was forked after CUDA had started; use the "spawn" start method'
    try:
        module = cupy()
    except BackendError as error:
        return str(error)
    try:
        gpu = describe(module.cuda.runtime.getDevice())
    except Exception as error:
        return f"no CUDA GPU answers ({error}); install an NVIDIA driver, and check that nvidia-smi lists the GPU"
    if gpu.capability < _OLDEST_CAPABILITY:
        return f"{gpu.name} is {gpu.target}, but the kernels need sm_{_OLDEST_CAPABILITY} or later"
    try:
        importlib.import_module("gpupool.cuda.compiler").nvrtc_version()
    except Exception as error:
        return f"NVRTC cannot be loaded ({error}); {INSTALL}"
    return None


def require_usable() -> None:
    if reason := unusable_reason():
        raise BackendError(f"the CUDA backend cannot run: {reason}")


@functools.cache
def describe(device_id: int) -> Gpu:
    properties = cupy().cuda.runtime.getDeviceProperties(device_id)
    return Gpu(
        name=properties["name"].decode(),
        capability=10 * properties["major"] + properties["minor"],
        multiprocessors=properties["multiProcessorCount"],
        shared_bytes=properties["sharedMemPerBlockOptin"],
        resident_threads=properties["maxThreadsPerMultiProcessor"],
    )


def forget() -> None:
    global array_type
    array_type = None
    for cached in (cupy, unusable_reason, describe, _idle_streams, foreign_stream):
        cached.cache_clear()


def _note_fork() -> None:
    """CUDA does not survive a fork, so "auto" must not choose it in a forked worker because its parent could."""
    global _forked_after_start
    _forked_after_start = _forked_after_start or describe.cache_info().currsize > 0
    unusable_reason.cache_clear()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_note_fork)


def current() -> int:
    return int(cupy().cuda.runtime.getDevice())


def selected(device_id: int) -> AbstractContextManager[Any]:
    """Makes a device current for a while: launches and allocations go to the current one, not to an array's."""
    return cupy().cuda.Device(device_id)  # type: ignore[no-any-return]


@functools.lru_cache(256)
def foreign_stream(handle: int) -> AbstractContextManager[Any]:
    """Makes another library's stream current for a while, on the current device."""
    streams = cupy().cuda.Stream
    stream = streams.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle))) if handle else streams.null
    return stream  # type: ignore[no-any-return]


def current_stream() -> Any:
    return cupy().cuda.get_current_stream()


@functools.cache
def _idle_streams(device_id: int) -> queue.LifoQueue[Any]:
    """They are kept, since CuPy's pool hands freed memory on only within a stream."""
    idle: queue.LifoQueue[Any] = queue.LifoQueue()
    for _ in range(LANES):
        idle.put(cupy().cuda.Stream(non_blocking=True))
    return idle


@contextmanager
def lane(device_id: int) -> Iterator[Any]:
    """Waits for one of a device's LANES streams, and makes it current for a while.

    The device stays current: to go back to device 0, as a new thread would, starts a context there.
    """
    cupy().cuda.Device(device_id).use()
    idle = _idle_streams(device_id)
    stream = idle.get()
    try:
        with stream:
            yield stream
    finally:
        idle.put(stream)


def out_of_memory_error() -> type[MemoryError]:
    return cupy().cuda.memory.OutOfMemoryError  # type: ignore[no-any-return]


def is_array(value: object) -> bool:
    """Whether `value` is an array on a GPU, of any library."""
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(value, "__cuda_array_interface__")


def adopt(value: Any) -> DeviceArray:
    """Any library's CUDA array as CuPy's, with no copy."""
    module = cupy()
    if isinstance(value, module.ndarray):
        return value
    return module.from_dlpack(value) if hasattr(value, "__dlpack__") else module.asarray(value)


def identify(arrays: Sequence[DeviceArray | None]) -> tuple[list[int], tuple[Signature, ...]]:
    """The arrays' addresses and signatures. Every call on device arrays passes through here."""
    addresses: list[int] = []
    signatures: list[Signature] = []
    for array in arrays:
        if array is None:
            addresses.append(0)
            signatures.append(None)
        else:
            data = array.data
            address = data.ptr
            addresses.append(address)
            signatures.append((array.shape, array.strides, array.dtype, address % WIDEST_ACCESS, data.device_id))
    return addresses, tuple(signatures)


def array_maker(view: View) -> Maker:
    """Of arrays that lie as a dense view does."""
    order = memory_order(view)
    empty, shape, dtype = cupy().ndarray, view.transpose(order).shape, view.dtype
    axes = None if order == tuple(range(view.ndim)) else inverse(order)

    def make() -> tuple[DeviceArray, int]:
        array = empty(shape, dtype)
        return array if axes is None else array.transpose(axes), array.data.ptr

    return make


def scratch_maker(size: int) -> Maker:
    allocate = cupy().cuda.alloc

    def make() -> tuple[Any, int]:
        memory = allocate(size)
        return memory, memory.ptr

    return make


def upload(array: NDArray[Any]) -> DeviceArray:
    """A dense copy on the current device, in the same memory order and in native byte order."""
    order = memory_order(array)
    dense = np.require(array.transpose(order), dtypes.native(array.dtype), ("C", "A"))
    copy = upload_pinned(dense).transpose(inverse(order))
    current_stream().synchronize()  # the caller is free to change or drop the array
    return copy


def download(array: DeviceArray) -> NDArray[Any]:
    """A dense copy on the host, in the same memory order."""
    order = memory_order(array)
    with selected(array.data.device_id):
        return array.transpose(order).get().transpose(inverse(order))  # type: ignore[no-any-return]


def empty_pinned(shape: Shape, dtype: dtypes.DType, order: Order) -> NDArray[Any]:
    """A dense host array in page-locked memory, which goes back to CuPy's pool when the array is dropped."""
    memory = cupy().cuda.alloc_pinned_memory(math.prod(shape) * dtype.itemsize)
    return np.ndarray([shape[axis] for axis in order], dtype, memory).transpose(inverse(order))


def upload_pinned(array: NDArray[Any]) -> DeviceArray:
    """Starts the copy of a dense array, which must be kept until the current stream has done it."""
    order = memory_order(array)
    dense = array.transpose(order)
    copy = cupy().empty(dense.shape, dense.dtype)
    copy.set(dense, current_stream())
    return copy.transpose(inverse(order))


def download_pinned(array: DeviceArray) -> NDArray[Any]:
    """As `download`, from the current device into pinned memory."""
    order = memory_order(array)
    copy = empty_pinned(array.shape, array.dtype, order)
    array.transpose(order).get(current_stream(), out=copy.transpose(order))
    return copy


def overwrite(target: DeviceArray, source: NDArray[Any]) -> None:
    with selected(target.data.device_id):
        target[...] = upload(source)


def load_kernel(cubin: Path, entry: str, shared_bytes: int) -> Kernel:
    """A RawKernel for the current device, which keeps its own limit on shared memory."""
    kernel = cupy().RawModule(path=str(cubin)).get_function(entry)
    if shared_bytes > _DEFAULT_SHARED_BYTES // 2 and shared_bytes > kernel.max_dynamic_shared_size_bytes:
        kernel.max_dynamic_shared_size_bytes = shared_bytes
    return kernel  # type: ignore[no-any-return]
