"""Puts one chunk of a call on the current stream: kernels, and PyTorch's products between them."""

import ctypes
from array import array
from collections.abc import Callable, Container, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stqla.codegen.frame import Field
from stqla.schedule.plan import Loop, Product
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, KEPT_PARTS, Role
from stqla.step.value import count
from stqla.targets.binder import DTYPES, Call
from stqla.targets.cuda import frame
from stqla.targets.cuda.driver import Job, Launches, Twinned, launches_of
from stqla.targets.cuda.frame import (
    ALARMS_AT,
    FIELDS_AT,
    HEAP_AT,
    MAX_FIELDS,
    PACKED_AT,
    TABLE_AT,
    WARP,
)
from stqla.targets.cuda.grid import FEW_STEPS, Forced, Grid, Way, choose_grid
from stqla.targets.cuda.merge import Merged
from stqla.targets.cuda.target import CudaSource
from stqla.targets.triton.batched import Invocation, Located
from stqla.targets.triton.runner import Runner
from stqla.targets.triton.work import Stream

ALIGNMENT = 256  # bytes
# The positions of the fields that change from one launch to the next.
START, STOP, SPAN, AHEAD, ALL_ROWS = map(
    frame.HEADER.index, (frame.START, frame.STOP, frame.SPAN, frame.AHEAD, frame.ALL_ROWS)
)


class Workspace(NamedTuple):
    """What follows from a chunk's shape."""

    grids: dict[Launches, Grid]
    starts: dict[Field, int]  # the byte at which each part of the working memory starts
    size: int
    totals: dict[Ref, int]  # the rows that each has
    way: Way | None  # of the linear memories, if they have no choice


def lay_out(
    source: CudaSource, steps: int, batch: int, fields: int, processors: int, forced: Forced
) -> Workspace:
    grids, heap, segments, totals = {}, 0, 0, dict.fromkeys(source.sums, batch)
    for each in launches_of([*source.jobs, *source.after]):
        rows = 1 if each.once else batch
        grids[each] = grid = choose_grid(each, each.steps or steps, rows, processors, forced)
        launched = [each.main, *each.splitting * (grid.segments > 1)]
        warps = grid.blocks * grid.threads // WARP * grid.segments
        heap = max(heap, *(warps * source.heap_bytes[name] for name in launched))
        segments = max(segments, grid.segments if len(launched) > 1 else 0)
        totals |= dict.fromkeys(each.totals, grid.segments * batch)
    rows_of = {
        Role.SCRATCH: steps * batch,
        Role.RING: 2 * batch,
        Role.LINE: batch,
        Role.TOTAL: max(totals.values(), default=0),
        Role.ONCE: 1,
        Role.SEGMENT: segments * batch,
    }
    sizes = {TABLE_AT[role]: source.row_bytes[role] * rows for role, rows in rows_of.items()}
    sizes |= {
        PACKED_AT: source.packed_bytes,
        HEAP_AT: heap,
        FIELDS_AT: 8 * fields,
        ALARMS_AT: 8 * batch,
    }
    way = forced.memories or ("steps" if steps <= FEW_STEPS else None)
    *starts, size = accumulate((n + -n % ALIGNMENT for n in sizes.values()), initial=0)
    return Workspace(grids, dict(zip(sizes, starts, strict=True)), size, totals, way)


