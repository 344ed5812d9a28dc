"""The strips of pool_wide.cu and pool_wide_argmax.cu, and their launch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpupool.cuda.plan.gpu import KIB, WARP
from gpupool.cuda.plan.launch import Constants, Context, Launch, constants, divider, flatten, require, round_up
from gpupool.cuda.plan.pooling.job import DEPTH, PIXEL, Job
from gpupool.cuda.plan.pooling.windows import window_constants, window_words
from gpupool.problem import ceil_div

_SHARED_BYTES = 54 * KIB  # so that a multiprocessor holds several blocks, and their phases overlap
_SECTOR = 32
_THREADS = 256


@dataclass(frozen=True)
class Strip:
    """A block's results: `rows` of `segments` of `segment` columns, for `lanes` channels."""

    rows: int
    segment: int
    segments: int = 1
    lanes: int = 1

    @property
    def columns(self) -> int:
        return self.segments * self.segment

    @property
    def workers(self) -> int:
        """Threads for each lane."""
        return min(round_up(self.rows * self.segments * self.lanes, WARP), _THREADS) // self.lanes


class Room(NamedTuple):
    """The columns of a row in shared memory, and the bytes of each of its parts."""

    pitch: int
    parts: tuple[int, int, int]


class Design(NamedTuple):
    """What a kernel says of itself: the height and width of its results, and the `room` that a strip takes."""

    height: int
    width: int
    room: Callable[[Strip], Room]


def choose(job: Job, design: Design, shapes: Sequence[Strip], context: Context) -> Strip:
    """The strip, made from one of `shapes`, that moves the fewest sectors for each result."""
    most = context.gpu.shared_bytes
    candidates = [
        strip
        for room in (_SHARED_BYTES, 2 * _SHARED_BYTES, most)
        for strip in _widest(job, design, shapes, min(room, most))
    ]
    require(candidates, "a window's row does not fit in shared memory")
    strip = context.tile(min(candidates, key=lambda strip: _cost(job, design, strip, context)))
    require(sum(design.room(strip).parts) <= most, "the strip does not fit in shared memory")
    return strip


def _widest(job: Job, design: Design, shapes: Sequence[Strip], shared_bytes: int) -> Iterator[Strip]:
    """For each shape and number of lanes, the equal strips that cover a row in the fewest blocks, and narrower ones."""
    all_lanes = {ceil_div(job.channels, ceil_div(job.channels, 2**power)) for power in range(6)}
    for strip in (replace(shape, lanes=lanes) for shape in shapes for lanes in sorted(all_lanes)):
        needed = ceil_div(design.width, strip.segment)
        fitting = 0
        for bit in reversed(range(16)):
            if sum(design.room(replace(strip, segments=fitting + 2**bit)).parts) <= shared_bytes:
                fitting += 2**bit
        for most in {fitting, fitting // 4} - {0}:
            yield replace(strip, segments=ceil_div(needed, ceil_div(needed, most)))


def _cost(job: Job, design: Design, strip: Strip, context: Context) -> float:
    room = design.room(strip)
    blocks = _block_count(job, design, strip)
    reads = blocks * (strip.rows + job.axes[1].kernel - 1) * room.pitch + 2 * blocks * strip.rows * strip.columns
    run = strip.lanes * job.source.itemsize
    sectors = strip.lanes if strip.lanes == job.channels else max(strip.lanes, strip.lanes * _SECTOR / run)
    threads = strip.workers * strip.lanes
    resident = context.gpu.resident_blocks(threads, 64, sum(room.parts))
    busy = min(blocks / context.gpu.multiprocessors, resident) * threads
    return float(reads * sectors / min(busy, 768) ** 0.5)


def _grid(job: Job, design: Design, strip: Strip) -> list[int]:
    """From the fastest digit of a block's number to the slowest."""
    samples, planes = job.cells.shape[:2]
    spatial = ceil_div(design.width, strip.columns), ceil_div(design.height, strip.rows), job.target.shape[DEPTH]
    return [ceil_div(job.channels, strip.lanes), *spatial, planes, samples]


def _block_count(job: Job, design: Design, strip: Strip) -> int:
    return math.prod(_grid(job, design, strip))


def launch(name: str, job: Job, design: Design, strip: Strip, own: Constants) -> Launch:
    blocks, (pitch, parts) = _block_count(job, design, strip), design.room(strip)
    require(blocks < 2**31, "there are too many strips")
    threads = strip.workers * strip.lanes
    names = ("CELLS_STEP_C", "WINDOWS_STEP_C", "ARGMAX_STEP_C")
    steps = {name: view.steps[PIXEL] if view else 0 for name, view in zip(names, job.arrays, strict=True)}
    divided = (*_grid(job, design, strip)[:-1], strip.segments, strip.columns, *job.problem.sizes[1:])
    return Launch(
        f"{name}.cu",
        name,
        window_constants(job) + constants(THREADS=threads, LANES=strip.lanes, SEGMENT=strip.segment, **steps) + own,
        (blocks,),
        threads,
        (job.source, job.target, job.indices),
        flatten(
            window_words(job),
            map(divider, divided),
            (strip.rows, pitch, job.channels, parts[0], parts[0] + parts[1]),
            job.steps(),
        ),
        sum(parts),
        f"strips of {strip.rows}x{strip.columns} by {strip.lanes} channels, down the columns and then along the rows",
    )
