"""Spells each instruction of a step program with ONNX's operators."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from math import inf, nan
from typing import Any

import numpy as np

from stqla.primitives import PRIMITIVES, Namespace
from stqla.step.program import Program
from stqla.step.value import Axis, Shape, Term, Value, count, union
from stqla.targets.onnx.graph import GraphWriter, Wire

_COMPARISONS = {"lt": "Less", "gt": "Greater", "eq": "Equal"}
# These have an operator of the same name. The rest follow from their rules for kernels.
_NAMESAKES = """
    add sub mul div pow neg max min abs floor ceil round sqrt exp log sin cos tan atan erf
    sigmoid tanh relu
""".split()  # noqa: SIM905


def _log1p(m: Any, x: Wire) -> Wire:
    """Kahan's: the quotient undoes the rounding of 1 + x."""
    u = x + 1
    return m.where(m.op("Or", m.eq(u, 1), m.eq(u, inf)), x, m.log(u) * (x / (u - 1)))


# What kernels have built in, and not every opset has.
_RULES: dict[str, Callable[..., Wire]] = {
    "le": lambda m, a, b: m.op("Or", m.lt(a, b), m.eq(a, b)),
    "ge": lambda m, a, b: m.le(b, a),
    "ne": lambda m, a, b: m.op("Not", m.eq(a, b)),
    "erfc": lambda m, x: 1 - m.erf(x),
    "expm1": lambda m, x: m.tanh(x / 2) * (m.exp(x) + 1),
    "log1p": _log1p,
}


def sizes_of(axes: Shape) -> list[int]:
    return [axis.size for axis in axes]


