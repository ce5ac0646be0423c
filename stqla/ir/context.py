"""Gives axes to the draws and identities that have none of their own, from where they stand."""

from collections import defaultdict

from stqla.ir import nodes
from stqla.ir.code import Code, Op, run
from stqla.ir.nodes import Axes
from stqla.ir.resolve import Resolved
from stqla.ir.spaces import Spaces
from stqla.syntax.tree import is_hidden

_FROM_CONTEXT = (nodes.Noise, nodes.Identity)


def fill_from_context(resolved: Resolved, spaces: Spaces) -> None:
    """A draw takes the axes of its nearest partner, or else those of its equation. An identity
    takes the last two of the widest value that it is part of.

    An argument of a function is an equation with a hidden name, which the user cannot annotate. If
    it is a scalar that holds one of these, it takes the axes of the places where it is read.
    """
    values, unsettled = resolved.values, set[str]()

    def needs_context(code: Code) -> bool:
        return any(op.kind in _FROM_CONTEXT or op.name in unsettled for op in code)

    for name in resolved.order:
        # An instance's own `_e` is `u._e`, which only looks hidden.
        is_argument = is_hidden(name.removeprefix(resolved.scope.instance_of(name)))
        if is_argument and not spaces.axes.get(name) and needs_context(values[name]):
            unsettled.add(name)
    read_as: dict[str, Axes] = defaultdict(tuple)
    named = ((name, values[name]) for name in reversed(resolved.order))
    for name, code in (*resolved.inits.items(), *named):
        if needs_context(code):
            whole = read_as[name] if name in unsettled else spaces.axes.get(name, ())
            for op, nearest, widest in _contexts(code, whole, spaces):
                if op.kind in _FROM_CONTEXT:
                    spaces.filled[op] = nearest if op.kind is nodes.Noise else widest[-2:]
                elif op.kind is nodes.Variable and op.name in unsettled:
                    read_as[op.name] = max(read_as[op.name], nearest, key=len)
    for name in filter(unsettled.__contains__, resolved.order):
        spaces.axes[name] = run(values[name], spaces.flow)
    spaces.find_arguments()


def _contexts(code: Code, whole: Axes, spaces: Spaces) -> list[tuple[Op, Axes, Axes]]:
    """Each operation, with the axes of the nearest and of the widest value that it is part of."""
    own: dict[Op, Axes] = {}

    def record(op: Op, operands: list[Axes]) -> Axes:
        return own.setdefault(op, spaces.flow(op, operands))

    run(code, record)
    found, pending = [], [(whole, whole)]
    for op in reversed(code):
        nearest, widest = pending.pop()
        nearest, widest = own[op] or nearest, max(widest, own[op], key=len)
        found.append((op, nearest, widest))
        wanted = _wanted(op, spaces)
        pending += [(a, a) for a in wanted] if wanted else [(nearest, widest)] * op.arity
    return found


def _wanted(op: Op, spaces: Spaces) -> list[Axes]:
    """The axes that an operation takes from each operand. A coordinatewise one gives no list."""
    if op.kind is nodes.MatMul:
        return [spaces.ends(op)[0]]
    if op.kind is nodes.Reshape and not op.crosses:
        return [op.detail[0]]
    if op.kind is nodes.At:
        return [(op.name,)]
    if op.kind is nodes.Apply and op.name == "solve":
        return [op.detail, op.detail[:1]]
    if op.kind is nodes.Apply and op.detail:
        return [op.detail] * op.arity
    coordinatewise = op.kind is nodes.Noise or (op.kind is nodes.Apply and op.name != "outer")
    return [] if coordinatewise else [()] * op.arity
