"""Reduces windows along one axis, in a number of passes that grows with the logarithm of their length.

Nothing is ever subtracted, so a NaN or a huge value stays inside its own windows.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpupool.problem import Axis, ceil_div

_SHORTEST_BIN = 5
_LONGEST_BIN = 256  # one running sum of more would lose digits

# Arrays of one shape: the values, and their positions or counts if the reducer has any.
State: TypeAlias = tuple[NDArray[Any], ...]


class Reducer(NamedTuple):
    """`join` is associative, and its first state's cells come first. Padding counts as `identity`."""

    identity: tuple[Any, ...]
    join: Callable[[State, State], State]
    ufunc: np.ufunc | None = None  # if `join` is just this, on each array


def elementwise(ufunc: np.ufunc, identity: Any) -> Reducer:
    return Reducer((identity, identity), lambda a, b: tuple(map(ufunc, a, b)), ufunc)


SUM = elementwise(np.add, 0)


def slide(state: State, dim: int, axis: Axis, reducer: Reducer) -> State:
    """The state of each of the axis's windows along dimension `dim`."""
    if axis.is_identity:
        return state
    if axis.bins:
        windows = np.arange(axis.out)
        return reduce_runs(state, dim, axis.start(windows), axis.stop(windows), reducer)
    if axis.is_padded:
        cells, axis = _without_idle_taps(axis).part(range(axis.out))
        before = min(axis.before, axis.reach)
        state = _padded(_every(state, dim, cells.start, len(cells), 1), dim, before, axis.reach, reducer)
        if axis.stride == 1 and axis.span <= axis.out and len(state) == 1 and state[0].size:
            return (_slide_as_one_row(state[0], dim, axis, reducer),)
    if reducer.ufunc and _are_bins(axis) and (reducer.ufunc is np.add or not _is_innermost(state[0], dim)):
        covered = _every(state, dim, 0, axis.out * axis.kernel, 1)
        return tuple(_reduce_bins(array, dim, axis.out, reducer.ufunc) for array in covered)
    return _halve(state, dim, axis.out, axis.kernel, axis.stride if axis.out > 1 else 0, axis.dilation, reducer)


def _slide_as_one_row(dense: NDArray[Any], dim: int, axis: Axis, reducer: Reducer) -> NDArray[Any]:
    """NumPy starts a loop for each row, so short rows go faster end to end. Windows that span two are left out."""
    row, step = dense.ravel("K"), dense.strides[dim] // dense.itemsize * axis.dilation
    (slid,) = _halve((row,), 0, row.size - (axis.kernel - 1) * step, axis.kernel, 1, step, reducer)
    return np.ndarray((*dense.shape[:dim], axis.out, *dense.shape[dim + 1 :]), slid.dtype, slid, 0, dense.strides)


def _are_bins(axis: Axis) -> bool:
    adjacent = axis.dilation == 1 and (axis.kernel == axis.stride or axis.out == 1)
    return adjacent and _SHORTEST_BIN <= axis.kernel <= _LONGEST_BIN


def _is_innermost(array: NDArray[Any], dim: int) -> bool:
    return abs(array.strides[dim]) == array.itemsize


def _reduce_bins(array: NDArray[Any], dim: int, out: int, ufunc: np.ufunc) -> Any:
    """Windows that lie side by side take one pass."""
    bins = array.reshape(*array.shape[:dim], out, array.shape[dim] // out, *array.shape[dim + 1 :])
    if _is_innermost(array, dim):  # where `reduce` would start a loop for each window
        return np.einsum(bins, range(bins.ndim), [axis for axis in range(bins.ndim) if axis != dim + 1])
    return ufunc.reduce(bins, dim + 1)


def _without_idle_taps(axis: Axis) -> Axis:
    """Drops the taps that are padding in every window, so that a vast window costs no more than the cells under it."""
    first = min(max(ceil_div(-axis.start(axis.out - 1), axis.dilation), 0), axis.kernel - 1)
    last = min(ceil_div(axis.size - axis.start(0), axis.dilation), axis.kernel)
    return replace(axis, kernel=max(last - first, 1), before=axis.before - first * axis.dilation)


def reduce_runs(state: State, dim: int, starts: NDArray[Any], stops: NDArray[Any], reducer: Reducer) -> State:
    """The state of each run of cells. They are laid side by side, and the shorter ones are filled up."""
    size, longest = state[0].shape[dim], max(int((stops - starts).max()), 1)
    cells = starts[:, None] + np.arange(longest)
    cells = np.where(cells < stops[:, None], cells, size).ravel()
    runs = tuple(array.take(cells, dim) for array in _padded(state, dim, 0, size + 1, reducer))
    return _halve(runs, dim, len(starts), longest, longest, 1, reducer)


def _halve(state: State, dim: int, out: int, taps: int, stride: int, dilation: int, reducer: Reducer) -> State:
    """Joins neighbouring taps into pairs, at only the places where a pair starts; then the window is half as long."""
    tail = None  # the odd taps that were left over, joined
    while taps > 1:
        if taps % 2:
            last = _every(state, dim, (taps - 1) * dilation, out, stride)
            tail = reducer.join(last, tail) if tail else last
        taps //= 2
        pair_dilation = 2 * dilation if taps > 1 else 0
        spacing = math.gcd(stride, pair_dilation) or 1
        count = ((out - 1) * stride + (taps - 1) * pair_dilation) // spacing + 1
        state = reducer.join(_every(state, dim, 0, count, spacing), _every(state, dim, dilation, count, spacing))
        stride, dilation = stride // spacing, pair_dilation // spacing
    state = _every(state, dim, 0, out, stride)
    return reducer.join(state, tail) if tail else state


def _every(state: State, dim: int, start: int, count: int, step: int) -> State:
    index = (slice(None),) * dim + (slice(start, start + (count - 1) * step + 1, step or 1),)
    return tuple(array[index] for array in state)


def _padded(state: State, dim: int, before: int, length: int, reducer: Reducer) -> State:
    results = []
    for array, identity in zip(state, reducer.identity, strict=False):
        padded = np.empty_like(array, shape=(*array.shape[:dim], length, *array.shape[dim + 1 :]))
        along, end = padded.swapaxes(0, dim), before + array.shape[dim]
        along[:before] = along[end:] = identity
        along[before:end] = array.swapaxes(0, dim)
        results.append(padded)
    return tuple(results)
