"""Convolution and its weight gradient: im2col into BLAS, in blocks that stay in the processor's cache.

Where it copies less, the taps along a row are not gathered. Each multiplies whole rows as a filter of its own, and
those partial sums are added, shifted. No weight meets a cell outside its window in any sum that is kept.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpupool import dtypes
from gpupool.problem import Convolution
from gpupool.reference import borders
from gpupool.reference.activations import activate
from gpupool.reference.blocks import blocks
from gpupool.reference.pool import pool, pooled_blocks
from gpupool.views import window

_BLOCK_BYTES = 2**21
_EFFICIENT_POSITIONS = 1024  # BLAS repacks the weights for each block, so many filters want at least as many positions
_MOST_FILTERS_TO_SHIFT = 128  # with more, the products take so long that the copies no longer matter


class _Block(NamedTuple):
    groups: slice
    box: Sequence[range]  # (N, D, H, W), counted from the first window asked for
    columns: NDArray[Any]  # (groups, terms, positions)


def convolve(
    problem: Convolution, x: NDArray[Any], weight: NDArray[Any], bias: NDArray[Any] | None, y: NDArray[Any]
) -> None:
    filters = _Filters(problem, weight, bias, problem.accumulator(x.dtype, y.dtype))
    if problem.pool is None:
        filters.apply(x, y, [range(out) for out in problem.outs])
        return
    for box, cells, axes in pooled_blocks(problem.pool, y.shape, (0, 2, 3, 4)):
        unpooled = np.empty((len(box[0]), y.shape[1], *map(len, cells)), y.dtype)
        if unpooled.size:
            filters.apply(x[box[0].start : box[0].stop], unpooled, cells)
        pool(replace(problem.pool, axes=axes), unpooled, window(y, box))


def weight_gradient(problem: Convolution, x: NDArray[Any], dy: NDArray[Any], dw: NDArray[Any]) -> None:
    wide = dtypes.accumulator(x.dtype, dw.dtype)
    totals = np.zeros((*dw.shape[:2], math.prod(dw.shape[2:])))
    for block in _blocks(problem, x, dw.shape, [range(out) for out in problem.outs], wide, shifts=1):
        gradients = np.ascontiguousarray(_by_filter(dy, dw.shape[1], block), wide)
        totals[block.groups] += gradients.reshape(len(block.columns), dw.shape[1], -1) @ block.columns.swapaxes(1, 2)
    dw[...] = totals.reshape(dw.shape)


class _Filters:
    """A weight as a matrix for each group, with a band of rows for each tap that is shifted, not gathered."""

    def __init__(self, problem: Convolution, weight: NDArray[Any], bias: NDArray[Any] | None, dtype: dtypes.DType):
        groups, filters = weight.shape[:2]
        row = problem.axes[-1]
        saves = filters <= min(math.prod(weight.shape[2:-1]) // 2, _MOST_FILTERS_TO_SHIFT)
        self._shifts = row.kernel if saves and row.stride == 1 and row.span <= row.out else 1
        bands = np.moveaxis(weight, -1, 1) if self._shifts > 1 else weight
        self._matrices = np.ascontiguousarray(bands, dtype).reshape(groups, self._shifts * filters, -1)
        self._bias = None if bias is None else bias.astype(dtype).reshape(groups, filters, 1)
        self._problem = problem
        self._shape = weight.shape

    def apply(self, x: NDArray[Any], y: NDArray[Any], windows: Sequence[range]) -> None:
        """Fills y with a box of the problem's windows."""
        for block in _blocks(self._problem, x, self._shape, windows, self._matrices.dtype, self._shifts):
            sums = (self._interpolated if self._problem.interpolate else self._sums)(block.groups, block.columns)
            if self._bias is not None:
                sums += self._bias[block.groups]
            target = _by_filter(y, self._shape[1], block)
            rows = activate(self._problem.activation, sums).reshape(*target.shape[:-1], -1)
            target[...] = rows[..., : target.shape[-1]]

    def _sums(self, groups: slice, columns: NDArray[Any]) -> NDArray[Any]:
        """(groups, filters, positions). With shifts, each row's sums are followed by a few that mean nothing."""
        bands = (self._matrices[groups] @ columns).reshape(len(columns), self._shifts, -1)
        sums = bands[:, 0]
        for tap in range(1, self._shifts):
            shift = tap * self._problem.axes[-1].dilation
            sums[:, :-shift] += bands[:, tap, shift:]
        return sums.reshape(len(columns), self._shape[1], -1)  # type: ignore[no-any-return]

    def _interpolated(self, groups: slice, columns: NDArray[Any]) -> Any:
        valid = columns == columns
        total_weight = self._matrices[groups].reshape(len(columns), self._shifts, self._shape[1], -1).sum((1, 3))
        valid_weight = self._sums(groups, valid.astype(columns.dtype))
        return self._sums(groups, np.where(valid, columns, 0)) / valid_weight * total_weight[..., None]


