"""The gradient of pooling, a few planes at a time."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import dtypes
from gpupool.problem import Axis, Pooling
from gpupool.reference.blocks import blocks
from gpupool.reference.pool import BLOCK_CELLS, divisors
from gpupool.reference.sliding import SUM, reduce_runs, slide


def unpool(problem: Pooling, dy: NDArray[Any], indices: NDArray[Any] | None, dx: NDArray[Any]) -> None:
    plane = math.prod(problem.sizes)
    for samples, channels in blocks(dx.shape[:2], (0, 1), lambda sides: math.prod(sides) * plane <= BLOCK_CELLS):
        part = slice(samples.start, samples.stop), slice(channels.start, channels.stop)
        shares = dy[part].astype(dtypes.accumulator(dy.dtype, dx.dtype), copy=False)
        if indices is not None:
            planes = np.arange(len(samples) * len(channels)).reshape(len(samples), len(channels), 1, 1, 1)
            flat = _flat(problem, indices[part]) if indices.itemsize == 1 else indices[part]
            sums = np.bincount((planes * plane + flat).ravel(), shares.ravel(), planes.size * plane)
            dx[part] = sums.reshape(dx[part].shape)
            continue
        if problem.kind == "avg":
            shares = shares / divisors(problem, problem.axes, shares.dtype)
        for dim in (4, 3, 2):
            shares = _spread(shares, dim, problem.axes[dim - 2])
        dx[part] = shares


def _flat(problem: Pooling, taps: NDArray[Any]) -> Any:
    """Tap numbers within their windows as flat indices within the plane."""
    starts: Any = 0
    offsets: Any = 0
    for axis in problem.axes:
        starts = np.add.outer(starts * axis.size, axis.start(np.arange(axis.out)))
        offsets = np.add.outer(offsets * axis.size, np.arange(axis.kernel) * axis.dilation)
    return starts + offsets.ravel()[taps]


def _spread(shares: NDArray[Any], dim: int, axis: Axis) -> NDArray[Any]:
    """For each cell along `dim`, the sum of the shares of the windows that hold it."""
    if axis.is_identity:
        return shares
    if axis.bins or (axis.dilation == 1 and axis.kernel <= 2 * axis.stride):
        windows, cells = np.arange(axis.out), np.arange(axis.size)
        first, last = (np.searchsorted(ends, cells, "right") for ends in (axis.stop(windows), axis.start(windows)))
        return reduce_runs((shares,), dim, first, last, SUM)[0]
    # Each share stands at its window's first cell, and a window that looks backwards sums them.
    starts = np.zeros((*shares.shape[:dim], (axis.out - 1) * axis.stride + 1, *shares.shape[dim + 1 :]), shares.dtype)
    starts.swapaxes(0, dim)[:: axis.stride] = shares.swapaxes(0, dim)
    backwards = replace(axis, size=starts.shape[dim], out=axis.size, stride=1, before=axis.span - 1 - axis.before)
    used, part = backwards.part(range(axis.size))
    return slide((starts.swapaxes(0, dim)[used.start : used.stop].swapaxes(0, dim),), dim, part, SUM)[0]
