"""The weight gradient on the tensor cores of sm_80 and later. See weight_grad_mma.cu."""

from gpupool.cuda.plan.launch import Context, Launch, constants, require, required
from gpupool.cuda.plan.steps import WeightGradientStep
from gpupool.cuda.plan.weight_grad import weight_grad_direct
from gpupool.cuda.plan.weight_grad.choice import choose
from gpupool.cuda.plan.weight_grad.mma_tiles import OCTET, best_tile, stream_of
from gpupool.cuda.plan.weight_grad.stream import Stream

_SMALLEST_GROUP = 4  # filters times channels
_DENSE_GROUP = 256  # from which the CUDA cores have no chance


def plan(step: WeightGradientStep, context: Context) -> list[Launch]:
    require(context.gpu.capability >= 80, "it needs the tensor cores of sm_80 or later")
    require(step.x.itemsize <= 4 or context.gpu.has_fast_float64, "this GPU's tensor cores are slow in float64")
    group = step.group_filters * step.group_channels
    context.prefer(group >= _SMALLEST_GROUP and step.group_filters > 1, "a group has too few filters and channels")
    choice = required(choose(step, context, best_tile, stream_of), "no tile fits")
    context.prefer(group >= _DENSE_GROUP or _beats_cuda_cores(choice.stream), "the CUDA cores are faster")
    filters, channels = choice.tile.warp_filters, choice.tile.warp_channels
    own = constants(ADJACENT_SPOTS=step.x.itemsize < 8, WARP_FILTERS=filters, WARP_CHANNELS=channels)
    summary = f"{filters} x {channels} a warp"
    return choice.launches("weight_grad_mma", own, summary, context, octets=channels % OCTET == 0, any_steps=True)


def _beats_cuda_cores(stream: Stream) -> bool:
    tile = weight_grad_direct.best_tile(stream.outline)
    return not tile or stream.nominal_clocks() < weight_grad_direct.stream_of(stream.outline, tile).nominal_clocks()
