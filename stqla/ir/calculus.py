"""Substitution and differentiation. Both take typed nodes and give typed nodes, unsimplified."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from stqla.graphs import components
from stqla.ir.nodes import Apply, Number, Typed
from stqla.primitives import PRIMITIVES, Arithmetic

ZERO, ONE = (Number("", detail=Fraction(value)) for value in (0, 1))


def substitute(root: Typed, replacements: Mapping[Typed, Typed]) -> Typed:
    """The expression with some nodes replaced. Unlike `xreplace`, it visits a shared part once."""
    made: dict[Typed, Typed] = {}
    for [node] in components([root], lambda node: node.operands):
        made[node] = replacements.get(node) or node.func(*(made[arg] for arg in node.operands))
    return made[root]


def pull_back(node: Typed, gradient: Typed = ONE) -> list[Typed | None]:
    """Each operand's gradient, or None, given the gradient of a coordinatewise operation's result.

    The gradient of an operand that was broadcast is not yet summed over the axes that it lacks.
    """
    rule = PRIMITIVES["mul" if node.op == "outer" else node.op].grads
    assert rule
    found = rule(_Operand.m, *map(_Operand, (gradient, node, *node.operands)))
    return [each and each.node for each in found]


class _NodeBuilder:
    """The namespace `m` of the primitives' rules, for typed nodes."""

    def __getattr__(self, op: str) -> Callable[..., "_Operand"]:
        return partial(self.apply, op)

    def apply(self, op: str, *args: Any) -> "_Operand":
        operands = tuple(
            arg.node if isinstance(arg, _Operand) else Number("", detail=Fraction(arg))
            for arg in args
        )
        axes = tuple(dict.fromkeys(axis for operand in operands for axis in operand.axes))
        return _Operand(Apply(op, axes, operands, ()))


@dataclass
class _Operand(Arithmetic):
    """A node whose arithmetic builds more nodes, where SymPy's own would simplify."""

    node: Typed
    m = _NodeBuilder()
