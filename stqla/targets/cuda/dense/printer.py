"""Prints the jobs of a dense loop, with their tiles in registers wherever they can be.

A job loads and stores as if all went through memory. But a tile that the block has stored or loaded
is *held*, and serves for the next load of the same entries. A store that nothing then loads is left
out. What does pass through memory, from some of the block's threads to others, gets a barrier.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from stqla.codegen.frame import Field
from stqla.graphs import postorder
from stqla.schedule.chunks import PER_STEP
from stqla.schedule.plan import Plan
from stqla.schedule.ref import Ref
from stqla.schedule.signature import Role
from stqla.step.value import Axis, Shape, Value
from stqla.targets.cuda.dense.addresses import Addresses
from stqla.targets.cuda.dense.groups import Access, overlap
from stqla.targets.cuda.dense.jobs import BATCH_AXIS, CUMSUMS, TileJob
from stqla.targets.triton.indexing import Subscript, Tiling, Wanted, padded
from stqla.targets.triton.printer import TYPES, TilePrinter, where

PASSING = (Role.RING, Role.SCRATCH, Role.TOTAL)  # What is stored there may never be read.
SHARED_LOOP = 8  # products, at most, whose sums take one loop over their columns


class TileSize(NamedTuple):
    """The most that a tile has of each axis. None stands for all."""

    rows: int  # of the batch
    lanes: int | None = None
    columns: int | None = None  # of a matrix


class JobTiling(Tiling):
    """The grid counts the `head` and the `part` of the lanes, whichever axes those are in a job."""

    def __init__(self, job: TileJob, head: Axis | None, size: TileSize) -> None:
        most = {matrix.axes[-1]: size.columns for matrix in job.matrices}
        most |= {job.lane: size.lanes} if job.lane else {}
        blocks = {a: min(padded(a.size), n or padded(a.size)) for a, n in most.items()}
        sums = SHARED_LOOP if job.matrices else 1
        super().__init__(job.values, blocks | {BATCH_AXIS: size.rows}, (BATCH_AXIS,), sums)
        self.grid = {head: "head", job.lane: "part"}

    def counter(self, axis: Axis, depth: int = 0) -> str:
        return self.grid.get(axis) or super().counter(axis, depth)

    def counters(self, axes: Iterable[Axis], depth: int = 0) -> tuple[str, ...]:
        return tuple(self.counter(axis, depth) for axis in self.looped(axes))

    def looped(self, axes: Iterable[Axis]) -> Shape:
        return tuple(a for a in self.spanned(axes) if a not in self.grid and self.turns(a) > 1)

    def index(self, axis: Axis, side: int | None, turn: int | None, depth: int = 0) -> Subscript:
        if axis == BATCH_AXIS:  # No mask of its own is needed, since rows never mix.
            return Subscript("rows", 0, 1, self.blocks[axis])
        return super().index(axis, side, turn, depth)

    def whole(self, value: Value, key_turn: int | None = None) -> Wanted:
        return Wanted(value, tuple(self.index(axis, 0, None) for axis in value.axes))


class Tiled(NamedTuple):
    """A tile of a place."""

    access: Access
    wanted: Wanted

    @property
    def identity(self) -> tuple:
        """The same for two tiles that have the same entries, whatever their axes are called."""
        ref, at = self.access.ref, self.wanted.at
        moving = (axis for axis in ref.axes if at[axis].code != "0")
        sides = frozenset((at[axis].laid, axis.size, ref.stride(axis)) for axis in moving)
        return self.access.buffer, ref.offset, sides

    @property
    def lasts(self) -> bool:
        """Whether it is the same tile in every turn of the job's loops."""
        return not any(index.follows for index in self.wanted.indices)


@dataclass
class Traffic:
    """What a first printing of a loop's kernels finds, for the second to use."""

    needed: set[Ref]  # the places that something loads from memory after they were stored
    stored: list[Ref] = field(default_factory=list)  # so far


