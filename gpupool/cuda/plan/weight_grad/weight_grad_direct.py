"""The weight gradient on the CUDA cores. See weight_grad_direct.cu."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpupool.cuda.plan.gpu import WARP
from gpupool.cuda.plan.launch import Context, Launch, constants, power_of_two_below, require
from gpupool.cuda.plan.steps import N, WeightGradientStep
from gpupool.cuda.plan.weight_grad.box import Box, Reading, Sides, Source
from gpupool.cuda.plan.weight_grad.finish import partial_sums
from gpupool.cuda.plan.weight_grad.stream import (
    Outline,
    Part,
    Stream,
    Work,
    boxes_of,
    column_gap,
    even_splits,
    prepare,
    window_gap,
)
from gpupool.problem import ceil_div
from gpupool.views import WIDEST_ACCESS

_MOST_SUMS = {4: 64, 8: 36}  # of a thread, by their size
_MOST_PRODUCTS = 1800  # of a patch, which is unrolled
_MOST_COPIES = 64  # likewise
_WIDEST_SPAN = 40
_LONGEST_SUM = 4096  # float32 terms in one chain of additions
_THREADS = range(64, 257)
_ADDRESS_REGISTERS = 40
_BANK_BYTES = 128
_FINALISTS = 4


@dataclass(frozen=True)
class Tile:
    """A thread's weights and patch, then how many threads lie along each side of the block's."""

    taps_h: int
    taps_w: int
    own_filters: int
    own_channels: int
    patch_rows: int = 1
    patch_columns: int = 1
    bundle: int = 1
    filter_lanes: int = 1
    channel_lanes: int = 1
    images: int = 1
    row_lanes: int = 1
    column_lanes: int = 1
    passes: int = 1

    @property
    def sums(self) -> int:
        return self.own_filters * self.own_channels * self.taps_h * self.taps_w

    @property
    def products(self) -> int:
        return self.sums * self.patch_rows * self.patch_columns

    @property
    def owners(self) -> int:
        return self.bundle * self.filter_lanes * self.channel_lanes

    @property
    def threads(self) -> int:
        return self.owners * self.images * self.row_lanes * self.column_lanes


def plan(step: WeightGradientStep, context: Context) -> list[Launch]:
    step, outline = prepare(step, context.gpu)
    chosen = best_tile(outline)
    require(chosen, "no tile fits")
    assert chosen
    tile = context.tile(chosen)
    stream = stream_of(outline, tile)
    require(stream.blocks, "the tile does not fit")
    _, splits = stream.schedule(step.x.shape[N], step.problem.axes)
    partials, finish = partial_sums(step.x.dtype, step.dw, context, splits, tuple(range(step.dw.ndim)))
    x_reading, dy_reading = _readings(outline, tile)
    own = constants(
        OWN_FILTERS=tile.own_filters,
        OWN_CHANNELS=tile.own_channels,
        PATCH_ROWS=tile.patch_rows,
        PATCH_COLUMNS=tile.patch_columns,
        PASSES=tile.passes,
        OWNERS_FIRST=outline.x.channels_last or outline.dy.channels_last,
        X_READ=x_reading.vector,
        DY_READ=dy_reading.vector,
    )
    patch = tile.patch_rows, tile.patch_columns
    summary = f"{tile.sums} sums and {patch[0]}x{patch[1]} positions a thread"
    return [stream.launch("weight_grad_direct", own, step, partials, patch, summary), *finish]


def _readings(outline: Outline, tile: Tile) -> tuple[Reading, Reading]:
    def reading(source: Source, columns: int, lanes: int) -> Reading:
        vector = 1 if source.channels_last else math.gcd(columns, WIDEST_ACCESS // source.itemsize)
        # A warp that stays within one pixel needs no gap.
        return Reading(vector, vector, power_of_two_below(2 * lanes - 1) * (tile.owners < WARP), columns)

    stride = outline.axes[2].stride // column_gap(outline, tile.taps_w)
    return (
        reading(outline.x, tile.patch_columns * stride, tile.bundle * tile.channel_lanes),
        reading(outline.dy, tile.patch_columns, tile.bundle * tile.filter_lanes),
    )


def _halo(outline: Outline, tile: Tile) -> tuple[int, int]:
    """The rows and columns of x's box under a patch."""
    _, height, width = outline.axes
    rows = (tile.patch_rows - 1) * height.stride + (tile.taps_h - 1) * height.dilation
    columns = (tile.patch_columns - 1) * width.stride + (tile.taps_w - 1) * width.dilation
    return rows // window_gap(height, tile.taps_h) + 1, columns // column_gap(outline, tile.taps_w) + 1


