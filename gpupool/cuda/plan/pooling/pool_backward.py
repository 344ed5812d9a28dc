"""Plans pool_backward.cu, which takes the gradients of windows that fit in a thread's registers."""

import math

from gpupool.cuda.plan.launch import Context, Launch, require
from gpupool.cuda.plan.pooling import tile as tiles
from gpupool.cuda.plan.pooling import tiled_launch
from gpupool.cuda.plan.pooling.job import backward_job
from gpupool.cuda.plan.steps import UnpoolStep

_MOST_WINDOWS_OF_A_CELL = 27
_MOST_CELLS = 64  # between one window and the next


def plan(step: UnpoolStep, context: Context) -> list[Launch]:
    job = backward_job(step)
    tiled_launch.require_regular(job)
    cells = math.prod(axis.stride for axis in job.axes)
    require(cells <= 4 * _MOST_CELLS, "the windows are too far apart")
    require(all(tiles.windows_reached(job, axis, 1) > 0 for axis in job.axes), "the windows are too far apart")
    context.prefer(cells * min(job.channels, 4) < _MOST_CELLS, "a window's cells should be shared among threads")
    # Sums go across and then down, while an argmax is compared with each of its window's cells.
    work = job.overlap if job.indices else math.sqrt(job.overlap) * 2
    context.prefer(work <= _MOST_WINDOWS_OF_A_CELL, "too many windows hold each cell")
    tile = context.tile(tiles.choose(job, context.gpu))
    context.prefer(tiles.unrolled(job, tile) <= tiles.MOST_UNROLLED, "the window is too wide for registers")
    return [tiled_launch.launch(job, tile, context)]
