"""The change that Balduzzi and Ghifary make: each `V @ h[t-1]` on a loop reads `x[t-1]` instead."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from stqla.analysis.classify import Feedback
from stqla.catalog import read
from stqla.diagnostics import CellError
from stqla.ir.cell import Cell
from stqla.ir.nodes import Delay, MatMul, Typed, Weights, fold

Delays = dict[Typed, int | str]
"""Some values, and how many steps back each one reads."""


def candidates(cell: Cell, loops: Collection[Feedback[Typed]]) -> Iterator[Cell]:
    """Valid cells with that change, the most faithful first. The caller judges them."""
    plain: Delays = {}  # the values that are a loop's state
    mixed: Delays = {}  # also those that read one with no matrix between, as `r * h[t-1]` does
    products = []
    for loop in loops:
        for node, reads in cell.reads_among(loop.nodes).items():
            if node.op == "delay":
                plain[node] = mixed[node] = node.steps
            elif node.op == "matmul":
                products.append(node)
            elif node.op == "equation" and reads[0] in plain:
                plain[node] = mixed[node] = plain[reads[0]]
            elif steps := [mixed[operand] for operand in reads if operand in mixed]:
                mixed[node] = steps[0]
    for states in (plain, mixed):
        if changed := {p: states[p.operands[0]] for p in products if p.operands[0] in states}:
            # A matrix that has other uses may not be able to read the input's space.
            with suppress(CellError):
                yield _rewire(cell, changed)


def _rewire(cell: Cell, changed: Delays) -> Cell:
    first, axes = next(iter(cell.inputs.items()))
    params, rewired = dict(cell.params), {}
    for product, steps in changed.items():
        name = product.name
        params[name] = replace(
            params[name], source=axes, axes=product.axes, per=(), symmetric=False
        )
        operand, weights = Delay(first, axes, (), steps), Weights(name, detail=False)
        rewired[product] = MatMul(name, product.axes, (operand,), weights)

    def rebuild(node: Typed, operands: Sequence[Typed]) -> Typed:
        return rewired.get(node) or node.func(*operands)

    equations = {n: old._replace(expr=fold(old.expr, rebuild)) for n, old in cell.equations.items()}
    draft = replace(cell, name=f"{cell.name}_repaired", params=params, equations=equations)
    # Reading drops whatever no longer reaches an output, and reading again drops it from the text.
    return read(str(read(str(draft))))
