"""Random problems for the Hopper kernels, and the plans of problems too large to run."""

import re

import ml_dtypes
import numpy as np

import gpupool as gp
from gpupool.cuda import compiler
from gpupool.cuda.plan.gpu import H100
from gpupool.cuda.plan.planner import Planner
from gpupool.problem import Convolution, Pooling, sliding_axes
from gpupool.views import CHANNELS_FIRST, CHANNELS_LAST, View

CONVOLUTIONS = {1: gp.conv1d, 2: gp.conv2d, 3: gp.conv3d}
HALVES = (np.float16, ml_dtypes.bfloat16)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def noise(rng, shape, dtype, last=False, scale=1):
    """Indexed channels-first, whichever way it lies in memory."""
    array = (rng.standard_normal(shape) * scale).astype(dtype)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1) if last else array


def operands(rng, shape, filters, window, dtype, last=False, groups=1):
    """An input, a weight that keeps the results near 1, and a bias."""
    weight_shape = (filters, shape[1] // groups, *window)
    weight = noise(rng, weight_shape, dtype, last, np.prod(weight_shape[1:]) ** -0.5)
    return noise(rng, shape, dtype, last), weight, noise(rng, (filters,), dtype)


def with_holes(rng, x):
    for value in (np.nan, np.inf, -np.inf):
        x[tuple(rng.integers(extent) for extent in x.shape)] = value
    return x


def random_windows(rng, rank, longest):
    """The sizes of a plane, a window that fits it, and how the window moves."""
    kernels = ((1, 3, 8, 15), (1, 2, 3, 3, 5), (1, 2, 3))[rank - 1]
    window = [pick(rng, *kernels) for _ in range(rank)]
    dilation = [pick(rng, 1, 1, 1, 2, 3) for _ in range(rank)]
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(window, dilation, strict=True)]
    padding = [pick(rng, (0, 0), (span // 2, span // 2), (span // 2, span // 2), (span, 1)) for span in spans]
    sizes = [span + int(rng.integers(longest)) for span in spans]
    stride = [pick(rng, 1, 1, 1, 2, 2, 3, 4) for _ in range(rank)]
    return sizes, window, {"stride": stride, "padding": padding, "dilation": dilation}


def launches(shape, filters, kernel, dtype, last, *, stride=1, pool=None, gpu=H100):
    """The plan of a layer that is padded to keep its size. `pool` is a maximum's window, stride and padding."""
    dtype, order = np.dtype(dtype), CHANNELS_LAST if last else CHANNELS_FIRST
    axes = sliding_axes(shape[2:], kernel, stride, kernel // 2, 1)
    pooling = pool and Pooling(sliding_axes([axis.out for axis in axes[5 - len(shape) :]], *pool, 1), "max")
    problem = Convolution(axes, pool=pooling)
    weight_shape = (1, filters, shape[1], *(axis.kernel for axis in axes))
    planner = Planner(gpu, 3)
    planner.convolve(
        problem,
        View.dense(0, dtype, (*shape[:2], *problem.sizes), order),
        View.dense(1, dtype, weight_shape, (0, 1, 3, 4, 5, 2) if last else None),
        None,
        View.dense(2, dtype, (shape[0], filters, *problem.result_sizes), order),
    )
    return planner.finish([]).launches


def assert_compiles_cleanly(launch):
    """ptxas only remarks on it when it serialises wgmmas or ignores setmaxnreg. Returns the kernel's registers."""
    _, report = compiler.build(launch.source, launch.constants, H100.target)
    assert not re.search("C75|serialized|arning", report), report
    stack, registers = re.search(rf"for {launch.entry}\s+\D*(\d+) bytes stack.*?Used (\d+)", report, re.DOTALL).groups()
    assert int(stack) <= 16
    return int(registers)
