"""Chooses the passes, and the rows of a call, that go across the lanes.

A pass for which that can pay is compiled both ways, and each call chooses by its rows.
"""

from collections.abc import Iterable, Iterator
from math import ceil, prod

from stqla.codegen.frame import STEPS
from stqla.codegen.kernel import Reg
from stqla.codegen.maths import MATHS
from stqla.codegen.tiles import count_tasks
from stqla.schedule.fused import Fused
from stqla.schedule.panels import Panels
from stqla.schedule.plan import Hardware, Pass, Sweep, in_steps, unlooped
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import Shape
from stqla.step.walks import covered, passes_over
from stqla.targets.cpu.across.stage import BY_ROW, RowStage, usages
from stqla.targets.cpu.across.tasks import write_loop, write_sweep
from stqla.targets.cpu.across.transposes import Transposes
from stqla.targets.cpu.share import Share

STAGE_BYTES, MOST_STEPS = 12 << 10, 16  # of a block, which should stay in the nearest cache
FEWEST_STEPS = 6  # of a call. With fewer, most of the time would go to staging the states.
# Costs, in operations on a vector: of an elementary function, of a sum along the lanes, and of
# transposing one entry of all the rows.
FUNCTION, LANE_SUM, TRANSPOSE = 20, 12, 5
# What a step costs besides: with no states, with states in registers, and in a dense loop.
PLAIN_STEP, STATE_STEP, LOOP_STEP = 3, 10, 100
FAR_FACTOR = 1.3  # by which a row's products slow down if their weights overflow the nearest cache
# The least gain that is worth having. Vectors of float64 hold too few rows to repay the compiler.
MARGINS = {"f32": 1.05}
LEAST_SHARE = 0.12  # of a plan's cost, for a pass to be compiled both ways
MOST_RUNS = 256  # that a pass transposes, since LLVM's time grows faster than their number


