"""Runs an operation on host arrays: on the GPU if the backend says so and the work repays the copies, else in NumPy."""

from typing import NamedTuple

import numpy as np

from gpupool import arrays, masked, reference
from gpupool.backend import get_backend
from gpupool.cuda import device, executable
from gpupool.operation import Operation
from gpupool.views import Array


class Verdict(NamedTuple):
    on_gpu: bool
    reason: str


def verdict(operation: Operation, x: Array, weight: Array | None) -> Verdict:
    """Where a host array's work goes. It reads only shapes and dtypes."""
    name = get_backend()
    if name != "auto":
        return Verdict(name == "cuda", f'the backend is set to "{name}"')
    if x.size < 2**22:
        return Verdict(False, "the work would not repay the copies")
    reason = device.unusable_reason()
    return Verdict(reason is None, reason or "the work repays the copies")


def run(
    operation: Operation, x: Array, weight: Array | None = None, bias: Array | None = None, out: Array | None = None
) -> tuple[Array, Array | None]:
    if arrays.is_masked(x) or arrays.is_masked(out):
        return masked.run(run, operation, np.ma.asarray(x), weight, bias, out)
    if not verdict(operation, x, weight).on_gpu:
        result, indices = reference.run(operation, x, weight, bias, out)
        return result, indices
    device.require_usable()
    given = [arrays.to_device(array, device.current(), "input") for array in (x, weight, bias)]
    result, indices = map(arrays.to_host, executable.run(operation, *given))
    if out is not None:
        out[...] = result
    return result if out is None else out, indices