class Speller(GraphWriter, Namespace):
    """It is also the namespace `m` of the primitives' rules. A comparison gives flags, which
    become numbers only where they are read as such."""

    def __init__(self, program: Program, opset: int) -> None:
        super().__init__(opset)
        self.real = program.real
        self._cuts: dict[tuple[Value, Shape], set[int]] = defaultdict(set)  # the ends of slices
        for value in program.values:
            if value.op == "slice":
                ((start, own),) = value.spans
                self._cuts[value.args[0], value.along] |= {start, start + count(own)}

    def apply(self, op: str, *operands: Any) -> Wire:
        test, *operands = operands if op == "where" else (None, *operands)  # type: ignore[assignment]
        whole = any(isinstance(x, Wire) and x.dtype == "i64" for x in operands)
        dtype = "i64" if whole else self.real
        args = [(self.cast if isinstance(x, Wire) else self.constant)(x, dtype) for x in operands]
        if op == "where":
            return self.op("Where", self.cast(test, "bool"), *args, dtype=dtype)
        if op in _COMPARISONS:
            return self.op(_COMPARISONS[op], *args, dtype="bool")
        if op in _NAMESAKES and not (whole and op in ("max", "min") and self.opset < 12):
            return self.op(op.title(), *args)
        rule = _RULES.get(op) or PRIMITIVES[op].kernel
        assert rule, f"{op} has no spelling in ONNX"
        return rule(self, *args)

    def fmod(self, a: Wire, b: Wire) -> Wire:
        return self.op("Mod", a, b, fmod=1)

    def reshaped(self, wire: Wire, old: Sequence[int], new: Sequence[int]) -> Wire:
        """Changes the sizes that follow the time and the batch."""
        if [*old] == [*new]:
            return wire
        if wire.lead < 2:  # A 0 would copy a size, but the tracing exporter fails on one.
            return self.op("Reshape", wire, [-1] * wire.lead + [*new])
        return self.op("Reshape", wire, self.shape(*self.extents(wire), *new))

    def extents(self, sequence: Wire) -> tuple[Wire, Wire]:
        """Its time and its batch."""
        shape = self.op("Shape", sequence, dtype="i64", lead=0)
        return self.op("Gather", shape, [0]), self.op("Gather", shape, [1])

    def ordered(self, wire: Wire, axes: Shape, wanted: Shape) -> Wire:
        order = [wire.lead + axes.index(axis) for axis in wanted if axis in axes]
        if order == sorted(order):
            return wire
        return self.op("Transpose", wire, perm=[*range(wire.lead), *order])

    def aligned(self, wire: Wire, axes: Shape, wanted: Shape) -> Wire:
        """A tensor that ends in `axes`, as one that broadcasts against one ending in `wanted`."""
        missing = [wire.lead + at for at, axis in enumerate(wanted) if axis not in axes]
        wire = self.ordered(wire, axes, wanted)
        return self.op("Unsqueeze", wire, missing) if missing and (axes or wire.lead) else wire

    def grouped(self, wire: Wire, axes: Shape, *groups: Shape) -> Wire:
        """With a dimension for each group of axes, of size 1 if it has none of them."""
        own = [tuple(axis for axis in group if axis in axes) for group in groups]
        order = sum(own, ())
        return self.reshaped(self.ordered(wire, axes, order), sizes_of(order), [*map(count, own)])

    def ungrouped(self, wire: Wire, axes: Shape, *groups: Shape) -> Wire:
        order = sum(groups, ())
        return self.ordered(
            self.reshaped(wire, [*map(count, groups)], sizes_of(order)), order, axes
        )

    def widened(self, wire: Wire, sizes: Sequence[int], extents: Sequence[Wire]) -> Wire:
        """Repeats a tensor over those of the `extents`, time and batch, that it lacks."""
        if wire.lead == len(extents):
            return wire
        return self.op("Expand", wire, self.shape(*extents, *sizes), lead=len(extents))

    def compute(self, value: Value, known: Mapping[Value, Wire], extents: Sequence[Wire]) -> Wire:
        """One instruction, from the wires of its arguments. All arithmetic is in `real`."""
        op = value.op
        if op in ("number", "index"):
            return self.constant(
                np.arange(count(value.axes)) if value.axes else value.number, self.real
            )
        if op == "matmul":
            return self._products(value, known)
        if op == "gemm":
            return self._products(value.args[0], known, known[value.args[1]])
        if op in PRIMITIVES and not PRIMITIVES[op].mixes:
            return self.apply(op, *(self.aligned(known[a], a.axes, value.axes) for a in value.args))
        args = [self.cast(known[arg], self.real) for arg in value.args]
        x, axes = args[0], value.args[0].axes
        match op:
            case "cast":
                return self.cast(self.cast(x, value.dtype), self.real)
            case "spread":
                x = self.aligned(x, axes, value.axes)
                return (
                    x
                    if len(axes) == len(value.axes)
                    else self.op("Expand", x, sizes_of(value.axes))
                )
            case "view":
                return self.reshaped(x, sizes_of(axes), sizes_of(value.axes))
            case "slice":
                return self._slice(value, x)
            case "join":
                return self._join(value, args, extents)
            case "sum" | "amax" | "dot":
                return self._reduction(value, args)
            case "cumsum" | "cumsum_back":
                groups = *((axis,) for axis in axes if axis not in value.along), value.along
                x = self.op(
                    "CumSum", self.grouped(x, axes, *groups), -1, reverse=int(op != "cumsum")
                )
                return self.ungrouped(x, value.axes, *groups)
            case "solve" | "logdet":
                return self._system(value, args, extents)
        raise AssertionError(f"{op} has no spelling in ONNX")

    def _slice(self, value: Value, whole: Wire) -> Wire:
        """The pieces of a value come from one `Split`, unless they overlap."""
        axes, (axis,), ((start, own),) = value.args[0].axes, value.along, value.spans
        at, end = axes.index(axis), start + count(own)
        spans = [*pairwise(sorted({0, axis.size} | self._cuts[value.args[0], value.along]))]
        if (start, end) in spans:
            sizes = [b - a for a, b in spans]
            pieces = self.ops(len(spans), "Split", whole, sizes, axis=whole.lead + at)
            piece = pieces[spans.index((start, end))]
        else:
            piece = self.op("Slice", whole, [start], [end], [whole.lead + at])
        return self.reshaped(piece, _resized(axes, at, count(own)), sizes_of(value.axes))

    def _join(self, value: Value, args: Sequence[Wire], extents: Sequence[Wire]) -> Wire:
        lead, at, parts = max(x.lead for x in args), value.axes.index(value.along[0]), []
        for x, part, (_, own) in zip(args, value.args, value.spans, strict=True):
            sizes = _resized(value.axes, at, count(own))
            x = self.reshaped(x, sizes_of(part.axes), sizes)
            parts.append(self.widened(x, sizes, extents[len(extents) - lead :]))
        return self.op("Concat", *parts, axis=lead + at)

    def _reduction(self, value: Value, args: Sequence[Wire]) -> Wire:
        over, pairs = value.over, [*zip(args, (arg.axes for arg in value.args), strict=True)]
        shared = tuple(a for a in union(value.args) if all(a in axes for _, axes in pairs))
        if value.op == "dot" and set(over) <= set(shared) < set(union(value.args)):
            # As a matrix product it never holds all its terms. The larger side keeps its order.
            pairs.sort(key=lambda pair: count(pair[1]))
            (a, left), (b, right) = pairs[::-1] if pairs[1][1][-1] in over else pairs
            blocks = tuple(axis for axis in shared if axis not in over)
            rows, columns = (tuple(x for x in own if x not in shared) for own in (left, right))
            heads = [(axis,) for axis in blocks]
            a, b = (
                self.grouped(a, left, *heads, rows, over),
                self.grouped(b, right, *heads, over, columns),
            )
            return self.ungrouped(self.op("MatMul", a, b), value.axes, *heads, rows, columns)
        axes = union(value.args)
        terms = reduce(self.mul, (self.aligned(x, own, axes) for x, own in pairs))
        dims = [terms.lead + axes.index(axis) for axis in over]
        kind = "ReduceMax" if value.op == "amax" else "ReduceSum"
        kept = tuple(axis for axis in axes if axis not in over)
        return self.ordered(self.op(kind, terms, dims, keepdims=0), kept, value.axes)

    def _products(
        self, value: Value, known: Mapping[Value, Wire], total: Wire | None = None
    ) -> Wire:
        """A `matmul`, added to any `total`."""
        for term in value.terms:
            matrix, x = (self.cast(known[factor], self.real) for factor in term[:2])
            *blocks, source, target = _acting(term)
            matrix = self.ordered(matrix, term.matrix.axes, _acting(term))
            shared = count(term.operand.axes) // count((*blocks, source))
            lead = [shared] * (shared > 1) + sizes_of((*blocks,)) + [1] * len(blocks)
            x = self.reshaped(x, sizes_of(term.operand.axes), [*lead, source.size])
            if total and x.lead == 1 and total.lead < 2 and not lead and len(value.axes) == 1:
                total = self.op("Gemm", x, matrix, self.cast(total, self.real))
            else:
                y = self.op("MatMul", x, matrix)
                y = self.reshaped(y, [*lead, target.size], sizes_of(value.axes))
                total = total + y if total else y
        assert total
        return total

    def _system(self, value: Value, args: Sequence[Wire], extents: Sequence[Wire]) -> Wire:
        (rows, columns), matrix = value.along, value.args[0]
        heads = tuple(axis for axis in matrix.axes if axis not in value.along)
        table = self.grouped(args[0], matrix.axes, heads, (rows,), (columns,))
        if value.op == "logdet":
            pivots, _ = self._eliminate(table, rows.size, rows.size)
            logs = self.op("ReduceSum", self.log(self.abs(pivots)), [-2, -1], keepdims=0)
            return self.ungrouped(logs, value.axes, heads)

        further = tuple(axis for axis in value.axes if axis not in matrix.axes)
        axes, extents = (
            (*heads, rows, *further),
            extents[len(extents) - max(x.lead for x in args) :],
        )
        b = self.op("Expand", self.aligned(args[1], value.args[1].axes, axes), sizes_of(axes))
        sides = table, self.grouped(b, axes, heads, (rows,), further)
        table = self.op("Concat", *(self.widened(x, [1, 1, 1], extents) for x in sides), axis=-1)
        pivots, x = self._eliminate(table, rows.size, rows.size + count(further))
        singular = self.op("ReduceMax", self.cast(self.eq(pivots, 0), self.real), [-2], keepdims=1)
        return self.ungrouped(self.where(singular, nan, x), value.axes, heads, (columns,), further)

    def _eliminate(self, table: Wire, size: int, width: int) -> tuple[Wire, Wire]:
        """Gauss-Jordan with partial pivoting, since ONNX has no solver. Returns the pivots as a
        column, and what becomes of the columns after the first `size`. No row ever moves."""
        rows, taken = self.constant(np.arange(size)[:, None]), self.constant(False, "bool")
        pivots, places = [], []
        for k in range(size):
            column, table = self.ops(2, "Split", table, [1, width - k - 1], axis=-1)
            sizes = self.where(taken, -1, self.abs(column))
            places.append(place := self.op("ArgMax", sizes, axis=-2, dtype="i64"))
            pivots.append(pivot := self.op("GatherElements", column, place, axis=-2))
            row = self._rows(table, place, width - k - 1) / self.where(self.eq(pivot, 0), 1, pivot)
            table = self.where(self.eq(rows, place), row, table - column * row)
            taken = self.op("Or", taken, self.eq(rows, place))
        order = self.op("Concat", *places, axis=-2)
        return self.op("Concat", *pivots, axis=-2), self._rows(table, order, width - size)

    def _rows(self, table: Wire, places: Wire, width: int) -> Wire:
        return self.op("GatherElements", table, self.op("Expand", places, [width]), axis=-2)


def _acting(term: Term) -> Shape:
    """A matrix's axes in the order in which it multiplies from the right."""
    *blocks, rows, columns = term.matrix.axes
    return (*blocks, rows, columns) if term.transposed else (*blocks, columns, rows)


def _resized(axes: Sequence[Axis], at: int, size: int) -> list[int]:
    return [size if place == at else axis.size for place, axis in enumerate(axes)]
