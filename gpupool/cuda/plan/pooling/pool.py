"""Plans pool.cu, which takes windows that fit in a thread's registers."""

from gpupool.cuda.plan.launch import Context, Launch
from gpupool.cuda.plan.pooling import tile as tiles
from gpupool.cuda.plan.pooling import tiled_launch
from gpupool.cuda.plan.pooling.job import forward_job
from gpupool.cuda.plan.steps import PoolStep

_MOST_TAPS_APART = 64  # of windows that share no cells; larger ones are better shared among lanes
_MOST_READS_OF_A_CELL = 14


def plan(step: PoolStep, context: Context) -> list[Launch]:
    job = forward_job(step, context.gpu)
    tiled_launch.require_regular(job)
    taps = job.problem.taps
    # One window of 64 cells to a plane would put every thread on the same bank of shared memory.
    most = _MOST_TAPS_APART - (job.axes[2].out == 1)
    context.prefer(job.overlap > 1 or taps <= most, "lanes should share windows this large")
    tile = context.tile(tiles.choose(job, context.gpu))
    reads = tiles.unrolled(job, tile) / tiles.new_cells(job, tile) / min(job.state_words, 2)
    cheap = reads <= _MOST_READS_OF_A_CELL or taps <= 32
    context.prefer(cheap and tiles.unrolled(job, tile) <= tiles.MOST_UNROLLED, "the window is too wide for registers")
    return [tiled_launch.launch(job, tile, context)]
