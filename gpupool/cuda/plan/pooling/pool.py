"""Plans pool.cu, which takes windows that fit in a thread's registers."""

import math

from gpupool.cuda.plan.launch import Context, Launch
from gpupool.cuda.plan.pooling import tile as tiles
from gpupool.cuda.plan.pooling import tiled_launch
from gpupool.cuda.plan.pooling.job import forward_job
from gpupool.cuda.plan.steps import PoolStep

_MOST_NEW_CELLS = 64  # that a window adds to those of its neighbours
_MOST_READS_OF_A_CELL = 14  # beyond which pool_wide, which shares them, is faster


def plan(step: PoolStep, context: Context) -> list[Launch]:
    job = forward_job(step, context.gpu)
    tiled_launch.require_regular(job)
    taps = job.problem.taps
    # One window of 64 cells to a plane would put every thread on the same bank of shared memory.
    most = _MOST_NEW_CELLS - (job.axes[2].out == 1)
    new_cells = math.prod(axis.kernel if axis.out == 1 else min(axis.kernel, axis.stride) for axis in job.axes)
    apart = job.has_narrow_pixels and min(job.axes[2].kernel, job.axes[2].stride) > 16 and job.axes[2].out > 1
    context.prefer(new_cells <= most and not apart, "several threads should share windows this large")
    tile = context.tile(tiles.choose(job, context.gpu))
    reads = tiles.unrolled(job, tile) / tiles.new_cells(job, tile) / min(job.state_words, 2)
    cheap = reads <= _MOST_READS_OF_A_CELL or taps <= 32
    context.prefer(cheap and tiles.unrolled(job, tile) <= tiles.MOST_UNROLLED, "the window is too wide for registers")
    return [tiled_launch.launch(job, tile, context)]
