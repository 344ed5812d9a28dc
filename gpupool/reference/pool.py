"""Pooling: a block at a time, and within a block one axis at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import dtypes
from gpupool.problem import Axes, Axis, Pooling, ceil_div
from gpupool.reference.blocks import blocks
from gpupool.reference.sliding import SUM, Reducer, State, elementwise, slide
from gpupool.views import Order, inverse, memory_order, window

BLOCK_CELLS = 2**18
_SHORT_RUN = 16  # NumPy's loops cost more to start than to run over fewer adjacent cells


def pool(problem: Pooling, x: NDArray[Any], y: NDArray[Any], indices: NDArray[Any] | None = None) -> None:
    reduction = _Reduction(problem, x.dtype, y.dtype, indices is not None)
    for box, cells, axes in pooled_blocks(problem, y.shape, memory_order(x)):
        state = reduction.reduce(window(x, (*box[:2], *cells)), axes, [run.start for run in cells])
        window(y, box)[...] = reduction.finish(state, axes)
        if indices is not None:
            window(indices, box)[...] = _taps(problem, state[1], box[2:]) if indices.itemsize == 1 else state[1]


def _taps(problem: Pooling, flat: NDArray[Any], box: Sequence[range]) -> Any:
    """Flat indices within the plane as tap numbers within their windows."""
    taps = 0
    for axis, cells, windows in zip(problem.axes, np.unravel_index(flat, problem.sizes), np.ix_(*box), strict=True):
        taps = taps * axis.kernel + (cells - axis.start(windows)) // axis.dilation
    return taps


def pooled_blocks(
    problem: Pooling, shape: Sequence[int], order: Sequence[int]
) -> Iterator[tuple[tuple[range, ...], tuple[range, ...], Axes]]:
    """Boxes of the result, each with the spatial cells under it and the axes that lead from those to it."""

    def fits(sides: list[int]) -> bool:
        reaches = ((side - 1) * axis.stride + axis.span for side, axis in zip(sides[2:], problem.axes, strict=True))
        return math.prod((*sides[:2], *reaches)) <= BLOCK_CELLS

    # A side of several windows' length keeps the overlap between blocks, which is read twice, a small share.
    least = (1, 1, *(max(3 * ceil_div(axis.span - axis.stride, axis.stride), 1) for axis in problem.axes))
    for box in blocks(shape, order, fits, least):
        cells, axes = zip(*map(Axis.part, problem.axes, box[2:]), strict=True)
        yield box, cells, axes


def divisors(problem: Pooling, axes: Axes, dtype: dtypes.DType) -> Any:
    """What each window's sum is divided by: a number, or an array that broadcasts over the spatial axes."""
    if problem.divisor:
        return dtype.type(problem.divisor)
    product: Any = 1
    for axis, shape in zip(axes, ((-1, 1, 1), (-1, 1), (-1,)), strict=True):
        overhangs = axis.stop(axis.out - 1) > axis.size + axis.after
        if axis.bins or (overhangs if problem.count_padding else axis.is_padded):
            product = product * axis.counts(np.arange(axis.out), problem.count_padding).astype(dtype).reshape(shape)
        else:
            product = product * dtype.type(axis.kernel)
    return product


