"""Chooses how a call on the CPU is cut into chunks, and shared among threads."""

from math import prod
from typing import NamedTuple

from stqla.schedule.plan import BYTES, Loop, Pass, Plan, Role, Sweep

# A chunk should stay in a core's cache, but have enough rows to repay a pass over the matrices.
CHUNK_BYTES, CHUNK_ROWS = 1 << 19, 256
CACHED_BYTES = 1 << 19  # of matrices, which a core can keep at hand
MEETING_COST = 200_000  # multiply-adds that take about as long as a meeting of threads


class Schedule(NamedTuple):
    chunk: int  # steps
    groups: int
    workers: int
    loop_workers: int  # within a dense loop


def choose_schedule(
    plan: Plan, matrix_bytes: int, steps: int, batch: int, threads: int, groups: int | None
) -> Schedule:
    """`groups` is given when the forward run has settled it."""
    costs = [_cost(each) for each in plan.passes]
    # With few rows, reading the matrices takes longer than the arithmetic.
    workers = _worthwhile(max(steps * batch, 4) * sum(costs), threads)
    if groups is None:
        groups = _groups(matrix_bytes, steps, batch, workers)

    sequences = [ref for ref in plan.arguments if ref.role is Role.SEQUENCE]
    row_bytes = plan.row_bytes[Role.SCRATCH] + plan.row_bytes[Role.SAVED]
    row_bytes += sum(prod(plan.sizes[a] for a in r.axes) * BYTES[r.dtype] for r in sequences)
    rows = max(CHUNK_BYTES // row_bytes, CHUNK_ROWS) * max(workers, groups)
    interval = plan.target.interval
    chunks = max(round(steps * batch / rows), 1)
    chunk = min(steps, -(-steps // (chunks * interval)) * interval)

    loops = [cost for each, cost in zip(plan.passes, costs, strict=True) if isinstance(each, Loop)]
    loop_workers = _worthwhile(max(batch, 4) * min(loops, default=0), workers)
    return Schedule(chunk, groups, workers, loop_workers)


def _groups(matrix_bytes: int, steps: int, batch: int, workers: int) -> int:
    groups = min(workers, batch)
    rows = -(-batch // groups)
    balanced = batch >= 0.75 * workers * rows
    # Each group reads all the matrices, and writes a gradient for all of them.
    repays = matrix_bytes <= CACHED_BYTES or (rows >= 4 and steps * rows >= 2 * CHUNK_ROWS)
    return groups if balanced and repays else 1


def _worthwhile(cost: int, threads: int) -> int:
    return max(1, min(threads, cost // MEETING_COST))


def _cost(each: Pass) -> int:
    """Of one row, roughly, in multiply-adds."""
    if isinstance(each, Loop):
        return sum(map(_cost, each.body))
    if isinstance(each, Sweep):
        return sum(4 * value.m.count(value.axes) for value in each.values)
    return sum(p.per * p.height * p.width for p in each.each)
