"""Prints a cell as source, with every parameter's shape stated."""

from itertools import groupby

from stqla.ir.nodes import Axes, Piece, spell
from stqla.ir.typed import Param, TypedCell


def source(cell: TypedCell) -> str:
    declarations = []
    ports = {axis for axes in (*cell.inputs.values(), *cell.outputs.values()) for axis in axes}
    # A space that the header names needs no statement. But such spaces come first, so one that
    # follows a declared space is declared too, or inferred axes would change their order.
    implied = True
    for name, size in cell.sizes.items():
        if size:
            declarations.append(f"size {name} = {size.expr}")
        elif name not in ("X", "H") and not (implied and name in ports and name in cell.spans):
            declarations.append(f"size {name}")
        implied &= name in ("X", "H") or not declarations
    declarations += [f"const {name} = {c.expr}" for name, c in cell.consts.items()]
    for (keyword, rest), params in groupby(cell.params.values(), _declaration):
        declarations.append(f"{keyword} {', '.join(param.name for param in params)}: {rest}")
    declarations += [f"init {name} = {init.expr}" for name, init in cell.inits.items()]
    declarations += [f"assume {assumption}" for assumption in cell.assumptions]
    equations = [_equation(cell, name) for name in cell.equations]
    body = [*declarations, "", *equations] if declarations else equations
    return "\n".join([header(cell), *(f"  {line}".rstrip() for line in body)]) + "\n"


def header(cell: TypedCell) -> str:
    inputs = _ports(cell.inputs, cell.statics)
    return f"cell {cell.name}({inputs}) -> {_ports(cell.outputs)}"


def shape(param: Param) -> str:
    """A parameter's annotation."""
    kind = "complex " * param.complex
    if param.symmetric:
        return f"{kind}symmetric"
    if param.source is None:
        return kind + spell(param.axes)
    per = f" per {spell(param.per)}" if param.per else ""
    return f"{kind}{spell(param.source)} -> {spell(param.axes)}{per}"


def _ports(ports: dict[str, Axes], statics: tuple[str, ...] = ()) -> str:
    return ", ".join(f"{n}: {spell(axes)}{' static' * (n in statics)}" for n, axes in ports.items())


def _equation(cell: TypedCell, name: str) -> str:
    expr, axes, stated = cell.equations[name]
    left = name
    if stated and name not in cell.outputs:
        left += f": {'complex ' * cell.values[name].complex}{spell(axes)}"
    if isinstance(expr, Piece):
        targets = (left if place == expr.place else "_" for place in range(len(expr.parts)))
        arguments = [str(expr.operands[0]), *map(spell, expr.parts)]
        return f"{', '.join(targets)} = split({', '.join(arguments)})"
    return f"{left} = {expr}"


def _declaration(param: Param) -> tuple[str, str]:
    initial = "" if param.initial is None else f" = {param.initial}"
    return "param" if param.learned else "buffer", shape(param) + initial
