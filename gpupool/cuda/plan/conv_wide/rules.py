"""Chooses the tile of conv_wide.cu: of those that fit, the one that costs a multiprocessor fewest clocks."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gpupool.cuda.plan import conv_costs, conv_direct, copy_engine, slices
from gpupool.cuda.plan.conv_wide import weights
from gpupool.cuda.plan.conv_wide.layout import Layer, Layout, Tile
from gpupool.cuda.plan.gpu import SECTOR_BYTES, WARP, Gpu
from gpupool.cuda.plan.rates import LAUNCH_CLOCKS, overlapped
from gpupool.cuda.plan.steps import C, ConvStep, W
from gpupool.cuda.plan.tensor_cores import Math
from gpupool.transposed import MOST_SEPARATE_PHASES

_WIDTHS = (256, 192, 160, 128, 96, 64)
_HEIGHTS = ((2, 1), (2, 2), (3, 1), (1, 1))  # teams, and the blocks of each
_MOST_WAITING_POSITIONS = 128
_START_CLOCKS = 3000
_TILE_CLOCKS = 600
_SENT_BYTES_A_CLOCK = 64
_ENCODING_CLOCKS = 3  # that a filter adds to a stage, mostly in shared memory
_STORE_CLOCKS = 3  # for a warp's cells to pass from shared memory through registers
_UNHIDDEN = 0.1  # the share of the lesser cost that fails to overlap with the greater
_MANY_WAVES = 8  # from which the last matters too little to compile another tile for
# Of the other ways to run a step with a spread.
_DIRECT_PRODUCTS_A_CLOCK = 80
_STACKED_CLOCKS = 48000  # for about ten launches
_STACKED_SLOWDOWN = 1.5
_MMA_SLOWDOWN = 2.5
_RIVAL_UNHIDDEN = 0.4


def best_tile(layer: Layer, gpu: Gpu) -> tuple[float, Tile]:
    """With the clocks of all its launches."""
    return min(_candidates(layer, gpu), key=lambda candidate: candidate[0])


def scatters(step: ConvStep) -> bool:
    """Whether a phase's results fill less than half of the sectors that they lie in."""
    return not step.result_is_channels_last and step.problem.axes[-1].spread > 2


def rival_clocks(step: ConvStep, how: Math, gpu: Gpu) -> float:
    """For a step with a spread, if it is declined: see `convolve_transposed`."""
    streaming, products = conv_costs.streaming(step, gpu), conv_costs.multiplying(step, how, gpu)
    if conv_direct.beats_phases(step, gpu):
        direct = step.terms / (_DIRECT_PRODUCTS_A_CLOCK * gpu.multiprocessors)
        return _START_CLOCKS + overlapped((direct, streaming), _RIVAL_UNHIDDEN)
    if scatters(step) or step.problem.spread > MOST_SEPARATE_PHASES:
        # Phases share a convolution, and a pass of its own interleaves them.
        interleaving = _STACKED_CLOCKS + conv_costs.moving(2 * step.y.nbytes, gpu)
        return interleaving + overlapped((_STACKED_SLOWDOWN * products, streaming), _RIVAL_UNHIDDEN)
    phases = step.problem.spread
    moving = conv_costs.moving(conv_costs.bytes_by_phase(step), gpu)
    return phases * (LAUNCH_CLOCKS + _START_CLOCKS) + overlapped((_MMA_SLOWDOWN * products, moving), _RIVAL_UNHIDDEN)


def _candidates(layer: Layer, gpu: Gpu) -> Iterator[tuple[float, Tile]]:
    step, how = layer.step, layer.math
    streaming = conv_costs.streaming(step, gpu)
    waits = conv_costs.multiplying(step, how, gpu) < 0.8 * streaming
    packing = conv_costs.packing(step, how, gpu) - (LAUNCH_CLOCKS if layer.packable else 0)
    for count in slices.counts(step, layer.chunk_cells):
        part = replace(layer, step=slices.sliced(step, count))
        fixed = _START_CLOCKS + slices.finishing_clocks(step, count, gpu)
        for tile, packs in _tiles(part, count):
            layout = Layout(part, tile, gpu)
            # Many tiles repay packed weights. If they wait for the memory, they also want more and smaller stages.
            is_clumsy = tile.encodes or (waits and tile.positions > _MOST_WAITING_POSITIONS)
            if layout.fits and not (is_clumsy and layout.tiles > 2 * gpu.multiprocessors):
                yield packs * packing + fixed + overlapped((_working_clocks(layout), streaming), _UNHIDDEN), tile


def _tiles(layer: Layer, count: int) -> Iterator[tuple[Tile, bool]]:
    """For so many slices, each with whether it needs a packing launch."""
    is_half = layer.math.itemsize == 2
    for width in _WIDTHS:
        is_readable = weights.in_place(layer.step.weight, width) is not None
        for teams, blocks in _HEIGHTS:
            yield Tile(teams, blocks, width, count), not (is_readable and is_half)
            if is_readable and not is_half:
                yield Tile(teams, blocks, width, count, encodes=True), False


def _working_clocks(layout: Layout) -> float:
    """A tile ends with stores that nothing hides."""
    layer, tile, gpu = layout.layer, layout.tile, layout.gpu
    stage = copy_engine.stage_clocks(tile.positions, tile.filters * layer.math.parts, layout.tiles, gpu)
    stage += tile.encodes * tile.filters * _ENCODING_CLOCKS
    ending = tile.positions * tile.filters * _sending_clocks(layer) + _TILE_CLOCKS
    by_phase = [steps * stage + ending for steps in layer.steps]
    waves = layout.tiles / layout.blocks
    if waves >= _MANY_WAVES:
        return (waves + 0.5) * sum(by_phase) / len(by_phase)
    rounds, longest = divmod(math.ceil(waves), len(by_phase))
    return rounds * sum(by_phase) + sum(by_phase[:longest])


def _sending_clocks(layer: Layer) -> float:
    """For one result."""
    y = layer.step.y
    along = y.steps[C] if layer.step.result_is_channels_last else y.steps[W] * layer.step.problem.axes[-1].spread
    gap = abs(along) or 1
    moving = min(gap * y.itemsize, SECTOR_BYTES) / _SENT_BYTES_A_CLOCK
    return moving if layer.result_map else moving + _STORE_CLOCKS / (WARP * layer.store_width)
