"""Plans conv_wide.cu: wide 16-bit channels-last convolution, gathered by Hopper's copy engine."""

import math
from dataclasses import dataclass, replace

from gpupool.cuda.plan import slices, tensor_cores, transform
from gpupool.cuda.plan.gpu import Gpu
from gpupool.cuda.plan.launch import (
    Context,
    Declined,
    Launch,
    TensorMap,
    constants,
    divider,
    flatten,
    require,
    round_up,
)
from gpupool.cuda.plan.steps import C, ConvStep, D, H, N, W
from gpupool.cuda.plan.tensor_cores import L2_BYTES_A_CYCLE, UNIT_BYTES
from gpupool.problem import Axis, ceil_div
from gpupool.views import View

_THREADS = 288
_ROW_CELLS = 64  # the 128 bytes that the swizzle spans
_ROW_BYTES = 128
_SENT_ROWS = 16
_OUTGOING_BYTES = 8 * 2 * _SENT_ROWS * _ROW_BYTES
_LARGEST_COUNT = 2**31 - 1024  # coordinates are 32-bit, and a last tile overhangs
_TILE_CYCLES = 600
_BALANCED_PRODUCTS_A_BYTE = 127
# The limits of cuTensorMapEncodeIm2col. The last is by the tensor's rank, for its corners and for a tap's offsets.
_LARGEST_STRIDE_BYTES = 2**40 - 1
_LARGEST_WINDOW_STRIDE = 8
_OFFSET_BITS = {4: 8, 5: 5}


@dataclass(frozen=True)
class Tile:
    position_blocks: int  # of 64, for each of two warpgroups
    filters: int
    slices: int = 1  # of the channels

    @property
    def positions(self) -> int:
        return 128 * self.position_blocks

    @property
    def stage_bytes(self) -> int:
        return (self.positions + self.filters) * _ROW_BYTES


_TILES = (Tile(1, 256), Tile(2, 128), Tile(1, 192), Tile(1, 128), Tile(2, 64), Tile(1, 64))


def plan(step: ConvStep, context: Context) -> list[Launch]:
    how = _accept(step, context)
    tile = context.tile(min(_candidates(step), key=lambda tile: _cycles(step, tile, context.gpu)))
    repacking, weight = _with_readable_weight(step, context)
    part = slices.sliced(step, tile.slices, context.scratch)
    return [*repacking, _launch(part, weight, tile, how, context), *slices.finish(step, part.y)]


def _launch(step: ConvStep, weight: View, tile: Tile, how: tensor_cores.Math, context: Context) -> Launch:
    tiles = _tiles(step, tile)
    require(tiles < _LARGEST_COUNT, "tiles are counted in 32 bits")
    result_map = _result_map(step) if tile.slices == 1 else None
    maps = (_input_map(step, tile.positions), _weight_map(weight, tile.filters), result_map)
    stage_bytes = tile.stage_bytes + UNIT_BYTES  # with its two barriers
    stages = (context.gpu.shared_bytes - _OUTGOING_BYTES) // stage_bytes
    shared_bytes = _OUTGOING_BYTES + stages * stage_bytes
    macros = tensor_cores.family_constants(step, how) + constants(
        POSITION_BLOCKS=tile.position_blocks,
        TILE_FILTERS=tile.filters,
        TILE_STEPS=_steps(step),
        HAS_DEPTH=_has_depth(step),
        IS_EVEN=result_map is not None,
        IS_SLICED=tile.slices > 1,
        STAGES=stages,
        SHARED_BYTES=shared_bytes,
    )
    sizes = flatten(
        ((divider(axis.out), axis.kernel, axis.stride, axis.dilation, axis.before) for axis in _axes(step)),
        map(divider, (ceil_div(step.group_filters, tile.filters), step.groups)),
        (step.group_channels, step.group_filters, _positions(step), tiles),
        (step.bias.steps[0] if step.bias else 0, step.y.steps),
    )
    summary = f"Hopper copy engine ({how.name}): {tile.positions} positions x {tile.filters} filters, {stages} stages"
    grid, arrays = (min(tiles, context.gpu.multiprocessors),), (step.x, weight, step.y, step.bias)
    return Launch("conv_wide.cu", "conv_wide", macros, grid, _THREADS, arrays, sizes, shared_bytes, summary, maps)