def _by_filter(y: NDArray[Any], filters: int, block: _Block) -> Any:
    """A block of y as (filters, N, D, H, W)."""
    return window(y.swapaxes(0, 1), block.box)[block.groups.start * filters : block.groups.stop * filters]


def _blocks(
    problem: Convolution,
    x: NDArray[Any],
    weight_shape: Sequence[int],
    windows: Sequence[range],
    dtype: dtypes.DType,
    shifts: int,
) -> Iterator[_Block]:
    group_count, filters, channels = weight_shape[:3]
    terms, rows = channels * problem.taps // shifts, filters * shifts
    positions = max(_BLOCK_BYTES // dtype.itemsize // (terms + rows), min(4 * filters, _EFFICIENT_POSITIONS))
    least = (1, 1, 1, 1, problem.axes[-1].span if shifts > 1 else 1)
    extents = (group_count, len(x), *map(len, windows))
    for groups, *box in blocks(extents, range(5), lambda sides: math.prod(sides) <= positions, least):
        planes = x[box[0].start : box[0].stop, groups.start * channels : groups.stop * channels].swapaxes(0, 1)
        runs = [whole[part.start : part.stop] for whole, part in zip(windows, box[1:], strict=True)]
        cells = np.ascontiguousarray(_windows(problem, planes, runs, dtype, whole_rows=shifts > 1), dtype)
        yield _Block(slice(groups.start, groups.stop), box, cells.reshape(len(groups), terms, -1))


def _windows(
    problem: Convolution, planes: NDArray[Any], runs: Sequence[range], dtype: dtypes.DType, whole_rows: bool
) -> NDArray[Any]:
    """The windows over (C, N, D, H, W) planes, as a (C, 3 axes of taps, N, 3 axes of windows) view."""
    axes = problem.axes
    box = [range(axis.start(run.start), axis.stop(run.stop - 1)) for axis, run in zip(axes, runs, strict=True)]
    counts, kernel = [len(run) for run in runs], [axis.kernel for axis in axes]
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    if whole_rows:
        counts[-1], kernel[-1] = len(box[-1]), 1
    if math.prod(map(len, box)) <= 16 * math.prod((*counts, *kernel)):
        patch = np.empty((*planes.shape[:2], *map(len, box)), dtype)
        borders.copy_box(planes, box, problem.border, patch)
    else:  # the taps are so far apart that the box around them may not even fit in memory
        taps = [
            np.add.outer(np.arange(count) * stride, np.arange(length) * dilation).ravel() + side.start
            for side, count, length, stride, dilation in zip(box, counts, kernel, strides, dilations, strict=True)
        ]
        patch = np.ascontiguousarray(borders.gather(planes, taps, problem.border), dtype)
        strides, dilations = kernel, [1, 1, 1]
    channel_step, sample_step, *steps = patch.strides
    shape = (len(patch), *kernel, patch.shape[1], *counts)
    view_steps = (channel_step, *map(int.__mul__, steps, dilations), sample_step, *map(int.__mul__, steps, strides))
    return np.ndarray(
        shape, dtype, patch, 0, [step * (extent > 1) for step, extent in zip(view_steps, shape, strict=True)]
    )
