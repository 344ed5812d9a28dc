"""A convolution step as conv_direct.cu sees it, and the sizes that its tile may depend on."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from gpupool.cuda.plan.launch import power_of_two_below
from gpupool.cuda.plan.steps import C, ConvStep, D, H, N, W
from gpupool.problem import Axis
from gpupool.views import WIDEST_ACCESS, View

SMALL_SIDE = 256
# What a side counts as when it is not a constant, so that every large plane gets the same tile.
LONG_SIDE = 4096
_SHORT_SIDE = 32


@dataclass(frozen=True)
class Along:
    """One spatial axis of the convolution, and of the pool after it."""

    conv: Axis
    pool: Axis
    is_known: bool

    @property
    def kernel(self) -> int:
        return self.conv.kernel

    @property
    def advance(self) -> int:
        """The input cells from one result to the next."""
        return self.conv.stride * self.pool.stride

    @property
    def before(self) -> int:
        return self.conv.before + self.pool.before * self.conv.stride

    @property
    def nominal(self) -> int:
        """The number of results, as far as a tile may depend on it."""
        if self.is_known:
            return self.pool.out
        return power_of_two_below(self.pool.out) if self.pool.out < _SHORT_SIDE else LONG_SIDE

    def sums(self, results: int) -> int:
        return (results - 1) * self.pool.stride + self.pool.kernel

    def results(self, sums: int) -> int:
        """The results that so many sums make, and at least one."""
        return max((sums - self.pool.kernel) // self.pool.stride + 1, 1)

    def span(self, results: int, taps: int) -> int:
        """The cells from the first to the last that so many results read with so many taps."""
        return (self.sums(results) - 1) * self.conv.stride + (taps - 1) * self.conv.dilation + 1

    def cells(self, results: int, taps: int) -> int:
        """How many cells of that span are read."""
        starts = range(0, self.sums(results) * self.conv.stride, self.conv.stride)
        return len({start + tap * self.conv.dilation for start in starts for tap in range(taps)})


@dataclass(frozen=True)
class Shape:
    """With `rows_are_samples`, a batch of signals has become the rows of one plane, which gives tiles a second axis."""

    step: ConvStep
    channels_last: bool
    rows_are_samples: bool = False

    @staticmethod
    def of(step: ConvStep) -> "Shape":
        problem, batch = step.problem, step.x.shape[N]
        channels_last = step.channels_last
        flat = all(axes[:2] == (Axis(), Axis()) for axes in (problem.axes, (problem.pool or problem).axes))
        if not flat or batch == 1 or (channels_last and step.groups > 1):
            return Shape(step, channels_last)
        leading = Axis(), Axis(batch, batch)
        pool = problem.pool and replace(problem.pool, axes=(*leading, problem.pool.axes[2]))
        problem = replace(problem, axes=(*leading, problem.axes[2]), pool=pool)
        x, y = (view.transpose((H, C, D, N, W)) for view in (step.x, step.y))
        return Shape(replace(step, problem=problem, x=x, y=y), channels_last, rows_are_samples=True)

    @cached_property
    def axes(self) -> tuple[Along, ...]:
        problem = self.step.problem
        pools = problem.pool.axes if problem.pool else [Axis(axis.out, axis.out) for axis in problem.axes]
        depth, height, width = problem.sizes
        small = width <= SMALL_SIDE and (height <= SMALL_SIDE or self.rows_are_samples)
        known = depth == 1 or (small and depth * height * width <= SMALL_SIDE**2), small or height == 1, small
        if self.rows_are_samples:
            known = True, False, small
        return tuple(Along(*parts) for parts in zip(problem.axes, pools, known, strict=True))

    @property
    def rows(self) -> Along:
        return self.axes[1]

    @property
    def columns(self) -> Along:
        return self.axes[2]

    @property
    def batch(self) -> int:
        return self.step.x.shape[N]

    @property
    def window(self) -> int:
        """The taps in one plane of a filter."""
        return self.rows.kernel * self.columns.kernel

    @property
    def terms(self) -> int:
        """Of one sum."""
        return self.step.group_channels * self.step.problem.taps

    @property
    def words(self) -> int:
        """The registers of one value."""
        return self.step.accumulator.itemsize // 4

    @property
    def sum_words(self) -> int:
        """The registers of one sum, which has its valid weight beside it if the problem interpolates."""
        return self.words * (2 if self.step.problem.interpolate else 1)

    @property
    def has_zero_border(self) -> bool:
        return self.step.problem.border == "zeros" or not any(axis.conv.is_padded for axis in self.axes)

    @property
    def may_skip_padding(self) -> bool:
        return self.has_zero_border and not self.step.problem.interpolate

    def row_vector(self, view: View, ragged: bool = False) -> int:
        """The elements of a row that one access can move. Unless `ragged`, they also divide the row's length."""
        run = (W, C) if self.channels_last else (W,)
        if not ragged or not view.is_dense(*run):
            return view.vector_width(*run)
        others = (step for axis, step in enumerate(view.steps) if axis not in run)
        return math.gcd(view.alignment // view.itemsize, *others)


def widest(view: View) -> int:
    """The elements in the widest access."""
    return WIDEST_ACCESS // view.itemsize
