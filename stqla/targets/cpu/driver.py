"""Writes a whole plan as CPU code, so that a call leaves Python once.

Each pass becomes a function. One more walks the chunks and calls them, and the entry point runs
that for each group of rows, on PyTorch's threads.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

from stqla.codegen.frame import BATCH, STEPS, Window
from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.codegen.maths import MATHS
from stqla.codegen.tiles import count_tasks
from stqla.schedule.plan import Gradients, Loop, Pass, Plan, Products, Sweep, unlooped
from stqla.targets.cpu.microkernel import MatmulTiles
from stqla.targets.cpu.products import ProductWriter
from stqla.targets.cpu.share import CHUNK, GROUPS, LOOP_WORKERS, WORKERS, Share, field_order
from stqla.targets.cpu.sweep import ThreadSweep
from stqla.targets.cpu.threads import repays_threads

# LLVM's time grows faster than a function's length. So in a plan with more operations than this,
# each nest of loops is a function of its own, at the price of a call.
LARGE = 500
ELEMENTARY = 4  # the operations that a function such as `tanh` counts for

Writer = Callable[[Share], None]


class ThreadDriver:
    """Its entry point, called `name`, takes the address of the call's fields."""

    def __init__(self, plan: Plan, tiles: MatmulTiles, name: str) -> None:
        self.plan, self.name = plan, name
        self.slots = {field: i for i, field in enumerate(field_order(plan.signature))}
        self.products = products = ProductWriter(plan, tiles)
        self.kernels: list[Kernel] = []
        sweeps = (each for each in unlooped(plan.passes) if isinstance(each, Sweep))
        self.is_large = sum(map(_operations, sweeps)) > LARGE
        walk = self._function("walk", self._walk)

        k = self._kernel(name)
        (fields,) = k.declare("fields")
        batch, groups, workers = (
            k.load(fields, self.slots[f], "i64") for f in (BATCH, GROUPS, WORKERS)
        )

        def once(sweeps: list[Sweep], rows: Operand) -> None:
            for sweep in sweeps:
                steps = sweep.drains or 1
                team = workers if repays_threads(sweep, steps) else 1
                self._run(k, [self._pass(sweep)], [fields, 0, 0, rows, 0, steps, 0, team])

        whole: list[Operand] = [fields, 0, 0, batch, 0, 0, 0]
        once(plan.before, 1)
        if products.packed:
            self._run(k, [self._function("pack", products.pack)], [*whole, workers])
        context = _stored(k, [*whole, workers])
        with k.when(k.eq(groups, 1)):
            k.call(walk, 0, 1, context)
        with k.when(k.gt(groups, 1)):
            _parallel_for(k, groups, self._groups(walk), fields)
            if products.copies:
                self._run(k, [self._function("add", products.add_copies)], [*whole, workers])
        once(plan.drains, batch)
        if plan.sums:
            self._run(
                k, [self._function("sums", partial(products.add_rows, plan.sums))], [*whole, 1]
            )
        once(plan.after, 1)

    def _kernel(self, name: str) -> Kernel:
        self.kernels.append(Kernel(name, self.plan.hardware.real, self.plan.hardware.lanes, MATHS))
        self.kernels[-1].in_pieces = self.is_large
        return self.kernels[-1]

    def _function(self, label: str, write: Writer) -> str:
        k = self._kernel(f"{self.name}_{label}{len(self.kernels)}")
        write(Share(k, self.plan, self.slots))
        return k.name

    # Threads

    def _groups(self, walk: str) -> str:
        k = self._kernel(f"{self.name}_groups")
        first, last, fields = k.declare("first", "last", "fields")
        batch, groups = (k.load(fields, self.slots[field], "i64") for field in (BATCH, GROUPS))
        with k.loop(first, last) as group:
            start, stop = (batch * (group + i) // groups for i in (0, 1))
            k.call(walk, 0, 1, _stored(k, [fields, group, start, stop - start, 0, 0, 0, 1]))
        return k.name

    def _run(self, k: Kernel, functions: list[str], context: Sequence[Operand]) -> None:
        """Calls each function in turn, for all the workers that the context ends with."""
        workers, address = k.integer(context[-1]), _stored(k, context)
        with k.when(k.eq(workers, 1)):
            for function in functions:
                k.call(function, 0, 1, address)
        if workers.known != 1:
            with k.when(k.gt(workers, 1)):
                for function in functions:
                    _parallel_for(k, workers, function, address)

    # Time

    def _walk(self, share: Share) -> None:
        k, steps, chunk = share.k, share[STEPS], share[CHUNK]
        with self._in_time_order(k, k.integer(0), (steps + chunk - 1) // chunk) as i:
            window = Window(i * chunk, k.min((i + 1) * chunk, steps), i * chunk)
            for looped, passes in groupby(self.plan.passes, lambda each: isinstance(each, Loop)):
                if looped:
                    for loop in passes:
                        self._loop(share, loop, window)
                else:
                    self._passes(share, passes, window, share.workers)

    @contextmanager
    def _in_time_order(self, k: Kernel, start: Reg, stop: Reg) -> Iterator[Reg]:
        with k.loop(start, stop) as i:
            yield start + stop - 1 - i if self.plan.backwards else i

    def _passes(
        self, share: Share, passes: Iterable[Pass], window: Window, workers: Operand
    ) -> None:
        self._run(share.k, list(map(self._pass, passes)), [*share.context[:4], *window, workers])

    def _loop(self, share: Share, loop: Any, window: Window) -> None:
        k, last = share.k, share[STEPS] - 1
        opening, closing = (last, 0) if self.plan.backwards else (0, last)
        workers = k.min(share.workers, share[LOOP_WORKERS])
        with self._in_time_order(k, window.start, window.stop) as t:
            step = Window(t, t + 1, window.origin)
            with k.when(k.eq(t, opening)):
                self._passes(share, loop.enter, step, 1)
            self._passes(share, loop.body, step, workers)
            with k.when(k.eq(t, closing)):
                self._passes(share, loop.leave, step, 1)

    def _pass(self, each: Pass) -> str:
        def write(share: Share) -> None:
            match each:
                case Sweep():
                    tasks = count_tasks(each)
                    with share.k.loop(*share.part(share.rows * tasks)) as task:
                        ThreadSweep(share, each, share.window, task // tasks, task % tasks).write()
                case Products():
                    self.products.products(share, each)
                case Gradients():
                    self.products.gradients(share, each)

        return self._function(type(each).__name__.lower(), write)


def _stored(k: Kernel, values: Sequence[Operand]) -> Reg:
    array = k.array(len(values), "int")
    for i, value in enumerate(values):
        array[i] = value
    return array.address()


def _parallel_for(k: Kernel, count: Operand, function: str, argument: Reg) -> None:
    address = k.emit("function", [], "int", False, function=function)
    k.call("torch_parallel_for", 0, count, 1, address, argument)


def _operations(sweep: Sweep) -> int:
    return sum(ELEMENTARY if value.op in MATHS else 1 for value in sweep.values) + len(sweep.stores)
