"""Writes ONNX for linear algebra: products, contractions and systems of equations."""

from collections.abc import Mapping, Sequence
from math import nan

import numpy as np

from stqla.step.value import Value, count
from stqla.targets.onnx.graph import Wire
from stqla.targets.onnx.speller import Speller, sizes_of


def products(m: Speller, value: Value, known: Mapping[Value, Wire], total: Wire | None) -> Wire:
    """A `matmul`, added to `total` if there is one."""
    for term in value.terms:
        matrix, x = (m.cast(known[factor], m.real) for factor in term[:2])
        *blocks, rows, columns = term.matrix.axes
        source, target = (rows, columns) if term.transposed else (columns, rows)
        matrix = m.ordered(matrix, term.matrix.axes, (*blocks, source, target))
        shared = count(term.operand.axes) // count((*blocks, source))
        outer = [shared] * (shared > 1) + ([blocks[0].size, 1] if blocks else [])
        x = m.reshaped(x, sizes_of(term.operand.axes), [*outer, source.size])
        are_matrices = x.lead == 1 and not outer and len(value.axes) == 1  # as `Gemm` needs
        if total and total.lead < 2 and are_matrices:
            total = m.op("Gemm", x, matrix, m.cast(total, m.real))
        else:
            y = m.reshaped(m.op("MatMul", x, matrix), [*outer, target.size], sizes_of(value.axes))
            total = total + y if total else y
    assert total
    return total


def is_matrix_product(dot: Value) -> bool:
    """Whether both sides have the axes that are summed, and they differ in others."""
    left, right = (set(arg.axes) for arg in dot.args)
    return left != right and left & right >= set(dot.over)


def matrix_product(m: Speller, dot: Value, args: Sequence[Wire]) -> Wire:
    """Spells such a `dot` as a `MatMul`, so that its terms are never all in memory. The larger
    factor goes on the side where it needs no transposing."""
    sides = zip(args, (arg.axes for arg in dot.args), strict=True)
    small, large = sorted(sides, key=lambda side: count(side[1]))
    (a, left), (b, right) = (large, small) if large[1][-1] in dot.over else (small, large)
    heads = [(axis,) for axis in dot.axes if axis in left and axis in right]
    rows = tuple(axis for axis in left if axis not in right)
    columns = tuple(axis for axis in right if axis not in left)
    a = m.grouped(a, left, *heads, rows, dot.over)
    b = m.grouped(b, right, *heads, dot.over, columns)
    return m.ungrouped(m.op("MatMul", a, b), dot.axes, *heads, rows, columns)


def system(m: Speller, value: Value, args: Sequence[Wire], extents: Sequence[Wire]) -> Wire:
    """A `solve` or a `logdet`. A singular matrix gives NaN or -inf, as in the kernels."""
    (rows, columns), matrix = value.along, value.args[0]
    heads = tuple(axis for axis in matrix.axes if axis not in value.along)
    table = m.grouped(args[0], matrix.axes, heads, (rows,), (columns,))
    if value.op == "logdet":
        pivots, _ = _eliminate(m, table, rows.size, rows.size)
        logs = m.op("ReduceSum", m.log(m.abs(pivots)), [-2, -1], keepdims=0)
        return m.ungrouped(logs, value.axes, heads)

    further = tuple(axis for axis in value.axes if axis not in matrix.axes)
    axes = (*heads, rows, *further)
    b = m.op("Expand", m.aligned(args[1], value.args[1].axes, axes), sizes_of(axes))
    table = m.joined([table, m.grouped(b, axes, heads, (rows,), further)], 2, 3, extents)
    pivots, x = _eliminate(m, table, rows.size, rows.size + count(further))
    singular = m.op("ReduceMax", m.cast(m.eq(pivots, 0), m.real), [-2], keepdims=1)
    return m.ungrouped(m.where(singular, nan, x), value.axes, heads, (columns,), further)


def _eliminate(m: Speller, table: Wire, size: int, width: int) -> tuple[Wire, Wire]:
    """Gauss-Jordan with partial pivoting, since ONNX has no solver. Returns the pivots as a
    column, and what becomes of the columns after the first `size`. No row ever moves."""

    def rows_at(places: Wire, width: int) -> Wire:
        return m.op("GatherElements", table, m.op("Expand", places, [width]), axis=-2)

    rows, taken = m.constant(np.arange(size)[:, None]), m.constant(False, "bool")
    pivots, places = [], []
    for left in range(width - 1, width - 1 - size, -1):  # the columns after the pivot's
        column, table = m.ops(2, "Split", table, [1, left], axis=-1)
        place = m.op("ArgMax", m.where(taken, -1, m.abs(column)), axis=-2, dtype="i64")
        pivot = m.op("GatherElements", column, place, axis=-2)
        row = rows_at(place, left) / m.where(m.eq(pivot, 0), 1, pivot)
        table = m.where(m.eq(rows, place), row, table - column * row)
        taken = m.op("Or", taken, m.eq(rows, place))
        pivots.append(pivot)
        places.append(place)
    return m.op("Concat", *pivots, axis=-2), rows_at(m.op("Concat", *places, axis=-2), width - size)
