"""The two tasks behind every gradient: a forward pass that saves what is needed, and the pass back."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpupool import dtypes
from gpupool.dtypes import INT64, UINT8, DType
from gpupool.engine import Engine, as_dtype
from gpupool.operation import Operation, convolve
from gpupool.problem import Axis, Convolution, Pooling
from gpupool.transposed import convolve_transposed
from gpupool.views import Array, Order, Shape, memory_order

# Their results have the slope of their arguments, so the convolution can apply them and save just the results.
_PIECEWISE_LINEAR = ("relu", "relu6", "leaky_relu")
_MOST_TAPS_IN_A_BYTE = 255


class Blueprint(NamedTuple):
    """What a gradient takes after: the operand's shape, dtype and memory order."""

    shape: Shape
    dtype: DType
    order: Order

    @staticmethod
    def of(array: Array, float_dtype: DType) -> "Blueprint":
        """`float_dtype` stands in for the dtype of an operand that holds integers."""
        dtype = dtypes.native(array.dtype) if dtypes.is_float(array.dtype) else float_dtype
        return Blueprint(tuple(array.shape), dtype, memory_order(array))


@dataclass(frozen=True)
class Forward:
    """A task of (input, weight, bias) that gives (result, indices, sums, argmax), with None for those not needed.

    `sums` and `argmax` are for `Backward`. They are never the result itself, which the caller is free to change.
    """

    operation: Operation

    def __call__(self, engine: Engine, input: Array, weight: Array | None, bias: Array | None) -> tuple[Array, ...]:
        operation, problem = self.operation, self.operation.problem
        x = operation.layout.source.logical(input)
        shape = operation.logical_result_shape(input.shape, () if weight is None else weight.shape)
        order, sums, indices = operation.order(x), None, None
        pool = problem if isinstance(problem, Pooling) else problem.pool
        if isinstance(problem, Convolution):
            x, sums = self._convolve(engine, problem, x, weight, bias, (*shape[:2], *problem.unpooled_sizes))
        y, argmax = x, None
        if pool:
            y = engine.empty(shape, operation.dtype, order)
            argmax = engine.empty(shape, self._argmax_dtype(engine, pool), order) if pool.selects else None
            if y.size:
                engine.pool(pool, x, y, argmax)
        if operation.return_indices:
            indices = engine.empty(shape, INT64, order)
            engine.transform(argmax, indices)
        restore = operation.layout.target.restore
        return restore(y), None if indices is None else restore(indices), sums, argmax

    def _argmax_dtype(self, engine: Engine, pool: Pooling) -> DType:
        even = not any(axis.bins for axis in pool.axes)
        fits = engine.saves_taps and even and pool.taps <= _MOST_TAPS_IN_A_BYTE
        return UINT8 if fits and not self.operation.return_indices else INT64

    def _convolve(
        self, engine: Engine, problem: Convolution, x: Array, weight: Array, bias: Array | None, shape: Shape
    ) -> tuple[Array, Array | None]:
        """The activated convolution, and the array at which to take the activation's slope."""
        operation = self.operation
        fused = problem.activation is None or (problem.pool is not None and problem.activation in _PIECEWISE_LINEAR)
        sums = engine.empty(shape, operation.dtype, operation.order(x))
        if sums.size:
            plain = replace(problem, pool=None, activation=problem.activation if fused else None)
            convolve(engine, plain, x, *operation.parameters(engine, weight, bias, shape[1]), sums)
        if fused:
            return sums, sums if problem.activation else None
        activated = engine.empty(shape, operation.dtype, operation.order(x))
        engine.transform(sums, activated, problem.activation)
        return activated, sums


