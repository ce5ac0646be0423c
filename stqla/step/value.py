"""The values of a step program, and the operations that make them.

A value is indexed by named axes, and an operand is broadcast over those that it lacks. Values are
frozen and belong to no program: two that say the same are equal, in any process.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from fractions import Fraction
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

from stqla.primitives import PRIMITIVES, Arithmetic, Namespace

DType = Literal["bool", "u8", "i64", "f16", "bf16", "f32", "f64"]


class Axis(NamedTuple):
    name: str
    size: int


Shape = tuple[Axis, ...]

# A matrix has these axes, as it is stored. No name in a cell starts with "#".
BLOCKS, ROWS, COLUMNS = "#blocks", "#rows", "#columns"
PAIR = Axis("#pair", 2)  # the last axis of a complex value that is stored


def count(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def strides_of(axes: Shape, last: int = 1) -> tuple[int, ...]:
    """The strides of row-major order, given that of the last axis."""
    return tuple(last * count(axes[at + 1 :]) for at in range(len(axes)))


def apart(axes: Shape, taken: Iterable[Axis]) -> Shape:
    """The axes, with primes on any name that is taken."""
    names, found = {axis.name for axis in taken}, []
    for name, size in axes:
        while name in names:
            name += "'"
        names.add(name)
        found.append(Axis(name, size))
    return tuple(found)


def replaced(axes: Shape, axis: Axis, by: Shape) -> Shape:
    return tuple(new for old in axes for new in (by if old == axis else (old,)))


def stretch(size: int, beside: Iterable[Axis]) -> Shape:
    """A new axis for consecutive entries that the cell has no name for, or none for one entry."""
    return apart((Axis(f"#{size}", size),), beside) if size > 1 else ()


class Part(NamedTuple):
    """Where a state lies within each step of its name's tensor, in elements.

    The state of a long window holds several steps, so its first stride is that of a whole step.
    """

    shape: tuple[int, ...]  # of one whole step
    offset: int
    strides: tuple[int, ...]  # for each of the state's axes


class Label(NamedTuple):
    """Says what an `input`, a `param` or a `past` is."""

    role: Literal["named", "mask", "noise", "reset", "age", "live", "gradient", "stand-in"]
    name: str = ""
    lag: int = 0  # for a `past`, how many steps ago the cell's name had this value
    length: int = 1  # and for how many steps this state holds each value
    part: Part | None = None  # None if it is the whole step, in the shape of its own axes


_UNLABELLED = Label("stand-in")


class Phase(IntEnum):
    """When a value is computed."""

    BEFORE = 0  # once a call, from the parameters alone
    STEP = 1  # for each step and row
    AFTER = 2  # once a call, from sums over all steps and rows


class Term(NamedTuple):
    """One of the products that a `matmul` adds up."""

    matrix: "Value"
    operand: "Value"
    transposed: bool


REDUCTIONS = ("sum", "amax", "dot")
SOLVERS = ("solve", "substitute", "substitute_back")
TOTALS = ("total", "outer_total")
PORTS = ("inlet", "outlet")
INDEXING = ("view", "slice", "join")  # These move entries to other coordinates.


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Value(Arithmetic):
    """One instruction and its result.

    number        `number`
    param         the parameter `label.name`
    input         one step of a sequence that the caller supplies
    past          a state: what `Program.states` gave for it `label.length` steps ago
    spread        its argument, broadcast or reordered to `axes`
    view          its argument's entries in row-major order, under other axes
    slice         its argument's entries from `offset` on the axis `along`, under the axes that take
                  that axis's place: several in row-major order, one, or none for a single entry
    join          its arguments end to end on the axis `along`: each is a slice of the result
    index         0, 1, 2, ... on its one axis
    inlet, outlet its argument at each step, as it enters or leaves a loop that runs in chunks
    cast          its argument, held in `dtype`
    sum, amax     its argument, reduced over the axes that are missing from `axes`
    dot           the product of its two arguments, summed likewise
    matmul        W₁ @ v₁ + W₂ @ v₂ + ... for the arguments W₁, v₁, W₂, v₂, ... Each matrix takes
                  the last entries of its operand, and is shared over any leading axes
    total         its arguments, added and summed over all steps and rows
    outer_total   the matrix u₁ ⊗ v₁ + u₂ ⊗ v₂ + ..., summed likewise
    else          the primitive of that name: coordinatewise, or ordered on the axes `along`

    Arithmetic is in float32, or float64 if an argument is. Only the two products are narrower.
    """

    op: str
    args: tuple["Value", ...]
    axes: Shape
    dtype: DType
    number: float = 0.0
    label: Label = _UNLABELLED
    transposed: tuple[bool, ...] = ()  # for each matrix of a `matmul`
    along: Shape = ()
    offset: int = 0
    phase: Phase = field(init=False)
    digest: int = field(init=False)  # of all that it is computed from, within the step

    def __post_init__(self) -> None:
        phase = max([arg.phase for arg in self.args], default=Phase.BEFORE)
        phase = Phase.STEP if self.op in ("input", "past", *PORTS) else phase
        object.__setattr__(self, "phase", Phase.AFTER if self.op in TOTALS else phase)
        attributes = self.transposed, self.along, self.offset
        detail = ([a.digest for a in self.args], attributes) if self.args else self.label
        text = repr((self.op, [*map(tuple, self.axes)], self.dtype, self.number, detail)).encode()
        object.__setattr__(self, "digest", int.from_bytes(blake2b(text, digest_size=16).digest()))

    def __hash__(self) -> int:
        return self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self.digest == other.digest

    def __repr__(self) -> str:
        return f"<{self.dtype}[{', '.join(axis.name for axis in self.axes)}] {self.op}>"

    @property
    def varies(self) -> bool:
        return self.phase is Phase.STEP

    @property
    def is_line(self) -> bool:
        """Whether it is a delay line: a state that holds several steps, in memory."""
        return self.label.length > 1

    @property
    def part(self) -> Part:
        """Where a state lies, be it a part or the whole."""
        sizes = tuple(axis.size for axis in self.axes)
        return self.label.part or Part(sizes, 0, strides_of(self.axes))

    @property
    def spans(self) -> list[tuple[int, Shape]]:
        """For a slice, or each part of a join: its offset, and its axes in place of `along`."""
        whole, parts = (self, self.args) if self.op == "join" else (self.args[0], (self,))
        at, offset, spans = whole.axes.index(self.along[0]), self.offset, []
        for part in parts:
            own = part.axes[at : at + len(part.axes) - len(whole.axes) + 1]
            spans.append((offset, own))
            offset += count(own)
        return spans

    @property
    def terms(self) -> list[Term]:
        return list(map(Term, self.args[::2], self.args[1::2], self.transposed))

    @property
    def over(self) -> Shape:
        """The axes that a reduction removes."""
        if self.op not in REDUCTIONS:
            return ()
        return tuple(axis for axis in union(self.args) if axis not in self.axes)


def union(values: Sequence[Value]) -> Shape:
    """The axes that the values broadcast to."""
    widest_first = sorted(values, key=lambda value: -len(value.axes))
    return tuple(dict.fromkeys(axis for value in widest_first for axis in value.axes))


def arithmetic_dtype(operands: Iterable[object]) -> DType:
    return "f64" if any(isinstance(v, Value) and v.dtype == "f64" for v in operands) else "f32"


def stand_in(op: Literal["input", "past"], purpose: str, like: Value, *more: Value) -> Value:
    """A new input or state that is shaped like a value, and is told apart by the arguments."""
    name = " ".join([purpose, *(f"{value.digest:x}" for value in (like, *more))])
    return Value(op, (), like.axes, like.dtype, label=Label("stand-in", name))


class Operations(Namespace):
    """Makes values. It is the namespace `m` that the primitives' rules are written against."""

    count = staticmethod(count)

    def number(self, number: Fraction | float, dtype: DType) -> Value:
        return Value("number", (), (), dtype, float(number))

    def spread(self, value: Value, axes: Shape) -> Value:
        return value if value.axes == axes else Value("spread", (value,), axes, value.dtype)

    def broadcast(self, value: Value, axes: Iterable[Axis]) -> Value:
        """The value with these axes too, after its own."""
        return self.spread(value, tuple(dict.fromkeys([*value.axes, *axes])))

    def copy(self, value: Value) -> Value:
        """The value under another identity, so that it can be stored apart."""
        return Value("spread", (value,), value.axes, value.dtype)

    def port(self, op: str, value: Value, serial: int, dtype: DType) -> Value:
        return Value(op, (value,), value.axes, dtype, offset=serial)

    def view(self, value: Value, axes: Shape) -> Value:
        value = value.args[0] if value.op == "view" else value
        if value.op == "spread" and not value.args[0].axes:
            value = value.args[0]
        if not value.axes:
            return self.spread(value, axes)
        return value if value.axes == axes else Value("view", (value,), axes, value.dtype)

    def slice(self, value: Value, axis: Axis, offset: int, axes: Shape) -> Value:
        result = replaced(value.axes, axis, axes)
        while origin := _origin(value, axis, offset, count(axes)):
            value, axis, offset = origin
        if count(axes) == axis.size:
            return self.view(value, result)
        if value.op == "spread" and axis not in value.args[0].axes:
            return self.spread(value.args[0], result)
        return Value("slice", (value,), result, value.dtype, along=(axis,), offset=offset)

    def join(self, parts: Sequence[Value], axes: Shape, axis: Axis) -> Value:
        if len(parts) == 1:
            return self.view(parts[0], axes)
        alike = all(part.dtype == parts[0].dtype for part in parts)
        dtype = parts[0].dtype if alike else arithmetic_dtype(parts)
        return Value("join", tuple(self.cast(p, dtype) for p in parts), axes, dtype, along=(axis,))

    def index(self, axis: Axis, dtype: DType) -> Value:
        return Value("index", (), (axis,), dtype)

    def cast(self, value: Value, dtype: DType) -> Value:
        """A second cast replaces the first, so nothing is rounded twice."""
        value = value.args[0] if value.op == "cast" else value
        return value if value.dtype == dtype else Value("cast", (value,), value.axes, dtype)

    def conform(self, value: Value, like: Value) -> Value:
        """The value with the axes and the dtype of another."""
        return self.cast(self.spread(value, like.axes), like.dtype)

    def transpose(self, matrix: Value) -> Value:
        *blocks, rows, columns = matrix.axes
        swapped = (*blocks, Axis(ROWS, columns.size), Axis(COLUMNS, rows.size))
        return self.view(self.spread(matrix, (*blocks, columns, rows)), swapped)

    def product(self, term: Term, axes: Shape, dtype: DType) -> Value:
        """A matrix applied to an operand, whose entries it takes in row-major order."""
        if term.operand.varies:
            return self.matmul([term], axes, dtype)
        return self.summed_product(term, axes)  # A single row would not repay a library's product.

    def summed_product(self, term: Term, axes: Shape) -> Value:
        """The same, as coordinatewise work and a sum."""
        *blocks, rows, columns = term.matrix.axes
        source, target = (rows, columns) if term.transposed else (columns, rows)
        shared = stretch(count(term.operand.axes) // count((*blocks, source)), ())
        operand = self.view(term.operand, (*shared, *blocks, source))
        result = self.sum(term.matrix * operand, over=(source,))
        return self.view(self.spread(result, (*shared, *blocks, target)), axes)

    def matmul(self, terms: Sequence[Term], axes: Shape, dtype: DType) -> Value:
        args = self._factors([factor for term in terms for factor in term[:2]], dtype)
        return Value("matmul", args, axes, dtype, transposed=tuple(t.transposed for t in terms))

    def inverse(self, matrix: Value, over: Shape) -> Value:
        """The transpose of the inverse: the solutions for each column of the identity."""
        rows, dtype = over[0], arithmetic_dtype([matrix])
        (primed,) = apart((rows,), matrix.axes)
        identity = self.eq(self.index(rows, dtype), self.index(primed, dtype))
        solved = self.solve(matrix, identity, over=over)
        return self.view(self.spread(solved, replaced(matrix.axes, rows, (primed,))), matrix.axes)

    def total(self, *values: Value) -> Value:
        return Value("total", values, values[0].axes, arithmetic_dtype(values))

    def outer_total(self, factors: Sequence[Value], matrix: Value) -> Value:
        return Value("outer_total", self._factors(factors, matrix.dtype), matrix.axes, matrix.dtype)

    def _factors(self, factors: Sequence[Value], dtype: DType) -> tuple[Value, ...]:
        """The factors of a product, rounded to its dtype. They need no view, since a product takes
        entries in row-major order. But it needs evenly spaced rows, so a delay line is copied."""
        exact = [factor.args[0] if factor.op == "cast" else factor for factor in factors]
        plain = [each.args[0] if each.op == "view" and each.varies else each for each in exact]
        rounded = [self.cast(factor, dtype) for factor in plain]
        return tuple(self.copy(factor) if factor.is_line else factor for factor in rounded)

    def apply(self, op: str, *operands: Value | float, over: Shape = ()) -> Value:
        """A primitive. `over` has the axes that it mixes."""
        primitive, dtype = PRIMITIVES[op], arithmetic_dtype(operands)
        args = tuple(x if isinstance(x, Value) else self.number(x, dtype) for x in operands)
        if primitive.define:
            return primitive.define(self, *args, **({"over": over} if primitive.mixes else {}))
        axes = union(args)
        if op == "inverse":
            return self.inverse(args[0], over)
        if primitive.ordered and over:
            gone = over[:1] if op in SOLVERS else over if op == "logdet" else ()
            return Value(op, args, tuple(a for a in axes if a not in gone), dtype, along=over)
        if primitive.mixes:
            kept = tuple(axis for axis in axes if axis not in over)
            if kept == axes:
                return args[0] * args[1] if op == "dot" else args[0]
            if op == "sum" and args[0].op == "mul":
                return Value("dot", args[0].args, kept, dtype)
            return Value(op, args, kept, dtype)
        simpler = _simplify(op, args, dtype)
        return self.spread(simpler, axes) if simpler else Value(op, args, axes, dtype)


m = Value.m = Operations()

_FOLDS: dict[str, Callable[..., float]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "eq")},
    **{op: getattr(math, op) for op in ("sqrt", "exp", "log", "pow")},
    "div": operator.truediv,
}
_POWERS: dict[Any, Callable[[Value], Value]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    0.5: m.sqrt,
}