class Chunk:
    """`window` counts steps as kernels do, which in reverse is from the end of the tensors."""

    def __init__(
        self, call: Call, space: Workspace, window: range, tensors: list[Tensor], fields: list[int]
    ) -> None:
        self.code, self.space, self.window, self.tensors = call.code, space, window, tensors
        self.call = call
        self.source: CudaSource = call.code.source
        steps, batch, reverse = call.steps, call.batch, call.reverse
        self.batch, self.reverse, self.backwards = batch, reverse, call.signature.backwards
        self.first = steps - window.stop if reverse else window.start  # in the tensors
        self.stream = self.code.device.stream()
        self.work = torch.empty(space.size, dtype=torch.uint8, device=call.device)
        self.kept = tensors[call.signature.kept_slot]

        work, kept = self.work.data_ptr(), self.kept.data_ptr()
        at = {field: work + start for field, start in space.starts.items()}
        saved, scratch = (
            self.source.row_bytes[role] * batch for role in (Role.SAVED, Role.SCRATCH)
        )
        at[TABLE_AT[Role.SAVED]] = kept + (steps - 1) * saved * reverse
        at[TABLE_AT[Role.CHECKPOINT]] = kept + steps * saved
        self.boundaries = call.signature.footprint.extent(KEPT_PARTS[:-1], steps, batch)
        at[TABLE_AT[Role.BOUNDARY]] = kept + self.boundaries
        at[TABLE_AT[Role.SCRATCH]] += (window[-1] if reverse else -window[0]) * scratch
        at |= {frame.STEPS: steps, frame.BATCH: batch, frame.REVERSE: reverse}
        at |= {
            frame.BEGIN: window.start,
            frame.END: window.stop,
            frame.DIRECTION: -1 if reverse else 1,
        }
        self.fields = array("q", [at.get(field, 0) for field in frame.HEADER] + fields)
        self.arguments = ctypes.c_void_p(self.fields.buffer_info()[0])
        for i in range(MAX_FIELDS, len(self.fields), MAX_FIELDS - 2):
            self.store_fields(
                at[FIELDS_AT] + 8 * (i - MAX_FIELDS), self.fields[i:][: MAX_FIELDS - 2]
            )

    @torch.no_grad()
    def run(self, missing: Container[int]) -> None:
        """`missing` holds the ports of the states that start at zero."""
        source = self.source
        for position, job in enumerate(source.jobs):
            if isinstance(job, Launches):
                self.sweep(job)
            elif isinstance(job, Merged):
                self.product(job)
            elif isinstance(job, Twinned):
                self.memory(job, self.code.runners[position], missing)
            else:
                self.loop(job)
        begun = set()
        for rows, total in source.sums.items():
            width = count(rows.axes)
            parts = self.strided(rows, [(self.space.totals[rows], rows.pitch), (width, 1)])
            result = self.strided(total, [(width, 1)])
            if total in begun:
                result += parts.sum(0)
            else:
                torch.sum(parts, 0, out=result)
            begun.add(total)
        for job in source.after:
            self.sweep(job)

    # Kernels

    def launcher(self, function: Any, grid: Grid) -> Callable[..., None]:
        launch, at = self.code.device.launch, ctypes.addressof(self.arguments)
        arguments = function, grid.blocks, grid.segments, grid.threads, self.stream, at
        return lambda *_: launch(*arguments)

    def store_fields(self, address: int, values: Sequence[int]) -> None:
        """A copy from the host could not be replayed by a graph, but a kernel's argument can."""
        fields = (ctypes.c_int64 * MAX_FIELDS)(address, len(values), *values)
        arguments = ctypes.c_void_p(ctypes.addressof(fields))
        function, at = self.code.store_fields, ctypes.addressof(arguments)
        self.code.device.launch(function, 1, 1, 1, self.stream, at)

    def sweep(self, job: Launches) -> None:
        code, fields, grid = self.code, self.fields, self.space.grids[job]
        window = range(job.steps) or self.window
        fields[START], fields[STOP] = window.start, window.stop
        fields[SPAN], fields[AHEAD] = grid.span, grid.ahead
        for summary, scan in job.rounds if grid.segments > 1 else ():
            self.launcher(code.splitting[summary], grid)()
            self.launcher(code.splitting[scan], grid._replace(segments=1))()
        self.launcher(code.functions[job.main], grid)()

    def loop(self, loop: Loop[Job]) -> None:
        """All that can be is prepared first, so that a step costs only its launches."""

        def prepare(job: Job) -> Callable[[int], Any]:
            if isinstance(job, Launches):
                return self.launcher(self.code.functions[job.main], self.space.grids[job])
            assert isinstance(job, Merged)
            p, matrix = job.product, self.factor(job)
            results = self.each_step(p, p.result, p.height)
            operands = self.each_step(p, p.operand, p.width)
            multiply = _MULTIPLIERS[results[0].dim()]
            return lambda i: multiply(results[i], operands[i], matrix, beta=int(p.adds))

        enter, body, leave = ([*map(prepare, part)] for part in (loop.enter, loop.body, loop.leave))
        order = range(len(self.window))[:: -1 if self.backwards else 1]
        for steps, jobs in ((order[:1], enter), (order, body), (order[-1:], leave)):
            for i in steps:
                self.fields[START] = self.window.start + i
                for job in jobs:
                    job(i)

    # Linear memories

    def memory(self, job: Twinned, runner: Runner, missing: Container[int]) -> None:
        """The twin's kernels are always launched, so the host never waits to hear of an alarm."""
        way, steps, work = self.space.way, len(self.window), runner.work
        self.fields[ALL_ROWS] = way == "steps"
        if not self.fields[ALL_ROWS]:
            start = self.space.starts[ALARMS_AT]
            alarms = self.work[start : start + 8 * self.batch].view(torch.int64).zero_()
            given = all(ref.slot not in missing for ref, clock in work.streams if clock == "call")
            places = [self.located(stream, work.now.size) for stream in work.streams]
            runner.run(places, Invocation(steps, self.batch, given, alarms), way)
        for sweep in job.twin:
            self.sweep(sweep)

    def located(self, stream: Stream, period: int) -> Located:
        ref, call = stream.ref, self.call
        size, tick, row = BYTES[ref.dtype], self.batch * ref.pitch, ref.pitch
        if ref.role is Role.STATE:
            tensor = self.tensors[ref.slot]
            row = 0 if call.layout.batch is None else tensor.stride(0)
            return Located(tensor, ref.offset * size, 0, row)
        if ref.role is Role.BOUNDARY:
            tick *= period // call.signature.footprint.boundary
            start = self.boundaries + ref.start + self.window.start // period * tick * size
            return Located(self.kept, start, tick, row)
        memory, start, first = self.kept, ref.start, self.first
        if ref.role is Role.SEQUENCE:
            memory, start = self.tensors[ref.slot], ref.offset * size
            tick, row = call.strides(memory)
        elif ref.role is Role.SCRATCH:
            memory, start, first = self.work, start + self.space.starts[TABLE_AT[ref.role]], 0
        start += (first + (len(self.window) - 1) * self.reverse) * tick * size
        return Located(memory, start, -tick if self.reverse else tick, row)

    # Products

    def product(self, job: Merged) -> None:
        p = job.product
        result, operand = self.rows(p, p.result, p.height), self.rows(p, p.operand, p.width)
        if not job.gradient:
            matrix = self.factor(job, len(self.window))
            _MULTIPLIERS[result.dim()](result, operand, matrix, beta=int(p.adds))
            return
        if p.repeats > 1:  # A library sums over one dimension, and a copy is cheap beside that.
            result, operand = (x.movedim(0, -3).flatten(-3, -2) for x in (result, operand))
        _MULTIPLIERS[result.dim()](self.matrix(job), result.mT, operand, beta=int(p.adds))

    def matrix(self, job: Merged) -> Tensor:
        p = job.product
        rows, columns = (p.width, p.height) if p.transposed else (p.height, p.width)
        if job.packed is None:
            stride, pitch, _ = p.matrix.strides
            blocks = [(p.blocks, stride)] * (p.blocks > 1)
            return self.strided(p.matrix, [*blocks, (rows, pitch), (columns, 1)])
        start = self.space.starts[PACKED_AT] + job.packed * BYTES[p.matrix.dtype]
        return _view(self.work, p.matrix, start, [(rows, columns), (columns, 1)])

    def factor(self, job: Merged, steps: int = 1) -> Tensor:
        """The matrix, to be applied to `rows` from the right."""
        p = job.product
        matrix = self.matrix(job) if p.transposed else self.matrix(job).mT
        if p.repeats == 1:
            return matrix
        return matrix.expand(min(p.repeats, steps * self.batch), *matrix.shape)

    def rows(self, p: Product, ref: Ref, width: int, steps: int = 0) -> Tensor:
        """A view of a buffer in the chunk: ([steps], [repeats], [blocks], rows, width). The rows
        and the repeats change places if that makes for fewer and larger products."""
        pitch = ref.pitch or ref.span
        rows = self.batch * (1 if steps else len(self.window)), pitch
        *repeats, rows = sorted(
            [(p.repeats, ref.strides[0])] * (p.repeats > 1) + [rows], key=itemgetter(0)
        )
        dimensions = [(steps, self.batch * pitch)] * (steps > 0) + repeats
        dimensions += [(p.blocks, width)] * (p.blocks > 1) + [rows, (width, 1)]
        whole = ref.role in (Role.SEQUENCE, Role.SAVED)  # The others hold this chunk alone.
        return self.strided(ref, dimensions, self.first * self.batch * pitch * whole)

    def each_step(self, p: Product, ref: Ref, width: int) -> Sequence[Tensor]:
        if ref.role is Role.RING:
            halves = self.rows(p, ref, width, 2).unbind()
            return [halves[(step + ref.ahead) % 2] for step in self.window]
        return self.rows(p, ref, width, len(self.window)).unbind()[:: -1 if self.reverse else 1]

    def strided(self, ref: Ref, dimensions: list[tuple[int, int]], skipped: int = 0) -> Tensor:
        """A view with these sizes and strides, from that many elements past a place."""
        if ref.role in (Role.SEQUENCE, Role.WEIGHT):
            memory, start = self.tensors[ref.slot], 0
        elif ref.role is Role.SAVED:
            memory, start = self.kept, ref.slot
        else:
            memory, start = self.work, self.space.starts[TABLE_AT[ref.role]] + ref.slot
        return _view(memory, ref, start + (ref.offset + skipped) * BYTES[ref.dtype], dimensions)


def _view(memory: Tensor, like: Ref, start: int, dimensions: list[tuple[int, int]]) -> Tensor:
    """`start` is in bytes."""
    memory, (shape, strides) = memory.view(DTYPES[like.dtype]), zip(*dimensions, strict=True)
    return memory.as_strided(
        shape, strides, int(memory.storage_offset()) + start // memory.itemsize
    )


def _multiply_each(results: Tensor, operands: Tensor, matrices: Tensor, beta: int) -> None:
    for result, operand, matrix in zip(results, operands, matrices, strict=True):
        result.baddbmm_(operand, matrix, beta=beta)


# By the result's dimensions. Autocast leaves operations in place alone, and with beta = 0 they
# ignore what was there.
_MULTIPLIERS: dict[int, Callable] = {2: Tensor.addmm_, 3: Tensor.baddbmm_, 4: _multiply_each}
