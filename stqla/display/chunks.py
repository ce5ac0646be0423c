"""A linear memory's transition and its chunked equations, in the cell's own names."""

from collections import Counter
from itertools import pairwise

from sympy import Add, Expr, IndexedBase, Mul, S, Sum, Symbol

from stqla.analysis.algebra.closed_form import at, s, t
from stqla.analysis.algebra.expressions import Algebra
from stqla.analysis.algebra.symbols import call, numbered, space
from stqla.analysis.memory import Column, Matrix
from stqla.analysis.memory_loop import Factor, MemoryLoop, RankOne
from stqla.display.notation import Notation
from stqla.ir.nodes import Typed

_LONGEST_UNNAMED = 7  # operations in a gate, key or query that gets no name

Equation = tuple[Expr, Expr]


class ChunkedEquations:
    """`step` has the equations of one step, and `chunk` those of step t of a chunk, counted from 1.

    Products broadcast by axis, as in a cell. Γ(s, t) is the product of the gates after s, up to t.
    """

    def __init__(self, algebra: Algebra, memory: MemoryLoop) -> None:
        self.algebra, self.memory = algebra, memory
        self.names: dict[Expr, Symbol] = {}  # of the expressions that are defined here
        self._counts: Counter[str] = Counter()
        self.reads = {
            read: Symbol(memory.names[read]) if read in memory.names else self._fresh("r")
            for read in memory.forms.reads
        }
        factors = [memory.factor(*ends) for ends in pairwise(memory.cuts)]
        self._factors = None if None in factors else [self._factor(f) for f in factors if f]
        self.gate = self._short(self._gate(memory.step), "a")
        self._writes = [
            (self._short(algebra.value(w.key), "k"), self._name(self._column(column), "w"), w.over)
            for w, column in memory.step.writes.items()
        ]

        state, past = Symbol(memory.state.name), algebra.value(memory.state)
        written = (_summed(key * column, over) for key, column, over in self._writes)
        self.step: list[Equation] = [(state, Add(self.gate * past, *written))]
        self.chunk: list[Equation] = []
        for read, matrix in memory.forms.reads.items():
            query, own = self._short(self._gate(matrix), "q"), self._own(matrix)
            self.step.append((self.reads[read], _summed(query * past, memory.key) + own))
            earlier = self._earlier(self._at(query, t)) if matrix.gate else S.Zero
            self.chunk.append((self._at(self.reads[read], t), earlier + self._at(own, t)))
        written = (
            _summed(self._decay(s, t) * self._at(key * column, s), over)
            for key, column, over in self._writes
        )
        added = Sum(Add(*written), (s, 1, t)) if self._writes else S.Zero
        at_step = IndexedBase(state)
        self.chunk.append((at_step[t], self._decay(S.Zero, t) * at_step[0] + added))

    def transition(self, notation: Notation) -> str:
        """The product of its factors, the last first, or nothing if one has no short form."""
        if self._factors is None:
            return ""

        def bracketed(expr: Expr) -> str:
            return f"({notation.show(expr)})" if expr.is_Add or expr.is_Mul else notation.show(expr)

        factors = [each for each in self._factors if each != (1, 1, [])]
        texts = []
        for keyed, plain, terms in reversed(factors):
            parts = [] if plain == 1 else [bracketed(plain)]
            if keyed != 1:
                parts.append(f"{notation.diagonal}({notation.show(keyed)})")
            elif terms or len(factors) == 1:  # A scalar beside other factors needs no I.
                parts.append("I")
            for scale, written, read, over in terms:
                sign, scale = ("-", -scale) if scale.could_extract_minus_sign() else ("+", scale)
                shown = (written, read) if scale == 1 else (scale, written, read)
                term = " ".join(map(bracketed, shown)) + notation.transposed
                if over:
                    term = f"{notation.show(Symbol('sum'))}({term}, {', '.join(over)})"
                parts += sign, term
            text = " ".join(parts)
            texts.append(f"({text})" if terms and len(factors) > 1 else text)
        return " ".join(texts) or "I"

    def _factor(self, factor: Factor) -> tuple[Expr, Expr, list[RankOne]]:
        """Its gate along the key, its other gate, and its terms."""
        terms = []
        for scale, written, read, over in factor.terms:
            (u, a), (w, b) = self._parted(written), self._parted(read)
            terms.append(RankOne(a * b * self.algebra.value(scale), u, w, over))
        return *self._parted(factor.gate), terms

    def _parted(self, node: Typed) -> tuple[Expr, Expr]:
        """The factors that vary along the key, and the others."""
        keyed, plain, pending = S.One, S.One, [node]
        while pending:
            node = pending.pop()
            if set(node.axes).isdisjoint(self.memory.key):
                plain *= self.algebra.value(node)
            elif node.op in ("mul", "neg"):
                plain *= -1 if node.op == "neg" else 1
                pending += node.operands
            else:
                keyed *= self.algebra.value(node)
        return self._short(keyed, "k"), plain

    def _gate(self, matrix: Matrix) -> Expr:
        return Mul(*map(self.algebra.value, matrix.gate)) if matrix.gate else S.Zero

    def _column(self, column: Column) -> Expr:
        value = self.algebra.value
        return Add(*(value(c) * (1 if r is None else self.reads[r]) for r, c in column.items()))

    def _own(self, matrix: Matrix) -> Expr:
        """What a read takes from the terms of its own step."""
        terms, value = [], self.algebra.value
        for write, column in matrix.writes.items():
            key, written = value(write.key).xreplace(self.names), self._column(column)
            if write.outside is not None:  # Its axes are not those of the sum over the terms.
                whole = _summed(key * written, write.over) * value(write.outside)
                terms.append(_summed(whole, self.memory.key))
            else:
                score = _summed(key, self.memory.key)
                terms.append(_summed(score * self.names.get(written, written), write.over))
        return Add(*terms)

    def _earlier(self, query: Expr) -> Expr:
        """What a query finds of the state before the chunk, and of its earlier steps."""
        start, key = IndexedBase(Symbol(self.memory.state.name))[0], self.memory.key
        held, terms = _summed(query * self._decay(S.Zero, t - 1) * start, key), []
        for written, column, over in self._writes:
            decayed = self._decay(s, t - 1) * self._at(written, s)
            if over:
                terms.append(_summed(query * _summed(decayed * self._at(column, s), over), key))
            else:
                terms.append(_summed(query * decayed, key) * self._at(column, s))
        return held + (Sum(Add(*terms), (s, 1, t - 1)) if terms else 0)

    def _decay(self, since: Expr, until: Expr) -> Expr:
        return S.One if self.gate == 1 else call("Γ", since, until)

    def _at(self, expr: Expr, time: Expr) -> Expr:
        return at(self.algebra, expr, time, {*self.reads.values(), *self.names.values()})

    def _fresh(self, letter: str) -> Symbol:
        self._counts[letter] += 1
        return Symbol(numbered(letter, self._counts[letter]))

    def _short(self, expr: Expr, letter: str) -> Expr:
        expr = expr.xreplace(self.names)
        return self._name(expr, letter) if self.algebra.size(expr) > _LONGEST_UNNAMED else expr

    def _name(self, expr: Expr, letter: str) -> Expr:
        if not (expr.is_Atom or expr in self.names):
            self.names[expr] = self._fresh(letter)
        return self.names.get(expr, expr)


def _summed(expr: Expr, over: tuple[str, ...]) -> Expr:
    return call("sum", expr, *map(space, over)) if over and expr != 0 else expr
