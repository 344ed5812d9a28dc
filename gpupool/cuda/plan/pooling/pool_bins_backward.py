"""Plans pool_bins_backward.cu, which takes the gradients of large and uneven windows."""

import math

from gpupool.cuda.plan.launch import LARGEST_INT, Context, Launch, constants, counted, require
from gpupool.cuda.plan.pooling.job import PLANES, WIDTH, backward_job
from gpupool.cuda.plan.pooling.units import cut, spread, unit_constants, unit_words
from gpupool.cuda.plan.pooling.windows import with_long_rows
from gpupool.cuda.plan.steps import UnpoolStep
from gpupool.problem import ceil_div

_THREADS = 256


def plan(step: UnpoolStep, context: Context) -> list[Launch]:
    job = with_long_rows(backward_job(step))
    units = context.tile(cut(job, context.gpu))
    groups = job.channels // units.channels
    threads = spread(job, units) * math.prod(job.cells.shape[PLANES:WIDTH]) * units.count * groups
    require(threads + _THREADS <= LARGEST_INT, "there are too many units")
    launch = Launch(
        "pool_bins_backward.cu",
        "pool_bins_backward",
        unit_constants(job, units, groups) + constants(THREADS=_THREADS),
        (ceil_div(threads, _THREADS),),
        _THREADS,
        job.arrays,
        unit_words(job, units, groups),
        summary=f"{counted(units.repeats * units.cells, 'cell')} to a thread",
    )
    return [launch]
