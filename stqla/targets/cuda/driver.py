"""Writes the kernels of a plan. The products between them are left to a library."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod

from stqla.codegen.frame import BATCH, DESCRIBED_BY, Window
from stqla.codegen.kernel import Reg
from stqla.codegen.nests import Write, write_step
from stqla.codegen.tiles import Global, Place, copy, count_tasks
from stqla.ir.nodes import Axes
from stqla.schedule.plan import BYTES, Plan, Ref, Role, Sweep
from stqla.step.program import Value
from stqla.targets.cuda.arrange import arrange
from stqla.targets.cuda.frame import (
    PACKED_AT,
    START,
    STOP,
    WARP,
    Launch,
    WarpKernel,
    field_order,
)
from stqla.targets.cuda.merge import Block, Job, Merged, Merger, Repeat
from stqla.targets.cuda.split import Round, Split, split
from stqla.targets.cuda.warp import MAX_DEPTH, WarpSweep

Starts = dict[Value, Place | float]


@dataclass(frozen=True, eq=False)
class Kernels:
    """Those of one sweep. With several segments, each round's two run before the main one."""

    main: WarpKernel
    tasks: int  # for each row
    lead: int | None = None  # as in `Split`; None if there can only be one segment
    rounds: tuple[tuple[WarpKernel, WarpKernel], ...] = ()
    totals: tuple[Ref, ...] = ()


@dataclass(frozen=True)
class Steps:
    """A dense loop."""

    enter: list[Kernels]
    body: list[Kernels | Merged]
    leave: list[Kernels]


