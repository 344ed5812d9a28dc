"""The two operators that PyTorch knows gpupool by, with their fake twins and their gradients.

`torch.ops.gpupool.forward` and `backward` serve every function. Their `call` argument spells out which one, and its
options, as a Python literal, since an operator's schema has no place for nested padding or a Pool.
"""

import ast
import functools
import operator
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpupool.backward import Backward, Forward
from gpupool.conv_rules import conv_rules
from gpupool.cuda.executable import CACHED_CALLS
from gpupool.dispatch import Rules, apply_rules
from gpupool.engine import Task
from gpupool.operation import Operation, Spec
from gpupool.pool_rules import Pool, pool_rules
from gpupool.problem import ACTIVATIONS, Pooling
from gpupool.torch import bridge
from gpupool.views import View

_ACTIVATIONS = frozenset(ACTIVATIONS)
_NO_BIAS = None, None  # as its shape and dtype
_POOL_FIELDS = tuple(field.name for field in fields(Pool))

torch.library.define(
    "gpupool::forward",
    "(Tensor input, Tensor? weight, Tensor? bias, str call, bool saves) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.needs_fixed_stride_order,),
)
torch.library.define(
    "gpupool::backward",
    "(Tensor grad, Tensor? input, Tensor? weight, Tensor? sums, Tensor? argmax, str call, SymInt[] input_shape, "
    "SymInt[] input_strides, bool of_input, bool of_weight, int[]? bias_shape, ScalarType? bias_dtype) "
    "-> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.needs_fixed_stride_order,),
)


def spell(options: Any) -> str:
    if isinstance(options, tuple):
        return "(" + "".join([spell(item) + "," for item in options]) + ")"
    if isinstance(options, Pool):
        return "{" + ",".join([f'"{name}":{spell(getattr(options, name))}' for name in _POOL_FIELDS]) + "}"
    if isinstance(options, (bool, np.bool_)):
        return "True" if options else "False"
    if isinstance(options, (int, np.integer)):
        return str(operator.index(options))  # which fixes a size that torch.compile has made symbolic
    if options is None or isinstance(options, str):
        return repr(options)
    raise TypeError(f"{options!r} is not a value that any option of gpupool takes")


@functools.lru_cache(CACHED_CALLS)
def _options(call: str) -> tuple[Any, ...]:
    return tuple(Pool(**item) if isinstance(item, dict) else item for item in ast.literal_eval(call))


def operation_of(options: tuple[Any, ...], input: Any, weight: Any = None, bias: Any = None) -> Operation:
    rules: Rules = pool_rules if weight is None else conv_rules
    # Under torch.compile the input's sizes may stay symbolic, but a window's may not.
    parameters = (view and Spec(tuple(map(int, view.shape)), view.dtype) for view in (weight, bias))
    return apply_rules(rules, options, (Spec(input.shape, input.dtype), *parameters))


def _forward_task(settings: tuple[str, bool], *views: View | None) -> Task:
    call, saves = settings
    operation = operation_of(_options(call), *views)
    if not saves:
        return operation
    operation.require_gradient()
    return Forward(operation, guards_result=True)


def _backward_task(settings: tuple[Any, ...], grad: Any, input: Any, weight: Any, *saved: Any) -> Backward:
    call, input_shape, input_strides, of_input, of_weight, bias_shape, bias_dtype = settings
    input = View(0, (input or grad).dtype, tuple(input_shape), input_strides)
    operation = operation_of(_options(call), input, weight)
    bias = None if bias_shape is None else View.dense(0, bridge.numpy_dtype(bias_dtype), bias_shape)
    wanted = (input if of_input else None, weight if of_weight else None, bias)
    return Backward.of(operation, *wanted)


