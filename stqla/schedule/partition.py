"""Splits a program into stages, each of which runs over many steps before the next one starts.

States, products and sums have one home. Any other value is computed again wherever it is needed,
which costs less than a trip through memory.
"""

from collections.abc import Container, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from stqla.graphs import components, fuse, reachable
from stqla.ir.nodes import Axes
from stqla.schedule.plan import Target
from stqla.step.program import Program, Value

Kind = Literal["sweep", "linear", "gradient", "dense"]
FEW = 8  # coordinates that are too few to be worth a vector


def rank_axes(program: Program) -> Axes:
    """The axes in order of their fitness to lie along the lanes of a vector."""
    stored = [v for v in program.values if v.op in ("input", "linear")] + list(program.outputs)
    strided = {axis for value in stored for axis in value.axes[:-1]}
    summed = {axis for value in program.values for axis in value.over}
    looped = {axis for group in program.groups if group[1:] for v in group for axis in v.over}

    def faults(axis: str) -> tuple[int, ...]:
        size = program.m.sizes[axis]
        return size < FEW, axis in strided, axis in looped, axis in summed, -size

    return tuple(sorted((axis for axis in program.m.sizes if "#" not in axis), key=faults))


def lane_of(axes: Container[str], ranking: Axes) -> str | None:
    return next((axis for axis in ranking if axis in axes), None)


@dataclass(frozen=True)
class Stage:
    """A `sweep` has no products, and a `dense` stage is a loop that has some."""

    kind: Kind
    lane: str | None  # the axis along which a sweep is vectorised
    values: list[Value]  # what it computes, in order
    loads: list[Value]  # what it reads from memory
    results: list[Value]  # those of its values that may be stored


@dataclass(eq=False)
class _Unit:
    """Values that cannot be parted: a feedback loop, or a single value."""

    values: list[Value]
    kind: Kind
    lane: str | None
    needs: list[Value] = field(default_factory=list)  # from other units
    states: list[Value] = field(default_factory=list)  # its own, and those that it replays


def partition(
    program: Program, roots: list[Value], ready: Set[Value], ranking: Axes, target: Target
) -> list[Stage]:
    """The stages that compute the roots, given that the `ready` values are in memory."""
    needs = _find_units(program, roots, ready, ranking)

    # Fuse first where the most would otherwise be written out, or replayed twice.
    links = [
        (v, unit, user) for user in needs for v, unit in zip(user.needs, needs[user], strict=True)
    ]
    replayer: dict[Value, _Unit] = {}
    links += [
        (past, replayer.setdefault(past, unit), unit) for unit in needs for past in unit.states
    ]
    links.sort(key=lambda link: (link[1].kind != "dense", -program.m.count(link[0].axes)))
    # One merge can open the way to another, so each is tried twice.
    pairs = [(first, second) for _, first, second in links] * 2

    stages = []
    stored = set(ready)
    wanted = {*roots, *(value for unit in needs for value in unit.needs)}
    for group in fuse(needs, pairs, partial(_can_fuse, target)):
        own = [value for unit in group for value in unit.values]
        cone = sorted(reachable(own, lambda v: () if v in stored else program.sources(v)))
        values = [value for value in cone if value not in stored]
        results = sorted(value for value in own if value in wanted)
        loads = [value for value in cone if value in stored]
        stages.append(Stage(group[0].kind, group[0].lane, values, loads, results))
        stored.update(results)
    return stages


def _find_units(
    program: Program, roots: list[Value], ready: Set[Value], ranking: Axes
) -> dict[_Unit, list[_Unit]]:
    """Each unit, and the units that it needs."""

    def new_unit(values: list[Value]) -> _Unit:
        ops = {value.op for value in values if value not in ready}
        kind: Kind = "gradient" if "gradient" in ops else "linear" if "linear" in ops else "sweep"
        axes = {axis for value in values for axis in value.axes + value.over}
        lane = lane_of(axes, ranking) if kind == "sweep" else None
        units.append(_Unit(sorted(values), "dense" if ops > {"linear"} else kind, lane))
        return units[-1]

    def unit_of(value: Value) -> _Unit:
        if value not in home and value not in kept:
            kept[value] = new_unit([value])
        return home.get(value) or kept[value]

    def is_fixed(value: Value) -> bool:
        own_state = value.op == "past" and value not in program.replayed
        return own_state or value.op in ("linear", "sum", "amax", "total", "gradient")

    def comes_from_elsewhere(value: Value, reader: Value, unit: _Unit) -> bool:
        if value in home or reader.op in ("linear", "gradient"):
            return True
        if unit.kind == "dense":
            return value in program.replayed
        # Work across the lanes would be done one coordinate at a time.
        return program.m.count(value.axes) >= FEW and lane_of(value.axes, ranking) != unit.lane

    units: list[_Unit] = []
    home: dict[Value, _Unit] = {}
    kept: dict[Value, _Unit] = {}  # values with no home, which something needs in memory
    for group in components(roots, lambda v: () if v in ready else program.sources(v)):
        if group[0] not in ready and any(map(is_fixed, group)):
            home.update(dict.fromkeys(group, new_unit(group)))
    for root in roots:
        unit_of(root)

    needs = {}
    for unit in units:  # which grows meanwhile
        seen = set(unit.values)
        cone = [value for value in unit.values if value not in ready]
        for reader in cone:
            for value in program.sources(reader):
                if value in ready or (value in seen and value in unit.values):
                    continue
                if comes_from_elsewhere(value, reader, unit):
                    unit.needs.append(value)
                elif value not in seen:
                    seen.add(value)
                    cone.append(value)
        unit.states = [value for value in cone if value.op == "past"]
        needs[unit] = [unit_of(value) for value in unit.needs]
    return needs


def _can_fuse(target: Target, first: list[_Unit], second: list[_Unit]) -> bool:
    a, b = first[0], second[0]

    def feeds(units: list[_Unit], readers: list[_Unit]) -> bool:
        values = {value for unit in units for value in unit.values}
        return any(not values.isdisjoint(reader.needs) for reader in readers)

    if a.kind == "dense":  # It takes in the plain work that follows it.
        return b.kind == "sweep" and feeds(first, second) and not any(u.states for u in second)
    if (a.kind, a.lane) != (b.kind, b.lane):
        return False
    units = first + second
    if a.kind != "sweep":
        return not feeds(units, units)
    # A sum along the lanes, used at once, keeps all of them in one task. That would leave a
    # recurrence few tasks, so it is allowed only if they would be in one anyway.
    states = [past for unit in units for past in unit.states]
    sums = [unit for unit in units if any(a.lane in value.over for value in unit.values)]
    if not (a.lane and states and feeds(sums, units)) or any(unit.values[1:] for unit in sums):
        return True
    tiles = target.matrix_tiles if any(past.axes[1:] for past in states) else target.tiles
    return states[0].m.sizes[a.lane] <= tiles * target.lanes
