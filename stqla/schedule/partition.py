"""Cuts a program into regions, each of which runs over many steps before the next one starts.

The analysis says which products are learnware, to be run for many steps at once, and which lie
on a loop. States, products and sums have one *home*: the region that computes them. Any other value
is computed again wherever it is needed, which costs less than a trip through memory.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Literal, NamedTuple

from stqla.analysis.classify import Feedback, separate
from stqla.fusion import Bits, fuse
from stqla.graphs import postorder
from stqla.schedule.plan import Hardware
from stqla.step.program import Program
from stqla.step.value import BLOCKS, INDEXING, REDUCTIONS, ROWS, Axis, Shape, Value, count
from stqla.step.walks import FEW_LANES, covered, is_dense, walked

PRODUCTS = ("matmul", "outer_total")
ALIASES = ("slice", "view", "inlet")
HOMED = (*PRODUCTS, "total", "outlet")  # Each is written to one place, by a pass of its own.
# A sweep loads these from memory, except for indexing that lies on its own loop.
WHOLE = (*HOMED, *INDEXING, "inlet")
Kind = Literal["sweep", "matmul", "outer_total", "indexing", "dense", "chunks"]
Sources = Callable[[Value], Sequence[Value]]
LONGEST_RECOMPUTED = 32  # operations in a chain, after which a value gets a home


def rank_axes(program: Program) -> Shape:
    """The axes that may lie along the lanes of a vector, best first."""
    stored = [v for v in program.values if v.op in ("input", "matmul")]
    stored += program.outputs.values()
    stored += (value for value in program.values if value.varies and value.op in ("slice", "view"))
    strided = {axis for value in stored for axis in value.axes[:-1]}
    walking = [v for v in program.values if v.op not in INDEXING] + [*swept(program, 0)]
    walks = {axis for value in walking for axis in walked(value)}
    summed = {axis for value in program.values if value.varies for axis in value.over} | walks
    on_loops = {value for loop in program.separation.loops for value in loop.nodes}
    looped = {axis for value in on_loops for axis in value.over}
    looped.update(axis for value in on_loops.intersection(walking) for axis in walked(value))
    looped_users = Counter(axis for value in on_loops for axis in value.axes)

    def faults(axis: Axis) -> tuple:
        """Worst first: it is short, strided in memory, summed on a loop, or summed elsewhere."""
        outer = axis in strided or axis.name in (BLOCKS, ROWS)
        # If a loop sums along every axis, the one that most of its values have is best.
        users = looped_users[axis] if axis in looped else 0
        return axis.size < FEW_LANES, outer, axis in looped, -users, axis in summed, -axis.size

    values = (*program.inputs, *program.parameters, *program.values)
    axes = sorted(dict.fromkeys(axis for value in values for axis in value.axes), key=faults)
    # Small matrices that are transposed or inverted are best kept in scalar registers throughout.
    fewest = FEW_LANES if any(axis.size < FEW_LANES for axis in walks) else 2
    return tuple(axis for axis in axes if axis.size >= fewest)


def swept(program: Program, scalar_work: int) -> set[Value]:
    """The slices, joins and views that a sweep computes. The others are places in memory."""
    loops = (each.nodes for each in program.separation.loops)
    loops = (loop for loop in loops if not is_dense(loop, scalar_work))
    return {value for loop in loops for value in loop if value.op in INDEXING}


def lane_of(axes: Container[Axis], ranking: Shape) -> Axis | None:
    """The best of these axes to lie along the lanes, if any may."""
    return next((axis for axis in ranking if axis in axes), None)


class Region(NamedTuple):
    """Values that become one pass. A `sweep` has no products. A `dense` region is a loop that has
    some, or that passes through memory. A `chunks` region holds only a loop's outlets and state."""

    kind: Kind
    lane: Axis | None
    values: list[Value]  # what it computes, each after its arguments
    loads: list[Value]  # what it reads from memory
    results: list[Value]  # those of its values that may be stored


@dataclass(eq=False)
class _Unit:
    """Values that cannot be parted: a feedback loop, or a single value."""

    values: list[Value]
    kind: Kind
    lane: Axis | None
    level: int  # of its learnware or firmware
    needs: list[Value] = field(default_factory=list)  # from other units
    states: list[Value] = field(default_factory=list)  # its own, and those that it replays


