"""Reading an array as if it were padded, and the gradient of that."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import dtypes
from gpupool.problem import Convolution, border_cells
from gpupool.views import window


def gather(x: NDArray[Any], positions: Sequence[NDArray[np.int64]], border: str) -> NDArray[Any]:
    """The cells at every combination of `positions` on x's three spatial axes, which `border` extends."""
    cells = np.ix_(*(border_cells(along, size, border) for along, size in zip(positions, x.shape[-3:], strict=True)))
    gathered: NDArray[Any] = x[(..., *cells)]
    gathered[..., (cells[0] | cells[1] | cells[2]) < 0] = 0
    return gathered


def copy_box(x: NDArray[Any], box: Sequence[range], border: str, target: NDArray[Any]) -> None:
    """As `gather` for runs of positions, but the real cells move as one slice, which is several times faster."""
    real = [range(max(run.start, 0), max(min(run.stop, size), 0)) for run, size in zip(box, x.shape[-3:], strict=True)]
    inner = [
        range(cells.start - run.start, cells.stop - run.start) if cells else range(0)
        for cells, run in zip(real, box, strict=True)
    ]
    window(target, inner)[...] = window(x, real)
    for axis, run in enumerate(box):
        for margin in (range(inner[axis].start), range(inner[axis].stop, len(run))):
            if not margin:
                continue
            slab = [margin if other == axis else range(len(box[other])) for other in range(3)]
            if border == "zeros":
                window(target, slab)[...] = 0
            else:
                positions = [np.arange(part.start, part.stop) + box[i].start for i, part in enumerate(slab)]
                window(target, slab)[...] = gather(x, positions, border)


def fold(problem: Convolution, padded: NDArray[Any], dx: NDArray[Any]) -> None:
    sums = padded.astype(dtypes.accumulator(dx.dtype, dx.dtype), copy=False)
    for dim, axis in enumerate(problem.axes, start=2):
        along = np.moveaxis(sums, dim, 0)
        margin = np.r_[: axis.before, axis.before + axis.size : len(along)]
        cells = along[axis.before : axis.before + axis.size]
        np.add.at(cells, border_cells(margin - axis.before, axis.size, problem.border), along[margin])
        sums = np.moveaxis(cells, 0, dim)
    dx[...] = sums
