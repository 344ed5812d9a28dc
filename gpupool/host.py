"""Runs an operation on host arrays: on the GPU if the backend says so and the work repays the copies, else in NumPy."""

import functools
import math
from typing import NamedTuple

import numpy as np

from gpupool import arrays, cost, masked, partials, progress, reference, slabs
from gpupool.backend import get_backend
from gpupool.chunks import Job, Piece, border_of, pooling_of
from gpupool.cuda import device, streaming
from gpupool.masked import Run
from gpupool.operation import Operation
from gpupool.partials import Outcome
from gpupool.views import Array

BLOCK_BYTES = 32 * 2**20
_OVERLAPS_OF_A_BLOCK = 64


class Verdict(NamedTuple):
    on_gpu: bool
    reason: str


def verdict(operation: Operation, x: Array, weight: Array | None) -> Verdict:
    """Where a host array's work goes. It reads only shapes and dtypes, and loads CuPy only if the GPU would win."""
    name = get_backend()
    if name != "auto":
        return Verdict(name == "cuda", f'the backend is set to "{name}"')
    job = Job.of(operation, x, weight)
    in_numpy, on_gpu = cost.numpy_seconds(job, x.dtype), cost.gpu_seconds(job, x.dtype)
    estimates = (
        f"NumPy would take about {in_numpy * 1e3:,.1f} ms, and the GPU {on_gpu * 1e3:,.1f} ms with its copies, "
        f"plus {cost.START_SECONDS * 1e3:.0f} ms as a call's share of starting it"
    )
    if in_numpy <= on_gpu + cost.START_SECONDS:
        return Verdict(False, f"the work would not repay the copies: {estimates}")
    if reason := device.unusable_reason():
        return Verdict(False, f"{reason}. With one, {estimates}")
    return Verdict(True, f"the work repays the copies: {estimates}")


def run(
    operation: Operation, x: Array, weight: Array | None = None, bias: Array | None = None, out: Array | None = None
) -> tuple[Array, Array | None]:
    on_gpu = verdict(operation, x, weight).on_gpu
    compute: Run = streaming.run if on_gpu else reference.run
    if arrays.is_masked(x) or arrays.is_masked(out):
        x, compute = np.ma.asarray(x), functools.partial(masked.run, compute)
    if cut := _blocks(operation, x, weight, on_gpu):
        return _run_blocks(cut, compute, x, weight, bias, out)
    return compute(operation, x, weight, bias, out)


def _blocks(operation: Operation, x: Array, weight: Array | None, on_gpu: bool) -> slabs.Tiling | None:
    """A large masked array goes in blocks to bound its temporaries, and long work in NumPy to show its progress."""
    if on_gpu and not arrays.is_masked(x):
        return None
    job = Job.of(operation, x, weight)
    total = slabs.total_bytes(job, x.itemsize)
    if arrays.is_masked(x):
        return slabs.tile(job, x, BLOCK_BYTES) if total > BLOCK_BYTES else None
    seconds = cost.numpy_seconds(job, x.dtype)
    if seconds < progress.QUIET_SECONDS / 2:
        return None
    # NumPy pools overlapping windows in logarithmic time only if a block holds many of them whole.
    pooling = pooling_of(operation.problem)
    overlapping = [axis.span for axis in pooling.axes if axis.out > 1 and axis.span > axis.stride] if pooling else []
    least = _OVERLAPS_OF_A_BLOCK * math.prod(overlapping) * x.itemsize
    return slabs.tile(job, x, max(min(BLOCK_BYTES, int(total / (4 * seconds))), least, 1))


def _run_blocks(
    cut: slabs.Tiling, run_block: Run, x: Array, weight: Array | None, bias: Array | None, out: Array | None
) -> tuple[Array, Array | None]:
    job = cut.job
    parameters, results = job.parameters(weight, bias), slabs.empty_results(job, x, out)

    def compute(piece: Piece, cells: Array) -> Outcome:
        block = slabs.read(cells, piece, border_of(job.operation.problem))
        return partials.evaluate(job, piece, run_block, arrays.to_host, block, *parameters)

    slabs.fill(cut, compute, x, results)
    return slabs.restored(job, x, out, results)
