"""The step Jacobian of a loop: how each state answers to each delayed one, per coordinate."""

from sympy import Expr, S, Symbol

from stqla.analysis.algebra import Algebra, call
from stqla.analysis.classify import Feedback, mixes
from stqla.ir.nodes import Typed, literal
from stqla.primitives import PRIMITIVES

Row = dict[Symbol, Expr]
"""The derivatives that are not 0, by delayed state, such as `h[t-1]`."""

# The entries that may be written out for a loop: so many, and so many more for each operation.
_ENTRIES, _ENTRIES_PER_NODE = 2000, 12


class NoJacobian(Exception):
    """The Jacobian cannot be written per coordinate. The message says why."""


def jacobian(algebra: Algebra, loop: Feedback[Typed]) -> dict[str, Row]:
    """The chain rule, forwards from the delays to the states."""
    cell = algebra.cell
    rows: dict[Typed, Row] = {}
    room = _ENTRIES + _ENTRIES_PER_NODE * len(loop.nodes)
    for node in loop.nodes:
        if node.op == "delay":
            rows[node] = {algebra.value(node): S.One}
            continue
        moving = {
            place: rows[read] for place, read in enumerate(cell.reads[node]) if rows.get(read)
        }
        if moving and mixes(node):
            if node.op == "matmul":
                raise NoJacobian(
                    f"the gradient passes through {node.name}, which can be any matrix"
                )
            raise NoJacobian(f"the gradient passes through {node.op}, which mixes coordinates")
        row: Row = {}
        for place, derivatives in moving.items():
            if (partial := _partial(algebra, node, place)) is not None:
                for state, derivative in derivatives.items():
                    row[state] = algebra.short(row.get(state, 0) + partial * derivative)
        rows[node] = {state: entry for state, entry in row.items() if entry != 0}
        room -= len(row)
        if room < 0:
            raise NoJacobian("the loop couples too many states to write its Jacobian out")
    return {name: rows[cell.values[name]] for name in cell.states(loop.nodes)}


def _partial(algebra: Algebra, node: Typed, place: int) -> Expr | None:
    """The derivative of an operation in one operand, or None if no gradient passes."""
    if node.op == "equation":
        return S.One
    if node.op == "dropout":
        return algebra.mask(node)
    if PRIMITIVES[node.op].slope:  # Its known range is tighter than one worked out from a formula.
        slope = call(f"{node.op}'", *map(algebra.value, node.operands))
        return 1 - slope if place else slope
    if node.op not in ("add", "sub"):
        algebra.value(node)  # This numbers its long parts and masks in the order written.
    rule = PRIMITIVES["mul" if node.op == "outer" else node.op].grads
    assert rule
    derivative = rule(node.m, literal(1), node, *node.operands)[place]
    return None if derivative is None else algebra.value(derivative)
