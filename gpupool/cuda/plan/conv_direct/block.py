"""What follows from a tile: the block, its passes, the layout of its shared memory, and the width of each access."""

import bisect
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpupool.cuda.plan.conv_direct.shape import Along, Shape
from gpupool.cuda.plan.conv_direct.tile import Tile, Unrolled
from gpupool.cuda.plan.gpu import WARP
from gpupool.cuda.plan.launch import power_of_two_below, round_up
from gpupool.cuda.plan.steps import C, W
from gpupool.dtypes import DType, is_float
from gpupool.problem import ceil_div
from gpupool.views import WIDEST_ACCESS

_BANK_BYTES = 128
# Instructions, against one for a product.
_CELL_COST, _WEIGHT_COST, _PASS_COST, _BLOCK_COST = 2, 6, 100, 2000
_SHARED_END_BYTES = 16
_THREAD_BYTES = 400  # of shared memory, beyond which it and not the registers limits the resident threads


class Terms(NamedTuple):
    channels: int
    depth: int
    rows: int
    columns: int


class Halo(NamedTuple):
    """`copy` and `load` are the elements in one access to it. The pitches are in elements too."""

    cell: DType
    copy: int
    checks_copies: bool  # whether a vector can cross a row's end, or lie in a border that is not zeros
    load: int
    pixel_pitch: int
    row_pitch: int
    plane_pitch: int
    planes: int

    @property
    def nbytes(self) -> int:
        return self.planes * self.plane_pitch * self.cell.itemsize


