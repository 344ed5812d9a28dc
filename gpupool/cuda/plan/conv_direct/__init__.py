"""Plans conv_direct.cu: convolution on the CUDA cores, which takes whatever the tensor-core kernels leave."""

import math
from dataclasses import replace

from gpupool.cuda.plan.conv_direct.block import Block, Halo, choose_block
from gpupool.cuda.plan.conv_direct.rules import choose_tile, is_sparse
from gpupool.cuda.plan.conv_direct.shape import Shape
from gpupool.cuda.plan.conv_direct.tile import ROOMY_REGISTERS, Tile, unrolled_step
from gpupool.cuda.plan.gpu import WARP, Gpu
from gpupool.cuda.plan.launch import (
    LARGEST_GRID,
    RUN_TIME,
    Constants,
    Context,
    Launch,
    constants,
    divider,
    enumerator,
    flatten,
    require,
    round_up,
    type_name,
)
from gpupool.cuda.plan.steps import C, ConvStep, D, N
from gpupool.problem import ceil_div

_LARGEST_INT = 2**31 - 1
# The products that the CUDA cores do while a byte is written and read back.
_PRODUCTS_OF_A_BYTE = 16
_PREFETCHED_CELLS = 72
_SHORT_PRODUCTS, _UNROLLED_PRODUCTS = 256, 1800