def _patch_clocks(outline: Outline, tile: Tile) -> tuple[float, float]:
    """A warp's issue clocks for one patch, and the clocks for which it keeps shared memory busy."""
    itemsize, (_, height, width) = outline.x.itemsize, outline.axes
    rows, columns = _halo(outline, tile)
    rows = min(rows, tile.patch_rows * tile.taps_h)
    lines = (tile.own_channels * rows, columns), (tile.own_filters * tile.patch_rows, tile.patch_columns)
    ragged = (height.out % tile.patch_rows > 0) + (width.out % tile.patch_columns > 0)
    issue, banks = tile.products * (2 if itemsize == 8 else 1) * (1 + 0.05 * ragged) + 10, 0.0
    for (count, length), reading in zip(lines, _readings(outline, tile), strict=True):
        reads = count * (ceil_div(length, reading.vector) + (length > reading.cluster and reading.vector > 1))
        issue += reads + count * length * (itemsize == 2)
        # Lanes that are an even number of vectors apart meet on the same banks.
        apart = reading.vector if outline.x.channels_last else math.gcd(reading.cluster, WARP)
        banks += reads * max(apart * itemsize * WARP / _BANK_BYTES, 1)
    return issue, banks


def stream_of(outline: Outline, tile: Tile) -> Stream:
    filters, channels = tile.filter_lanes * tile.own_filters, tile.channel_lanes * tile.own_channels
    part = Part(tile.bundle, tile.bundle * filters, tile.bundle * channels, tile.taps_h, tile.taps_w)
    columns = tile.passes * tile.column_lanes * tile.patch_columns
    sides = Sides(tile.images, part.filters, tile.row_lanes * tile.patch_rows, columns)
    x, dy = boxes_of(outline, part, sides, _readings(outline, tile), tile.threads)
    issue, banks = _patch_clocks(outline, tile)
    sum_bytes = max(outline.x.itemsize, 4)
    terms = tile.passes * tile.patch_rows * tile.patch_columns
    work = Work(
        tile.threads,
        _registers(outline, tile) + _copy_registers(outline, x, dy),
        issue * tile.passes,
        banks * tile.passes,
        copy_parts=1,
        tiles_a_sum=max(_LONGEST_SUM * (1 if sum_bytes == 4 else 256) // terms, 1),
        least_shared_bytes=tile.sums * (tile.threads | 1) * sum_bytes,
    )
    return Stream(outline, part, x, dy, work)


def _registers(outline: Outline, tile: Tile) -> int:
    height = outline.axes[1]
    alive_rows = min(tile.patch_rows, (tile.taps_h - 1) * height.dilation // height.stride + 1)
    gradients = alive_rows * tile.own_filters * tile.patch_columns
    cells = min(tile.own_channels, 2) * _halo(outline, tile)[1]
    return (tile.sums + gradients + cells) * max(outline.x.itemsize // 4, 1) + _ADDRESS_REGISTERS


def _copy_registers(outline: Outline, x: Box, dy: Box) -> int:
    """Steps that are not constants make each copy keep an offset."""
    return 0 if outline.fixed else min(x.copies + dy.copies, 16)


@functools.lru_cache(256)
def best_tile(outline: Outline) -> Tile | None:
    def patch_cost(tile: Tile) -> float:
        issue, banks = _patch_clocks(outline, tile)
        _, height, width = outline.axes
        patches = ceil_div(height.out, tile.patch_rows) * ceil_div(width.out, tile.patch_columns)
        return float(patches * (issue + 2 * banks))

    for weights in _own_weights(outline):
        patches = sorted(_with_patches(outline, weights), key=patch_cost)
        # Smaller patches need less shared memory a thread, so each height gets its chance.
        finalists = list({patch.patch_rows: patch for patch in reversed(patches)}.values())
        finalists = dict.fromkeys(sorted(finalists, key=patch_cost)[:_FINALISTS] + patches[:2])
        tiles = [
            tile
            for patch in finalists
            for owned in _with_owners(outline, patch)
            for tile in _with_spots(outline, owned)
        ]
        streams = ((stream_of(outline, tile), tile) for tile in tiles)
        costs = {
            tile: s.nominal_clocks() for s, tile in streams if s.blocks and s.x.copies + s.dy.copies <= _MOST_COPIES
        }
        if costs:
            return min(costs, key=costs.__getitem__)
    return None


def _own_weights(outline: Outline) -> Iterator[Tile]:
    """As many taps as fit, since they share their cells; then channels and filters. Single taps are the last resort."""
    _, height, width = outline.axes
    most = _MOST_SUMS[max(outline.x.itemsize, 4)]
    taps_w = width.kernel if width.span <= min(_WIDEST_SPAN, most) else max(min(32 // width.dilation, most), 1)
    taps_w = taps_w if taps_w == width.kernel else min(power_of_two_below(taps_w), width.kernel)
    taps_h = even_splits(height.kernel, max(min(most // taps_w, 16 // height.dilation), 1))
    for rows, columns in dict.fromkeys([(taps_h, taps_w), (1, taps_w), (1, 1)]):
        room = most // (rows * columns)
        channels = outline.channels if 2 * outline.channels <= room and outline.channels <= 4 else 1
        channels = channels if rows * columns > 3 else even_splits(outline.channels, 4)
        filters = even_splits(outline.filters, min(power_of_two_below(room // channels), 8))
        yield Tile(rows, columns, filters, even_splits(outline.channels, max(channels, min(room // filters // 2, 4))))


def _with_patches(outline: Outline, tile: Tile) -> Iterator[Tile]:
    _, height, width = outline.axes
    heights = {even_splits(height.out, most) for most in (1, 2, 4, 8)} | {min(height.out, 7)}
    widths = {even_splits(width.out, most) for most in (1, 2, 4, 8)} | {4, 8} | ({7} if width.out % 7 == 0 else set())
    for rows, columns in itertools.product(sorted(heights), sorted(widths)):
        patch = replace(tile, patch_rows=rows, patch_columns=columns)
        if patch.products <= _MOST_PRODUCTS and _registers(outline, patch) <= 168 and (outline.fixed or rows != 7):
            yield patch


def _with_owners(outline: Outline, tile: Tile) -> Iterator[Tile]:
    filter_lanes, channel_lanes = (
        ceil_div(outline.filters, tile.own_filters),
        ceil_div(outline.channels, tile.own_channels),
    )
    lanes = filter_lanes * channel_lanes
    whole = outline.filters % tile.own_filters == 0 and outline.channels % tile.own_channels == 0
    if lanes <= WARP and whole and outline.groups > 1:
        counts = (16, 32, 64, 128) if outline.x.channels_last else (1, 4, 16, 64, 128)
        for bundle in sorted({min(max(count // lanes, 1), outline.groups) for count in counts}):
            yield replace(tile, bundle=bundle, filter_lanes=filter_lanes, channel_lanes=channel_lanes)
        return
    for most in (256, 64, 16):
        across = min(filter_lanes, max(math.isqrt(most), most // channel_lanes))
        yield replace(tile, filter_lanes=across, channel_lanes=min(channel_lanes, most // across))


def _with_spots(outline: Outline, tile: Tile) -> Iterator[Tile]:
    _, height, width = outline.axes
    across, down = ceil_div(width.out, tile.patch_columns), ceil_div(height.out, tile.patch_rows)
    for threads in (128, 256):
        spots = max(threads // tile.owners, 1)
        for column_lanes in sorted({even_splits(across, min(spots, most)) for most in (2, 8, 32, 256)}):
            row_lanes = even_splits(down, spots // column_lanes)
            room = spots // (row_lanes * column_lanes)
            images = power_of_two_below(room) if outline.mixes_images else 1
            laid = replace(tile, images=images, row_lanes=row_lanes, column_lanes=column_lanes)
            enough = even_splits(ceil_div(across, column_lanes), max(_MOST_PRODUCTS // 2 // tile.products, 1))
            if laid.threads in _THREADS or threads == 128:
                yield from (replace(laid, passes=count) for count in {1, min(enough, 2), min(enough, 4), enough})
