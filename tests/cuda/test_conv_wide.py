"""conv_wide.cu against the NumPy backend, and its planner."""

import numpy as np
import pytest

import gpupool as gp
from gpupool.cuda.plan.launch import Declined
from gpupool.problem import ACTIVATIONS
from tests.calls import pick
from tests.cuda.common import CONVOLUTIONS, noise
from tests.cuda.hopper import HALVES, assert_compiles_cleanly, launches, operands, random_windows, with_holes
from tests.emulator import ALL_ORDERS

KERNEL = "conv_wide"
TILES = [(1, 64), (1, 128), (1, 192), (1, 256), (2, 64), (2, 128)]


def tile_of(blocks, filters):
    return {"position_blocks": blocks, "filters": filters}


@pytest.mark.parametrize("seed", range(6))
def test_random_problems(hopper, seed):
    rng = np.random.default_rng(seed)
    rank, groups = (2, 2, 1, 2, 3)[seed % 5], pick(rng, 1, 1, 2)
    sizes, window, options = random_windows(rng, rank, (150, 12, 4)[rank - 1])
    channels = 128 if groups > 1 else pick(rng, 8, 64, 72)
    shape, filters = (pick(rng, 1, 3), channels, *sizes[:-1], sizes[-1] + 1), groups * pick(rng, 24, 72, 136)
    x, weight, bias = operands(rng, shape, filters, window, pick(rng, *HALVES), True, groups)
    x = with_holes(rng, x) if seed % 2 else x
    arrays = pick(rng, x, x[..., 1:]), pick(rng, weight, weight.copy("C")), pick(rng, None, bias, bias[::-1])
    options |= {"groups": groups, "activation": pick(rng, None, *ACTIVATIONS), "layout": "channels_first"}
    if np.prod(arrays[0].shape[2:]) > 1:
        hopper.check(CONVOLUTIONS[rank], *arrays, kernel=KERNEL, tile=tile_of(*TILES[seed % 6]), **options)


@pytest.mark.parametrize("tile", [(1, 64), (2, 128)])
def test_any_order_of_threads_gives_the_same_bits(hopper, tile):
    arrays = operands(np.random.default_rng(0), (4, 64, 13, 12), 128, (1, 3), np.float16, True)
    hopper.check(gp.conv2d, *arrays, padding=1, kernel=KERNEL, tile=tile_of(*tile), orders=ALL_ORDERS)


def test_a_transposed_convolution_writes_strided_results(hopper):
    rng = np.random.default_rng(0)
    x, weight = noise(rng, (2, 64, 6, 7), np.float16, True), noise(rng, (64, 72, 3, 3), np.float16, True)
    hopper.check(gp.conv_transpose2d, x, weight, stride=2, padding=1, kernel=KERNEL, orders=ALL_ORDERS)


@pytest.mark.parametrize("tile", [(1, 128), (2, 64)])
def test_slices_of_the_channels_add_up(hopper, tile):
    rng = np.random.default_rng(0)
    x, weight, bias = operands(rng, (2, 192, 9, 8), 72, (2, 1), np.float16, True)
    options = {"activation": "tanh", "tile": tile_of(*tile) | {"slices": 3}}
    hopper.check(gp.conv2d, with_holes(rng, x), weight, bias, kernel=KERNEL, **options)


def test_a_repeated_call_reads_its_own_arrays(hopper):
    rng = np.random.default_rng(0)
    x, weight, _ = operands(rng, (1, 64, 5, 5), 64, (1, 1), np.float16, True)
    held = [hopper.put(array) for array in (x, -x, weight)]
    with hopper.forced(KERNEL):
        first, second = (gp.asnumpy(gp.conv2d(image, held[2])) for image in held[:2])
    assert first.any()
    np.testing.assert_array_equal(first, -second)


@pytest.mark.parametrize(
    ("view", "options", "reason"),
    [
        (np.s_[..., ::-1], {}, "flipped"),
        (np.s_[:], {"stride": 9}, "stride"),
        (np.s_[:], {"padding": 129}, "padding"),
        (np.s_[:], {"padding": 128, "dilation": 128}, "wider"),
        (np.s_[:], {"padding": 1, "padding_mode": "reflect"}, "zeros"),
    ],
)
def test_it_declines_what_the_copy_engine_cannot_do(hopper, view, options, reason):
    x, weight, _ = operands(np.random.default_rng(0), (1, 64, 20, 20), 64, (3, 3), np.float16, True)
    with pytest.raises(Declined, match=reason):
        hopper.check(gp.conv2d, x[view], weight, kernel=KERNEL, **options)


def test_it_leaves_few_filters_on_a_dense_window_to_another_kernel():
    assert launches((128, 64, 56, 56), 64, 3, np.float16, True)[-1].entry == "conv_wgmma"
    assert [launch.entry for launch in launches((128, 256, 56, 56), 64, 1, np.float16, True)] == [KERNEL]


def test_its_widest_tile_compiles_cleanly():
    (launch,) = launches((256, 256, 14, 14), 256, 3, np.float16, True)
    assert dict(launch.constants)["TILE_FILTERS"] == 256
    assert_compiles_cleanly(launch)
