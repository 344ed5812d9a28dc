"""Reading an array as if it were padded, and the gradient of that."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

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
    """As `gather` for runs of positions, but cells move as slices, which is several times faster."""
    along = [_pieces(run, size, border) for run, size in zip(box, x.shape[-3:], strict=True)]
    if not all(along):
        target[...] = gather(x, [np.arange(run.start, run.stop) for run in box], border)
        return
    for pieces in itertools.product(*([piece for piece in pieces if piece.cells] for pieces in along)):
        places, cells = zip(*pieces, strict=True)
        loops.copy(target[(..., *places)], x[(..., *cells)])
    for later_axes, pieces in enumerate(reversed(along)):
        for places in (piece.places for piece in pieces if not piece.cells):
            loops.fill(target[(..., places, *[slice(None)] * later_axes)], 0)


class _Piece(NamedTuple):
    """`places` in a run hold `cells`: as many, or one that is repeated, or zeros if there are none."""

    places: slice
    cells: slice | None


@functools.lru_cache(256)
def _pieces(run: range, size: int, border: str) -> list[_Piece]:
    """What lies before, on and after an axis. Nothing, if a margin is so wide that it turns or starts again."""
    pieces = []
    ends = sorted({run.start, run.stop, *(end for end in (0, size) if end in run)})
    for start, stop in itertools.pairwise(ends):
        cells: slice | None = slice(start, stop) if 0 <= start < size else None
        if cells is None and border != "zeros":
            mirrored = border_cells(np.arange(start, stop), size, border)
            first, last = int(mirrored[0]), int(mirrored[-1])
            step = 1 if first <= last else -1
            if (np.diff(mirrored) != (step if first != last else 0)).any():
                return []
            cells = slice(first, last + step if last + step >= 0 else None, step)
        pieces.append(_Piece(slice(start - run.start, stop - run.start), cells))
    return pieces


def fold(problem: Convolution, padded: NDArray[Any], dx: NDArray[Any]) -> None:
    sums = padded.astype(dtypes.accumulator(dx.dtype, dx.dtype), copy=False)
    for dim, axis in enumerate(problem.axes, start=2):
        along = np.moveaxis(sums, dim, 0)
        margin = np.r_[: axis.before, axis.before + axis.size : len(along)]
        cells = along[axis.before : axis.before + axis.size]
        np.add.at(cells, border_cells(margin - axis.before, axis.size, problem.border), along[margin])
        sums = np.moveaxis(cells, 0, dim)
    dx[...] = sums
