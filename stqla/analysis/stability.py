"""Proves that the gradient through time cannot grow.

If every step's Jacobian has a norm of at most 1, so has every product of them. Longer delays add
rows that only shift the state, whose sum is 1, so for them only the sums of rows are of use.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from math import inf

from sympy import Add, Expr, Mul, Symbol

from stqla.analysis.algebra import Algebra
from stqla.analysis.classify import Feedback
from stqla.analysis.inequality import nonnegative
from stqla.analysis.intervals import Interval, meet
from stqla.analysis.jacobian import NoJacobian, Row, jacobian
from stqla.ir.nodes import Typed

_MOST_SIGNS = 4  # terms of unknown sign in a sum; each doubles the work
_MOST_COUPLED = 4  # states of a loop whose Euclidean norm is tried


@dataclass(frozen=True)
class Gradient:
    stable: bool
    reason: str  # the proof, or why there is none
    jacobian: dict[str, Row] = field(default_factory=dict)
    ranges: dict[Expr, Interval] = field(default_factory=dict)  # of the Jacobian's entries


def bound(algebra: Algebra, loop: Feedback[Typed]) -> Gradient:
    try:
        rows = jacobian(algebra, loop)
    except NoJacobian as reason:
        return Gradient(False, str(reason))
    entries = [entry for row in rows.values() for entry in row.values()]
    ranges = {entry: algebra.range(entry) for entry in entries}
    if proof := _prove(algebra, rows):
        ranges = {entry: meet(found, Interval(-1, 1)) for entry, found in ranges.items()}
        return Gradient(True, proof, rows, ranges)
    return Gradient(False, _obstacle(algebra, loop, rows), rows, ranges)


def _prove(algebra: Algebra, rows: dict[str, Row]) -> str | None:
    """Why a norm of the Jacobian is at most 1, if it can be shown."""
    states = list(dict.fromkeys(state for row in rows.values() for state in row))
    if not states:
        return "no gradient passes round the loop"
    if all(_within_one(algebra, row.values()) for row in rows.values()):
        if len(rows) == len(states) == 1:
            return "each step multiplies it by a factor in [-1, 1]"
        return "in each row of the Jacobian the magnitudes sum to at most 1"
    if len(rows) == 1 or any(algebra.timed[state][1] != 1 for state in states):
        return None
    columns: dict[Symbol, list[Expr]] = {state: [] for state in states}
    for row in rows.values():
        for state, entry in row.items():
            columns[state].append(entry)
    if all(_within_one(algebra, column) for column in columns.values()):
        return "in each column of the Jacobian the magnitudes sum to at most 1"
    if len(rows) <= _MOST_COUPLED:
        gram = [
            [Add(*(row.get(a, 0) * row.get(b, 0) for row in rows.values())) for b in states]
            for a in states
        ]
        if all(_within_one(algebra, row) for row in gram):
            return "the Jacobian J lengthens no vector, as the rows of J.T @ J sum to at most 1"
    return None


def _within_one(algebra: Algebra, entries: Iterable[Expr]) -> bool:
    """Whether the magnitudes are proved to sum to at most 1."""
    ranges = [(entry, algebra.range(entry)) for entry in entries]
    if sum(found.magnitude for _, found in ranges) <= 1:
        return True
    signed = [
        [entry] if low >= 0 else [-entry] if high <= 0 else [entry, -entry]
        for entry, (low, high) in ranges
    ]
    if sum(len(choices) - 1 for choices in signed) > _MOST_SIGNS:
        return False
    return all(nonnegative(algebra, 1 - Add(*terms)) for terms in product(*signed))


def _obstacle(algebra: Algebra, loop: Feedback[Typed], rows: dict[str, Row]) -> str:
    """Why there is no proof."""
    entries = [entry for row in rows.values() for entry in row.values()]
    read = {symbol for entry in entries for symbol in algebra.unfold(entry).free_symbols}
    if consts := sorted(symbol.name for symbol in read & algebra.consts):
        fixed = algebra.at_defaults
        if _prove(fixed, jacobian(fixed, loop)):
            return f"it holds at the default of {', '.join(consts)}, but a caller may override that"
    sums = {
        name: sum(algebra.range(e).magnitude for e in row.values()) for name, row in rows.items()
    }
    name = max(sums, key=sums.__getitem__)
    if sums[name] < inf:
        return f"the best bound found for one step of {name} is {float(sums[name]):.6g}, above 1"
    factors = {factor for entry in rows[name].values() for factor in Mul.make_args(entry)}
    free = sorted(f.name for f in factors if f.is_Symbol and f.name in algebra.cell.params)
    return f"no bound was found for one step of {name}" + (
        f", and nothing limits the parameter{'s' * (len(free) > 1)} {', '.join(free)}"
        if free
        else ""
    )
