"""A plan with its kernels loaded, and the bounded caches that make a repeated call one look-up."""

import functools
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpupool.cuda import device, tensor_maps
from gpupool.cuda.device import DeviceArray, Signature
from gpupool.cuda.plan.launch import Launch
from gpupool.cuda.plan.planner import Plan, plan_task
from gpupool.dtypes import DType
from gpupool.engine import Task
from gpupool.views import Order, Shape, View, inverse, memory_order

CACHED_CALLS = 4096


class _Bound(NamedTuple):
    """A launch that lacks only its buffers' addresses."""

    kernel: device.Kernel
    grid: tuple[int, ...]
    block: tuple[int]
    pointers: tuple[tuple[int, int], ...]  # (buffer, offset in bytes)
    sizes: np.void
    shared_bytes: int


class _Allocation(NamedTuple):
    """A result, as a dense array and the transposition that gives it its own axes."""

    position: int
    shape: Shape
    dtype: DType
    axes: Order | None


class Executable:
    """Runs a plan. Its buffers are the task's arrays, then the new results, then the scratch, then a null pointer."""

    def __init__(self, plan: Plan, signatures: Sequence[Signature], device_id: int) -> None:
        self.plan = plan
        self.device_id = device_id
        self._allocations = [_allocation(position, view) for position, view in plan.new_results]
        self._stretches = {buffer: _stretch(*given[:3]) for buffer, given in enumerate(signatures) if given}
        self._launches = _load(plan.launches, device_id)
        self._empty = device.cupy().ndarray
        self._allocate = device.cupy().cuda.alloc
        self._current_device = device.cupy().cuda.runtime.getDevice

    def __call__(self, addresses: list[int]) -> list[DeviceArray | None]:
        """The task's results, with None for those that are not new. Appends to `addresses`."""
        if self._current_device() != self.device_id:
            with device.selected(self.device_id):
                return self(addresses)
        results: list[DeviceArray | None] = [None] * len(self.plan.results)
        for position, shape, dtype, axes in self._allocations:
            array = self._empty(shape, dtype)
            addresses.append(array.data.ptr)
            results[position] = array if axes is None else array.transpose(axes)
        if self.plan.scratch_bytes:
            # The pool hands this memory on only to later work of the same stream, so it may be freed on return.
            scratch = self._allocate(self.plan.scratch_bytes)
            addresses.append(scratch.ptr)
        self.launch(addresses)
        return results

    def is_apart(self, buffer: int, addresses: list[int]) -> bool:
        """Whether one of the task's arrays lies wholly outside the stretch of memory that each other one covers."""
        low, high = (addresses[buffer] + end for end in self._stretches[buffer])
        return all(
            addresses[other] + last <= low or addresses[other] + first >= high
            for other, (first, last) in self._stretches.items()
            if other != buffer
        )

    def launch_on(self, stream: int, addresses: list[int]) -> None:
        """Launches on another library's stream."""
        if self._current_device() != self.device_id:
            with device.selected(self.device_id):
                return self.launch_on(stream, addresses)
        with device.foreign_stream(stream):
            return self.launch(addresses)

    def launch(self, addresses: list[int]) -> None:
        """Launches on the current device and stream, for a caller that has allocated the buffers itself."""
        addresses.append(0)
        for kernel, grid, block, pointers, sizes, shared_bytes in self._launches:
            arguments: list[Any] = [addresses[buffer] + offset for buffer, offset in pointers]
            kernel(grid, block, (*arguments, sizes), shared_mem=shared_bytes)


def _stretch(shape: Shape, strides: tuple[int, ...], dtype: DType) -> tuple[int, int]:
    """The bytes that an array covers, from its address."""
    ends = [max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + dtype.itemsize


def _allocation(position: int, view: View) -> _Allocation:
    order = memory_order(view)
    axes = None if order == tuple(range(view.ndim)) else inverse(order)
    return _Allocation(position, view.transpose(order).shape, view.dtype, axes)


def _kernel(cubin: Path, launch: Launch, device_id: int) -> device.Kernel:
    kernel = device.load_kernel(cubin, launch.entry, launch.shared_bytes)
    return tensor_maps.with_maps(kernel, launch.tensor_maps, device_id) if launch.tensor_maps else kernel


def _load(launches: Sequence[Launch], device_id: int) -> list[_Bound]:
    from gpupool.cuda import compiler

    target = device.describe(device_id).target
    variants = list(dict.fromkeys((launch.source, launch.constants) for launch in launches))
    with ThreadPoolExecutor() as compilers:
        cubins = dict(
            zip(variants, compilers.map(lambda v: compiler.cubin_path(v[0], v[1], target), variants), strict=True)
        )
    with device.selected(device_id), _lock:
        return [
            _Bound(
                _kernel(cubins[launch.source, launch.constants], launch, device_id),
                launch.grid,
                (launch.threads,),
                tuple((-1, 0) if view is None else (view.buffer, view.offset) for view in launch.arrays),
                np.void(np.array(launch.sizes, np.int64).tobytes()),
                launch.shared_bytes,
            )
            for launch in launches
        ]


@functools.lru_cache(CACHED_CALLS)
def executable_for(task: Task, signatures: tuple[Signature, ...]) -> Executable:
    """The first signature's device runs the task."""
    device.require_usable()
    device_id = next(signature[-1] for signature in signatures if signature)
    return Executable(plan_task(task, signatures, device.describe(device_id)), signatures, device_id)


def run(task: Task, *arrays: DeviceArray | None) -> tuple[DeviceArray | None, ...]:
    """Runs a task on device arrays. A result that is one of them comes back as None."""
    addresses, signatures = device.identify(arrays)
    return tuple(executable_for(task, signatures)(addresses))


# What runs each whole public call that has passed its checks, by the call's arguments.
shortcuts: dict[Hashable, Any] = {}
_lock = threading.Lock()


def remember(call: Hashable, prepared: Any) -> None:
    with _lock:
        if len(shortcuts) >= CACHED_CALLS:
            del shortcuts[next(iter(shortcuts))]
        shortcuts[call] = prepared


def forget() -> None:
    shortcuts.clear()
    executable_for.cache_clear()
