"""Sorts the arguments of a built-in into operands, axes and options."""

from collections.abc import Sequence

from stqla.diagnostics import fault
from stqla.ir import nodes
from stqla.ir.code import INITIAL, MATRIX, START, STEP, Op, Pending, Place, Resolved, numeric
from stqla.ir.nodes import Axes
from stqla.ir.scope import Scope, advice_for_axis
from stqla.primitives import PRIMITIVES, Primitive
from stqla.syntax.tree import Expression

FUNCTIONS = {name: record for name, record in PRIMITIVES.items() if record.public}
FUNCTIONS["σ"] = FUNCTIONS["sigmoid"]
DRAWS = {"uniform": 2, "normal": 2, "bernoulli": 1}  # and how many arguments each takes
COMPLEX_PARTS = ("complex", "real", "imag", "conj")
FILLS = ("orthogonal", "identity")  # These need no brackets.
# The calls that have a syntax of their own, each with an example.
FORMS = {
    "reshape": "reshape(v, H -> (G, K))",
    "at": "at(v, K, 0)",
    "window": "window(v, L)",
    "solve": "solve(S, b, N -> M)",
    "grad": "grad(loss, v)",
    "index": "index(N)",
    "split": "a, b = split(z, H, H)",
}
BUILT_INS = tuple(dict.fromkeys([*FUNCTIONS, *DRAWS, *FILLS, *FORMS]))

_OTHER_NAMES = {
    **dict.fromkeys(("cat", "concat", "concatenate"), "join vectors with `[a, b]`"),
    **dict.fromkeys(("randn", "noise"), "write `normal(0, 1)`"),
    "clip": "write `clamp(v, low, high)`",
    "chunk": f"write `{FORMS['split']}`",
    "detach": "write `stopgrad(v)`",
    "pow": "write `a ** b`",
    "inverse": f"write `{FORMS['solve']}`",
}


