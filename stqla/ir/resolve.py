"""Looks up the names in each expression, and checks that what they name may stand there."""

from collections.abc import Callable
from fractions import Fraction
from math import inf, pi
from typing import Any, NamedTuple, TypeVar

from stqla.diagnostics import CellError, Span, fault
from stqla.graphs import components
from stqla.ir import nodes
from stqla.ir.nodes import Axes
from stqla.ir.scope import GIVEN_CONSTS, WEIGHTS, Scope
from stqla.primitives import PRIMITIVES
from stqla.syntax.limits import MAX_DELAY
from stqla.syntax.tree import Expression, Statement

T = TypeVar("T")

_MOST_SHOWN = 10  # names of a cycle
NUMBERS = {"inf": inf, "pi": Fraction(pi)}
FUNCTIONS = {name: record for name, record in PRIMITIVES.items() if record.public}
FUNCTIONS["σ"] = FUNCTIONS["sigmoid"]
OPERATORS = {(r.symbol, r.arity): name for name, r in PRIMITIVES.items() if r.symbol}
# Each initialiser, and how many arguments it takes.
INITIALISERS = {"uniform": 2, "normal": 2, "index": 1, "orthogonal": 0, "identity": 0}

LEAVES = {
    "input": nodes.Input,
    "equation": nodes.Variable,
    "param": nodes.Parameter,
    "buffer": nodes.Parameter,
    "const": nodes.Const,
    "size": nodes.Size,
}


class Place(NamedTuple):
    """Somewhere that an expression can stand, and the kinds of name that it can read there."""

    rule: str
    reads: tuple[str, ...]


STEP = Place("", tuple(LEAVES))
START = Place("an `init` is made of numbers, constants and parameters", (*WEIGHTS, "const", "size"))
INITIAL = Place("an initial value is made of numbers, constants and parameters", START.reads)
NUMBER = Place("a default is made of numbers, constants and sizes", ("const", "size"))
RATE = Place("a dropout rate is made of numbers, constants and sizes", NUMBER.reads)
_PLACES = {"equation": STEP, "init": START, "const": NUMBER, "size": NUMBER}


class Op(NamedTuple):
    """An IR node whose axes are not known yet."""

    kind: type[nodes.Typed]
    name: str
    span: Span
    arity: int = 0
    detail: Any = None  # as in `nodes.Typed`


Code = list[Op]
"""An expression, with each operation after its operands."""


def run(code: Code, visit: Callable[[Op, list[T]], T]) -> T:
    """`visit(op, its operands' results)` for the last operation."""
    stack: list[T] = []
    for op in code:
        first = len(stack) - op.arity
        stack[first:] = [visit(op, stack[first:])]
    return stack[0]


