"""Rewrites a step program into the form that C is written from.

Afterwards each product has one matrix, and whatever is read in row-major order lies so in memory.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from stqla.step.program import Program, rebuild
from stqla.step.value import Label, Shape, Term, Value, count, m
from stqla.step.walks import FEW_LANES

ALIASES = ("view", "slice")  # These are read from their argument's memory.
FLAT_RATIO = 4  # A matrix with few rows and this many times more columns is summed along its rows.


def root(value: Value) -> Value:
    while value.op in ALIASES:
        value = value.args[0]
    return value


def groups_of(product: Value) -> int:
    """How many vectors a product multiplies, over its blocks and its shared axes."""
    return count(product.axes) // product.args[0].axes[-2].size


class Rewriter:
    """It adds the weights that it derives to `weights`, and the new values to `names`."""

    def __init__(self, weights: dict[str, np.ndarray], names: dict[Value, str]) -> None:
        self.weights, self.names = weights, names

    def prepare(self, program: Program) -> Program:
        program = self._rewritten(program, _without_gradients)
        program = self._rewritten(self._part_sums(program), _in_order)
        # A state or an output is written in place, so one that only copies another is read first.
        outputs = {name: _copied(value, "input") for name, value in program.outputs.items()}
        states = {
            past: new if _is_older(past, new) else _copied(new, "past")
            for past, new in program.states.items()
        }
        for past, new in states.items():
            self.names.setdefault(past, f"{past.label.name} before")
            self.names.setdefault(new, past.label.name)
        return replace(program, outputs=outputs, states=states)

    def _rewritten(
        self, program: Program, visit: Callable[[Value, tuple[Value, ...]], Value]
    ) -> Program:
        def named(value: Value, args: tuple[Value, ...]) -> Value:
            new = visit(value, args)
            if value in self.names:
                self.names.setdefault(new, self.names[value])
            return new

        return program.rewritten(named)

    def _part_sums(self, program: Program) -> Program:
        """Gives each term of a sum of products its own, and adds the biases up beforehand.

        What lies on the sum's own loop is added last, since each step waits for that.
        """
        uses = Counter(source for value in program.values for source in program.sources(value))
        uses.update(program.outputs.values())
        loops = enumerate(program.separation.loops)
        loop_of = {value: number for number, loop in loops for value in loop.nodes}
        sums: dict[Value, list[tuple[bool, Value]]] = {}  # each term, and whether it is late

        def visit(value: Value, args: tuple[Value, ...]) -> Value:
            def waits(operand: Value) -> bool:
                return value in loop_of and loop_of.get(operand) == loop_of[value]

            first = value.args[0] if value.args else value
            if value.op == "matmul":
                pairs = zip(value.terms, replace(value, args=args).terms, strict=True)
                terms = [(waits(old.operand), self._product(new, value.axes)) for old, new in pairs]
            elif value.op == "add" and first in sums and uses[first] == 1:
                terms = [*sums[first], (waits(value.args[1]), args[1])]
            else:
                return rebuild(value, args)
            sums[value] = terms
            ordered = [term for _, term in sorted(terms, key=lambda pair: pair[0])]
            biases = [term for term in ordered if term.op == "param" and term.axes == value.axes]
            if biases[1:]:
                bias = self._weight(biases, sum(map(self._array, biases)), value.axes)
                ordered = [bias, *(term for term in ordered if term not in biases)]
            return m.spread(reduce(m.add, ordered), value.axes)

        return self._rewritten(program, visit)

    def _product(self, term: Term, axes: Shape) -> Value:
        """A matrix that is too thin for tiles becomes coordinatewise work and sums."""
        product, (*_, rows, columns) = m.matmul([term], axes, "f32"), term.matrix.axes
        if columns.size == 1 and groups_of(product) == 1:
            column = self._weight([term.matrix], self._array(term.matrix), axes)
            return column * m.view(term.operand, ())
        is_flat = columns.size >= FLAT_RATIO * rows.size or groups_of(product) > 1
        return m.summed_product(term, axes) if rows.size < FEW_LANES and is_flat else product

    def _array(self, parameter: Value) -> np.ndarray:
        return self.weights[parameter.label.name]

    def _weight(self, sources: Sequence[Value], array: np.ndarray | int, axes: Shape) -> Value:
        first, *rest = (source.label.name for source in sources)
        name = " + ".join([first, *(other.partition(".")[2] for other in rest)])
        name += f"\n{[source.digest for source in sources]} {axes}"  # Only its first line is shown.
        self.weights[name] = np.reshape(array, [axis.size for axis in axes])
        return Value("param", (), axes, "f32", label=Label("named", name))


def _without_gradients(value: Value, args: tuple[Value, ...]) -> Value:
    if value.op in ("surrogate", "stopgrad", "cast"):
        return m.spread(args[0], value.axes)
    return rebuild(value, args)


def _in_order(value: Value, args: tuple[Value, ...]) -> Value:
    if value.op in ("view", "matmul") and not _is_contiguous(args[-1]):
        args = (*args[:-1], m.copy(args[-1]))
    return replace(value, args=args)


def _is_contiguous(value: Value) -> bool:
    while value.op == "slice":
        whole = value.args[0]
        if count(whole.axes[: whole.axes.index(value.along[0])]) > 1:
            return False
        value = whole
    return root(value).op != "number"


def _is_older(past: Value, new: Value) -> bool:
    return new.op == "past" and new.label.name == past.label.name and new.label.lag < past.label.lag


def _copied(value: Value, leaf: str) -> Value:
    return m.copy(value) if root(value).op == leaf else value
