"""Writes a whole plan as CPU code, so that a call leaves Python once.

Each pass becomes a function. One more walks the windows of time and calls them, and the entry
point runs that for each group of rows, on PyTorch's threads.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby

from stqla.codegen.frame import BATCH, STEPS, Field, Window
from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.codegen.maths import MATHS
from stqla.codegen.sweep import operations
from stqla.codegen.tiles import count_tasks
from stqla.schedule.fused import Fused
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
from stqla.targets.cpu.across.choice import Across, across_if_faster, row_cost
from stqla.targets.cpu.across.transposes import Transposes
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
    Context,
    Share,
    field_order,
)
from stqla.targets.cpu.sweep import ThreadSweep
from stqla.targets.cpu.threads import fewest_shared_rows, repays_threads

# LLVM's time grows faster than a function's length. So in a plan with more operations than this,
# each nest of loops is a function of its own, at the price of a call.
LARGE = 500
PLAIN = (Sweep, Products, Gradients)  # the passes that become one function each

Writer = Callable[[Share], None]


class ThreadDriver:
    """Its entry point, called `name`, takes the address of the call's fields.

    A linear memory with less than `fewest_keys` is left to its twin. `fused_bytes` goes to
    `with_fused_loops`. `one_row` says that no call will have more, so none go across the lanes.
    """

    def __init__(
        self,
        plan: Plan,
        products: ProductWriter,
        name: str,
        fewest_keys: float,
        fused_bytes: int | None = None,
        one_row: bool = False,
    ) -> None:
        self.plan, self.name, self.fewest_keys = plan, name, fewest_keys
        self.slots = {field: i for i, field in enumerate(field_order(plan.signature))}
        self.products, self.gradients = products, GradientWriter(products.tiles)
        self.transposes = Transposes(name, plan.hardware.real, plan.hardware.lanes)
        self.kernels: list[Kernel] = []
        self.memories: list[ChunkWriter] = []
        sweeps = (each for each in unlooped(in_steps(plan.passes)) if isinstance(each, Sweep))
        self.is_large = sum(map(operations, sweeps)) > LARGE
        # A large plan takes long enough to compile once.
        self.goes_across = not (one_row or self.is_large)
        self.row_cost = row_cost(plan.passes, plan.hardware.lanes)
        self.passes = with_fused_loops(plan, products, fused_bytes)

        walk = self._function("walk", self._walk)
        groups = self._groups(walk)
        self._entry(groups)
        self.kernels += [*self.gradients.narrow.kernels.values(), *self.transposes.kernels.values()]
        # States and their gradients decay. A new thread would keep the mode of the one that starts
        # it, so only the functions that start none may change that.
        decays = any(port.role is Role.STATE for port in plan.signature.ports)
        for kernel in self.kernels:
            kernel.flushes_denormals = decays and kernel.name not in (name, groups, walk)

    # Functions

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
        """As `_function`, for the chunks of a linear memory."""
        name, hardware = f"{self.name}_{label}{len(self.kernels)}", self.plan.hardware
        k = BlockKernel(name, hardware.real, hardware.lanes, host().vector_registers)
        self.kernels.append(k)
        write(Share(k, self.plan, self.slots))
        return name

    def _fetch(self, fields: Reg, *wanted: Field) -> list[Reg]:
        return [fields.m.load(fields, self.slots[field], "i64") for field in wanted]

    # The whole call

    def _entry(self, in_groups: str) -> None:
        plan, k = self.plan, self._kernel(self.name)
        (fields,) = k.declare("fields")
        batch, groups, workers, prepared = self._fetch(fields, BATCH, GROUPS, WORKERS, PREPARED)
        whole = Context(fields, rows=batch, workers=workers)

        def once(sweeps: list[Sweep], rows: Operand) -> None:
            for sweep in sweeps:
                steps = sweep.drains or 1  # A drain has work for each row, as the call has.
                team = workers if sweep.drains or repays_threads(sweep, steps) else 1
                function = self._function("sweep", partial(_sweep, sweep=sweep))
                _run(k, [function], Context(fields, rows=rows, stop=steps, workers=team))

        with k.when(k.eq(prepared, 0)):
            once(plan.before, 1)
            if self.products.packed_bytes:
                _run(k, [self._function("pack", self._pack)], whole)
        with k.when(k.eq(groups, 1)):
            k.call(in_groups, 0, 1, fields)
        with k.when(k.gt(groups, 1)):
            _parallel_for(k, groups, in_groups, fields)
            if self.gradients.copies:
                _run(k, [self._function("add", self.gradients.add_copies)], whole)
        once(plan.drains, batch)
        if plan.sums:
            sums = self._function("sums", partial(self.gradients.add_rows, plan.sums))
            _run(k, [sums], whole._replace(workers=1))
        once(plan.after, 1)

    def _pack(self, share: Share) -> None:
        self.products.pack(share)
        packers: dict[str, Kernel] = {}
        for each in self.passes:
            if isinstance(each, FusedLoop):
                each.pack(share, packers)
        self.kernels += packers.values()

    def _groups(self, walk: str) -> str:
        """A function that takes each of a range of groups through the call, turn by turn."""
        k = self._kernel(f"{self.name}_groups")
        first, last, fields = k.declare("first", "last", "fields")
        batch, groups, workers, most = self._fetch(fields, BATCH, GROUPS, WORKERS, TURN_ROWS)
        team = k.where(k.eq(groups, 1), workers, 1)
        with k.loop(first, last) as group:
            start, stop = (batch * (group + i) // groups for i in (0, 1))
            turns = (stop - start + most - 1) // most
            with k.loop(0, turns) as turn:
                row, end = (start + (stop - start) * (turn + i) // turns for i in (0, 1))
                context = Context(fields, group, turn, row, end - row, workers=team)
                k.call(walk, 0, 1, k.stored(context))
        return k.name

    # A window of time

    def _walk(self, share: Share) -> None:
        with share.in_blocks(share.k.integer(0), share[STEPS], share[CHUNK]) as (start, stop):
            self._in_turn(share, self.passes, Window(start, stop, start), share.workers)

    def _in_turn(
        self,
        share: Share,
        passes: Iterable[Pass | FusedLoop],
        window: Window,
        workers: Operand,
        inner: ProductWriter | None = None,
    ) -> None:
        """Passes within a loop come with the `inner` writer of their products."""
        products = inner or self.products
        for is_plain, run in groupby(passes, lambda each: isinstance(each, PLAIN)):
            if is_plain:
                functions = [self._pass(each, products, not inner) for each in run]
                _run(share.k, functions, share.context.during(window, workers))
                continue
            for each in run:
                match each:
                    case Loop():
                        self._loop(share, each, window, products)
                    case FusedLoop():
                        self._fused(share, each, window)
                    case Chunks():
                        self._chunks(share, each, window)

    @contextmanager
    def _entered(self, share: Share, loops: list[Loop], window: Window) -> Iterator[None]:
        """Enters the loops before the call's first window, and leaves them after its last."""
        k, last = share.k, share[STEPS] - 1
        opening, closing = (last, 0) if self.plan.backwards else (0, last)

        def at(t: Operand, passes: list[Pass]) -> None:
            step = Window(k.integer(t), k.integer(t + 1), window.origin)
            with k.when(k.le(window.start, t), k.lt(t, window.stop)):
                self._in_turn(share, passes, step, 1, self.products)

        at(opening, [each for loop in loops for each in loop.enter])
        yield
        at(closing, [each for loop in loops for each in loop.leave])

    def _loop(self, share: Share, loop: Loop, window: Window, products: ProductWriter) -> None:
        workers = share.k.min(share.workers, share[LOOP_WORKERS])
        with (
            self._entered(share, [loop], window),
            share.in_time_order(window.start, window.stop) as t,
        ):
            for each in loop.body:
                team = share.k.where(share.k.lt(share.rows, fewest_shared_rows(each)), 1, workers)
                self._in_turn(share, [each], Window(t, t + 1, window.origin), team, products)

    def _fused(self, share: Share, loop: FusedLoop, window: Window) -> None:
        k, fused, chosen = share.k, loop.fused, loop.is_chosen(share)

        def write(share: Share) -> None:
            first, last = share.part(share.rows)
            if not loop.unfused and (across := self._across(fused)):
                _, first = self._take_rows(share, across)
            loop.steps(share, first, last)

        with loop.placed(self.products):
            with k.when(chosen), self._entered(share, fused.loops, window):
                context = share.context.during(window, k.min(share.workers, share.rows))
                _run(k, [self._function("fused", write, fused.lanes)], context)
            if loop.unfused:
                with k.when(1 - chosen):
                    self._in_turn(share, fused.passes, window, share.workers, loop.unfused)

    def _chunks(self, share: Share, chunks: Chunks, window: Window) -> None:
        """The twin takes the steps after the last whole chunk, and the rows whose chunks fail.
        Even if it takes every step, it pauses after the whole chunks to leave a checkpoint."""
        k, size = share.k, chunks.chunked.steps.now.size
        writer = ChunkWriter(chunks) if chunks.chunked.key.size >= self.fewest_keys else None

        def whole_chunks(share: Share, window: Window) -> Reg:
            return (window.stop - window.start) // size * size * (1 - share[STEPWISE])

        def by_steps(sweep: Sweep, share: Share) -> None:
            def is_left(row: Reg) -> Reg:
                assert writer
                is_chunked = whole_chunks(share, share.window)
                return share.k.where(is_chunked, writer.failed(share, row), 1)

            _sweep(share, sweep, is_left if writer else None)

        def run(functions: list[str], window: Window) -> None:
            _run(k, functions, share.context.during(window, share.workers))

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

    def _pass(self, each: Pass | FusedLoop, products: ProductWriter, is_outer: bool) -> str:
        def write(share: Share) -> None:
            match each:
                case Sweep() if is_outer and (across := self._across(each)):
                    taken = self._take_rows(share, across)
                    _sweep(share, each, partial(_is_outside, *taken))
                case Sweep():
                    _sweep(share, each)
                case Products():
                    products.products(share, each)
                case Gradients():
                    self.gradients.write(share, each)

        return self._function(type(each).__name__.lower(), write)

    # Rows across the lanes

    def _across(self, work: Sweep | Fused) -> Across | None:
        if not self.goes_across:
            return None
        return across_if_faster(work, self.plan.hardware, self.row_cost)

    def _take_rows(self, share: Share, across: Across) -> tuple[Reg, Reg]:
        """Runs those of the share's rows that go across the lanes, and gives their range."""
        k, (first, last) = share.k, across.rows(share)
        with k.when(k.lt(first, last)):
            k.call(self._function("across", partial(across.write, self.transposes)), *k.parameters)
        return first, last


