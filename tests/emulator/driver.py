"""The driver's tensor-map encoders, with their documented limits, in the format that ptx/bulk.cuh reads."""

import contextlib
import ctypes
import struct

from cuda.bindings import driver

_CORNER_LIMITS = {3: 2**15, 4: 2**7, 5: 2**4}


class Driver:
    """cuda.bindings.driver, but for the two encoders."""

    def __getattr__(self, name):
        return getattr(driver, name)

    def cuTensorMapEncodeTiled(self, *arguments):
        _check_types(driver.cuTensorMapEncodeTiled, arguments)
        cells, middle, rows = map(int, arguments[5])
        assert (cells, middle) == (64, 1)
        assert 0 < rows <= 256
        return _encode(*arguments[:5], *arguments[6:], rows=rows)

    def cuTensorMapEncodeIm2col(self, *arguments):
        _check_types(driver.cuTensorMapEncodeIm2col, arguments)
        _, rank, _, sizes, _, lower, upper, cells, rows = arguments[:9]
        assert cells == 64
        assert 0 < rows <= 1024
        assert all(-_CORNER_LIMITS[rank] <= corner < _CORNER_LIMITS[rank] for corner in (*lower, *upper))
        assert all(int(size) + high > low for size, low, high in zip(sizes[1:-1], lower, upper, strict=True))
        return _encode(*arguments[:5], *arguments[9:], rows=rows, lower=lower, upper=upper)


def _check_types(real, arguments):
    """The real binding converts its arguments before it finds that there is no driver."""
    with contextlib.suppress(RuntimeError):
        real(*arguments)


def _encode(dtype, rank, address, sizes, strides, steps, interleave, swizzle, _, fill, *, rows, lower=(), upper=()):
    sizes, strides, steps = [*map(int, sizes)], [2, *map(int, strides)], [*map(int, steps)]
    assert dtype.name.endswith("UINT16")
    assert swizzle.name.endswith("128B")
    assert not interleave
    assert not fill
    assert len(sizes) == len(strides) == len(steps) == rank
    assert address % 16 == 0
    assert all(0 < size <= 2**32 for size in sizes)
    assert all(0 < step <= 8 for step in steps)
    for inner_size, inner_stride, stride in zip(sizes, strides, strides[1:], strict=False):
        assert stride % 16 == 0
        assert inner_size * inner_stride <= stride < 2**40
    fields = (address, *_padded(strides, 5), *_padded(sizes, 5), rank, bool(lower), rows)
    corners = (*_padded(steps[1:-1], 3), *_padded(lower, 3), *_padded(upper, 3))
    encoded = driver.CUtensorMap()
    ctypes.memmove(encoded.getPtr(), struct.pack("=Q5q5I3i9h30x", *fields, *corners), 128)
    return driver.CUresult.CUDA_SUCCESS, encoded


def _padded(values, length):
    return [*values, *[0] * (length - len(values))]
