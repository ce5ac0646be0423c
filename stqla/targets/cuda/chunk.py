"""Puts one chunk of a call on the current stream: kernels, and PyTorch's products between them.

All that follows from the shapes and strides is worked out once, as a list of actions. Launches that
follow one another are a single action.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from stqla.codegen.frame import Field
from stqla.schedule.plan import Loop, unlooped
from stqla.schedule.signature import Role
from stqla.targets.binder import DTYPES, Call
from stqla.targets.cuda import frame, library
from stqla.targets.cuda.device import Function
from stqla.targets.cuda.driver import Dense, Launches, Twinned, leaves_of
from stqla.targets.cuda.frame import (
    ALARMS_AT,
    FIELDS_AT,
    HEADER,
    MAX_FIELDS,
    SHARED_HEADER,
    TABLE_AT,
)
from stqla.targets.cuda.grid import Forced, Grid, LoopWay
from stqla.targets.cuda.library import Action
from stqla.targets.cuda.merge import Merged
from stqla.targets.cuda.script import STEP, Argument, Launch, Script, bases_of, within
from stqla.targets.cuda.views import View, Views
from stqla.targets.cuda.workspace import lay_out
from stqla.targets.triton.batched import Invocation
from stqla.targets.triton.runner import Runner

Parts = Iterator[Launch | Action]


class Chunk:
    """It serves all tensors with the strides of these. `missing` holds the ports of the states
    that start at zero."""

    def __init__(
        self,
        call: Call,
        window: range,
        tensors: list[Tensor],
        missing: Collection[int],
        forced: Forced,
    ) -> None:
        self.call, self.code, self.window, self.missing = call, call.code, window, missing
        source, self.device = call.code.source, call.code.device
        self.ports: list[Argument] = [
            *(within(slot, call.first_byte(slot, tensor)) for slot, tensor in enumerate(tensors)),
            *call.descriptions(tensors, missing),
        ]
        sizes = len(window), call.batch, len(self.ports), self.device.processors
        self.space = lay_out(source, *sizes, forced)
        self.views = Views(call, self.space, window)
        self.header = self._header()
        self._shared_fields = [*(self.header[field] for field in SHARED_HEADER), *self.ports]
        self.is_step = call.steps == 1 and not call.signature.backwards  # It packs no weights.
        self.actions = self._joined(self._parts(tensors, forced))
        # Most views of the working memory then need no change of dtype.
        kinds = (
            DTYPES[j.product.matrix.dtype] for j in leaves_of(source.jobs) if isinstance(j, Merged)
        )
        self.dtype = next(kinds, torch.uint8)
        self.length = self.space.size // self.dtype.itemsize

    def run(self, tensors: list[Tensor]) -> None:
        work = torch.empty(self.length, dtype=self.dtype, device=self.call.device)
        memories, bases = [*tensors, work], bases_of(*self.call.starts(tensors), work.data_ptr())
        for action in self.actions:
            action(memories, bases)

    def _joined(self, parts: Iterable[Launch | Action]) -> list[Action]:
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
            if isinstance(job, Twinned):
                yield from self._memory(job, self.code.runners[position], tensors)
            elif isinstance(job, Dense):
                yield from self._dense(job, self.code.loops.get(position), forced.loops)
            else:
                yield from self._job(job)
        begun = set()
        for rows, total in source.sums.items():
            yield library.add_up(rows, total, total in begun, self.views)
            begun.add(total)
        for job in source.after:
            yield from self._sweep(job)

    def _job(self, job: Launches | Merged) -> Parts:
        if isinstance(job, Launches):
            yield from () if job.packs and self.is_step else self._sweep(job)
        elif self.is_step:
            yield from library.in_place(job, self.views)
        else:
            yield library.product(job, self.views)

    # Kernels

    def _header(self) -> dict[Field, Argument]:
        call, window, views = self.call, self.window, self.views
        steps, batch, reverse = call.steps, call.batch, call.reverse
        saved, scratch = (self.code.source.row_bytes[r] * batch for r in (Role.SAVED, Role.SCRATCH))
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
            frame.ALL_ROWS: self.space.way == "steps",
        }

    def _launch(self, function: Function, grid: Grid, start: Argument, stop: int) -> Launch:
        fields = [start, stop, grid.span, grid.ahead, *self._shared_fields][:MAX_FIELDS]
        return Launch(function._replace(threads=grid.threads), (grid.blocks, grid.segments), fields)

    def _store_fields(self) -> Parts:
        """A copy from the host could not be replayed by a graph, but a kernel's argument can."""
        further, at_once = self.ports[MAX_FIELDS - len(HEADER) :], MAX_FIELDS - 2
        for i in range(0, len(further), at_once):
            address = within(self.views.work, self.space.starts[FIELDS_AT] + 8 * i)
            fields = further[i : i + at_once]
            yield Launch(self.code.store_fields, (1, 1), [address, len(fields), *fields])

    def _sweep(self, job: Launches) -> Parts:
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

    def _dense(self, job: Dense, runner: Any, way: LoopWay | None) -> Parts:
        """A single step would not repay the time that Triton takes to compile."""
        if not job.code or way == "plain" or not (way or (runner and self.call.steps > 1)):
            yield from self._plain(job)
        elif runner:
            yield runner.action(self, way)
        else:
            raise RuntimeError("a loop was forced onto Triton, which cannot run here")

    def plain(self, job: Dense) -> Action:
        """Runs a loop without Triton."""
        actions = self._joined([*self._store_fields(), *self._plain(job)])
        return lambda memories, bases: [action(memories, bases) for action in actions]

    def _plain(self, job: Dense) -> Parts:
        is_single = len(self.window) == 1
        for each in unlooped([*job.before, *[job.plain] * is_single]):
            yield from self._job(each)
        if not is_single:
            yield from self._loop(job.plain)

    def _loop(self, loop: Loop[Launches | Merged]) -> Parts:
        """Python takes the steps, since the library's products cannot be part of a script."""
        order = self.window[:: -1 if self.call.signature.backwards else 1]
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

    def _memory(self, job: Twinned, runner: Runner, tensors: list[Tensor]) -> Parts:
        """The twin's kernels are always launched, so the host never waits to hear of an alarm."""
        way, work, batch = self.space.way, runner.work, self.call.batch
        given = all(ref.slot not in self.missing for ref, clock in work.streams if clock == "call")
        tracks = [self.views.track(stream, work.now.size, tensors) for stream in work.streams]
        first = self.space.starts[ALARMS_AT] // torch.int64.itemsize
        alarms = View(self.views.work, torch.int64, first, (batch,), (1,))

        def run(memories: list[Tensor], bases: bytes) -> None:
            call = Invocation(len(self.window), batch, given, alarms.of(memories).zero_())
            runner.run([track.of(memories) for track in tracks], call, way)

        if way != "steps":
            yield run
        for sweep in job.twin:
            yield from self._sweep(sweep)
