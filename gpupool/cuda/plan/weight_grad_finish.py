"""The partial sums that every weight-gradient kernel writes, and the pass that adds them."""

from dataclasses import replace

from gpupool import dtypes
from gpupool.cuda.plan.launch import Context, Launch, constants, flatten, power_of_two_below, type_name
from gpupool.cuda.plan.steps import WeightGradientStep
from gpupool.problem import ceil_div
from gpupool.views import Order, View, memory_order

_THREADS = 256
_SPLITS_OF_A_THREAD = 8
_FEWEST_LANES = 8  # a sector of partial sums
_FEW_SPLITS = 4


def partial_sums(step: WeightGradientStep, context: Context, splits: int, order: Order) -> tuple[View, list[Launch]]:
    """An array of shape (splits, *dw.shape), each split with its axes in `order`, and the launches that make it dw."""
    dw, dtype = step.dw, dtypes.accumulator(step.x.dtype, step.dw.dtype)
    if splits == 1 and dw.dtype == dtype:
        return replace(dw, shape=(1, *dw.shape), steps=(0, *dw.steps)), []
    partials = context.scratch((splits, *dw.shape), dtype, (0, *(axis + 1 for axis in order)))
    # Threads follow the array that has more bytes to move.
    walk = order if splits >= _FEW_SPLITS else memory_order(dw)
    axes = [(dw.shape[axis], partials.steps[axis + 1], dw.steps[axis]) for axis in reversed(walk)]
    lanes = max(_THREADS // power_of_two_below(splits // _SPLITS_OF_A_THREAD), _FEWEST_LANES)
    finish = Launch(
        "weight_grad_finish.cu",
        "weight_grad_finish",
        constants(SUM=type_name(dtype), OUTPUT=type_name(dw.dtype), THREADS=_THREADS),
        (ceil_div(dw.size, lanes),),
        _THREADS,
        (partials, dw),
        flatten(dw.size, lanes, splits, partials.steps[0], axes),
        summary=f"adds {splits} partial sums a weight",
    )
    return partials, [finish]
