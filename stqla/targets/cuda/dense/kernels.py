"""Writes the Triton kernels of a dense loop: one for all its steps, and those of a single step."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from stqla.codegen.frame import BATCH, Field
from stqla.schedule.chunks import PER_STEP
from stqla.schedule.plan import Loop, Plan, Products, Sweep, unlooped
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.targets.cuda.dense.groups import Access, Group, overlap, stepwise, whole
from stqla.targets.cuda.dense.jobs import TileJob, can_print, jobs_of, refs_of
from stqla.targets.cuda.dense.printer import JobTiling, LoopPrinter, Tiled, TileSize, Traffic
from stqla.targets.cuda.frame import BEGIN, END, START
from stqla.targets.cuda.passes import places_in
from stqla.targets.triton.indexing import LEAST_BLOCK, padded
from stqla.targets.triton.jit import Formal, Setting

T = TypeVar("T")

MOST_ENTRIES = 1 << 31  # of a matrix, since offsets within a tile have 32 bits
# A step of the kernel for all steps is bound by its latency, so a block takes the fewest rows that
# fill a tensor core's tile.
FEWEST_ROWS, MOST_WARPS = 8, 8
MOST_HELD = 227 << 10  # bytes of weights, which is the most shared memory that any block can have
# For the kernels of single steps: small tiles spread a small batch over the device, and large ones
# read less. A turn of a product's loop takes `COLUMN_BYTES` from each row of the matrix.
STEP_TILES = {TileSize(16, 16): 4, TileSize(32, 32): 4, TileSize(64, 32): 8}  # and their warps
COLUMN_BYTES = 128
STAGES = (4, 2, 1)  # as in a `Setting`, from the fastest to the one that needs the least memory
UNMULTIPLIED_LANES, UNMULTIPLIED_WARPS = 512, 4  # of a launch with no product, which takes one row


class LoopKernel(NamedTuple):
    name: str
    text: str
    fields: tuple[Field, ...]  # its arguments
    formals: tuple[Formal, ...]
    rows: int  # of the batch, which each block takes
    blocks: int  # that share those rows
    settings: tuple[Setting, ...]

    def blocks_for(self, batch: int) -> int:
        return -(-batch // self.rows) * self.blocks


Tries = tuple[LoopKernel, ...]
"""Ways to do the same, from the fastest to the one that needs the fewest registers."""


class LoopCode(NamedTuple):
    whole: Tries  # none if no multiprocessor could hold the weights
    held_bytes: int  # of those weights, for each block
    steps: list[Loop[Tries]]  # for each size of tile
    multiplications: int  # for each step and row
    half: bool  # whether the matrices are in half precision
    reads: list[Ref]  # what the loop finds in memory
    writes: list[Ref]  # and what it leaves there

    @property
    def kernels(self) -> list[LoopKernel]:
        return [kernel for tries in (self.whole, *unlooped(self.steps)) for kernel in tries]


def loop_code(plan: Plan, loop: Loop) -> LoopCode | None:
    """None for a loop that tiles do not suit."""
    sweeps = [each for each in unlooped([loop]) if isinstance(each, Sweep)]
    products = [p for each in loop.body if isinstance(each, Products) for p in each.each]
    refs = list(dict.fromkeys(ref for each in unlooped([loop]) for ref in refs_of(each)))
    # The gradient of a maximum compares it with its entries again, which must round as before.
    maxima = [r for v, r in plan.saved.items() if v.op == "amax" and v.args[0].op != "stopgrad"]
    if (
        not products
        or any(ref.dtype == "f64" or ref.span >= MOST_ENTRIES for ref in refs)
        or any(overlap(ref, maximum) for ref in refs for maximum in maxima)
        or not all(map(can_print, sweeps))
    ):
        return None
    jobs, dtype = jobs_of(loop), products[0].matrix.dtype
    writer, launches, group = _LoopWriter(plan, loop), stepwise(jobs), whole(jobs)
    if not launches:
        return None
    held = _held_bytes(group) if group else MOST_HELD + 1
    sizes = {s._replace(columns=COLUMN_BYTES // BYTES[dtype]): n for s, n in STEP_TILES.items()}
    stored = [ref for job in unlooped([jobs]) for _, ref in job.stores]
    return LoopCode(
        writer.whole(jobs, group) if group and held <= MOST_HELD else (),
        held,
        [writer.steps(launches, size, warps) for size, warps in sizes.items()],
        sum(p.repeats * p.blocks * p.height * p.width for p in products),
        BYTES[dtype] == 2,
        [ref for ref in refs if ref.role not in (Role.RING, Role.TOTAL, Role.LINE)],
        [ref for ref in dict.fromkeys(stored) if writer.outlasts(ref)],
    )


def _held_bytes(group: Group) -> int:
    """A block holds the matrices of all heads, unless the grid divides those."""
    matrices = {
        job.loads[matrix]: 1 if matrix.axes[0] == head else matrix.axes[0].size
        for job, head in zip(group.jobs, group.heads, strict=True)
        for matrix in job.matrices
    }
    return sum(
        blocks * padded(ref.axes[1].size) * padded(ref.axes[2].size) * BYTES[ref.dtype]
        for ref, blocks in matrices.items()
    )


class _LoopWriter:
    def __init__(self, plan: Plan, loop: Loop) -> None:
        later = places_in(plan.passes[plan.passes.index(loop) + 1 :])
        self.plan, self.read_later = plan, {ref for ref in later if ref.role is Role.SCRATCH}
        self.traffic = Traffic(set())
        self.ready: dict[str, list[Tiled]] = {}  # for each kernel, the tiles that it can load early
        self.lean = False  # If so, nothing is loaded early, and a step's tiles have half the rows.

    def outlasts(self, ref: Ref) -> bool:
        """Whether anything after the loop reads what the loop stores there."""
        if ref.role is Role.SCRATCH:
            return any(overlap(ref, other) for other in self.read_later)
        return ref.role not in (Role.RING, Role.LINE)

    def _printed(self, write: Callable[[], T]) -> tuple[T, T]:
        """Calls `write` three times. The first printing only shows what must be stored and what
        can be loaded early. The second gives the fast kernels, and the third the lean ones."""
        self.traffic, self.ready, found = Traffic({*self.read_later}), {}, []
        for self.lean in (False, False, True):
            self.traffic.stored.clear()
            found.append(write())
        return found[1], found[2]

    # All steps in one kernel

    def whole(self, loop: Loop[TileJob], group: Group) -> Tries:
        lanes = max(padded(job.lane.size) for job in loop.body if job.lane)
        warps = min(lanes // LEAST_BLOCK, MOST_WARPS)
        settings = tuple(Setting(n, 1) for n in dict.fromkeys([warps, MOST_WARPS]))
        return self._printed(lambda: self._whole(loop, group, settings))

    def _whole(self, loop: Loop[TileJob], group: Group, settings: tuple) -> LoopKernel:
        """States and totals stay in registers, as do the next step's loads while they arrive."""
        size, heads = TileSize(FEWEST_ROWS), iter(group.heads)
        p, blocks = self._begin(group, size)
        begin, end = p.addresses.field(BEGIN), p.addresses.field(END)

        def run(jobs: list[TileJob]) -> None:
            for job in jobs:
                p.job(job, next(heads), size)

        def nth_step(turn: str) -> None:
            step = f"{end} - 1 - {turn}" if self.plan.backwards else f"{begin} + {turn}"
            p.say(f"step = {step}")

        nth_step("0")
        run(loop.enter)
        states = [t for t, _ in p.held.values() if t.access.ref.role in (Role.RING, Role.TOTAL)]
        ready = self.ready.get("whole", [])
        weights = {tiled: p.read(tiled) for tiled in ready if tiled.access.ref.is_fixed}
        streams = [tiled for tiled in ready if tiled.access.ref.role in PER_STEP and not self.lean]
        carried = {tiled: p.let(p.read(tiled)) for tiled in states + streams}
        p.barrier()
        with p.loop("turn", f"{end} - {begin}"):
            nth_step("turn")
            p.say(f"more = turn + 1 < {end} - {begin}")
            p.begin_step(weights | carried)
            coming = [p.read(Tiled(Access(ref, 1), wanted)) for (ref, _), wanted in streams]
            run(loop.body)
            self.ready.setdefault("whole", [*p.ready.values()])
            new = [p.read(_ahead(tiled)) for tiled in states] + coming
            p.barrier()
            if carried:
                p.say(f"{', '.join(carried.values())} = {', '.join(new)}")
        nth_step(f"({end} - {begin} - 1)")
        p.begin_step({_ahead(tiled): carried[tiled] for tiled in states})
        for tiled in states:
            if tiled.access.ref.role is Role.TOTAL:
                p.write(tiled, carried[tiled], always=True)
        run(loop.leave)
        return _kernel("whole", p, size, blocks, settings)

    # Kernels for each step

    def steps(self, launches: Loop[Group], size: TileSize, warps: int) -> Loop[Tries]:
        parts = {"enter": launches.enter, "step": launches.body, "leave": launches.leave}

        def write() -> list[list[LoopKernel]]:
            return [
                [self._step(f"{name}{n}", group, size, warps) for n, group in enumerate(groups)]
                for name, groups in parts.items()
            ]

        both = zip(*self._printed(write), strict=True)
        return Loop(*(list[Tries](zip(*part, strict=True)) for part in both))

    def _step(self, name: str, group: Group, size: TileSize, warps: int) -> LoopKernel:
        settings = tuple(Setting(warps, stages) for stages in STAGES)
        size = size._replace(rows=size.rows // 2) if self.lean else size
        if not group.multiplies:
            size = TileSize(1, UNMULTIPLIED_LANES if group.divides_lanes else None)
            settings = Setting(UNMULTIPLIED_WARPS, 1), Setting(MOST_WARPS, 1)
        p, blocks = self._begin(group, size)
        p.say(f"step = {p.addresses.field(START)}")
        if any(job.later for job in group.jobs):
            limit = p.addresses.field(BEGIN if self.plan.backwards else END)
            p.say(f"more = step > {limit}" if self.plan.backwards else f"more = step + 1 < {limit}")
        for tiled in () if self.lean else self.ready.get(name, ()):  # They arrive meanwhile.
            p.read(tiled)
        for job, head in zip(group.jobs, group.heads, strict=True):
            p.job(job, head, size)
        self.ready.setdefault(name, [*p.ready.values()])
        return _kernel(name, p, size, blocks, settings)

    def _begin(self, group: Group, size: TileSize) -> tuple[LoopPrinter, int]:
        """Starts a kernel. Gives its printer, and the number of blocks that share the same rows."""
        p, job, head = LoopPrinter(self.plan, self.traffic), group.jobs[0], group.heads[0]
        heads = head.size if head else 1
        parts = JobTiling(job, head, size).turns(job.lane) if job.lane else 1
        p.say("block = tl.program_id(0)")
        p.say(f"part, head = block % {parts}, block // {parts} % {heads}")
        start = f"(block // {parts * heads}).to(tl.int64) * {size.rows}"
        p.say(f"rows = {start} + tl.arange(0, {size.rows})[None, :]")
        p.say(f"real = rows < {p.addresses.field(BATCH)}")
        if any(ref.role in (Role.LENGTHS, Role.LINE) for job in group.jobs for ref in job.refs):
            for line in p.addresses.live_steps():
                p.say(line)
        return p, parts * heads


def _ahead(tiled: Tiled) -> Tiled:
    """Where a step leaves what the next one finds there."""
    ref = tiled.access.ref
    return tiled._replace(access=Access(replace(ref, ahead=ref.role is Role.RING)))


def _kernel(name: str, p: LoopPrinter, size: TileSize, blocks: int, settings: tuple) -> LoopKernel:
    parameters = p.addresses.parameters
    fields, formals = zip(*parameters.values(), strict=True)
    return LoopKernel(
        name, p.function(name, parameters), fields, formals, size.rows, blocks, settings
    )
