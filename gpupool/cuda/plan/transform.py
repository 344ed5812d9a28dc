"""Plans transform.cu and transpose.cu: copies, conversions, activations and slopes between arrays of any strides."""

import math
from dataclasses import replace

from gpupool import dtypes
from gpupool.cuda.plan.launch import Launch, constants, flatten, type_name
from gpupool.problem import ACTIVATIONS, ceil_div
from gpupool.views import WIDEST_ACCESS, View, memory_order

_THREADS = 256
_RANKS = (3, 6, 9)  # that the kernel is compiled for
_ROWS = 4  # that a thread moves, so that it works out its place once for several cells
_LINE_CELLS = 4096  # into which one long run is folded
_SQUARE_SIDE = 64  # of a block that transposes
_FEW_CELLS = 2**16  # below which one scalar kernel serves every alignment


def activation_code(activation: str | None) -> int:
    return (None, *ACTIVATIONS).index(activation)


def plan(
    source: View | None, target: View, activation: str | None = None, gradient: View | None = None
) -> list[Launch]:
    """target = activation(source), or gradient times the activation's slope at source. No source means zeros."""
    if not target.size:
        return []
    views = _merged([target, source or replace(target, steps=(0,) * target.ndim), gradient or target])
    pieces = [views]
    if views[0].ndim == 1 and views[0].size > _FEW_CELLS:
        lines, rest = divmod(views[0].size, _LINE_CELLS)
        pieces = [[view[slice(lines * _LINE_CELLS),].reshape((lines, _LINE_CELLS)) for view in views]]
        pieces += [[view[slice(lines * _LINE_CELLS, None),] for view in views]] if rest else []
    return [_launch(to, source and cells, gradient and slopes, activation) for to, cells, slopes in pieces]


def _merged(views: list[View]) -> list[View]:
    """The views in the first one's memory order, with as few axes as describe them all."""
    order = [axis for axis in memory_order(views[0]) if views[0].shape[axis] > 1]
    axes: list[tuple[int, tuple[int, ...]]] = []
    for axis in order:
        extent, steps = views[0].shape[axis], tuple(view.steps[axis] for view in views)
        if axes and axes[-1][1] == tuple(extent * step for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, steps))
    shape = tuple(extent for extent, _ in axes)
    return [replace(view, shape=shape, steps=tuple(steps[i] for _, steps in axes)) for i, view in enumerate(views)]


def _launch(target: View, source: View | None, gradient: View | None, activation: str | None) -> Launch:
    rank = next(rank for rank in _RANKS if rank >= target.ndim)
    shape = (1,) * (rank - target.ndim) + target.shape
    # A thread's rows follow the source's memory, so that a transposing copy uses the whole of each sector it reads.
    outer = memory_order((source or target).reshape(shape))
    order = (*(axis for axis in outer if axis != rank - 1), rank - 1)
    arrays = [view and view.reshape(shape).transpose(order) for view in (target, source, gradient)]
    given = [view for view in arrays if view]
    if source and not activation and _suits_squares(given[0], given[1]):
        return _transposing(given[0], given[1])
    widest = WIDEST_ACCESS // max(view.itemsize for view in given) if target.size > _FEW_CELLS else 1
    width = math.gcd(widest, *(view.vector_width(rank - 1) for view in given))
    *blocks, rows, columns = given[0].shape
    items = math.prod(blocks) * ceil_div(rows, _ROWS) * (columns // width)
    source_dtype = (source or target).dtype
    value = dtypes.accumulator(source_dtype, target.dtype) if activation else target.dtype
    return Launch(
        "transform.cu",
        "transform",
        constants(
            INPUT=type_name(source_dtype),
            OUTPUT=type_name(target.dtype),
            VALUE=type_name(value),
            ACTIVATES=activation is not None,
            THREADS=_THREADS,
            RANK=rank,
            ROWS=_ROWS,
            WIDTH=width,
        ),
        (ceil_div(items, _THREADS),),
        _THREADS,
        tuple(arrays),
        flatten(items, activation_code(activation), given[0].shape, ((view or given[0]).steps for view in arrays)),
        summary=f"elementwise, {width} at a time",
    )


def _suits_squares(target: View, source: View) -> bool:
    """Whether a large source lies along the target's rows, and both axes fill a good part of a square."""
    row_step, column_step = map(abs, source.steps[-2:])
    return target.size > _FEW_CELLS and 0 < row_step < column_step and 4 * min(target.shape[-2:]) >= _SQUARE_SIDE


def _transposing(target: View, source: View) -> Launch:
    *outer, rows, columns = target.shape
    types = {"INPUT": type_name(source.dtype), "OUTPUT": type_name(target.dtype)}
    return Launch(
        "transpose.cu",
        "transpose",
        constants(**types, THREADS=_THREADS, RANK=target.ndim, SIDE=_SQUARE_SIDE),
        (math.prod(outer) * ceil_div(rows, _SQUARE_SIDE) * ceil_div(columns, _SQUARE_SIDE),),
        _THREADS,
        (target, source),
        flatten(target.shape, target.steps, source.steps),
        summary=f"transposes squares of {_SQUARE_SIDE}",
    )
