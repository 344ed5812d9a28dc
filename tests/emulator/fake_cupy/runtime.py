"""`cupy.cuda.runtime`."""

import numpy as np

from gpupool.cuda.plan.gpu import RESERVED_SHARED_BYTES
from tests.emulator import machine
from tests.emulator.fake_cupy import memory
from tests.emulator.fake_cupy.streams import CUDARuntimeError, Device, current_device, stream_at

memcpyHostToHost, memcpyHostToDevice, memcpyDeviceToHost, memcpyDeviceToDevice, memcpyDefault = range(5)


def getDevice():
    return current_device()


def setDevice(device):
    Device(device).use()


def getDeviceCount():
    return machine.DEVICE_COUNT


def driverGetVersion():
    return 13000


def runtimeGetVersion():
    return 13000


def getDeviceProperties(device):
    with Device(device):
        state = machine.current()
    return {
        "name": state.gpu.name.encode(),
        "major": state.gpu.capability // 10,
        "minor": state.gpu.capability % 10,
        "multiProcessorCount": state.gpu.multiprocessors,
        "sharedMemPerBlockOptin": state.gpu.shared_bytes,
        "sharedMemPerMultiprocessor": state.gpu.shared_bytes + RESERVED_SHARED_BYTES,
        "maxThreadsPerMultiProcessor": state.gpu.resident_threads,
        "totalGlobalMem": state.memory_limit,
        "l2CacheSize": 1 << 20,
    }


def memGetInfo():
    return Device().mem_info


def deviceSynchronize():
    Device().synchronize()


def streamSynchronize(stream):
    stream_at(stream).synchronize()


def _reachable_bytes(address, size):
    if not (memory.memory_holding(address, size) or memory.is_pinned(address, size)):
        raise CUDARuntimeError(f"cudaErrorInvalidValue: {size} bytes at {address:#x} are not within one allocation")
    return memory.bytes_at(address, size)


def _late_bytes(address, size):
    """A function that gives device or pinned memory when the copy lands, and fails if it has been freed by then."""
    owner = memory.memory_holding(address, size)
    if not owner:
        return lambda: _reachable_bytes(address, size)
    start = address - owner.pages.address
    view = np.asarray(owner.pages)[start : start + size]
    return lambda: view


def memcpyAsync(dst, src, size, kind, stream):
    """Pageable memory is read before this returns, and written only by waiting for the stream."""
    if not size:
        return
    on_device = [memory.memory_holding(address, size) is not None for address in (src, dst)]
    if kind not in (memcpyDefault, 2 * on_device[0] + on_device[1]):
        raise CUDARuntimeError(f"cudaErrorInvalidValue: the addresses and size do not fit a copy of kind {kind}")
    staged = None if on_device[0] or memory.is_pinned(src, size) else memory.bytes_at(src, size).copy()
    source = _late_bytes(src, size) if staged is None else lambda: staged
    if on_device[1] or memory.is_pinned(dst, size):
        target = _late_bytes(dst, size)
        stream_at(stream).submit(lambda: np.copyto(target(), source()))
    else:
        stream_at(stream).synchronize()
        np.copyto(memory.bytes_at(dst, size), source())
