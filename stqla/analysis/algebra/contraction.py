"""Proves that the step of a linear memory lengthens no vector.

The loop is cut at the matrices that every path passes through, which factors its transition. Each
factor must be D + Σ c k kᵀ for a diagonal D, or that with another diagonal before or after it. The
first is symmetric, and its eigenvalues lie between those of D with each c |k|² added or left out.
"""

from itertools import product
from math import inf

from sympy import Add, Expr, Mul, S, Symbol, factor_terms

from stqla.analysis.algebra.expressions import HIGHEST_POWER, LONGEST, Algebra
from stqla.analysis.algebra.inequality import nonnegative
from stqla.analysis.algebra.intervals import POSITIVE, UNIT, Interval
from stqla.analysis.algebra.symbols import OPERATORS, call
from stqla.analysis.memory_loop import DEEPEST, Factor, MemoryLoop, RankOne
from stqla.ir.nodes import Typed

_MOST_TERMS = 4  # of rank one in a factor; each doubles the work
_LONGEST_FACTOR = 8  # in the cuts that it spans
_KEY = "key"

Labels = tuple[tuple[str, object], ...]
"""What some axes stand for here: the key, another axis, or one entry."""


def contracts(algebra: Algebra, memory: MemoryLoop) -> bool:
    """Whether the step's Euclidean norm is proved to be at most 1."""
    if len(memory.key) > 1:
        return False
    prover, cuts = _Prover(algebra, memory), memory.cuts
    proved = {0}  # the cuts up to which the loop is a product of such factors
    for at, end in enumerate(cuts):
        starts = [start for start in cuts[max(at - _LONGEST_FACTOR, 0) : at] if start in proved]
        if any(prover.contracts(memory.factor(start, end)) for start in reversed(starts)):
            proved.add(end)
    return len(memory.loop) - 1 in proved


