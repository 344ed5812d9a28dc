"""Pooling: a block at a time, and within a block one axis at a time."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from gpupool.problem import Axes, Axis, Pooling, ceil_div
from gpupool.reference import blocks
from gpupool.reference.reductions import Reduction, reduction
from gpupool.reference.sliding import State, one_window, slide
from gpupool.views import Order, Shape, memory_order

_LEAST_RUN = 256  # adjacent cells, so that a block uses the whole of what it brings from memory


class Part(NamedTuple):
    """A run of windows along one dimension, the cells under it, and the axis that leads from those to it."""

    windows: slice
    cells: slice
    axis: Axis


def pool(problem: Pooling, x: NDArray[Any], y: NDArray[Any], indices: NDArray[Any] | None = None) -> None:
    order, located = memory_order(x), indices is not None
    kind = reduction(problem, x.dtype, y.dtype, order, located)
    # Outer axes go first, since they shrink the block in long runs; but ties are settled in row-major order.
    turns = (4, 3, 2) if located else tuple(dim for dim in order if dim >= 2)
    for windows, cells, (_, _, *axes) in pooled_blocks(problem, y.shape, order, _most_cells(kind)):
        state = _reduce(kind, x[cells], axes, [run.start for run in cells[2:]], order, turns)
        targets = [result[windows].transpose(order) for result in (y, indices) if result is not None]
        kind.store(state, windows[2:], tuple(axes), *targets)


def _most_cells(kind: Reduction) -> int:
    return int(blocks.BYTES / kind.cell_bytes)


def pooled_blocks(
    problem: Pooling, shape: Shape, order: Order, most_cells: int
) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], Axes]]:
    """The `Part`s of each block, field by field. Dimensions are cut in `order`."""
    for parts in itertools.product(*_parts(problem.axes, shape, order, most_cells)):
        yield tuple(zip(*parts, strict=True))


@functools.lru_cache(128)
def _parts(spatial: Axes, shape: Shape, order: Order, most_cells: int) -> list[list[Part]]:
    axes = (*(Axis(extent, extent) for extent in shape[:2]), *spatial)

    def fits(sides: list[int]) -> bool:
        reaches = ((side - 1) * axis.stride + axis.span for side, axis in zip(sides, axes, strict=True))
        return math.prod(reaches) <= most_cells

    # A side of several windows' length keeps the overlap between blocks, which is read twice, a small share.
    least = [max(3 * ceil_div(axis.span - axis.stride, axis.stride), 1) if axis.out > 1 else 1 for axis in axes]
    if math.prod(least) == 1:
        innermost = next((dim for dim in reversed(order) if axes[dim].size > 1), 0)
        least[innermost] = ceil_div(min(_LEAST_RUN, most_cells), axes[innermost].stride)
    sides = blocks.shrink(shape, order, fits, least)
    return [[_part(axis, run) for run in blocks.runs(axis.out, side)] for axis, side in zip(axes, sides, strict=True)]


def _part(whole: Axis, windows: range) -> Part:
    cells, axis = whole.part(windows)
    if axis.bins and axis.out == 1:
        axis = one_window(axis.size)
    return Part(slice(windows.start, windows.stop), slice(cells.start, cells.stop), axis)


def _is_one_whole_window(axis: Axis) -> bool:
    return (axis.out, axis.kernel, axis.dilation, axis.before) == (1, axis.size, 1, 0)


def _reduce(
    kind: Reduction, cells: NDArray[Any], axes: Sequence[Axis], origin: list[int], order: Order, turns: Order
) -> State:
    """The state of every window of a block whose first cell is at `origin` of the plane."""
    if cells.size > _most_cells(kind):
        first = next((index for index, axis in enumerate(axes) if len(_real_taps(axis)) > 1 or axis.out > 1), None)
        if first is not None and axes[first].out == 1:
            halves = (_reduce(kind, *half, order, turns) for half in _halves(cells, axes, origin, first))
            return kind.reducer.join(*halves)
    state = kind.load(cells.transpose(order), origin)
    depth = order.index(2)
    if order[depth : depth + 3] == (2, 3, 4) and all(map(_is_one_whole_window, axes)):  # a plane is then one run
        plane = math.prod(cells.shape[2:])
        state = tuple(array.reshape(*array.shape[:depth], 1, 1, plane, *array.shape[depth + 3 :]) for array in state)
        axes = Axis(), Axis(), one_window(plane)
    for dim in turns:
        if not axes[dim - 2].is_identity:
            state = slide(state, order.index(dim), axes[dim - 2], kind.reducer)
    return state


def _real_taps(axis: Axis) -> range:
    """The cells of an axis's only window."""
    return range(-axis.before % axis.dilation, axis.size, axis.dilation)


def _halves(
    cells: NDArray[Any], axes: Sequence[Axis], origin: list[int], index: int
) -> Iterator[tuple[NDArray[Any], list[Axis], list[int]]]:
    """Splits the only window along an axis, so that no temporary of a huge one is larger than a block."""
    taps = _real_taps(axes[index])
    for half in (taps[: len(taps) // 2], taps[len(taps) // 2 :]):
        shorter, corner = list(axes), list(origin)
        shorter[index] = replace(axes[index], size=half[-1] + 1 - half[0], kernel=len(half), before=0)
        corner[index] += half[0]
        yield cells[(slice(None),) * (index + 2) + (slice(half[0], half[-1] + 1),)], shorter, corner
