"""The typing rules T1 to T4, read off a cell's operations as constraints between their types."""

from collections.abc import Collection
from dataclasses import dataclass, field

from stqla.analysis.classify import Feedback
from stqla.analysis.proofs import Gates
from stqla.ir.cell import Cell
from stqla.ir.nodes import Typed
from stqla.primitives import PRIMITIVES

# How readily a reader would call a value a gate. The search tries the likelier operand first.
_PLAIN, _WITHIN_ONE, _FROM_ZERO_TO_ONE, _PARAMETERS_ONLY = range(4)


@dataclass
class Constraints:
    """What the rules ask of the types."""

    ties: list[tuple[Typed, Typed, str]] = field(default_factory=list)  # one type, by this rule
    one_way: list[Typed] = field(default_factory=list)  # `W @ v`: downstream of v
    # `W @ v` where W.T is applied too. Any order of the other types can be extended to these
    # two, so they need only differ.
    two_way: list[Typed] = field(default_factory=list)
    products: Gates = field(default_factory=dict)  # those that have a choice, and the likelier gate
    fixed: Gates = field(default_factory=dict)  # those that have none


def carriers(cell: Cell, node: Typed) -> list[Typed]:
    """The operands that can give their type to the result: not scalars, broadcasts or the like."""
    typing = PRIMITIVES[node.op].typing if node.op in PRIMITIVES else "keep"
    if not node.axes or typing == "free":
        return []
    reads = cell.reads[node]
    operands = {"keep": reads[:1], "where": reads[1:]}.get(typing, reads)
    return [operand for operand in operands if len(operand.axes) == len(node.axes)]


def rule_of(cell: Cell, node: Typed) -> str:
    """What gives a vector its type: T1 to T4, or else "input", "param" or "free"."""
    if node.op in ("input", "param"):
        return node.op
    if node.op == "matmul":
        return "T3"
    count = len(carriers(cell, node))
    if count == 2:
        return "T4" if PRIMITIVES[node.op].typing == "gate" else "T2"
    return "T1" if count else "free"


def constrain(cell: Cell, loops: Collection[Feedback[Typed]]) -> Constraints:
    looped = {node for loop in loops for node in loop.nodes}
    found = Constraints()
    likeness = _gate_likeness(cell)
    inputs: dict[frozenset[str], Typed] = {}
    uses: dict[str, list[Typed]] = {}
    for node in cell.reads:
        rule = rule_of(cell, node)
        if rule == "input" and node.axes:
            found.ties.append((node, inputs.setdefault(frozenset(node.axes), node), "input"))
        elif rule == "T3":
            uses.setdefault(node.name, []).append(node)
        elif rule == "T4":
            left, right = (likeness[operand] for operand in node.operands)
            gate = int(right > left)
            if node in looped and _PARAMETERS_ONLY in (left, right):
                found.fixed[node] = gate
                found.ties.append((node, node.operands[1 - gate], "T4"))
            else:
                found.products[node] = gate
        elif rule in ("T1", "T2"):
            found.ties += [(node, operand, rule) for operand in carriers(cell, node)]
    for name, init in cell.inits.items():
        if init.axes and len(init.expr.axes) == len(init.axes):
            found.ties.append((cell.values[name], init.expr, "init"))
    for name, products in uses.items():
        _constrain_matrix(products, cell.params[name].symmetric, found)
    return found


def ends(product: Typed) -> tuple[Typed, Typed]:
    """The values at A and at B, in a product with a matrix A -> B or with its transpose."""
    [operand] = product.operands
    return (product, operand) if product.transposed else (operand, product)


def _constrain_matrix(uses: list[Typed], symmetric: bool, found: Constraints) -> None:
    first = ends(uses[0])
    for use in uses[1:]:
        found.ties += [(a, b, "T3") for a, b in zip(ends(use), first, strict=True) if a.axes]
    if not all(end.axes for end in first):
        return  # A scalar has no type, so it is neither upstream nor downstream.
    if symmetric:
        found.ties += [(use, use.operands[0], "T3") for use in uses]
    elif len({use.transposed for use in uses}) == 2:
        found.two_way += uses
    else:
        found.one_way += uses


def _gate_likeness(cell: Cell) -> dict[Typed, int]:
    likeness: dict[Typed, int] = {}
    for node, reads in cell.reads.items():
        if node.op in ("input", "delay"):
            likeness[node] = _PLAIN
            continue
        likeness[node] = min((likeness[read] for read in reads), default=_PARAMETERS_ONLY)
        if likeness[node] == _PARAMETERS_ONLY:
            continue
        if node.op == "matmul":
            likeness[node] = _PLAIN
        elif node.op in PRIMITIVES and PRIMITIVES[node.op].bounds[1] == 1:
            likeness[node] = _WITHIN_ONE if PRIMITIVES[node.op].bounds[0] else _FROM_ZERO_TO_ONE
    return likeness