@dataclass(frozen=True)
class Block:
    """`samples` x `rows` x `columns` tiles, and the `terms` of a pass. Without a halo, samples only set the order."""

    shape: Shape
    tile: Tile
    unrolled: Unrolled
    terms: Terms
    samples: int = 1
    rows: int = 1
    columns: int = 1

    @property
    def threads(self) -> int:
        return self.tile.lanes * self.samples * self.rows * self.columns if self.tile.staged else self.tile.threads

    @property
    def counts(self) -> tuple[int, int, int]:
        """The blocks along each spatial axis, or the tiles if there is no halo. Rows count within one phase."""
        depth, height, width = self.shape.step.problem.result_sizes
        rows = self.rows * self.tile.rows * self.shape.rows.phases
        return depth, ceil_div(height, rows), ceil_div(width, self.columns * self.tile.columns)

    @property
    def whole_height(self) -> bool:
        return self._spans(self.shape.rows, self.tile.rows, self.unrolled.rows)

    @property
    def whole_width(self) -> bool:
        return self._spans(self.shape.columns, self.tile.columns, self.unrolled.columns)

    def _spans(self, along: Along, results: int, taps: int) -> bool:
        """Whether one tile covers a padded axis, so that the kernel can leave its padding out."""
        whole = along.is_known and along.phases == 1 and results >= along.nominal and taps == along.kernel
        return whole and along.conv.is_padded and self.shape.may_skip_padding

    @property
    def skips_rows(self) -> bool:
        """Whether a step is worth a branch that skips it when its one row is padding."""
        single = self.shape.rows.span(self.tile.rows, self.unrolled.rows) == 1
        return single and self.shape.rows.before >= 4 * self.shape.rows.conv.dilation and self.shape.may_skip_padding

    @property
    def steps(self) -> int:
        """Of a pass, with a row of taps counted as one."""
        planes = self.terms.channels // self.tile.channels * self.terms.depth
        return int(planes * ceil_div(self.terms.rows, self.unrolled.rows))

    @property
    def weight_bytes(self) -> int:
        step_weights = self.unrolled.rows * self.unrolled.columns * self.tile.channels * self.tile.outputs
        step_bytes = round_up(step_weights * self.shape.step.accumulator.itemsize, WIDEST_ACCESS)
        return int(
            self.steps * ceil_div(self.terms.columns, self.unrolled.columns) * step_bytes * (self.tile.lanes | 1)
        )

    @property
    def shared_bytes(self) -> int:
        """Before the halo's padding against bank conflicts."""
        return self.weight_bytes + (self.packed_halo().nbytes if self.tile.staged else 0)

    @property
    def line_channels(self) -> int:
        return self.tile.group_lanes * self.tile.groups * self.terms.channels if self.shape.channels_last else 1

    @property
    def halo_rows(self) -> int:
        along = self.shape.rows
        return along.conv.size if self.whole_height else along.span(self.rows * self.tile.rows, self.terms.rows)

    @property
    def halo_columns(self) -> int:
        along = self.shape.columns
        return along.conv.size if self.whole_width else along.span(self.columns * self.tile.columns, self.terms.columns)

    def _start_spacing(self, tiles: int, taps: int) -> int:
        """What divides the distance in pixels between any two lines that start every so many tiles and taps."""
        along = self.shape.columns
        across = 0 if self.whole_width else tiles * self.tile.columns * along.advance
        return math.gcd(across, taps * along.conv.dilation if taps < along.kernel else 0)

    def _input_vectors(self, channels: int, spacing: int, ragged: bool) -> tuple[int, int]:
        """The widest access to x within `channels` of a pixel, and the widest that may span pixels."""
        step = self.shape.step
        if not self.shape.channels_last:
            return 1, math.gcd(self.shape.row_vector(step.x, ragged), spacing)
        group = step.group_channels if channels < step.group_channels else 0
        within = math.gcd(step.x.vector_width(C), channels, group)
        whole = channels == step.x.shape[C]
        return within, math.gcd(self.shape.row_vector(step.x, ragged), spacing * channels) if whole else 1

    def global_load(self) -> int:
        spacing = self._start_spacing(1, self.unrolled.columns)
        within, spanning = self._input_vectors(self.tile.patch_channels, spacing, ragged=False)
        return max(within, spanning) if self.shape.has_zero_border else within

    def store(self) -> tuple[int, bool]:
        """The elements in one store, and whether a row can end within one."""
        step, tile = self.shape.step, self.tile
        interleaved = tile.outputs if self.shape.channels_last else 1
        within = math.gcd(step.y.vector_width(C), interleaved, step.group_filters * tile.groups)
        if self.shape.channels_last and interleaved != step.y.shape[C]:
            return within, False
        width = math.gcd(self.shape.row_vector(step.y, ragged=True), tile.columns * interleaved)
        return width, self.shape.row_vector(step.y) % width != 0

    def packed_halo(self, pixel_padding: int = 0, row_padding: int = 0, plane_padding: int = 0) -> Halo:
        """The paddings are in accesses."""
        step, channels = self.shape.step, self.line_channels
        spacing = self._start_spacing(self.columns, self.terms.columns)
        within, spanning = self._input_vectors(channels, spacing, ragged=True)
        copy = within if pixel_padding else max(within, spanning)
        # Cells are converted as they are copied, unless the copy can be asynchronous and few threads read each.
        reread = self.unrolled.rows < self.shape.rows.kernel or self.unrolled.columns < self.shape.columns.kernel
        converts = copy * step.x.itemsize < 4 or reread or not is_float(step.x.dtype)
        cell = step.accumulator if converts else step.x.dtype
        widest = WIDEST_ACCESS // cell.itemsize
        copy = min(copy, 2 * widest)
        load = math.gcd(widest, self.tile.patch_channels)
        pixel_pitch = channels + pixel_padding * max(load, min(copy, widest))
        if pixel_pitch == self.tile.patch_channels:
            load = math.gcd(widest, self._start_spacing(1, self.unrolled.columns) * pixel_pitch)
        skip = 0 if self.whole_width else -self.shape.columns.before * channels % copy
        access = max(load, min(copy, widest))
        row_pitch = round_up(skip + self.halo_columns * pixel_pitch, max(load, copy)) + row_padding * access
        checks = copy > within and (not self.shape.has_zero_border or self.shape.row_vector(step.x) % copy != 0)
        planes = self.samples * self.terms.depth * (1 if self.shape.channels_last else self.terms.channels)
        plane_pitch = self.halo_rows * row_pitch + plane_padding * access
        return Halo(cell, copy, checks, load, pixel_pitch, row_pitch, plane_pitch, planes)

    def halo(self) -> Halo:
        """Padded so that the threads of a warp read different banks."""
        paddings = [0, 0, 0]
        packed = self.packed_halo()
        reach = min(_BANK_BYTES // (max(packed.load, packed.copy) * packed.cell.itemsize), 16)
        for which, count in enumerate((2 if self.line_channels > 4 else 1, reach, reach if self.samples > 1 else 1)):
            trials = ([*paddings[:which], padding, *paddings[which + 1 :]] for padding in range(max(count, 1)))
            paddings = min(trials, key=lambda trial: self._read_cycles(self.packed_halo(*trial)))
        return self.packed_halo(*paddings)

    def _read_cycles(self, halo: Halo) -> float:
        """The cycles that shared memory takes to give each thread of the block one element."""
        access = halo.load * halo.cell.itemsize
        together = min(_BANK_BYTES // access, WARP)
        words = [offset * halo.cell.itemsize // max(access, 4) for offset in self._patch_offsets(halo)]
        phases = (set(words[first : first + together]) for first in range(0, len(words), together))
        return sum(max(Counter(word % together for word in phase).values()) for phase in phases) / halo.load

    def _patch_offsets(self, halo: Halo) -> Iterator[int]:
        tile = self.tile
        for thread in range(self.threads):
            rest, lane = divmod(thread, tile.lanes)
            rest, column = divmod(rest, self.columns)
            sample, row = divmod(rest, self.rows)
            yield (
                sample * halo.planes // self.samples * halo.plane_pitch
                + row * tile.rows * self.shape.rows.advance * halo.row_pitch
                + column * tile.columns * self.shape.columns.advance * halo.pixel_pitch
                + lane // tile.filter_lanes * tile.groups * self.terms.channels
            )


def choose_block(shape: Shape, tile: Tile, unrolled: Unrolled, most_bytes: int) -> Block:
    """The cheapest block for a tile, with the longest pass that fits. It may still need more than `most_bytes`."""
    block = Block(shape, tile, unrolled, Terms(tile.channels, 1, unrolled.rows, unrolled.columns))
    if not tile.staged:
        samples = math.gcd(shape.batch, 16) if block.skips_rows else 1
        return _with_longest_pass(replace(block, samples=samples), min(tile.pass_bytes, most_bytes))
    blocks = (_with_longest_pass(one, min(tile.pass_bytes, most_bytes)) for one in _arrangements(block))
    return min(blocks, key=lambda one: (max(one.shared_bytes, most_bytes), _cost(one)))


def _arrangements(block: Block) -> Iterator[Block]:
    shape, tile = block.shape, block.tile
    room = max(tile.threads // tile.lanes, 1)
    across, down = ceil_div(shape.columns.nominal, tile.columns), ceil_div(shape.rows.nominal, tile.rows)
    for columns in _part_sizes(shape.columns, across, room):
        for rows in _part_sizes(shape.rows, down, room // columns):
            samples = min(room // (columns * rows), power_of_two_below(shape.batch))
            whole_planes = (rows, columns) == (down, across)
            for count in {samples, ceil_div(samples, 2)} if whole_planes else {1}:
                if whole_planes or 4 * rows * columns >= min(room, down * across):
                    yield replace(block, samples=count, rows=rows, columns=columns)


def _part_sizes(along: Along, tiles: int, most: int) -> Iterable[int]:
    if along.is_known:
        return sorted({ceil_div(tiles, ceil_div(tiles, size)) for size in range(1, most + 1)})
    return [1 << power for power in range(min(tiles, most).bit_length())]


def _cost(block: Block) -> float:
    """Instructions for each term of a plane's results, with those of idle lanes, of copies and of setting out."""
    shape, tile = block.shape, block.tile
    terms, threads = math.prod(block.terms), round_up(block.threads, WARP)
    halo = block.packed_halo()
    # The ends of a line, or of a part of a pixel, share their sectors with another copy's.
    partial = block.line_channels < shape.step.x.shape[C] and shape.channels_last and tile.group_lanes == 1
    pieces = block.halo_columns if partial else 1
    line = block.halo_columns * block.line_channels + pieces * _SHARED_END_BYTES / shape.step.x.itemsize
    copies = _CELL_COST * halo.planes * block.halo_rows * line + _WEIGHT_COST * terms * tile.outputs * tile.lanes
    cost = threads * (tile.sums(shape) * terms + _PASS_COST) + copies + _BLOCK_COST
    blocks = _blocks(shape.rows, tile.rows * block.rows) * _blocks(shape.columns, tile.columns * block.columns)
    # Few resident threads hide neither the copies' latency nor their own.
    starved = 1 + max(block.shared_bytes / block.threads - _THREAD_BYTES, 0) / (4 * _THREAD_BYTES)
    # Small blocks and short lines of results both break up the accesses to global memory.
    line_bytes = block.columns * tile.columns * (shape.step.y.strides[W] or 1)
    scattered = 1 + 6 / block.threads + 6 / abs(line_bytes)
    return float(cost * blocks * starved * scattered / (block.samples * terms))


def _blocks(along: Along, results: int) -> float:
    """Along an axis. If its size is not known, half of the last block is idle on average."""
    exact = along.is_known or along.kernel == 1
    return float(ceil_div(along.nominal, results) if exact else along.nominal / results + 0.5)


def _with_longest_pass(block: Block, most_bytes: int) -> Block:
    """Grows a pass from one step: along the row, then to more rows, planes and channels."""
    whole = Terms(block.shape.step.group_channels, *(axis.kernel for axis in block.shape.axes))
    for field in reversed(Terms._fields):
        unit, total = getattr(block.terms, field), getattr(whole, field)
        steps = ceil_div(total, unit)

        def grown(count: int, block: Block = block, field: str = field, unit: int = unit, total: int = total) -> Block:
            return replace(block, terms=block.terms._replace(**{field: min(count * unit, total)}))

        fitting = bisect.bisect_right(range(1, steps + 1), most_bytes, key=lambda count: grown(count).shared_bytes)
        block = grown(ceil_div(steps, ceil_div(steps, max(fitting, 1))))
        if fitting < steps:
            break
    return block
