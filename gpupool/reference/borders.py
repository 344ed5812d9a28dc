"""Reading an array as if it were padded, and the gradient of that."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import dtypes
from gpupool.problem import Convolution, border_cells
from gpupool.reference import loops
from gpupool.views import Array


def gather(x: Array, positions: Sequence[NDArray[np.int64]], border: str) -> NDArray[Any]:
    """The cells at every combination of `positions` on x's three spatial axes, which `border` extends."""
    cells = np.ix_(*(border_cells(along, size, border) for along, size in zip(positions, x.shape[-3:], strict=True)))
    gathered: NDArray[Any] = x[(..., *cells)]
    gathered[..., (cells[0] | cells[1] | cells[2]) < 0] = 0
    return gathered


def copy_box(x: Array, box: Sequence[range], border: str, target: Array) -> None:
    """As `gather` for runs of positions, but the real cells move as one slice, which is several times faster."""
    real, inner = [], []
    for run, size in zip(box, x.shape[-3:], strict=True):
        start, stop = max(run.start, 0), max(min(run.stop, size), 0)
        real.append(slice(start, stop))
        inner.append(slice(start - run.start, stop - run.start) if start < stop else slice(0, 0))
    loops.copy(target[(..., *inner)], x[(..., *real)])
    for axis, run in enumerate(box):
        for margin in (slice(0, inner[axis].start), slice(inner[axis].stop, len(run))):
            if margin.start == margin.stop:
                continue
            slab = [slice(None)] * 3
            slab[axis] = margin
            if border == "zeros":
                loops.fill(target[(..., *slab)], 0)
            else:
                runs = (whole[part] for whole, part in zip(box, slab, strict=True))
                target[(..., *slab)] = gather(x, [np.arange(part.start, part.stop) for part in runs], border)


def fold(problem: Convolution, padded: NDArray[Any], dx: NDArray[Any]) -> None:
    sums = padded.astype(dtypes.accumulator(dx.dtype, dx.dtype), copy=False)
    for dim, axis in enumerate(problem.axes, start=2):
        along = np.moveaxis(sums, dim, 0)
        margin = np.r_[: axis.before, axis.before + axis.size : len(along)]
        cells = along[axis.before : axis.before + axis.size]
        np.add.at(cells, border_cells(margin - axis.before, axis.size, problem.border), along[margin])
        sums = np.moveaxis(cells, 0, dim)
    dx[...] = sums