def _run(k: Kernel, functions: list[str], context: Context) -> None:
    """Calls each function in turn, for all the context's workers."""
    workers, address = k.integer(context.workers), k.stored(context)
    with k.when(k.eq(workers, 1)):
        for function in functions:
            k.call(function, 0, 1, address)
    if workers.known != 1:
        with k.when(k.gt(workers, 1)):
            for function in functions:
                _parallel_for(k, workers, function, address)


def _sweep(share: Share, sweep: Sweep, chosen: Callable[[Reg], Reg] | None = None) -> None:
    """The share's tasks, in all rows or in the chosen ones."""
    k, tasks = share.k, count_tasks(sweep)
    with (
        k.loop(*share.part(share.rows * tasks)) as task,
        k.when(*[chosen(task // tasks)] if chosen else []),
    ):
        ThreadSweep(share, sweep, share.window, task // tasks, task % tasks).write()


def _is_outside(first: Reg, last: Reg, row: Reg) -> Reg:
    k = row.m
    return k.where(k.lt(row, first), 1, k.integer(k.ge(row, last)))


def _parallel_for(k: Kernel, count: Operand, function: str, argument: Reg) -> None:
    address = k.emit("function", [], "int", False, function=function)
    k.call("torch_parallel_for", 0, count, 1, address, argument)
