"""Plans pool_wide.cu, which takes wide windows that overlap much, and the gradients of their sums and averages."""

from gpupool.cuda.plan.launch import Context, Launch, constants, require, round_up
from gpupool.cuda.plan.pooling import strips
from gpupool.cuda.plan.pooling.job import Job, backward_job, forward_job
from gpupool.cuda.plan.pooling.strips import Design, Room, Strip
from gpupool.cuda.plan.pooling.windows import needs_long_offsets
from gpupool.cuda.plan.steps import PoolStep, UnpoolStep

_LEAST_OVERLAP = 6  # below which reading each window anew costs less
_SEGMENTS = (15, 7, 3, 1)
_SEGMENTS_IN_A_LONG_WINDOW = 4


def plan(step: PoolStep | UnpoolStep, context: Context) -> list[Launch]:
    job = forward_job(step, context.gpu) if isinstance(step, PoolStep) else backward_job(step)
    _, height, width = job.axes
    require(not (job.backward and job.indices), "it is the gradient of an extreme")
    require(not any(axis.bins or axis.dilation > 1 for axis in (height, width)), "the windows are uneven or dilated")
    context.prefer(job.overlap_within_slices >= _LEAST_OVERLAP, "the windows overlap little")

    state_bytes = _state_bytes(job)
    uses_totals = width.kernel >= _SEGMENTS_IN_A_LONG_WINDOW * _SEGMENTS[0]

    def room(strip: Strip) -> Room:
        pitch = round_up(strip.columns + width.kernel - 1, strip.segment)
        lines = strip.rows * pitch
        counts = lines, strip.workers * strip.segment, lines // strip.segment * uses_totals
        first, second, third = (count * strip.lanes * state_bytes for count in counts)
        return Room(pitch, (first, second, third))

    high, wide = (axis.size if job.backward else (axis.out - 1) * axis.stride + 1 for axis in (height, width))
    design = Design(high, wide, room)
    segment = next(length for length in _SEGMENTS if length <= width.kernel)
    tallest = min(max(height.kernel, 8), 128 // state_bytes, 2 * high - 1)
    strip = strips.choose(job, design, [Strip(2**power, segment) for power in range(tallest.bit_length())], context)
    require(strip.segment <= width.kernel, "a segment is longer than the window")
    own = constants(
        BACKWARD=job.backward,
        ROWS=strip.rows,
        ROWS_SHARE_MIDDLE=strip.rows <= height.kernel,
        USES_TOTALS=uses_totals,
        STRIDED_H=height.stride > 1,
        STRIDED_W=width.stride > 1,
        STATE_BYTES=state_bytes,
    )
    return [strips.launch("pool_wide", job, design, strip, own)]


def _state_bytes(job: Job) -> int:
    """A value, and beside it a position or a count if the reducer has one."""
    if not job.has_paired_state:
        return job.value_bytes
    return 16 if needs_long_offsets(job) else 2 * job.value_bytes
