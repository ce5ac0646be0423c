"""Substitution and differentiation. Both take typed nodes and give typed nodes, unsimplified."""

from collections.abc import Mapping

from stqla.graphs import postorder
from stqla.ir.nodes import Typed, literal
from stqla.primitives import PRIMITIVES

ZERO, ONE = literal(0), literal(1)


def substitute(root: Typed, replacements: Mapping[Typed, Typed]) -> Typed:
    """The expression with some nodes replaced. Unlike `xreplace`, it visits a shared part once."""
    made: dict[Typed, Typed] = {}
    for node in postorder([root], lambda node: node.operands):
        made[node] = replacements.get(node) or node.func(*(made[arg] for arg in node.operands))
    return made[root]


def pull_back(node: Typed, gradient: Typed = ONE) -> tuple[Typed | None, ...]:
    """Each operand's gradient, or None, given the gradient of a coordinatewise operation's result.

    The gradient of an operand that was broadcast is not yet summed over the axes that it lacks.
    """
    rule = PRIMITIVES["mul" if node.op == "outer" else node.op].grads
    assert rule
    return rule(node.m, gradient, node, *node.operands)
