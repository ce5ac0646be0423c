"""Proves that the gradient through time cannot grow.

If every step's Jacobian has a norm of at most 1, so has every product of them. Longer delays add
rows that only shift the state, whose sum is 1, so for them only the sums of rows are of use.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from math import inf

from sympy import Add, Expr, Mul, S, Symbol, sift

from stqla.analysis.algebra.contraction import contracts
from stqla.analysis.algebra.expressions import Algebra
from stqla.analysis.algebra.inequality import nonnegative
from stqla.analysis.algebra.intervals import Interval, absolute, meet
from stqla.analysis.algebra.jacobian import NoJacobian, Row, jacobian
from stqla.analysis.classify import Feedback
from stqla.analysis.memory_loop import MemoryLoop
from stqla.analysis.packing.blocks import written_name
from stqla.ir.binding import default_consts
from stqla.ir.nodes import Typed
from stqla.ir.typed import Assumption, TypedCell

_MOST_SIGNS = 4  # terms of unknown sign in a sum; each doubles the work
_MOST_COUPLED = 4  # states of a loop whose Euclidean norm is tried


@dataclass(frozen=True)
class Gradient:
    stable: bool
    reason: str  # the proof, or why there is none
    jacobian: dict[str, Row] = field(default_factory=dict)
    # The range of each entry of the Jacobian, or of its modulus if it is complex.
    ranges: dict[Expr, Interval] = field(default_factory=dict)
    assumed: tuple[Assumption, ...] = ()  # those that the proof needs


def bound(algebra: Algebra, loop: Feedback[Typed]) -> Gradient:
    """For a step that keeps its coordinates apart. Any other gets a reason, and no bound."""
    try:
        rows = jacobian(algebra, loop)
    except NoJacobian as reason:
        return Gradient(False, str(reason))
    proof, narrowed = _prove(algebra, loop, rows), rows
    assumed = () if proof else _needed(algebra.cell, partial(_holds, loop=loop))
    if assumed:  # The entries are shown as they are without assumptions, but have narrower ranges.
        algebra = Algebra(algebra.cell, assumed=assumed)
        narrowed = jacobian(algebra, loop)
        proof = _prove(algebra, loop, narrowed)
    ranges = {
        entry: _range(algebra, narrowed[name].get(state, S.Zero))
        for name, row in rows.items()
        for state, entry in row.items()
    }
    if proof:
        ranges = {entry: meet(found, Interval(-1, 1)) for entry, found in ranges.items()}
        return Gradient(True, proof, rows, ranges, assumed)
    return Gradient(False, _obstacle(algebra, loop, rows), rows, ranges)


def bound_memory(algebra: Algebra, memory: MemoryLoop) -> Gradient:
    """For a step with terms of rank one."""
    holds = partial(contracts, memory=memory)
    assumed: tuple[Assumption, ...] = ()
    if holds(algebra) or (assumed := _needed(algebra.cell, holds)):
        reason = "the transition is made of symmetric factors with eigenvalues in [-1, 1]"
        return Gradient(True, reason, assumed=assumed)
    return Gradient(
        False,
        "the transition was not shown to be made of gates in [-1, 1] and factors I - b outer(k, k) "
        "with b dot(k, k) in [0, 2]",
    )


def _entries(rows: dict[str, Row]) -> list[Expr]:
    return [entry for row in rows.values() for entry in row.values()]


def _range(algebra: Algebra, entry: Expr) -> Interval:
    found = algebra.range(algebra.complex.modulus(entry))
    return absolute(found) if algebra.complex.is_complex(entry) else found


def _holds(algebra: Algebra, loop: Feedback[Typed]) -> bool:
    return bool(_prove(algebra, loop, jacobian(algebra, loop)))


def _needed(cell: TypedCell, holds: Callable[[Algebra], bool]) -> tuple[Assumption, ...]:
    """Assumptions that give a proof, none of which it can do without. Empty if all give none."""
    needed = tuple(cell.assumptions)
    if not (needed and holds(Algebra(cell, assumed=needed))):
        return ()
    width = len(needed)
    while width > 1:  # Long runs are tried first, so that few proofs are needed among many.
        width, start = (width + 1) // 2, 0
        while start < len(needed):
            fewer = needed[:start] + needed[start + width :]
            if fewer and holds(Algebra(cell, assumed=fewer)):
                needed = fewer
            else:
                start += width
    return needed


def _prove(algebra: Algebra, loop: Feedback[Typed], rows: dict[str, Row]) -> str | None:
    """Why a norm of the Jacobian is at most 1, if it can be shown."""
    states = list(dict.fromkeys(state for row in rows.values() for state in row))
    if not states:
        return "no gradient passes round the loop"
    complex = any(map(algebra.complex.is_complex, _entries(rows)))
    if all(_within_one(algebra, row.values()) for row in rows.values()):
        if len(rows) == len(states) == 1:
            within = "of modulus at most 1" if complex else "in [-1, 1]"
            return f"each step multiplies it by a factor {within}"
        return "in each row of the Jacobian the magnitudes sum to at most 1"
    if len(rows) == 1 or any(algebra.timed[state][1] != 1 for state in states):
        return None
    if any(node.op == "reshape" for node in loop.nodes) and not algebra.only_renames:
        return None  # A name may mean another entry in each row.
    columns: dict[Symbol, list[Expr]] = {state: [] for state in states}
    for row in rows.values():
        for state, entry in row.items():
            columns[state].append(entry)
    if all(_within_one(algebra, column) for column in columns.values()):
        return "in each column of the Jacobian the magnitudes sum to at most 1"
    if len(rows) <= _MOST_COUPLED and not complex:
        gram = [
            [Add(*(row.get(a, 0) * row.get(b, 0) for row in rows.values())) for b in states]
            for a in states
        ]
        if all(_within_one(algebra, row) for row in gram):
            return "the Jacobian J lengthens no vector, as the rows of J.T @ J sum to at most 1"
    return None


def _within_one(algebra: Algebra, entries: Iterable[Expr]) -> bool:
    """Whether the magnitudes are proved to sum to at most 1."""
    entries, modulus = list(entries), algebra.complex.modulus
    if any(map(algebra.complex.is_complex, entries)):
        # A modulus is often a root, which squaring removes. That of a sum is at most its terms'.
        terms = []
        for entry in entries:
            each = Add.make_args(algebra.unfold(entry))
            complex, real = sift(each, algebra.complex.is_complex, binary=True)
            terms += [*complex, Add(*real)]
        return (
            (len(entries) == 1 and nonnegative(algebra, 1 - modulus(entries[0]) ** 2))
            or _within_one(algebra, map(modulus, entries))
            or _within_one(algebra, map(modulus, terms))
        )
    ranges = [(entry, algebra.range(entry)) for entry in entries]
    if sum(found.magnitude for _, found in ranges) <= 1:
        return True
    # The sum of the magnitudes is the greatest of the sums with any signs.
    signed = [
        [entry] if low >= 0 else [-entry] if high <= 0 else [entry, -entry]
        for entry, (low, high) in ranges
    ]
    if sum(len(choices) - 1 for choices in signed) > _MOST_SIGNS:
        return False
    return all(nonnegative(algebra, 1 - Add(*terms)) for terms in product(*signed))


def _obstacle(algebra: Algebra, loop: Feedback[Typed], rows: dict[str, Row]) -> str:
    """Why there is no proof."""
    cell = algebra.cell
    read = {symbol for entry in _entries(rows) for symbol in algebra.unfold(entry).free_symbols}
    if consts := sorted(name for name in cell.consts if Symbol(name) in read):
        known = default_consts(cell)
        fixed = {name: known[name] for name in cell.consts if name in known}
        if _holds(Algebra(cell, fixed), loop):
            return f"it holds at the default of {', '.join(consts)}, but a caller may override that"
    sums = {
        name: sum(_range(algebra, e).magnitude for e in row.values()) for name, row in rows.items()
    }
    name = max(sums, key=sums.__getitem__)
    if sums[name] < inf:
        return f"the best bound found for one step of {name} is {float(sums[name]):.6g}, above 1"
    factors = {factor for entry in rows[name].values() for factor in Mul.make_args(entry)}
    limited = {each.name for each in cell.assumptions}
    names = (factor.name for factor in factors if factor.is_Symbol)
    free = sorted(n for n in names if n in cell.params and written_name(n) not in limited)
    reason = f"no bound was found for one step of {name}"
    if free:
        reason += f", and nothing limits the parameter{'s' if free[1:] else ''} {', '.join(free)}"
    return reason