class _Reduction:
    def __init__(self, problem: Pooling, source: dtypes.DType, result: dtypes.DType, located: bool) -> None:
        self._problem = problem
        self._located = located
        if not problem.selects:
            self._dtype, self._reducer = dtypes.accumulator(source, result), SUM
            return
        # NumPy compares 16-bit floats slowly, and float32 holds them exactly.
        self._dtype = dtypes.FLOAT32 if dtypes.is_float(result) and result.itemsize == 2 else result
        identity = np.nan if problem.omit else dtypes.neutral(self._dtype, problem.kind)
        largest, smallest = (np.fmax, np.fmin) if problem.omit else (np.maximum, np.minimum)
        extreme = elementwise(largest if problem.kind == "max" else smallest, identity)
        self._reducer = Reducer((identity, -1), self._join_located) if located else extreme

    def reduce(self, cells: NDArray[Any], axes: Axes, origin: list[int]) -> State:
        """The state of every window of a block whose first cell is at `origin` of the plane."""
        if cells.size > BLOCK_CELLS and all(axis.out == 1 for axis in axes):
            return self._reduce_huge_window(cells, axes, origin)
        if self._reducer is SUM and cells.flags.c_contiguous and all(map(_is_one_whole_window, axes)):
            plane = math.prod(cells.shape[2:])  # whole planes are summed as one run each
            cells, axes = cells.reshape(*cells.shape[:2], 1, 1, plane), (Axis(), Axis(), Axis(plane, 1, plane, plane))
        order = _working_order(cells)
        state = self._states(cells, order, origin)
        # Outer axes go first, since they shrink the block in long runs; but ties are settled in row-major order.
        for dim in (4, 3, 2) if self._located else (dim for dim in order if dim >= 2):
            state = slide(state, dim, axes[dim - 2], self._reducer)
        return state

    def finish(self, state: State, axes: Axes) -> Any:
        problem, values = self._problem, state[0]
        if problem.selects:
            return values
        if problem.omit:
            return values / state[1] if problem.kind == "avg" else np.where(state[1] > 0, values, np.nan)
        return values / divisors(problem, axes, self._dtype) if problem.kind == "avg" else values

    def _reduce_huge_window(self, cells: NDArray[Any], axes: Axes, origin: list[int]) -> State:
        """Joins the two halves of one window, so that no temporary is larger than a block."""
        skipped = [-axis.before % axis.dilation for axis in axes]
        runs = [range(skip, axis.size, axis.dilation) for skip, axis in zip(skipped, axes, strict=True)]
        dim = next((dim for dim, run in enumerate(runs) if len(run) > 1), 2)
        middle = ceil_div(len(runs[dim]), 2)
        states = []
        for half in (runs[dim][:middle], runs[dim][middle:]):
            taps = [half if other == dim else run for other, run in enumerate(runs)]
            box = [range(run[0], run[-1] + 1) if run else range(0) for run in taps]
            parts = tuple(
                replace(axis, size=len(cut), kernel=max(len(run), 1), before=0, bins=None)
                for axis, cut, run in zip(axes, box, taps, strict=True)
            )
            corner = [start + cut.start for start, cut in zip(origin, box, strict=True)]
            states.append(self.reduce(window(cells, box), parts, corner))
        return self._reducer.join(*states)

    def _states(self, cells: NDArray[Any], order: Order, origin: list[int]) -> State:
        in_place = order == memory_order(cells)
        values = cells.transpose(order).astype(self._dtype, "K" if in_place else "C", copy=False)
        values = values.transpose(inverse(order))
        if self._located:
            d, h, w = np.ix_(*(start + np.arange(size) for start, size in zip(origin, cells.shape[2:], strict=True)))
            _, height, width = self._problem.sizes
            return values, np.broadcast_to((d * height + h) * width + w, values.shape)
        if self._problem.omit and not self._problem.selects:
            valid = values == values
            return np.where(valid, values, 0), valid.astype(self._dtype)
        return (values,)

    def _join_located(self, a: State, b: State) -> State:
        """The first of equals and the last NaN win. Padding, at position -1, never does."""
        (earlier, earlier_at), (later, later_at) = a, b
        replaces = later > earlier if self._problem.kind == "max" else later < earlier
        replaces |= earlier != earlier if self._problem.omit else later != later
        replaces |= earlier_at < 0
        replaces &= later_at >= 0
        return np.where(replaces, later, earlier), np.where(replaces, later_at, earlier_at)


def _is_one_whole_window(axis: Axis) -> bool:
    return (axis.out, axis.kernel, axis.dilation, axis.before) == (1, axis.size, 1, 0)


def _working_order(cells: NDArray[Any]) -> Order:
    """The block's own memory order, unless its innermost run is short: then its longest axis goes innermost."""
    order = memory_order(cells)
    inner = next((axis for axis in reversed(order) if cells.shape[axis] > 1), order[-1])
    longest = max(order, key=cells.shape.__getitem__)
    if cells.shape[inner] >= _SHORT_RUN or cells.shape[longest] < _SHORT_RUN:
        return order
    return (*(axis for axis in order if axis != longest), longest)
