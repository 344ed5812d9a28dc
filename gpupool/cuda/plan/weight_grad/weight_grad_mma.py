"""The weight gradient on the tensor cores. See weight_grad_mma.cu."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpupool import dtypes
from gpupool.cuda.plan import transform
from gpupool.cuda.plan.gpu import WARP
from gpupool.cuda.plan.launch import Context, Launch, constants, require, round_up
from gpupool.cuda.plan.steps import N, WeightGradientStep
from gpupool.cuda.plan.tensor_cores import BF16, EXACT, F16, FLUSH_TERMS, TF32, Math
from gpupool.cuda.plan.weight_grad import weight_grad_direct
from gpupool.cuda.plan.weight_grad.box import Box, Reading, Sides
from gpupool.cuda.plan.weight_grad.finish import partial_sums
from gpupool.cuda.plan.weight_grad.stream import (
    LAUNCH_CLOCKS,
    Outline,
    Part,
    Stream,
    Work,
    boxes_of,
    column_gap,
    even_splits,
    prepare,
    quickest,
)
from gpupool.problem import ceil_div
from gpupool.views import CHANNELS_LAST

_OCTET = 8
_MMA_FILTERS = 16
_MMA_CLOCKS = 6.2  # for which mma.sync holds a scheduler of an H100
_ENCODING_INSTRUCTIONS = {"F16": 0, "BF16": 0, "TF32": 1.5, "Exact": 5}
_MOST_PRODUCTS = 42  # of a warp in one step; each has four sums
_MOST_INSTRUCTIONS = 340  # mma.sync of a tile, which is unrolled
_MOST_STEPS = 16
_LONGEST_SUM = 2**16  # positions. The tensor cores truncate, so the error of a chain grows with its length.
_ADDRESS_REGISTERS = 44
_FINALISTS = 8
_DENSE_GROUP = 256  # filters times channels, from which the CUDA cores have no chance
_MEMORY_BYTES_A_CLOCK = 11
_CLEAR_GAIN = 0.8


@dataclass(frozen=True)
class Tile:
    """A warp's weights, how many warps lie along each side of the block's, and the tile of dy."""

    taps_h: int
    taps_w: int
    warp_filters: int
    warp_channels: int
    filter_warps: int
    channel_warps: int
    images: int = 1
    rows: int = 1
    columns: int = 16

    @property
    def octets(self) -> int:
        return int(ceil_div(self.warp_channels * self.taps_w, _OCTET))

    @property
    def products(self) -> int:
        return self.taps_h * self.warp_filters // _MMA_FILTERS * self.octets


@dataclass(frozen=True)
class _Choice:
    step: WeightGradientStep
    tile: Tile
    stream: Stream
    clocks: float
    splits: int


def plan(step: WeightGradientStep, context: Context) -> list[Launch]:
    require(context.gpu.capability >= 80, "it needs the tensor cores of sm_80 or later")
    require(step.x.itemsize <= 4, "it does not sum in float64")
    group = step.group_filters * step.group_channels
    context.prefer(group >= 4 and step.group_filters > 1, "a group has too few filters and channels")
    halves = BF16 if dtypes.is_bfloat16(step.x.dtype) else F16
    how = halves if step.x.itemsize == 2 else TF32 if step.problem.tf32 else EXACT
    choice = _choose(step, context, how)
    context.prefer(group >= _DENSE_GROUP or _beats_cuda_cores(choice.stream), "the CUDA cores are faster")
    copies, choice = _repacked_if_faster(step, choice, context, how)
    return [*copies, *_launches(choice, context, how)]


def _choose(step: WeightGradientStep, context: Context, how: Math) -> _Choice:
    step, outline = prepare(step, context.gpu)
    chosen = _best_tile(outline, how)
    require(chosen, "no tile fits")
    assert chosen
    tile = context.tile(chosen)
    stream = _stream_of(outline, how, tile)
    require(stream.blocks, "the tile does not fit")
    return _Choice(step, tile, stream, *stream.schedule(step.x.shape[N], step.problem.axes))


def _beats_cuda_cores(stream: Stream) -> bool:
    tile = weight_grad_direct.best_tile(stream.outline)
    return not tile or stream.nominal_clocks() < weight_grad_direct.stream_of(stream.outline, tile).nominal_clocks()


def _repacked_if_faster(
    step: WeightGradientStep, choice: _Choice, context: Context, how: Math
) -> tuple[list[Launch], _Choice]:
    """Rows that go cell by cell are dear, and a wide layer copies each many times: once to channels-last is cheaper."""
    names = [name for name in ("x", "dy") if not choice.stream.is_asynchronous(getattr(choice.stream, name))]
    if not names or context.forced or step.group_filters % _OCTET or step.group_channels % _OCTET:
        return [], choice
    packed = {name: context.scratch(getattr(step, name).shape, step.x.dtype, CHANNELS_LAST) for name in names}
    other = _choose(replace(step, x=packed.get("x", step.x), dy=packed.get("dy", step.dy)), context, how)
    moved = 2 * sum(view.nbytes for view in packed.values())
    copying = moved / (context.gpu.multiprocessors * _MEMORY_BYTES_A_CLOCK) + len(packed) * LAUNCH_CLOCKS
    if other.clocks + copying > _CLEAR_GAIN * choice.clocks:
        return [], choice
    return [launch for name, view in packed.items() for launch in transform.plan(getattr(step, name), view)], other


def _launches(choice: _Choice, context: Context, how: Math) -> list[Launch]:
    step, tile, dw = choice.step, choice.tile, choice.step.dw
    in_octets = choice.splits > 1 and step.group_channels % _OCTET == 0 and tile.warp_channels % _OCTET == 0
    run = _OCTET if in_octets else 1
    runs = dw.reshape((*dw.shape[:2], dw.shape[2] // run, run, *dw.shape[3:]))
    order = (0, 4, 5, 6, 2, 1, 3) if in_octets else (0, 4, 5, 6, 1, 2, 3)
    partials, finish = partial_sums(step.x.dtype, runs, context, choice.splits, order)
    run_starts = replace(
        partials, shape=partials.shape[:4] + partials.shape[5:], steps=partials.steps[:4] + partials.steps[5:]
    )
    own = constants(
        MATH=f"Math::{how.name}", WARP_FILTERS=tile.warp_filters, WARP_CHANNELS=tile.warp_channels, CHANNEL_RUN=run
    )
    summary = f"{tile.warp_filters} x {tile.warp_channels} a warp, as {how.name}"
    return [choice.stream.launch("weight_grad_mma", own, step, run_starts, (tile.rows, tile.columns), summary), *finish]


def _stream_of(outline: Outline, how: Math, tile: Tile) -> Stream:
    _, height, width = outline.axes
    filters, channels = tile.filter_warps * tile.warp_filters, tile.channel_warps * tile.warp_channels
    bundle = max(min(filters // outline.filters, channels // outline.channels, outline.groups), 1)
    part = Part(bundle, filters, channels, tile.taps_h, tile.taps_w)
    threads = WARP * tile.filter_warps * tile.channel_warps
    stride = width.stride // column_gap(outline, tile.taps_w)
    readings = Reading(2, _OCTET, how.unit, stride), Reading(2, _OCTET, how.unit, 1)
    x, dy = boxes_of(outline, part, Sides(tile.images, filters, tile.rows, tile.columns), readings, threads)

    passes = tile.images * tile.columns // (2 * how.unit)
    steps = passes * tile.rows
    new_rows = min(height.stride, tile.taps_h) if height.dilation == 1 else tile.taps_h
    x_rows = passes * (tile.taps_h + (tile.rows - 1) * new_rows)
    x_issue, x_banks = _gather_clocks(x, how, tile.warp_channels, tile.taps_w, stride, width.dilation, tile.columns)
    dy_issue, dy_banks = _gather_clocks(dy, how, tile.warp_filters, 1, 1, 1, tile.columns)
    masking = 2 * tile.octets * bool(width.out % tile.columns)
    flushing = 4 * tile.products * ceil_div(steps * _OCTET, FLUSH_TERMS) * (how.parts - 1)
    multiplying = tile.products * how.parts * _MMA_CLOCKS + 6 * bool(height.out % tile.rows)
    operands = 2 * (tile.taps_h * tile.octets + tile.warp_filters // _OCTET)
    packed = tile.octets * bool(tile.warp_channels % _OCTET)
    work = Work(
        threads,
        (4 * tile.products + operands) * how.parts + packed + _ADDRESS_REGISTERS,
        steps * (multiplying + dy_issue) + x_rows * (x_issue + masking) + flushing,
        steps * dy_banks + x_rows * x_banks,
        copy_parts=steps,
        tiles_a_sum=max(_LONGEST_SUM // (steps * 2 * how.unit), 1),
    )
    return Stream(outline, part, x, dy, work)


def _gather_clocks(
    box: Box, how: Math, channels: int, taps: int, stride: int, dilation: int, columns: int
) -> tuple[float, float]:
    """The issue clocks and the shared-memory clocks of `Gather::load` in gather.cuh."""
    octets, whole, planes = ceil_div(channels * taps, _OCTET), channels % _OCTET == 0, box.layout == "Planes"
    # The distinct cells that a lane needs from one channel, for two neighbouring positions.
    cells = len({spot * stride + tap * dilation for spot in (0, 1) for tap in range(taps)})
    cells = cells * channels // _OCTET if whole else 2 * octets
    conflicts = (min(math.gcd(stride, 4), 4) if planes else 1) if whole else 2
    if how.itemsize == 4:
        loads = cells * (0.6 if planes and whole else 1)
        return loads + cells * _ENCODING_INSTRUCTIONS[how.name], cells * conflicts * (1.4 if planes and taps > 1 else 1)
    if whole and (box.layout == "Pixels" or (planes and taps == stride == 1 and not box.skip and columns % 8 == 0)):
        return ceil_div(octets, 2), 4 * ceil_div(octets, 2)
    loads = 2 * cells * (0.7 if planes and whole else 1)
    return loads + 2 * octets, loads * conflicts


@functools.lru_cache(256)
def _best_tile(outline: Outline, how: Math) -> Tile | None:
    """Ranks the ways to cut the weight by their best of a few tiles, then tries every tile on the first ones."""

    stream_of = functools.partial(_stream_of, outline, how)

    def first_fit(weights: Tile) -> float:
        shapes = itertools.islice(_with_positions(outline, how, weights), 0, None, 3)
        return next(filter(math.isfinite, (stream_of(tile).nominal_clocks() for tile in shapes)), math.inf)

    finalists = sorted(_weight_tiles(outline, how), key=first_fit)[:_FINALISTS]
    return quickest((tile for weights in finalists for tile in _with_positions(outline, how, weights)), stream_of)


def _weight_tiles(outline: Outline, how: Math) -> Iterator[Tile]:
    _, height, width = outline.axes
    bundled = outline.groups if max(outline.filters, outline.channels) <= _MMA_FILTERS else 1
    filters = round_up(min(outline.filters * bundled, max(outline.filters, 32)), _MMA_FILTERS)
    channels = min(outline.channels * bundled, max(outline.channels, 32))
    channel_counts = [count for count in (8, 16, 32, 64) if count < channels + _OCTET]
    channel_counts += [channels] if channels % _OCTET and channels < 16 else []
    row_taps = {1, *(even_splits(height.kernel, most) for most in (4, 7))}
    column_taps = {even_splits(width.kernel, 9), min(width.kernel, 16)}
    column_taps |= {1} if width.dilation > 1 or width.stride >= width.kernel else set()
    most = _MOST_PRODUCTS // how.parts
    for warp in itertools.product(sorted(row_taps), sorted(column_taps), (16, 32, 64), channel_counts):
        tile = Tile(*warp, 1, 1)
        largest = tile.warp_filters >= min(filters, 64) and tile.warp_channels >= channels
        if tile.products > most or tile.warp_filters >= filters + _MMA_FILTERS:
            continue
        if 4 * tile.products < most and not largest and filters * channels >= 64 * 64:
            continue
        across, down = ceil_div(filters, tile.warp_filters), ceil_div(channels, tile.warp_channels)
        for warps in itertools.product({min(across, n) for n in (1, 2, 4, 8)}, {min(down, n) for n in (1, 2, 4, 8)}):
            if min(across * down, 4) <= math.prod(warps) * (1 + (across * down < 8)) and math.prod(warps) <= 8:
                yield replace(tile, filter_warps=warps[0], channel_warps=warps[1])


def _with_positions(outline: Outline, how: Math, tile: Tile) -> Iterator[Tile]:
    """From the largest down."""
    _, height, width = outline.axes
    spots = 2 * how.unit
    longest = min(max(_MOST_INSTRUCTIONS // (tile.products * how.parts), 1), _MOST_STEPS)
    seen = set()
    for steps in (longest, ceil_div(longest, 2), ceil_div(longest, 4), 1):
        for most_rows in (steps, ceil_div(steps, 2), ceil_div(steps, 4)) if tile.taps_h > 1 else (1, steps // 2, steps):
            rows = even_splits(height.out, max(most_rows, 1))
            passes = steps // rows
            wide = spots * even_splits(ceil_div(width.out, spots), passes)
            for columns in (wide, 2 * spots, spots, 8, 4 if width.out <= 4 else 8):
                images = max(passes * spots // max(columns, spots), 1) * max(spots // columns, 1)
                images = images if outline.mixes_images else max(spots // columns, 1)
                useful = columns <= passes * spots and (outline.mixes_images or images == 1)
                if useful and columns < width.out + spots and (images, rows, columns) not in seen:
                    seen.add((images, rows, columns))
                    yield replace(tile, images=images, rows=rows, columns=columns)
