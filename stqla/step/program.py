"""The step program: what one layer computes in one step, for one row of the batch.

Every back end runs this form, and its adjoint is another of the same form. Values are indexed by
named axes, and an operand broadcasts over those that it lacks.
"""

import math
import operator
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

from stqla.graphs import components, reachable
from stqla.ir.nodes import Axes
from stqla.primitives import PRIMITIVES, Arithmetic


@dataclass(eq=False, repr=False)
class Value(Arithmetic):
    """One instruction and its result. Equal instructions are one object.

    op          data          meaning
    number      the float
    param       its name      a vector or scalar parameter
    matrix      a `Matrix`    the matrix parameter `name`; or, when it has arguments, made of them
    input       its name      one step of a sequence that the caller supplies
    past        (name, lag)   a state: what `Program.states` gave for it a step ago
    linear      a flag each   W₁ @ v₁ + W₂ @ v₂ + ... for the arguments W₁, v₁, W₂, v₂, ...,
                              with each matrix transposed where its flag is true
    spread                    its argument, broadcast or reordered to `axes`
    sum, amax                 its argument, reduced over the axes that are missing from `axes`
    else                      the coordinatewise primitive of that name

    An adjoint has two more, which sum over all steps and rows:

    total       (weight, n)   its argument: the nth part of any gradient, which is this weight's
    gradient    (matrix, n)   likewise, the outer product of its two arguments
    """

    m: "Builder"
    id: int  # greater than that of every argument
    op: str
    args: tuple["Value", ...]
    axes: Axes
    data: Any
    varies: bool  # with the step and the row; the rest comes from parameters alone

    @property
    def terms(self) -> list["Term"]:
        """The products that a `linear` adds up."""
        return list(zip(self.args[::2], self.args[1::2], self.data, strict=True))

    @property
    def over(self) -> Axes:
        """The axes that a reduction removes."""
        if self.op not in ("sum", "amax"):
            return ()
        return tuple(axis for axis in self.args[0].axes if axis not in self.axes)

    def __lt__(self, other: "Value") -> bool:
        return self.id < other.id

    def __repr__(self) -> str:
        operands = [f"v{arg.id}" for arg in self.args] + [repr(self.data)] * (self.data is not None)
        return f"v{self.id}[{','.join(self.axes)}] = {self.op}({', '.join(operands)})"


Term = tuple[Value, Value, bool]
"""A matrix, its operand, and whether the matrix is transposed."""


@dataclass(frozen=True)
class Matrix:
    """Maps (*per, *source) to (*per, *target). Stored (out, in), or (blocks, out, in) with `per`.

    It is the parameter `name`, or its symmetric part, or else the sum of its value's arguments.
    """

    name: str
    target: Axes
    source: Axes
    per: Axes = ()
    symmetric: bool = False

    def ends(self, transposed: bool) -> tuple[Axes, Axes]:
        """The axes of a product's operand and of its result."""
        source, target = self.per + self.source, self.per + self.target
        return (target, source) if transposed else (source, target)


