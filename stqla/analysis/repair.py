"""The change that Balduzzi and Ghifary make: each `V @ h[t-1]` on a loop reads `x[t-1]` instead."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

from stqla.analysis.classify import separate
from stqla.catalog import read
from stqla.diagnostics import CellError, Span
from stqla.ir import printer
from stqla.ir.cell import Cell
from stqla.ir.nodes import Delay, Join, Reach, Typed, fold
from stqla.ir.typed import Definition

Delays = dict[Typed, int | str]
"""Some values, and how many steps back each one reads."""

_COPIES = ("equation", "reshape", "piece", "at")
_DOTTED = re.compile(r"(?<![\w.])[^\W\d]\w*(?:\.(?!T\b)\w+)+")  # a name such as `u.W`, not `W.T`


class Rewiring(NamedTuple):
    """A product, and what it reads in place of each value: its operand, or a part of that."""

    product: Typed
    reads: dict[Typed, Typed]


class Repair(NamedTuple):
    cell: Cell
    changes: list[Rewiring]


def candidates(cell: Cell, blamed: Collection[Span]) -> Iterator[Repair]:
    """Valid cells with that change to products at these places, the most faithful first."""
    first, axes = next(iter(cell.inputs.items()))
    products = [node for node in cell.reads if node.op == "matmul" and node.span in blamed]
    for delays in _delayed_states(cell):
        changes = []
        for product in products:
            operands = (_join_read_by(cell, product) or product).operands
            if reads := {n: Delay(first, axes, (), delays[n]) for n in operands if n in delays}:
                changes.append(Rewiring(product, reads))
        if changes:
            with suppress(CellError):  # A matrix with other uses may not be able to read the input.
                yield _rewire(cell, changes)


def _delayed_states(cell: Cell) -> tuple[Delays, Delays]:
    """The values that are a loop's delayed state. Then those, along with all that read one with no
    matrix between, as `r * h[t-1]` does."""
    exact: Delays = {}
    loose: Delays = {}
    for loop in separate(cell.reads, cell.reads.__getitem__).loops:
        nodes = sorted(loop.nodes, key=cell.position.__getitem__)
        for node, reads in cell.reads_among(nodes).items():
            if node.op == "delay":
                if not isinstance(node.steps, Reach):
                    exact[node] = loose[node] = node.steps
            elif node.op in _COPIES and reads[0] in exact:
                exact[node] = loose[node] = exact[reads[0]]
            elif node.op != "matmul" and (steps := [loose[n] for n in reads if n in loose]):
                loose[node] = steps[0]
    return exact, loose


def _join_read_by(cell: Cell, product: Typed) -> Typed | None:
    [node] = product.operands
    while node.op in ("equation", "reshape"):
        [node] = cell.reads[node]
    return node if node.op == "join" else None


def _rewire(cell: Cell, changes: list[Rewiring]) -> Repair:
    """Changes the nodes and the matrices' shapes, then prints the cell and parses it again."""
    params, sizes, rewired = dict(cell.params), dict(cell.sizes), {}
    spaces: dict[tuple, str] = {}  # a new one for each way of joining
    for product, reads in changes:
        [operand, *_] = reads.values()
        if join := _join_read_by(cell, product):
            parts = tuple(reads.get(part, part) for part in join.operands)
            layout = tuple(part.axes for part in parts)
            space = spaces.setdefault(layout, f"Z._{len(spaces) + 1}")
            sizes[space] = Definition(reduce(add, map(Typed.m.count, layout)), (), False)
            operand = Join("", (space,), parts, layout)
        for name in (matrix.name for matrix in product.matrices):
            params[name] = replace(
                params[name], source=operand.axes, axes=product.axes, per=(), symmetric=False
            )
        weights = fold(product.weights, _untransposed)
        rewired[product] = product.but(operands=(operand,), detail=weights)

    def rebuild(node: Typed, operands: Sequence[Typed]) -> Typed:
        return rewired.get(node) or node.func(*operands)

    equations = {n: old._replace(expr=fold(old.expr, rebuild)) for n, old in cell.equations.items()}
    name = f"{cell.name}_repaired"
    text = printer.source(replace(cell, name=name, params=params, sizes=sizes, equations=equations))
    names = _plain_names(text)
    # Reading drops whatever no longer reaches an output, and reading again drops it from the text.
    repaired = read(str(read(_DOTTED.sub(lambda found: names[found[0]], text))))
    left = (c for c in changes if names.get(c.product.name, c.product.name) in repaired.params)
    return Repair(repaired, list(left))


def _untransposed(node: Typed, operands: Sequence[Typed]) -> Typed:
    return node.but(detail=False) if node.op == "weights" else node.func(*operands)


def _plain_names(text: str) -> dict[str, str]:
    """For each name from within a function or an instance, a new one that source may hold."""
    taken, names = set(re.findall(r"\w+", text)), {}
    for dotted in dict.fromkeys(_DOTTED.findall(text)):
        name = re.sub(r"\._?", "_", dotted)
        while name in taken:
            name += "_"
        taken.add(name)
        names[dotted] = name
    return names