def takes(step: ConvStep, gpu: Gpu) -> bool:
    try:
        _accept(step, Context(gpu, View.dense))
    except Declined:
        return False
    return True


def _accept(step: ConvStep, context: Context) -> tensor_cores.Math:
    x, y, problem, channels = step.x, step.y, step.problem, step.group_channels
    require(context.gpu.capability == 90, "it needs Hopper's copy engine")
    require(step.channels_last and x.dtype == y.dtype and y.itemsize == 2, "it takes only 16-bit channels-last data")
    how = tensor_cores.math_of(step, context)
    require(not problem.pool, "it fuses no pool")
    require(problem.border == "zeros" or not any(axis.is_padded for axis in problem.axes), "it pads only with zeros")
    is_aligned = x.vector_width(C) == y.vector_width(C) == how.unit and step.group_filters % how.unit == 0
    require(is_aligned, "each pixel's channels must be whole, aligned units of 16 bytes")
    require(step.groups == 1 or channels % _ROW_CELLS == 0, "a stage would hold another group's channels")
    require(max(_positions(step), *x.shape, *y.shape) < _LARGEST_COUNT, "its coordinates have 32 bits")
    _input_map(step, 1)
    is_full = 4 * channels >= 3 * round_up(channels, _ROW_CELLS) and step.group_filters >= 48
    context.prefer(is_full, "too few channels or filters would leave its stages half empty")
    # It fetches each cell once for each tap, which only many filters repay.
    rereads = problem.taps / math.prod(axis.stride for axis in problem.axes)
    context.prefer(step.group_filters > 64 or rereads < 3, "with few filters, rereading the input would cost too much")
    return how


def _positions(step: ConvStep) -> int:
    return step.x.shape[N] * math.prod(step.problem.outs)


def _steps(step: ConvStep) -> int:
    return int(step.problem.taps * ceil_div(step.group_channels, _ROW_CELLS))


def _tiles(step: ConvStep, tile: Tile) -> int:
    return int(ceil_div(_positions(step), tile.positions) * ceil_div(step.group_filters, tile.filters) * step.groups)


def _candidates(step: ConvStep) -> list[Tile]:
    """A layer that waits for the memory is better off with more and smaller stages."""
    most_blocks = 1 if step.terms < _BALANCED_PRODUCTS_A_BYTE * (step.x.nbytes + step.y.nbytes) else 2
    tiles = [tile for tile in _TILES if tile.position_blocks <= most_blocks]
    return [replace(tile, slices=count) for count in slices.counts(step, _ROW_CELLS) for tile in tiles]


def _cycles(step: ConvStep, tile: Tile, gpu: Gpu) -> float:
    """A stage waits for the tensor cores or for L2, and a tile ends with stores that nothing hides."""
    tiles = _tiles(step, tile) * tile.slices
    l2_rate = L2_BYTES_A_CYCLE * min(max(gpu.multiprocessors / tiles, 1), 1.5)
    products, fetching = tile.positions * tile.filters / 32, tile.stage_bytes / l2_rate
    stage = max(products, fetching) + 0.2 * min(products, fetching)
    each = _steps(step) / tile.slices * stage + products + _TILE_CYCLES
    return float(ceil_div(tiles, gpu.multiprocessors) * each + slices.finishing_cycles(step, tile.slices, gpu))


def _has_depth(step: ConvStep) -> bool:
    depth = step.problem.axes[0]
    return not (depth.is_identity and depth.size == 1)


