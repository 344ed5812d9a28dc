"""Kernels that take some arrays as tensor maps, which the driver encodes for one address at a time."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpupool.cuda import device
from gpupool.cuda.plan.launch import TensorMap
from gpupool.errors import BackendError

_MAP_BYTES = 128
_ROW_CELLS = 64
_CACHED_ADDRESSES = 64  # for each map of each launch


def with_maps(kernel: device.Kernel, maps: Sequence[TensorMap | None], device_id: int) -> device.Kernel:
    """`kernel`, but with its first pointers turned into maps. A map holds no data, so it never goes stale."""
    encoders = [
        functools.lru_cache(_CACHED_ADDRESSES)(functools.partial(_encode, layout, device_id)) if layout else int
        for layout in maps
    ]
    count = len(encoders)

    def launch(grid: tuple[int, ...], block: tuple[int], arguments: tuple[Any, ...], shared_mem: int) -> None:
        encoded = [encode(address) for encode, address in zip(encoders, arguments, strict=False)]
        kernel(grid, block, (*encoded, *arguments[count:]), shared_mem=shared_mem)

    return launch


def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _encode(layout: TensorMap, device_id: int, address: int) -> np.void:
    driver = _driver()
    # The driver wants a current context, which a new thread lacks.
    device.cupy().cuda.runtime.setDevice(device_id)
    tensor = (
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(layout.sizes),
        address,
        [driver.cuuint64_t(size) for size in layout.sizes],
        [driver.cuuint64_t(stride) for stride in layout.strides],
    )
    manner = (
        [driver.cuuint32_t(step) for step in (1, *(layout.window_strides or (1,)), 1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if layout.window_strides:
        corners = list(layout.lower_corner), list(layout.upper_corner)
        status, encoded = driver.cuTensorMapEncodeIm2col(*tensor, *corners, _ROW_CELLS, layout.rows, *manner)
    else:
        box = [driver.cuuint32_t(size) for size in (_ROW_CELLS, 1, layout.rows)]
        status, encoded = driver.cuTensorMapEncodeTiled(*tensor, box, *manner)
    if status:
        raise BackendError(f"the driver cannot encode {layout}: {status.name}")
    return np.void(ctypes.string_at(encoded.getPtr(), _MAP_BYTES))
