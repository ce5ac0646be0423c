"""Merges the matrix products on each loop into as few as possible.

A runtime takes about as long to dispatch an operator as to compute a small product.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

from stqla.graphs import postorder
from stqla.step.program import Program, rebuild
from stqla.step.value import COLUMNS, ROWS, Axis, Shape, Term, Value, count, m


class ProductSum(NamedTuple):
    """A value that adds products on a loop to what is known before that loop."""

    value: Value
    inner: list[Term]  # the products whose operands are on the loop
    outer: list[Term]  # the other products
    addends: list[Value]  # the other terms, none of which is on the loop


def merge_products(program: Program, loops: Mapping[Value, int]) -> Program:
    """Adds up each sum's learnware before its loop, and stacks the matrices of sums that read the
    same operands, such as gates. `loops` numbers the loop of each value that is on one.

    The result has an operation of its own: `gemm` adds a `matmul` to its second argument.
    """
    alike = defaultdict(list)
    for each in _sums(program, loops):
        alike[loops[each.value], _stacking_key(each.inner, each.value)].append(each)
    merged = {value: new for sums in alike.values() for value, new in _merged(sums).items()}

    new: dict[Value, Value] = {}
    for value in postorder(program.values, lambda value: merged.get(value, value).args):
        own = merged.get(value, value)
        new[value] = rebuild(own, tuple(new[arg] for arg in own.args))
    return replace(
        program,
        outputs={name: new[value] for name, value in program.outputs.items()},
        states={past: new[value] for past, value in program.states.items()},
    )


def _sums(program: Program, loops: Mapping[Value, int]) -> list[ProductSum]:
    """Each product on a loop, extended by the additions that alone read it."""
    uses = Counter(source for value in program.values for source in program.sources(value))
    uses.update(program.outputs.values())
    sums: dict[Value, ProductSum] = {}
    for value in filter(loops.__contains__, program.values):
        if value.op == "matmul":
            inner = [term for term in value.terms if loops.get(term.operand) == loops[value]]
            sums[value] = ProductSum(value, inner, [t for t in value.terms if t not in inner], [])
        elif value.op == "add" and value.axes:
            first, second = value.args
            alone = first in sums and uses[first] == 1 and first.axes == value.axes
            if alone and loops.get(second) != loops[value] == loops[first]:
                _, inner, outer, addends = sums.pop(first)
                sums[value] = ProductSum(value, inner, outer, [*addends, second])
    return [each for each in sums.values() if each.inner]


def _stacking_key(terms: Sequence[Term], result: Value) -> tuple[Value, ...] | Value:
    """Sums with equal keys can stack their matrices. The key is their operands, unless a matrix has
    blocks or is shared over further axes. Then it is the result, which no other sum has."""
    for matrix, operand, _ in terms:
        if len(matrix.axes) > 2 or count(matrix.axes) != count(operand.axes) * count(result.axes):
            return result
    return tuple(term.operand for term in terms)


def _merged(sums: Sequence[ProductSum]) -> dict[Value, Value]:
    """Rewrites each of the sums as a slice of one larger sum."""
    if len(sums) == 1:
        return {sums[0].value: _gemm(sums[0].inner, _known_part(sums[0]), sums[0].value.axes)}
    parts = [Axis(ROWS, count(each.value.axes)) for each in sums]
    rows, outer = Axis(ROWS, sum(part.size for part in parts)), []
    if len({_stacking_key(each.outer, each.value) for each in sums}) == 1:
        outer = _stacked([each.outer for each in sums], parts, rows)
        sums = [each._replace(outer=[]) for each in sums]
    start, starts = None, [*map(_known_part, sums)]
    if any(starts):
        zero = m.number(0, sums[0].value.dtype)
        spread = (m.spread(x or zero, s.value.axes) for x, s in zip(starts, sums, strict=True))
        start = m.join([*map(m.view, spread, zip(parts))], (rows,), rows)
    start = _gemm(outer, start, (rows,)) if outer else start
    whole = _gemm(_stacked([each.inner for each in sums], parts, rows), start, (rows,))
    offsets = accumulate((part.size for part in parts), initial=0)
    pairs = zip((each.value for each in sums), offsets, strict=False)
    return {value: m.slice(whole, rows, offset, value.axes) for value, offset in pairs}


def _known_part(each: ProductSum) -> Value | None:
    """The part of a sum that can be computed before its loop, if there is any."""
    start = reduce(m.add, each.addends) if each.addends else None
    return _gemm(each.outer, start, each.value.axes) if each.outer else start


def _stacked(products: Sequence[Sequence[Term]], parts: Sequence[Axis], rows: Axis) -> list[Term]:
    """For each operand, one term whose matrix is those of all the sums, one above another."""
    stacked = []
    for terms in zip(*products, strict=True):
        columns = Axis(COLUMNS, count(terms[0].operand.axes))
        matrices = [
            m.view(m.transpose(term.matrix) if term.transposed else term.matrix, (part, columns))
            for term, part in zip(terms, parts, strict=True)
        ]
        stacked.append(Term(m.join(matrices, (rows, columns), rows), terms[0].operand, False))
    return stacked


def _gemm(terms: Sequence[Term], start: Value | None, axes: Shape) -> Value:
    product = m.matmul(terms, axes, terms[0].matrix.dtype)
    if start is None:
        return product
    return Value("gemm", (product, m.spread(start, axes)), axes, product.dtype)
