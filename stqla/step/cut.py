"""Cuts a dimension where it is joined or sliced, so that each piece is a value of its own.

Coordinatewise work is done piece by piece, a state is held as its pieces, and a sum adds up those
of the pieces. So a window unrolls into its taps. Slices are left only on what lies in memory, such
as an input or a product, and joins only where the whole is needed.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from stqla.step.dimensions import Dimensions, parted, refitted
from stqla.step.program import Program, rebuild
from stqla.step.value import INDEXING, Axis, Shape, Value, apart, count, m, replaced, stretch
from stqla.step.walks import FEW_LANES

MOST_PIECES = 128
FEW_PIECES = 4  # A cut into no more than this is made whatever the program's length.
MOST_VALUES = 1024  # that any other cut may make
MOST_LOOPED = 16384  # the same, if it takes a slice or a join off a loop
FEW_OPERATIONS = 4  # that may lose their vectors to a cut, since that saves a trip through memory

Spans = list[tuple[int, Shape]]
"""The offset and the axes of each piece."""


def cut(program: Program) -> Program:
    dimensions = Dimensions(program)
    cuts = _choose(program, dimensions)
    if not cuts:
        return program
    cutter = _Cutter(dimensions, cuts)
    new = program.mapped(cutter.visit)
    states: dict[Value, Value] = {}
    for past, value in program.states.items():
        if found := cutter.cut_of(past):
            nexts = cutter.pieces_of(value, *found)
            states |= dict(zip(cutter.pieces[past], nexts, strict=True))
        else:
            states[past] = new[value]
    outputs = {name: new[value] for name, value in program.outputs.items()}
    return replace(program, outputs=outputs, states=states)


def _choose(program: Program, dimensions: Dimensions) -> dict[int, Spans]:
    """The cuts that are worth making, of which no value has two."""
    movers: dict[int, list[Value]] = defaultdict(list)  # the values that work along each dimension
    for value in dimensions.of:
        for dimension in dimensions.along(value):
            movers[dimension].append(value)
    looped = program.looped
    operands = (arg for v in program.values if v.op in ("matmul", "view") for arg in v.args)
    read_whole = {*program.outputs.values(), *program.states, *operands}

    cuts: dict[int, Spans] = {}
    for dimension in sorted(movers, key=lambda each: looped.isdisjoint(movers[each])):
        axis, values = dimensions.axis[dimension], dimensions.values[dimension]
        moves = movers[dimension]
        is_walked = any(value.op not in INDEXING for value in moves)  # by an ordered primitive
        if is_walked or any(other in cuts for other in dimensions.beside[dimension]):
            continue
        # The pieces' axes must differ from all that they will meet.
        beside = [dimensions.axis[other] for other in dimensions.beside[dimension]]
        passing = (v for v in values if v.op == "join" and axis not in v.along)
        beside += (other for v in passing for part in v.args for other in part.axes)
        spans, gaps = _pieces(axis, moves, beside)
        if not 1 < len(spans) <= MOST_PIECES:
            continue
        frees_loop = not looped.isdisjoint(moves)
        most = MOST_LOOPED if frees_loop else MOST_VALUES
        if len(spans) > FEW_PIECES and len(spans) * len(values) > most:
            continue
        # If only some entries are taken of what is needed whole, they are read from its memory.
        is_wasteful = gaps and any(value in read_whole or axis in value.over for value in values)
        if frees_loop or not (is_wasteful or _loses_vectors(axis, spans, values)):
            cuts[dimension] = spans
    return cuts


def _pieces(axis: Axis, moves: list[Value], beside: list[Axis]) -> tuple[Spans, bool]:
    """The finest pieces that the slices and joins make, and whether some lie in none of those.

    There are none if two overlap in part, as where a state shifts along the axis.
    """
    named: dict[tuple[int, int], Shape] = {}
    for value in sorted(moves, key=lambda value: value.op != "join"):
        for offset, own in value.spans:
            named.setdefault((offset, offset + count(own)), own)
    enclosing, covered = list[int](), 0
    for start, end in sorted(named, key=lambda span: (span[0], -span[1])):
        while enclosing and enclosing[-1] <= start:
            enclosing.pop()
        if enclosing and end > enclosing[-1]:
            return [], False
        covered += 0 if enclosing else end - start
        enclosing.append(end)
    edges = sorted({0, axis.size, *(edge for span in named for edge in span)})
    pieces = [(a, named.get((a, b), stretch(b - a, ()))) for a, b in pairwise(edges)]
    return [(offset, apart(own, beside)) for offset, own in pieces], covered < axis.size


def _loses_vectors(axis: Axis, spans: Spans, values: list[Value]) -> bool:
    """Whether work that lay along the lanes would cost more entry by entry than a copy does."""
    if not FEW_LANES <= axis.size < FEW_LANES * len(spans):
        return False
    work = [value for value in values if value.op not in ("input", "matmul", *INDEXING)]
    widths = [count(value.axes + value.over) // axis.size for value in work]
    return sum(width < FEW_LANES for width in widths) > max([FEW_OPERATIONS, *widths])


class _Cutter:
    """Gives each value as a whole, and notes its pieces. A whole that nothing reads drops out."""

    def __init__(self, dimensions: Dimensions, cuts: dict[int, Spans]) -> None:
        self.dimensions, self.cuts = dimensions, cuts
        self.pieces: dict[Value, list[Value]] = {}  # of the values that are computed in pieces
        self.wholes: dict[Value, Value] = {}

    def cut_of(self, value: Value) -> tuple[Axis, Spans] | None:
        own = self.dimensions.of.get(value, {}).items()
        return next(((axis, self.cuts[each]) for axis, each in own if each in self.cuts), None)

    def pieces_of(self, value: Value, axis: Axis, spans: Spans) -> list[Value]:
        whole = self.wholes[value]
        if axis not in value.axes:
            return [whole] * len(spans)
        return self.pieces.get(value) or [m.slice(whole, axis, *span) for span in spans]

    def visit(self, value: Value, args: tuple[Value, ...]) -> Value:
        self.wholes[value] = self.whole(value, args)
        return self.wholes[value]

    def whole(self, value: Value, args: tuple[Value, ...]) -> Value:
        if value.op == "slice" and (pieces := self.pieces.get(value.args[0])):
            (dimension,) = self.dimensions.along(value)
            if dimension in self.cuts:
                return _sliced(value, self.cuts[dimension], pieces)
        found = self.cut_of(value)
        if not found or value.op in ("input", "matmul", "view"):
            return rebuild(value, args)
        axis, spans = found
        if value.op == "slice" and axis in value.spans[0][1]:
            return rebuild(value, args)
        if value.op == "past":
            stride = value.part.strides[value.axes.index(axis)]
            pieces = [parted(value, {axis: own}, offset * stride) for offset, own in spans]
        elif value.op == "join" and axis in value.along:
            pieces = _subdivided(value, args, spans)
        else:
            operands = zip(*(self.pieces_of(arg, axis, spans) for arg in value.args), strict=True)
            each = [(operand, own) for operand, (_, own) in zip(operands, spans, strict=True)]
            if axis in value.over:
                reduced = _reduced(value, axis, each)
                return m.spread(reduced, value.axes) if reduced else rebuild(value, args)
            pieces = [_piece(value, operand, axis, own) for operand, own in each]
        self.pieces[value] = pieces
        return m.join(pieces, value.axes, axis)


def _piece(value: Value, args: Sequence[Value], axis: Axis, own: Shape) -> Value:
    """The same instruction on pieces of its arguments, which have `own` in place of the axis."""
    if value.op == "slice":
        return m.slice(args[0], value.along[0], *value.spans[0])
    if value.op == "join":
        return m.join(args, replaced(value.axes, axis, own), value.along[0])
    return refitted(value, args, {axis: own})


def _subdivided(join: Value, parts: Sequence[Value], spans: Spans) -> list[Value]:
    """The pieces of a join, each of which lies within one part."""
    pieces, (axis,) = list[Value](), join.along
    for part, (start, axes) in zip(parts, join.spans, strict=True):
        within = [(at - start, own) for at, own in spans if start <= at < start + count(axes)]
        if len(within) == 1:
            pieces.append(m.view(part, replaced(join.axes, axis, within[0][1])))
            continue
        (flat,) = axes if len(axes) == 1 else stretch(count(axes), join.axes)
        part = m.view(part, replaced(join.axes, axis, (flat,)))
        pieces += [m.slice(part, flat, *span) for span in within]
    return pieces


def _sliced(value: Value, spans: Spans, pieces: list[Value]) -> Value:
    """A slice, from the pieces that lie within it."""
    ((start, own),), whole = value.spans, value.args[0]
    pairs = zip(spans, pieces, strict=True)
    within = [piece for (offset, _), piece in pairs if start <= offset < start + count(own)]
    if len(within) == 1:
        return m.view(within[0], value.axes)
    (flat,) = own if len(own) == 1 else stretch(count(own), whole.axes)
    return m.view(m.join(within, replaced(whole.axes, value.along[0], (flat,)), flat), value.axes)


def _reduced(
    value: Value, axis: Axis, each: Sequence[tuple[Sequence[Value], Shape]]
) -> Value | None:
    """A reduction over the pieces in their order, so a window's newest step is waited for last.

    `each` has a piece's arguments and its axes. None means that the reduction needs the whole.
    """
    rest = tuple(other for other in value.over if other != axis)
    if value.op != "amax":
        sums = (m.sum(reduce(m.mul, args), over=own) for args, own in each)
        return m.sum(reduce(m.add, sums), over=rest)
    largest = reduce(m.max, (m.amax(args[0], over=own + rest) for args, own in each))
    if value.args[0].op == "stopgrad":
        return largest
    if rest or any(own for _, own in each):
        return None
    # Those that tie share the gradient evenly, which a chain of `max` would not do.
    ties = [(m.eq(args[0], largest), args[0]) for args, _ in each]
    shared = reduce(m.add, (m.where(tie, entry, 0) for tie, entry in ties))
    return m.surrogate(largest, shared / reduce(m.add, (tie for tie, _ in ties)))
