"""Chooses a tile: about 64 registers of sums, laid so that a warp's accesses fill whole sectors."""

import math
from dataclasses import replace

from gpupool.cuda.plan.conv_direct.shape import Along, Shape, widest
from gpupool.cuda.plan.conv_direct.tile import Tile, unrolled_step
from gpupool.cuda.plan.gpu import WARP, Gpu
from gpupool.cuda.plan.launch import power_of_two_below
from gpupool.cuda.plan.steps import C
from gpupool.problem import ceil_div

_SUM_REGISTERS = 64
_SECTOR, _CACHE_LINE = 32, 128
# From this many taps on, a cell is read so often that a halo in shared memory beats guarded loads.
_STAGED_WINDOW = 36
# Beyond these a window cannot be unrolled whole, and a tile is one long row that slides under one row of taps.
_UNROLLED_WINDOW, _UNROLLED_ROW = 81, 24
# A thread with fewer products is done in about the time that a launch takes, however empty the GPU is.
_BRIEF_PRODUCTS = 4096


def choose_tile(shape: Shape, gpu: Gpu) -> Tile:
    step = shape.step
    if not shape.channels_last:
        tile = _planar(shape)
    elif step.group_channels == 1 and step.groups > 1:
        tile = _depthwise_last(shape)
    else:
        tile = _summed_last(shape)
    tile = replace(tile, staged=tile.staged and _has_dense_halo(shape))
    while tile.sums(shape) > _most_sums(shape) or not unrolled_step(shape, tile):
        if (smaller := _shrunk(shape, tile)) == tile:
            break
        tile = smaller
    return _filling(shape, tile, gpu)


