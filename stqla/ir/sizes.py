"""The sizes that must agree where values are reshaped, joined or split, and what they settle."""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import add
from typing import NamedTuple

from stqla.diagnostics import Span
from stqla.graphs import components, reachable
from stqla.ir import nodes
from stqla.ir.nodes import Axes, Typed, spell
from stqla.ir.typed import Definition, TypedCell

Key = tuple[str, str]
"""("size", name) or ("const", name). A constant may share its name with a space such as H."""

Total = tuple[Axes, ...]
"""The number of entries in some values together, each given by its axes."""


class Balance(NamedTuple):
    """Two totals that must be equal."""

    left: Total
    right: Total
    span: Span


def balances(among: Iterable[Typed]) -> list[Balance]:
    """What these nodes require of sizes. The side that is likelier to be unknown is the left."""
    found = []
    for node in among:
        if isinstance(node, nodes.Reshape):
            found.append(Balance((node.target,), (node.source,), node.span))
        elif isinstance(node, nodes.Join):
            found.append(Balance((node.axes,), node.parts, node.span))
        elif isinstance(node, nodes.Piece):
            found.append(Balance((node.source,), node.parts, node.span))
        elif node.op in ("solve", "logdet"):
            found.append(Balance((node.over[1:],), (node.over[:1],), node.span))
    return list(dict.fromkeys(found))


def spell_total(total: Total) -> str:
    if len(total) == 1:
        return spell(total[0])
    return " + ".join(" * ".join(axes) or "1" for axes in total)


def settle(sizes: dict[str, Definition | None], balance: Balance, given: Iterable[str]) -> None:
    """Gives a default to a space that has none, if the balance determines it.

    The spaces that are `given` by `input_size` get none. Nor does H, unless it is a whole side.
    """
    for axes, *more in (balance.left, balance.right):
        free = [a for a in axes if not sizes[a] and a not in given and (a != "H" or not axes[1:])]
        if more or len(free) != 1:
            continue
        size = _solved(balance, free[0])
        if size is not None and not _depends_on(size, free[0], sizes):
            sizes[free[0]] = Definition(size, (), False)
            return


def defaults_of(cell: TypedCell) -> dict[Key, Typed]:
    defaults = {("size", name): default.expr for name, default in cell.sizes.items() if default}
    return defaults | {("const", name): default.expr for name, default in cell.consts.items()}


def numbers_in(expr: Typed) -> list[Key]:
    numbers = (node for node in nodes.postorder(expr) if node.op in ("const", "size", "index"))
    return [("const" if node.op == "const" else "size", node.name) for node in numbers]


def implied_sizes(cell: TypedCell, given: Iterable[Key]) -> dict[Key, Typed]:
    """Formulas for the sizes that only a balance determines, once these numbers are given.

    In `h = [a, b]`, H has the default K + K. A caller who gives H instead has implied K.
    """
    pending, known = balances(cell.reads), set(given)
    defaults = defaults_of(cell) if pending else {}
    reads = {key: numbers_in(default) for key, default in defaults.items()}
    order = [key for key, *_ in components(reads, lambda k: [r for r in reads[k] if r in reads])]
    found: dict[Key, Typed] = {}
    while True:
        for key in order:
            if known.issuperset(reads[key]):
                known.add(key)
        before = len(found)
        for balance in pending:
            spaces = {("size", axis) for axes in balance.left + balance.right for axis in axes}
            if len(unknown := spaces - known) == 1:
                [key] = unknown
                if (size := _solved(balance, key[1])) is not None:
                    found[key] = size
                    known.add(key)
        if len(found) == before:
            return found


def _solved(balance: Balance, space: str) -> Typed | None:
    """The size of a space in terms of the others, or None if it stands on both sides."""
    for side, other in ((balance.left, balance.right), (balance.right, balance.left)):
        if not any(space in axes for axes in other):
            size = _count(other)
            if rest := tuple(axes for axes in side if space not in axes):
                size -= _count(rest)
            shares = tuple(tuple(a for a in axes if a != space) for axes in side if space in axes)
            return (size if shares == ((),) else size / _count(shares)).but(span=balance.span)
    return None


def _depends_on(size: Typed, space: str, sizes: Mapping[str, Definition | None]) -> bool:
    def read_by(name: str) -> list[str]:
        return _spaces_in(found.expr) if (found := sizes[name]) else []

    return space in reachable(_spaces_in(size), read_by)


def _spaces_in(size: Typed) -> list[str]:
    return [node.name for node in nodes.postorder(size) if isinstance(node, nodes.Size)]


def _count(total: Total) -> Typed:
    return reduce(add, map(Typed.m.count, total))