class Calls:
    """The part of the resolver that reads calls. `owner` is the name being defined."""

    scope: Scope
    owner: str

    def expression(self, term: Expression, place: Place) -> list[Op]:
        raise NotImplementedError

    def _call(self, term: Expression, place: Place) -> Resolved:
        # Nothing that a cell declares can be called, so `mean = mean(x)` is not ambiguous.
        name, scope = term.text, self.scope
        if name not in BUILT_INS:
            if scope.kind(name):
                advice = f"write `{name} * ...` to multiply, or `{name} @ ...` to apply a matrix"
                raise fault(f"{scope.describe(name)}, not a function", term.span, advice)
            advice = _OTHER_NAMES.get(name) or scope.suggest(name, [*BUILT_INS, "iterate"])
            raise fault(f"there is no function `{name}`", term.span, advice)
        if name in DRAWS:
            return self._draw(term, place)
        if name in FILLS:
            return self._fill(term, place)
        if name in FORMS:
            return getattr(self, f"_{name}")(term, place)
        return self._function(FUNCTIONS[name], term, place)

    def _function(self, record: Primitive, term: Expression, place: Place) -> Resolved:
        args = [arg for arg in term.args if arg.form != "keyword"]
        over: Axes = ()
        if record.mixes:
            if "eps" in record.optional and args[record.arity :] and args[-1].form == "number":
                raise fault("`eps` is given by name", args[-1].span, "write `eps=` before it")
            args, over = args[: record.arity], self._axes(args[record.arity :])
        if record.name in ("max", "min"):
            self._refuse_reduction(term)
        most = record.arity + len(record.optional)
        _check_arity(term, len(args), min(max(len(args), record.arity), most))
        options = _options(record, term, args[record.arity :])
        operands: list[Pending] = [(arg, place) for arg in args[: record.arity]]
        operands += [(value, numeric(f"`{name}`")) for name, value in options.items()]
        op = Op(nodes.Apply, record.name, term.span, len(operands), over)
        if op.is_random:
            _allow(term, place, STEP)
            operands[1] = args[1], numeric("a dropout rate")
        elif record.mixes:
            _allow(term, place, STEP, START)
        elif record.name in COMPLEX_PARTS:
            _allow(term, place, STEP, START, INITIAL, MATRIX)
        elif record.name == "outer" and place is MATRIX:
            _allow(term, place)
        if record.name == "logdet" and len(over) != 2:
            raise fault("`logdet` takes two axes", term.span, "write `logdet(S, N, M)`")
        if record.name == "cumsum" and len(over) > 1:
            raise fault("`cumsum` runs along one axis", term.span, "`reshape` makes one of several")
        return op, operands

    def _refuse_reduction(self, call: Expression) -> None:
        """`max(v)` and `max(v, G, K)`. Only the typer can tell what `max(v, K)` is."""
        groups = ("tuple", "keyword")
        names = [n for arg in call.args[1:] for n in (arg.args if arg.form in groups else [arg])]
        compares = len(call.args) == 2 and call.args[1].form not in groups
        if call.args and not compares and all(n.text in self.scope.spaces for n in names):
            advice = f"write `a{call.text}({', '.join(['...', *(n.text for n in names)])})`"
            raise fault(f"`{call.text}` takes 2 arguments, and compares them", call.span, advice)

    def _draw(self, term: Expression, place: Place) -> Resolved:
        _allow(term, place, STEP, INITIAL)
        _check_arity(term, len(term.args), DRAWS[term.text])
        if place is INITIAL and term.text == "bernoulli":
            advice = "in an initial value, write `uniform(0, 1) < p`"
            raise fault("`bernoulli` can only be used in an equation", term.span, advice)
        kind = nodes.Draw if place is INITIAL else nodes.Noise
        return Op(kind, term.text, term.span, len(term.args)), [(a, place) for a in term.args]

    def _fill(self, term: Expression, place: Place) -> Resolved:
        name, scope = term.text, self.scope
        _check_arity(term, len(term.args), 0)
        if place is INITIAL and self.owner not in scope.stated:
            scope.matrices.add(self.owner)
            return Op(nodes.Draw, name, term.span), []
        if name == "orthogonal":
            _allow(term, place, INITIAL)
            raise fault(f"`{name}` fills a matrix, and `{self.owner}` is not one", term.span)
        if place is MATRIX:
            advice = "declare `buffer I = identity`, and use `I` here"
            raise fault("`identity` cannot stand left of `@`", term.span, advice)
        _allow(term, place, STEP, START, INITIAL)
        return Op(nodes.Identity, name, term.span), []

    def _index(self, term: Expression, place: Place) -> Resolved:
        _allow(term, place, STEP, START, INITIAL)
        [axis] = _arguments(term, 1)
        return Op(nodes.Index, self._axis(axis), term.span), []

    def _reshape(self, term: Expression, place: Place) -> Resolved:
        _allow(term, place, STEP, START)
        value, arrow = _arguments(term, 2)
        ends = tuple(self._axes([side]) for side in _sides(term, arrow))
        return Op(nodes.Reshape, "", term.span, 1, ends), [(value, place)]

    def _solve(self, term: Expression, place: Place) -> Resolved:
        _allow(term, place, STEP, START)
        matrix, right, arrow = _arguments(term, 3)
        over = self.scope.axes(tuple(map(self._named_axis, _sides(term, arrow))))
        return Op(nodes.Apply, "solve", term.span, 2, over), [(matrix, place), (right, place)]

    def _at(self, term: Expression, place: Place) -> Resolved:
        _allow(term, place, STEP, START)
        value, axis, index = _arguments(term, 3)
        position = self.expression(index, numeric("an index"))
        return Op(nodes.At, self._axis(axis), term.span, 1, attached=position), [(value, place)]

    def _window(self, term: Expression, place: Place) -> Resolved:
        _allow(term, place, STEP)
        value, axis = _arguments(term, 2)
        newest, axis_name = self._read(term, value, timed=True), self._axis(axis)
        reach = nodes.Reach(axis_name, newest.detail or 0)
        oldest = Op(nodes.Delay, newest.name, term.span, detail=reach)
        return Op(nodes.SlidingWindow, newest.name, term.span, 2, axis_name), [newest, oldest]

    def _grad(self, term: Expression, place: Place) -> Resolved:
        _allow(term, place, STEP)
        loss, value = _arguments(term, 2)
        operands: list[Pending] = [(loss, place), self._read(term, value, timed=False)]
        return Op(nodes.Grad, "grad", term.span, 2), operands

    def _split(self, term: Expression, place: Place) -> Resolved:
        message = "`split` is the whole right side of an equation, with a name for each piece"
        raise fault(message, term.span, f"write `{FORMS['split']}`")

    def _read(self, call: Expression, term: Expression, timed: bool) -> Op:
        """An argument that must be an input or an equation, now or delayed."""
        if term.form not in ("name", "timed"):
            message = f"`{call.text}` needs the name of an input or an equation here"
            raise fault(message, term.span, "give this value an equation")
        term = term._replace(form="timed") if timed else term
        code = self.expression(term, STEP) or [Op(nodes.Variable, term.text, term.span)]
        if code[0].kind not in (nodes.Input, nodes.Variable, nodes.Delay):
            message = f"`{call.text}` needs an input or an equation here"
            advice = f"give it an equation, as in `v = {term.text}`, and use `v` throughout"
            raise fault(message, term.span, advice)
        return code[0]

    def _axes(self, terms: Sequence[Expression]) -> Axes:
        """Axes as arguments: `G, K` or `(G, K)`."""
        grouped = len(terms) == 1 and terms[0].form == "tuple"
        return self.scope.axes(terms[0].args if grouped else tuple(terms))

    def _axis(self, term: Expression) -> str:
        self.scope.axes((self._named_axis(term),))
        return term.text

    def _named_axis(self, term: Expression) -> Expression:
        if term.form != "name" or term.text == "scalar":
            raise fault("expected the name of a space", term.span, advice_for_axis(term))
        return term


