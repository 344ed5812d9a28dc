"""A stand-in for the part of CuPy 14 that gpupool uses, with CuPy's signatures, on emulated devices."""

from tests.emulator import machine as _machine
from tests.emulator.fake_cupy import cuda
from tests.emulator.fake_cupy.arrays import ndarray
from tests.emulator.fake_cupy.functions import (
    array,
    asarray,
    ascontiguousarray,
    asnumpy,
    broadcast_to,
    concatenate,
    copyto,
    empty,
    empty_like,
    from_dlpack,
    full,
    may_share_memory,
    ones,
    shares_memory,
    zeros,
    zeros_like,
)
from tests.emulator.fake_cupy.kernels import RawKernel, RawModule
from tests.emulator.fake_cupy.memory import get_default_memory_pool

__version__ = "14.0.0"
__all__ = [
    "RawKernel",
    "RawModule",
    "array",
    "asarray",
    "ascontiguousarray",
    "asnumpy",
    "broadcast_to",
    "concatenate",
    "copyto",
    "cuda",
    "empty",
    "empty_like",
    "from_dlpack",
    "full",
    "get_default_memory_pool",
    "may_share_memory",
    "ndarray",
    "ones",
    "shares_memory",
    "zeros",
    "zeros_like",
]


def __getattr__(name):
    """`machine`, which CuPy lacks, holds the settings and the counters."""
    if name == "machine":
        return _machine.current()
    raise AttributeError(f"the stand-in for CuPy has no {name}")
