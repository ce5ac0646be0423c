"""The step Jacobian of a loop: each state's derivative in each delayed one, for one coordinate."""

from sympy import Expr, S, Symbol

from stqla.analysis.algebra.expressions import Algebra
from stqla.analysis.algebra.symbols import call
from stqla.analysis.classify import Feedback, mixes
from stqla.analysis.packing.blocks import states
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
    # Only on a dense loop can a reshape take an entry to another place.
    permutes = loop.kind == "dense" and not algebra.only_renames
    for node in loop.nodes:
        if node.op == "delay":
            rows[node] = {algebra.value(node): S.One}
            continue
        reads = enumerate(cell.reads[node])
        moving = {place: rows[read] for place, read in reads if rows.get(read)}
        if moving and (reason := _obstacle(node, permutes)):
            raise NoJacobian(f"the gradient passes through {reason}")
        row: Row = {}
        for place, derivatives in moving.items():
            if (partial := _partial(algebra, node, place)) is not None:
                for state, derivative in derivatives.items():
                    if node.op == "reshape":
                        derivative = algebra.reshaped(node, derivative)
                    row[state] = algebra.short(row.get(state, 0) + partial * derivative)
        rows[node] = {state: entry for state, entry in row.items() if entry != 0}
        room -= len(row)
        if room < 0:
            raise NoJacobian("the loop couples too many states to write its Jacobian out")
    return {name: rows[cell.values[name]] for name in states(cell, loop.nodes)}


def _obstacle(node: Typed, permutes: bool) -> str:
    """What keeps an operation's derivative from being one number for each coordinate."""
    if node.op == "matmul":
        return f"{node.matrix}, which can be any matrix"
    if mixes(node):
        return f"{node.name}, which mixes coordinates"
    if node.op == "window" or (node.op == "reshape" and permutes):
        return f"{node.op}, which moves coordinates"
    is_complex = node.complex or any(operand.complex for operand in node.operands)
    if is_complex and node.op in ("complex", "real", "imag", "conj", "abs"):
        return f"{node.op}, which has no complex derivative"
    return ""


def _partial(algebra: Algebra, node: Typed, place: int) -> Expr | None:
    """The derivative of an operation in one operand, or None if no gradient passes."""
    if node.op in ("dropout", "locked_dropout"):
        return algebra.draw(node)
    if node.op == "noise":
        if node.name == "bernoulli":
            return None
        return algebra.draw(node) if place else 1 - algebra.draw(node) * int(node.name == "uniform")
    if node.op not in PRIMITIVES or node.op in ("real", "conj"):  # Here their operands are real.
        return S.One
    if node.op == "imag":
        return None
    record = PRIMITIVES["mul" if node.op == "outer" else node.op]
    if record.slope:  # Its known range is tighter than one worked out from a formula.
        slope = call(f"{node.op}'", *map(algebra.value, node.operands))
        return 1 - slope if place else slope
    if node.op not in ("add", "sub"):
        algebra.value(node)  # So its abbreviations and masks are numbered in the order written.
    if record.define:
        return _through(algebra, record.define(node.m, *node.operands), node.operands, place)
    assert record.grads
    derivative = record.grads(node.m, literal(1), node, *node.operands)[place]
    return None if derivative is None else algebra.value(derivative)


def _through(algebra: Algebra, node: Typed, arguments: tuple[Typed, ...], place: int) -> Expr:
    """The derivative of a function's definition, which is a few operations deep, in an argument."""
    if node in arguments:
        return S(int(node is arguments[place]))
    total = S.Zero
    for at, operand in enumerate(node.operands):
        inner = _through(algebra, operand, arguments, place)
        if inner != 0 and (outer := _partial(algebra, node, at)) is not None:
            total += outer * inner
    return total
