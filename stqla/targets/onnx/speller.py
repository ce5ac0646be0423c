"""Writes ONNX for the coordinatewise primitives, and for rearranging tensors by named axes."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from stqla.primitives import PRIMITIVES, Namespace
from stqla.step.value import DType, Shape, count
from stqla.targets.onnx.graph import GraphWriter, Wire

_COMPARISONS = {"lt": "Less", "gt": "Greater", "eq": "Equal"}
# These have an operator of the same name. Any primitive that is not listed in this file is spelled
# by its `kernel` rule.
_NAMESAKES = """
    add sub mul div pow neg max min abs floor ceil round sqrt exp log sin cos tan atan erf
    sigmoid tanh relu
""".split()  # noqa: SIM905


def _log1p(m: Any, x: Wire) -> Wire:
    """Kahan's formula, in which the quotient undoes the rounding of 1 + x."""
    u = x + 1
    return m.where(m.op("Or", m.eq(u, 1), m.eq(u, inf)), x, m.log(u) * (x / (u - 1)))


# Kernels have these built in, but not every opset does.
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
    """A graph writer that also serves as the namespace `m` of the primitives' rules. A comparison
    gives booleans, which are cast to numbers only where something reads them as numbers."""

    def __init__(self, real: DType, opset: int) -> None:
        super().__init__(opset)
        self.real = real

    def apply(self, op: str, *operands: Any) -> Wire:
        conditions, operands = (operands[:1], operands[1:]) if op == "where" else ((), operands)
        integers = any(isinstance(x, Wire) and x.dtype == "i64" for x in operands)
        dtype: DType = "i64" if integers else self.real
        args = [
            self.cast(x, dtype) if isinstance(x, Wire) else self.constant(x, dtype)
            for x in operands
        ]
        if conditions:
            return self.op("Where", self.cast(conditions[0], "bool"), *args, dtype=dtype)
        if op in _COMPARISONS:
            return self.op(_COMPARISONS[op], *args, dtype="bool")
        # Max and Min take integers only from opset 12.
        if op in _NAMESAKES and not (integers and op in ("max", "min") and self.opset < 12):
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
        if wire.lead < 2:  # A 0 in the shape would copy the batch, but the tracer fails on one.
            return self.op("Reshape", wire, [-1] * wire.lead + [*new])
        return self.op("Reshape", wire, self.shape(*self.extents(wire), *new))

    def extents(self, sequence: Wire) -> tuple[Wire, Wire]:
        """The length and the batch size of a sequence, each as a vector of one entry."""
        shape = self.op("Shape", sequence, dtype="i64", lead=0)
        return self.op("Gather", shape, [0]), self.op("Gather", shape, [1])

    def ordered(self, wire: Wire, axes: Shape, wanted: Shape) -> Wire:
        """A tensor that ends in `axes`, with those in the order that they have in `wanted`."""
        order = [wire.lead + axes.index(axis) for axis in wanted if axis in axes]
        if order == sorted(order):
            return wire
        return self.op("Transpose", wire, perm=[*range(wire.lead), *order])

    def aligned(self, wire: Wire, axes: Shape, wanted: Shape) -> Wire:
        """A tensor that ends in `axes`, as one that broadcasts against one ending in `wanted`."""
        missing = [wire.lead + at for at, axis in enumerate(wanted) if axis not in axes]
        wire = self.ordered(wire, axes, wanted)
        return self.op("Unsqueeze", wire, missing) if missing else wire

    def grouped(self, wire: Wire, axes: Shape, *groups: Shape) -> Wire:
        """Merges each group of axes into one dimension, of size 1 if `axes` has none of them."""
        own = [tuple(axis for axis in group if axis in axes) for group in groups]
        order = sum(own, ())
        return self.reshaped(self.ordered(wire, axes, order), sizes_of(order), [*map(count, own)])

    def ungrouped(self, wire: Wire, axes: Shape, *groups: Shape) -> Wire:
        """Undoes `grouped`."""
        order = sum(groups, ())
        wire = self.reshaped(wire, [*map(count, groups)], sizes_of(order))
        return self.ordered(wire, order, axes)

    def widened(self, wire: Wire, sizes: Sequence[int], extents: Sequence[Wire]) -> Wire:
        """Repeats a tensor over those of the `extents`, time and batch, that it lacks."""
        if wire.lead == len(extents):
            return wire
        return self.op("Expand", wire, self.shape(*extents, *sizes), lead=len(extents))

    def joined(self, wires: Sequence[Wire], axis: int, rank: int, extents: Sequence[Wire]) -> Wire:
        """Concatenates along `axis` of the last `rank` dimensions. Some may lack time or batch."""
        needed = extents[len(extents) - max(wire.lead for wire in wires) :]
        parts = [self.widened(wire, [1] * rank, needed) for wire in wires]
        return self.op("Concat", *parts, axis=len(needed) + axis)
