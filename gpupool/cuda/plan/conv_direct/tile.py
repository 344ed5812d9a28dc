"""A thread's tile, and the unrolled step that fits its registers."""

from dataclasses import dataclass
from typing import NamedTuple

from gpupool.cuda.plan.conv_direct.shape import Shape
from gpupool.problem import ceil_div

# What a thread may keep beside its addresses, with four blocks of 128 threads resident, and with three.
ROOMY_REGISTERS = 116
MOST_REGISTERS = 156
_LARGEST_PATCH = 1024
# A warp's own registers, where the compiler keeps a few filters' weights if all its threads have the same.
_UNIFORM_REGISTERS = 56


@dataclass(frozen=True)
class Tile:
    """`rows` x `columns` results of `filters` filters in each of `groups` groups, from `channels` channels a step.

    Neighbouring threads take other filters (`filter_lanes`) and other groups (`group_lanes`) of the same pixels.
    """

    rows: int
    columns: int
    filters: int = 1
    groups: int = 1
    channels: int = 1
    filter_lanes: int = 1
    group_lanes: int = 1
    staged: bool = False
    threads: int = 128  # a staged block may have fewer
    step_products: int = 2700  # more would outgrow the instruction cache, and the time allowed for a compile
    pass_bytes: int = 48 * 1024  # of shared memory, unless one step needs more

    @property
    def outputs(self) -> int:
        return self.groups * self.filters

    @property
    def lanes(self) -> int:
        return self.filter_lanes * self.group_lanes

    @property
    def patch_channels(self) -> int:
        return self.groups * self.channels

    def sums(self, shape: Shape) -> int:
        return shape.rows.sums(self.rows) * shape.columns.sums(self.columns) * self.outputs


class Unrolled(NamedTuple):
    """A step of `rows` x `columns` taps. `by_tap` is the order of its products: see `add_step` in sums.cuh."""

    rows: int
    columns: int
    by_tap: bool
    products: int
    cells: int
    registers: int


def unrolled_step(shape: Shape, tile: Tile) -> Unrolled | None:
    """The largest step within the tile's bounds: the window, else a column of it, else a row or part of one."""
    height, width = shape.rows.kernel, shape.columns.kernel
    windows = [(height, width)] + [(height, 1)] * (tile.rows > 2 * tile.columns and height > 1)
    windows += [(1, taps) for taps in (width, *_parts_of_row(width)) if taps <= width]
    for rows, columns in windows:
        patch = shape.rows.span(tile.rows, rows) * shape.columns.span(tile.columns, columns) * tile.patch_channels
        products = tile.sums(shape) * tile.channels * rows * columns
        work = products * (2 if shape.step.problem.interpolate else 1)
        if patch <= _LARGEST_PATCH and (work <= tile.step_products or rows * columns == 1):
            step = _ordered(shape, tile, rows, columns, products)
            if step.registers <= MOST_REGISTERS:
                return step
    return None


def _parts_of_row(width: int) -> list[int]:
    """Multiples of 4 keep vectors aligned from step to step. Even parts leave a last step that is worth its loads."""
    return [4 * ceil_div(width, 4 * ceil_div(width, most)) for most in (32, 16, 8, 4)] + [2, 1]


def _ordered(shape: Shape, tile: Tile, rows: int, columns: int, products: int) -> Unrolled:
    sum_rows = shape.rows.sums(tile.rows)
    uniform = _UNIFORM_REGISTERS // shape.words if tile.lanes == 1 and tile.outputs <= 2 else 0
    line = shape.columns.cells(tile.columns, columns) * tile.patch_channels
    patch_rows = shape.rows.cells(tile.rows, rows)
    if sum_rows == 1:
        # One row of sums slides along its line, which need not be held all at once.
        sliding = shape.columns.span(tile.columns, min(columns, 4)) * tile.patch_channels
        by_tap = by_row = min(line, sliding) + tile.outputs
    else:
        by_tap = min(patch_rows, shape.rows.span(tile.rows, 1)) * line + tile.outputs
        weights = min(rows, sum_rows) * columns * tile.channels * tile.outputs
        by_row = max(weights - uniform, 0) + line
    held = tile.sums(shape) * shape.sum_words
    if shape.axes[0].pool.kernel > 1:
        held += tile.rows * tile.columns * tile.outputs * shape.words
    prefers_taps = by_tap < by_row and held + by_row * shape.words > ROOMY_REGISTERS
    registers = held + (by_tap if prefers_taps else by_row) * shape.words
    return Unrolled(rows, columns, prefers_taps, products, patch_rows * line, registers)
