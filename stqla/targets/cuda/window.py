"""Puts one window of a call on the current stream: kernels, and PyTorch's products between them.

All that follows from the shapes and strides is worked out once, as a list of actions. Launches that
follow one another become a single action, which native code carries out.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from stqla.codegen.frame import Field
from stqla.schedule.plan import Loop, unlooped
from stqla.schedule.signature import BYTES, Role
from stqla.targets.binder import DTYPES, Call
from stqla.targets.cuda import frame, library
from stqla.targets.cuda.device import Function
from stqla.targets.cuda.frame import (
    ALARMS_AT,
    FIELDS_AT,
    HEADER,
    MAX_FIELDS,
    SHARED_HEADER,
    TABLE_AT,
)
from stqla.targets.cuda.grid import Forced, Grid, LoopRoute
from stqla.targets.cuda.jobs import LoopJob, MemoryJob, SweepJob
from stqla.targets.cuda.library import Action
from stqla.targets.cuda.merge import Merged
from stqla.targets.cuda.script import STEP, Argument, Launch, Script, bases_of, within
from stqla.targets.cuda.views import View, Views
from stqla.targets.cuda.workspace import lay_out
from stqla.targets.triton.batched import Invocation
from stqla.targets.triton.runner import MemoryRunner

FEW_STEPS = 16  # A linear memory takes this many steps in less time than its chunks' launches.

Parts = Iterator[Launch | Action]


class BoundWindow:
    """A window of steps, bound to the strides of some tensors. It serves all tensors with those
    strides. `missing` holds the ports of the states that start at zero."""

    def __init__(
        self,
        call: Call,
        window: range,
        tensors: list[Tensor],
        missing: Collection[int],
        forced: Forced,
    ) -> None:
        self.call, self.code, self.window, self.missing = call, call.code, window, missing
        self.order = window[:: -1 if call.signature.backwards else 1]  # in which the steps run
        source, self.device = call.code.source, call.code.device
        self.ports: list[Argument] = [
            *(within(slot, call.first_byte(slot, tensor)) for slot, tensor in enumerate(tensors)),
            *call.descriptions(tensors, missing),
        ]
        sizes = len(window), call.batch, len(self.ports), self.device.processors
        self.space = lay_out(source, *sizes, forced)
        self.views = Views(call, self.space, window)
        self.memory_route = forced.memories or ("steps" if len(window) <= FEW_STEPS else None)
        self.header = self._header()
        self._shared_fields = [*(self.header[field] for field in SHARED_HEADER), *self.ports]
        # Packing the weights would take longer than the products of a single forward step.
        self.packs = call.steps > 1 or call.signature.backwards
        self.actions = self._joined(self._parts(tensors, forced))
        # The working memory has the dtype of the products, so that their views need no other.
        self.dtype = next((DTYPES[j.product.matrix.dtype] for j in source.products), torch.uint8)
        self.length = self.space.size // self.dtype.itemsize

    def run(self, tensors: list[Tensor]) -> None:
        work = torch.empty(self.length, dtype=self.dtype, device=self.call.device)
        memories, bases = [*tensors, work], bases_of(*self.call.starts(tensors), work.data_ptr())
        for action in self.actions:
            action(memories, bases)

    def _joined(self, parts: Iterable[Launch | Action]) -> list[Action]:
        """Makes one script of each run of launches."""
        actions: list[Any] = []
        for are_launches, group in groupby(parts, lambda part: isinstance(part, Launch)):
            run = [*group]
            actions += [self._scripted(run)] if are_launches else run
        return actions

    def _scripted(self, launches: list[Any]) -> Action:
        script = Script(self.device, launches)
        return lambda memories, bases: script(bases)

    def _parts(self, tensors: list[Tensor], forced: Forced) -> Parts:
        source = self.code.source
        yield from self._store_fields()
        for position, job in enumerate(source.jobs):
            if isinstance(job, MemoryJob):
                yield from self._memory(job, self.code.memory_runners[position], tensors)
            elif isinstance(job, LoopJob):
                yield from self._dense(job, self.code.loop_runners.get(position), forced.loops)
            else:
                yield from self._job(job)
        begun = set()
        for rows, total in source.sums.items():
            yield library.add_up(rows, total, total in begun, self.views)
            begun.add(total)
        for job in source.after:
            yield from self._sweep(job)

    def _job(self, job: SweepJob | Merged) -> Parts:
        if isinstance(job, SweepJob):
            if self.packs or not job.packs:
                yield from self._sweep(job)
        elif self.packs:
            yield library.product(job, self.views)
        else:
            yield from library.in_place(job, self.views)

    # Kernels

    def _header(self) -> dict[Field, Argument]:
        call, window, views = self.call, self.window, self.views
        steps, batch, reverse = call.steps, call.batch, call.reverse
        saved, scratch = (self.code.source.row_bytes[r] * batch for r in (Role.SAVED, Role.SCRATCH))
        # Kernels find a table from where its step 0 would lie, which in reverse is at its end.
        starts = dict(self.space.starts)
        starts[TABLE_AT[Role.SCRATCH]] += (window[-1] if reverse else -window[0]) * scratch
        return {
            **{field: within(views.work, start) for field, start in starts.items()},
            TABLE_AT[Role.SAVED]: within(views.kept, (steps - 1) * saved * reverse),
            TABLE_AT[Role.CHECKPOINT]: within(views.kept, steps * saved),
            TABLE_AT[Role.BOUNDARY]: within(views.kept, views.boundaries),
            frame.STEPS: steps,
            frame.BATCH: batch,
            frame.REVERSE: reverse,
            frame.BEGIN: window.start,
            frame.END: window.stop,
            frame.DIRECTION: -1 if reverse else 1,
            frame.ALL_ROWS: self.memory_route == "steps",
        }

    def _launch(self, function: Function, grid: Grid, start: Argument, stop: int) -> Launch:
        fields = [start, stop, grid.span, grid.ahead, *self._shared_fields][:MAX_FIELDS]
        return Launch(function._replace(threads=grid.threads), (grid.blocks, grid.segments), fields)

    def _store_fields(self) -> Parts:
        """Writes to memory the fields that do not fit in a kernel's argument. A kernel does that,
        since a graph could not replay a copy from the host."""
        further, at_once = self.ports[MAX_FIELDS - len(HEADER) :], MAX_FIELDS - 2
        for i in range(0, len(further), at_once):
            address = within(self.views.work, self.space.starts[FIELDS_AT] + BYTES["i64"] * i)
            fields = further[i : i + at_once]
            yield Launch(self.code.store_fields, (1, 1), [address, len(fields), *fields])

    def _sweep(self, job: SweepJob) -> Parts:
        code, grid, window = self.code, self.space.grids[job], range(job.steps) or self.window
        ends = window.start, window.stop
        for summary, scan in job.rounds if grid.segments > 1 else ():
            yield self._launch(code.splitting[summary], grid, *ends)
            yield self._launch(code.splitting[scan], grid._replace(segments=1), *ends)
        yield self._launch(code.functions[job.main], grid, *ends)

    def _at_step(self, job: Any, step: Argument) -> Launch:
        function, grid = self.code.functions[job.main], self.space.grids[job]
        return self._launch(function, grid, step, self.window.stop)

    # Dense loops

    def _dense(self, job: LoopJob, runner: Any, route: LoopRoute | None) -> Parts:
        # A single step would not repay the time that Triton takes to compile.
        prefers_triton = runner and self.call.steps > 1
        if not job.code or route == "plain" or not (route or prefers_triton):
            yield from self._plain(job)
        elif runner:
            yield runner.action(self, route)
        else:
            raise RuntimeError("a loop was forced onto Triton, which cannot run here")

    def plain(self, job: LoopJob) -> Action:
        """Runs a loop without Triton."""
        actions = self._joined([*self._store_fields(), *self._plain(job)])
        return lambda memories, bases: [action(memories, bases) for action in actions]

    def _plain(self, job: LoopJob) -> Parts:
        for sweep in job.before:
            yield from self._job(sweep)
        if len(self.window) > 1:
            yield from self._loop(job.plain)
        else:
            for each in unlooped([job.plain]):
                yield from self._job(each)

    def _loop(self, loop: Loop[SweepJob | Merged]) -> Parts:
        """Python takes the steps, since PyTorch's products cannot be part of a script."""
        order = self.order
        body = [
            job if isinstance(job, Merged) else Script(self.device, [self._at_step(job, STEP)])
            for job in loop.body
        ]

        def run(memories: list[Tensor], bases: bytes) -> None:
            def prepared(job: Script | Merged) -> Callable[[int], Any]:
                if isinstance(job, Script):
                    return lambda step: job(bases, range(step, step + 1))
                return library.stepwise(job, self.views, memories)

            jobs = [*map(prepared, body)]
            for step in order:
                for job in jobs:
                    job(step)

        yield from (self._at_step(job, order[0]) for job in loop.enter)
        yield run
        yield from (self._at_step(job, order[-1]) for job in loop.leave)

    # Linear memories

    def _memory(self, job: MemoryJob, runner: MemoryRunner, tensors: list[Tensor]) -> Parts:
        """The twin is always launched, and reads the alarms itself, so the host never waits."""
        route, work, batch = self.memory_route, runner.work, self.call.batch
        given = all(ref.slot not in self.missing for ref, clock in work.streams if clock == "call")
        streams = [self.views.stream(stream, work.now.size, tensors) for stream in work.streams]
        first = self.space.starts[ALARMS_AT] // torch.int64.itemsize
        alarms = View(self.views.work, torch.int64, first, (batch,), (1,))

        def run(memories: list[Tensor], bases: bytes) -> None:
            call = Invocation(len(self.window), batch, given, alarms.of(memories).zero_())
            runner.run([stream.of(memories) for stream in streams], call, route)

        if route != "steps":
            yield run
        for sweep in job.twin:
            yield from self._sweep(sweep)
