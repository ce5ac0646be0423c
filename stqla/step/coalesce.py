"""Gives both sides of a view the same axes where it can, so that the view vanishes.

Every value keeps its entries in the same row-major order, and so every port keeps its layout.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from stqla.graphs import substituted
from stqla.step import shapes
from stqla.step.dimensions import Dimensions, expanded, parted, refitted
from stqla.step.program import Program, rebuild
from stqla.step.value import Axis, Shape, Value, apart, m, replaced
from stqla.step.walks import FEW_LANES


def coalesce(program: Program) -> Program:
    views = [value for value in program.values if value.op == "view" and value.varies]
    if not views:
        return program
    dimensions = Dimensions(program)
    merger = _Merger(dimensions)
    # Not all views can go. Those on a loop cost the most, so they are tried first.
    for view in sorted(views, key=lambda view: view not in program.looped):
        left, right = ([dimensions.of[end][a] for a in end.axes] for end in (view.args[0], view))
        merger.merge(left, right, urgent=view in program.looped)
    found = merger.shapes()

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        if not value.varies:
            return value
        by = {axis: found[dimension] for axis, dimension in dimensions.of[value].items()}
        if value.op == "slice":
            (axis,), ((offset, own),) = found[dimensions.along(value)[0]], value.spans
            own = expanded(own, by)
            if args[0].op == "view" and args[0].axes == (axis,):  # It only flattens.
                return shapes.piece(args[0].args[0], offset, own)
            return m.slice(args[0], axis, offset, own)
        return _relabelled(value, args, by)

    new = program.mapped(visit)
    outputs = {name: new[value] for name, value in program.outputs.items()}
    return replace(
        program,
        inputs=tuple(visit(value, ()) for value in program.inputs),
        outputs={name: v.args[0] if v.op == "view" else v for name, v in outputs.items()},
        states={new[past]: m.view(new[v], new[past].axes) for past, v in program.states.items()},
    )


def _relabelled(value: Value, args: Sequence[Value], by: dict[Axis, Shape]) -> Value:
    """The same instruction on new arguments, with each axis replaced `by` others."""
    axes = expanded(value.axes, by)
    match value.op:
        case "past":
            return parted(value, by)
        case "input" | "matmul":
            return rebuild(replace(value, axes=axes), tuple(args))
        case "view" if args[0].op == "join" and args[0].axes == args[0].along:
            return shapes.join(args[0].args, axes)
        case "view":
            return m.view(args[0], axes)
        case "join":
            (axis,) = by[value.along[0]]
            parts = [
                new if old.varies else m.view(old, replaced(axes, axis, apart(own, axes)))
                for old, new, (_, own) in zip(value.args, args, value.spans, strict=True)
            ]
            return m.join(parts, axes, axis)
    pairs = zip(value.args, args, strict=True)
    args = [new if old.varies else m.view(old, expanded(old.axes, by)) for old, new in pairs]
    return refitted(value, args, by)


class _Merger:
    """Replaces a dimension with the ones that a view makes of it, unless a value has both."""

    def __init__(self, dimensions: Dimensions) -> None:
        self.axis = dict(dimensions.axis)
        self.beside = {dimension: set(others) for dimension, others in dimensions.beside.items()}
        # Slices, joins and ordered primitives need theirs to stay one axis.
        self.whole = {d for value in dimensions.of for d in dimensions.along(value)}
        self.replacements: dict[int, list[int]] = {}

    def current(self, dimensions: list[int]) -> list[int]:
        return substituted(dimensions, self.replacements)

    def merge(self, left: list[int], right: list[int], urgent: bool) -> None:
        """Takes the two sides of a view. Only an `urgent` one is worth narrower vectors."""
        for dimension in dict.fromkeys(self.current(left + right)):
            if self.axis[dimension].size == 1 and dimension not in self.whole:
                self.replace(dimension, [])
        groups = list(self.groups(self.current(left), self.current(right)))
        if all(self.allows(few, many, urgent) for few, many in groups):
            for group in groups:
                few, many = sorted(map(self.current, group), key=_coarser)
                if few != many and self.allows(few, many, urgent):
                    self.replace(few[0], many)

    def groups(self, left: list[int], right: list[int]) -> Iterator[list[list[int]]]:
        """The shortest runs from both sides that have as many entries, the coarser one first."""
        pending = left[::-1], right[::-1]
        while any(pending):
            runs: tuple[list[int], ...] = [], []
            sizes = [1, 1]
            while any(pending) and not (all(runs) and sizes[0] == sizes[1]):
                side = min((i for i in (0, 1) if pending[i]), key=lambda i: (sizes[i], runs[i]))
                runs[side].append(pending[side].pop())
                sizes[side] *= self.axis[runs[side][-1]].size
            yield sorted(runs, key=_coarser)

    def allows(self, few: list[int], many: list[int], urgent: bool) -> bool:
        """Whether one dimension can be replaced with some others."""
        if few == many:
            return True
        if len(few) != 1 or few[0] in many or not self.beside[few[0]].isdisjoint(many):
            return False
        narrows = self.axis[many[-1]].size < FEW_LANES <= self.axis[few[0]].size
        return len(many) == 1 or (few[0] not in self.whole and (urgent or not narrows))

    def replace(self, old: int, new: list[int]) -> None:
        self.replacements[old], others = new, self.beside.pop(old)
        for other in others:
            self.beside[other].discard(old)
            self.beside[other].update(new)
        for dimension in new:
            self.beside[dimension] |= others
        if len(new) == 1:
            self.whole.update(new if old in self.whole else ())
            taken = {self.axis[other].name for other in others | self.beside[new[0]]}
            names = self.axis[new[0]], self.axis[old]
            # The name that the most other work shares is likely to be the cell's own.
            self.axis[new[0]] = min(names, key=lambda a: (a.name in taken, not a.name.isalnum()))

    def shapes(self) -> dict[int, Shape]:
        """The axes that stand for each of the original dimensions."""
        found: dict[int, Shape] = {}
        for dimension, others in self.beside.items():
            taken = (axis for other in others for axis in found.get(other, ()))
            found[dimension] = apart((self.axis[dimension],), taken)
        for old, new in reversed(self.replacements.items()):
            found[old] = tuple(axis for dimension in new for axis in found[dimension])
        return found


def _coarser(run: list[int]) -> tuple[int, list[int]]:
    """Of two single dimensions the later gives way, which keeps chains of replacements short."""
    return len(run), [-dimension for dimension in run]
