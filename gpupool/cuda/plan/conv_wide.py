"""Plans conv_wide.cu: wide 16-bit channels-last convolution, gathered by Hopper's copy engine."""

import math
from dataclasses import dataclass, replace

from gpupool.cuda.plan import copy_engine, slices, tensor_cores, transform
from gpupool.cuda.plan.copy_engine import LARGEST_COUNT, ROW_BYTES, ROW_CELLS, THREADS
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
from gpupool.cuda.plan.steps import ConvStep
from gpupool.cuda.plan.tensor_cores import UNIT_BYTES
from gpupool.problem import ceil_div
from gpupool.views import View

_SENT_ROWS = 16
_OUTGOING_BYTES = 8 * 2 * _SENT_ROWS * ROW_BYTES
_TILE_CLOCKS = 600
_BALANCED_PRODUCTS_A_BYTE = 127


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
        return (self.positions + self.filters) * ROW_BYTES


_TILES = (Tile(1, 256), Tile(2, 128), Tile(1, 192), Tile(1, 128), Tile(2, 64), Tile(1, 64))


def plan(step: ConvStep, context: Context) -> list[Launch]:
    how = _accept(step, context)
    tile = context.tile(min(_candidates(step), key=lambda tile: _clocks(step, tile, context.gpu)))
    repacking, weight = _with_readable_weight(step, context)
    part = slices.sliced(step, tile.slices, context.scratch)
    return [*repacking, _launch(part, weight, tile, how, context), *slices.finish(step, part.y)]


def _launch(step: ConvStep, weight: View, tile: Tile, how: tensor_cores.Math, context: Context) -> Launch:
    tiles = _tiles(step, tile)
    require(tiles < LARGEST_COUNT, "tiles are counted in 32 bits")
    result_map = copy_engine.pixel_map(step.y, step.groups, _SENT_ROWS) if tile.slices == 1 else None
    maps = (copy_engine.input_map(step.problem, step.x, tile.positions), _weight_map(weight, tile.filters), result_map)
    stage_bytes = tile.stage_bytes + UNIT_BYTES  # with its two barriers
    stages = (context.gpu.shared_bytes - _OUTGOING_BYTES) // stage_bytes
    shared_bytes = _OUTGOING_BYTES + stages * stage_bytes
    macros = tensor_cores.family_constants(step, how) + constants(
        POSITION_BLOCKS=tile.position_blocks,
        TILE_FILTERS=tile.filters,
        TILE_STEPS=_steps(step),
        HAS_DEPTH=step.problem.has_depth,
        IS_EVEN=result_map is not None,
        IS_SLICED=tile.slices > 1,
        STAGES=stages,
        SHARED_BYTES=shared_bytes,
    )
    sizes = flatten(
        copy_engine.window_words(step.problem),
        map(divider, (ceil_div(step.group_filters, tile.filters), step.groups)),
        (step.group_channels, step.group_filters, copy_engine.positions(step.y), tiles),
        (step.bias.steps[0] if step.bias else 0, step.y.steps),
    )
    summary = f"Hopper copy engine ({how.name}): {tile.positions} positions x {tile.filters} filters, {stages} stages"
    grid, arrays = (min(tiles, context.gpu.multiprocessors),), (step.x, weight, step.y, step.bias)
    return Launch("conv_wide.cu", "conv_wide", macros, grid, THREADS, arrays, sizes, shared_bytes, summary, maps)


def takes(step: ConvStep, gpu: Gpu) -> bool:
    try:
        _accept(step, Context(gpu, View.dense))
    except Declined:
        return False
    return True


def _accept(step: ConvStep, context: Context) -> tensor_cores.Math:
    problem, channels = step.problem, step.group_channels
    require(not problem.pool, "it fuses no pool")
    copy_engine.accept(problem, step.x, step.y, step.groups, context.gpu)
    how = tensor_cores.math_of(step, context)
    require(step.groups == 1 or channels % ROW_CELLS == 0, "a stage would hold another group's channels")
    is_full = 4 * channels >= 3 * round_up(channels, ROW_CELLS) and step.group_filters >= 48
    context.prefer(is_full, "too few channels or filters would leave its stages half empty")
    # It fetches each cell once for each tap, which only many filters repay.
    rereads = problem.taps / math.prod(axis.stride for axis in problem.axes)
    context.prefer(step.group_filters > 64 or rereads < 3, "with few filters, rereading the input would cost too much")
    return how


def _steps(step: ConvStep) -> int:
    return step.problem.taps * ceil_div(step.group_channels, ROW_CELLS)


def _tiles(step: ConvStep, tile: Tile) -> int:
    runs = ceil_div(copy_engine.positions(step.y), tile.positions)
    return runs * ceil_div(step.group_filters, tile.filters) * step.groups


def _candidates(step: ConvStep) -> list[Tile]:
    """A layer that waits for the memory is better off with more and smaller stages."""
    most_blocks = 1 if step.terms < _BALANCED_PRODUCTS_A_BYTE * (step.x.nbytes + step.y.nbytes) else 2
    tiles = [tile for tile in _TILES if tile.position_blocks <= most_blocks]
    return [replace(tile, slices=count) for count in slices.counts(step, ROW_CELLS) for tile in tiles]


def _clocks(step: ConvStep, tile: Tile, gpu: Gpu) -> float:
    """A tile ends with stores that nothing hides."""
    tiles = _tiles(step, tile) * tile.slices
    stage = copy_engine.stage_clocks(tile.positions, tile.filters, tiles, gpu)
    each = _steps(step) / tile.slices * stage + tile.positions * tile.filters / 32 + _TILE_CLOCKS
    return float(ceil_div(tiles, gpu.multiprocessors) * each + slices.finishing_clocks(step, tile.slices, gpu))


def _weight_map(weight: View, rows: int) -> TensorMap | None:
    """Channels, then taps, then the filters of all groups."""
    groups, filters, channels, *window = weight.shape
    tap_step, filter_step = copy_engine.even_step(weight, 5, 4, 3), copy_engine.even_step(weight, 1, 0)
    if weight.vector_width(2) * weight.itemsize < UNIT_BYTES or tap_step is None or filter_step is None:
        return None
    sizes = (channels, math.prod(window), groups * filters)
    strides = copy_engine.byte_strides(sizes, (tap_step, filter_step))
    return TensorMap(sizes, strides, rows) if strides else None


def _with_readable_weight(step: ConvStep, context: Context) -> tuple[list[Launch], View]:
    if _weight_map(step.weight, 1):
        return [], step.weight
    repacked = context.scratch(step.weight.shape, step.weight.dtype, (0, 1, 3, 4, 5, 2))
    return list(transform.plan(step.weight, repacked)), repacked