def _planar(shape: Shape) -> Tile:
    """Channels-first: vectors run along the rows, and a block's threads share their weights."""
    step, most = shape.step, _most_sums(shape)
    filters = _even_part(step.group_filters, most // 4)
    if filters <= 2 and _is_large(shape):
        return _sliding(shape, filters)
    if step.problem.pool:
        return _pooled(shape)
    crowded = filters <= 2 and shape.window >= _STAGED_WINDOW
    staged = (crowded and shape.words == 1) or (not shape.has_zero_border and filters * shape.window > 1)
    columns = _vector_columns(shape, 8 if filters == 1 and shape.window <= 9 else 4)
    if crowded or (shape.rows.kernel == 1 and shape.columns.kernel > 5):
        columns = math.gcd(shape.columns.nominal, 4) if shape.columns.nominal < WARP else 4
    if shape.rows.nominal == 1:
        columns = max(columns, min(8, most // filters))
        staged |= shape.row_vector(step.x) < min(widest(step.x), 4)
    # Enough bytes in flight for a small window, and enough products for each load of a larger one.
    wanted = (32 if shape.words == 1 else 24) if crowded else 32 if step.x.itemsize < 4 and columns > 1 else 16
    rows = min(most // filters, wanted if filters == 1 else 2 * wanted // filters + 8) // columns
    rows = max(rows // min(shape.rows.conv.stride, 2 if filters == 1 else 1), 1)
    return Tile(_fitted(shape.rows, rows), _fitted(shape.columns, columns, columns), filters, staged=staged)


def _vector_columns(shape: Shape, most: int) -> int:
    """One vector of the array that has more bytes. With odd rows that is one cell, which a warp still moves at once."""
    x, y = shape.step.x, shape.step.y
    reading = max(shape.row_vector(x) // shape.columns.conv.stride, min(shape.row_vector(x), 2))
    return min(reading if x.nbytes > 2 * y.nbytes else shape.row_vector(y, ragged=True), most)


def _sliding(shape: Shape, filters: int) -> Tile:
    """A whole row if it fits, since then its padding is never multiplied. Else an odd number of vectors, which keeps
    neighbouring threads in different banks."""
    most, vector = _most_sums(shape) // filters, 4 // shape.words
    along = shape.columns
    if along.is_known and along.sums(along.nominal) <= most and shape.rows.pool.kernel == 1:
        # Without a halo, a warp can take one row of many samples and skip padding rows too, but loads cost more.
        few_loads = shape.row_vector(shape.step.x) * along.kernel >= 200 and shape.has_zero_border
        return Tile(1, along.nominal, filters, staged=not few_loads)
    counts = [count for count in (7, 5, 3) if count * vector * along.conv.stride <= min(most, 7 * vector)] or [1]
    sums = min((count * vector for count in counts), key=lambda sums: _covered(along, along.results(sums), 2))
    return Tile(1, along.results(sums), filters, staged=True)


def _pooled(shape: Shape) -> Tile:
    """Square, so that few cells are read for each sum. Overlapping windows get room for two by two of them."""
    step = shape.step
    sides = [2 if axis.pool.kernel > axis.pool.stride else axis.results(4) for axis in shape.axes[1:]]
    rows, columns = (min(side, axis.nominal) for side, axis in zip(sides, shape.axes[1:], strict=True))
    if shape.rows.nominal == 1:
        columns *= 2
    most = max(_most_sums(shape) // Tile(rows, columns).sums(shape), 1)
    filters = math.gcd(step.group_filters, power_of_two_below(most))
    filters = filters if filters > 1 else _even_part(step.group_filters, most)
    staged = (step.group_channels > 1 and not shape.columns.is_known) or not shape.has_zero_border
    staged |= shape.window >= _STAGED_WINDOW or shape.row_vector(step.x) == 1
    lanes = math.gcd(ceil_div(step.group_filters, filters), 4) if staged else 1
    return Tile(rows, columns, filters, filter_lanes=lanes, staged=staged)


def _depthwise_last(shape: Shape) -> Tile:
    """Lanes run along the channels. Each keeps its own weights in registers, so larger windows get fewer channels."""
    step = shape.step
    outputs = max((4 if shape.window <= 9 else 2 if shape.window < _STAGED_WINDOW else 1) // shape.words, 1)
    filters = _even_part(step.group_filters, outputs)
    whole_groups = filters == step.group_filters
    groups = math.gcd(outputs // filters, step.x.vector_width(C), step.y.vector_width(C)) if whole_groups else 1
    filter_lanes = _even_part(ceil_div(step.group_filters, filters), 8)
    lane_bytes = groups * filters * filter_lanes * step.y.itemsize
    group_lanes = _lanes(step.groups // groups, lane_bytes, WARP // filter_lanes // (2 if _is_large(shape) else 1))
    narrow = group_lanes * lane_bytes < _SECTOR
    positions = _most_sums(shape) // (groups * filters)
    if _is_large(shape) or shape.rows.nominal == 1:
        whole = shape.columns.nominal <= positions and shape.columns.is_known
        rows, columns = 1, shape.columns.nominal if whole else min(positions, 28 if _is_large(shape) else 14)
    elif shape.window >= _STAGED_WINDOW:
        rows, columns = 7, 3 if narrow else 7 if shape.window <= 49 and shape.sum_words == 1 else 4
    else:
        # A pixel of less than a sector needs the next thread's pixel beside it.
        columns = 1 if narrow else 2 if shape.window <= 9 else 4
        rows = min(positions // columns, 16 if narrow and groups == 1 else 8)
    rows, columns = max(rows // shape.rows.conv.stride, 1), max(columns // shape.columns.conv.stride, 1)
    staged = (shape.window >= _STAGED_WINDOW and (narrow or not _is_large(shape))) or (
        narrow and not shape.has_zero_border
    )
    return Tile(
        _fitted(shape.rows, rows),
        _fitted(shape.columns, columns),
        filters,
        groups,
        1,
        filter_lanes,
        group_lanes,
        staged,
    )


def _summed_last(shape: Shape) -> Tile:
    """Channels-last filters that sum several channels. Lanes run along the filters, a vector of results each."""
    step, most = shape.step, _most_sums(shape)
    filters = _even_part(step.group_filters, most // 8)
    if step.group_filters % widest(step.y) == 0 and shape.terms < 64:
        filters = min(filters, max(widest(step.y), 4))
    filter_lanes = _even_part(ceil_div(step.group_filters, filters), 8)
    group_lanes = _lanes(step.groups, filters * filter_lanes * step.y.itemsize, max(16 // filter_lanes, 1))
    pixel = step.x.shape[C]
    channels = pixel if step.groups == 1 and pixel * filters <= 9 and pixel <= 4 else 1
    channels = max(channels, math.gcd(step.group_channels, step.x.vector_width(C), 4))
    positions, staged = most // filters, False
    if filter_lanes * group_lanes >= 4 or shape.rows.nominal == 1:
        # A warp has only a few pixels, so it does not matter how far apart they are.
        flat = channels > 1 or shape.rows.nominal == 1
        rows, columns = (1, min(positions, 14 if channels * filters <= 16 else 8)) if flat else (positions // 4, 4)
    elif _is_large(shape):
        rows, columns, staged = 1, min(positions, 12 if pixel % 2 else 7), True
    else:
        columns = 1 if pixel > 4 else 4 if filters == 3 or (step.x.itemsize < 4 and filters == 1) else 2
        rows = max(min(positions, 16 if pixel <= 4 else 8) // columns, 1)
        staged = pixel > 4 or shape.window >= _STAGED_WINDOW or not shape.has_zero_border
    rows, columns = (
        _fitted(shape.rows, min(rows, 8)),
        _fitted(shape.columns, columns, columns if columns <= 4 else None),
    )
    return Tile(rows, columns, filters, 1, channels, filter_lanes, group_lanes, staged and group_lanes == 1)


def _lanes(count: int, lane_bytes: int, most: int) -> int:
    """Lanes that cover about a cache line of each pixel, in whole sectors, and leave no idle ones in the last block."""
    wanted = min(ceil_div(_CACHE_LINE, lane_bytes), most)
    exact = [lanes for lanes in range(ceil_div(wanted, 2), most + most // 4 + 1) if count % lanes == 0]
    exact = [lanes for lanes in exact if lanes * lane_bytes % _SECTOR == 0 or lanes == count]
    if exact:
        return min(exact, key=lambda lanes: (lanes < wanted, abs(lanes - wanted)))
    return count if count <= most else wanted


def _most_sums(shape: Shape) -> int:
    return _SUM_REGISTERS // shape.sum_words


def _is_large(shape: Shape) -> bool:
    return shape.window > _UNROLLED_WINDOW or shape.columns.kernel > _UNROLLED_ROW


def _has_dense_halo(shape: Shape) -> bool:
    """Whether most cells of a halo would be read."""
    return all(axis.conv.stride <= max(axis.kernel, 2) and axis.conv.dilation <= 4 for axis in shape.axes[1:])


def _even_part(count: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `count`."""
    return ceil_div(count, ceil_div(count, most))


def _covered(along: Along, results: int, overhead: int) -> int:
    return ceil_div(along.nominal, results) * (results + overhead)


def _fitted(along: Along, most_sums: int, least_sums: int | None = None) -> int:
    """The results of a tile that wastes least at the axis's end. An even number of tiles fills blocks better."""
    most = along.results(most_sums)
    if along.nominal <= most or not along.is_known:
        return min(along.nominal, most)
    sizes = range(along.results(least_sums) if least_sums else most // 2 + 1, most + 1)
    return min(sizes, key=lambda size: (_covered(along, size, 0) // 2, ceil_div(along.nominal, size) % 2, -size))


def _shrunk(shape: Shape, tile: Tile) -> Tile:
    """About half the tile, cut where that loses least reuse."""
    rows, columns = shape.rows.sums(tile.rows), shape.columns.sums(tile.columns)
    cuts = {
        "rows": rows if tile.rows > 1 else 0,
        "columns": columns / 2 if tile.columns > 1 else 0,
        "filters": tile.filters / 2 if tile.filters > 1 and tile.groups == 1 else 0,
        "groups": tile.groups / 2 if tile.groups > 1 else 0,
    }
    field = max(cuts, key=lambda name: cuts[name])
    if not cuts[field]:
        return replace(tile, channels=1)
    half = ceil_div(getattr(tile, field), 2)
    return replace(tile, **{field: half - half % 4 if field == "columns" and half > 4 else half})


def _filling(shape: Shape, tile: Tile, gpu: Gpu) -> Tile:
    """A smaller tile where long sums would leave most of the GPU idle. Large planes get just one smaller size."""

    def is_filling(tile: Tile) -> bool:
        threads = shape.step.y.size // (tile.rows * tile.columns * tile.outputs)
        return threads >= 256 * gpu.multiprocessors or tile.sums(shape) * shape.terms <= _BRIEF_PRODUCTS

    if not shape.columns.is_known:
        return tile if is_filling(tile) else replace(_shrunk(shape, tile), threads=64)
    while not is_filling(tile) and tile.sums(shape) > 8 and (smaller := _shrunk(shape, tile)) != tile:
        tile = smaller
    return tile
