"""A plan with its kernels loaded, and the bounded caches that make a repeated call one look-up."""

import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpupool.cuda import device, tensor_maps
from gpupool.cuda.device import DeviceArray, Maker, Signature
from gpupool.cuda.plan.launch import Launch
from gpupool.cuda.plan.planner import Plan, plan_task
from gpupool.dtypes import DType
from gpupool.engine import Task
from gpupool.views import Shape, View

CACHED_CALLS = 4096


class Library(NamedTuple):
    """Whose arrays the results are, and whose allocator lends the scratch."""

    array_maker: Callable[[View], Maker]  # of a dense view
    scratch_maker: Callable[[int], Maker]  # of so many bytes


CUPY = Library(device.array_maker, device.scratch_maker)


class _Bound(NamedTuple):
    """A launch that lacks only its buffers' addresses."""

    kernel: device.Kernel
    grid: tuple[int, ...]
    block: tuple[int]
    pick_arguments: Callable[[list[Any]], Any]
    shared_bytes: int


class Executable:
    """Runs a plan. Each launch picks its arguments from one list.

    The list has the addresses of the plan's buffers, then those that lie inside one, a null pointer, and the launches'
    structs of sizes.
    """

    def __init__(self, plan: Plan, signatures: Sequence[Signature], device_id: int, library: Library) -> None:
        self.device_id = device_id
        self._current_device = device.cupy().cuda.runtime.getDevice
        self._stretches = {buffer: _stretch(*given[:3]) for buffer, given in enumerate(signatures) if given}
        self._no_results: list[Any] = [None] * len(plan.results)
        self._new_results = [(position, library.array_maker(view)) for position, view in plan.new_results]
        self._make_scratch = library.scratch_maker(plan.scratch_bytes) if plan.scratch_bytes else None

        buffers = range(len(signatures) + len(plan.new_results) + bool(plan.scratch_bytes))
        pointers = [list(map(_pointer, launch.arrays)) for launch in plan.launches]
        self._inner = sorted({pointer for own in pointers for pointer in own if pointer and pointer[1]})
        self._fixed = [0, *(np.void(np.array(launch.sizes, np.int64).tobytes()) for launch in plan.launches)]
        slots = {pointer: slot for slot, pointer in enumerate([*((b, 0) for b in buffers), *self._inner, None])}
        picked = [[*(slots[pointer] for pointer in own), len(slots) + i] for i, own in enumerate(pointers)]
        self._launches = [
            _Bound(kernel, launch.grid, (launch.threads,), operator.itemgetter(*own), launch.shared_bytes)
            for launch, kernel, own in zip(plan.launches, _load(plan.launches, device_id), picked, strict=True)
        ]

    def run(self, addresses: list[Any], stream: int | None = None) -> list[Any]:
        """The task's results, with None for those that are not new. Appends to its arrays' `addresses`.

        The work goes on CuPy's current stream, or on another library's `stream`.
        """
        if self._current_device() != self.device_id:
            with device.selected(self.device_id):
                return self.run(addresses, stream)
        results = self._no_results.copy()
        for position, make in self._new_results:
            results[position], address = make()
            addresses.append(address)
        if self._make_scratch:
            # A pool hands this memory on only to later work of the same stream, so it may be freed on return.
            _scratch, address = self._make_scratch()
            addresses.append(address)
        for buffer, offset in self._inner:
            addresses.append(addresses[buffer] + offset)
        addresses += self._fixed
        foreign = None if stream is None else device.foreign_stream(stream)
        for kernel, grid, block, pick_arguments, shared_bytes in self._launches:
            kernel(grid, block, pick_arguments(addresses), shared_bytes, foreign)
        return results

    def is_apart(self, buffer: int, addresses: list[int]) -> bool:
        """Whether one of the task's arrays lies wholly outside the stretch of memory that each other one covers."""
        low, high = self._stretches[buffer]
        low, high = addresses[buffer] + low, addresses[buffer] + high
        for other, (first, last) in self._stretches.items():
            if other != buffer and addresses[other] + last > low and addresses[other] + first < high:
                return False
        return True


def _pointer(view: View | None) -> tuple[int, int] | None:
    return None if view is None else (view.buffer, view.offset)


def _stretch(shape: Shape, strides: tuple[int, ...], dtype: DType) -> tuple[int, int]:
    """The bytes that an array covers, from its address."""
    ends = [max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + dtype.itemsize


def _kernel(cubin: Path, launch: Launch, device_id: int) -> device.Kernel:
    kernel = device.load_kernel(cubin, launch.entry, launch.shared_bytes)
    return tensor_maps.with_maps(kernel, launch.tensor_maps, device_id) if launch.tensor_maps else kernel


def _load(launches: Sequence[Launch], device_id: int) -> list[device.Kernel]:
    from gpupool.cuda import compiler

    target = device.describe(device_id).target
    variants = list(dict.fromkeys((launch.source, launch.constants) for launch in launches))
    with ThreadPoolExecutor() as compilers:
        cubins = dict(
            zip(variants, compilers.map(lambda v: compiler.cubin_path(v[0], v[1], target), variants), strict=True)
        )
    with device.selected(device_id), _lock:
        return [_kernel(cubins[launch.source, launch.constants], launch, device_id) for launch in launches]


@functools.lru_cache(CACHED_CALLS)
def executable_for(task: Task, signatures: tuple[Signature, ...], library: Library = CUPY) -> Executable:
    """The first signature's device runs the task."""
    device.require_usable()
    device_id = next(signature[-1] for signature in signatures if signature)
    return Executable(plan_task(task, signatures, device.describe(device_id)), signatures, device_id, library)


def run(task: Task, *arrays: DeviceArray | None) -> tuple[DeviceArray | None, ...]:
    """Runs a task on device arrays. A result that is one of them comes back as None."""
    addresses, signatures = device.identify(arrays)
    return tuple(executable_for(task, signatures).run(addresses))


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
