"""Lets one run report all of a cell's independent faults, and none that only echoes another."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from stqla.diagnostics import Diagnostic
from stqla.graphs import reachable
from stqla.syntax.tree import CellTree, Expression, Statement, terms


def without_echoes(tree: CellTree, faults: list[Diagnostic]) -> list[Diagnostic]:
    """Drops the faults about a name that a statement with bad syntax may have meant to declare.

    Such a statement may have made an instance, which has names of its own.
    """

    def subjects(fault: Diagnostic) -> Iterator[str]:
        for name in re.findall("`(.*?)`", fault.message):
            yield from accumulate(name.split("."), "{}.{}".format)

    return [fault for fault in faults if tree.unclear.isdisjoint(subjects(fault))]


def sound_part(tree: CellTree, faults: list[Diagnostic]) -> CellTree:
    """The cell without its faulty statements, and without all that depends on them.

    An instance is kept or dropped as a whole.
    """
    blamed, faulty = {fault.span for fault in faults}, list[str]()
    readers = defaultdict(list)
    for statement in tree.statements:
        name, parts = statement.name, list(_parts(statement))
        if statement.span in blamed or any(term.span in blamed for term in parts):
            faulty.append(name)
        for term in parts:
            if term.form != "call":
                readers[term.text].append(name)
        if (outermost := name.partition(".")[0]) in tree.instances:
            readers[name].append(outermost)
            readers[outermost].append(name)
    holders = {name.partition(".")[0] for name in tree.unclear}
    unsound = reachable([*tree.unclear, *holders, *faulty], readers.__getitem__)
    return tree._replace(
        statements=[each for each in tree.statements if each.name not in unsound],
        instances={
            n: each for n, each in tree.instances.items() if n.partition(".")[0] not in unsound
        },
    )


def _parts(statement: Statement) -> Iterator[Expression]:
    """The terms of its annotation, and of its value."""
    if shape := statement.shape:
        yield from (*shape.axes, *(shape.source or ()), *shape.per)
    yield from terms(statement.value)
