"""An affine loop as s[t] = A[t] s[t-1] + b[t], and its closed form over time."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property

from sympy import Eq, Expr, Function, IndexedBase, Product, S, SparseMatrix, Sum, Symbol, symbols

from stqla.analysis.algebra.expressions import Algebra
from stqla.analysis.algebra.jacobian import NoJacobian, Row, jacobian
from stqla.analysis.classify import Feedback
from stqla.ir.nodes import Reach, Steps, Typed

LONGEST_WRITTEN_DELAY = 1024  # each step of a delay is a row and a column of the matrix A

# Indices of steps. That they are whole numbers also keeps them apart from a cell's own names.
t, s, r = symbols("t s r", integer=True)


@dataclass(frozen=True)
class Recurrence:
    """Each state is its offset, plus its row's entries times the delayed states."""

    rows: dict[str, Row]
    offsets: dict[str, Expr]
    delays: dict[Symbol, tuple[str, int]]  # the name and steps of each delayed state
    algebra: Algebra

    @cached_property
    def longest(self) -> dict[str, int]:
        """The longest delay of each state."""
        longest = dict.fromkeys(self.rows, 1)
        for name, steps in self.delays.values():
            longest[name] = max(longest[name], steps)
        return longest

    @property
    def width(self) -> int:
        """The number of entries in the vector s[t]."""
        return sum(self.longest.values())

    @cached_property
    def slots(self) -> list[tuple[str, int]]:
        """The entries of the vector s[t], as names and steps back: (h, 0), (h, 1) and so on."""
        if (steps := max(self.longest.values())) > LONGEST_WRITTEN_DELAY:
            raise ValueError(
                f"slots, A and b are written out for delays of up to {LONGEST_WRITTEN_DELAY:,} "
                f"steps, not {steps:,}; `rows` and `offsets` give the same loop"
            )
        return [(name, back) for name, steps in self.longest.items() for back in range(steps)]

    @cached_property
    def A(self) -> SparseMatrix:
        place = {slot: index for index, slot in enumerate(self.slots)}
        entries = {(i, i - 1): S.One for (_, back), i in place.items() if back}
        for name, row in self.rows.items():
            for state, entry in row.items():
                source, steps = self.delays[state]
                key = place[name, 0], place[source, steps - 1]
                entries[key] = entries.get(key, 0) + entry
        return SparseMatrix(len(place), len(place), entries)

    @cached_property
    def b(self) -> SparseMatrix:
        return SparseMatrix([0 if back else self.offsets[name] for name, back in self.slots])

    def at(self, expr: Expr, time: Expr) -> Expr:
        return at(self.algebra, expr, time)

    @cached_property
    def closed_form(self) -> Eq:
        """The state after steps 1 to t. With several slots it is in terms of `A`, `b` and `v`."""
        if self.width > 1:
            A, b, v = (Function(name, commutative=False) for name in "Abv")
            carried = Product(A(t - r), (r, 0, t - s - 1)) * b(s)
            start = Product(A(t - r), (r, 0, t - 1)) * v(0)
            return Eq(v(t), Sum(carried, (s, 1, t)) + start, evaluate=False)
        [(name, row)] = self.rows.items()
        factor, state = self.at(sum(row.values(), S.Zero), r), IndexedBase(Symbol(name))

        def decay(since: Expr) -> Expr:
            return Product(factor, (r, since + 1, t)) if factor.has(r) else factor ** (t - since)

        pooled = Sum(self.at(self.offsets[name], s) * decay(s), (s, 1, t))
        return Eq(state[t], pooled + decay(S.Zero) * state[0], evaluate=False)


def at(algebra: Algebra, expr: Expr, time: Expr, more: Container[Symbol] = ()) -> Expr:
    """An expression at a given step: `f` becomes `f[time]`, and `h[t-1]` becomes `h[time - 1]`.
    `more` has names that change with time, beyond those that the algebra knows."""
    indexed = {}
    for symbol in expr.free_symbols:
        if symbol in algebra.timed or symbol in more:
            name, steps = algebra.timed.get(symbol, (symbol.name, 0))
            indexed[symbol] = IndexedBase(Symbol(name))[time - _back(steps)]
    return expr.xreplace(indexed)


def _back(steps: Steps) -> Expr:
    if isinstance(steps, Reach):
        return Symbol(steps.axis) - 1 + _back(steps.steps)
    return Symbol(steps) if isinstance(steps, str) else S(steps)


def recurrence(
    algebra: Algebra, loop: Feedback[Typed], lags: Mapping[Typed, int]
) -> Recurrence | None:
    """None if it has no Jacobian to write out, as when it couples too many states."""
    try:
        rows = jacobian(algebra, loop)
    except NoJacobian:
        return None
    cell = algebra.cell
    values: dict[Typed, Expr] = {}  # each node of the loop, with 0 put for the delayed states
    delays = {}
    for node in loop.nodes:
        if node.op == "delay":
            values[node], delays[algebra.value(node)] = S.Zero, (node.name, lags[node])
        else:
            reads = [values[n] if n in values else algebra.value(n) for n in cell.reads[node]]
            values[node] = reads[0] if node.op == "equation" else algebra.operate(node, reads)
    offsets = {name: values[cell.values[name]] for name in rows}
    return Recurrence(rows, offsets, delays, algebra)
