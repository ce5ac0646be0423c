"""Writes one nest of loops, with the cheapest of its axes along the lanes of a vector."""

from collections.abc import Iterator, Sequence

from stqla.codegen.kernel import Reg
from stqla.codegen.maths import MATHS
from stqla.codegen.nests import REDUCERS
from stqla.codegen.tiles import Point
from stqla.step.value import Axis, Shape, Value, count
from stqla.targets.c.placement import CPlacement
from stqla.targets.c.places import CPlace
from stqla.targets.c.printer import CKernel
from stqla.targets.c.tasks import Assignment, Task, nest_axes
from stqla.targets.c.text import WIDEST
from stqla.targets.c.tiles import CTile, TilePlace

# What things cost beside an addition, in a build of typical width.
TYPICAL_LANES, FUNCTION_COST, LANE_SUM_COST, TAIL_COST = 8, 12, 6, 2
MOST_STRIDED = 2  # arrays that a nest may read in strips. More are faster read straight through.


class NestWriter:
    """Its tasks span the same axes, and each comes after those that it reads."""

    def __init__(self, k: CKernel, placement: CPlacement, tasks: Sequence[Task]) -> None:
        self.k, self.placement = k, placement
        self.values = [task for task in tasks if isinstance(task, Value)]
        self.assignments = [task for task in tasks if isinstance(task, Assignment)]
        inside, axes = set(tasks), nest_axes(tasks[0]) or ()
        read = dict.fromkeys(value for task in tasks for value in placement.tasks.operands(task))
        loaded = [value for value in read if value not in inside and value.op != "number"]
        kept = [v for v in self.values if not inside.issuperset(placement.tasks.readers[v])]

        settled = [placement.place(value) for value in loaded if placement.is_settled(value)]
        settled += [CPlace.of("", value.axes) for value in kept if placement.is_settled(value)]
        self.lane = lane = _choose_lane(axes, self.values, settled)
        self.tile = CTile(k, lane)
        self.order = self.tile.order(axes)
        self.places = {
            value: TilePlace(self.tile, placement.place(value, self.order, lane))
            for value in (*loaded, *kept)
        }
        sums = [value for value in self.values if value.over]
        # A sum along the lanes runs in a vector. One along any other axis grows in its place.
        self.lanewise = {value: k.array(1, vector=True) for value in sums if lane in value.over}
        self.growing = [v for v in sums if [axis for axis in axes if axis in v.over] != [lane]]

    def write(self) -> None:
        k, tile, lane = self.k, self.tile, self.lane
        for value in self.growing:
            for at in tile.every(axis for axis in self.order if axis in value.axes):
                self.places[value].store(at, REDUCERS[value.op][1])
        for outer in self._outer_loops():
            for value, running in self.lanewise.items():
                running[0] = REDUCERS[value.op][1]
            for at in tile.every([lane] if lane else [], outer):
                self._body(at)
            for value, running in self.lanewise.items():
                op, place = REDUCERS[value.op][0], self.places[value]
                total = k.reduce(op, running[0])
                if value in self.growing:
                    total = k.apply(op, place.load(outer), total)
                place.store(outer, total)

    def _outer_loops(self) -> Iterator[Point]:
        """Sums along other axes take a strip of the lanes at a time, and so stay in registers."""
        axes = [axis for axis in self.order if axis != self.lane]
        summed = [axis for axis in axes if any(axis in value.over for value in self.growing)]
        wide = [each for each in self.places.values() if len(each.place.strides) == len(self.order)]
        if self.lanewise or not summed or len(wide) > MOST_STRIDED:
            yield from self.tile.every(axes)
            return
        first = axes.index(summed[0])
        for outer in self.tile.every(axes[:first]):
            with self.tile.strips():
                yield from self.tile.every(axes[first:], outer)

    def _body(self, at: Point) -> None:
        """The stores come last, so that the arithmetic before them nests."""
        regs: dict[Value, Reg] = {}

        def read(value: Value) -> Reg:
            if value.op == "number":
                return self.k.cast(value.number, "real")
            if value in self.placement.tasks.recomputed and value not in regs:
                regs[value] = self._compute(value, [*map(read, value.args)], at)
            return regs.get(value) or self.places[value].load(at)

        for value in self.values:
            args = [*map(read, value.args)]
            if running := self.lanewise.get(value):
                running[0] = self._add(value, running[0], args, at)
            elif value.over:
                regs[value] = self._add(value, self.places[value].load(at), args, at)
            else:
                regs[value] = self._compute(value, args, at)
        stores = [(self.places[v], regs[v]) for v in self.values if v in regs and v in self.places]
        for each in self.assignments:
            place = TilePlace(self.tile, self.placement.destination(each, self.order))
            stores.append((place, read(each.value)))
        for place, result in stores:
            place.store(at, result)

    def _compute(self, value: Value, args: list[Reg], at: Point) -> Reg:
        k, name = self.k, self.placement.names.get(value)
        if value.op == "spread":
            return args[0]
        if value.op == "index":
            index = at.get(value.axes[0]) or k.integer(0)
            if self.lane:
                return k.expression("ramp({})", index, vector=True)
            return k.count_from(index)
        result = k.apply(value.op, *args)
        if name and result not in k.names:
            k.names[result] = self.placement.memory.identifiers.new(name)
        return result

    def _add(self, value: Value, total: Reg, args: list[Reg], at: Point) -> Reg:
        """The total with one more term. Lanes beyond the end of their axis add nothing."""
        k, (op, neutral) = self.k, REDUCERS[value.op]
        term = args[0] * args[1] if value.op == "dot" else args[0]
        if self.lane and self.lane.size % WIDEST and value in self.lanewise:
            text = f"only({self.tile.lanes_left(at)}, {{}}, {{}})"
            term = k.expression(text, k.splat(term), k.cast(neutral, "real"), vector=True)
        return k.apply(op, total, term)


def _choose_lane(axes: Shape, values: Sequence[Value], places: Sequence[CPlace]) -> Axis | None:
    """The cheapest, for a nest that computes these values and whose memory is in these places."""
    arithmetic = sum(FUNCTION_COST if value.op in MATHS else 1 for value in values)

    def cost(lane: Axis | None) -> float:
        if lane is None:
            return count(axes) * (arithmetic + len(places))
        strides = [place.strides[lane] for place in places if lane in place.strides]
        # A vector whose lanes lie apart in memory is moved one lane at a time.
        moves = sum(1 if stride == 1 else min(lane.size, TYPICAL_LANES) for stride in strides)
        each_row = -(-lane.size // TYPICAL_LANES) * (arithmetic + moves)
        each_row += LANE_SUM_COST * sum(lane in value.over for value in values)
        if len(axes) > 1 and lane.size % TYPICAL_LANES:
            each_row += TAIL_COST * len(strides)
        return count(axes) / lane.size * each_row

    return min([*reversed(axes), None], key=cost)
