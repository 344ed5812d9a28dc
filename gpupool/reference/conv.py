"""Convolution and its weight gradient: im2col into BLAS, in blocks that stay in the processor's cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gpupool import dtypes
from gpupool.problem import Convolution
from gpupool.reference import borders
from gpupool.reference.activations import activate
from gpupool.reference.blocks import blocks
from gpupool.reference.pool import pool, pooled_blocks
from gpupool.views import window

_BLOCK_BYTES = 2**20
_EFFICIENT_POSITIONS = 1024  # BLAS repacks the weights for each block, so many filters want at least as many positions


def convolve(
    problem: Convolution, x: NDArray[Any], weight: NDArray[Any], bias: NDArray[Any] | None, y: NDArray[Any]
) -> None:
    wide = dtypes.accumulator(x.dtype, y.dtype)
    filters = np.ascontiguousarray(weight, wide)
    offsets = None if bias is None else bias.astype(wide).reshape(*weight.shape[:2], 1)
    if problem.pool is None:
        _convolve_box(problem, x, filters, offsets, y, [range(out) for out in problem.outs])
        return
    for box, cells, axes in pooled_blocks(problem.pool, y.shape, (0, 2, 3, 4)):
        unpooled = np.empty((len(box[0]), y.shape[1], *map(len, cells)), y.dtype)
        if unpooled.size:
            _convolve_box(problem, x[box[0].start : box[0].stop], filters, offsets, unpooled, cells)
        pool(replace(problem.pool, axes=axes), unpooled, window(y, box))


def weight_gradient(problem: Convolution, x: NDArray[Any], dy: NDArray[Any], dw: NDArray[Any]) -> None:
    wide = dtypes.accumulator(x.dtype, dw.dtype)
    totals = np.zeros((*dw.shape[:2], math.prod(dw.shape[2:])))
    for groups, box, columns in _columns(problem, x, dw.shape, [range(out) for out in problem.outs], wide):
        gradients = np.ascontiguousarray(_by_filter(dy, dw.shape, groups, box), wide)
        totals[groups] += gradients.reshape(len(columns), dw.shape[1], -1) @ columns.transpose(0, 2, 1)
    dw[...] = totals.reshape(dw.shape)


def _convolve_box(
    problem: Convolution,
    x: NDArray[Any],
    weight: NDArray[Any],
    offsets: NDArray[Any] | None,
    y: NDArray[Any],
    windows: Sequence[range],
) -> None:
    """Fills y with a box of the problem's windows."""
    matrices = weight.reshape(*weight.shape[:2], -1)
    for groups, box, columns in _columns(problem, x, weight.shape, windows, weight.dtype):
        filters = matrices[groups]
        if problem.interpolate:
            valid = columns == columns
            valid_weight = filters @ valid.astype(weight.dtype)
            sums = filters @ np.where(valid, columns, 0) / valid_weight * filters.sum(2, keepdims=True)
        else:
            sums = filters @ columns
        if offsets is not None:
            sums += offsets[groups]
        target = _by_filter(y, weight.shape, groups, box)
        target[...] = activate(problem.activation, sums).reshape(target.shape)


def _by_filter(y: NDArray[Any], weight_shape: Sequence[int], groups: slice, box: Sequence[range]) -> NDArray[Any]:
    """A block of y as (filters, N, D, H, W)."""
    return window(y.swapaxes(0, 1), box)[groups.start * weight_shape[1] : groups.stop * weight_shape[1]]  # type: ignore[no-any-return]


def _columns(
    problem: Convolution, x: NDArray[Any], weight_shape: Sequence[int], windows: Sequence[range], dtype: dtypes.DType
) -> Iterator[tuple[slice, Sequence[range], NDArray[Any]]]:
    """For each block: its groups, its (N, D, H, W) box within `windows`, and its (groups, terms, positions) cells."""
    group_count, filters, channels = weight_shape[:3]
    terms = channels * problem.taps
    positions = max(_BLOCK_BYTES // dtype.itemsize // (terms + filters), min(4 * filters, _EFFICIENT_POSITIONS))
    extents = (group_count, len(x), *map(len, windows))
    for groups, *box in blocks(extents, range(5), lambda sides: math.prod(sides) <= positions):
        planes = x[box[0].start : box[0].stop, groups.start * channels : groups.stop * channels].swapaxes(0, 1)
        runs = [whole[part.start : part.stop] for whole, part in zip(windows, box[1:], strict=True)]
        cells = np.ascontiguousarray(_windows(problem, planes, runs, dtype), dtype)
        yield slice(groups.start, groups.stop), box, cells.reshape(len(groups), terms, -1)


def _windows(problem: Convolution, planes: NDArray[Any], runs: Sequence[range], dtype: dtypes.DType) -> NDArray[Any]:
    """The windows over (C, N, D, H, W) planes, as a (C, 3 axes of taps, N, 3 axes of windows) view."""
    axes = problem.axes
    box = [range(axis.start(run.start), axis.stop(run.stop - 1)) for axis, run in zip(axes, runs, strict=True)]
    counts, kernel = [len(run) for run in runs], [axis.kernel for axis in axes]
    if math.prod(map(len, box)) <= 16 * math.prod((*counts, *kernel)):
        patch = np.empty((*planes.shape[:2], *map(len, box)), dtype)
        borders.copy_box(planes, box, problem.border, patch)
        strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    else:  # the taps are so far apart that the box around them may not even fit in memory
        taps = [
            (axis.start(np.arange(run.start, run.stop))[:, None] + np.arange(axis.kernel) * axis.dilation).ravel()
            for axis, run in zip(axes, runs, strict=True)
        ]
        patch, strides, dilations = borders.gather(planes, taps, problem.border), kernel, [1, 1, 1]
    channel_step, sample_step, *steps = patch.strides
    return as_strided(
        patch,
        (len(patch), *kernel, patch.shape[1], *counts),
        (channel_step, *map(int.__mul__, steps, dilations), sample_step, *map(int.__mul__, steps, strides)),
    )