class LoopPrinter(TilePrinter):
    """The body of a kernel that has set `step`, `rows`, their mask `real`, and `more`, which says
    whether another step follows."""

    tiles: JobTiling

    def __init__(self, plan: Plan, traffic: Traffic) -> None:
        super().__init__(plan.hardware)
        self.traffic = traffic
        self.addresses, self.onward = Addresses(plan.signature), -1 if plan.backwards else 1
        self.held: dict[tuple, tuple[Tiled, str]] = {}
        self.later = 0  # that of the job which is being printed
        self.stores: list[Access] = []  # of the step so far
        # The accesses since the last barrier, by whether they write.
        self.unordered: dict[bool, list[Access]] = defaultdict(list)
        self.ready: dict[tuple, Tiled] = {}  # the loads that no store of the step has to precede

    @contextmanager
    def scope(self, header: str) -> Iterator[None]:
        before = dict(self.held)
        with super().scope(header):
            yield
        self.held = {key: each for key, each in before.items() if self.held.get(key) == each}

    def job(self, job: TileJob, head: Axis | None, size: TileSize) -> None:
        self.tiles, self.later = JobTiling(job, head, size), job.later
        self.sites, self.known = job.loads, {}
        nests = defaultdict(list)
        for value, ref in job.stores:
            nests[self.tiles.looped(value.axes)].append((value, ref))
        for axes, stores in nests.items():
            roots = [value for value, _ in stores]
            self._compute(roots, ())
            with self.loops(axes):
                self._compute(roots, axes)
                for value, ref in stores:
                    wanted = self.tiles.whole(value)
                    self.write(Tiled(Access(ref, job.later), wanted), self.tile(wanted))

    def _compute(self, roots: list[Value], looped: Shape) -> None:
        """Computes all that the roots need and that is fixed once the `looped` axes are."""
        tiles = self.tiles

        def is_fixed(axis: Axis) -> bool:
            single = axis.size == 1 and axis not in tiles.blocks
            return single or axis in (*looped, *tiles.grid, BATCH_AXIS)

        cone = postorder(roots, lambda value: value.args)
        wanted = [tiles.whole(value) for value in cone if all(map(is_fixed, value.axes))]
        self.expect(wanted)
        for each in wanted:
            self.tile(each)

    def _computed(self, wanted: Wanted) -> str:
        if wanted.value.op not in CUMSUMS:
            return super()._computed(wanted)
        (terms,), back = self.tiles.operands(wanted), wanted.value.op != "cumsum"
        tile, (lanes, rows) = f"tl.broadcast_to({self.real(terms)}, {terms.shape})", terms.shape
        tile = where(self._masks(terms), tile, "0.0")
        if rows == 1:  # Triton cannot scan a matrix of one column in every layout.
            return self.let(f"tl.cumsum(tl.reshape({tile}, ({lanes},)), 0, {back})[:, None]")
        return self.let(f"tl.cumsum({tile}, 0, {back})")

    # Memory

    def load(self, site: Ref, wanted: Wanted) -> str:
        step = self._step(self.later)
        if site.role is Role.LENGTHS:
            return self.let(f"(first <= {step}) & ({step} < stop)")
        tiled = Tiled(Access(site, self.later), wanted)
        return self._from_line(tiled) if site.role is Role.LINE else self.read(tiled)

    def begin_step(self, held: dict[Tiled, str]) -> None:
        self.held = {tiled.identity: (tiled, name) for tiled, name in held.items()}
        self.stores, self.ready = [], {}

    def read(self, tiled: Tiled) -> str:
        if tiled.identity not in self.held:
            access, traffic = tiled.access, self.traffic
            if access.ref.role not in PER_STEP or any(
                overlap(access.ref, r) for r in traffic.stored
            ):
                traffic.needed.add(access.ref)
            if tiled.lasts and not access.meets(self.stores):
                self.ready[tiled.identity] = tiled
            self.held[tiled.identity] = tiled, self._load(tiled)
        return self.held[tiled.identity][1]

    def write(self, tiled: Tiled, tile: str, always: bool = False) -> None:
        access, ref = tiled.access, tiled.access.ref
        tile = self.let(f"tl.broadcast_to({tile}, {tiled.wanted.shape}).to(tl.{TYPES[ref.dtype]})")
        self.held = {k: each for k, each in self.held.items() if not access.meets([each[0].access])}
        self.held[tiled.identity] = tiled, tile
        self.stores.append(access)
        self.traffic.stored.append(ref)
        if always or ref.role not in PASSING or any(overlap(ref, r) for r in self.traffic.needed):
            address, masks = self._place(tiled, True)
            if ref.role is Role.LINE:
                taken = self.addresses.taken(self._step(access.later))
                address += f" + {taken} % {ref.length + 1} * {ref.span}"
            self.say(f"tl.store({address}, {tile}, mask={' & '.join(masks)})")

    def barrier(self) -> None:
        self.say("tl.debug_barrier()")
        self.unordered.clear()

    def _load(self, tiled: Tiled, offset: str = "", *conditions: str) -> str:
        ref, (address, masks) = tiled.access.ref, self._place(tiled, False)
        if ref.role is Role.STATE:
            masks.append(f"({self.addresses.field(Field('given', ref.slot))} != 0)")
        return self.masked_load(address + offset, [*masks, *conditions])

    def _from_line(self, tiled: Tiled) -> str:
        """A line first gives up what its initial state holds, and then what the call put in."""
        (line, later), wanted = tiled
        assert line.initial
        taken = self.let(self.addresses.taken(self._step(later)))
        nth = f"({line.length - 1} - {taken})" if self.onward < 0 else taken
        begins = f"({taken} < {line.length})"
        initial = Tiled(Access(line.initial, later), wanted)
        old = self._load(initial, f" + {nth} * {line.initial.span}", begins)
        new = self._load(tiled, f" + ({taken} + 1) % {line.length + 1} * {line.span}", f"~{begins}")
        return self.let(f"tl.where({begins}, {old}, {new})")

    def _place(self, tiled: Tiled, writes: bool) -> tuple[str, list[str]]:
        """The address and the masks of an access. If it depends on an access since the last
        barrier, this first prints another."""
        access, ref = tiled.access, tiled.access.ref
        if access.meets(self.unordered[True] + self.unordered[False] * writes):
            self.barrier()
        self.unordered[writes].append(access)
        masks = self._masks(tiled.wanted) + ["real"] * (not ref.is_fixed)
        masks += ["more"] * bool(access.later and (writes or ref.role in PER_STEP))
        return self.addresses.of(ref, tiled.wanted.at, self._step(access.later)), masks

    def _step(self, later: int) -> str:
        return f"(step + {self.onward})" if later else "step"
