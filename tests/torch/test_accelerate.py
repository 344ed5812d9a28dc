import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gpupool.torch as gpt
from gpupool.cuda.plan.gpu import H100
from gpupool.torch import layers, speed


class Custom(nn.Conv2d):
    pass


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding="same", padding_mode="reflect"),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.Conv2d(8, 8, 5, padding=2, groups=8, bias=False),
        nn.AvgPool2d(2, 1, 1, count_include_pad=False),
        Custom(8, 4, 1),
        nn.AdaptiveAvgPool2d((2, 3)),
        nn.Flatten(2),
        nn.AvgPool1d(2),
        nn.AdaptiveMaxPool1d(2),
    ).double()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_swapped_model_trains_as_the_original(backend, place, monkeypatch, memory_format):
    monkeypatch.setattr(layers, "repays", lambda *args: True)
    original = network().to(place, memory_format=memory_format)
    swapped = gpt.accelerate(copy.deepcopy(original))
    x = torch.randn(2, 3, 12, 11, dtype=torch.float64, device=place).contiguous(memory_format=memory_format)
    assert_close(swapped(x), original(x))
    assert (swapped[0](x).grad_fn.name() == "DirectBackward") == (backend.name != "numpy")
    assert swapped[:5](x).stride() == original[:5](x).stride()
    assert_close(*(torch.autograd.grad(model(x).square().sum(), model.parameters()) for model in (swapped, original)))


def test_parameters_hooks_and_keys_are_kept():
    model, seen = network(), []
    model[0].register_forward_hook(lambda *args: seen.append(args[2].shape))
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert gpt.accelerate(gpt.accelerate(model)) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert type(model[0]) is layers.Conv2d
    assert isinstance(model[0], nn.Conv2d)
    assert type(model[5]) is Custom
    model(torch.ones(1, 3, 8, 8, dtype=torch.float64))
    assert seen == [(1, 8, 8, 8)]


def test_a_swapped_model_can_be_pickled_and_traced():
    model, x = gpt.accelerate(network()), torch.ones(1, 3, 8, 8, dtype=torch.float64)
    for twin in (pickle.loads(pickle.dumps(model)), torch.compile(model, backend="eager", fullgraph=True)):
        assert_close(twin(x), model(x))


def test_small_work_stays_with_pytorch(place):
    layer = gpt.accelerate(nn.Conv2d(3, 8, 3).to(place))
    assert layer(torch.ones(1, 3, 8, 8, device=place)).grad_fn.name() == "ConvolutionBackward0"


def test_wide_half_precision_channels_last_layers_stay_with_cudnn():
    def faster(shape, groups=1, exact=False, channels_last=False):
        return speed.convolves_faster(shape, groups, (1, 1), exact, channels_last, gpu=H100)

    assert not faster((256, 256, 3, 3), channels_last=True)
    assert faster((256, 256, 3, 3), exact=True)
    assert faster((256, 256, 3, 3))
    assert faster((96, 1, 7, 7), groups=96, channels_last=True)
