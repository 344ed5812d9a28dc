"""The weight gradient on the tensor cores. See weight_grad_mma.cu."""

from dataclasses import dataclass, replace

from gpupool.cuda.plan import transform
from gpupool.cuda.plan.launch import Context, Launch, constants, require, required
from gpupool.cuda.plan.steps import N, WeightGradientStep
from gpupool.cuda.plan.tensor_cores import Math, math_for
from gpupool.cuda.plan.weight_grad import weight_grad_direct
from gpupool.cuda.plan.weight_grad.finish import partial_sums
from gpupool.cuda.plan.weight_grad.mma_tiles import OCTET, Tile, best_tile, stream_of
from gpupool.cuda.plan.weight_grad.stream import WAVE_CLOCKS, Stream, prepare
from gpupool.views import CHANNELS_LAST

_SMALLEST_GROUP = 4  # filters times channels
_DENSE_GROUP = 256  # from which the CUDA cores have no chance
_TRANSPOSED_BYTES_A_CLOCK = 11  # of a multiprocessor, in a transposing copy
_CLEAR_GAIN = 0.8  # the share of the time that a repacked layer must beat, to be worth its scratch


@dataclass(frozen=True)
class _Choice:
    step: WeightGradientStep
    tile: Tile
    stream: Stream
    clocks: float
    splits: int


def plan(step: WeightGradientStep, context: Context) -> list[Launch]:
    require(context.gpu.capability >= 80, "it needs the tensor cores of sm_80 or later")
    require(step.x.itemsize <= 4, "it does not sum in float64")
    group = step.group_filters * step.group_channels
    context.prefer(group >= _SMALLEST_GROUP and step.group_filters > 1, "a group has too few filters and channels")
    how = math_for(step.x.dtype, step.problem.tf32)
    choice = _choose(step, context, how)
    context.prefer(group >= _DENSE_GROUP or _beats_cuda_cores(choice.stream), "the CUDA cores are faster")
    copies, choice = _repacked_if_faster(step, choice, context, how)
    return [*copies, *_launches(choice, context, how)]


def _choose(step: WeightGradientStep, context: Context, how: Math) -> _Choice:
    step, outline = prepare(step, context.gpu)
    tile = context.tile(required(best_tile(outline, how), "no tile fits"))
    stream = stream_of(outline, how, tile)
    require(stream.blocks, "the tile does not fit")
    return _Choice(step, tile, stream, *stream.schedule(step.x.shape[N], step.problem.axes))


def _beats_cuda_cores(stream: Stream) -> bool:
    tile = weight_grad_direct.best_tile(stream.outline)
    return not tile or stream.nominal_clocks() < weight_grad_direct.stream_of(stream.outline, tile).nominal_clocks()


def _repacked_if_faster(
    step: WeightGradientStep, choice: _Choice, context: Context, how: Math
) -> tuple[list[Launch], _Choice]:
    """Rows that go cell by cell are dear, and a wide layer copies each many times: once to channels-last is cheaper."""
    stream = choice.stream
    boxes = {"x": (stream.x, step.group_channels), "dy": (stream.dy, step.group_filters)}
    names = [name for name, (box, count) in boxes.items() if not stream.is_asynchronous(box) and count % OCTET == 0]
    if not names or context.forced:
        return [], choice
    packed = {name: context.scratch(getattr(step, name).shape, step.x.dtype, CHANNELS_LAST) for name in names}
    other = _choose(replace(step, x=packed.get("x", step.x), dy=packed.get("dy", step.dy)), context, how)
    moved = 2 * sum(view.nbytes for view in packed.values())
    copying = moved / (context.gpu.multiprocessors * _TRANSPOSED_BYTES_A_CLOCK) + len(packed) * WAVE_CLOCKS
    if other.clocks + copying > _CLEAR_GAIN * choice.clocks:
        return [], choice
    return [launch for name, view in packed.items() for launch in transform.plan(getattr(step, name), view)], other


def _launches(choice: _Choice, context: Context, how: Math) -> list[Launch]:
    step, tile, dw = choice.step, choice.tile, choice.step.dw
    in_octets = choice.splits > 1 and step.group_channels % OCTET == 0 and tile.warp_channels % OCTET == 0
    run = OCTET if in_octets else 1
    runs = dw.reshape((*dw.shape[:2], dw.shape[2] // run, run, *dw.shape[3:]))
    order = (0, 4, 5, 6, 2, 1, 3) if in_octets else (0, 4, 5, 6, 1, 2, 3)
    partials, finish = partial_sums(step.x.dtype, runs, context, choice.splits, order)
    run_starts = replace(
        partials, shape=partials.shape[:4] + partials.shape[5:], steps=partials.steps[:4] + partials.steps[5:]
    )
    own = constants(
        MATH=f"Math::{how.name}", WARP_FILTERS=tile.warp_filters, WARP_CHANNELS=tile.warp_channels, CHANNEL_RUN=run
    )
    summary = f"{tile.warp_filters} x {tile.warp_channels} a warp, as {how.name}"
    return [choice.stream.launch("weight_grad_mma", own, step, run_starts, (tile.rows, tile.columns), summary), *finish]