class CudaProgram:
    def __init__(self, plan: Plan, name: str) -> None:
        self.plan, self.name = arrange(plan), name
        self.kernels: list[WarpKernel] = []
        self.paired: set[int] = set()  # the arguments that are read or written two at a time
        self.segment_bytes = 0  # in a row of that table. Sweeps take turns to use it.
        merger = Merger(self.plan)
        self.packed = merger.packed
        self.pack = self._packing("pack", merger.weights, inwards=True)
        self.jobs = [self._loop(j) if isinstance(j, Repeat) else self._job(j) for j in merger.jobs]
        self.unpack = self._packing("unpack", merger.gradients, inwards=False)

    def _launch(self, label: str, lanes: int) -> Launch:
        name, plan = f"{self.name}_{label}{len(self.kernels)}", self.plan
        self.kernels.append(WarpKernel(name, plan.target, lanes, len(field_order(plan))))
        return Launch(self.kernels[-1], plan)

    def _packing(self, label: str, blocks: list[Block], inwards: bool) -> Kernels | None:
        """Copies matrices into the packed memory, or out. A task takes one row of one."""
        if not blocks:
            return None
        frame, dtype, first = self._launch(label, WARP), self.plan.target.dtype, 0
        k = frame.k
        for block in blocks:
            row = frame.warp - first
            with k.when(k.ge(row, 0), k.lt(row, block.rows)):
                own = frame.base(block.matrix), row * block.columns
                packed = frame[PACKED_AT], row * block.pitch + block.start
                (source, i), (destination, j) = (own, packed) if inwards else (packed, own)
                with k.loop(0, k.integer(block.columns), 8 * WARP) as start:
                    columns = [start + n for n in range(0, min(block.columns, 8 * WARP), WARP)]
                    parts = [k.load(source, i + c, dtype, 1, block.columns - c) for c in columns]
                    for c, part in zip(columns, parts, strict=True):
                        k.store(part, destination, j + c, dtype, 1, block.columns - c)
            first += block.rows
        return Kernels(self.kernels[-1], first)

    def _loop(self, loop: Repeat) -> Steps:
        enter = [self._one_step(sweep) for sweep in loop.enter]
        body = [self._one_step(job) if isinstance(job, Sweep) else job for job in loop.body]
        return Steps(enter, body, [self._one_step(sweep) for sweep in loop.leave])

    def _one_step(self, sweep: Sweep) -> Kernels:
        """Its totals stay in memory, where they must be 0 before the loop."""
        totals = tuple(ref for _, ref in sweep.totals)
        loads, stores = dict(sweep.loads), list(sweep.stores)
        for value, ref in sweep.totals:
            so_far = value.m.make("input", (), value.axes, ("total", ref))
            loads[so_far] = ref
            stores.append((so_far + value, ref))
        sweep = replace(sweep, loads=loads, stores=stores, totals=[])
        with self._task("step", sweep) as (frame, row, task):
            start = frame[START]
            WarpSweep(frame, sweep, Window(start, start + 1, start), row, task, 1).walk()
        return Kernels(self.kernels[-1], count_tasks(sweep, self.plan.sizes), totals=totals)

    def _job(self, sweep: Job) -> Kernels | Merged:
        if isinstance(sweep, Merged):
            return sweep
        cut = self._split(sweep)
        rounds = [self._round(sweep, cut, each) for each in cut.rounds] if cut else []
        with self._task("sweep", sweep) as (frame, row, task):
            writer = self._segment(frame, sweep, cut, row, task, {})
            window, k = writer.window, frame.k
            ends = (
                (window.start, frame[START]) if self.plan.backwards else (window.stop, frame[STOP])
            )
            with k.when(k.eq(*ends)):
                writer.store_states()
            writer.store_totals()
        tasks, totals = count_tasks(sweep, self.plan.sizes), tuple(r for _, r in sweep.totals)
        return Kernels(self.kernels[-1], tasks, cut.lead if cut else None, tuple(rounds), totals)

    def _split(self, sweep: Sweep) -> Split | None:
        real, sizes = self.plan.target.real, []

        def buffer(axes: Axes, pitch: int = 0) -> Ref:
            sizes.append(-(-prod(self.plan.sizes[axis] for axis in axes) // WARP) * WARP)
            return Ref(Role.SEGMENT, axes, real, sum(sizes[:-1]) * BYTES[real], pitch)

        # The length of the table's rows is known only after a first try.
        if not split(sweep, buffer):
            return None
        pitch = sum(sizes)
        self.segment_bytes = max(self.segment_bytes, pitch * BYTES[real])
        sizes.clear()
        return split(sweep, lambda axes: buffer(axes, pitch))

    def _segment(
        self, frame: Launch, sweep: Sweep, cut: Split | None, row: Reg, task: Reg, begins: Starts
    ) -> WarpSweep:
        """Finds the states at the start of the task's segment, and takes its steps."""
        assert frame.segment
        k, window = frame.k, frame.window(frame.segment)
        writer = WarpSweep(frame, sweep, window, row, task, MAX_DEPTH)
        starts = dict(begins)
        if cut and cut.lead:
            start, stop = k.max(window.start - cut.lead, frame[START]), window.start
            if self.plan.backwards:
                start, stop = window.stop, k.min(window.stop + cut.lead, frame[STOP])
            delays = WarpSweep(frame, cut.delays, Window(start, stop, start), row, task, 1)
            delays.load_states({})
            delays.walk()
            starts |= delays.states
        alone = k.eq(frame[STOP] - frame[START], window.stop - window.start)
        for past, ref in cut.starts.items() if cut else ():
            if past in sweep.states and past not in begins:
                initial = writer.place(sweep.states[past].initial, window.start)
                address = k.where(alone, initial.address, writer.place(ref, window.start).address)
                starts[past] = Global(writer.tile, ref, address)
        writer.load_states(starts)
        writer.walk()
        return writer

    def _round(self, sweep: Sweep, cut: Split, each: Round) -> tuple[WarpKernel, WarpKernel]:
        with self._task("summary", sweep) as (frame, row, task):
            self._segment(frame, each.summary, cut, row, task, dict(each.begins)).store_states()
        with self._task("scan", sweep) as (frame, row, task):
            k, frame.segment = frame.k, None
            count, zero = frame.segments(), k.integer(0)
            totals = list(zip(each.doubts, each.starts.values(), strict=True))
            scan = replace(each.scan, totals=totals)
            writer = WarpSweep(frame, scan, Window(zero, count, zero), row, task, MAX_DEPTH)
            writer.load_states({})
            writer.walk()
            with k.when(self._in_doubt(writer)):
                writer = WarpSweep(frame, each.walk, frame.window(zero), row, task, 4)
                writer.load_states({})
                with k.loop(0, count) as i:
                    segment = count - 1 - i if self.plan.backwards else i
                    for past, ref in each.starts.items():
                        copy(writer.states[past], writer.place(ref, segment))
                    writer.window = frame.window(segment)
                    writer.walk()
        return self.kernels[-2], self.kernels[-1]

    def _in_doubt(self, scan: WarpSweep) -> Reg:
        """Whether any of the scan's totals is not 0, anywhere in the task."""
        doubts = [value for value, _ in scan.sweep.totals]
        m, result = doubts[0].m, scan.tile.array(())
        total = sum((m.sum(doubt, over=doubt.axes) for doubt in doubts), m.number(0))
        write_step(scan.tile, dict(zip(doubts, scan.totals, strict=True)), [Write(total, result)])
        return scan.k.ne(result.load({}), 0.0)

    @contextmanager
    def _task(self, label: str, sweep: Sweep) -> Iterator[tuple[Launch, Reg, Reg]]:
        """Starts a kernel. Gives the warp's row, and its task within the row."""
        frame = self._launch(label, self._lanes(sweep))
        tasks = count_tasks(sweep, self.plan.sizes)
        row = frame.warp // tasks
        with frame.k.when(frame.k.lt(row, frame[BATCH])):
            yield frame, row, frame.warp % tasks

    def _lanes(self, sweep: Sweep) -> int:
        """A thread takes two adjacent coordinates only if no pair can be misaligned."""
        lanes = self.plan.target.lanes
        if lanes == WARP or not sweep.lane or self.plan.sizes[sweep.lane] % 2:
            return WARP
        refs = [*sweep.loads.values(), *(ref for _, ref in sweep.stores + sweep.totals)]
        refs += [state.initial for state in sweep.states.values() if state.initial]
        refs = [ref for ref in refs if sweep.lane in ref.axes]
        if any(ref.slot % (2 * BYTES[ref.dtype]) for ref in refs if ref.role not in DESCRIBED_BY):
            return WARP
        self.paired.update(ref.slot for ref in refs if ref.role in DESCRIBED_BY)
        return lanes
