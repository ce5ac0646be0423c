"""Builds the syntax tree as Lark reduces the rules of grammar/cell.lark: one method a rule."""

import unicodedata
from decimal import Decimal
from fractions import Fraction
from math import isinf
from typing import Any

from lark import Token, Transformer, v_args

from stqla.diagnostics import CellError, Span, fault
from stqla.syntax.limits import MAX_DIGITS
from stqla.syntax.tree import Annotation, CellTree, Expression, Statement

_SPELLINGS = {"−": "-", "⊙": "*", "∘": "*", "≤": "<=", "≥": ">=", "≠": "!="}
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_MEANT = {
    **dict.fromkeys("^" + _SUPERSCRIPTS, "write a power with `**`"),
    **dict.fromkeys("·×⋅∗•", "write `*` for a coordinatewise product, and `@` to apply a matrix"),
    **dict.fromkeys("–—‐‑", "write `-` to subtract"),
    **dict.fromkeys("'′’", "write `h[t-1]` for the previous step, and `W.T` for a transpose"),
    **dict.fromkeys("{}", "write `h[t-1]` for the previous step, and group with `(` and `)`"),
    ";": "give each statement its own line",
    "\\": "a statement continues by itself after an operator, or inside brackets",
    "∞": "write `inf`",
    "⊗": "write `outer(a, b)`",
}


def span_of(token: Any) -> Span:
    return Span(token.line, token.column, token.line, token.column + len(token))


def stray(character: str, line: int, column: int) -> CellError:
    shown = f"`{character}`" if character.isprintable() else f"U+{ord(character):04X}"
    if not character.isascii():
        shown += f" ({unicodedata.name(character, 'unnamed').lower()})"
    span = Span(line, column, line, column + 1)
    return fault(f"unexpected character {shown}", span, _MEANT.get(character, ""))


def identifier(token: Any) -> str:
    if token.isascii():
        return token.value
    for at, character in enumerate(token):
        # NFKC would turn `x²` into the name `x2`, and Python lets `a·b` be one name.
        letter = unicodedata.normalize("NFKC", character)
        if character in _MEANT or not ("_" + letter if at else letter).isidentifier():
            raise stray(character, token.line, token.column + at)
    return unicodedata.normalize("NFKC", token)


def _is_now(term: Expression) -> bool:
    return term.form == "name" and term.text == "t"


def _inner_terms(children: tuple[Any, ...]) -> tuple[Expression, ...]:
    return tuple(child for child in children if isinstance(child, Expression))


def _about(
    kind: str, name: Token, shape: Annotation | None, value: Expression | None
) -> list[Statement]:
    return [Statement(kind, identifier(name), span_of(name), shape, value)]


@v_args(inline=True)
class TreeBuilder(Transformer):
    def header(self, name: Token, inputs: list[Statement], outputs: list[Statement]) -> CellTree:
        outputs = [port._replace(kind="output") for port in outputs]
        return CellTree(identifier(name), span_of(name), inputs + outputs, [], set())

    def ports(self, first: list[Statement], more: tuple[Statement, ...] = ()) -> list[Statement]:
        first.extend(more)
        return first

    def port(self, name: Token, axes: tuple[Expression, ...] | None) -> list[Statement]:
        return _about("input", name, Annotation(axes) if axes else None, None)

    def weights(
        self,
        keyword: Token,
        names: tuple[Expression, ...],
        shape: Annotation | None,
        value: Expression | None,
    ) -> list[Statement]:
        kind = keyword.strip()
        if value and not shape and len(names) > 1:
            raise fault(
                "an initial value for several names needs a stated shape",
                names[0].span.to(names[-1].span),
                f"write `{kind} a, b: H = ...`, or give `{names[-1].text}` a statement of its own",
            )
        return [Statement(kind, name.text, name.span, shape, value) for name in names]

    def names(self, *names: Token) -> tuple[Expression, ...]:
        return tuple(map(self.name, names))

    axes = names

    def shape(self, first: Any, target: Any, per: Any) -> Annotation:
        return Annotation(target, first, per or ()) if target else Annotation(first)

    def const(self, name: Token, value: Expression) -> list[Statement]:
        return _about("const", name, None, value)

    def size(self, name: Token, value: Expression | None) -> list[Statement]:
        return _about("size", name, None, value)

    def init(self, name: Token, value: Expression) -> list[Statement]:
        return _about("init", name, None, value)

    def equation(
        self, left: Expression, axes: tuple[Expression, ...] | None, value: Expression
    ) -> list[Statement]:
        if left.args:
            advice = f"write `{left.text}[t] = ...`; `init {left.text} = ...` gives earlier steps"
            raise fault("an equation defines the current step", left.span, advice)
        return [
            Statement("equation", left.text, left.span, Annotation(axes) if axes else None, value)
        ]

    def binary(self, left: Expression, symbol: Token, right: Expression) -> Expression:
        text = _SPELLINGS.get(symbol.value, symbol.value)
        return Expression("operator", left.span.to(right.span), text, (left, right))

    def signed(self, sign: Token, operand: Expression) -> Expression:
        span = span_of(sign).to(operand.span)
        if sign == "+":
            return operand._replace(span=span)
        return Expression("operator", span, "-", (operand,))

    def name(self, name: Token) -> Expression:
        return Expression("name", span_of(name), identifier(name))

    def number(self, token: Token) -> Expression:
        text, span = token.replace("−", "-"), span_of(token)
        if len(text) > MAX_DIGITS:
            raise fault(f"a number may have at most {MAX_DIGITS} digits", span)
        # Going through float first is cheap, whatever the exponent.
        rounded, digits = float(text), text.lower().partition("e")[0]
        if isinf(rounded) or (rounded == 0 and digits.strip("0._")):
            raise fault(f"`{text}` is outside the range of float64", span, "write `inf` or `0`")
        return Expression("number", span, number=Fraction(Decimal(text) if rounded else 0))

    def timed(self, token: Token, _: Token, step: Expression, close: Token) -> Expression:
        name, span = identifier(token), span_of(token).to(span_of(close))
        if _is_now(step):
            return Expression("timed", span, name)
        if step.form == "operator" and len(step.args) == 2 and _is_now(step.args[0]):
            if step.text == "-":
                return Expression("timed", span, name, step.args[1:])
            if step.text == "+":
                advice = f"a cell reads `{name}[t]` and earlier steps, such as `{name}[t-1]`"
                raise fault(f"`{name}` is read at a future step", step.span, advice)
        advice = "k is a whole number or a constant, and coordinates cannot be indexed"
        raise fault("a step is written `[t]` or `[t-k]`", step.span, advice)

    def transposed(self, name: Token, _: Token, last: Token) -> Expression:
        return Expression("transposed", span_of(name).to(span_of(last)), "", (self.name(name),))

    def call(self, name: Token, *rest: Any) -> Expression:
        span = span_of(name).to(span_of(rest[-1]))
        return Expression("call", span, identifier(name), _inner_terms(rest))

    def group(self, *children: Any) -> Expression:
        span, items = span_of(children[0]).to(span_of(children[-1])), _inner_terms(children)
        return (
            items[0]._replace(span=span)
            if len(items) == 1
            else Expression("tuple", span, "", items)
        )