def _filled(results: list[Any], count: int, like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so a result that is not there is a tensor of shape (0,)."""
    padded = results + [None] * (count - len(results))
    return tuple(like.new_empty(0, dtype=torch.uint8) if result is None else result for result in padded)


def _present(tensor: Tensor) -> Tensor | None:
    return None if tensor.dim() == 1 and tensor.shape[0] == 0 else tensor


def _forward(input: Tensor, weight: Tensor | None, bias: Tensor | None, call: str, saves: bool) -> tuple[Tensor, ...]:
    return _filled(bridge.run(_forward_task, (call, saves), (input, weight, bias)), 4, input)


def _fake_forward(input: Tensor, weight: Tensor | None, bias: Tensor | None, call: str, saves: bool) -> Any:
    views = [bridge.view_of(tensor) for tensor in (input, weight, bias)]
    task = _forward_task((call, saves), *views)
    forward = task if isinstance(task, Forward) else Forward(operation_of(_options(call), *views))
    frame = forward.operation.layout.target
    results = [
        planned and bridge.empty_as(frame.restore(planned.view), input.device)
        for planned in forward.blueprints(*views[:2])[: 4 if saves else 2]
    ]
    return _filled(results, 4, input)


def _backward_call(*arguments: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The backward operator's arguments as (settings, tensors)."""
    return tuple(tuple(item) if isinstance(item, list) else item for item in arguments[5:]), arguments[:5]


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _filled(bridge.run(_backward_task, *_backward_call(*arguments)), 3, arguments[0])


def _fake_backward(*arguments: Any) -> Any:
    settings, tensors = _backward_call(*arguments)
    task = _backward_task(settings, *map(bridge.view_of, tensors))
    planned = (task.input, task.weight, task.bias)
    return _filled([each and bridge.empty_as(each.view, tensors[0].device) for each in planned], 3, tensors[0])


def _save(ctx: Any, call: str, input: Tensor, weight: Any, bias: Any, result: Tensor, sums: Any, argmax: Any) -> None:
    ctx.settings = call, input.shape, input.stride()
    ctx.bias = _NO_BIAS if bias is None else (tuple(map(int, bias.shape)), bias.dtype)
    ctx.set_materialize_grads(False)
    if sums is None and not _ACTIVATIONS.isdisjoint(_options(call)):
        sums = result
    is_sum = weight is None and argmax is None  # whose gradient needs the input's shape alone
    ctx.save_for_backward(None if is_sum else input, weight, sums, argmax)


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    input, weight, bias, call, saves = inputs
    if not saves:
        raise RuntimeError("gpupool.forward needs saves=True where an operand requires a gradient")
    result, _, sums, argmax = output
    ctx.mark_non_differentiable(*output[1:])
    _save(ctx, call, input, weight, bias, result, _present(sums), _present(argmax))


def _pull_back(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    of_input, of_weight, of_bias = (*ctx.needs_input_grad, False, False)[:3]
    tensors = grad, *ctx.saved_tensors
    settings = *ctx.settings, of_input, of_weight, *(ctx.bias if of_bias else _NO_BIAS)
    if bridge.is_eager() and not torch.is_grad_enabled() and all(map(bridge.is_plain, tensors)):
        return *bridge.run(_backward_task, settings, tensors), None, None
    input, weight, bias = torch.ops.gpupool.backward(*tensors, *settings)
    return input if of_input else None, weight if of_weight else None, bias if of_bias else None, None, None


class Direct(torch.autograd.Function):
    """The forward operator and its gradient, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, call: str) -> Any:
        result, indices, sums, argmax = bridge.launch(_forward_task, (call, True), (input, weight, bias))
        _save(ctx, call, input, weight, bias, result, sums, argmax)
        return result if indices is None else (result, indices)

    backward = staticmethod(_pull_back)


def _save_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.call, ctx.input_shape = inputs[5:7]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3])


def _pull_back_twice(ctx: Any, of_input: Any, of_weight: Any, of_bias: Any) -> tuple[Tensor | None, ...]:
    """For gradient penalties. The pass back is linear in each of its operands, so its gradient is more of the same."""
    grad, input, weight = ctx.saved_tensors
    source = Spec(tuple(ctx.input_shape), bridge.numpy_dtype((grad if input is None else input).dtype))
    operation = operation_of(_options(ctx.call), source, bridge.view_of(weight))
    problem, nothing = operation.problem, (None,) * 9
    if isinstance(problem, Pooling):
        return _pool_as(problem, operation, ctx.call, input, of_input), None, None, *nothing
    if problem.activation or problem.pool:
        raise NotImplementedError("a second gradient needs conv, activation and pool as separate calls")
    forward, backward = torch.ops.gpupool.forward, torch.ops.gpupool.backward
    unsaved = None, None, ctx.call, input.shape, input.stride()
    to_grad, to_input, to_weight = torch.zeros_like(grad), None, None
    if of_input is not None:
        to_grad = to_grad + forward(of_input, weight, None, ctx.call, True)[0]
        to_weight = backward(grad, of_input, weight, *unsaved, False, True, *_NO_BIAS)[1]
    if of_weight is not None:
        to_grad = to_grad + forward(input, of_weight, None, ctx.call, True)[0]
        to_input = backward(grad, input, of_weight, *unsaved, True, False, *_NO_BIAS)[0]
    if of_bias is not None:
        to_grad = to_grad + of_bias.view([-1 if letter == "C" else 1 for letter in operation.layout.target.letters])
    return to_grad, to_input, to_weight, *nothing


def _pool_as(problem: Pooling, operation: Operation, call: str, input: Tensor, cells: Tensor | None) -> Tensor | None:
    """Pools `cells` with the windows, and for an extreme with the winners, that `input` has."""
    if cells is None:
        return None
    if not problem.selects:
        pooled: Tensor = torch.ops.gpupool.forward(cells, None, None, call, True)[0]
        return pooled
    if operation.layout.channels_last:
        raise NotImplementedError("a second gradient of max or min pooling needs a channels-first layout")
    task = replace(operation, return_indices=True)
    indices = bridge.run(_as_given, task, (input.detach(),))[1]
    planes = -sum(letter not in "NC" for letter in operation.layout.source.letters)
    return cells.flatten(planes).gather(-1, indices.flatten(planes)).view(indices.shape)


def _as_given(task: Task, *views: View | None) -> Task:
    return task


torch.library.impl("gpupool::forward", ("cpu", "cuda"), _forward)
torch.library.impl("gpupool::backward", ("cpu", "cuda"), _backward)
torch.library.register_fake("gpupool::forward", _fake_forward)
torch.library.register_fake("gpupool::backward", _fake_backward)
torch.library.register_autograd("gpupool::forward", _pull_back, setup_context=_save_forward)
torch.library.register_autograd("gpupool::backward", _pull_back_twice, setup_context=_save_backward)
