"""What follows from the order of a chunk's steps, for values that have an entry for each pair."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from stqla.analysis.memory import is_zero
from stqla.graphs import postorder
from stqla.step.chunk import Steps
from stqla.step.value import Axis, Shape, Value, m


def last_axis(value: Value, steps: Steps, known: dict[Value, Axis]) -> Axis | None:
    """If a value is triangular, the one of the two axes of steps on which its entries that are not
    0 have the later step, or the same. `known` has the answers for its arguments."""
    if not set(steps) <= set(value.axes):
        return None
    op, args, found = value.op, value.args, [known.get(arg) for arg in value.args]
    if op in ("eq", "lt") and {arg.op for arg in args} == {"index"}:
        return steps.now if op == "eq" else args[1].axes[0]
    if op in ("mul", "dot") or (op == "where" and is_zero(args[2])):
        return next(filter(None, found), None)
    if op == "view" and found[0] and sorted(value.axes) == sorted(args[0].axes):
        renamed = dict(zip(args[0].axes, value.axes, strict=True))
        return renamed[found[0]] if {*map(renamed.get, steps)} == {*steps} else None
    if op == "where":
        found = [found[0] or found[1], found[2]]
    elif op == "decay":
        found = [found[1], steps.now]
    elif op not in ("add", "sub", "neg", "sum", "spread"):
        return None
    return found[0] if len(set(found)) == 1 else None


def renamed_early(roots: Iterable[Value], steps: Steps) -> dict[Value, Value]:
    """What takes the place of each root, once views that exchange the two axes of steps have moved
    from products to their factors.

    An adjoint has products that lie along `steps.then`, and renames that to add them to others.
    With the factors renamed instead, all of them can accumulate in one tile.
    """
    roots = list(roots)
    values = postorder(roots, lambda value: value.args)
    readers = Counter([*roots, *(arg for value in values for arg in value.args)])
    swap = {steps.now: steps.then, steps.then: steps.now}
    new: dict[Value, Value] = {}

    def exchanged(axes: Shape) -> Shape:
        return tuple(swap.get(axis, axis) for axis in axes)

    def swapped(value: Value) -> Value:
        axes = exchanged(value.axes)
        is_product = value.over == (steps.now,) and [len(a.axes) for a in value.args] == [2, 2]
        if readers[value] == 1 and (is_product or value.op in ("add", "spread")):
            return replace(value, args=tuple(map(swapped, value.args)), axes=axes)
        return m.view(new[value], axes)

    for value in values:
        new[value] = replace(value, args=tuple(new[arg] for arg in value.args))
        renames = value.op == "view" and steps.then in value.args[0].axes
        if renames and exchanged(value.args[0].axes) == value.axes:
            new[value] = swapped(value.args[0])
    return {root: new[root] for root in roots}