class Resolver:
    """Gives `values`, the code that each declared name is defined by, and that of the `inits`."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        defined = {name: found for name, found in scope.declared.items() if found.value}
        self.values = {name: self._code(statement) for name, statement in defined.items()}
        self.inits = {name: self._code(statement) for name, statement in scope.inits.items()}
        self._check_matrices()
        self.order = self._sort()

    def _code(self, statement: Statement) -> Code:
        assert statement.value
        self.statement = statement
        code, pending = [], [(statement.value, _PLACES.get(statement.kind, INITIAL))]
        while pending:
            term, place = pending.pop()
            try:
                code.append(op := getattr(self, f"_{term.form}")(term, place))
            except CellError as error:
                self.scope.faults += error.faults
                # What is inside a faulty call may have faults of its own.
                pending += [(arg, place) for arg in term.args if term.form == "call"]
                continue
            # The other arguments, such as a matrix or an axis, have become part of the operation.
            operands = term.args[1:] if op.kind is nodes.MatMul else term.args[: op.arity]
            for at, operand in enumerate(operands):
                pending.append((operand, RATE if (op.name, at) == ("dropout", 1) else place))
        return code[::-1]

    def _number(self, term: Expression, place: Place) -> Op:
        return Op(nodes.Number, "", term.span, detail=term.number)

    def _tuple(self, term: Expression, place: Place) -> Op:
        raise fault("expected one value, found several", term.span)

    def _transposed(self, term: Expression, place: Place) -> Op:
        raise fault(f"`{term.args[0].text}.T` can only stand left of `@`", term.span)

    def _name(self, term: Expression, place: Place) -> Op:
        if not self.scope.kind(term.text):
            if term.text in NUMBERS:
                return Op(nodes.Number, term.text, term.span, detail=NUMBERS[term.text])
            if term.text in FUNCTIONS or term.text in INITIALISERS:
                if INITIALISERS.get(term.text) == 0:
                    return self._initialiser(term, place)
                message = f"`{term.text}` is a function, and no value has that name"
                raise fault(message, term.span, f"call it, as in `{term.text}(...)`")
        return Op(LEAVES[self._look_up(term, place)], term.text, term.span)

    def _look_up(self, term: Expression, place: Place) -> str:
        scope, name = self.scope, term.text
        kind = scope.kind(name)
        if not kind:
            advice = scope.suggest(name, [*scope.declared, *scope.spaces, *GIVEN_CONSTS, *NUMBERS])
            if name.endswith("T") and scope.kind(name[:-1]) in WEIGHTS:
                advice = f"a transpose is written `{name[:-1]}.T`"
            elif name.endswith("_t") and scope.kind(name[:-2]):
                advice = f"a step is written `{name[:-2]}[t]`"
            raise fault(f"`{name}` is not declared", term.span, advice)
        if kind not in place.reads:
            raise fault(f"{place.rule}, but {scope.describe(name)}", term.span)
        if (
            place is INITIAL
            and kind in WEIGHTS
            and scope.declared[name].span >= self.statement.span
        ):
            raise fault(f"an initial value reads earlier parameters only, not `{name}`", term.span)
        return kind

    def _timed(self, term: Expression, place: Place) -> Op:
        name, kind = term.text, self._look_up(term, place)
        if kind not in ("input", "equation"):
            message = f"{self.scope.describe(name)}, which is the same at every step"
            raise fault(message, term.span, f"write `{name}` alone")
        if not term.args:
            return Op(LEAVES[kind], name, term.span)
        back = term.args[0]
        steps: int | str = back.text
        if back.form == "number":
            if back.number.denominator != 1 or not 1 <= back.number <= MAX_DELAY:
                raise fault(f"a delay is a whole number from 1 to {MAX_DELAY:,}", back.span)
            steps = int(back.number)
        elif back.form != "name" or self._look_up(back, place) != "const":
            advice = f"declare `const k = ...`, and write `{name}[t-k]`"
            raise fault("a delay is a whole number or a constant", back.span, advice)
        return Op(nodes.Delay, name, term.span, detail=steps)

    def _operator(self, term: Expression, place: Place) -> Op:
        if term.text != "@":
            arity = len(term.args)
            return Op(nodes.Apply, OPERATORS[term.text, arity], term.span, arity, ())
        matrix = term.args[0]
        matrix = (
            matrix._replace(text=matrix.args[0].text) if matrix.form == "transposed" else matrix
        )
        try:
            self._check_matrix(matrix, place)
        except CellError as error:
            self.scope.faults += error.faults
        return Op(nodes.MatMul, matrix.text, term.span, 1, matrix.form == "transposed")

    def _check_matrix(self, term: Expression, place: Place) -> None:
        scope, name = self.scope, term.text
        advice = "`*` is the coordinatewise product, and `sum(a * b)` the dot product"
        if place not in (STEP, START):
            raise fault("`@` can only be used in an equation or an `init`", term.span)
        if term.form not in ("name", "transposed"):
            raise fault("only a matrix `W` or `W.T` can stand left of `@`", term.span, advice)
        if self._look_up(term, place) not in WEIGHTS:
            raise fault(f"`@` applies a matrix, but {scope.describe(name)}", term.span, advice)
        if name in scope.stated:
            what = "a vector" if scope.stated[name] else "a scalar"
            if len(axes := scope.stated[name]) == 2:
                what, advice = "a grid", f"a matrix is stated as `{name}: {axes[1]} -> {axes[0]}`"
            label = (scope.declared[name].span, "its shape has no `->`")
            raise fault(f"`@` applies a matrix, but `{name}` is {what}", term.span, advice, label)
        scope.matrices.add(name)

    def _call(self, term: Expression, place: Place) -> Op:
        # Nothing that a cell declares can be called, so `mean = mean(x)` is not ambiguous.
        name, args, scope = term.text, term.args, self.scope
        if name in INITIALISERS:
            return self._initialiser(term, place)
        if name not in FUNCTIONS:
            if scope.kind(name):
                advice = f"write `{name} * ...` to multiply, or `{name} @ ...` to apply a matrix"
                raise fault(f"{scope.describe(name)}, not a function", term.span, advice)
            advice = scope.suggest(name, [*FUNCTIONS, *(INITIALISERS if place is INITIAL else ())])
            raise fault(f"there is no function `{name}`", term.span, advice)
        record = FUNCTIONS[name]
        over: Axes = ()
        if record.mixes and args:
            args, rest = args[:1], args[1:]
            over = scope.axes(rest[0].args if len(rest) == 1 and rest[0].form == "tuple" else rest)
        _check_arity(term, len(args), record.arity)
        if name == "dropout" and place is not STEP:
            raise fault("`dropout` can only be used in an equation", term.span)
        if record.mixes and place not in (STEP, START):
            raise fault(f"`{name}` can only be used in an equation or an `init`", term.span)
        return Op(nodes.Apply, record.name, term.span, len(args), over)

    def _initialiser(self, term: Expression, place: Place) -> Op:
        name = term.text
        if place is not INITIAL:
            advice = f"declare `buffer b = {name}{'(...)' if term.args else ''}`, and use `b` here"
            raise fault(f"`{name}` can only give a parameter's initial value", term.span, advice)
        _check_arity(term, len(term.args), INITIALISERS[name])
        if name == "index":
            if term.args[0].text == "scalar":
                raise fault("expected the name of a space", term.args[0].span)
            self.scope.axes(term.args)
            return Op(nodes.Index, term.args[0].text, term.span)
        if not term.args:
            if self.statement.name in self.scope.stated:
                message = f"`{name}` fills a matrix, and `{self.statement.name}` is not one"
                raise fault(message, term.span)
            self.scope.matrices.add(self.statement.name)
        return Op(nodes.Draw, name, term.span, len(term.args))

    def _check_matrices(self) -> None:
        """A matrix is no value, except in the initial value of another."""
        scope = self.scope
        for owner, code in (*self.values.items(), *self.inits.items()):
            fills_matrix = owner in scope.matrices and code is self.values.get(owner)
            for at, op in enumerate(code):
                if op.kind is not nodes.Parameter or op.name not in scope.matrices:
                    continue
                if fills_matrix:
                    code[at] = op._replace(kind=nodes.Weights)
                else:
                    message = f"`{op.name}` is a matrix, so it can only stand left of `@`"
                    scope.report(message, op.span, "`*` is always coordinatewise")

    def _sort(self) -> list[str]:
        """The equations and defaults, each after those that it reads without a delay."""
        now = (nodes.Variable, nodes.Const, nodes.Size)
        reads = {
            name: {op.name: op.span for op in code if op.kind in now and op.name in self.values}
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


def _check_arity(call: Expression, given: int, wanted: int) -> None:
    if given != wanted:
        message = f"`{call.text}` takes {wanted} argument{'s' * (wanted != 1)}, not {given}"
        raise fault(message, call.span)
