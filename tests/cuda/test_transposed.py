import numpy as np
import pytest

import gpupool as gp
from gpupool.explanation import plans
from tests import calls, oracle


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(16, 16, 0), (16, 8, 4), (7, 5, 2), (2, 2, 0)])
def test_phases_that_share_a_convolution(backend, kernel, stride, padding):
    rng = np.random.default_rng(0)
    operands = tuple(rng.standard_normal(shape) for shape in [(2, 4, 3, 2), (4, 3, kernel, kernel), (6,)])
    operands[0][0, 0, 1, 1] = np.nan
    window = {"stride": (stride,) * 2, "padding": padding, "dilation": (1, 1), "output_padding": (0, 1)}
    call = calls.Call("conv_transpose", 2, operands, window | {"groups": 2, "activation": "tanh"})
    np.testing.assert_allclose(backend.run(call.op, *operands, **call.keywords), oracle.results(call)[0])


def test_a_patch_embeddings_gradient_is_a_few_launches():
    x, weight = np.empty((64, 3, 224, 224), "f2"), np.empty((768, 3, 16, 16), "f2")
    _, backward = plans(gp.conv2d, x, weight, stride=16, gradients=True)
    assert len(backward.launches) < 10
