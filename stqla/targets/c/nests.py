"""Groups the work of one stage into nests of loops, and picks the axis along each one's lanes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stqla.codegen.kernel import Operand, Reg
from stqla.codegen.maths import MATHS
from stqla.codegen.tiles import NEST_OPERATIONS, Point
from stqla.fusion import Bits, fuse
from stqla.step.value import Axis, Shape, Value, count
from stqla.step.walks import covered
from stqla.targets.c.memory import CPlace
from stqla.targets.c.passes import root
from stqla.targets.c.printer import CKernel
from stqla.targets.c.text import Identifiers

# What things cost beside an addition, for a build of typical width.
TYPICAL_LANES, FUNCTION_COST, LANE_SUM_COST, TAIL_COST = 8, 12, 6, 2
UNROLLED_AXIS = 64  # A loop over the vectors of so short an axis is spelled out.


@dataclass(frozen=True, eq=False)
class Assignment:
    """Stores a value in a state, an output, or its part of a join."""

    value: Value
    place: Callable[[Shape], CPlace]  # given the order of axes that would suit the loop
    fills: Value | None = None  # the join
    replaces: tuple[Value, ...] = ()  # what may live there, and has to be read first


Products = tuple[Value, ...]  # with one operand, and matrices of one shape
Task = Value | Assignment | Products


class _Traits(NamedTuple):
    axes: frozenset[Axis] | None  # None for a task that has loops of its own
    tasks: int  # as bits
    awaits: int  # the tasks whose nests must have ended
    size: int = 1


def is_nested(task: Task) -> bool:
    if isinstance(task, Value):
        return not task.along and task.op != "input"
    return isinstance(task, Assignment)


def spanned(task: Task) -> Shape:
    assert not isinstance(task, tuple)
    axes = covered(task) if isinstance(task, Value) else task.value.axes
    return tuple(axis for axis in axes if axis.size > 1)


def group(tasks: Sequence[Task], operands: Callable[[Task], Sequence[Value]]) -> list[list[Task]]:
    """Nests, and single tasks of other kinds, in an order that can run."""
    makers: dict[Value | None, list[Task]] = defaultdict(list)
    readers: dict[Value, list[tuple[Task, Value]]] = defaultdict(list)
    for task in tasks:
        made = [task.fills] if isinstance(task, Assignment) else task
        for value in [made] if isinstance(made, Value) else made:
            makers[value].append(task)
        for operand in operands(task):
            readers[root(operand)].append((task, operand))

    bits, needs, traits = Bits[Task](), {}, {}
    for task in tasks:
        # Each task that comes first, and whether both take the same entry at the same time.
        earlier = [
            (maker, maker == operand and not operand.over)
            for operand in operands(task)
            for maker in makers[root(operand)]
        ]
        for old in task.replaces if isinstance(task, Assignment) else ():
            earlier += [(r, read == old and old.op == "past") for r, read in readers[old]]
        needs[task] = [other for other, _ in earlier]
        awaits = bits.of(other for other, in_step in earlier if not in_step)
        axes = frozenset(spanned(task)) if is_nested(task) else None
        traits[task] = _Traits(axes, bits.of([task]), awaits)

    # The widest work is fused first, since it would cost the most to keep between nests.
    pairs = [(need, task) for task in tasks for need in needs[task]]
    pairs.sort(key=lambda pair: -count(traits[pair[0]].axes or ()))
    return [nest for nest, _ in fuse(needs, pairs, traits, _join, lambda each: each.axes)]


def _join(a: _Traits, b: _Traits) -> _Traits | None:
    if a.axes is None or a.axes != b.axes or a.size + b.size > NEST_OPERATIONS:
        return None
    if a.tasks & b.awaits or b.tasks & a.awaits:
        return None
    return _Traits(a.axes, a.tasks | b.tasks, a.awaits | b.awaits, a.size + b.size)


def choose_lane(axes: Shape, values: Sequence[Value], places: Sequence[CPlace]) -> Axis | None:
    """The cheapest, for a nest that computes these values and whose memory is in these places."""
    arithmetic = sum(FUNCTION_COST if value.op in MATHS else 1 for value in values)

    def cost(lane: Axis | None) -> float:
        if lane is None:
            return count(axes) * (arithmetic + len(places))
        strides = [place.strides[lane] for place in places if lane in place.strides]
        moves = sum(1 if stride == 1 else min(lane.size, TYPICAL_LANES) for stride in strides)
        once = LANE_SUM_COST * sum(lane in value.over for value in values)
        once += TAIL_COST * len(strides) * (len(axes) > 1 and lane.size % TYPICAL_LANES > 0)
        vectors = -(-lane.size // TYPICAL_LANES)
        return count(axes) / lane.size * (vectors * (arithmetic + moves) + once)

    return min([*reversed(axes), None], key=cost)


class CTile:
    """Writes loops with one axis along the lanes. It serves `codegen.ordered` as its `Tile`."""

    def __init__(self, k: CKernel, lane: Axis | None) -> None:
        self.k, self.lane = k, lane
        self._indices: dict[Axis, str] = {}
        self._identifiers = Identifiers()

    def every(self, axes: Iterable[Axis], at: Point | None = None) -> Iterator[Point]:
        """Drives a Python loop whose body becomes that of loops over the axes."""
        k, at = self.k, at or {}
        if not (ordered := self.order(axes)):
            yield at
            return
        axis, *inner = ordered
        if axis == self.lane and axis.size <= UNROLLED_AXIS:
            k.write("UNROLL")
        with k.loop(0, axis.size, k.symbol("LANES") if axis == self.lane else 1) as index:
            if index.known is None:
                if axis not in self._indices:
                    self._indices[axis] = self._identifiers.new(f"i {axis.name}")
                index.name = self._indices[axis]
            yield from self.every(inner, at | {axis: index})

    def order(self, axes: Iterable[Axis]) -> Shape:
        return tuple(sorted(axes, key=lambda axis: axis == self.lane))


@dataclass(frozen=True)
class TilePlace:
    """A place as the loops of one tile see it."""

    tile: CTile
    place: CPlace

    @property
    def array(self) -> "TilePlace":
        return self

    @property
    def vector(self) -> bool:
        return self.tile.lane in self.place.strides

    def load(self, at: Point) -> Reg:
        return self.place.load(self.tile.k, self.tile.lane, at)

    def store(self, at: Point, value: Operand) -> None:
        self.place.store(self.tile.k, self.tile.lane, at, value)
