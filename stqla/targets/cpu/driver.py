"""Writes a whole plan as CPU code, so that a call leaves Python once.

Each pass becomes a function. One more walks the chunks and calls them, and the entry point runs
that for each group of rows, on PyTorch's threads.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from stqla.codegen.frame import BATCH, CHUNK, STEPS, Field, Window
from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.codegen.maths import MATHS
from stqla.codegen.sweep import SweepWriter
from stqla.codegen.tiles import Global, count_tasks
from stqla.schedule.plan import Gradients, Loop, Pass, Plan, Products, Ref, Role, Sweep
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.printer import heap_layout
from stqla.targets.cpu.products import ProductWriter
from stqla.targets.cpu.share import CONTEXT, GROUPS, LOOP_WORKERS, WORKERS, Share, field_order

AHEAD = 4  # steps


class Driver:
    """Its entry point, called `name`, takes the address of the call's fields."""

    def __init__(self, plan: Plan, tiles: MatmulTiles, name: str) -> None:
        self.plan, self.name = plan, name
        self.slots = {field: i for i, field in enumerate(field_order(plan))}
        self.products = ProductWriter(tiles)
        self.kernels: list[Kernel] = []
        walk = self._function("walk", self._walk)

        k = self._kernel(name)
        (fields,) = k.declare("fields")
        batch, groups, workers = (self._field(k, fields, f) for f in (BATCH, GROUPS, WORKERS))
        everything: list[Operand] = [fields, 0, 0, batch, 0, 0, 0, workers]
        self._in_parallel(k, self._function("pack", self.products.pack), everything)
        with k.when(k.eq(groups, 1)):
            k.call(walk, *everything, 0)
        with k.when(k.gt(groups, 1)):
            self._parallel_for(k, groups, self._groups(walk), fields)
            self._in_parallel(k, self._function("add", self.products.add_copies), everything)
        self.heap_bytes = max(heap_layout(k)[1] for k in self.kernels)  # for each thread

    def _kernel(self, name: str) -> Kernel:
        self.kernels.append(Kernel(name, self.plan.target.real, self.plan.target.lanes, MATHS))
        return self.kernels[-1]

    def _field(self, k: Kernel, fields: Reg, field: Field) -> Reg:
        return k.load(fields, self.slots[field], "i64")

    def _function(self, label: str, write: Callable[[Share], None]) -> str:
        k = self._kernel(f"{self.name}_{label}{len(self.kernels)}")
        write(Share(k, self.plan, self.slots))
        return k.name

    # Threads

    def _parallel_for(self, k: Kernel, count: Operand, callback: str, argument: Reg) -> None:
        address = k.emit("function", [], "int", False, function=callback)
        k.call("torch_parallel_for", 0, count, 1, address, argument)

    def _groups(self, walk: str) -> str:
        k = self._kernel(f"{self.name}_groups")
        first, last, fields = k.declare("first", "last", "fields")
        batch, groups = (self._field(k, fields, field) for field in (BATCH, GROUPS))
        with k.loop(first, last) as group:
            start, stop = (batch * (group + i) // groups for i in (0, 1))
            k.call(walk, fields, group, start, stop - start, 0, 0, 0, 1, 0)
        return k.name

    def _in_parallel(self, k: Kernel, function: str, context: list[Operand]) -> None:
        """Calls a `Share` function once for each of the workers that its context ends with."""
        callback = self._kernel(f"{function}_workers")
        first, last, address = callback.declare("first", "last", "context")
        with callback.loop(first, last) as worker:
            values = [callback.load(address, i, "i64") for i in range(len(CONTEXT))]
            callback.call(function, *values, worker)

        workers, stored = context[-1], k.array(len(context), "int")
        with k.when(k.eq(workers, 1)):
            k.call(function, *context, 0)
        with k.when(k.gt(workers, 1)):
            for i, value in enumerate(context):
                stored[i] = value
            self._parallel_for(k, workers, callback.name, stored.address())

    # Time

    def _walk(self, share: Share) -> None:
        k, steps, chunk = share.k, share[STEPS], share[CHUNK]
        with self._in_time_order(k, k.integer(0), (steps + chunk - 1) // chunk) as i:
            window = Window(i * chunk, k.min((i + 1) * chunk, steps), i * chunk)
            self._run(share, self.plan.passes, window, share.workers)

    @contextmanager
    def _in_time_order(self, k: Kernel, start: Reg, stop: Reg) -> Iterator[Reg]:
        with k.loop(start, stop) as i:
            yield start + stop - 1 - i if self.plan.backwards else i

    def _run(self, share: Share, passes: list, window: Window, workers: Reg) -> None:
        for each in passes:
            if isinstance(each, Loop):
                self._loop(share, each, window)
            else:
                self._in_parallel(share.k, self._pass(each), share.context_for(window, workers))

    def _loop(self, share: Share, loop: Loop, window: Window) -> None:
        k, last = share.k, share[STEPS] - 1
        opening, closing = (last, 0) if self.plan.backwards else (0, last)
        workers = k.min(share.workers, share[LOOP_WORKERS])
        with self._in_time_order(k, window.start, window.stop) as t:
            step = Window(t, t + 1, window.origin)
            with k.when(k.eq(t, opening)):
                self._run(share, loop.enter, step, k.integer(1))
            self._run(share, loop.body, step, workers)
            with k.when(k.eq(t, closing)):
                self._run(share, loop.leave, step, k.integer(1))

    def _pass(self, each: Pass) -> str:
        def write(share: Share) -> None:
            match each:
                case Sweep():
                    tasks = count_tasks(each, self.plan.sizes)
                    with share.k.loop(*share.part(share.rows * tasks)) as task:
                        _Prefetching(share, each, share.window, task // tasks, task % tasks).write()
                case Products():
                    self.products.products(share, each)
                case Gradients():
                    self.products.gradients(share, each)

        return self._function(type(each).__name__.lower(), write)


class _Prefetching(SweepWriter):
    """A task's steps lie far apart in memory, where the processor does not look ahead."""

    def place(self, ref: Ref | None, step: Reg) -> Global:
        place = super().place(ref, step)
        if place.ref.role not in (Role.SEQUENCE, Role.SAVED):
            return place
        ahead = -AHEAD if self.frame.plan.backwards else AHEAD
        return replace(place, soon=super().place(ref, step + ahead).address)
