"""Plans pool_bins_backward.cu, which takes the gradients of large and uneven windows."""

import math

from gpupool.cuda.plan.launch import Context, Launch, constants, require
from gpupool.cuda.plan.pooling.job import WIDTH, backward_job
from gpupool.cuda.plan.pooling.units import cut, unit_constants, unit_words
from gpupool.cuda.plan.pooling.windows import with_long_rows
from gpupool.cuda.plan.steps import UnpoolStep
from gpupool.problem import ceil_div

_THREADS = 256


def plan(step: UnpoolStep, context: Context) -> list[Launch]:
    job = with_long_rows(backward_job(step))
    units = cut(job)
    groups = job.channels // units.channels
    threads = math.prod(job.cells.shape[:WIDTH]) * units.count * groups
    require(threads < 2**31 - _THREADS, "there are too many units")
    launch = Launch(
        "pool_bins_backward.cu",
        "pool_bins_backward",
        unit_constants(job, units, groups) + constants(THREADS=_THREADS),
        (ceil_div(threads, _THREADS),),
        _THREADS,
        job.arrays,
        unit_words(job, units, groups),
        summary=f"{units.cells} cells to a thread",
    )
    return [launch]
