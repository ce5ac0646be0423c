"""Rewrites a step program into the form that C is written from.

Afterwards each product has one matrix, and whatever is read in row-major order lies so in memory.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from stqla.step.program import Program, Visit, rebuild
from stqla.step.value import Label, Shape, Term, Value, count, m
from stqla.step.walks import FEW_LANES

FLAT_RATIO = 4  # A matrix with few rows and this many times more columns is summed along its rows.


def root(value: Value) -> Value:
    """The value in whose memory this one lies. Views and slices have none of their own."""
    while value.op in ("view", "slice"):
        value = value.args[0]
    return value


def vectors_in(product: Value) -> int:
    """How many vectors a product multiplies in one step, over its blocks and its shared axes."""
    return count(product.axes) // product.args[0].axes[-2].size


def loop_numbers(program: Program) -> dict[Value, int]:
    """For each value on a feedback loop, which loop that is."""
    return {value: n for n, loop in enumerate(program.separation.loops) for value in loop.nodes}


class Rewriter:
    """It adds the weights that it derives to `weights`, and the new values' names to `names`."""

    def __init__(self, weights: dict[str, np.ndarray], names: dict[Value, str]) -> None:
        self.weights, self.names = weights, names

    def prepare(self, program: Program) -> Program:
        program = self._rewritten(program, _without_gradients)
        program = self._rewritten(self._split_sums(program), _with_contiguous_operand)
        # An output may share an input's buffer, and states are updated in place. So one that only
        # passes on an input or another state gets a copy, which is read before any is written.
        outputs = {name: _copied_if("input", value) for name, value in program.outputs.items()}
        states = {
            past: new if _is_shift(past, new) else _copied_if("past", new)
            for past, new in program.states.items()
        }
        for past, new in states.items():
            self.names.setdefault(past, f"{past.label.name} before")
            self.names.setdefault(new, past.label.name)
        return replace(program, outputs=outputs, states=states)

    def _rewritten(self, program: Program, visit: Visit) -> Program:
        def keeping_name(value: Value, args: tuple[Value, ...]) -> Value:
            new = visit(value, args)
            if value in self.names:
                self.names.setdefault(new, self.names[value])
            return new

        return program.rewritten(keeping_name)

    def _split_sums(self, program: Program) -> Program:
        """Makes each term of a `matmul` a product of its own, and adds up biases beforehand.

        A term that lies on the sum's own loop is *late*. It is added last, so that a step waits for
        only one addition after it.
        """
        loop_of, outputs = loop_numbers(program), set(program.outputs.values())
        sums: dict[Value, list[tuple[bool, Value]]] = {}  # whether each term is late, and the term

        def can_grow(value: Value) -> bool:
            return value in sums and len(program.readers[value]) == 1 and value not in outputs

        def visit(value: Value, args: tuple[Value, ...]) -> Value:
            def is_late(operand: Value) -> bool:
                return value in loop_of and loop_of.get(operand) == loop_of[value]

            if value.op == "matmul":
                products = (self._product(t, value.axes) for t in replace(value, args=args).terms)
                lateness = (is_late(term.operand) for term in value.terms)
                sums[value] = [*zip(lateness, products, strict=True)]
            elif value.op == "add" and can_grow(value.args[0]):
                sums[value] = [*sums[value.args[0]], (is_late(value.args[1]), args[1])]
            else:
                return rebuild(value, args)
            terms = [term for _, term in sorted(sums[value], key=lambda pair: pair[0])]
            biases = [term for term in terms if term.op == "param" and term.axes == value.axes]
            if len(biases) > 1:
                terms = [self._summed(biases, value.axes), *(t for t in terms if t not in biases)]
            return m.spread(reduce(m.add, terms), value.axes)

        return self._rewritten(program, visit)

    def _product(self, term: Term, axes: Shape) -> Value:
        """A matrix that is too thin for tiles becomes coordinatewise work and sums."""
        product, (*_, rows, columns) = m.matmul([term], axes, "f32"), term.matrix.axes
        if columns.size == 1 and vectors_in(product) == 1:
            return self._summed([term.matrix], axes) * m.view(term.operand, ())
        is_flat = columns.size >= FLAT_RATIO * rows.size or vectors_in(product) > 1
        return m.summed_product(term, axes) if rows.size < FEW_LANES and is_flat else product

    def _summed(self, parameters: Sequence[Value], axes: Shape) -> Value:
        """A new parameter with these axes, which holds the sum of some others."""
        first, *rest = (each.label.name for each in parameters)
        title = " + ".join([first, *(name.partition(".")[2] for name in rest)])
        # The second line of the name makes it unique, and is never shown.
        name = f"{title}\n{[each.digest for each in parameters]} {axes}"
        total = reduce(np.add, (self.weights[each.label.name] for each in parameters))
        self.weights[name] = total.reshape([axis.size for axis in axes])
        return Value("param", (), axes, "f32", label=Label("named", name))


def _without_gradients(value: Value, args: tuple[Value, ...]) -> Value:
    if value.op in ("surrogate", "stopgrad", "cast"):
        return m.spread(args[0], value.axes)
    return rebuild(value, args)


def _with_contiguous_operand(value: Value, args: tuple[Value, ...]) -> Value:
    if value.op in ("view", "matmul") and not _is_contiguous(args[-1]):
        args = (*args[:-1], m.copy(args[-1]))
    return replace(value, args=args)


def _is_contiguous(value: Value) -> bool:
    """A slice has gaps unless it cuts the outermost axis, and a number is not in memory at all."""
    while value.op == "slice":
        whole = value.args[0]
        if count(whole.axes[: whole.axes.index(value.along[0])]) > 1:
            return False
        value = whole
    return root(value).op != "number"


def _is_shift(past: Value, new: Value) -> bool:
    """Whether a state takes over a more recent step of the same name. Shifts form no cycle."""
    return new.op == "past" and new.label.name == past.label.name and new.label.lag < past.label.lag


def _copied_if(leaf: str, value: Value) -> Value:
    return m.copy(value) if root(value).op == leaf else value
