"""Plans the passes of matrix products, and of their gradients."""

from collections import defaultdict
from collections.abc import Iterable

from stqla.schedule.layouts import as_matrix, as_rows, extents
from stqla.schedule.moves import Mover
from stqla.schedule.plan import Gradients, Product, Products
from stqla.schedule.ref import Ref
from stqla.step.value import Term, Value


class ProductPlanner:
    """Adds its passes to `mover.planned`. `loads` are the places of the values at hand."""

    def __init__(self, mover: Mover) -> None:
        self.mover, self.memory = mover, mover.memory
        self.begun: dict[Value, set[int]] = defaultdict(set)  # the terms that are planned already

    def products(self, values: Iterable[Value], loads: dict[Value, Ref]) -> None:
        """Plans the terms whose operands are at hand, unless they are planned already."""
        turns: dict[int, list[Product]] = defaultdict(list)
        for value in values:
            begun = self.begun[value]
            # Threads divide a result according to a term's repeats and blocks. So terms that
            # differ in those go in separate passes, or two threads could add to one entry.
            shapes: dict[tuple[int, int], int] = {}
            for i, term in enumerate(value.terms):
                if term.operand in loads and i not in begun:
                    turn = shapes.setdefault(extents(term)[:2], len(shapes))
                    result, operand = self.memory.settle(value), self._factor(term, loads)
                    product = self._product(term, result, loads[term.matrix], operand, bool(begun))
                    turns[turn].append(product)
                    begun.add(i)
        self.mover.planned += map(Products, turns.values())

    def gradients(self, matrices: Iterable[Value], loads: dict[Value, Ref]) -> None:
        """Each of the matrices is a sum of outer products, and has their factors as arguments."""
        each = []
        for matrix in matrices:
            for i, pair in enumerate(zip(matrix.args[::2], matrix.args[1::2], strict=True)):
                back, term = Term(matrix, pair[0], True), Term(matrix, pair[1], False)
                left, right = self._factor(back, loads), self._factor(term, loads)
                each.append(self._product(term, left, self.memory.settle(matrix), right, i > 0))
        self.mover.planned.append(Gradients(each))

    def _factor(self, term: Term, loads: dict[Value, Ref]) -> Ref:
        """A place from which a product can read the operand."""
        operand = term.operand
        if not as_rows(loads[operand], extents(term)[0]):
            loads[operand] = self.mover.compacted(operand, loads[operand])
        return loads[operand]

    def _product(self, term: Term, result: Ref, matrix: Ref, operand: Ref, adds: bool) -> Product:
        repeats, blocks, height, width = extents(term)
        left, right = as_rows(result, repeats), as_rows(operand, repeats)
        middle = as_matrix(matrix, self.mover.hardware.spacing)
        assert left and middle and right
        return Product(left, middle, right, repeats, blocks, height, width, term.transposed, adds)
