"""gpupool on host, CuPy and Dask arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import gpupool as gp
from gpupool.bench.contestants.base import Contestant, OnCupy, chunked
from gpupool.bench.workloads import Workload


class Gpupool(Contestant):
    """gpupool on host arrays, with whatever copies it chooses to make."""

    name = "gpupool"

    def __init__(self, workload: Workload, on_gpu: bool) -> None:
        super().__init__(workload, on_gpu)
        self.function = workload.function
        self.keywords = workload.keywords

    def run(self, *operands: Any) -> Sequence[Any]:
        if not self.workload.is_training:
            return [self.function(*operands, **self.keywords)]
        result, pullback = gp.vjp(self.function, *operands[:-1], **self.keywords)
        return [result, *pullback(operands[-1])]

    def upload(self, array: NDArray[Any]) -> Any:
        if self.workload.masked and (missing := np.isnan(array)).any():
            return np.ma.MaskedArray(array, missing)
        return array

    def download(self, result: Any) -> NDArray[Any]:
        return np.where(result.mask, np.nan, result.data) if np.ma.isMaskedArray(result) else np.asarray(result)


class GpupoolOnCupy(OnCupy, Gpupool):
    """gpupool on arrays that are already on the device."""


class GpupoolOnDask(Gpupool):
    """gpupool on a Dask array, from building the graph to the computed result."""

    def run(self, *operands: Any) -> Sequence[Any]:
        (lazy,) = super().run(chunked(self.workload, operands[0]), *operands[1:])
        return [lazy.compute()]


class NumpyInFloat64(Gpupool):
    """What results are checked against where there is no PyTorch."""

    name = "the NumPy backend in float64"

    def __init__(self, workload: Workload, on_gpu: bool) -> None:
        super().__init__(replace(workload, dtype="f64"), on_gpu)

    def upload(self, array: NDArray[Any]) -> Any:
        return array.astype(np.float64, copy=False)

    def run(self, *operands: Any) -> Sequence[Any]:
        with gp.use_backend("numpy"):
            return super().run(*operands)
