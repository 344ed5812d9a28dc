"""Transposed convolution, which is also the input gradient: one forward convolution for each stride phase."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

from gpupool.engine import Engine
from gpupool.problem import Axis, Convolution
from gpupool.views import Array, broadcast, memory_order, window


class Phase(NamedTuple):
    """Every stride-th result cell along one axis, as a stride-1 convolution of `sources` with `taps`."""

    targets: range
    sources: range
    taps: range
    axis: Axis


def phases(axis: Axis) -> list[Phase]:
    """The phases that some tap reaches."""
    common = math.gcd(axis.stride, axis.dilation)
    tap_step, dilation = axis.stride // common, axis.dilation // common
    found = []
    for last_tap in range(max(axis.kernel - tap_step, 0), axis.kernel):
        lead, first_target = divmod(last_tap * axis.dilation - axis.before, axis.stride)
        targets, taps = range(first_target, axis.size, axis.stride), range(last_tap, -1, -tap_step)
        if not targets:
            continue
        whole = Axis(axis.out, len(targets), len(taps), 1, dilation if len(taps) > 1 else 1, lead)
        sources, part = replace(whole, after=whole.reach).part(range(whole.out))
        if sources:
            found.append(Phase(targets, sources, taps, part))
    return found


def convolve_transposed(
    engine: Engine, problem: Convolution, x: Array, weight: Array, bias: Array | None, y: Array
) -> None:
    """`weight` is that of the forward convolution, whose axes `problem` has."""
    if problem.pool:
        unpooled = engine.empty((*y.shape[:2], *problem.sizes), y.dtype, memory_order(y))
        convolve_transposed(engine, replace(problem, pool=None), x, weight, bias, unpooled)
        engine.pool(problem.pool, unpooled, y)
        return
    reached = [phases(axis) for axis in problem.axes]
    if math.prod(sum(len(phase.targets) for phase in along) for along in reached) < math.prod(problem.sizes):
        untouched = None if bias is None else broadcast(bias.reshape((1, bias.size, 1, 1, 1)), y.shape)
        engine.transform(untouched, y, problem.activation)
    swapped = weight.transpose((0, 2, 1, 3, 4, 5))
    for combination in itertools.product(*reached):
        targets, sources, taps, axes = zip(*combination, strict=True)
        forward = replace(problem, axes=axes, transposed=False)
        engine.convolve(forward, window(x, sources), window(swapped, taps), bias, window(y, targets))
