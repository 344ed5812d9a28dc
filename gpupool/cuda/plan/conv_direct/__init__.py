"""Plans conv_direct.cu: convolution on the CUDA cores, which takes whatever the tensor-core kernels leave."""

import math
from dataclasses import replace

from gpupool.cuda.plan.conv_direct.arrange import choose_block
from gpupool.cuda.plan.conv_direct.block import Block, Halo
from gpupool.cuda.plan.conv_direct.macros import kernel_constants, size_words
from gpupool.cuda.plan.conv_direct.rules import choose_tile, is_sparse
from gpupool.cuda.plan.conv_direct.shape import Shape
from gpupool.cuda.plan.conv_direct.tile import Tile, unrolled_step
from gpupool.cuda.plan.gpu import Gpu
from gpupool.cuda.plan.launch import LARGEST_GRID, LARGEST_INT, Context, Launch, counted, flatten, require, required
from gpupool.cuda.plan.steps import C, ConvStep, N, are_plain
from gpupool.problem import ceil_div

# The products that the CUDA cores do while a byte is written and read back.
_PRODUCTS_OF_A_BYTE = 16
_LIGHT_PRODUCT_BYTES = 24  # of accumulators, that the CUDA cores add to while the memory moves one byte
_MOST_SPREAD = 16  # within a plane: a tile holds a result of each phase


def beats_phases(step: ConvStep, gpu: Gpu) -> bool:
    """Whether one launch for a step with a spread is faster than one for each phase, on whichever cores suit those."""
    _, rows, columns = sorted(axis.spread for axis in step.problem.axes)
    # Each phase reads the input, and fills only a part of each sector of a channels-first result.
    traffic = step.problem.spread * step.x.nbytes + (1 if step.channels_last else 3) * step.y.nbytes
    is_light = step.terms * step.accumulator.itemsize < _LIGHT_PRODUCT_BYTES * traffic
    return rows * columns <= _MOST_SPREAD and (is_light or not step.suits_tensor_cores(gpu))


def plan(step: ConvStep, context: Context) -> list[Launch]:
    if pool := step.problem.pool:
        require(are_plain(pool.axes), "it fuses no dilated or adaptive pool")
        context.prefer(not step.suits_tensor_cores(context.gpu), "the tensor cores and a pool of its own are faster")
    counts = (step.x.shape[N], step.x.shape[C], step.y.shape[C], step.group_channels * step.problem.taps)
    require(max(counts) < LARGEST_INT // 2, "samples, channels and terms are counted in 32 bits")
    require(step.x.size, "the input is all padding")
    shape = Shape.of(step)
    require(all(max(axis.conv.span, axis.advance) < 2**24 for axis in shape.axes), "the windows are too spread out")
    block, halo = _fitting_block(shape, context.tile(choose_tile(shape, context.gpu)), context.gpu)
    context.prefer(not is_sparse(shape, block.tile, context.gpu), "so few long sums had better be shared by threads")
    context.prefer(_recomputed_terms(block) <= _PRODUCTS_OF_A_BYTE * step.y.itemsize, "the pool's windows overlap")

    shared_bytes = block.weight_bytes + (halo.nbytes if halo else 0)
    launch = Launch(
        "conv_direct.cu",
        "convolve_directly",
        kernel_constants(block, halo, shared_bytes, context.gpu),
        (_block_count(block),),
        block.threads,
        (shape.step.x, step.weight, step.bias, shape.step.y),
        flatten(value for value, _ in size_words(block)),
        shared_bytes,
        _summary(block),
    )
    return [launch]


def _fitting_block(shape: Shape, tile: Tile, gpu: Gpu) -> tuple[Block, Halo | None]:
    """A tile whose halo does not fit shared memory does without one. A halo of several groups holds them whole."""
    unrolled = required(unrolled_step(shape, tile), "the sums under one result do not fit a thread's registers")
    block = choose_block(shape, tile, unrolled, max(gpu.shared_bytes // 3, 32 * 1024))
    whole_groups = tile.group_lanes == 1 or block.terms.channels == shape.step.group_channels
    halo = block.halo() if tile.staged and whole_groups and block.shared_bytes <= gpu.shared_bytes else None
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
        require(threads + block.threads <= LARGEST_INT, "a filter's tiles are counted in 32 bits")
        places = ceil_div(threads, block.threads)
    filter_blocks = ceil_div(step.group_filters, tile.filters * tile.filter_lanes)
    count = places * filter_blocks * ceil_div(step.groups, tile.groups * tile.group_lanes)
    require(count <= LARGEST_GRID, "there would be too many blocks")
    return count


def _summary(block: Block) -> str:
    tile, step = block.tile, block.unrolled
    source = f"a halo of {block.samples}x{block.rows}x{block.columns} tiles" if tile.staged else "global memory"
    return (
        f"CUDA cores: {tile.rows}x{tile.columns} results of {counted(tile.outputs, 'filter')} a thread, "
        f"{counted(tile.lanes, 'thread')} to a pixel, "
        f"steps of {tile.channels}x{step.rows}x{step.columns} terms from {source}"
    )
