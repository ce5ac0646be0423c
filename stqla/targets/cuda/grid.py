"""Chooses how a call is cut up in time, from its shape and the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import isqrt
from typing import Literal, NamedTuple, get_args

from stqla.targets.cuda.driver import Launches
from stqla.targets.cuda.frame import WARP
from stqla.targets.cuda.printer import MAX_THREADS
from stqla.targets.cuda.warp import MAX_DEPTH

UNIT = MAX_DEPTH  # Segments and chunks are multiples of this, and so of every interval.
MAX_SEGMENTS = 65_535  # the limit of a grid's second dimension
# Warps for each multiprocessor. With `STARVED` of them, their loads in flight keep memory about
# half busy, which is where a second pass over it starts to pay. `ENOUGH` keep it busy without
# prefetching, and `PLENTY` also leave little idle as the last ones finish.
STARVED, ENOUGH, PLENTY = 3, 12, 32
SHORT = 256  # steps that take no longer than two more launches
SCRATCH_SHARE = 16  # Scratch memory is at most about this fraction of the device's.
MAX_ROWS = 1 << 30  # in a matrix product
FEW_STEPS = 16  # that a linear memory takes one by one in less time than a chunk's launches

Way = Literal["steps", "batched", "triton"]
LoopWay = Literal["plain", "steps", "whole"]


class Forced(NamedTuple):
    split: bool | None = None  # whether to split every sweep in time that can be, or none
    chunk: int | None = None  # steps; rounded up to a multiple of UNIT
    memories: Way | None = None  # how to run every linear memory that has a chunked form
    loops: LoopWay | None = None  # how to run every dense loop that Triton's kernels take


forced = Forced()


@contextmanager
def forcing(
    split: bool | None = None,
    chunk: int | None = None,
    memories: Way | None = None,
    loops: LoopWay | None = None,
) -> Iterator[None]:
    """Overrides the choices in every thread, since backward runs in one of its own."""
    global forced
    for name, way, ways in ("memories", memories, Way), ("loops", loops, LoopWay):
        if way not in (None, *get_args(ways)):
            raise ValueError(f"expected `{name}` to be one of {get_args(ways)}, but got {way!r}")
    before, forced = forced, Forced(split, chunk, memories, loops)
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


def choose_chunk(
    steps: int, batch: int, row_bytes: int, memory: int, forced: Forced, unit: int = UNIT
) -> int:
    rows = min(memory // SCRATCH_SHARE // max(row_bytes, 1), MAX_ROWS)
    return min(steps, _units(forced.chunk or rows // batch, unit))


def choose_grid(job: Launches, steps: int, batch: int, processors: int, forced: Forced) -> Grid:
    warps, wanted = job.tasks * batch, 1
    if job.lead is not None and forced.split is not False:
        wanted = max(-(-PLENTY * processors // warps), 4 if forced.split else 1)
        if job.rounds:
            starved = warps * (1 + len(job.rounds)) < 2 * STARVED * processors
            pays = forced.split or (starved and steps > SHORT)
            # A segment is walked twice and the scan once, so they balance at this many.
            wanted = min(wanted, isqrt(2 * steps)) if pays else 1
    span = -(-steps // min(wanted, MAX_SEGMENTS))
    span = _units(span if forced.split else max(span, 4 * (job.lead or 0)))
    segments = -(-steps // span)
    # Small blocks spread a few warps over all the multiprocessors.
    many = warps * segments >= PLENTY * processors // 2
    threads = MAX_THREADS if many and not job.one_warp else WARP
    ahead = UNIT if warps * segments < ENOUGH * processors else 0
    return Grid(-(-warps * WARP // threads), segments, threads, span, ahead)


def _units(steps: int, unit: int = UNIT) -> int:
    return max(-(-steps // unit), 1) * unit
