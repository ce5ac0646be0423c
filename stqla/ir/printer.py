"""Prints a cell as source, with every parameter's shape stated."""

from itertools import groupby

from stqla.ir.nodes import Axes, spell
from stqla.ir.typed import Param, TypedCell


def source(cell: TypedCell) -> str:
    declarations = []
    ports = {axis for axes in (*cell.inputs.values(), *cell.outputs.values()) for axis in axes}
    # A space that the header names needs no statement, unless one that has a statement precedes it:
    # the order of the spaces is that of inferred axes.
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
    equations = []
    for name, equation in cell.equations.items():
        stated = equation.stated and name not in cell.outputs
        left = f"{name}: {spell(equation.axes)}" if stated else name
        equations.append(f"{left} = {equation.expr}")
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


def _ports(ports: dict[str, Axes]) -> str:
    return ", ".join(f"{name}: {spell(axes)}" for name, axes in ports.items())


def _declaration(param: Param) -> tuple[str, str]:
    initial = "" if param.initial is None else f" = {param.initial}"
    return "param" if param.learned else "buffer", shape(param) + initial
