"""The NumPy backend: the reference for the kernels, and the fallback where there is no GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpupool.dtypes import DType
from gpupool.engine import Task
from gpupool.reference import activations, borders, conv, pool, unpool
from gpupool.views import Order, inverse


class NumpyEngine:
    convolve = staticmethod(conv.convolve)
    weight_gradient = staticmethod(conv.weight_gradient)
    pool = staticmethod(pool.pool)
    unpool = staticmethod(unpool.unpool)
    fold = staticmethod(borders.fold)
    transform = staticmethod(activations.transform)
    times_slope = staticmethod(activations.times_slope)

    def empty(self, shape: Sequence[int], dtype: DType, order: Order | None = None) -> NDArray[Any]:
        order = order or tuple(range(len(shape)))
        return np.empty([shape[axis] for axis in order], dtype).transpose(inverse(order))


def run(task: Task, *arrays: NDArray[Any] | None) -> tuple[Any, ...]:
    # NaN and Inf are results like any other, as they are on the GPU.
    with np.errstate(all="ignore"):
        return task(NumpyEngine(), *arrays)
