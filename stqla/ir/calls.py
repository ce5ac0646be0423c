"""The built-in names: what each takes, and where it may stand."""

from fractions import Fraction
from math import inf, pi
from typing import NamedTuple

from stqla.diagnostics import CellError, Span, counted, fault
from stqla.ir.code import DROPOUTS, MATRIX, Place
from stqla.ir.scope import GIVEN_CONSTS
from stqla.primitives import PRIMITIVES, Primitive
from stqla.syntax.tree import Expression

NUMBERS = {"inf": inf, "pi": Fraction(pi)}
OPERATORS = {(r.symbol, r.arity): name for name, r in PRIMITIVES.items() if r.symbol}
# `solve` is a primitive too, but has a syntax of its own.
FUNCTIONS = {name: r for name, r in PRIMITIVES.items() if r.public and name != "solve"}
FUNCTIONS["σ"] = FUNCTIONS["sigmoid"]
COMPLEX_PARTS = ("complex", "real", "imag", "conj")
DRAWS = ("uniform", "normal", "bernoulli")
FILLS = ("orthogonal", "identity")  # These need no brackets.
GIVEN = frozenset([*NUMBERS, *FILLS, *GIVEN_CONSTS])  # the values that need no declaration


class BuiltIn(NamedTuple):
    arity: int  # A function may also take axes or options after these arguments.
    values: int  # how many of them are values; the rest are axes, indices and rates
    places: tuple[str, ...]  # the names of those where it may stand
    example: str = ""

    @property
    def advice(self) -> str:
        return self.example and f"write, for example, `{self.example}`"


def _function(record: Primitive) -> BuiltIn:
    if record.name in DROPOUTS:
        return BuiltIn(2, 1, ("step",))
    places = ["step", "start"]
    if not record.mixes:
        places.append("initial")
        if record.name != "outer":
            places.append("matrix")
        if record.name not in COMPLEX_PARTS:
            places.append("number")
    return BuiltIn(record.arity, record.arity, tuple(places))


BUILT_INS = {name: _function(record) for name, record in FUNCTIONS.items()} | {
    "uniform": BuiltIn(2, 2, ("step", "initial")),
    "normal": BuiltIn(2, 2, ("step", "initial")),
    "bernoulli": BuiltIn(1, 1, ("step",)),
    "orthogonal": BuiltIn(0, 0, ("initial",)),
    "identity": BuiltIn(0, 0, ("step", "start", "initial")),
    "index": BuiltIn(1, 0, ("step", "start", "initial"), "index(N)"),
    "reshape": BuiltIn(2, 1, ("step", "start"), "reshape(v, H -> (G, K))"),
    "at": BuiltIn(3, 1, ("step", "start"), "at(v, K, 0)"),
    "solve": BuiltIn(3, 2, ("step", "start"), "solve(S, b, N -> M)"),
    "window": BuiltIn(2, 1, ("step",), "window(v, L)"),
    "grad": BuiltIn(2, 2, ("step",), "grad(loss, v)"),
    "split": BuiltIn(3, 1, (), "a, b = split(z, H, H)"),  # Expansion turns it into pieces.
}

# What to write for some names that other notations have.
OTHER_NAMES = {
    **dict.fromkeys(("cat", "concat", "concatenate"), "join vectors with `[a, b]`"),
    **dict.fromkeys(("randn", "noise"), "write `normal(0, 1)`"),
    **dict.fromkeys(("zeros", "ones"), "a number fills any shape, as in `param b: H = 0`"),
    "clip": "write `clamp(v, low, high)`",
    "chunk": f"write `{BUILT_INS['split'].example}`",
    "detach": "write `stopgrad(v)`",
    "pow": "write `a ** b`",
    "inverse": f"write `{BUILT_INS['solve'].example}`",
    "π": "write `pi`",
    "t": "`t` stands only in square brackets, as in `h[t-1]`; `n = n[t-1] + 1` counts steps",
}

_PLACES = {"step": "an equation", "start": "an `init`", "initial": "a parameter's initial value"}
_INSTEAD = {
    **{
        (name, "start"): "for a random start, draw it yourself and pass it in the state"
        for name in DRAWS
    },
    ("bernoulli", "initial"): "in an initial value, write `uniform(0, 1) < p`",
    ("identity", "matrix"): "declare `buffer I = identity`, and use `I` here",
}


def check_place(call: Expression, place: Place) -> None:
    name, allowed = call.text, BUILT_INS[call.text].places
    if place.name in allowed:
        return
    if not allowed:
        message = f"`{name}` is the whole right side of an equation, with a name for each piece"
        raise fault(message, call.span, f"write `{BUILT_INS[name].example}`")
    advice = _INSTEAD.get((name, place.name), "")
    if place.name not in _PLACES:
        where = "left of `@`" if place is MATRIX else "here"
        raise fault(f"`{name}` cannot stand {where}", call.span, advice or place.rule)
    *others, last = (_PLACES[each] for each in allowed)
    where = f"{', '.join(others)} or {last}" if others else last
    raise fault(f"`{name}` can only be used in {where}", call.span, advice)


def check_arity(call: Expression, given: int, optional: int = 0) -> None:
    built_in = BUILT_INS[call.text]
    nearest = min(max(given, built_in.arity), built_in.arity + optional)
    if given != nearest:
        message = f"`{call.text}` takes {counted(nearest, 'argument')}, not {given}"
        raise fault(message, call.span, built_in.advice)


def options_of(
    call: Expression, record: Primitive, positional: list[Expression]
) -> dict[str, Expression]:
    """A function's options by name, from its keywords and from the arguments after its operands."""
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
            advice = advice or f"it takes {counted(record.arity, 'argument')}, by position"
            raise fault(f"`{call.text}` has no argument `{arg.text}`", arg.span, advice)
        given[arg.text] = arg.args[0]
    return given


def sides_of(call: Expression, arrow: Expression) -> tuple[Expression, ...]:
    if arrow.form != "arrow":
        raise fault("expected axes on both sides of `->`", arrow.span, BUILT_INS[call.text].advice)
    return arrow.args


def not_a_value(name: str, span: Span) -> CellError:
    message = f"`{name}` is a function, and no value has that name"
    return fault(message, span, f"call it, as in `{name}(...)`")
