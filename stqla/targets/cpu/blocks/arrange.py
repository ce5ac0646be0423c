"""Rewrites a task's values as the work that has code, and lays each of them out in memory.

Besides the operations of a step program, there are these.

    product     x * y + Σ a₁ * b₁ + Σ a₂ * b₂ + ... for the arguments x, y, a₁, b₁, a₂, b₂, ...
                Each b lies along the lanes, `along[0]`, and each a along the rows, `along[1]`.
    copy        its argument, with `along[0]` as its lane axis, or with none in row-major order
    alias       entries that lie in its argument's memory
    held        its argument, written to memory although that is inlined elsewhere
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from stqla.graphs import postorder
from stqla.schedule.memory import CACHE_LINE
from stqla.schedule.ref import Ref
from stqla.schedule.signature import BYTES, Role
from stqla.step.value import SOLVERS, Axis, Shape, Value, count, m, strides_of
from stqla.targets.cpu.blocks.head import Head
from stqla.targets.cpu.blocks.pairs import last_axis, renamed_early

APART = ("product", "copy", "alias", "join", "input", "past", *SOLVERS)  # No nest computes these.
STAGGERED = 256  # Rows that lie a multiple of this many bytes apart share too few cache sets.


class Arrangement:
    """`zero` and `one` fill the first two arguments of a product that starts from nothing."""

    def __init__(self, head: Head, lanes: int) -> None:
        self.steps, self.lanes, self.real = head.steps, lanes, head.program.real
        self.wide = head.column, head.key  # the axes of the state
        solved = [value.along[1] for value in head.program.values if value.op in SOLVERS]
        self.ranking = [*self.wide, *solved, head.steps.then, head.steps.now]
        self.zero, self.one = m.number(0, self.real), m.number(1, self.real)
        self.triangles: dict[Value, Axis] = {}  # with the `last_axis` of each
        self._aliases: dict[Value, Ref] = {}
        self._serials: dict[Ref, int] = {}
        self._constants: set[Value] = set()  # that come from numbers and indices alone

    # Layouts

    def lane(self, axes: Shape) -> Axis | None:
        """One order ranks all axes, so whatever has a nest's lane axis is laid out along it."""
        return next((axis for axis in (*self.ranking, *sorted(axes)) if axis in axes), None)

    def layout(self, value: Value) -> Ref:
        """Rows are whole vectors, whose spare lanes may hold anything."""
        if value.op == "alias":
            return self._aliases[value]
        axes, size = value.axes, BYTES[self.real]
        chosen = value.along[:1] if value.op in ("product", "copy") else (self.lane(axes),)
        if not (axes and chosen and (lane := chosen[0])):
            return Ref(Role.SCRATCH, axes, self.real, 0)
        pitch = -(-lane.size // self.lanes) * self.lanes
        pitch += CACHE_LINE // size if pitch * size % STAGGERED == 0 else 0
        rows = tuple(axis for axis in axes if axis != lane)
        strides, span = (*strides_of(rows, pitch), 1), count(rows) * pitch
        ref = Ref(Role.SCRATCH, (*rows, lane), self.real, 0, strides=strides, span=span)
        return ref.reordered(axes)

    def is_inlined(self, value: Value) -> bool:
        """Whether it has no memory, so that each nest that reads it computes it. That goes for
        constants, such as masks, and for a vector for each pair of steps, which would not stay in
        cache."""
        is_cheaper = value in self._constants or self.is_paired(value.axes)
        return is_cheaper and _is_coordinatewise(value)

    def is_paired(self, axes: Shape) -> bool:
        """Whether a value with these axes is a vector for each pair of steps."""
        return set(self.steps) <= set(axes) and self.lane(axes) in self.wide

    # Rewriting

    def rewritten(self, roots: Iterable[Value]) -> dict[Value, Value]:
        """What takes the place of each value. That of a root is in memory."""
        renamed = renamed_early(roots, self.steps)
        roots = list(renamed.values())
        values = postorder(roots, lambda value: value.args)
        readers = Counter([*roots, *(arg for value in values for arg in value.args)])
        new, triangles = dict[Value, Value](), dict[Value, Axis]()
        for value in values:
            args = tuple(new[arg] for arg in value.args)
            made = replace(value, args=args) if args else value
            if value.op == "add":
                made = self._gathered(made, [readers[arg] == 1 for arg in value.args])
            new[value] = made = self._rewritten(made)
            if last := last_axis(value, self.steps, triangles):
                triangles[value] = self.triangles[made] = self.triangles[self.held(made)] = last
            if _is_coordinatewise(made) and self._constants.issuperset(made.args):
                self._constants.add(made)
        return {root: self.held(new[value]) for root, value in renamed.items()}

    def held(self, value: Value) -> Value:
        """The value, in memory."""
        return Value("held", (value,), value.axes, self.real) if self.is_inlined(value) else value

    def _rewritten(self, value: Value) -> Value:
        if value.op == "dot":
            return self._product(value)
        if value.op in ("join", *SOLVERS):
            return replace(value, args=tuple(map(self.held, value.args)))
        if value.op in ("view", "slice") or (value.op == "spread" and self._only_orders(value)):
            return self._aliased(value)
        return value

    def _only_orders(self, spread: Value) -> bool:
        return len(spread.axes) == len(spread.args[0].axes) and not self.is_inlined(spread.args[0])

    def _aliased(self, value: Value) -> Value:
        """An alias, with a copy before or after it where strides alone cannot do the work."""
        source = self.held(value.args[0])
        if value.op == "spread":
            ref: Ref | None = self.layout(source).reordered(value.axes)
        elif value.op == "slice":
            ref = self.layout(source).sliced(value.along[0], value.offset, value.axes)
        elif not (ref := self.layout(source).viewed(value.axes)):
            source = self._copy(source)
            ref = self.layout(source).viewed(value.axes)
        assert ref
        serial = self._serials.setdefault(ref, len(self._serials))  # It tells aliases apart.
        found = Value("alias", (source,), value.axes, self.real, offset=serial)
        self._aliases[found], lane = ref, self.lane(value.axes)
        return self._copy(found, lane) if lane and ref.stride(lane) != 1 else found

    def _copy(self, value: Value, *lane: Axis) -> Value:
        return Value("copy", (self.held(value),), value.axes, self.real, along=lane)

    def _product(self, dot: Value) -> Value:
        """A `product`, if the sum has the shape of one. Where the lanes of the result do not suit
        an operand, either that or the result is transposed, whichever is smaller."""
        lane = self.lane(dot.axes)
        a, b = sorted(dot.args, key=lambda arg: lane in arg.axes)
        rows = [axis for axis in dot.axes if axis not in b.axes]
        paired = self.is_paired(a.axes) or self.is_paired(b.axes)
        if not (lane and rows and dot.over) or lane in a.axes or paired:
            return dot
        row, a, b = max(rows, key=lambda axis: axis.size), self.held(a), self.held(b)

        def product(a: Value, b: Value, lane: Axis, row: Axis) -> Value:
            b = b if self.lane(b.axes) == lane else self._copy(b, lane)
            if a.op == "copy":  # Its entries are loaded one by one, so any layout will do.
                a, last = a.args[0], self.triangles.get(a)
                self.triangles |= {a: last} if last else {}
            args = self.zero, self.one, a, b
            return Value("product", args, dot.axes, self.real, along=(lane, row))

        if self.lane(b.axes) == lane or count(b.axes) <= count(a.axes) + count(dot.axes):
            return product(a, b, lane, row)
        return self._copy(product(b, a, row, lane), lane)

    def _gathered(self, add: Value, private: list[bool]) -> Value:
        """A product that is only added to something starts from that, and saves a pass.
        `private` says of each argument whether nothing else reads it."""
        along: Shape = ()
        starts, terms = [], list[Value]()
        for arg, is_private in zip(add.args, private, strict=True):
            whole = len(arg.axes) == len(add.axes)
            if arg.op == "product" and is_private and whole and along in ((), arg.along):
                along, terms = arg.along, [*terms, *arg.args[2:]]
                starts += [arg.args[:2]] if arg.args[0] != self.zero else []
            else:
                starts.append(arg.args if arg.op == "mul" and is_private else (arg, self.one))
        if not along:
            return add
        if len(starts) > 1:
            starts = [(m.mul(*starts[0]) + m.mul(*starts[1]), self.one)]
        start = starts[0] if starts else (self.zero, self.one)
        x, y = (value if value.op == "number" else self.held(value) for value in start)
        return Value("product", (x, y, *terms), add.axes, self.real, along=along)


def _is_coordinatewise(value: Value) -> bool:
    """Whether a nest can compute any one of its entries when it needs that."""
    return value.op not in (*APART, "held") and not value.over
