"""The typing rules T1 to T4, read off a cell's operations as constraints between their types."""

from collections.abc import Container
from dataclasses import dataclass, field

from stqla.analysis.proofs import Gates
from stqla.ir.nodes import Typed
from stqla.ir.typed import TypedCell
from stqla.primitives import PRIMITIVES

# How readily a reader would call a value a gate. The search tries the likelier operand first.
_PLAIN, _WITHIN_ONE, _FROM_ZERO_TO_ONE, _PARAMETERS_ONLY = range(4)
_BOUNDED: dict[object, int] = {(-1, 1): _WITHIN_ONE, (0, 1): _FROM_ZERO_TO_ONE}
_CHANGE_SPACE = ("reshape", "window", "recut", "portion")  # and keep the basis


@dataclass
class Constraints:
    """What the rules ask of the types."""

    ties: list[tuple[Typed, Typed, str]] = field(default_factory=list)  # one type, by this rule
    one_way: list[Typed] = field(default_factory=list)  # `W @ v`: downstream of v
    # `W @ v` where W.T is applied too. Either end may be upstream, and one of the two choices
    # fits any order of the other types. So the two ends need only differ.
    two_way: list[Typed] = field(default_factory=list)
    products: Gates = field(default_factory=dict)  # those that have a choice, and the likelier gate
    fixed: Gates = field(default_factory=dict)  # those that have none


def _typing(node: Typed) -> str:
    """How an operation is typed, in the words of the primitives' records."""
    if node.op in PRIMITIVES:
        return PRIMITIVES[node.op].typing
    if node.op == "noise":  # The deviation of a normal draw gates it.
        return "keep" if node.name == "normal" else "same"
    return {"recut": "same", "portion": "where", "gather": "free"}.get(node.op, "keep")


def carriers(cell: TypedCell, node: Typed) -> list[Typed]:
    """The operands that can give their type to the result: not scalars, broadcasts or the like."""
    typing = _typing(node)
    if not node.axes or typing == "free":
        return []
    reads = cell.reads[node]
    operands = {"keep": reads[:1], "where": reads[1:]}.get(typing, reads)
    if node.op in _CHANGE_SPACE:
        return [operand for operand in operands if operand.axes]
    return [operand for operand in operands if len(operand.axes) == len(node.axes)]


def rule_of(cell: TypedCell, node: Typed) -> str:
    """What gives a vector its type: T1 to T4, or else "input", "param" or "free"."""
    if node.op in ("input", "param"):
        return node.op
    if node.op == "matmul":
        return "T3"
    count = len(carriers(cell, node))
    if count > 1:
        return "T4" if _typing(node) == "gate" else "T2"
    return "T1" if count else "free"


def constrain(cell: TypedCell, looped: Container[Typed]) -> Constraints:
    """The constraints of a cell, given the values that lie on its loops."""
    found = Constraints()
    likeness = _gate_likeness(cell)
    inputs: dict[frozenset[str], Typed] = {}  # the first of each space
    uses: dict[str, list[tuple[Typed, Typed]]] = {}
    for node in cell.reads:
        rule = rule_of(cell, node)
        if rule == "input" and node.axes:
            found.ties.append((node, inputs.setdefault(frozenset(node.axes), node), "input"))
        elif rule == "T3":
            for matrix in node.matrices:
                uses.setdefault(matrix.name, []).append((node, matrix))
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
        if node.op == "spread" and node.axes and node.like in cell.reads:
            found.ties.append((node, node.like, "like"))
    for name, init in cell.inits.items():
        if init.axes and len(init.expr.axes) == len(init.axes):
            found.ties.append((cell.values[name], init.expr, "init"))
    for each in uses.values():
        _constrain_matrix(cell, each, found)
    # A product with several matrices is bound by the strictest of them.
    one_way = dict.fromkeys(found.one_way)
    found.two_way = [product for product in dict.fromkeys(found.two_way) if product not in one_way]
    found.one_way = list(one_way)
    return found


def ends(cell: TypedCell, product: Typed, matrix: Typed) -> list[Typed | None]:
    """The values at A and at B of one matrix A -> B of a product, and None at a scalar end."""
    values = (product, *product.operands) if matrix.transposed else (*product.operands, product)
    spaces = cell.params[matrix.name].ends(transposed=False)
    return [value if axes else None for value, axes in zip(values, spaces, strict=True)]


def _constrain_matrix(cell: TypedCell, uses: list[tuple[Typed, Typed]], found: Constraints) -> None:
    """Each use is a product, and this matrix within it."""
    first = ends(cell, *uses[0])
    for use in uses[1:]:
        pairs = zip(ends(cell, *use), first, strict=True)
        found.ties += [(a, b, "T3") for a, b in pairs if a is not None and b is not None]
    if None in first:
        return  # A scalar has no type, so it is neither upstream nor downstream.
    products = [product for product, _ in uses]
    if cell.params[uses[0][1].name].symmetric:
        found.ties += [(product, product.operands[0], "T3") for product in products]
    elif len({matrix.transposed for _, matrix in uses}) == 2:
        found.two_way += products
    else:
        found.one_way += products


def _gate_likeness(cell: TypedCell) -> dict[Typed, int]:
    """A value is as likely a gate as the least likely of its operands, unless it is bounded."""
    likeness: dict[Typed, int] = {}
    for node, reads in cell.reads.items():
        if node.op in ("input", "delay", "noise"):
            likeness[node] = _PLAIN
            continue
        likeness[node] = min((likeness[read] for read in reads), default=_PARAMETERS_ONLY)
        if likeness[node] != _PARAMETERS_ONLY:
            bounds = PRIMITIVES[node.op].bounds if node.op in PRIMITIVES else None
            likeness[node] = _PLAIN if node.op == "matmul" else _BOUNDED.get(bounds, likeness[node])
    return likeness