def plan(step: ConvStep, context: Context) -> list[Launch]:
    if pool := step.problem.pool:
        require(not any(axis.bins or axis.dilation > 1 for axis in pool.axes), "it fuses no dilated or adaptive pool")
        context.prefer(not step.suits_tensor_cores(context.gpu), "the tensor cores and a pool of its own are faster")
    counts = (step.x.shape[N], step.x.shape[C], step.y.shape[C], step.group_channels * step.problem.taps)
    require(max(counts) < _LARGEST_INT // 2, "samples, channels and terms are counted in 32 bits")
    require(all(max(axis.span, axis.stride) < 2**24 for axis in step.problem.axes), "the window is too spread out")
    shape = Shape.of(step)
    block, halo = _fitting_block(shape, context.tile(choose_tile(shape, context.gpu)), context.gpu)
    context.prefer(not is_sparse(shape, block.tile, context.gpu), "so few long sums had better be shared by threads")
    context.prefer(_recomputed_terms(block) <= _PRODUCTS_OF_A_BYTE * step.y.itemsize, "the pool's windows overlap")

    shared_bytes = block.weight_bytes + (halo.nbytes if halo else 0)
    sizes, known_sizes = _sizes(block)
    macros = (
        *constants(KNOWN_SIZES=",".join(map(str, known_sizes)), INDEX=_index_type(block)),
        *_problem_constants(shape),
        *_pool_constants(shape),
        *_tile_constants(block),
        *_access_constants(block, halo),
        *constants(UNROLL=_unrolled_steps(block), RESIDENT_BLOCKS=_resident_blocks(block, shared_bytes, context.gpu)),
    )
    arrays = (shape.step.x, step.weight, step.bias, shape.step.y)
    grid = (_block_count(block),)
    return [
        Launch(
            "conv_direct.cu",
            "convolve_directly",
            macros,
            grid,
            block.threads,
            arrays,
            sizes,
            shared_bytes,
            _summary(block),
        )
    ]


def _fitting_block(shape: Shape, tile: Tile, gpu: Gpu) -> tuple[Block, Halo | None]:
    """A tile whose halo does not fit shared memory does without one."""
    unrolled = unrolled_step(shape, tile)
    require(unrolled, "the sums under one result do not fit a thread's registers")
    assert unrolled
    block = choose_block(shape, tile, unrolled, max(gpu.shared_bytes // 3, 32 * 1024))
    halo = block.halo() if tile.staged and block.shared_bytes <= gpu.shared_bytes else None
    if tile.staged and (not halo or block.weight_bytes + halo.nbytes > gpu.shared_bytes):
        return _fitting_block(shape, replace(tile, staged=False), gpu)
    require(block.weight_bytes <= gpu.shared_bytes, "one step's weights do not fit shared memory")
    return block, halo


def _recomputed_terms(block: Block) -> float:
    """For each sum, the products that are done again because a pool's windows overlap across tiles."""
    results = (1, block.tile.rows, block.tile.columns)
    overlaps = (
        axis.sums(count) / (count * axis.pool.stride) for axis, count in zip(block.shape.axes, results, strict=True)
    )
    return (math.prod(overlaps) - 1) * block.shape.terms


def _block_count(block: Block) -> int:
    shape, tile, step = block.shape, block.tile, block.shape.step
    places = math.prod(block.counts) * shape.rows.phases * ceil_div(shape.batch, block.samples)
    if not tile.staged:
        threads = places * block.samples * tile.lanes
        require(threads + block.threads <= _LARGEST_INT, "a filter's tiles are counted in 32 bits")
        places = ceil_div(threads, block.threads)
    filter_blocks = ceil_div(step.group_filters, tile.filters * tile.filter_lanes)
    count = places * filter_blocks * ceil_div(step.groups, tile.groups * tile.group_lanes)
    require(count <= LARGEST_GRID, "there would be too many blocks")
    return int(count)


def _sizes(block: Block) -> tuple[tuple[int, ...], tuple[int | str, ...]]:
    """The words of `Sizes` in tile.cuh, and the same with RUN_TIME for those that are not constants."""
    shape = block.shape
    x, y, bias = shape.step.x, shape.step.y, shape.step.bias
    depth, rows, columns = shape.axes
    flat = rows.is_known or shape.rows_are_samples
    fixed_channel_step = shape.channels_last or (depth.is_known and flat and columns.is_known)
    words = [(shape.batch, False), (x.strides[N], False), (y.strides[N], False)]
    words += [(view.strides[C], fixed_channel_step or view.shape[C] == 1) for view in (x, y)]
    words += [(bias.steps[0] if bias else 0, True)]
    for index, axis in enumerate(shape.axes):
        words += [(count, axis.is_known) for count in (axis.conv.size, axis.conv.out, axis.pool.out)]
        words += [(axis.before, axis.is_known or axis is columns or axis.kernel == 1)]
        fixed_step = axis is columns or (columns.is_known and (flat or axis is rows))
        words += [(view.strides[D + index], fixed_step or view.shape[D + index] == 1) for view in (x, y)]
    for axis, count in zip(shape.axes, block.counts, strict=True):
        words += [(word, axis.is_known) for word in divider(count)]
    return flatten(value for value, _ in words), tuple(value if fixed else RUN_TIME for value, fixed in words)


def _index_type(block: Block) -> str:
    """32 bits if they hold every offset within a sample, even those of padding and of a last tile's overhang."""
    shape, tile, step = block.shape, block.tile, block.shape.step
    overhangs = (1, block.rows * tile.rows * shape.rows.phases, block.columns * tile.columns)
    reaches = [
        max(axis.before, axis.conv.size) + axis.span(axis.pool.out + overhang, 1) + 2 * axis.conv.span + 16
        for axis, overhang in zip(shape.axes, overhangs, strict=True)
    ]
    offsets = [
        2 * view.extent(C) * view.itemsize
        + sum(reach * max(abs(pitch), 1) for reach, pitch in zip(reaches, view.strides[D:], strict=True))
        for view in (step.x, step.y)
    ]
    return "i32" if max(*offsets, 2 * step.weight.extent(*range(6))) <= _LARGEST_INT else "i64"


def _problem_constants(shape: Shape) -> Constants:
    step = shape.step
    per_axis = {
        f"{name}_{letter}": value
        for letter, axis in zip("DHW", shape.axes, strict=True)
        for name, value in (("KERNEL", axis.kernel), ("STRIDE", axis.conv.stride), ("DILATION", axis.dilation))
    }
    weight_axes = ("GROUP", "FILTER", "CHANNEL", "D", "H", "W")
    return constants(
        INPUT=type_name(step.x.dtype),
        OUTPUT=type_name(step.y.dtype),
        VALUE=type_name(step.accumulator),
        CHANNELS_LAST=shape.channels_last,
        GROUPS=step.groups,
        GROUP_FILTERS=step.group_filters,
        GROUP_CHANNELS=step.group_channels,
        BORDER=f"Border::{enumerator('zeros' if shape.has_zero_border else step.problem.border)}",
        INTERPOLATE=step.problem.interpolate,
        ROW_PHASES=shape.rows.phases,
        **per_axis,
        **{f"WEIGHT_STEP_{name}": pitch for name, pitch in zip(weight_axes, step.weight.steps, strict=True)},
    )


def _pool_constants(shape: Shape) -> Constants:
    pool = shape.step.problem.pool
    fields = {"POOL": "kernel", "POOL_STRIDE": "stride", "POOL_BEFORE": "before", "POOL_AFTER": "after"}
    per_axis = {
        f"{name}_{letter}": getattr(axis.pool, field)
        for letter, axis in zip("DHW", shape.axes, strict=True)
        for name, field in fields.items()
    }
    return shape.step.epilogue_constants() + constants(
        POOL_PADDED=any(axis.pool.is_padded for axis in shape.axes),
        COUNT_PADDING=bool(pool and pool.count_padding),
        DIVISOR=(pool and pool.divisor) or 0,
        **per_axis,
    )


def _tile_constants(block: Block) -> Constants:
    tile = block.tile
    return constants(
        THREADS=block.threads,
        TILE_H=tile.rows,
        TILE_W=tile.columns,
        TILE_FILTERS=tile.filters,
        TILE_GROUPS=tile.groups,
        FILTER_LANES=tile.filter_lanes,
        GROUP_LANES=tile.group_lanes,
        BLOCK_SAMPLES=block.samples,
        BLOCK_H=block.rows,
        BLOCK_W=block.columns,
        WHOLE_H=block.whole_height,
        WHOLE_W=block.whole_width,
        SKIPS_ROWS=block.skips_rows,
        STEP_CHANNELS=tile.channels,
        STEP_H=block.unrolled.rows,
        STEP_W=block.unrolled.columns,
        BY_TAP=block.unrolled.by_tap,
        PASS_CHANNELS=block.terms.channels,
        PASS_D=block.terms.depth,
        PASS_H=block.terms.rows,
        PASS_W=block.terms.columns,
        WEIGHT_BYTES=block.weight_bytes,
    )


def _access_constants(block: Block, halo: Halo | None) -> Constants:
    store, ragged = block.store()
    stores = constants(STORE=store, RAGGED_STORES=ragged, STAGED=halo is not None)
    if halo is None:
        return stores + constants(LOAD=block.global_load())
    return stores + constants(
        LOAD=halo.load,
        CELL=type_name(halo.cell),
        COPY=halo.copy,
        CHECKS_COPIES=halo.checks_copies,
        PIXEL_PITCH=halo.pixel_pitch,
        ROW_PITCH=halo.row_pitch,
        PLANE_PITCH=halo.plane_pitch,
        HALO_BYTES=halo.nbytes,
    )


def _unrolled_steps(block: Block) -> int:
    """Short steps are unrolled together, so that the loads of one overlap the products of another."""
    step, shape = block.unrolled, block.shape
    loops = ceil_div(block.terms.columns, step.columns), ceil_div(block.terms.rows, step.rows), block.steps
    steps = next((count for count in loops if count > 1), 1)
    most = min(_UNROLLED_PRODUCTS // shape.sum_words // step.products, 8)
    if not block.tile.staged:
        prefetched = _PREFETCHED_CELLS // (step.cells * shape.sum_words * (2 if block.global_load() == 1 else 1))
        most = min(most, prefetched) if prefetched >= 3 and not block.skips_rows else 1
    elif steps > most or shape.channels_last:
        # Shared memory is near, and the compiler would gather the channels of unrolled steps until it spilled.
        most = min(most, _SHORT_PRODUCTS // step.products)
    return max(count for count in range(1, max(most, 1) + 1) if steps % count == 0 or steps > 4 * count)


def _resident_blocks(block: Block, shared_bytes: int, gpu: Gpu) -> int:
    """Caps the registers a little above what the tile needs, so that the compiler hoists loads but does not spill."""
    needed = block.unrolled.registers
    registers = 80 if needed <= 44 else 96 if needed <= 64 else 128 if needed <= ROOMY_REGISTERS else 168
    return max(gpu.resident_blocks(round_up(block.threads, WARP), registers, shared_bytes), 1)


def _summary(block: Block) -> str:
    tile, step = block.tile, block.unrolled
    source = f"a halo of {block.samples}x{block.rows}x{block.columns} tiles" if tile.staged else "global memory"
    return (
        f"CUDA cores: {tile.rows}x{tile.columns} results of {tile.outputs} filters a thread, {tile.lanes} threads to a "
        f"pixel, steps of {tile.channels}x{step.rows}x{step.columns} terms from {source}"
    )