class _Traits(NamedTuple):
    """What decides whether two groups of units can become one region."""

    kind: Kind
    lane: Axis | None
    stage: int  # for products, the level of their learnware
    # The next four are sets of values, as bits.
    makes: int
    needs: int
    lane_sums: int  # what it makes by summing along the lanes
    wide_sums: int  # the lane sums that lie on no loop, and span other axes too
    looped_sum: bool  # whether a sum along the lanes lies on a loop
    state_rank: int  # the most axes that one of its states has, or -1 if it has none


def partition(
    program: Program,
    roots: list[Value],
    ready: Set[Value],
    parts: Mapping[Value, list[Value]],
    ranking: Shape,
    hardware: Hardware,
) -> list[Region]:
    """The regions that compute the roots, given that the `ready` values are in memory.

    `parts` gives the values that are written into each join. For each result of a chunked loop, it
    gives that loop's inlets and all its results, which makes them one region.
    """

    def sources(value: Value) -> Sequence[Value]:
        return () if value in ready else parts.get(value) or program.sources(value)

    enclosed = {value for value in parts if value.op != "join"}
    needs = _find_units(program, roots, ready, sources, enclosed, ranking, hardware)

    # Two units are linked if one reads the other, or both replay a state. Dense loops are fused
    # first, and then the links through which the most entries pass.
    links = [
        (v, unit, user) for user in needs for v, unit in zip(user.needs, needs[user], strict=True)
    ]
    replayer: dict[Value, _Unit] = {}
    links += [(past, replayer.setdefault(past, u), u) for u in needs for past in u.states]
    links.sort(key=lambda link: (link[1].kind != "dense", -count(link[0].axes)))
    # One merge can open the way to another, so each is tried twice.
    pairs = [(first, second) for _, first, second in links] * 2
    bits = Bits[Value]()
    traits = {unit: _traits(unit, bits) for unit in needs}

    regions = []
    stored = set(ready)
    wanted = {*roots, *(value for unit in needs for value in unit.needs)}
    for group, (kind, lane, *_) in fuse(needs, pairs, traits, partial(_join, hardware), _likeness):
        own = [value for unit in group for value in unit.values]
        if kind == "indexing":
            stored.update(own)
            continue
        if kind == "chunks":
            cone = [*parts[own[0]]]
        else:  # The first walk also follows states to their next values. The second sorts.
            cone = postorder(own, lambda v: () if v in stored else program.sources(v))
            cone = postorder(cone, lambda v: () if v in stored else v.args)
        results = [value for value in own if value in wanted]
        values, loads = [v for v in cone if v not in stored], [v for v in cone if v in stored]
        regions.append(Region(kind, lane, values, loads, results))
        stored.update(results)
    return regions


def _find_units(
    program: Program,
    roots: list[Value],
    ready: Set[Value],
    sources: Sources,
    enclosed: Container[Value],
    ranking: Shape,
    hardware: Hardware,
) -> dict[_Unit, list[_Unit]]:
    """Each unit, and the units that it needs."""
    loops, levels = separate(roots, sources)
    units: list[_Unit] = []
    home: dict[Value, _Unit] = {}
    kept: dict[Value, _Unit] = {}  # values with no home that some unit needs to find in memory

    def new_unit(values: list[Value]) -> _Unit:
        first, level = values[0], levels[values[0]]
        kind: Kind = "sweep"
        if first in enclosed:
            kind = "chunks"
        elif values[1:]:
            kind = "dense" if is_dense(values, hardware.scalar_work) else kind
        elif first not in ready and first.op in PRODUCTS + INDEXING + ALIASES:
            kind = first.op if first.op in PRODUCTS else "indexing"  # type: ignore[assignment]
        axes = {axis for value in values for axis in covered(value)}
        axes.difference_update(*map(walked, values))
        lane = lane_of(axes, ranking) if kind == "sweep" else None
        units.append(_Unit(values, kind, lane, level))
        return units[-1]

    def unit_of(value: Value) -> _Unit:
        if value not in home and value not in kept:
            kept[value] = new_unit([value])
        return home.get(value) or kept[value]

    @cache
    def vector_lane(axes: Shape) -> Axis | None:
        return lane_of(axes, ranking) if count(axes) >= FEW_LANES else None

    def comes_from_elsewhere(value: Value, reader: Value, unit: _Unit) -> bool:
        if value in home or (reader.op in WHOLE and unit.kind != "sweep"):
            return True
        if unit.kind == "dense":
            return value in program.replayed
        # Within this unit, a value with another lane axis would be computed one entry at a time.
        return vector_lane(value.axes) not in (None, unit.lane)

    for values in _homes(program, [v for v in levels if v not in ready], loops):
        home.update(dict.fromkeys(values, new_unit(values)))
    for root in roots:
        unit_of(root)

    needs = {}
    for unit in units:  # The list grows as `unit_of` adds to it.
        own = set(unit.values)
        seen = set(own)
        cone = [value for value in unit.values if value not in ready]
        for reader in cone:
            for value in sources(reader):
                if value in ready or value in own:
                    continue
                if comes_from_elsewhere(value, reader, unit):
                    unit.needs.append(value)
                elif value not in seen:
                    seen.add(value)
                    cone.append(value)
        unit.states = [value for value in cone if value.op == "past"]
        needs[unit] = [unit_of(value) for value in unit.needs]
    return needs


