"""Prints the IR as source, with every parameter's shape stated."""

from collections.abc import Sequence
from decimal import Context
from fractions import Fraction
from itertools import groupby

from stqla.ir import nodes
from stqla.ir.cell import Cell, Param
from stqla.ir.nodes import Axes
from stqla.ir.scope import spell
from stqla.primitives import PRIMITIVES
from stqla.syntax.files import MAX_DIGITS

COMPARISON, SUM, PRODUCT, FACTOR, ATOM = range(5)
_LEVELS = {"add": SUM, "sub": SUM, "mul": PRODUCT, "div": PRODUCT}

Printed = tuple[str, int]
"""Some text, and how tightly it binds."""


def source(cell: Cell) -> str:
    declarations = []
    ports = {axis for axes in (*cell.inputs.values(), *cell.outputs.values()) for axis in axes}
    implied = True  # the spaces that need no statement come first
    for name, size in cell.sizes.items():
        if size:
            declarations.append(f"size {name} = {expression(size.expr)}")
        elif name not in ("X", "H") and not (implied and name in ports and name in cell.spans):
            declarations.append(f"size {name}")
        implied &= name in ("X", "H") or not declarations
    declarations += [f"const {name} = {expression(c.expr)}" for name, c in cell.consts.items()]
    for (keyword, rest), params in groupby(cell.params.values(), _declaration):
        declarations.append(f"{keyword} {', '.join(param.name for param in params)}: {rest}")
    declarations += [f"init {name} = {expression(init.expr)}" for name, init in cell.inits.items()]
    equations = []
    for name, equation in cell.equations.items():
        stated = equation.stated and name not in cell.outputs
        left = f"{name}: {spell(equation.axes)}" if stated else name
        equations.append(f"{left} = {expression(equation.expr)}")
    body = [*declarations, *[""] * bool(declarations), *equations]
    header = f"cell {cell.name}({_ports(cell.inputs)}) -> {_ports(cell.outputs)}"
    return "\n".join([header, *(f"  {line}".rstrip() for line in body)]) + "\n"


def shape(param: Param) -> str:
    """A parameter's annotation."""
    if param.symmetric:
        return "symmetric"
    if param.source is None:
        return spell(param.axes)
    per = f" per {spell(param.per)}" if param.per else ""
    return f"{spell(param.source)} -> {spell(param.axes)}{per}"


def expression(expr: nodes.Typed) -> str:
    return nodes.fold(expr, _print)[0]


def _ports(ports: dict[str, Axes]) -> str:
    return ", ".join(f"{name}: {spell(axes)}" for name, axes in ports.items())


def _declaration(param: Param) -> tuple[str, str]:
    initial = "" if param.initial is None else f" = {expression(param.initial)}"
    return "param" if param.learned else "buffer", shape(param) + initial


def _at(level: int, printed: Printed) -> str:
    return printed[0] if printed[1] >= level else f"({printed[0]})"


def _decimal(value: Fraction) -> str:
    """A literal was written in decimal, so this is exact."""
    context = Context(prec=MAX_DIGITS)
    number = context.normalize(context.divide(value.numerator, value.denominator))
    return f"{number:f}" if -5 < number.adjusted() < 16 else f"{number:e}"


def _print(node: nodes.Typed, operands: Sequence[Printed]) -> Printed:
    name = node.name
    if isinstance(node, nodes.Number):
        return name or _decimal(Fraction(node.value)), ATOM
    if isinstance(node, nodes.Delay):
        return f"{name}[t-{node.steps}]", ATOM
    if isinstance(node, nodes.Index):
        return f"index({name})", ATOM
    if isinstance(node, nodes.MatMul):
        return f"{name}{'.T' * node.transposed} @ {_at(FACTOR, operands[0])}", FACTOR
    if not operands:
        return name, ATOM
    symbol = PRIMITIVES[name].symbol if isinstance(node, nodes.Apply) else ""
    if not symbol:
        over = node.over if isinstance(node, nodes.Apply) and len(node.operands[0].axes) > 1 else ()
        return f"{name}({', '.join([*(text for text, _ in operands), *over])})", ATOM
    if len(operands) == 1:
        return symbol + _at(FACTOR, operands[0]), FACTOR
    if name == "pow":
        return f"{_at(ATOM, operands[0])} ** {_at(FACTOR, operands[1])}", FACTOR
    level = _LEVELS.get(name, COMPARISON)
    return f"{_at(max(level, SUM), operands[0])} {symbol} {_at(level + 1, operands[1])}", level
