"""Looks up the names in an expression, and checks that what they name may stand there."""

from collections.abc import Iterator, Sequence

from stqla.diagnostics import CellError, fault
from stqla.ir import calls, nodes
from stqla.ir.calls import BUILT_INS, DRAWS, FILLS, FUNCTIONS, NUMBERS, OPERATORS, OTHER_NAMES
from stqla.ir.code import INITIAL, LEAVES, MATRIX, START, STEP, Code, Crossing, Op, Place, numeric
from stqla.ir.nodes import Axes
from stqla.ir.scope import GIVEN_CONSTS, TIMED, Scope, check_axis
from stqla.syntax.limits import MAX_DELAY
from stqla.syntax.tree import WEIGHTS, Expression, is_current

Pending = tuple[Expression, Place] | Op
"""An operand: a term that is yet to be looked up, or an operation that is ready."""
Found = tuple[Op, list[Pending]]
"""An operation, and its operands."""

_NO_MATRIX = "`*` is the coordinatewise product, and `dot(a, b, K)` contracts two values"


class Lookup:
    """Reads the expressions of the statement that defines `owner`.

    It has a method for each form of term, and for each built-in with a syntax of its own. They
    leave their operands pending, so that no depth of nesting overflows Python's stack.
    """

    def __init__(self, scope: Scope, owner: str) -> None:
        self.scope, self.owner = scope, owner

    def expression(self, term: Expression, place: Place) -> Code:
        """The term's code. If it adds any faults to the scope's, the code is incomplete."""
        code, pending = Code(), list[Pending]([(term, place)])
        while pending:
            if isinstance(next_up := pending.pop(), Op):
                code.append(next_up)
                continue
            term, place = next_up
            try:
                op, operands = getattr(self, f"_{term.form}")(term, place)
                op.arity = op.arity or len(operands)  # A transpose gives code that is complete.
                code.append(op)
                pending += operands
            except CellError as error:
                self.scope.faults += error.faults
                if term.form == "call":  # Its arguments may have faults of their own.
                    values = (arg for arg in term.args if arg.form in ("name", "call", "operator"))
                    pending += [(arg, place) for arg in values]
        return code[::-1]

    # Names and numbers

    def _number(self, term: Expression, place: Place) -> Found:
        return Op(nodes.Number, "", term.span, term.number), []

    def _given(self, term: Expression, place: Place) -> Found:
        name = term.text
        if name in FILLS:
            return self._call(term, place)
        if name in NUMBERS:
            return Op(nodes.Number, name, term.span, NUMBERS[name]), []
        return Op(nodes.Const if name in GIVEN_CONSTS else nodes.Size, name, term.span), []

    def _name(self, term: Expression, place: Place) -> Found:
        name, scope = term.text, self.scope
        if not scope.kind(name):
            if name in calls.GIVEN:
                return self._given(term, place)
            if name in BUILT_INS:
                raise calls.not_a_value(name, term.span)
        elif place is MATRIX and scope.kind(name) in TIMED:
            raise fault(
                f"`@` applies a matrix, but {scope.describe(name)}",
                term.span,
                "`dot(a, b, K)` contracts two values, and `def` names an expression of matrices",
            )
        kind = self._kind(term, place)
        if place is MATRIX and kind in WEIGHTS and scope.stated.get(name) != ():
            return self._matrix(term), []
        return Op(LEAVES[kind], name, term.span), []

    def _kind(self, term: Expression, place: Place) -> str:
        """What a name is declared as. It must be something that the place can read."""
        scope, name = self.scope, term.text
        if not (kind := scope.kind(name)):
            advice = scope.suggest(name, self._candidates(term, place)) or OTHER_NAMES.get(name, "")
            if name.endswith("T") and scope.kind(name[:-1]) in WEIGHTS:
                advice = f"a transpose is written `{name[:-1]}.T`"
            elif name.endswith("_t") and scope.kind(name[:-2]):
                advice = f"a step is written `{name[:-2]}[t]`"
            raise fault(f"`{name}` is not declared", term.span, advice)
        if kind not in place.reads:
            raise fault(f"{place.rule}, but {scope.describe(name)}", term.span)
        if place is INITIAL and kind in WEIGHTS and scope.rank[name] >= scope.rank[self.owner]:
            raise fault(f"an initial value reads earlier parameters only, not `{name}`", term.span)
        return kind

    def _candidates(self, term: Expression, place: Place) -> Iterator[str]:
        """The names that could stand in for an unknown one."""
        scope = self.scope
        kinds = TIMED if term.form == "timed" else place.reads
        for name in (*scope.declared, *scope.spaces, *GIVEN_CONSTS, *NUMBERS):
            kind = scope.kind(name) or "const"
            # Where a value may stand, `h` is a missing value and no slip for the size `H`.
            is_letter = kind == "size" and len(name) == 1 and "param" in kinds
            if kind in kinds and not is_letter:
                yield name

    def _timed(self, term: Expression, place: Place, advice: str = "") -> Found:
        name, kind = term.text, self._kind(term, place)
        if kind not in TIMED or name in self.scope.statics:
            message = f"{self.scope.describe(name)}, which is the same at every step"
            raise fault(message, term.span, advice or f"write `{name}` alone")
        if not term.args:
            return Op(LEAVES[kind], name, term.span), []
        [back] = term.args
        if back.form == "number":
            if back.number.denominator != 1 or not 1 <= back.number <= MAX_DELAY:
                raise fault(f"a delay is a whole number from 1 to {MAX_DELAY:,}", back.span)
            return Op(nodes.Delay, name, term.span, int(back.number)), []
        if back.form != "name" or self._name(back, place)[0].kind is not nodes.Const:
            advice = f"declare `const k = ...`, and write `{name}[t-k]`"
            raise fault("a delay is a whole number or a constant", back.span, advice)
        return Op(nodes.Delay, name, term.span, back.text), []

    # Operators and matrices

    def _operator(self, term: Expression, place: Place) -> Found:
        if term.text == "@":
            return self._product(term, place)
        name = OPERATORS[term.text, len(term.args)]
        return Op(nodes.Apply, name, term.span, ()), [(arg, place) for arg in term.args]

    def _product(self, term: Expression, place: Place) -> Found:
        scope, (left, operand) = self.scope, term.args
        if place is MATRIX:
            advice = "apply one matrix and then the other, as in `A @ B @ v`"
            raise fault("matrices cannot be multiplied together", term.span, advice)
        faults, matrix = len(scope.faults), Code()
        if place not in (STEP, START):
            scope.report("`@` can only be used in an equation or an `init`", left.span)
        elif is_current(left) and scope.kind(left.text) in TIMED and operand.text in scope.weights:
            advice = f"the matrix comes first, as in `{operand.text} @ {left.text}`"
            raise fault(f"`@` applies a matrix, but {scope.describe(left.text)}", left.span, advice)
        else:
            matrix = self.expression(left, MATRIX)
        first = next((op.name for op in matrix if op.kind is nodes.Weights), "")
        if not first and len(scope.faults) == faults:
            what = scope.describe(left.text) if scope.kind(left.text) else "its left side has none"
            what = f"`{left.text}` is a scalar" if left.text in scope.stated else what
            scope.report(f"`@` applies a matrix, but {what}", left.span, _NO_MATRIX)
        return Op(nodes.MatMul, first, term.span, attached=matrix), [(operand, place)]

    def _matrix(self, term: Expression) -> Op:
        """A parameter left of `@` is a matrix, unless its shape says otherwise."""
        scope, name = self.scope, term.text
        if axes := scope.stated.get(name):
            what, advice = "a vector", _NO_MATRIX
            if len(axes) == 2:
                what, advice = "a grid", f"a matrix is stated as `{name}: {axes[1]} -> {axes[0]}`"
            label = (scope.declared[name].span, "its shape has no `->`")
            raise fault(f"`@` applies a matrix, but `{name}` is {what}", term.span, advice, label)
        scope.matrices.add(name)
        return Op(nodes.Weights, name, term.span, False)

    def _transposed(self, term: Expression, place: Place) -> Found:
        [inner] = term.args
        if place is not MATRIX:
            advice = "`reshape(v, (N, M) -> (M, N))` transposes a value"
            advice = "" if self.scope.kind(inner.text) in WEIGHTS else advice
            shown = inner.text if inner.form == "name" else ""
            raise fault(f"`{shown}.T` can only stand left of `@`", term.span, advice)
        # A coordinatewise expression is transposed by transposing each of its matrices.
        code = self.expression(inner, place) or [Op(nodes.Weights, "", term.span)]
        for op in code:
            if op.kind is nodes.Weights:
                op.detail = not op.detail
        return code.pop(), [*code]

    # Other forms

    def _join(self, term: Expression, place: Place) -> Found:
        if place not in (STEP, START):
            raise fault("a join cannot stand here", term.span, place.rule)
        return Op(nodes.Join, "", term.span), [(arg, place) for arg in term.args]

    def _piece(self, term: Expression, place: Place) -> Found:
        whole, *spaces = term.args
        parts = tuple(self._axes([space]) for space in spaces)
        return Op(nodes.Piece, "", term.span, (parts, int(term.number))), [(whole, place)]

    def _enter(self, term: Expression, place: Place) -> Found:
        crossing = Crossing(term.text, self.owner, inwards=term.form == "enter")
        return Op(nodes.Reshape, "", term.span, crossing), [(term.args[0], place)]

    _leave = _enter

    def _tuple(self, term: Expression, place: Place) -> Found:
        raise fault("expected one value, found several", term.span, "`[a, b]` joins vectors")

    def _arrow(self, term: Expression, place: Place) -> Found:
        raise fault("only `reshape` and `solve` take axes with `->`", term.span)

    def _keyword(self, term: Expression, place: Place) -> Found:
        raise fault(f"expected a value, not the keyword `{term.text}`", term.span)

    # Calls

    def _call(self, call: Expression, place: Place) -> Found:
        # Nothing that a cell declares can be called, so `mean = mean(x)` is not ambiguous.
        name, scope = call.text, self.scope
        if name not in BUILT_INS:
            if scope.kind(name):
                advice = f"write `{name} * ...` to multiply, or `{name} @ ...` to apply a matrix"
                raise fault(f"{scope.describe(name)}, not a function", call.span, advice)
            advice = OTHER_NAMES.get(name) or scope.suggest(name, [*BUILT_INS, "iterate"])
            raise fault(f"there is no function `{name}`", call.span, advice)
        calls.check_place(call, place)
        if name in FUNCTIONS:
            return self._function(call, place)
        calls.check_arity(call, len(call.args))
        method = "_draw" if name in DRAWS else "_fill" if name in FILLS else f"_{name}"
        return getattr(self, method)(call, place)

    def _function(self, call: Expression, place: Place) -> Found:
        record = FUNCTIONS[call.text]
        args = [arg for arg in call.args if arg.form != "keyword"]
        values, rest = args[: record.arity], args[record.arity :]
        over: Axes = ()
        if record.mixes:
            if "eps" in record.optional and rest and rest[-1].form == "number":
                raise fault("`eps` is given by name", rest[-1].span, "write `eps=` before it")
            over, rest = self._axes(rest), []
        if record.name in ("max", "min"):
            self._refuse_reduction(call)
        options = calls.options_of(call, record, rest)
        calls.check_arity(call, len(values) + len(rest), len(record.optional))
        if record.name == "logdet" and len(over) != 2:
            raise fault("`logdet` takes two axes", call.span, "write `logdet(S, N, M)`")
        if record.name == "cumsum" and len(over) > 1:
            raise fault("`cumsum` runs along one axis", call.span, "`reshape` makes one of several")
        op = Op(nodes.Apply, record.name, call.span, over)
        operands: list[Pending] = [(value, place) for value in values]
        if op.is_random:
            operands[1] = values[1], numeric("a dropout rate")
        return op, operands + [(value, numeric(f"`{name}`")) for name, value in options.items()]

    def _refuse_reduction(self, call: Expression) -> None:
        """Refuses `max(v)` and `max(v, G, K)`. Only the typer can tell what `max(v, K)` is."""
        groups = ("tuple", "keyword")
        names = [n for arg in call.args[1:] for n in (arg.args if arg.form in groups else [arg])]
        compares = len(call.args) == 2 and call.args[1].form not in groups
        if call.args and not compares and all(n.text in self.scope.spaces for n in names):
            advice = f"write `a{call.text}({', '.join(['...', *(n.text for n in names)])})`"
            raise fault(f"`{call.text}` takes 2 arguments, and compares them", call.span, advice)

    def _draw(self, call: Expression, place: Place) -> Found:
        kind = nodes.Draw if place is INITIAL else nodes.Noise
        return Op(kind, call.text, call.span), [(arg, place) for arg in call.args]

    def _fill(self, call: Expression, place: Place) -> Found:
        name = call.text
        if place is INITIAL and self.owner not in self.scope.stated:
            self.scope.matrices.add(self.owner)
            return Op(nodes.Draw, name, call.span), []
        if name == "orthogonal":
            raise fault(f"`{name}` fills a matrix, and `{self.owner}` is not one", call.span)
        return Op(nodes.Identity, name, call.span), []

    def _index(self, call: Expression, place: Place) -> Found:
        return Op(nodes.Index, self._axis(call.args[0]), call.span), []

    def _reshape(self, call: Expression, place: Place) -> Found:
        value, arrow = call.args
        ends = tuple(self._axes([side]) for side in calls.sides_of(call, arrow))
        return Op(nodes.Reshape, "", call.span, ends), [(value, place)]

    def _solve(self, call: Expression, place: Place) -> Found:
        matrix, right, arrow = call.args
        over = self.scope.axes(tuple(map(check_axis, calls.sides_of(call, arrow))))
        return Op(nodes.Apply, "solve", call.span, over), [(matrix, place), (right, place)]

    def _at(self, call: Expression, place: Place) -> Found:
        value, axis, index = call.args
        position = self.expression(index, numeric("an index"))
        return Op(nodes.At, self._axis(axis), call.span, attached=position), [(value, place)]

    def _window(self, call: Expression, place: Place) -> Found:
        value, axis = call.args
        value = _check_name(call, value)._replace(form="timed")
        newest, _ = self._timed(value, place, _give_equation(value))
        along = self._axis(axis)
        older = Op(nodes.Delay, newest.name, call.span, nodes.Reach(along, newest.detail or 0))
        return Op(nodes.SlidingWindow, newest.name, call.span, along), [newest, older]

    def _grad(self, call: Expression, place: Place) -> Found:
        loss, value = call.args
        read = self._timed if _check_name(call, value).form == "timed" else self._name
        variable, _ = read(value, place)
        if variable.kind not in (nodes.Input, nodes.Variable, nodes.Delay):
            message = "`grad` needs an input or an equation here"
            raise fault(message, value.span, _give_equation(value))
        return Op(nodes.Grad, "grad", call.span), [(loss, place), variable]

    def _axes(self, terms: Sequence[Expression]) -> Axes:
        """Axes as arguments: `G, K` or `(G, K)`."""
        grouped = len(terms) == 1 and terms[0].form == "tuple"
        return self.scope.axes(terms[0].args if grouped else tuple(terms))

    def _axis(self, term: Expression) -> str:
        self.scope.axes((check_axis(term),))
        return term.text


def _check_name(call: Expression, term: Expression) -> Expression:
    if term.form not in ("name", "timed"):
        message = f"`{call.text}` needs the name of an input or an equation here"
        raise fault(message, term.span, "give this value an equation")
    return term


def _give_equation(name: Expression) -> str:
    return f"give it an equation, as in `v = {name.text}`, and use `v` throughout"