class Across:
    """A sweep or a fused loop, as it runs on a vector of rows."""

    def __init__(self, work: Sweep | Fused, hardware: Hardware) -> None:
        self.work, self.lanes = work, hardware.lanes
        if isinstance(work, Sweep):
            self.used, self.tasks = usages(_accesses(work)), count_tasks(work)
        else:
            self.used, self.tasks = usages(_accesses(work), work.is_private), 1
        stepwise = [usage for usage in self.used.values() if usage.has_steps]
        vectors = max(sum(len(usage.spanned) for usage in stepwise), 1)
        fitting = max(STAGE_BYTES // (vectors * hardware.lanes * BYTES[hardware.real]), 1)
        has_checkpoints = any(usage.ref.role is Role.CHECKPOINT for usage in self.used.values())
        self.depth = hardware.interval if has_checkpoints else min(fitting, MOST_STEPS)
        # What is copied a row at a time costs as much for each lane.
        moved = sum(
            (len(usage.filled) + len(usage.flushed))
            * (2 * self.lanes if usage.ref.role in BY_ROW else TRANSPOSE)
            for usage in stepwise
        )
        by_row, together = _costs(work, hardware.lanes)
        self.fewest_rows = _fewest_rows(by_row, together + moved, hardware.real)

    def rows(self, share: Share) -> tuple[Reg, Reg]:
        """The range of a worker's rows that go across the lanes. All their tasks are its own."""
        k, (first, last) = share.k, share.part(share.rows * self.tasks)
        start = (first + (self.tasks - 1)) // self.tasks
        count = k.max(last // self.tasks - start, 0)
        left = count % self.lanes
        count -= k.where(k.lt(left, self.fewest_rows), left, 0)
        return start, start + k.where(k.lt(share[STEPS], FEWEST_STEPS), 0, count)

    def write(self, transposes: Transposes, share: Share) -> None:
        k, (start, stop) = share.k, self.rows(share)
        with k.loop(start, stop, self.lanes) as row:
            rows = k.min(stop - row, self.lanes)
            stage = RowStage(share, transposes, self.used, self.depth, row, rows)
            if isinstance(self.work, Sweep):
                write_sweep(stage, self.work)
            else:
                write_loop(stage, self.work)


def row_cost(passes: Iterable[Pass], lanes: int) -> float:
    """Roughly, that of a step of all the passes, for a single row."""
    cost = 0.0
    for each in unlooped(in_steps(passes)):
        if isinstance(each, Sweep):
            cost += _costs(each, lanes)[0]
        else:
            cost += sum(p.repeats * p.blocks * -(-p.height // lanes) * p.width for p in each.each)
    return cost


def across_if_faster(work: Sweep | Fused, hardware: Hardware, plan_cost: float) -> Across | None:
    """None if even a whole vector of rows is faster one row at a time, or if it would not repay the
    compiler: the work is too little of its plan's `row_cost`, or its entries are too scattered."""
    if isinstance(work, Sweep):
        is_possible, staged = not work.has_partial_sums, []
    else:
        is_possible, staged = True, [p.operand for p in work.products]
    staged += (ref for ref, writes in _accesses(work) if writes)
    if not is_possible or hardware.real not in MARGINS or any(ref.is_fixed for ref in staged):
        return None
    # Most passes are ruled out here, before their entries are listed one by one.
    by_row, together = _costs(work, hardware.lanes)
    is_minor = by_row < MARGINS[hardware.real] * LEAST_SHARE * plan_cost
    if is_minor or _fewest_rows(by_row, together, hardware.real) > hardware.lanes:
        return None
    found = Across(work, hardware)
    runs = sum(usage.count_runs(hardware.lanes) for usage in found.used.values())
    return found if found.fewest_rows <= hardware.lanes and runs <= MOST_RUNS else None


def _fewest_rows(by_row: float, together: float, real: str) -> int:
    """The rows from which a vector of them is faster, given the costs of a step either way."""
    return max(ceil(MARGINS[real] * together / by_row), 2)


def _costs(work: Sweep | Fused, lanes: int) -> tuple[float, float]:
    """Those of a step's arithmetic: for a single row, and for a vector of rows."""
    if isinstance(work, Sweep):
        wait = STATE_STEP if work.states else PLAIN_STEP
        return wait + _sweep_cost(work, lanes), wait + _sweep_cost(work, 1)
    products = sum(panel.vectors for panel in work.panels) * (1 if work.is_near else FAR_FACTOR)
    products += LANE_SUM * sum(len(each.dots) for each in work.steps if isinstance(each, Panels))
    sweeps = [each for each in work.merged if isinstance(each, Sweep)]
    by_row, together = (sum(_sweep_cost(s, width) for s in sweeps) for width in (work.lanes, 1))
    # A short body waits less, since the processor overlaps it with the next row's.
    wait = min(LOOP_STEP, by_row) if work.loops else PLAIN_STEP
    return wait + products + by_row, wait + work.terms + together


def _sweep_cost(sweep: Sweep, lanes: int) -> int:
    """With so many coordinates of its lane axis in each operation."""

    def vectors(axes: Shape) -> int:
        return prod(-(-axis.size // lanes) if axis == sweep.lane else axis.size for axis in axes)

    cost = sum(vectors(ref.axes) for _, ref in sweep.stores)
    for value in sweep.values:
        cost += (
            vectors(covered(value)) * passes_over(value) * (FUNCTION if value.op in MATHS else 1)
        )
        if lanes > 1 and sweep.lane in value.over:
            cost += vectors(value.axes) * LANE_SUM
    return cost


def _accesses(work: Sweep | Fused) -> Iterator[tuple[Ref, bool]]:
    """The places that it uses, in order, and whether it writes each."""
    for each in [work] if isinstance(work, Sweep) else work.merged:
        if not isinstance(each, Sweep):
            for p in each.each:
                yield from [(p.operand, False), *[(p.result, False)] * p.adds, (p.result, True)]
            continue
        states, totals = each.states.values(), [ref for _, ref in each.totals]
        replayed = [state.checkpoint for state in each.replays.values()]
        reads: list[Ref | None] = [*each.loads.values(), *totals, *replayed]
        reads += (ref for state in states for ref in (state.initial, state.final))
        writes: list[Ref | None] = [*(ref for _, ref in each.stores), *totals]
        writes += (ref for state in states for ref in (state.checkpoint, state.final))
        yield from ((ref, False) for ref in reads if ref)
        yield from ((ref, True) for ref in writes if ref)
