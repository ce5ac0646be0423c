"""Chooses how a call on the CPU is cut into chunks, and shared among threads."""

from math import prod
from typing import NamedTuple

from stqla.codegen.tiles import count_tasks
from stqla.schedule.plan import Chunks, Loop, Pass, Plan, Sweep, in_steps
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import count
from stqla.step.walks import covered, passes_over
from stqla.targets.cpu.blocks.head import Head

# A chunk should stay in a core's cache, but have enough rows to repay a pass over the matrices.
CHUNK_BYTES, CHUNK_ROWS = 1 << 19, 256
CACHED_BYTES = 1 << 19  # of matrices, which a core can keep at hand
MEETING_COST = 200_000  # multiply-adds that take about as long as a meeting of threads
OPERATION_COST = 4  # multiply-adds that take about as long as one of a sweep's operations
FEW_ROWS = 4  # With fewer, reading a matrix takes longer than the arithmetic.
BALANCE = 0.75  # The least share of the threads' time that groups of rows must keep busy.
MATRIX_STEPS = 256  # that a matrix state should stay in cache for, once it is there
SMALL_STATE = 256  # entries, up to which the matrix states of many rows fit in cache
FEWEST_STEPS = 16, 64  # of a call that runs its linear memories in chunks: to train, and to infer
CHUNK_GAIN = 1.5  # how many times as fast as steps they are, at least, on one thread


class Workload(NamedTuple):
    """What a plan asks of the processor. Costs are for one row, roughly, in multiply-adds."""

    cost: int
    loop_cost: int  # of two passes of the cheapest dense loop, if there is one
    row_bytes: int  # that the passes read and write
    matrix_bytes: int
    interval: int
    has_matrix_states: bool  # and no dense loop, which would rather have many rows
    tasks: tuple[tuple[int, int], ...]  # of a row of each linear memory, in chunks and in steps
    trains: bool


class Schedule(NamedTuple):
    chunk: int  # steps
    groups: int
    workers: int
    loop_workers: int  # within a dense loop
    turn_rows: int  # that a group takes through the call at once
    stepwise: bool  # whether linear memories are left to their twins


class Settled(NamedTuple):
    """The choices that lay out the kept bytes, so that backward must make them as forward did."""

    groups: int
    turn_rows: int
    stepwise: bool


def measure(plan: Plan, matrix_bytes: int) -> Workload:
    signature, cost = plan.signature, sum(map(_cost, plan.passes))
    # Threads meet after each pass of a step, so what counts is the work between meetings.
    loops = [
        2 * _cost(loop) // max(len(loop.body), 2) for loop in plan.passes if isinstance(loop, Loop)
    ]
    row_bytes = sum(signature.footprint.row_bytes[role] for role in (Role.SCRATCH, Role.SAVED))
    sequences = [port for port in signature.ports if port.role is Role.SEQUENCE]
    row_bytes += sum(prod(port.shape) * BYTES[port.dtype] for port in sequences)
    states = (past for p in in_steps(plan.passes) if isinstance(p, Sweep) for past in p.states)
    traits = (
        not loops and any(len(past.axes) > 1 and count(past.axes) > SMALL_STATE for past in states),
        tuple(_tasks(each) for each in plan.passes if isinstance(each, Chunks)),
        any(port.role is Role.KEPT for port in signature.ports),
    )
    interval = plan.hardware.interval
    return Workload(cost, min(loops, default=0), row_bytes, matrix_bytes, interval, *traits)


def choose_schedule(
    work: Workload, steps: int, batch: int, threads: int, settled: Settled | None = None
) -> Schedule:
    workers = _worthwhile(max(steps * batch, FEW_ROWS) * work.cost, threads)
    groups = settled.groups if settled else _groups(work.matrix_bytes, steps, batch, workers)
    rows = max(CHUNK_BYTES // work.row_bytes, CHUNK_ROWS) * max(workers, groups)
    turn_rows, stepwise = -(-batch // groups), not _repays_chunks(work, steps, batch, workers)
    if settled:
        _, turn_rows, stepwise = settled
    elif work.has_matrix_states:
        turn_rows = min(turn_rows, -(-rows // (groups * min(steps, MATRIX_STEPS))))
    chunks = max(round(steps * min(batch, groups * turn_rows) / rows), 1)
    chunk = min(steps, -(-steps // (chunks * work.interval)) * work.interval)
    loop_workers = _worthwhile(max(batch, FEW_ROWS) * work.loop_cost, workers)
    return Schedule(chunk, groups, workers, loop_workers, turn_rows, stepwise)


def repays_threads(sweep: Sweep, steps: int) -> bool:
    """Whether a sweep that runs once in a call is worth sharing, even for a single row."""
    return steps * OPERATION_COST * sum(count(ref.axes) for _, ref in sweep.stores) > MEETING_COST


def _tasks(chunks: Chunks) -> tuple[int, int]:
    return Head(chunks.chunked).count, max(map(count_tasks, chunks.twin), default=1)


def _repays_chunks(work: Workload, steps: int, batch: int, workers: int) -> bool:
    """A twin has smaller tasks, and wins if it can keep far more threads busy."""
    busy = [[min(batch * tasks, workers) for tasks in pair] for pair in work.tasks]
    is_long = steps >= FEWEST_STEPS[not work.trains]
    return is_long and all(CHUNK_GAIN * ours > theirs for ours, theirs in busy)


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
    if isinstance(each, Chunks):
        return sum(map(_cost, each.twin))
    if isinstance(each, Sweep):
        return OPERATION_COST * sum(count(covered(v)) * passes_over(v) for v in each.values)
    return sum(p.repeats * p.blocks * p.height * p.width for p in each.each)