class _Prover:
    """Spells one entry of each coefficient as a formula, in which a variable with a range stands
    for each function that is not arithmetic."""

    def __init__(self, algebra: Algebra, memory: MemoryLoop) -> None:
        self.algebra, [self.key] = algebra, memory.key
        self.variables: dict[object, Symbol] = {}
        self.keyed: set[Symbol] = set()  # those that vary along the key
        self.entries: dict[tuple[Typed, Labels], Expr] = {}
        # Bounds on some sums along the key, by their terms, which are not negative.
        self.sums: dict[Expr, Expr] = {S.One: self._size(self.key)}

    def contracts(self, factor: Factor | None) -> bool:
        if factor is None or len(factor.terms) > _MOST_TERMS:
            return False
        terms = []  # in which only the two vectors vary along the key
        for scale, written, read, over in factor.terms:
            (u, a), (w, b) = self._split(self._of(written)), self._split(self._of(read))
            # A sum over an axis is the mean of its terms times their count.
            terms.append(RankOne(Mul(a, b, self._of(scale), *map(self._size, over)), u, w, ()))
        gate = self._of(factor.gate)
        if self._symmetric(gate, terms):
            return True
        # Otherwise the gate along the key may be a factor of its own, on either side.
        keyed, plain = self._split(gate)
        before = [term._replace(read=term.read / keyed) for term in terms]
        after = [term._replace(written=term.written / keyed) for term in terms]
        return (
            keyed != 1
            and self._within_one(keyed)
            and (self._symmetric(plain, before) or self._symmetric(plain, after))
        )

    def _symmetric(self, gate: Expr, terms: list[RankOne]) -> bool:
        """Whether it is symmetric, with eigenvalues in [-1, 1]."""
        if any(term.written != term.read for term in terms) or not self._within_one(gate):
            return False
        # Each bound on the first vector's length is tried, with the simplest for the others.
        bounds = [self._squared_lengths(term.read) for term in terms]
        for lengths in product(*bounds[:1], *(each[:1] for each in bounds[1:])):
            ends = ([0, term.scale * length] for term, length in zip(terms, lengths, strict=True))
            if all(self._within_one(gate + Add(*added)) for added in product(*ends)):
                return True
        return False

    def _squared_lengths(self, vector: Expr) -> list[Expr]:
        """Upper bounds, from the sums that the cell forms and the norms that it applies. The
        simplest comes first."""
        found = []
        for term, total in self.sums.items():
            # The sum may be along a shorter axis than the key, unless the two share a variable.
            if term != 1 and not term.free_symbols & vector.free_symbols & self.keyed:
                continue
            rest = vector**2 / term
            if (most := self.algebra.range(rest).magnitude) < inf:
                found.append((len(rest.free_symbols), term == 1, total * S(most)))
        return [bound for *_, bound in sorted(found, key=lambda each: each[:2])]

    def _within_one(self, expr: Expr) -> bool:
        return all(nonnegative(self.algebra, 1 + sign * expr) for sign in (1, -1))

    def _size(self, axis: str) -> Expr:
        return self.algebra.value(Typed.m.count((axis,)))

    def _split(self, expr: Expr) -> tuple[Expr, Expr]:
        """The factors that vary along the key, and the others."""
        plain, keyed = factor_terms(expr).as_independent(*self.keyed, as_Add=False)
        return (keyed, plain) if expr.free_symbols & self.keyed else (S.One, expr)

    def _of(self, node: Typed) -> Expr:
        return self._entry(node, {self.key: _KEY}, DEEPEST)

    def _entry(self, node: Typed, labels: dict[str, object], depth: int) -> Expr:
        own = tuple((axis, labels.get(axis, axis)) for axis in sorted(node.axes))
        if (node, own) not in self.entries:
            found = self._spelled(node, dict(own), depth - 1) if depth else None
            if found is None or self.algebra.size(found) > 2 * LONGEST:
                found = self._opaque(node, own)
            self.entries[node, own] = found
        return self.entries[node, own]

    def _spelled(self, node: Typed, labels: dict[str, object], depth: int) -> Expr | None:
        """An entry in terms of its operands' entries, or None if it has no such formula."""
        algebra, op, args = self.algebra, node.op, node.operands

        def entry(of: Typed, **more: object) -> Expr:
            return self._entry(of, labels | more, depth)

        if op in ("number", "size"):
            return algebra.value(node)
        if op == "equation" and algebra.value(node) in algebra.definitions:
            return entry(algebra.cell.reads[node][0])
        if op in ("spread", "stopgrad"):
            return entry(args[0])
        if op == "reshape" and len(node.source) == len(node.target) == 1:
            return entry(args[0], **{node.source[0]: labels[node.target[0]]})
        if op == "at":
            return entry(args[0], **{node.name: (algebra.value(node.index),)})
        if op in OPERATORS:
            return algebra.operate(node.but(owner=""), [*map(entry, args)])
        if op == "where":
            chosen = self._variable(("chosen", entry(args[0])), UNIT, entry(args[0]))
            return chosen * entry(args[1]) + (1 - chosen) * entry(args[2])
        if op in ("sqrt", "rsqrt", "pow"):
            power = entry(args[1]) if op == "pow" else S.Half if op == "sqrt" else -S.Half
            if power.is_Rational and power.q <= 2 and abs(power.p) <= HIGHEST_POWER:
                base = entry(args[0])
                return (base if power.q == 1 else call("sqrt", base)) ** power.p
        if op in ("sum", "mean", "dot") and len(node.over) == 1 and _KEY not in labels.values():
            term, plain = self._split(Mul(*(entry(arg, **{node.over[0]: _KEY}) for arg in args)))
            if term != 1 and algebra.range(term).low >= 0:
                total = self.sums[term] = self._variable(("sum", term), POSITIVE)
                return plain * total / (self._size(node.over[0]) if op == "mean" else 1)
        return None

    def _opaque(self, node: Typed, own: Labels) -> Expr:
        """A variable for an entry. A norm along the key also bounds the sum of its squares."""
        algebra = self.algebra
        value = algebra.value(node)
        found = self._variable((algebra.unfold(value), own), algebra.range(value))
        if along := [axis for axis, label in own if label == _KEY]:
            self.keyed.add(found)
            if node.op in ("normalize", "softmax") and along[0] in node.over:
                self.sums[found**2] = S.One
            elif node.op in ("rmsnorm", "layernorm") and along[0] in node.over:
                epsilons = (algebra.range(algebra.value(eps)) for eps in node.operands[1:])
                if all(eps.low >= 0 for eps in epsilons):
                    names = [self.key if axis in along else axis for axis in node.over]
                    self.sums[found**2] = Mul(*map(self._size, names))
        return found

    def _variable(self, identity: object, within: Interval, like: Expr = S.One) -> Symbol:
        if identity not in self.variables:
            self.variables[identity] = self.algebra.variable(within)
            if like.free_symbols & self.keyed:
                self.keyed.add(self.variables[identity])
        return self.variables[identity]
