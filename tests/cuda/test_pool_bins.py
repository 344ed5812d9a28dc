"""pool_bins.cu and pool_bins_backward.cu: large bins, adaptive windows and whole planes."""

import numpy as np
import pytest

import gpupool as gp
from tests.cuda import pooling_cases as cases
from tests.emulator import ALL_ORDERS

FIRST = {"layout": "channels_first"}


@pytest.mark.parametrize("seed", range(24))
def test_random_calls(gpu, seed):
    op, x, keywords = cases.large_windows(np.random.default_rng(seed))
    gpu.check(op, x, kernel="pool_bins", **keywords)


@pytest.mark.parametrize("seed", range(14))
def test_random_gradients(gpu, seed):
    op, x, keywords = cases.large_windows(np.random.default_rng(100 + seed), gradient=True)
    gpu.check_gradients(op, x, kernel="pool_bins_backward", **keywords)


@pytest.mark.parametrize(("channels", "members", "parts"), [(1, 256, 3), (3, 8, 20), (8, 64, 1), (20, 16, 5)])
def test_teams_and_parts_agree_on_the_first_maximum(gpu, channels, members, parts):
    x = cases.image(np.random.default_rng(0), (2, channels, 37, 41), "f4", True, False, "dense")
    tile = {"members": members, "parts": parts}
    gpu.check(gp.adaptive_max_pool2d, x, (1, 2), True, kernel="pool_bins", tile=tile, orders=ALL_ORDERS, **FIRST)


@pytest.mark.parametrize(("fill", "nan_policy"), [(-np.inf, "propagate"), (np.nan, "omit")])
def test_the_cells_beside_a_window_never_get_the_index(gpu, fill, nan_policy):
    x = np.full((1, 2, 30, 45), fill, "f2")
    gpu.check(gp.max_pool2d, x, 11, 11, 3, return_indices=True, nan_policy=nan_policy, kernel="pool_bins")


def test_a_window_of_only_padding_reads_nothing(gpu):
    gpu.check(gp.sum_pool1d, np.ones((1, 1, 21), "f4"), 9, 9, 40, kernel="pool_bins")


def test_a_long_sum_keeps_its_digits(gpu):
    gpu.check(gp.adaptive_avg_pool2d, np.full((1, 1, 601, 599), 0.1, "f4"), 1, kernel="pool_bins")


def test_the_gradient_of_a_bias_sums_halves_over_the_batch(gpu):
    x = cases.image(np.random.default_rng(0), (6, 5, 7, 7), "f2", False, False, "dense")
    volumes = x.transpose(1, 0, 2, 3)[None]
    gpu.check(gp.sum_pool3d, volumes, (6, 7, 7), dtype="f4", kernel="pool_bins", **FIRST)


@pytest.mark.parametrize("shape", [(1, 1, 46400, 46400), (1, 1, 2**31 + 52), (2**18, 1, 100, 100)], ids=str)
def test_offsets_past_two_to_the_31(gpu, shape):
    cases.check_last_window(gpu, "pool_bins", shape, 100, 100)
