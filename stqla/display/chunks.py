"""A linear memory's transition and its chunked equations, in the cell's own names."""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise

from sympy import Add, Expr, Function, IndexedBase, Mul, S, Sum, Symbol

from stqla.analysis.affine import at, s, t
from stqla.analysis.algebra import Algebra, subscript
from stqla.analysis.calls import call
from stqla.analysis.matrices import LoopStage, MatrixLoop
from stqla.analysis.memory import Column, Matrix
from stqla.ir.nodes import Typed

MOST_READS = 8  # of a memory whose equations are written out
_LONGEST_FACTOR = 7  # operations in a gate, key or query that gets no name

Equation = tuple[Expr, Expr]
ShownTerm = tuple[Expr, Expr, Expr, str]
"""The scale of a term of rank one, its two vectors, and the axes that it is summed over."""


class ChunkedEquations:
    """Products broadcast by axis, as in a cell. The steps of a chunk count from 1."""

    def __init__(self, algebra: Algebra, memory: MatrixLoop) -> None:
        self.algebra, self.memory = algebra, memory
        self.names: dict[Expr, Symbol] = {}  # of the expressions that are defined here
        self.counts: Counter[str] = Counter()
        self.reads = {
            read: Symbol(memory.names[read]) if read in memory.names else self._fresh("r")
            for read in memory.forms.reads
        }
        self.timed = {*self.reads.values()}
        stages = [memory.stage(*ends) for ends in pairwise(memory.cuts)]
        self.in_stages = None not in stages
        shown = (self._stage(stage) for stage in stages if stage and self.in_stages)
        self.stages = [(gate, terms) for gate, terms in shown if terms or gate != (1, 1)]
        step, state = memory.step, memory.state
        self.gate = self._short(self._gate(step), "a")
        self.writes = [
            (self._short(algebra.value(w.key), "k"), self._name(self._column(column), "w"), w.over)
            for w, column in step.writes.items()
        ]

        written = (_summed(key * column, over) for key, column, over in self.writes)
        kept = self.gate * algebra.value(state)
        self.step: list[Equation] = [(Symbol(state.name), Add(kept, *written))]
        self.chunk: list[Equation] = []
        for read, matrix in memory.forms.reads.items():
            query, own = self._short(self._gate(matrix), "q"), self._own(matrix)
            held = _summed(query * algebra.value(state), memory.key)
            self.step.append((self.reads[read], held + own))
            earlier = self._earlier(self._at(query, t)) if matrix.gate else S.Zero
            self.chunk.append((self._at(self.reads[read], t), earlier + self._at(own, t)))
        start = IndexedBase(Symbol(state.name))
        written = (
            _summed(self._decay(s, t) * self._at(key * column, s), over)
            for key, column, over in self.writes
        )
        added = Sum(Add(*written), (s, 1, t)) if self.writes else S.Zero
        self.chunk.append((start[t], self._decay(S.Zero, t) * start[0] + added))

    def transition(self, show: Callable[[Expr], str], transposed: str, diagonal: str) -> str:
        """The product of its stages, the last first, or nothing if one has no short form."""
        if not self.in_stages:
            return ""
        texts = []
        for (keyed, plain), terms in reversed(self.stages):
            parts = [_factor(show, plain)] * (plain != 1)
            if keyed != 1:
                parts.append(f"{diagonal}({show(keyed)})")
            elif terms or not self.stages[1:]:  # A scalar beside other stages needs none.
                parts.append("I")
            text = " ".join(parts)
            for scale, written, read, over in terms:
                sign = "-" if scale.could_extract_minus_sign() else "+"
                factors = [x for x in (-scale if sign == "-" else scale,) if x != 1]
                term = " ".join(_factor(show, x) for x in (*factors, written, read)) + transposed
                text += f" {sign} " + (f"{show(Symbol('sum'))}({term}, {over})" if over else term)
            texts.append(f"({text})" if terms and self.stages[1:] else text)
        return " ".join(texts) or "I"

    def _stage(self, stage: LoopStage) -> tuple[tuple[Expr, Expr], list[ShownTerm]]:
        terms = []
        for scale, written, read, over in stage.terms:
            (u, a), (w, b) = self._parted(written), self._parted(read)
            terms.append((a * b * self.algebra.value(scale), u, w, ", ".join(over)))
        return self._parted(stage.gate), terms

    def _parted(self, node: Typed) -> tuple[Expr, Expr]:
        """The factors that vary along the key, and the others."""
        keyed, plain, pending = S.One, S.One, [node]
        while pending:
            node = pending.pop()
            if set(node.axes).isdisjoint(self.memory.key):
                plain *= self.algebra.value(node)
            elif node.op in ("mul", "neg"):
                plain, pending = -plain if node.op == "neg" else plain, [*pending, *node.operands]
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
        for written, column, over in self.writes:
            decayed = self._decay(s, t - 1) * self._at(written, s)
            if over:
                terms.append(_summed(query * _summed(decayed * self._at(column, s), over), key))
            else:
                terms.append(_summed(query * decayed, key) * self._at(column, s))
        return held + (Sum(Add(*terms), (s, 1, t - 1)) if terms else 0)

    def _decay(self, since: Expr, until: Expr) -> Expr:
        return S.One if self.gate == 1 else Function("Γ")(since, until)

    def _at(self, expr: Expr, time: Expr) -> Expr:
        own = {name: IndexedBase(name)[time] for name in expr.free_symbols & self.timed}
        return at(self.algebra, expr, time, own)

    def _fresh(self, letter: str) -> Symbol:
        self.counts[letter] += 1
        return Symbol(letter + subscript(self.counts[letter]))

    def _short(self, expr: Expr, letter: str) -> Expr:
        expr = expr.xreplace(self.names)
        return self._name(expr, letter) if self.algebra.size(expr) > _LONGEST_FACTOR else expr

    def _name(self, expr: Expr, letter: str) -> Expr:
        if not (expr.is_Atom or expr in self.names):
            self.names[expr] = self._fresh(letter)
            self.timed.add(self.names[expr])
        return self.names.get(expr, expr)


def _summed(expr: Expr, over: tuple[str, ...]) -> Expr:
    return call("sum", expr, *map(Symbol, over)) if over and expr != 0 else expr


def _factor(show: Callable[[Expr], str], expr: Expr) -> str:
    return f"({show(expr)})" if expr.is_Add or expr.is_Mul else show(expr)
