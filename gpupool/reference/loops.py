"""Copies and other elementwise steps, arranged so that NumPy runs them in long loops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool import dtypes
from gpupool.reference import halves
from gpupool.views import inverse, memory_order

FEW_CELLS = 2048  # arranging a step on fewer takes longer than the step
_SHORT_AXIS = 6


def copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    """target[...] = source, for one shape. It may take temporaries of that shape."""
    if target is source:
        return
    if target.size <= FEW_CELLS:
        target[...] = source
        return
    if source.dtype != target.dtype and halves.is_half(source.dtype):
        source = _in_memory_order(halves.widened, source)
    if source.dtype == dtypes.FLOAT32 and halves.is_half(target.dtype):
        source = _in_memory_order(lambda singles: halves.narrowed(dense(singles), target.dtype), source)
    if source.dtype == target.dtype and halves.is_half(target.dtype):
        source, target = source.view(np.uint16), target.view(np.uint16)
    update(_assign, target, source)


def fill(target: NDArray[Any], value: Any) -> None:
    update(_assign, target, np.array(value, target.dtype, ndmin=target.ndim))


def dense(array: NDArray[Any], dtype: dtypes.DType | None = None) -> NDArray[Any]:
    """`array` in row-major order and in `dtype`. It is copied only if need be."""
    result = workspace(array, dtype or array.dtype)
    copy(result, array)
    return result


def workspace(target: NDArray[Any], dtype: dtypes.DType) -> NDArray[Any]:
    """A dense array in which to compute what is then copied to `target`: if possible, `target` itself."""
    flags = target.flags
    return target if target.dtype == dtype and flags.c_contiguous and flags.aligned else np.empty(target.shape, dtype)


def strided(cells: NDArray[Any], shape: Sequence[int], steps: Sequence[int]) -> NDArray[Any]:
    """A view of a dense array, from its first cell on. NumPy checks that it stays within it."""
    strides = [step * cells.itemsize if extent > 1 else 0 for extent, step in zip(shape, steps, strict=True)]
    return np.ndarray(shape, cells.dtype, cells, 0, strides)


def update(step: Callable[[NDArray[Any], NDArray[Any]], Any], target: NDArray[Any], source: NDArray[Any]) -> None:
    """step(target, source), in place. NumPy starts a loop for each innermost run, so a short axis is taken apart."""
    axis = _short_axis(target, source) if target.size > FEW_CELLS else None
    if axis is None:
        step(target, source)
        return
    for index in range(target.shape[axis]):
        part = (slice(None),) * axis + (slice(index, index + 1),)
        update(step, target[part], source[part] if source.shape[axis] > 1 else source)


def kept(values: NDArray[Any], keeps: NDArray[np.bool_]) -> NDArray[Any]:
    """where(keeps, values, 0), as a product of their bits, which has no branch to mispredict."""
    bits: NDArray[Any] = values.view(f"i{values.itemsize}") * keeps
    return bits.view(values.dtype)


def _assign(target: NDArray[Any], source: NDArray[Any]) -> None:
    target[...] = source


def _short_axis(target: NDArray[Any], source: NDArray[Any]) -> int | None:
    """The innermost axis, if it is short and the next does not continue it in both arrays."""
    by_step = sorted([(abs(step), axis) for axis, step in enumerate(target.strides) if target.shape[axis] > 1])
    if len(by_step) < 2 or target.shape[by_step[0][1]] > _SHORT_AXIS:
        return None
    (_, inner), (_, outer) = by_step[:2]
    for array in (target, source):
        inner_step, outer_step = (array.strides[axis] * (array.shape[axis] > 1) for axis in (inner, outer))
        if outer_step != inner_step * target.shape[inner]:
            return inner
    return None


def _in_memory_order(convert: Callable[[NDArray[Any]], NDArray[Any]], array: NDArray[Any]) -> NDArray[Any]:
    order = memory_order(array)
    return convert(array.transpose(order)).transpose(inverse(order))
