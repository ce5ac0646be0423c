"""Writes the kernels of a plan, and lists its jobs. Matrix products are left to PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from stqla.codegen.frame import BATCH, Window, port_fields
from stqla.codegen.kernel import Reg
from stqla.codegen.nests import Write, write_step
from stqla.codegen.tiles import Place, copy, count_tasks
from stqla.schedule.plan import Chunks, Plan, Sweep
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, DESCRIBED_BY, Role
from stqla.step.value import Axis, Shape, Value, count, m
from stqla.targets.cuda.arrange import arrange
from stqla.targets.cuda.dense.kernels import loop_code
from stqla.targets.cuda.frame import (
    ALARMS_AT,
    ALL_ROWS,
    HEADER,
    PACKED_AT,
    START,
    STOP,
    WARP,
    WarpFrame,
    WarpKernel,
)
from stqla.targets.cuda.jobs import Job, LoopJob, MemoryJob, SweepJob
from stqla.targets.cuda.matrix import writer_for
from stqla.targets.cuda.merge import Block, Merged, MergedLoop, Merger
from stqla.targets.cuda.passes import map_loop
from stqla.targets.cuda.split import Round, Split, split
from stqla.targets.cuda.twin import twin_writer
from stqla.targets.cuda.warp import MAX_DEPTH, WarpSweep
from stqla.targets.triton.kernels import chunk_code
from stqla.targets.triton.work import work_of

Starts = dict[Value, Place | float]
PACKED_AT_ONCE = 8 * WARP  # columns whose loads are in flight together
WALK_DEPTH = 4  # The step-by-step walk after an alarm is rare, so its code is kept short.


class CudaWriter:
    def __init__(self, plan: Plan, name: str) -> None:
        self.plan = plan = arrange(plan)
        self.name = name
        self.slots = {field: i for i, field in enumerate([*HEADER, *port_fields(plan.signature)])}
        self.kernels: list[WarpKernel] = []
        self.paired: set[int] = set()  # the ports that are read or written two elements at a time
        self.segment_bytes = 0  # in a row of the segments' table, which the sweeps use in turn
        merger = Merger(plan)
        self.packed_bytes = merger.packed_bytes
        self.jobs: list[Job] = [
            *(self._one_step(sweep, once=True) for sweep in plan.before),
            *self._packing("pack", merger.weights, inwards=True),
            *map(self._job, merger.jobs),
            *self._packing("unpack", merger.gradients, inwards=False),
            *map(self._job, plan.drains),
        ]
        self.after = [self._one_step(sweep, once=True) for sweep in plan.after]

    def _kernel(self, label: str, lanes: int) -> WarpFrame:
        name = f"{self.name}_{label}{len(self.kernels)}"
        self.kernels.append(WarpKernel(name, self.plan.hardware, lanes, len(self.slots)))
        return WarpFrame(self.kernels[-1], self.plan, self.slots)

    def _packing(self, label: str, blocks: list[Block], inwards: bool) -> list[SweepJob]:
        """Copies matrices into the packed memory, or out of it. A task copies one row."""
        if not blocks:
            return []
        frame, dtype, first = self._kernel(label, WARP), blocks[0].matrix.dtype, 0
        k = frame.k
        for block in blocks:
            row = frame.warp - first
            with k.when(k.ge(row, 0), k.lt(row, block.rows)):
                own = frame.base(block.matrix), row * block.matrix.strides[1]
                packed = frame[PACKED_AT], row * block.pitch + block.start
                (source, i), (destination, j) = (own, packed) if inwards else (packed, own)
                with k.loop(0, k.integer(block.columns), PACKED_AT_ONCE) as start:
                    offsets = range(0, min(block.columns, PACKED_AT_ONCE), WARP)
                    columns = [start + offset for offset in offsets]
                    parts = [k.load(source, i + c, dtype, 1, block.columns - c) for c in columns]
                    for c, part in zip(columns, parts, strict=True):
                        k.store(part, destination, j + c, dtype, 1, block.columns - c)
            first += block.rows
        return [SweepJob(k.name, first, steps=1, once=True, packs=inwards)]

    def _loop(self, loop: MergedLoop) -> LoopJob:
        before = [
            *self._packing("pack", loop.weights, inwards=True),
            *map(self._sweep, loop.cleared),
        ]
        plain = map_loop(
            lambda jobs: [self._one_step(j) if isinstance(j, Sweep) else j for j in jobs],
            loop.merged,
        )
        return LoopJob(loop_code(self.plan, loop.given), before, plain)

    def _one_step(self, sweep: Sweep, once: bool = False) -> SweepJob:
        with self._task("once" if once else "step", sweep, once) as (frame, row, task):
            start = frame[START]
            WarpSweep(frame, sweep, Window(start, start + 1, start), row, task, 1).walk()
        return SweepJob(frame.k.name, count_tasks(sweep), steps=int(once), once=once)

    def _job(self, job: Sweep | Merged | MergedLoop | Chunks) -> Job:
        if isinstance(job, Chunks):
            return self._memory(job)
        if isinstance(job, MergedLoop):
            return self._loop(job)
        return job if isinstance(job, Merged) else self._sweep(job)

    def _sweep(self, sweep: Sweep) -> SweepJob:
        parts = self._split(sweep)
        rounds = [self._round(sweep, parts, each) for each in parts.rounds] if parts else []
        with self._task("sweep", sweep) as (frame, row, task):
            writer = self._segment(frame, sweep, parts, row, task, {})
            window, k = writer.window, frame.k
            if self.plan.backwards:
                is_last_segment = k.eq(window.start, frame[START])
            else:
                is_last_segment = k.eq(window.stop, frame[STOP])
            with k.when(is_last_segment):
                writer.store_states()
            writer.store_totals()
        lead, totals = parts.lead if parts else None, tuple(ref for _, ref in sweep.totals)
        job = SweepJob(k.name, count_tasks(sweep), lead, tuple(rounds), totals, sweep.drains)
        return job._replace(one_warp=bool(k.shared))

    def _memory(self, chunks: Chunks) -> MemoryJob:
        plan, twin = self.plan, []
        for sweep in chunks.twin:
            with self._task("twin", sweep) as (frame, row, task):
                k, window = frame.k, Window(frame[START], frame[STOP], frame[START])
                with k.when(k.max(frame[ALL_ROWS], k.load(frame[ALARMS_AT], row, "i64"))):
                    writer = twin_writer(frame, sweep, window, row, task, WALK_DEPTH, chunks)
                    writer.load_states({})
                    writer.walk()
                    writer.store_states()
                    writer.store_totals()
            twin.append(SweepJob(k.name, count_tasks(sweep), one_warp=bool(k.shared)))
        narrow = plan.hardware.half and any(port.dtype == "bf16" for port in plan.signature.ports)
        work = work_of(chunks, plan.backwards)
        return MemoryJob(chunk_code(work, plan.hardware.half, narrow), twin)

    def _split(self, sweep: Sweep) -> Split | None:
        """Splits the sweep in time, with its buffers side by side in the segments' table."""
        real, sizes = self.plan.hardware.real, []

        def buffer(axes: Shape, pitch: int = 0) -> Ref:
            sizes.append(-(-count(axes) // WARP) * WARP)
            return Ref(Role.SEGMENT, axes, real, sum(sizes[:-1]) * BYTES[real], pitch)

        # The length of the table's rows is known only after a first try.
        if not split(sweep, buffer):
            return None
        pitch = sum(sizes)
        self.segment_bytes = max(self.segment_bytes, pitch * BYTES[real])
        sizes.clear()
        return split(sweep, lambda axes: buffer(axes, pitch))

    def _segment(
        self,
        frame: WarpFrame,
        sweep: Sweep,
        parts: Split | None,
        row: Reg,
        task: Reg,
        begins: Starts,
    ) -> WarpSweep:
        """Finds the states at the start of the task's segment, and takes its steps."""
        assert frame.segment
        k, window = frame.k, frame.window(frame.segment)
        writer = writer_for(frame, sweep, window, row, task, MAX_DEPTH)
        starts = dict(begins)
        if parts and parts.lead:
            start, stop = k.max(window.start - parts.lead, frame[START]), window.start
            if self.plan.backwards:
                start, stop = window.stop, k.min(window.stop + parts.lead, frame[STOP])
            delays = writer_for(frame, parts.delays, Window(start, stop, start), row, task, 1)
            delays.load_states({})
            delays.walk()
            starts |= delays.states
        # With a single segment no scan has run, so the states start from their initial values.
        alone = k.eq(frame[STOP] - frame[START], window.stop - window.start)
        for past, ref in parts.starts.items() if parts else ():
            if past in sweep.states and past not in begins:
                initial = writer.place(sweep.states[past].initial, window.start)
                starts[past] = initial.otherwise(alone, writer.place(ref, window.start))
        writer.load_states(starts)
        writer.walk()
        return writer

    def _round(self, sweep: Sweep, parts: Split, each: Round) -> tuple[str, str]:
        """Writes the two kernels that find where each segment starts, and gives their names."""
        with self._task("summary", sweep) as (frame, row, task):
            self._segment(frame, each.summary, parts, row, task, dict(each.begins)).store_states()
        with self._task("scan", sweep) as (frame, row, task):
            k, frame.segment = frame.k, None
            segments, zero = frame.segments(), k.integer(0)
            totals = list(zip(each.alarms, each.starts.values(), strict=True))
            scan = replace(each.scan, totals=totals)
            writer = writer_for(frame, scan, Window(zero, segments, zero), row, task, MAX_DEPTH)
            writer.load_states({})
            writer.walk()
            with k.when(self._alarmed(writer)):
                writer = writer_for(frame, each.walk, frame.window(zero), row, task, WALK_DEPTH)
                writer.load_states({})
                with k.loop(0, segments) as i:
                    segment = segments - 1 - i if self.plan.backwards else i
                    for past, ref in each.starts.items():
                        copy(writer.states[past], writer.place(ref, segment))
                    writer.window = frame.window(segment)
                    writer.walk()
        return self.kernels[-2].name, self.kernels[-1].name

    def _alarmed(self, scan: WarpSweep) -> Reg:
        """Whether any of the scan's totals is not 0, anywhere in the task."""
        alarms = [value for value, _ in scan.sweep.totals]
        result = scan.tile.array(())
        total = reduce(m.add, [m.sum(alarm, over=alarm.axes) for alarm in alarms])
        write_step(scan.tile, dict(zip(alarms, scan.totals, strict=True)), [Write(total, result)])
        return scan.k.ne(result.load({}), 0.0)

    @contextmanager
    def _task(
        self, label: str, sweep: Sweep, once: bool = False
    ) -> Iterator[tuple[WarpFrame, Reg, Reg]]:
        """Starts a kernel. Gives its frame, the warp's row, and the warp's task within that row."""
        frame = self._kernel(label, self._lanes(sweep))
        tasks = count_tasks(sweep)
        row = frame.warp // tasks
        with frame.k.when(frame.k.lt(row, 1 if once else frame[BATCH])):
            yield frame, row, frame.warp % tasks

    def _lanes(self, sweep: Sweep) -> int:
        """A thread takes two adjacent coordinates only if no pair can be misaligned."""
        if sweep.spread and sweep.lane:
            return sweep.blocks[sweep.lane]
        lanes = self.plan.hardware.lanes
        if lanes == WARP or not sweep.lane or sweep.lane.size % 2:
            return WARP
        refs = [*sweep.loads.values(), *(ref for _, ref in sweep.stores + sweep.totals)]
        refs += filter(None, [state.initial for state in sweep.states.values()])
        refs += filter(None, [sweep.loads[line].initial for line in sweep.lines])
        refs = [ref for ref in refs if ref.stride(sweep.lane) == 1]
        if not all(_in_pairs(ref, sweep.lane) for ref in refs):
            return WARP
        self.paired.update(ref.slot for ref in refs if ref.role in DESCRIBED_BY)
        return lanes


def _in_pairs(ref: Ref, lane: Axis) -> bool:
    """Whether each even coordinate on the lanes lies at an even place in memory."""
    start = ref.offset if ref.role in DESCRIBED_BY else ref.start // BYTES[ref.dtype]
    strides = (ref.stride(axis) for axis in ref.axes if axis != lane)
    return not any(elements % 2 for elements in (start, ref.span, *strides))
