"""Tells which axes an operation takes one coordinate at a time, and so which loops are dense."""

from collections.abc import Collection

from stqla.step.value import INDEXING, Shape, Value, count, strides_of

FEW_LANES = 8  # An axis shorter than this is not worth a vector.


def walked(value: Value) -> Shape:
    """The axes along which a value's entries move. A sweep that computes it holds them whole in
    each task, and lays none of them along the lanes of a vector."""
    if value.op == "view":
        old, new = ([*zip(v.axes, strides_of(v.axes), strict=True)] for v in (*value.args, value))
        return tuple(pair[0] for pair in old + new if (pair in old) != (pair in new))
    if value.op in INDEXING:
        return value.along + tuple(axis for _, axes in value.spans for axis in axes)
    return value.along


def covered(value: Value) -> Shape:
    """All the axes that the work for a value spans."""
    more = () if value.op in INDEXING else value.over + value.along
    return tuple(dict.fromkeys(value.axes + more))


def passes_over(value: Value) -> int:
    """How often the work for a value visits each coordinate. An elimination does for each pivot."""
    return count(value.along[1:])


def is_dense(loop: Collection[Value], allowed: int = 0) -> bool:
    """Whether each step of a loop goes through memory, and not through one sweep.

    A product forces that. So do walks that would leave more operations than are `allowed` with
    none of their long axes on the lanes.
    """
    if any(value.op == "matmul" for value in loop):
        return True
    taken, work = {axis for value in loop for axis in walked(value)}, 0
    for value in loop:
        long = {axis for axis in covered(value) if axis.size >= FEW_LANES}
        work += count(covered(value)) if long and long <= taken else 0
    return work > allowed
