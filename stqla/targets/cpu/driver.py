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
from stqla.codegen.sweep import operations
from stqla.codegen.tiles import count_tasks
from stqla.schedule.plan import (
    Chunks,
    Gradients,
    Loop,
    Pass,
    Plan,
    Products,
    Sweep,
    in_steps,
    unlooped,
)
from stqla.schedule.signature import Role
from stqla.targets.cpu.blocks.strided import BlockKernel
from stqla.targets.cpu.blocks.task import ChunkWriter
from stqla.targets.cpu.fused import FusedLoop, with_fused_loops
from stqla.targets.cpu.gradients import GradientWriter
from stqla.targets.cpu.processor import host
from stqla.targets.cpu.products import ProductWriter
from stqla.targets.cpu.share import (
    CHUNK,
    GROUPS,
    LOOP_WORKERS,
    PREPARED,
    STEPWISE,
    TURN_ROWS,
    WORKERS,
    Share,
    field_order,
)
from stqla.targets.cpu.sweep import ThreadSweep
from stqla.targets.cpu.threads import repays_threads

# LLVM's time grows faster than a function's length. So in a plan with more operations than this,
# each nest of loops is a function of its own, at the price of a call.
LARGE = 500

Writer = Callable[[Share], None]


class ThreadDriver:
    """Its entry point, called `name`, takes the address of the call's fields. A linear memory with
    less than `fewest_keys` is left to its twin. `fused_bytes` goes to `with_fused_loops`."""

    def __init__(
        self,
        plan: Plan,
        products: ProductWriter,
        name: str,
        fewest_keys: float,
        fused_bytes: int | None = None,
    ) -> None:
        self.plan, self.name, self.fewest_keys = plan, name, fewest_keys
        self.slots = {field: i for i, field in enumerate(field_order(plan.signature))}
        self.products = products
        self.gradients = gradients = GradientWriter(products.tiles)
        self.kernels: list[Kernel] = []
        self.passes = with_fused_loops(plan, products, fused_bytes)
        self.memories: list[ChunkWriter] = []
        sweeps = (each for each in unlooped(in_steps(plan.passes)) if isinstance(each, Sweep))
        self.is_large = sum(map(operations, sweeps)) > LARGE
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
                self._run(k, [self._pass(sweep)], [fields, 0, 0, 0, rows, 0, steps, 0, team])

        whole: list[Operand] = [fields, 0, 0, 0, batch, 0, 0, 0]
        with k.when(k.eq(k.load(fields, self.slots[PREPARED], "i64"), 0)):
            once(plan.before, 1)
            if products.packed_bytes:
                self._run(k, [self._function("pack", self._pack)], [*whole, workers])
        in_groups = self._groups(walk)
        with k.when(k.eq(groups, 1)):
            k.call(in_groups, 0, 1, fields)
        with k.when(k.gt(groups, 1)):
            _parallel_for(k, groups, in_groups, fields)
            if gradients.copies:
                self._run(k, [self._function("add", gradients.add_copies)], [*whole, workers])
        once(plan.drains, batch)
        if plan.sums:
            self._run(
                k, [self._function("sums", partial(gradients.add_rows, plan.sums))], [*whole, 1]
            )
        once(plan.after, 1)
        self.kernels += gradients.narrow.kernels.values()
        # States and their gradients decay. A new thread would keep the mode of the one that starts
        # it, so only the functions that start none may change that.
        decays = any(port.role is Role.STATE for port in plan.signature.ports)
        for kernel in self.kernels:
            kernel.flushes_denormals = decays and kernel.name not in (name, in_groups, walk)

    def _kernel(self, name: str, lanes: int = 0) -> Kernel:
        """One with its own number of `lanes` is a fused loop, which is never in pieces."""
        hardware = self.plan.hardware
        self.kernels.append(Kernel(name, hardware.real, lanes or hardware.lanes, MATHS))
        self.kernels[-1].in_pieces = self.is_large and not lanes
        return self.kernels[-1]

    def _function(self, label: str, write: Writer, lanes: int = 0) -> str:
        k = self._kernel(f"{self.name}_{label}{len(self.kernels)}", lanes)
        write(Share(k, self.plan, self.slots))
        return k.name

    def _in_blocks(self, label: str, write: Writer) -> str:
        name, hardware = f"{self.name}_{label}{len(self.kernels)}", self.plan.hardware
        self.kernels.append(
            BlockKernel(name, hardware.real, hardware.lanes, host().vector_registers)
        )
        write(Share(self.kernels[-1], self.plan, self.slots))
        return name

    def _pack(self, share: Share) -> None:
        self.products.pack(share)
        packers: dict[str, Kernel] = {}
        for each in self.passes:
            if isinstance(each, FusedLoop):
                each.pack(share, packers)
        self.kernels += packers.values()

    # Threads

    def _groups(self, walk: str) -> str:
        k = self._kernel(f"{self.name}_groups")
        first, last, fields = k.declare("first", "last", "fields")
        batch, groups, workers, most = (
            k.load(fields, self.slots[f], "i64") for f in (BATCH, GROUPS, WORKERS, TURN_ROWS)
        )
        team = k.where(k.eq(groups, 1), workers, 1)
        with k.loop(first, last) as group:
            start, stop = (batch * (group + i) // groups for i in (0, 1))
            turns = (stop - start + most - 1) // most
            with k.loop(0, turns) as turn:
                row, end = (start + (stop - start) * (turn + i) // turns for i in (0, 1))
                k.call(walk, 0, 1, k.stored([fields, group, turn, row, end - row, 0, 0, 0, team]))
        return k.name

    def _run(self, k: Kernel, functions: list[str], context: Sequence[Operand]) -> None:
        """Calls each function in turn, for all the workers that the context ends with."""
        workers, address = k.integer(context[-1]), k.stored(context)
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
        with share.in_time_order(k.integer(0), (steps + chunk - 1) // chunk) as i:
            window = Window(i * chunk, k.min((i + 1) * chunk, steps), i * chunk)
            self._in_turn(share, self.passes, window)

    def _in_turn(self, share: Share, passes: Iterable[Any], window: Window) -> None:
        writers: dict[type, Any] = {Loop: self._loop, FusedLoop: self._fused, Chunks: self._chunks}
        for write, alike in groupby(passes, lambda each: writers.get(type(each))):
            if write:
                for each in alike:
                    write(share, each, window)
            else:
                self._passes(share, alike, window, share.workers)

    def _passes(
        self, share: Share, passes: Iterable[Pass], window: Window, workers: Operand
    ) -> None:
        self._run(share.k, list(map(self._pass, passes)), [*share.whose, *window, workers])

    @contextmanager
    def _entered(self, share: Share, loops: list[Loop], window: Window) -> Iterator[None]:
        """Enters the loops before the call's first window, and leaves them after its last."""
        k, last = share.k, share[STEPS] - 1
        opening, closing = (last, 0) if self.plan.backwards else (0, last)

        def at(t: Any, passes: list[Pass]) -> None:
            with k.when(k.le(window.start, t), k.lt(t, window.stop)):
                self._passes(share, passes, Window(t, t + 1, window.origin), 1)

        at(opening, [each for loop in loops for each in loop.enter])
        yield
        at(closing, [each for loop in loops for each in loop.leave])

    def _loop(self, share: Share, loop: Loop, window: Window) -> None:
        workers = share.k.min(share.workers, share[LOOP_WORKERS])
        with (
            self._entered(share, [loop], window),
            share.in_time_order(window.start, window.stop) as t,
        ):
            self._passes(share, loop.body, Window(t, t + 1, window.origin), workers)

    def _fused(self, share: Share, loop: FusedLoop, window: Window) -> None:
        k, products, fused, chosen = share.k, self.products, loop.fused, loop.is_chosen(share)
        with loop.placed(products):
            with k.when(chosen), self._entered(share, fused.loops, window):
                steps = self._function("fused", loop.steps, fused.lanes)
                self._run(k, [steps], [*share.whose, *window, k.min(share.workers, share.rows)])
            if loop.unfused:
                with k.when(1 - chosen):
                    self.products = loop.unfused
                    self._in_turn(share, fused.passes, window)
                    self.products = products

    def _chunks(self, share: Share, chunks: Any, window: Window) -> None:
        """The twin takes the steps after the last whole chunk, and the rows whose chunks fail.
        Even if it takes all, it stops there, so that backward finds a checkpoint."""
        k, size = share.k, chunks.chunked.steps.now.size
        writer = ChunkWriter(chunks) if chunks.chunked.key.size >= self.fewest_keys else None

        def whole_chunks(share: Share, window: Window) -> Reg:
            return (window.stop - window.start) // size * size * (1 - share[STEPWISE])

        def by_steps(sweep: Sweep, share: Share) -> None:
            def is_left(row: Reg) -> Reg:
                assert writer
                return share.k.where(
                    whole_chunks(share, share.window), writer.failed(share, row), 1
                )

            _sweep(share, sweep, is_left if writer else None)

        def run(functions: list[str], window: Window) -> None:
            self._run(k, functions, [*share.whose, *window, share.workers])

        twin = [self._function("twin", partial(by_steps, sweep)) for sweep in chunks.twin]
        split = window.start + whole_chunks(share, window)
        whole, rest = window._replace(stop=split), window._replace(start=split)
        for part in (rest, whole) if self.plan.backwards else (whole, rest):
            with k.when(k.lt(part.start, part.stop)):
                failures = []
                if writer and part is whole:
                    self.memories.append(writer)
                    run([self._in_blocks("chunks", writer.run)], part)
                    failures = [writer.judge(share)]
                    run([self._in_blocks("commit", writer.commit)], part)
                with k.when(*failures):
                    run(twin, part)

    def _pass(self, each: Pass) -> str:
        def write(share: Share) -> None:
            match each:
                case Sweep():
                    _sweep(share, each)
                case Products():
                    self.products.products(share, each)
                case Gradients():
                    self.gradients.write(share, each)

        return self._function(type(each).__name__.lower(), write)


def _sweep(share: Share, sweep: Sweep, chosen: Callable[[Reg], Reg] | None = None) -> None:
    """The share's tasks, in all rows or in the chosen ones."""
    k, tasks = share.k, count_tasks(sweep)
    with (
        k.loop(*share.part(share.rows * tasks)) as task,
        k.when(*[chosen(task // tasks)] if chosen else []),
    ):
        ThreadSweep(share, sweep, share.window, task // tasks, task % tasks).write()


def _parallel_for(k: Kernel, count: Operand, function: str, argument: Reg) -> None:
    address = k.emit("function", [], "int", False, function=function)
    k.call("torch_parallel_for", 0, count, 1, address, argument)
