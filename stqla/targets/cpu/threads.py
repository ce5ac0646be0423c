"""Chooses how a call on the CPU is cut into chunks, and shared among threads."""

from math import prod
from typing import NamedTuple

from stqla.schedule.plan import Loop, Pass, Plan, Sweep
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import count
from stqla.step.walks import covered, passes_over

# A chunk should stay in a core's cache, but have enough rows to repay a pass over the matrices.
CHUNK_BYTES, CHUNK_ROWS = 1 << 19, 256
CACHED_BYTES = 1 << 19  # of matrices, which a core can keep at hand
MEETING_COST = 200_000  # multiply-adds that take about as long as a meeting of threads
OPERATION_COST = 4  # multiply-adds that take about as long as one of a sweep's operations
FEW_ROWS = 4  # With fewer, reading a matrix takes longer than the arithmetic.
BALANCE = 0.75  # The least share of the threads' time that groups of rows must keep busy.


class Workload(NamedTuple):
    """What a plan asks of the processor. Costs are for one row, roughly, in multiply-adds."""

    cost: int
    loop_cost: int  # of two passes of the cheapest dense loop, if there is one
    row_bytes: int  # that the passes read and write
    matrix_bytes: int
    interval: int


class Schedule(NamedTuple):
    chunk: int  # steps
    groups: int
    workers: int
    loop_workers: int  # within a dense loop


def measure(plan: Plan, matrix_bytes: int) -> Workload:
    signature, cost = plan.signature, sum(map(_cost, plan.passes))
    # Threads meet after each pass of a step, so what counts is the work between meetings.
    loops = [
        2 * _cost(loop) // max(len(loop.body), 2) for loop in plan.passes if isinstance(loop, Loop)
    ]
    row_bytes = sum(signature.footprint.row_bytes[role] for role in (Role.SCRATCH, Role.SAVED))
    sequences = [port for port in signature.ports if port.role is Role.SEQUENCE]
    row_bytes += sum(prod(port.shape) * BYTES[port.dtype] for port in sequences)
    return Workload(cost, min(loops, default=0), row_bytes, matrix_bytes, plan.hardware.interval)


def choose_schedule(work: Workload, steps: int, batch: int, threads: int, groups: int) -> Schedule:
    """`groups` is 0 unless the forward run has settled it."""
    workers = _worthwhile(max(steps * batch, FEW_ROWS) * work.cost, threads)
    groups = groups or _groups(work.matrix_bytes, steps, batch, workers)
    rows = max(CHUNK_BYTES // work.row_bytes, CHUNK_ROWS) * max(workers, groups)
    chunks = max(round(steps * batch / rows), 1)
    chunk = min(steps, -(-steps // (chunks * work.interval)) * work.interval)
    loop_workers = _worthwhile(max(batch, FEW_ROWS) * work.loop_cost, workers)
    return Schedule(chunk, groups, workers, loop_workers)


def repays_threads(sweep: Sweep, steps: int) -> bool:
    """Whether a sweep that runs once in a call is worth sharing, even for a single row."""
    return steps * OPERATION_COST * sum(count(ref.axes) for _, ref in sweep.stores) > MEETING_COST


def _groups(matrix_bytes: int, steps: int, batch: int, workers: int) -> int:
    groups = min(workers, batch)
    rows = -(-batch // groups)
    balanced = batch >= BALANCE * workers * rows
    # Each group reads all the matrices, and writes a gradient for all of them.
    repays = matrix_bytes <= CACHED_BYTES or (rows >= FEW_ROWS and steps * rows >= 2 * CHUNK_ROWS)
    return groups if balanced and repays else 1


def _worthwhile(cost: int, threads: int) -> int:
    return max(1, min(threads, cost // MEETING_COST))


def _cost(each: Pass) -> int:
    if isinstance(each, Loop):
        return sum(map(_cost, each.body))
    if isinstance(each, Sweep):
        return OPERATION_COST * sum(count(covered(v)) * passes_over(v) for v in each.values)
    return sum(p.repeats * p.blocks * p.height * p.width for p in each.each)
