"""Chooses how a call on the CPU is cut into windows of time, and shared among threads."""

from math import prod
from typing import NamedTuple

from stqla.codegen.tiles import count_tasks
from stqla.schedule.plan import Chunks, Loop, Pass, Plan, Sweep, in_steps
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import count
from stqla.step.walks import covered, passes_over
from stqla.targets.cpu.blocks.head import Head

# A window should stay in a core's cache, but have enough rows to repay a pass over the matrices.
WINDOW_BYTES, WINDOW_ROWS = 1 << 19, 256
CACHED_BYTES = 1 << 19  # of matrices, which fit in a core's cache
LOOP_BYTES = 1 << 21  # of matrices, which each core can read at every step as fast as it multiplies
MEETING_COST = 200_000  # multiply-adds that take about as long as threads do to meet at a barrier
OPERATION_COST = 4  # multiply-adds that take about as long as one of a sweep's operations
FEW_ROWS = 4  # With fewer, reading a matrix takes longer than the arithmetic.
BALANCE = 0.75  # the least share of the threads' time that groups of rows must keep busy
MATRIX_STEPS = 256  # that a matrix state should stay in cache for, once it is there
SMALL_STATE = 256  # entries, up to which the matrix states of many rows fit in cache
FEWEST_STEPS = 16, 64  # of a call that runs its linear memories in chunks: to train, and to infer
CHUNK_GAIN = 1.5  # On one thread, chunks are at least so many times as fast as steps.


class Workload(NamedTuple):
    """What a plan asks of the processor. Costs are for one row, roughly, in multiply-adds."""

    cost: int
    loop_cost: int  # of two passes of the cheapest dense loop, if there is one
    row_bytes: int  # that the passes read and write
    matrix_bytes: int
    interval: int  # steps between checkpoints
    has_matrix_states: bool  # large ones, and no dense loop, which gains from many rows at once
    tasks: tuple[tuple[int, int], ...]  # of a row of each linear memory, in chunks and in steps
    trains: bool


class Schedule(NamedTuple):
    chunk: int  # the steps of a window
    groups: int  # of rows, each of which has a thread to itself
    workers: int  # threads that share a pass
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
    matrices = (count(past.axes) for past in states if len(past.axes) > 1)
    return Workload(
        cost=cost,
        loop_cost=min(loops, default=0),
        row_bytes=row_bytes,
        matrix_bytes=matrix_bytes,
        interval=plan.hardware.interval,
        has_matrix_states=not loops and max(matrices, default=0) > SMALL_STATE,
        tasks=tuple(_tasks(each) for each in plan.passes if isinstance(each, Chunks)),
        trains=signature.trains,
    )


def choose_schedule(
    work: Workload, steps: int, batch: int, threads: int, settled: Settled | None = None
) -> Schedule:
    workers = _worthwhile(max(steps * batch, FEW_ROWS) * work.cost, threads)
    groups = settled.groups if settled else _groups(work, steps, batch, workers)
    # The rows of one window, for all threads together.
    rows = max(WINDOW_BYTES // work.row_bytes, WINDOW_ROWS) * max(workers, groups)
    turn_rows, stepwise = -(-batch // groups), not _repays_chunks(work, steps, batch, workers)
    if settled:
        _, turn_rows, stepwise = settled
    elif work.has_matrix_states:  # Fewer rows at once make the windows longer.
        turn_rows = min(turn_rows, -(-rows // (groups * min(steps, MATRIX_STEPS))))
    windows = max(round(steps * min(batch, groups * turn_rows) / rows), 1)
    chunk = min(steps, -(-steps // (windows * work.interval)) * work.interval)
    loop_workers = _worthwhile(max(batch, FEW_ROWS) * work.loop_cost, workers)
    return Schedule(chunk, groups, workers, loop_workers, turn_rows, stepwise)


def repays_threads(sweep: Sweep, steps: int) -> bool:
    """Whether a sweep that runs once in a call is worth sharing, even for a single row."""
    return steps * OPERATION_COST * sum(count(ref.axes) for _, ref in sweep.stores) > MEETING_COST


def fewest_shared_rows(each: Pass) -> int:
    """The rows from which one step of a pass in a dense loop is worth sharing among workers."""
    return -(-MEETING_COST // max(_cost(each), 1)) if isinstance(each, Sweep) else 1


def _tasks(chunks: Chunks) -> tuple[int, int]:
    return Head(chunks.chunked).count, max(map(count_tasks, chunks.twin), default=1)


def _repays_chunks(work: Workload, steps: int, batch: int, workers: int) -> bool:
    """A twin has smaller tasks, and wins if it can keep far more threads busy."""
    busy = [[min(batch * tasks, workers) for tasks in pair] for pair in work.tasks]
    is_long = steps >= FEWEST_STEPS[not work.trains]
    return is_long and all(CHUNK_GAIN * ours > theirs for ours, theirs in busy)


def _groups(work: Workload, steps: int, batch: int, workers: int) -> int:
    """Each group reads all the matrices, and writes a gradient for all of them. Unless they are
    small, it takes many rows to repay that."""
    groups = min(workers, batch)
    rows = -(-batch // groups)
    if batch < BALANCE * workers * rows:
        return 1
    if work.matrix_bytes <= CACHED_BYTES:
        repays = True
    elif work.loop_cost and work.matrix_bytes <= LOOP_BYTES:  # Workers would meet at every step.
        repays = rows > 1 and 2 * steps * rows >= WINDOW_ROWS
    else:
        repays = rows >= FEW_ROWS and steps * rows >= 2 * WINDOW_ROWS
    return groups if repays else 1


def _worthwhile(cost: int, threads: int) -> int:
    """The threads among which so much work is worth sharing."""
    return max(1, min(threads, cost // MEETING_COST))


def _cost(each: Pass) -> int:
    if isinstance(each, Loop):
        return sum(map(_cost, each.body))
    if isinstance(each, Chunks):
        return sum(map(_cost, each.twin))
    if isinstance(each, Sweep):
        return OPERATION_COST * sum(count(covered(v)) * passes_over(v) for v in each.values)
    return sum(p.repeats * p.blocks * p.height * p.width for p in each.each)