def _origin(value: Value, axis: Axis, offset: int, size: int) -> tuple[Value, Axis, int] | None:
    """Where some entries of a slice or a join lie in one of its arguments, if along one axis."""
    if value.op not in ("slice", "join"):
        return None
    if value.op == "slice":
        ((start, own),) = value.spans
        return (value.args[0], value.along[0], start + offset) if own == (axis,) else None
    for part, (start, own) in zip(value.args, value.spans, strict=True):
        if value.along == (axis,) and start <= offset and offset + size <= start + count(own):
            if size == count(own):
                return part, Axis("", size), 0
            return (part, own[0], offset - start) if len(own) == 1 else None
    return None


def _simplify(op: str, args: Sequence[Value], dtype: DType) -> Value | None:
    """A cheaper spelling with the same value and gradient, infinities and NaNs included."""
    known = [arg.number if arg.op == "number" else None for arg in args]
    if op in _FOLDS and None not in known:
        with suppress(ArithmeticError, ValueError):  # Python raises where floats give inf or NaN.
            return m.number(_FOLDS[op](*known), dtype)
    if op in ("mul", "div", "pow") and known[1] == 1:
        return args[0]
    if op == "mul" and known[0] == 1:
        return args[1]
    if op == "pow" and known[1] in _POWERS:
        return _POWERS[known[1]](args[0])
    if op == "where" and known[0] is not None:
        return args[1] if known[0] else args[2]
    return None