def _axes(step: ConvStep) -> list[Axis]:
    """A lone window's stride does not matter, and so need not be one that the copy engine has."""
    return [axis if axis.out > 1 else replace(axis, stride=1) for axis in step.problem.axes]


def _strides(sizes: tuple[int, ...], steps: tuple[int, ...]) -> tuple[int, ...] | None:
    """In bytes, for the axes outside a dense innermost one. Each must be aligned, and clear the axes within it."""
    strides, least = [], 2 * sizes[0]
    for size, step in zip(sizes[1:], steps, strict=True):
        stride = 2 * step if size > 1 else least
        if stride % UNIT_BYTES or not least <= stride <= _LARGEST_STRIDE_BYTES:
            return None
        strides.append(stride)
        least = stride * size
    return tuple(strides)


def _even_step(view: View, *axes: int) -> int | None:
    """The one step that walks all of `axes`, innermost first, if there is one."""
    walked = [axis for axis in axes if view.shape[axis] > 1]
    step = expected = view.steps[walked[0]] if walked else 0
    for axis in walked:
        if view.steps[axis] != expected:
            return None
        expected *= view.shape[axis]
    return step


def _input_map(step: ConvStep, positions: int) -> TensorMap:
    spatial = (W, H, D) if _has_depth(step) else (W, H)
    axes = [_axes(step)[axis - D] for axis in spatial]
    sizes = tuple(step.x.shape[axis] for axis in (C, *spatial, N))
    strides = _strides(sizes, tuple(step.x.steps[axis] for axis in (*spatial, N)))
    require(strides, "the copy engine takes no flipped, broadcast or interleaved axis")
    assert strides
    # Windows start anywhere from the lower corner to the upper, which counts from the last cell.
    lower = tuple(-axis.before for axis in axes)
    upper = tuple(_upper_corner(axis) for axis in axes)
    limit = 1 << _OFFSET_BITS[len(sizes)]
    require(all(-limit <= 2 * corner < limit for corner in lower + upper), "the padding is beyond the copy engine")
    require(all(axis.span <= limit for axis in axes), "the window is wider than the copy engine reaches")
    require(all(axis.stride <= _LARGEST_WINDOW_STRIDE for axis in axes), "the stride is beyond the copy engine")
    return TensorMap(sizes, strides, positions, tuple(axis.stride for axis in axes), lower, upper)


def _upper_corner(axis: Axis) -> int:
    """That of the padding, unless it would admit more windows or fewer than the axis has."""
    last_start = int(axis.start(axis.out - 1)) - (axis.size - 1)
    return min(max(axis.after - (axis.span - 1), last_start), last_start + axis.stride - 1)


def _weight_map(weight: View, rows: int) -> TensorMap | None:
    """Channels, then taps, then the filters of all groups."""
    groups, filters, channels, *window = weight.shape
    tap_step, filter_step = _even_step(weight, 5, 4, 3), _even_step(weight, 1, 0)
    if weight.vector_width(2) * weight.itemsize < UNIT_BYTES or tap_step is None or filter_step is None:
        return None
    sizes = (channels, math.prod(window), groups * filters)
    strides = _strides(sizes, (tap_step, filter_step))
    return TensorMap(sizes, strides, rows) if strides else None


def _with_readable_weight(step: ConvStep, context: Context) -> tuple[list[Launch], View]:
    if _weight_map(step.weight, 1):
        return [], step.weight
    repacked = context.scratch(step.weight.shape, step.weight.dtype, (0, 1, 3, 4, 5, 2))
    return list(transform.plan(step.weight, repacked)), repacked


def _result_map(step: ConvStep) -> TensorMap | None:
    """Filters, then groups, so that a tile's overhang is dropped, then positions if they are evenly spaced."""
    pixel_step = _even_step(step.y, W, H, D, N)
    sizes = (step.group_filters, step.groups, _positions(step))
    strides = None if pixel_step is None else _strides(sizes, (step.group_filters, pixel_step))
    return TensorMap(sizes, strides, _SENT_ROWS) if strides else None
