"""Chooses how a call is cut up in time, from its shape and the device.

A call runs as one *window* of time, or as several in turn if its scratch memory would be too large.
Within a window, a sweep may be split into *segments*, which run side by side.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import isqrt
from typing import Literal, NamedTuple, get_args

from stqla.targets.cuda.frame import WARP
from stqla.targets.cuda.jobs import SweepJob
from stqla.targets.cuda.printer import MAX_THREADS
from stqla.targets.cuda.warp import MAX_DEPTH

UNIT = MAX_DEPTH  # Segments and windows are multiples of this, and so of every interval.
MAX_SEGMENTS = 65_535  # the limit of a grid's second dimension
# Warps for each multiprocessor. With `STARVED` of them, their loads in flight keep memory about
# half busy, which is where a second pass over it starts to pay. `ENOUGH` keep it busy without
# prefetching, and `PLENTY` also leave little idle as the last ones finish.
STARVED, ENOUGH, PLENTY = 3, 12, 32
SHORT = 256  # A sweep of this many steps takes no longer than the two further launches of a split.
FORCED_SEGMENTS = 4  # at least, if a split is forced and the window is long enough
LEADS_PER_SEGMENT = 4  # A segment is at least this many times as long as the lead that it repeats.
SCRATCH_SHARE = 16  # Scratch memory is at most about this fraction of the device's.
MAX_ROWS = 1 << 30  # in a matrix product, since cuBLAS counts them in 32 bits

MemoryRoute = Literal["steps", "batched", "triton"]
LoopRoute = Literal["plain", "steps", "whole"]


class Forced(NamedTuple):
    split: bool | None = None  # whether to split every sweep in time that can be, or none
    window: int | None = None  # the steps in each window, which are rounded up to whole units
    memories: MemoryRoute | None = None  # how to run every linear memory that has a chunked form
    loops: LoopRoute | None = None  # how to run every dense loop that Triton's kernels take


forced = Forced()


@contextmanager
def forcing(
    split: bool | None = None,
    window: int | None = None,
    memories: MemoryRoute | None = None,
    loops: LoopRoute | None = None,
) -> Iterator[None]:
    """Overrides the choices. It holds in every thread, since backward runs in one of its own."""
    global forced
    for name, route, routes in ("memories", memories, MemoryRoute), ("loops", loops, LoopRoute):
        if route not in (None, *get_args(routes)):
            raise ValueError(
                f"expected `{name}` to be one of {get_args(routes)}, but got {route!r}"
            )
    before, forced = forced, Forced(split, window, memories, loops)
    try:
        yield
    finally:
        forced = before


class Grid(NamedTuple):
    blocks: int
    segments: int
    threads: int
    span: int  # steps in a segment
    ahead: int  # steps by which prefetches lead loads, or 0 for none


def choose_window(
    steps: int, batch: int, row_bytes: int, memory: int, forced: Forced, unit: int = UNIT
) -> int:
    rows = min(memory // SCRATCH_SHARE // max(row_bytes, 1), MAX_ROWS)
    return min(steps, _round_up(forced.window or rows // batch, unit))


def choose_grid(job: SweepJob, steps: int, batch: int, processors: int, forced: Forced) -> Grid:
    warps, wanted = job.tasks * batch, 1
    if job.lead is not None and forced.split is not False:
        wanted = max(-(-PLENTY * processors // warps), FORCED_SEGMENTS if forced.split else 1)
        if job.rounds:
            starved = warps * (1 + len(job.rounds)) < 2 * STARVED * processors
            pays = forced.split or (starved and steps > SHORT)
            # A segment is walked twice and the scan once, so they balance at this many.
            wanted = min(wanted, isqrt(2 * steps)) if pays else 1
    span = -(-steps // min(wanted, MAX_SEGMENTS))
    span = _round_up(span if forced.split else max(span, LEADS_PER_SEGMENT * (job.lead or 0)))
    segments = -(-steps // span)
    # Small blocks spread a few warps over all the multiprocessors.
    many = warps * segments >= PLENTY * processors // 2
    threads = MAX_THREADS if many and not job.one_warp else WARP
    ahead = UNIT if warps * segments < ENOUGH * processors else 0
    return Grid(-(-warps * WARP // threads), segments, threads, span, ahead)


def _round_up(steps: int, unit: int = UNIT) -> int:
    """To a multiple of the unit that is not 0."""
    return max(-(-steps // unit), 1) * unit
