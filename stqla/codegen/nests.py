"""Writes one step of a sweep as nests of loops, one nest for each shape of work."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import inf

from stqla.codegen.grouping import NestItem, group_into_nests
from stqla.codegen.kernel import Reg
from stqla.codegen.maths import MATHS
from stqla.codegen.ordered import WALKS
from stqla.codegen.tiles import NEST_OPERATIONS, Local, Place, Point, Tile
from stqla.graphs import postorder
from stqla.step.value import Shape, Value

# What a reduction does, and where it starts. Adding to -0.0 changes nothing, so it compiles away.
REDUCERS = {"sum": ("add", -0.0), "dot": ("add", -0.0), "amax": ("max", -inf)}
# Up to this many vectors are spelled out inside another loop, so that they stay in registers.
UNROLLED_VECTORS = 4


@dataclass(frozen=True, eq=False)
class Write:
    value: Value
    place: Place
    adds: bool = False
    replaces: Value | None = None  # the state that lives there, and has to be read first


Job = Value | Write


def write_step(tile: Tile, places: dict[Value, Place], writes: list[Write]) -> None:
    """Computes what the writes need from the values in `places`, and then does them."""
    cone = postorder([w.value for w in writes], lambda v: () if v in places else _operands(v))
    values = [value for value in cone if value not in places and value.op != "number"]

    everything: list[Job] = [*values, *writes]
    readers: dict[Value | None, list[Job]] = defaultdict(list)
    for job in everything:
        for operand in _operands(job):
            readers[operand].append(job)
    computed, stages = set(values), _stages(tile, everything, readers)
    items: dict[Job, NestItem[Job]] = {}
    for job in everything:
        operands = [operand for operand in _operands(job) if operand in computed]
        sums = [operand for operand in operands if operand.op in REDUCERS]
        needs: list[Job] = [*operands]
        if isinstance(job, Write):
            needs += (reader for reader in readers.get(job.replaces, ()) if reader is not job)
        if isinstance(job, Value) and job.op in WALKS:
            items[job] = NestItem(needs, sums, None, 0)
        else:
            shape = _shape(tile, job)
            items[job] = NestItem(needs, sums, (shape, stages[job]), len(shape))

    places = dict(places)
    for jobs in group_into_nests(items, NEST_OPERATIONS):
        inside, own = set(jobs), [job for job in jobs if isinstance(job, Value)]
        kept = {v: tile.array(v.axes) for v in own if not inside.issuperset(readers[v])}
        with tile.k.piece():
            if own and (walk := WALKS.get(own[0].op)):
                args = [places.get(arg) or _constant(tile, arg) for arg in own[0].args]
                walk(tile, own[0], args, kept[own[0]])
            else:
                its_writes = [job for job in jobs if isinstance(job, Write)]
                _Nest(tile, places, own, kept, its_writes).write(_shape(tile, jobs[0]))
        places |= kept


def _stages(tile: Tile, jobs: list[Job], readers: dict[Value | None, list[Job]]) -> dict[Job, int]:
    """Numbers the jobs, so that an elementary function of another's result goes in a later nest.
    A processor overlaps the turns of a loop only as far as it looks ahead, which is about one such
    function."""
    shapes = {job: _shape(tile, job) for job in jobs}
    functions = {job for job in jobs if isinstance(job, Value) and job.op in MATHS}
    stages: dict[Job, int] = {}
    for job in jobs:
        replaced = job.replaces if isinstance(job, Write) else None
        before = [*_operands(job), *readers.get(replaced, ())]
        earlier = (stages.get(each, 0) for each in before if shapes.get(each) == shapes[job])
        stages[job] = max(earlier, default=0) + (job in functions and tile.is_long(shapes[job]))
    # Other work waits until it is needed, so that less is kept between nests.
    for job in reversed(jobs):
        later = readers[job] if isinstance(job, Value) and job not in functions else []
        if later and all(shapes[reader] == shapes[job] for reader in later):
            stages[job] = min(stages[reader] for reader in later)
        stages[job] = max(stages[job], 1)
    return stages


def _shape(tile: Tile, job: Job) -> Shape:
    """The axes that the job loops over."""
    return tile.local(job.value.axes if isinstance(job, Write) else job.axes + job.over)


def _operands(job: Job) -> tuple[Value, ...]:
    if isinstance(job, Write):
        return (job.value,)
    return job.args[:1] if job.op == "surrogate" else job.args  # Only gradients need the other.


def _constant(tile: Tile, number: Value) -> Local:
    place = tile.array(())
    place.store({}, number.number)
    return place


@dataclass
class _Nest:
    """Loops over some axes, whose innermost body computes the values and does the writes."""

    tile: Tile
    places: dict[Value, Place]
    values: list[Value]
    kept: dict[Value, Local]  # what later nests read
    writes: list[Write]

    def write(self, axes: Shape) -> None:
        tile, lane = self.tile, self.tile.lane
        self.axes = axes
        self.unrolled = (
            len(axes) > 1 and axes[-1] == lane and tile.extent(axes[-1]) <= UNROLLED_VECTORS
        )
        jobs: list[Job] = [*self.values, *self.writes]
        read = dict.fromkeys(operand for job in jobs for operand in _operands(job))
        self.places = {value: self.places[value] for value in read if value in self.places}
        sums = [value for value in self.values if value.over]
        # Each lane has its own running sum, until the last loop over them ends.
        self.lanewise = {v: tile.array((), vector=True) for v in sums if lane in v.over}

        # An array that only ever has constant indices becomes registers.
        along_lanes = (v for v in (*self.places, *sums) if tile.local(v.axes) == (lane,))
        near = list(along_lanes) if self.unrolled else []
        registers = {value: tile.array(value.axes) for value in near}
        self.totals = {value: registers.get(value) or self.kept[value] for value in sums}
        for value, total in self.totals.items():
            for at in self.points(total, value in registers):
                total.store(at, REDUCERS[value.op][1])
        self.move([(self.places[v], registers[v]) for v in near if v in self.places])
        self.places |= {value: registers[value] for value in near if value in self.places}
        self.enter(0, {}, {})
        self.move([(registers[v], self.kept[v]) for v in near if v in self.totals])
        for value in sums:
            tile.complete(value, REDUCERS[value.op][0], self.kept[value])

    def points(self, place: Place, unroll: bool) -> Iterator[Point]:
        if unroll:
            yield from self.tile.along(self.axes[-1], {}, unroll=True)
        else:
            yield from self.tile.every(place.axes)

    def move(self, pairs: list[tuple[Place, Place]]) -> None:
        for source, destination in pairs:
            for at in self.points(source, unroll=True):
                destination.store(at, source.load(at))

    def enter(self, depth: int, at: Point, regs: dict[Value, Reg]) -> None:
        """Writes the loops from the axis at `depth` inwards."""
        tile, k = self.tile, self.tile.k
        # A value is loaded as soon as its coordinates are known.
        regs = regs | {
            value: place.load(at)
            for value, place in self.places.items()
            if value not in regs and at.keys() >= set(tile.local(value.axes))
        }
        if depth == len(self.axes):
            self.compute(at, regs)
            return
        axis = self.axes[depth]
        lanewise = self.lanewise if axis == tile.lane else {}
        for value, running in lanewise.items():
            running.store({}, REDUCERS[value.op][1])
        for inner in tile.along(axis, at, self.unrolled and axis == tile.lane):
            self.enter(depth + 1, inner, regs)
        for value, running in lanewise.items():
            op, total = REDUCERS[value.op][0], self.totals[value]
            result = k.reduce(op, running.load({}))
            whole = tile.local(value.over) == (axis,)
            total.store(at, result if whole else k.apply(op, total.load(at), result))

    def compute(self, at: Point, regs: dict[Value, Reg]) -> None:
        k = self.tile.k

        def read(operands: Iterable[Value]) -> list[Reg]:
            return [k.cast(v.number, "real") if v.op == "number" else regs[v] for v in operands]

        for value in self.values:
            args = read(_operands(value))
            if value.over:
                op, neutral = REDUCERS[value.op]
                total = self.lanewise.get(value) or self.totals[value]
                if value in self.lanewise and (count := self.tile.remaining(at)):
                    term = args[0] * args[1] if value.op == "dot" else args[0]
                    args = [k.where(k.valid(count), term, neutral)]
                elif value.op == "dot":
                    op = "fma"
                total.store(at, k.apply(op, *args, total.load(at)))
                continue
            regs[value] = self.coordinatewise(value, at, args)
            if value in self.kept:
                self.kept[value].store(at, regs[value])
        for write in self.writes:
            (result,) = read([write.value])
            write.place.store(at, write.place.load(at) + result if write.adds else result)

    def coordinatewise(self, value: Value, at: Point, args: list[Reg]) -> Reg:
        tile = self.tile
        if value.op == "index":
            (axis,) = value.axes
            return tile.k.count_from(tile.coordinate(axis, at), vector=axis == tile.lane)
        # Registers hold every value in full precision. A cast takes effect when it is stored.
        if value.op in ("spread", "cast", "surrogate"):
            return args[0]
        return tile.k.apply(value.op, *args)