def _allow(term: Expression, place: Place, *places: Place) -> None:
    if place in places:
        return
    name, advice = term.text, ""
    if place is MATRIX:
        raise fault(f"`{name}` cannot stand left of `@`", term.span, MATRIX.rule)
    if place not in (STEP, START, INITIAL):
        raise fault(f"`{name}` cannot stand here", term.span, place.rule)
    if place is START and name in DRAWS and INITIAL in places:
        advice = "for a random start, draw it yourself and pass it in the state"
    words = {STEP: "an equation", START: "an `init`", INITIAL: "a parameter's initial value"}
    *others, last = (words[each] for each in places if each in words)
    where = f"{', '.join(others)} or {last}" if others else last
    raise fault(f"`{name}` can only be used in {where}", term.span, advice)


def _options(
    record: Primitive, call: Expression, positional: list[Expression]
) -> dict[str, Expression]:
    given = dict(zip(record.optional, positional, strict=False))
    for arg in call.args:
        if arg.form != "keyword":
            continue
        if arg.text in given:
            raise fault(f"`{arg.text}` is given twice", arg.span)
        if arg.text not in record.optional:
            advice = "".join(f"it takes `{name}=`" for name in record.optional)
            if record.mixes and arg.text in ("axis", "dim"):
                advice = f"an axis is given by its name alone, as in `{call.text}(e, K)`"
            raise fault(f"`{call.text}` has no argument `{arg.text}`", arg.span, advice)
        given[arg.text] = arg.args[0]
    return given


def _arguments(call: Expression, count: int) -> tuple[Expression, ...]:
    _check_arity(call, len(call.args), count)
    return call.args


def _sides(call: Expression, arrow: Expression) -> tuple[Expression, ...]:
    if arrow.form != "arrow":
        advice = f"write, for example, `{FORMS[call.text]}`"
        raise fault("expected axes on both sides of `->`", arrow.span, advice)
    return arrow.args


def _check_arity(call: Expression, given: int, wanted: int) -> None:
    if given != wanted:
        message = f"`{call.text}` takes {wanted} argument{'s' * (wanted != 1)}, not {given}"
        example = FORMS.get(call.text)
        raise fault(message, call.span, f"write, for example, `{example}`" if example else "")
