"""The CUDA-core convolution kernel, forced onto small problems."""

import ml_dtypes
import numpy as np
import pytest

import gpupool as gp
from gpupool.problem import ACTIVATIONS, BORDERS, POOLINGS

KERNEL = "conv_direct"
CONVOLUTIONS = {1: gp.conv1d, 2: gp.conv2d, 3: gp.conv3d}
DTYPES = ["f4", "f4", "f4", "f2", ml_dtypes.bfloat16, "f8", "u1", "i2", "i4", "?"]


def noise(random, shape, dtype="f4", last=False):
    """Channels-first axes over memory in either order."""
    order = (0, *range(2, len(shape)), 1) if last else tuple(range(len(shape)))
    dense = [shape[axis] for axis in order]
    values = (
        random.integers(0, 2 if dtype == "?" else 100, dense)
        if np.dtype(dtype).kind in "iub"
        else random.normal(size=dense)
    )
    return values.astype(dtype).transpose(np.argsort(order))


def pick(random, options):
    return options[random.integers(len(options))]


def random_view(random, shape, dtype, last):
    """Dense half of the time; else cropped, flipped or stepped on some axes."""
    if random.random() < 0.6:
        return noise(random, shape, dtype, last)
    ways = [pick(random, ["whole", "whole", "crop", "start", "flip", "step"]) for _ in shape]
    room = [
        {"crop": size + 2, "start": size + 4 - size % 4, "step": 2 * size}.get(way, size)
        for way, size in zip(ways, shape, strict=True)
    ]
    parts = {"crop": slice(1, -1), "flip": slice(None, None, -1), "step": slice(None, None, 2)}
    return noise(random, room, dtype, last)[
        tuple(parts.get(way, slice(size)) for way, size in zip(ways, shape, strict=True))
    ]


def random_call(seed):
    """(op, args, keywords) of a small convolution."""
    random = np.random.default_rng(seed)
    rank, last = pick(random, [1, 2, 2, 2, 2, 3]), random.random() < 0.5
    groups, channels, filters = pick(
        random,
        [(1, 1, 1), (1, 3, 1), (1, 3, 8), (1, 1, 5), (1, 4, 3), (1, 12, 2), (1, 5, 19), (1, 8, 32), (1, 3, 3)]
        + [
            (3, 1, 1),
            (4, 1, 1),
            (8, 1, 1),
            (40, 1, 1),
            (37, 1, 1),
            (6, 1, 2),
            (2, 1, 7),
            (4, 4, 4),
            (3, 2, 3),
            (5, 8, 8),
        ],
    )
    heavy = groups * channels * filters > 20
    taps = {1: [1, 2, 3, 4, 7, 15, 26, 41], 2: [1, 2, 3, 3, 3, 5, 7, 7, 11], 3: [1, 2, 3]}[rank]
    kernel = [pick(random, taps)] * rank if random.random() < 0.7 else [pick(random, taps) for _ in range(rank)]
    stride = [pick(random, [1, 1, 1, 1, 2, 2, 3]) for _ in range(rank)] if random.random() < 0.4 else [1] * rank
    dilation = [pick(random, [1, 2, 5]) for _ in range(rank)] if random.random() < 0.2 else [1] * rank
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    sizes = [pick(random, [3, 7, 8, 12, 14, 16, 21] if rank < 3 else [2, 5, 8]) for _ in range(rank)]
    if random.random() < (0.6 if rank == 1 else 0.1 if heavy or rank == 3 else 0.3):
        sizes[-1 if rank == 1 else pick(random, [-1, -2])] = pick(random, [257, 258, 260, 264])
    padding = [pick(random, [(span // 2,) * 2] * 3 + [(0, 0), (span, 1), (0, span - 1)]) for span in spans]
    padding = [
        (before, max(after, span - size - before))
        for (before, after), span, size in zip(padding, spans, sizes, strict=True)
    ]
    keywords = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "layout": "channels_first",
    }
    dtype = pick(random, DTYPES)
    x = random_view(random, (pick(random, [1, 2, 3]), groups * channels, *sizes), dtype, last)
    weight = noise(random, (groups * filters, channels, *kernel), "f4", random.random() < 0.5) / np.float32(
        np.sqrt(channels * np.prod(kernel))
    )
    if np.dtype(dtype).kind in "iu":
        weight /= 50
    if random.random() < 0.3:
        keywords["padding_mode"] = pick(random, BORDERS)
    if random.random() < 0.3:
        keywords["activation"] = pick(random, ACTIVATIONS)
    if random.random() < 0.1 and dtype in ("f4", "f8"):
        keywords["nan_policy"], weight = "interpolate", abs(weight)
        x[random.random(x.shape) < 0.2] = np.nan
    elif random.random() < 0.25:
        outs = gp.output_size(sizes, kernel, stride, padding, dilation)
        window, step, margin = pick(random, [(2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 3, 0), (2, 1, 0), (3, 2, 0)])
        if min(outs) >= window:
            keywords["pool"] = gp.Pool(pick(random, POOLINGS), window, step, margin, ceil_mode=bool(random.integers(2)))
    elif random.random() < 0.3 and dtype in ("f4", "f8", "f2"):
        x[random.random(x.shape) < 0.002] = pick(random, [np.nan, np.inf])
    bias = [random.normal(size=groups * filters).astype("f4")] * (random.random() < 0.5)
    return CONVOLUTIONS[rank], (x, weight, *bias), keywords


def random_tile(seed):
    """Changes that make small problems take several passes, parts of rows, and the other way of reading."""
    random = np.random.default_rng([seed, 1])
    options = {"staged": [False, True], "pass_bytes": [256, 2048], "step_products": [40, 300], "threads": [32, 96]}
    return {field: pick(random, values) for field, values in options.items() if random.random() < 0.3}


@pytest.mark.parametrize("seed", range(60))
def test_random_calls(gpu, seed):
    op, args, keywords = random_call(seed)
    gpu.check(op, *args, kernel=KERNEL, tile=random_tile(seed), **keywords)
