"""Turns each statement of a cell into code, and puts the equations in an order that can run."""

from itertools import pairwise

from stqla.diagnostics import MOST_OF_A_CYCLE, Span, spell_cycle
from stqla.graphs import components, cycle_in
from stqla.ir import nodes
from stqla.ir.code import INITIAL, LEAVES, START, STEP, Code, Op, numeric
from stqla.ir.lookup import Lookup
from stqla.ir.scope import Scope
from stqla.syntax.tree import WEIGHTS, Statement

_PLACES = {
    "equation": STEP,
    "init": START,
    "assume": numeric("a bound"),
    **dict.fromkeys(WEIGHTS, INITIAL),
    **dict.fromkeys(("const", "size", "space"), numeric("a default")),
}


class Resolved:
    """The code of a cell's statements. It adds any faults to the scope's."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.values = self._codes(scope.declared)  # the equations, defaults and initial values
        self.inits = self._codes(scope.inits)
        self.sizes = self._codes(scope.shadowed)
        self.bounds = [self._code(each) for each in scope.assumptions]
        self._check_matrices()
        self.order = self._sort()
        self._check_starts()

    def _codes(self, statements: dict[str, Statement]) -> dict[str, Code]:
        return {name: self._code(each) for name, each in statements.items() if each.value}

    def _code(self, statement: Statement) -> Code:
        assert statement.value
        term = statement.value.args[1] if statement.kind == "assume" else statement.value
        return Lookup(self.scope, statement.name).expression(term, _PLACES[statement.kind])

    def _check_matrices(self) -> None:
        """A matrix is no value, except in the initial value of another."""
        scope = self.scope
        for owner, code in (*self.values.items(), *self.inits.items()):
            fills_matrix = owner in scope.matrices and code is self.values.get(owner)
            for op in code:
                if op.kind is not nodes.Parameter or op.name not in scope.matrices:
                    continue
                if fills_matrix:
                    op.kind, op.detail = nodes.Weights, False
                else:
                    message = f"`{op.name}` is a matrix, so it can only stand left of `@`"
                    scope.report(message, op.span, "`*` is always coordinatewise")

    def _check_starts(self) -> None:
        """An `init` may read an equation too, if that is the same at every step."""
        fixed = set(self.scope.statics)

        def varies(op: Op) -> bool:
            if op.kind in (nodes.Input, nodes.Variable):
                return op.name not in fixed
            return op.kind is nodes.Delay or op.is_random

        for name in self.order:
            if not any(map(varies, self.values[name])):
                fixed.add(name)
        for op in (op for code in self.inits.values() for op in code if varies(op)):
            what = f"`{op.name}` is delayed" if op.name in fixed else self.scope.describe(op.name)
            self.scope.report(f"{START.rule}, but {what}", op.span)

    def _sort(self) -> list[str]:
        """The equations and defaults, each after those that it reads without a delay."""

        def is_read(op: Op) -> bool:
            if (
                op.kind not in (nodes.Variable, nodes.Const, nodes.Size)
                or op.name not in self.values
            ):
                return False
            return op.kind is LEAVES[self.scope.kind(op.name)]  # The size H is not `const H`.

        reads = {
            name: {op.name: op.span for op in code if is_read(op)}
            for name, code in self.values.items()
        }
        groups = components(reads, reads.__getitem__)
        for group in groups:
            if cycle := cycle_in(group, reads.__getitem__):
                self._report_cycle(cycle, reads)
        return [name for group in groups for name in group]

    def _report_cycle(self, cycle: list[str], reads: dict[str, dict[str, Span]]) -> None:
        name, links = cycle[0], list(pairwise(cycle))[:MOST_OF_A_CYCLE]
        labels = [(reads[a][b], f"`{a}` reads `{b}`") for a, b in links]
        problem, advice = "is defined by itself", ""
        if self.scope.kind(name) == "equation":
            problem = "depends on itself with no delay"
            advice = f"read an earlier step, as in `{name}[t-1]`"
        message = f"`{name}` {problem}, in the cycle {spell_cycle(cycle)}"
        self.scope.report(message, labels[0][0], advice, *labels)
