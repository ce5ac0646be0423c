"""Tells apart the uses of an axis that have nothing to do with each other.

A *dimension* is an axis of some varying values, which coordinatewise work and states tie together.
A product or a view ends it, and so does a slice or a join along it. So it can be renamed, divided
or cut with no change to the rest. A value that comes from parameters alone can be
reshaped to match at no cost.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from stqla.graphs import leaders
from stqla.step.program import Program
from stqla.step.value import REDUCTIONS, Axis, Part, Shape, Value, m, strides_of, union


class Dimensions:
    """The dimensions of a program, numbered in the order in which it first reaches them."""

    def __init__(self, program: Program) -> None:
        values = [value for value in (*program.inputs, *program.values) if value.varies]
        uses = dict.fromkeys((value, axis) for value in values for axis in _frame(value))
        number = {use: i for i, use in enumerate(uses)}
        ties = [(number[a], number[b]) for value in values for a, b in _ties(program, value)]
        self.of: dict[Value, dict[Axis, int]] = {value: {} for value in values}  # each axis's
        self.axis: dict[int, Axis] = {}
        self.values: dict[int, list[Value]] = defaultdict(list)
        for (value, axis), dimension in zip(uses, leaders(len(uses), ties), strict=True):
            self.of[value][axis], self.axis[dimension] = dimension, axis
            self.values[dimension].append(value)
        # The others that some value has along with each.
        self.beside: dict[int, set[int]] = {dimension: set() for dimension in self.axis}
        for own in self.of.values():
            for dimension in own.values():
                self.beside[dimension].update(d for d in own.values() if d != dimension)

    def along(self, value: Value) -> list[int]:
        """Those that a slice, a join or an ordered primitive works along."""
        whole = value.args[0] if value.op == "slice" else value
        return [self.of[whole][axis] for axis in value.along]


def _frame(value: Value) -> Shape:
    """Its axes, and those that it removes."""
    return value.axes + value.over + (() if value.op == "slice" else value.along)


def _ties(program: Program, value: Value) -> Iterator[tuple[tuple[Value, Axis], ...]]:
    """The pairs of uses that are one dimension."""
    if value.op in ("matmul", "view"):
        return
    for source in program.sources(value):
        axes = source.axes
        if value.op in ("slice", "join"):
            whole = value if value.op == "join" else source
            axes = tuple(axis for axis in whole.axes if axis not in value.along)
        if source.varies:
            yield from (((value, axis), (source, axis)) for axis in axes)


def expanded(axes: Shape, by: Mapping[Axis, Shape]) -> Shape:
    return tuple(new for axis in axes for new in by.get(axis, (axis,)))


def refitted(value: Value, args: Sequence[Value], by: Mapping[Axis, Shape]) -> Value:
    """Coordinatewise, reducing or ordered work, on arguments in which some axes are replaced."""
    axes, along = expanded(value.axes, by), expanded(value.along, by)
    if value.op in REDUCTIONS and set(union(args)) == set(axes):
        return m.spread(args[0] * args[1] if value.op == "dot" else args[0], axes)
    if value.op == "cast":
        return m.cast(args[0], value.dtype)
    if value.op == "spread":
        return m.spread(args[0], axes)
    return replace(value, args=tuple(args), axes=axes, along=along)


def parted(past: Value, by: Mapping[Axis, Shape], offset: int = 0) -> Value:
    """A state under other axes, which lies that many elements further into its name's tensor."""
    shape, start, strides = past.part
    pairs = zip(past.axes, strides, strict=True)
    strides = tuple(s for axis, last in pairs for s in strides_of(by.get(axis, (axis,)), last))
    new = replace(past, axes=expanded(past.axes, by))
    part = Part(shape, start + offset, strides)
    return new if new.part == part else replace(new, label=past.label._replace(part=part))