def _homes(
    program: Program, values: list[Value], loops: list[Feedback[Value]]
) -> Iterator[list[Value]]:
    """The loops and single values that are computed once, and not again by each reader."""

    def has_one_home(value: Value) -> bool:
        own_state = value.op == "past" and value not in program.replayed
        return own_state or value.op in WHOLE + REDUCTIONS or bool(walked(value))

    loop_of = {value: loop for loop in loops for value in loop.nodes}
    chain: dict[Value, int] = {}  # the longest chain of operations that recomputes a value
    for value in values:
        loop = loop_of.get(value)
        if loop and value is not loop.nodes[0]:
            continue
        together = loop.nodes[::-1] if loop else [value]
        length = 1 + max((chain.get(arg, 0) for arg in value.args), default=0)
        if any(map(has_one_home, together)) or (length > LONGEST_RECOMPUTED and not loop):
            yield together
        else:
            chain[value] = length


def _traits(unit: _Unit, bits: Bits[Value]) -> _Traits:
    makes, sums = bits.of(unit.values), any(unit.lane in value.over for value in unit.values)
    rank = max((len(past.axes) for past in unit.states), default=-1)
    stage = unit.level if unit.kind == "matmul" else 0
    looped_sum = sums and len(unit.values) > 1
    is_wide = sums and not looped_sum and len(unit.values[0].over) > 1
    sets = makes, bits.of(unit.needs), makes if sums else 0, makes if is_wide else 0
    return _Traits(unit.kind, unit.lane, stage, *sets, looped_sum, rank)


def _likeness(traits: _Traits) -> tuple:
    return traits.kind, traits.lane, traits.stage


def _join(hardware: Hardware, a: _Traits, b: _Traits) -> _Traits | None:
    """The traits of both groups as one region, or None if they must stay apart."""
    both = a._replace(
        makes=a.makes | b.makes,
        needs=a.needs | b.needs,
        lane_sums=a.lane_sums | b.lane_sums,
        wide_sums=a.wide_sums | b.wide_sums,
        looped_sum=a.looped_sum or b.looped_sum,
        state_rank=max(a.state_rank, b.state_rank),
    )
    if a.kind == "dense":  # It takes in the plain work that follows it.
        return both if b.kind == "sweep" and a.makes & b.needs and b.state_rank < 0 else None
    if a.kind in ("indexing", "chunks") or _likeness(a) != _likeness(b):
        return None
    if a.kind != "sweep":
        return None if both.makes & both.needs else both
    # A sweep that reads its own sum along the lanes must keep that whole axis in one task. That
    # would leave a recurrence few tasks, so it is allowed only if the axis fits in one anyway.
    if a.lane and both.state_rank >= 0 and both.lane_sums & both.needs and not both.looped_sum:
        vectors = hardware.matrix_vectors if both.state_rank > 1 else hardware.vectors
        return both if a.lane.size <= vectors * hardware.lanes else None
    # A loop with such a sum can still give each head a task, unless a sum over the heads joins it.
    return None if both.looped_sum and both.wide_sums & both.needs else both
