"""Writes a matrix applied to a join as the sum of its blocks' products.

Nothing is copied into the join then, and a block whose operand is off the loop can leave it.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import reduce
from itertools import groupby

from stqla.step.program import Program, rebuild
from stqla.step.value import Axis, Term, Value, count, m, replaced, stretch
from stqla.step.walks import FEW_LANES


def split_products(program: Program) -> Program:
    """Leaves the sums for `gather_products`."""
    loops = enumerate(program.separation.loops)
    loop_of = {value: number for number, loop in loops for value in loop.nodes}

    def visit(value: Value, args: tuple[Value, ...]) -> Value:
        new = rebuild(value, args)
        if not any(term.operand.op == "join" for term in value.terms):
            return new

        def is_on_loop(part: Value) -> bool:
            return value in loop_of and loop_of.get(part) == loop_of[value]

        pairs = zip(value.terms, new.terms, strict=True)
        terms = [block for old, term in pairs for block in _blocks(old.operand, term, is_on_loop)]
        if len(terms) == len(new.terms):
            return new
        return reduce(m.add, (m.product(term, value.axes, value.dtype) for term in terms))

    return program.rewritten(visit)


def _blocks(old: Value, term: Term, is_on_loop: Callable[[Value], bool]) -> Iterator[Term]:
    """A term for each run of like parts. `old` is the term's operand before this pass."""
    matrix, join, transposed = term
    source = matrix.axes[-2 if transposed else -1]
    if not old.op == join.op == "join":
        yield term
        return
    (axis,), spans = join.along, join.spans
    if (
        count(join.axes[join.axes.index(axis) :]) != source.size
    ):  # A part's columns would lie apart.
        yield term
        return
    columns = source.size // axis.size

    def kind(place: int) -> Hashable:
        """Narrow parts stay joined, since a product of a few columns is mostly overhead."""
        wide = count(spans[place][1]) * columns >= FEW_LANES
        return place if wide else None, is_on_loop(old.args[place])

    for _, run in groupby(range(len(spans)), kind):
        places = list(run)
        size, operand = sum(count(spans[place][1]) for place in places), join.args[places[0]]
        if size == axis.size:
            operand = join
        elif places[1:]:
            (along,) = stretch(size, join.axes)
            parts = [join.args[place] for place in places]
            operand = m.join(parts, replaced(join.axes, axis, (along,)), along)
        own = (Axis(source.name, size * columns),)
        yield Term(m.slice(matrix, source, spans[places[0]][0] * columns, own), operand, transposed)