@dataclass(frozen=True)
class Backward:
    """A task of (grad, input, weight, sums, argmax) that gives the gradients of (input, weight, bias).

    One with no blueprint is skipped. Only the weight's needs `input`, and only the input's needs `weight`.
    """

    operation: Operation
    input: Blueprint | None
    weight: Blueprint | None = None
    bias: Blueprint | None = None

    def __call__(
        self, engine: Engine, grad: Array, input: Array, weight: Array, sums: Array | None, argmax: Array | None
    ) -> tuple[Array | None, ...]:
        operation, problem = self.operation, self.operation.problem
        dy = operation.layout.target.logical(grad)
        if not dy.size:
            return tuple(blueprint and _zeros(engine, blueprint) for blueprint in (self.input, self.weight, self.bias))
        dy = self._dense(engine, dy, input)
        if isinstance(problem, Pooling):
            return self.input and self._input_gradient(engine, dy, None, argmax), None, None
        if problem.pool:
            unpooled = engine.empty((*dy.shape[:2], *problem.unpooled_sizes), dy.dtype, operation.order(dy))
            engine.unpool(problem.pool, dy, argmax, unpooled)
            dy = unpooled
        if problem.activation:
            sloped = engine.empty(dy.shape, dy.dtype, operation.order(sums))
            engine.times_slope(problem.activation, sums, dy, sloped)
            dy = sloped
        return (
            self.input and self._input_gradient(engine, dy, weight, None),
            self.weight and self._weight_gradient(engine, self.weight, dy, input),
            self.bias and _bias_gradient(engine, self.bias, dy),
        )

    def _dense(self, engine: Engine, dy: Array, input: Array | None) -> Array:
        """`dy` in the result's dtype. A broadcast one, as the gradient of a sum is, is written out for vector loads."""
        if all(stride or extent == 1 for stride, extent in zip(dy.strides, dy.shape, strict=True)):
            return as_dtype(engine, dy, self.operation.dtype)
        like = dy if input is None else self.operation.layout.source.logical(input)
        dense = engine.empty(dy.shape, self.operation.dtype, self.operation.order(like))
        engine.transform(dy, dense)
        return dense

    def _input_gradient(self, engine: Engine, dy: Array, weight: Array | None, argmax: Array | None) -> Array:
        operation, problem, blueprint = self.operation, self.operation.problem, self.input
        assert blueprint
        gradient = engine.empty(blueprint.shape, operation.dtype, blueprint.order)
        dx = operation.layout.source.logical(gradient)
        if isinstance(problem, Pooling):
            engine.unpool(problem, dy, argmax, dx)
        else:
            filters, _ = operation.parameters(engine, weight, None, 0)
            _convolve_backwards(engine, problem, dy, filters, dx)
        return as_dtype(engine, gradient, blueprint.dtype)

    def _weight_gradient(self, engine: Engine, blueprint: Blueprint, dy: Array, input: Array) -> Array:
        problem, filters = self.operation.problem, self.operation.filters
        assert isinstance(problem, Convolution)
        assert filters
        plain = Convolution(problem.axes, problem.border, tf32=problem.tf32)
        x = as_dtype(engine, self.operation.layout.source.logical(input), dy.dtype)
        images = (dy, x) if problem.transposed else (x, dy)
        if not filters.shared:
            gradient = engine.empty(*blueprint)
            engine.weight_gradient(plain, *images, filters.logical(gradient))
            return gradient
        by_channel = engine.empty((filters.groups, problem.taps), dtypes.accumulator(dy.dtype, dy.dtype))
        engine.weight_gradient(plain, *images, by_channel.reshape(filters.logical_shape(blueprint.shape)))
        return _column_sums(engine, by_channel, blueprint)


def _convolve_backwards(engine: Engine, problem: Convolution, dy: Array, weight: Array, dx: Array) -> None:
    """With a border other than zeros, the gradient of the padded extent is gathered back through the border."""
    backwards = Convolution(problem.axes, tf32=problem.tf32, transposed=not problem.transposed)
    if problem.border == "zeros":
        convolve(engine, backwards, dy, weight, None, dx)
        return
    axes = tuple(replace(axis, size=axis.before + axis.size + axis.after, before=0, after=0) for axis in problem.axes)
    backwards = replace(backwards, axes=axes)
    padded = engine.empty((*dx.shape[:2], *backwards.sizes), dx.dtype, memory_order(dx, memory_order(dy)))
    convolve_transposed(engine, backwards, dy, weight, None, padded)
    engine.fold(problem, padded, dx)


def _bias_gradient(engine: Engine, blueprint: Blueprint, dy: Array) -> Array:
    planes, columns = math.prod(dy.shape[:2]), math.prod(blueprint.shape)
    plane_sums = engine.empty((planes,), dtypes.accumulator(dy.dtype, dy.dtype))
    _sum_planes(engine, dy, plane_sums.reshape((*dy.shape[:2], 1, 1, 1)))
    return _column_sums(engine, plane_sums.reshape((planes // columns, columns)), blueprint)


def _column_sums(engine: Engine, table: Array, blueprint: Blueprint) -> Array:
    rows, columns = table.shape
    sums = engine.empty((columns,), blueprint.dtype)
    _sum_planes(engine, table.transpose((1, 0)).reshape((1, columns, 1, 1, rows)), sums.reshape((1, columns, 1, 1, 1)))
    return sums.reshape(blueprint.shape)


def _sum_planes(engine: Engine, x: Array, y: Array) -> None:
    engine.pool(Pooling(tuple(Axis(size, 1, size, size) for size in x.shape[2:]), "sum"), x, y)


def _zeros(engine: Engine, blueprint: Blueprint) -> Array:
    zeros = engine.empty(*blueprint)
    engine.transform(None, zeros)
    return zeros