class Builder:
    """Makes values. This is the namespace `m` that the primitives' rules are written against."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = dict(sizes)
        self._made: dict[tuple[Any, ...], Value] = {}

    def make(self, op: str, args: Iterable[Value], axes: Axes, data: Any = None) -> Value:
        args = tuple(args)
        # The text of a number tells 0.0 from -0.0.
        key = (op, args, axes, repr(data) if op == "number" else data)
        if key not in self._made:
            varies = op in ("input", "past") or any(arg.varies for arg in args)
            self._made[key] = Value(self, len(self._made), op, args, axes, data, varies)
        return self._made[key]

    def number(self, number: Value | Fraction | float) -> Value:
        return number if isinstance(number, Value) else self.make("number", (), (), float(number))

    def count(self, axes: Axes) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def spread(self, value: Value, axes: Axes) -> Value:
        return value if value.axes == axes else self.make("spread", [value], axes)

    def copy(self, value: Value) -> Value:
        """The value under another identity, so that it can be stored apart."""
        return self.make("spread", [value], value.axes)

    def linear(self, terms: Iterable[Term]) -> Value:
        args, flags = [], []
        for matrix, operand, transposed in terms:
            source, target = matrix.data.ends(transposed)
            args += [matrix, self.spread(operand, source)]
            flags.append(transposed)
        return self.make("linear", args, target, tuple(flags))

    def apply(self, op: str, *operands: Value | float, over: Axes = ()) -> Value:
        primitive, args = PRIMITIVES[op], [self.number(operand) for operand in operands]
        if primitive.define:
            return primitive.define(self, *args, *([over] if primitive.mixes else []))
        if primitive.mixes:
            kept = tuple(axis for axis in args[0].axes if axis not in over)
            return args[0] if kept == args[0].axes else self.make(op, args, kept)
        widest_first = sorted(args, key=lambda arg: -len(arg.axes))
        axes = tuple(dict.fromkeys(axis for arg in widest_first for axis in arg.axes))
        simpler = simplify(self, op, args)
        return self.spread(simpler, axes) if simpler else self.make(op, args, axes)

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if op not in PRIMITIVES:
            raise AttributeError(op)
        return lambda *operands, **options: self.apply(op, *operands, **options)


_FOLDS: dict[str, Callable[..., float]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "eq")},
    **{op: getattr(math, op) for op in ("sqrt", "exp", "log", "pow")},
    "div": operator.truediv,
}
_POWERS: dict[Any, Callable[[Builder, Value], Value]] = {
    2: lambda m, x: x * x,
    3: lambda m, x: x * x * x,
    4: lambda m, x: (x * x) * (x * x),
    0.5: lambda m, x: m.sqrt(x),
}


def simplify(m: Builder, op: str, args: list[Value]) -> Value | None:
    """A cheaper spelling with the same value and gradient, infinities and NaNs included."""
    known = [arg.data if arg.op == "number" else None for arg in args]
    if op in _FOLDS and None not in known:
        with suppress(ArithmeticError, ValueError):  # Python raises where floats give inf or NaN.
            return m.number(_FOLDS[op](*known))
    if op in ("mul", "div", "pow") and known[1] == 1:
        return args[0]
    if op == "mul" and known[0] == 1:
        return args[1]
    if op == "pow" and known[1] in _POWERS:
        return _POWERS[known[1]](m, args[0])
    if op == "where" and known[0] is not None:
        return args[1] if known[0] else args[2]
    return None


@dataclass(frozen=True)
class Program:
    """For each step in order: read `inputs` and the states, write `outputs`, update the states."""

    m: Builder
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    states: dict[Value, Value] = field(default_factory=dict)  # each `past`, and its next value
    # An adjoint runs backwards in time, but for these states, which it takes from the forward run.
    replayed: frozenset[Value] = frozenset()

    def sources(self, value: Value) -> tuple[Value, ...]:
        """What a value is computed from, in this step or the one before."""
        return (self.states[value],) if value in self.states else value.args

    @cached_property
    def values(self) -> list[Value]:
        """Every value that is needed, each after its arguments."""
        return sorted(reachable([*self.outputs, *self.states], self.sources))

    @cached_property
    def groups(self) -> list[list[Value]]:
        """The values in an order that can run over whole sequences. A loop is one group."""
        return [sorted(group) for group in components(self.values, self.sources)]

    @cached_property
    def weights(self) -> tuple[Value, ...]:
        """What the steps read that comes from parameters alone, and so is computed once a call."""
        read = {source for value in self.values if value.varies for source in self.sources(value)}
        read.update(self.outputs)
        return tuple(sorted(v for v in read if not v.varies and v.op != "number"))

    def __str__(self) -> str:
        lines = [repr(value) for value in self.values]
        lines += [f"next v{past.id} = v{new.id}" for past, new in self.states.items()]
        return "\n".join([*lines, "output " + ", ".join(f"v{v.id}" for v in self.outputs)])
