"""Looks up the names in each expression, and checks that what they name may stand there."""

from collections.abc import Iterator
from fractions import Fraction
from math import inf, pi

from stqla.diagnostics import CellError, Span, fault
from stqla.graphs import components
from stqla.ir import nodes
from stqla.ir.calls import BUILT_INS, FILLS, Calls
from stqla.ir.code import (
    INITIAL,
    LEAVES,
    MATRIX,
    START,
    STEP,
    Code,
    Op,
    Pending,
    Place,
    Resolved,
    numeric,
)
from stqla.ir.scope import GIVEN_CONSTS, WEIGHTS, Scope
from stqla.primitives import PRIMITIVES
from stqla.syntax.limits import MAX_DELAY
from stqla.syntax.tree import Expression, Statement

_MOST_SHOWN = 10  # names of a cycle
NUMBERS = {"inf": inf, "pi": Fraction(pi)}
OPERATORS = {(r.symbol, r.arity): name for name, r in PRIMITIVES.items() if r.symbol}
_PLACES = {
    "equation": STEP,
    "init": START,
    **dict.fromkeys(("const", "size", "space"), numeric("a default")),
}
_NO_MATRIX = "`*` is the coordinatewise product, and `dot(a, b, K)` contracts two values"


class Resolver(Calls):
    """Gives `values`, the code that each declared name is defined by, that of the `inits`, and the
    `bounds` of the assumptions."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self._earlier: set[str] = set()
        self.values: dict[str, Code] = {}
        for name, statement in scope.declared.items():
            if statement.value:
                self.values[name] = self._code(statement)
            self._earlier.add(name)
        self.inits = {name: self._code(statement) for name, statement in scope.inits.items()}
        shadowed = scope.shadowed.items()
        self.sizes = {name: self._code(each) for name, each in shadowed if each.value}
        comparisons = [each.value for each in scope.assumptions if each.value]
        self.bounds = [self.expression(each.args[1], numeric("a bound")) for each in comparisons]
        self._check_matrices()
        self.order = self._sort()
        self._check_starts()

    def _code(self, statement: Statement) -> Code:
        assert statement.value
        self.owner = statement.name
        return self.expression(statement.value, _PLACES.get(statement.kind, INITIAL))

    def expression(self, term: Expression, place: Place) -> Code:
        """Adds any faults to the scope's."""
        code, pending = Code(), list[Pending]([(term, place)])
        while pending:
            if isinstance(next_up := pending.pop(), Op):
                code.append(next_up)
                continue
            term, place = next_up
            try:
                op, operands = getattr(self, f"_{term.form}")(term, place)
                code.append(op)
                pending += operands
            except CellError as error:
                self.scope.faults += error.faults
                # What is inside a faulty call may have faults of its own.
                values = (arg for arg in term.args if arg.form in ("name", "call", "operator"))
                pending += [(arg, place) for arg in values if term.form == "call"]
        return code[::-1]

    def _number(self, term: Expression, place: Place) -> Resolved:
        return Op(nodes.Number, "", term.span, detail=term.number), []

    def _tuple(self, term: Expression, place: Place) -> Resolved:
        raise fault("expected one value, found several", term.span, "`[a, b]` joins vectors")

    def _arrow(self, term: Expression, place: Place) -> Resolved:
        raise fault("only `reshape` and `solve` take axes with `->`", term.span)

    def _keyword(self, term: Expression, place: Place) -> Resolved:
        raise fault(f"expected a value, not the keyword `{term.text}`", term.span)

    def _transposed(self, term: Expression, place: Place) -> Resolved:
        [inner] = term.args
        if place is not MATRIX:
            advice = "`reshape(v, (N, M) -> (M, N))` transposes a value"
            advice = "" if self.scope.kind(inner.text) in WEIGHTS else advice
            shown = inner.text * (inner.form == "name")
            raise fault(f"`{shown}.T` can only stand left of `@`", term.span, advice)
        # A coordinatewise expression is transposed by transposing each of its matrices.
        code = self.expression(inner, place)
        for op in code:
            op.detail = not op.detail if op.kind is nodes.Weights else op.detail
        return code.pop() if code else Op(nodes.Weights, "", term.span), [*code]

    def _given(self, term: Expression, place: Place) -> Resolved:
        """What a name means where no declaration has taken it."""
        if (name := term.text) in self.scope.spaces or name in GIVEN_CONSTS:
            return Op(nodes.Size if name in self.scope.spaces else nodes.Const, name, term.span), []
        if name in NUMBERS:
            return Op(nodes.Number, name, term.span, detail=NUMBERS[name]), []
        return self._fill(term, place)

    def _name(self, term: Expression, place: Place) -> Resolved:
        name, scope = term.text, self.scope
        if not scope.kind(name):
            if name in NUMBERS or name in FILLS:
                return self._given(term, place)
            if name in BUILT_INS:
                message = f"`{name}` is a function, and no value has that name"
                raise fault(message, term.span, f"call it, as in `{name}(...)`")
        elif place is MATRIX and scope.kind(name) not in place.reads:
            advice = (
                "`dot(a, b, K)` contracts two values, and `def` names an expression of matrices"
            )
            raise fault(f"`@` applies a matrix, but {scope.describe(name)}", term.span, advice)
        kind = self._look_up(term, place)
        if place is MATRIX and kind in WEIGHTS and scope.stated.get(name) != ():
            self._check_matrix(term)
            return Op(nodes.Weights, name, term.span, detail=False), []
        return Op(LEAVES[kind], name, term.span), []

    def _look_up(self, term: Expression, place: Place) -> str:
        scope, name = self.scope, term.text
        kind = scope.kind(name)
        if not kind:
            advice = scope.suggest(name, self._fitting(term, place))
            if name.endswith("T") and scope.kind(name[:-1]) in WEIGHTS:
                advice = f"a transpose is written `{name[:-1]}.T`"
            elif name.endswith("_t") and scope.kind(name[:-2]):
                advice = f"a step is written `{name[:-2]}[t]`"
            raise fault(f"`{name}` is not declared", term.span, advice)
        if kind not in place.reads:
            raise fault(f"{place.rule}, but {scope.describe(name)}", term.span)
        if place is INITIAL and kind in WEIGHTS and name not in self._earlier:
            raise fault(f"an initial value reads earlier parameters only, not `{name}`", term.span)
        return kind

    def _fitting(self, term: Expression, place: Place) -> Iterator[str]:
        """The names that could stand in for an unknown one."""
        scope = self.scope
        kinds = ("input", "equation") if term.form == "timed" else place.reads
        for name in (*scope.declared, *scope.spaces, *GIVEN_CONSTS, *NUMBERS):
            kind = scope.kind(name) or "const"
            # Where a value may stand, `h` is a missing value and no slip for the size `H`.
            is_letter = kind == "size" and len(name) == 1 and "param" in kinds
            if kind in kinds and not is_letter:
                yield name

    def _timed(self, term: Expression, place: Place) -> Resolved:
        name, kind = term.text, self._look_up(term, place)
        if kind not in ("input", "equation") or name in self.scope.statics:
            message = f"{self.scope.describe(name)}, which is the same at every step"
            raise fault(message, term.span, f"write `{name}` alone")
        if not term.args:
            return Op(LEAVES[kind], name, term.span), []
        back = term.args[0]
        steps: int | str = back.text
        if back.form == "number":
            if back.number.denominator != 1 or not 1 <= back.number <= MAX_DELAY:
                raise fault(f"a delay is a whole number from 1 to {MAX_DELAY:,}", back.span)
            steps = int(back.number)
        elif back.form != "name" or self._look_up(back, place) != "const":
            advice = f"declare `const k = ...`, and write `{name}[t-k]`"
            raise fault("a delay is a whole number or a constant", back.span, advice)
        return Op(nodes.Delay, name, term.span, detail=steps), []

    def _operator(self, term: Expression, place: Place) -> Resolved:
        if term.text != "@":
            op = Op(
                nodes.Apply, OPERATORS[term.text, len(term.args)], term.span, len(term.args), ()
            )
            return op, [(arg, place) for arg in term.args]
        left, operand = term.args
        faults, matrix = len(self.scope.faults), Code()
        if place is MATRIX:
            advice = "apply one matrix and then the other, as in `A @ B @ v`"
            raise fault("matrices cannot be multiplied together", term.span, advice)
        if place in (STEP, START):
            matrix = self.expression(left, MATRIX)
        else:
            self.scope.report("`@` can only be used in an equation or an `init`", left.span)
        names = [op.name for op in matrix if op.kind is nodes.Weights]
        if not names and len(self.scope.faults) == faults:
            what = self.scope.describe(left.text) if self.scope.kind(left.text) else "this is none"
            if left.text in self.scope.stated:
                what = f"`{left.text}` is a scalar"
            self.scope.report(f"`@` applies a matrix, but {what}", left.span, _NO_MATRIX)
        op = Op(nodes.MatMul, next(iter(names), ""), term.span, 1, attached=matrix)
        return op, [(operand, place)]

    def _check_matrix(self, term: Expression) -> None:
        scope, name = self.scope, term.text
        if axes := scope.stated.get(name):
            what, advice = "a vector", _NO_MATRIX
            if len(axes) == 2:
                what, advice = "a grid", f"a matrix is stated as `{name}: {axes[1]} -> {axes[0]}`"
            label = (scope.declared[name].span, "its shape has no `->`")
            raise fault(f"`@` applies a matrix, but `{name}` is {what}", term.span, advice, label)
        scope.matrices.add(name)

    def _join(self, term: Expression, place: Place) -> Resolved:
        if place not in (STEP, START):
            raise fault("a join cannot stand here", term.span, place.rule)
        return Op(nodes.Join, "", term.span, len(term.args)), [(arg, place) for arg in term.args]

    def _piece(self, term: Expression, place: Place) -> Resolved:
        whole, *spaces = term.args
        cut = tuple(self._axes([space]) for space in spaces), int(term.number)
        return Op(nodes.Piece, "", term.span, 1, cut), [(whole, place)]

    def _enter(self, term: Expression, place: Place) -> Resolved:
        port = term.text, self.owner
        return Op(nodes.Reshape, term.form, term.span, 1, port), [(term.args[0], place)]

    _leave = _enter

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
            named = op.kind in (nodes.Input, nodes.Variable)
            return op.name not in fixed if named else op.kind is nodes.Delay or op.is_random

        for name in self.order:
            if not any(map(varies, self.values[name])):
                fixed.add(name)
        for op in (op for code in self.inits.values() for op in code if varies(op)):
            what = f"`{op.name}` is delayed" if op.name in fixed else self.scope.describe(op.name)
            self.scope.report(f"{START.rule}, but {what}", op.span)

    def _sort(self) -> list[str]:
        """The equations and defaults, each after those that it reads without a delay."""
        now, declared = (nodes.Variable, nodes.Const, nodes.Size), self.scope.declared

        def is_read(op: Op) -> bool:
            defined = op.kind in now and op.name in self.values
            return defined and op.kind is LEAVES[declared[op.name].kind]

        reads = {
            name: {op.name: op.span for op in filter(is_read, code)}
            for name, code in self.values.items()
        }
        groups = components(reads, reads.__getitem__)
        for group in groups:
            if len(group) > 1 or group[0] in reads[group[0]]:
                self._report_cycle(group, reads)
        return [name for group in groups for name in group]

    def _report_cycle(self, group: list[str], reads: dict[str, dict[str, Span]]) -> None:
        members, name = set(group), group[0]
        path: dict[str, str] = {}
        while name not in path:
            path[name] = next(other for other in reads[name] if other in members)
            name = path[name]
        cycle = list(path)[list(path).index(name) :]
        labels = [(reads[a][path[a]], f"`{a}` reads `{path[a]}`") for a in cycle[:_MOST_SHOWN]]
        chain = " -> ".join([*cycle[:_MOST_SHOWN], *["..."] * (len(cycle) > _MOST_SHOWN), name])
        if self.scope.kind(name) == "equation":
            message = f"`{name}` depends on itself with no delay, in the cycle {chain}"
            advice = f"read an earlier step, as in `{name}[t-1]`"
        else:
            message, advice = f"`{name}` is defined by itself, in the cycle {chain}", ""
        self.scope.report(message, labels[0][0], advice, *labels)
