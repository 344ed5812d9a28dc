"""Gathers a block's cells as the matrices that a `Lowering` multiplies by the weights."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import dtypes
from gpupool.reference import borders, loops
from gpupool.reference.lowering import Lowering, Taps, is_sparse
from gpupool.views import Order, inverse

GROUP, CHANNEL, SAMPLE, LAYER, ROW, COLUMN, LAYER_TAP, ROW_TAP, COLUMN_TAP = range(9)
_WINDOW_AXES = (SAMPLE, LAYER, ROW, COLUMN)


class Patch:
    """The cells under a box of windows, borders included, in the memory order from which they are best gathered."""

    def __init__(
        self, lowering: Lowering, x: NDArray[Any], windows: Sequence[range], border: str, dtype: dtypes.DType
    ) -> None:
        """`x` is (groups, channels, N, D, H, W)."""
        self._lowering = lowering
        self._along: Sequence[Taps] = lowering.gathered([len(run) for run in windows])
        self._rows = len(windows[1])
        starts = [axis.start(run.start) for axis, run in zip(lowering.axes, windows, strict=True)]
        box = [range(start, start + along.reach) for start, along in zip(starts, self._along, strict=True)]
        order = _patch_order(lowering)
        if is_sparse(self._along):
            taps = [_positions(start, along) for start, along in zip(starts, self._along, strict=True)]
            self.cells = loops.dense(borders.gather(x, taps, border).transpose(order), dtype)
            self._along = [Taps(along.count, along.taps, along.taps, 1) for along in self._along]
        elif all(run.start >= 0 and run.stop <= size for run, size in zip(box, x.shape[3:], strict=True)):
            self.cells = loops.dense(x[(..., *(slice(run.start, run.stop) for run in box))].transpose(order), dtype)
        else:
            shape = (*x.shape[:3], *map(len, box))
            self.cells = np.empty([shape[dim] for dim in order], dtype)
            borders.copy_box(x, box, border, self.cells.transpose(inverse(order)))

    def columns(self, cells: NDArray[Any]) -> NDArray[Any]:
        """(groups, products, terms, positions), from `self.cells` or from a dense array made of them."""
        lowering, windows = self._lowering, self._windows(cells)
        terms, groups = term_order(lowering), len(windows)
        count = math.prod([windows.shape[dim] for dim in terms])
        # With a product for each row, the rows stand where their taps would, so the next matrix starts `stride` later.
        terms, places = ((ROW, *terms), (SAMPLE, LAYER, COLUMN)) if lowering.by_rows else (terms, _WINDOW_AXES)
        gathered = loops.dense(windows.transpose(GROUP, *(places + terms if lowering.by_pixels else terms + places)))
        positions, rows = math.prod([windows.shape[dim] for dim in places]), lowering.axes[1]
        group_step = gathered.size // groups
        term_step, position_step = (1, group_step // positions) if lowering.by_pixels else (positions, 1)
        products, length = (self._rows, rows.kernel * count) if lowering.by_rows else (1, count)
        steps = (group_step, rows.stride * count * term_step, term_step, position_step)
        return loops.strided(gathered, (groups, products, length, positions), steps)

    def _windows(self, cells: NDArray[Any]) -> NDArray[Any]:
        """A view with all nine axes."""
        dims = inverse(_patch_order(self._lowering))
        shape, steps = [cells.shape[dim] for dim in dims[:3]], [math.prod(cells.shape[dim + 1 :]) for dim in dims]
        counts, taps, strides, dilations = zip(*self._along, strict=True)
        window_steps, tap_steps = (map(int.__mul__, steps[3:], factors) for factors in (strides, dilations))
        return loops.strided(cells, (*shape, *counts, *taps), (*steps[:3], *window_steps, *tap_steps))


def term_order(lowering: Lowering) -> Order:
    """The axes of a filter, as its terms lie in a matrix."""
    if lowering.taps_first:
        return ROW_TAP, LAYER_TAP, COLUMN_TAP, CHANNEL
    return CHANNEL, LAYER_TAP, ROW_TAP, COLUMN_TAP


def _patch_order(lowering: Lowering) -> Order:
    if lowering.by_pixels:
        return GROUP, SAMPLE, LAYER, ROW, COLUMN, CHANNEL
    if lowering.by_rows:
        return GROUP, ROW, CHANNEL, SAMPLE, LAYER, COLUMN
    return GROUP, CHANNEL, SAMPLE, LAYER, ROW, COLUMN


def _positions(start: int, along: Taps) -> NDArray[np.int64]:
    return np.add.outer(np.arange(along.count) * along.stride, np.arange(along.taps) * along.dilation).ravel() + start
