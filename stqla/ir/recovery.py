"""Lets one run report all of a cell's independent faults, and none that only echoes another."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator

from stqla.diagnostics import Diagnostic
from stqla.graphs import reachable
from stqla.syntax.tree import CellTree, Statement


def without_echoes(tree: CellTree, faults: list[Diagnostic]) -> list[Diagnostic]:
    """Drops the faults about a name that a statement with bad syntax may have meant to declare."""
    return [f for f in faults if tree.unclear.isdisjoint(re.findall("`(.*?)`", f.message))]


def sound_part(tree: CellTree, faults: list[Diagnostic]) -> CellTree:
    """The cell without its faulty statements, and without all that depends on them."""
    statements = sorted(tree.statements, key=lambda statement: statement.span)
    starts = [statement.span[:2] for statement in statements]
    blamed = {_written(statements[bisect_right(starts, f.span[:2]) - 1]) for f in faults if f.span}
    readers = defaultdict(list)
    for statement in statements:
        for name in _mentions(statement):
            readers[name].append(statement.name)
    faulty = [statement.name for statement in statements if _written(statement) in blamed]
    unsound = reachable([*tree.unclear, *faulty], readers.__getitem__)
    return tree._replace(statements=[s for s in tree.statements if s.name not in unsound])


def _written(statement: Statement) -> int:
    """Identifies the statement as written: the names of one `param a, b: H` share its faults."""
    return id(statement.value or (statement.shape and statement.shape.axes) or statement)


def _mentions(statement: Statement) -> Iterator[str]:
    pending = [axis for axes in (statement.shape or ())[:3] for axis in axes or ()]
    pending += [statement.value] if statement.value else []
    while pending:
        term = pending.pop()
        pending += term.args
        if term.form != "call":
            yield term.text
