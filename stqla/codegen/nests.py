"""Writes one step of a sweep as nests of loops, one nest for each shape of work."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import inf

from stqla.codegen.kernel import Reg
from stqla.codegen.tiles import Local, Place, Point, Tile
from stqla.graphs import fuse, reachable
from stqla.ir.nodes import Axes
from stqla.step.program import Value

# What a reduction does, and where it starts. Adding to -0.0 changes nothing, so it compiles away.
REDUCTIONS = {"sum": ("add", -0.0), "amax": ("max", -inf)}
# Up to this many vectors are spelled out inside another loop, so that they stay in registers.
UNROLL = 4


@dataclass(frozen=True, eq=False)
class Write:
    value: Value
    place: Place
    adds: bool = False
    replaces: Value | None = None  # the state that lives there, and has to be read first


Job = Value | Write


def write_step(tile: Tile, places: dict[Value, Place], writes: list[Write]) -> None:
    """Computes what the writes need from the values in `places`, and then does them."""
    roots = [write.value for write in writes]
    cone = reachable(roots, lambda value: () if value in places else value.args)
    values = sorted(value for value in cone if value not in places and value.op != "number")

    everything: list[Job] = [*values, *writes]
    readers: dict[Value, list[Job]] = defaultdict(list)
    for job in everything:
        for operand in _operands(job):
            readers[operand].append(job)
    computed = set(values)
    needs: dict[Job, list[Job]] = {}
    for job in everything:
        needs[job] = [operand for operand in _operands(job) if operand in computed]
        if isinstance(job, Write) and job.replaces:
            needs[job] += [reader for reader in readers[job.replaces] if reader is not job]

    def shape(job: Job) -> Axes:
        return tile.local(job.value.axes if isinstance(job, Write) else job.axes + job.over)

    def can_share(first: list[Job], second: list[Job]) -> bool:
        jobs = {*first, *second}
        sums = (job for job in jobs if isinstance(job, Value) and job.over)
        return shape(first[0]) == shape(second[0]) and all(
            jobs.isdisjoint(readers[s]) for s in sums
        )

    pairs = [(need, job) for job in needs for need in needs[job] if shape(need) == shape(job)]
    places = dict(places)
    for jobs in fuse(needs, sorted(pairs, key=lambda pair: -len(shape(pair[0]))), can_share):
        inside = set(jobs)
        own = [value for value in values if value in inside]
        kept = {v: tile.array(v.axes) for v in own if not inside.issuperset(readers[v])}
        _Nest(tile, places, own, kept, [w for w in writes if w in inside]).write(shape(jobs[0]))
        places |= kept


def _operands(job: Job) -> tuple[Value, ...]:
    return (job.value,) if isinstance(job, Write) else job.args


@dataclass
class _Nest:
    tile: Tile
    places: dict[Value, Place]
    values: list[Value]
    kept: dict[Value, Local]  # what later nests read
    writes: list[Write]

    def write(self, axes: Axes) -> None:
        tile, lane = self.tile, self.tile.lane
        self.axes = axes
        self.unrolled = len(axes) > 1 and axes[-1] == lane and tile.extent(axes[-1]) <= UNROLL
        jobs: list[Job] = [*self.values, *self.writes]
        self.loads = sorted({v for job in jobs for v in _operands(job) if v in self.places})
        sums = [value for value in self.values if value.over]
        # Each lane has its own running sum, until the last loop over them ends.
        self.lanewise = {v: tile.array((), vector=True) for v in sums if lane in v.over}

        # An array that only ever has constant indices becomes registers.
        near = [v for v in self.loads + sums if self.unrolled and tile.local(v.axes) == (lane,)]
        registers = {value: tile.array(value.axes) for value in near}
        self.totals = {value: registers.get(value) or self.kept[value] for value in sums}
        for value, total in self.totals.items():
            for at in self.points(total, value in registers):
                total.store(at, REDUCTIONS[value.op][1])
        self.move([(self.places[v], registers[v]) for v in near if v not in sums])
        self.places = self.places | registers
        self.enter(0, {}, {})
        self.move([(registers[v], self.kept[v]) for v in near if v in sums])

    def points(self, place: Place, unroll: bool) -> Iterator[Point]:
        if unroll:
            yield from self.tile.along(self.axes[-1], {}, unroll=True)
        else:
            with self.tile.every(place.axes) as at:
                yield at

    def move(self, pairs: list[tuple[Place, Place]]) -> None:
        for source, destination in pairs:
            for at in self.points(source, unroll=True):
                destination.store(at, source.load(at))

    def enter(self, depth: int, at: Point, regs: dict[Value, Reg]) -> None:
        tile, k = self.tile, self.tile.k
        # A value is loaded as soon as its coordinates are known.
        regs = regs | {
            value: self.places[value].load(at)
            for value in self.loads
            if value not in regs and at.keys() >= set(tile.local(value.axes))
        }
        if depth == len(self.axes):
            self.compute(at, regs)
            return
        axis = self.axes[depth]
        lanewise = self.lanewise if axis == tile.lane else {}
        for value, running in lanewise.items():
            running.store({}, REDUCTIONS[value.op][1])
        for inner in tile.along(axis, at, self.unrolled and axis == tile.lane):
            self.enter(depth + 1, inner, regs)
        for value, running in lanewise.items():
            op, total = REDUCTIONS[value.op][0], self.totals[value]
            result = k.reduce(op, running.load({}))
            whole = tile.local(value.over) == (axis,)
            total.store(at, result if whole else k.apply(op, total.load(at), result))

    def compute(self, at: Point, regs: dict[Value, Reg]) -> None:
        k = self.tile.k

        def read(operands: Iterable[Value]) -> list[Reg]:
            return [k.cast(v.data, "real") if v.op == "number" else regs[v] for v in operands]

        for value in self.values:
            args = read(value.args)
            if value.over:
                (term,), (op, neutral) = value.args, REDUCTIONS[value.op]
                total = self.lanewise.get(value) or self.totals[value]
                if value in self.lanewise and (count := self.tile.remaining(at)):
                    args = [k.where(k.valid(count), args[0], neutral)]
                elif op == "add" and term.op == "mul" and term in self.values:
                    op, args = "fma", read(term.args)
                total.store(at, k.apply(op, *args, total.load(at)))
                continue
            regs[value] = args[0] if value.op == "spread" else k.apply(value.op, *args)
            if value in self.kept:
                self.kept[value].store(at, regs[value])
        for write in self.writes:
            (result,) = read([write.value])
            write.place.store(at, write.place.load(at) + result if write.adds else result)
