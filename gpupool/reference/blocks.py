"""Cuts a result into blocks whose temporaries stay in the processor's cache."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from gpupool.problem import ceil_div


def blocks(
    extents: Sequence[int], order: Sequence[int], fits: Callable[[list[int]], bool], least: Sequence[int] | None = None
) -> Iterator[tuple[range, ...]]:
    """Boxes that cover `extents`, with the sides that `shrink` gives."""
    return itertools.product(*map(runs, extents, shrink(extents, order, fits, least)))


def shrink(
    extents: Sequence[int], order: Sequence[int], fits: Callable[[list[int]], bool], least: Sequence[int] | None = None
) -> list[int]:
    """Sides that start as `extents` and are halved in `order`, but not below `least`, until `fits(sides)`."""
    sides = list(extents)
    for axis in order:
        shortest = min(least[axis], extents[axis]) if least else 1
        while sides[axis] > shortest and not fits(sides):
            sides[axis] = max(ceil_div(sides[axis], 2), shortest)
    return sides


def runs(extent: int, side: int) -> list[range]:
    return [range(start, min(start + side, extent)) for start in range(0, extent, side)]
