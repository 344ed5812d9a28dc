"""Subclasses of PyTorch's layers that call gpupool where it is faster, and their own forward everywhere else."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import gpupool
from gpupool.cuda import device
from gpupool.torch import bridge, functional
from gpupool.torch.speed import convolves_faster, repays

Model = TypeVar("Model", bound=nn.Module)

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _is_ours(input: Any, rank: int) -> bool:
    """A batch of floats on a GPU, in a memory order that PyTorch's result would have too."""
    if not (bridge.is_eager() and type(input) is Tensor and bridge.uses_kernels(input)):
        return False
    if input.dim() != rank + 2 or input.dtype not in _FLOATS or device.unusable_reason():
        return False
    return input.is_contiguous() or (rank > 1 and input.is_contiguous(memory_format=_CHANNELS_LAST[rank + 2]))


class _Layer(nn.Module):
    """`function` names the gpupool function, and `options` the layer's attributes that are its keywords."""

    rank: int
    function: Any
    options: tuple[str, ...]

    def keywords(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.options}


class _Pooling(_Layer):
    def forward(self, input: Tensor) -> Any:
        if _is_ours(input, self.rank) and repays(input.nbytes, 0, input.dtype, _trains(input)):
            return self.function(input, **self.keywords())
        return super().forward(input)


class _Convolution(_Layer):
    weight: Tensor
    bias: Tensor | None
    groups: int
    stride: tuple[int, ...]
    padding_mode: str

    def forward(self, input: Tensor) -> Any:
        if _is_ours(input, self.rank) and (precision := self._precision_if_faster(input)):
            return self.function(input, self.weight, self.bias, precision=precision, **self.keywords())
        return super().forward(input)

    def _precision_if_faster(self, input: Tensor) -> str | None:
        weight, dtype, cells = self.weight, functional.convolution_dtype(input), input.numel()
        positions = cells // max(input.shape[1], 1) // math.prod(self.stride)
        work = (cells + positions * weight.shape[0]) * dtype.itemsize, 2 * positions * weight.numel(), dtype
        training = _trains(input) or _trains(weight)
        if not repays(*work, training):  # first, since it is the small layers that would feel the other tests
            return None
        tf32 = dtype == torch.float32 and _allows_tf32()
        if tf32 and not repays(*work, training, tf32):
            return None
        if weight.dtype != input.dtype and not (torch.is_autocast_enabled(input.device.type) and dtype.itemsize == 2):
            return None  # PyTorch's error
        channels_last = not input.is_contiguous()
        if type(weight) not in (Tensor, nn.Parameter) or (_lies_channels_last(weight) and not channels_last):
            return None  # PyTorch would turn the result to the weight's order, which the next layers count on
        gpu = device.describe(input.device.index or 0)
        exact = not tf32 if dtype == torch.float32 else dtype == torch.float64
        faster = convolves_faster(weight.shape, self.groups, self.stride, exact, channels_last, gpu)
        return ("tf32" if tf32 else "exact") if faster else None


def _trains(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _lies_channels_last(weight: Tensor) -> bool:
    return weight.dim() > 3 and weight.stride(1) == 1 and weight.stride(2) > 1


def _allows_tf32() -> bool:
    """As PyTorch's own convolution would: the most specific of its settings counts."""
    settings = (torch.backends.cudnn.conv, torch.backends.cudnn, torch.backends)  # type: ignore[attr-defined]
    return next((each.fp32_precision for each in settings if each.fp32_precision != "none"), "ieee") == "tf32"


def _subclass(name: str, base: type[_Layer], function: str, *options: str) -> dict[type, type]:
    """The layer's subclass for each rank. They are attributes of this module, so that a model can be pickled."""
    made = {}
    for rank in (1, 2, 3):
        original = getattr(nn, f"{name}{rank}d")
        # AvgPool1d has no divisor_override.
        own = tuple(option for option in options if option != "divisor_override" or rank > 1)
        call = staticmethod(functional.on_tensors(getattr(gpupool, f"{function}{rank}d")))
        members = {"rank": rank, "function": call, "options": own, "__module__": __name__}
        made[original] = globals()[original.__name__] = type(original.__name__, (base, original), members)
    return made


_WINDOW = ("kernel_size", "stride", "padding", "ceil_mode")
_REPLACEMENTS = {
    **_subclass("Conv", _Convolution, "conv", "stride", "padding", "dilation", "groups", "padding_mode"),
    **_subclass("MaxPool", _Pooling, "max_pool", *_WINDOW, "dilation", "return_indices"),
    **_subclass("AvgPool", _Pooling, "avg_pool", *_WINDOW, "count_include_pad", "divisor_override"),
    **_subclass("AdaptiveMaxPool", _Pooling, "adaptive_max_pool", "output_size", "return_indices"),
    **_subclass("AdaptiveAvgPool", _Pooling, "adaptive_avg_pool", "output_size"),
}


def accelerate(model: Model) -> Model:
    """Swaps gpupool into the convolution and pooling layers of `model`, in place, and returns it.

    Each layer stays the same object, with its parameters, hooks and `state_dict` keys. It still calls PyTorch for CPU
    tensors, for work too small to repay our overhead, for shapes on which cuDNN is as fast, and while the model is
    being compiled, traced or exported. Subclasses of PyTorch's layers are left alone.

    >>> import torch
    >>> model = gp.torch.accelerate(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.MaxPool2d(2)))
    >>> list(model.state_dict()), tuple(model(torch.ones(1, 3, 10, 10)).shape)
    (['0.weight', '0.bias'], (1, 8, 4, 4))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, but got {type(model).__name__}")
    for layer in model.modules():
        if replacement := _REPLACEMENTS.get(type(layer)):
            layer.__class__ = replacement
    return model
