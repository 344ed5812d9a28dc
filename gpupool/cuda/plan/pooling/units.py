"""How pool_bins.cu and pool_bins_backward.cu cut rows into units of aligned chunks."""

import math
from dataclasses import dataclass

from gpupool.cuda.plan.launch import Constants, constants, divider, flatten, known, power_of_two_below
from gpupool.cuda.plan.pooling.job import PIXEL, WIDTH, Job, pixel_constants, row_alignment
from gpupool.cuda.plan.pooling.windows import pattern, pattern_constants, window_words
from gpupool.problem import ceil_div
from gpupool.views import WIDEST_ACCESS, View

_MOST_CELLS = 48  # of a unit
_SHORT_RUN = 8  # pixels, which do not repay the masks at their ends


@dataclass(frozen=True)
class Units:
    """A unit is `channels` of each of `pixels`, and `count` of them cover a run. `shifted` ones may overhang it."""

    channels: int
    pixels: int
    chunk: int
    shifted: bool
    count: int

    @property
    def cells(self) -> int:
        return self.channels * self.pixels


def cut(job: Job) -> Units:
    """The units of a window's row, or in the backward pass of a whole row."""
    cells, axis = job.cells, job.axes[2]
    run = axis.size if job.backward else axis.kernel
    if not job.has_narrow_pixels:
        widest = WIDEST_ACCESS // cells.itemsize
        channels = math.gcd(job.channels, min(widest, 4) if job.indices and not job.backward else widest)
        return Units(channels, 1, _pixel_chunk(cells, channels), False, run)
    pixel_by_pixel = Units(job.channels, 1, _pixel_chunk(cells, job.channels), False, run)
    if not cells.is_dense(WIDTH, PIXEL) or (axis.dilation > 1 and not job.backward):
        return pixel_by_pixel

    chunk = min(WIDEST_ACCESS // cells.itemsize, power_of_two_below(run * job.channels))
    # Some pixel of every row must start on a chunk's boundary.
    grain = math.gcd(row_alignment(cells), cells.alignment // cells.itemsize)
    while math.lcm(chunk, job.channels) > _MOST_CELLS or grain % math.gcd(chunk, job.channels):
        chunk //= 2
    pixels = chunk // math.gcd(chunk, job.channels)
    starts_align = job.backward or pattern(axis) == "Whole" or (pattern(axis) == "Inside" and axis.stride % pixels == 0)
    shifted = pixels > 1 and not (starts_align and grain % chunk == 0 and run % pixels == 0)
    if shifted and run < _SHORT_RUN:
        return pixel_by_pixel
    return Units(job.channels, pixels, chunk, shifted, ceil_div(run + shifted * (pixels - 1), pixels))


def _pixel_chunk(view: View, channels: int) -> int:
    return math.gcd(view.vector_width(PIXEL), channels)


def unit_constants(job: Job, units: Units, groups: int) -> Constants:
    index_chunk = _pixel_chunk(job.indices, units.channels) if job.indices else 1
    odd_channels = units.channels * units.pixels // units.chunk
    return (
        pattern_constants(job)
        + constants(CHANNELS=units.channels, UNIT_PIXELS=units.pixels, GROUPS=known(1, groups == 1))
        + constants(SHIFTED=units.shifted, CHANNELS_INVERSE=pow(odd_channels, -1, units.pixels))
        + pixel_constants("CELLS", job.cells, units.chunk, units.shifted and not job.backward, aligned=True)
        + pixel_constants("WINDOWS", job.windows, _pixel_chunk(job.windows, units.channels))
        + pixel_constants("ARGMAX", job.indices or job.windows, index_chunk)
    )


def unit_words(job: Job, units: Units, groups: int, items: int = 0, parts: int = 1) -> tuple[int, ...]:
    """The `Sizes` of units.cuh."""
    samples, planes, depth, height = job.cells.shape[:WIDTH]
    dividers = map(divider, (units.count, groups, planes, height, depth))
    return flatten(window_words(job), dividers, samples, job.channels, items, parts, job.steps())
