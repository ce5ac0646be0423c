"""Builds the syntax tree as Lark reduces the rules of grammar/cell.lark: one method a rule."""

import unicodedata
from decimal import Decimal
from fractions import Fraction
from math import isinf
from typing import Any

from lark import Token, Transformer, v_args

from stqla.diagnostics import CellError, Span, fault
from stqla.syntax.limits import MAX_DIGITS
from stqla.syntax.tree import (
    MIRRORED,
    Annotation,
    CellTree,
    Expression,
    Statement,
    is_current,
    mirror,
)

_SPELLINGS = {"−": "-", "⊙": "*", "∘": "*", "≤": "<=", "≥": ">=", "≠": "!="}
# Characters that the language lacks, and what to write for each.
_ADVICE = {
    **dict.fromkeys("^⁰¹²³⁴⁵⁶⁷⁸⁹", "write a power with `**`"),
    **dict.fromkeys("·×⋅∗•", "write `*` for a coordinatewise product, and `@` to apply a matrix"),
    **dict.fromkeys("–—‐‑", "write `-` to subtract"),
    **dict.fromkeys("'′’", "write `h[t-1]` for the previous step, and `W.T` for a transpose"),
    **dict.fromkeys("{}", "write `h[t-1]` for the previous step, and group with `(` and `)`"),
    ";": "give each statement its own line",
    "\\": "a statement continues by itself after an operator, or inside brackets",
    '"': 'quotes go around a path, as in `use "blocks.cell"`',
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
    return fault(f"unexpected character {shown}", span, _ADVICE.get(character, ""))


def identifier(token: Any) -> str:
    """A name in NFKC. The lexer lets any character outside ASCII into one, so this checks them."""
    if token.isascii():
        return token.value
    for at, character in enumerate(token):
        start = "_" if at > 0 and token[at - 1] != "." else ""  # A digit cannot start a word.
        fits = character == "." or (start + unicodedata.normalize("NFKC", character)).isidentifier()
        # NFKC would turn `x²` into the name `x2`, and Python lets `a·b` be one name.
        if not fits or character in _ADVICE:
            raise stray(character, token.line, token.column + at)
    return unicodedata.normalize("NFKC", token)


def _undotted(token: Token, what: str) -> str:
    if "." in token:
        raise fault(f"the name of {what} cannot have a dot", span_of(token))
    return identifier(token)


def _bracketed(form: str, children: tuple[Any, ...], text: str = "") -> Expression:
    """An expression that starts and ends with a token, and whose `args` lie between them."""
    args = tuple(child for child in children if isinstance(child, Expression))
    return Expression(form, span_of(children[0]).to(span_of(children[-1])), text, args)


@v_args(inline=True)
class TreeBuilder(Transformer):
    def header(self, name: Token, inputs: list[Statement], outputs: list[Statement]) -> CellTree:
        for port in outputs:
            if port.shape and port.shape.static:
                raise fault("only an input can be static", port.span)
        outputs = [port._replace(kind="output") for port in outputs]
        return CellTree(_undotted(name, "a cell"), span_of(name), inputs + outputs, [], set())

    def ports(self, first: list[Statement], more: tuple[Statement, ...] = ()) -> list[Statement]:
        first.extend(more)
        return first

    def port(self, name: Token, complex: Any, axes: Any, static: Any) -> list[Statement]:
        if complex:
            advice = "pass the two parts, and join them with `complex(re, im)`"
            raise fault("inputs and outputs are real", span_of(complex), advice)
        shape = Annotation(axes, static=bool(static)) if axes else None
        return [Statement("input", _undotted(name, "an input or output"), span_of(name), shape)]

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
        return tuple(map(self.plain_name, names))

    axes = names

    def shape(self, complex: Any, first: Any, target: Any, per: Any) -> Annotation:
        shape = Annotation(target, first, per or ()) if target else Annotation(first)
        return shape._replace(complex=bool(complex))

    def declaration(self, keyword: Token, name: Token, value: Expression | None) -> list[Statement]:
        return [Statement(keyword.strip(), identifier(name), span_of(name), value=value)]

    def assume(self, *chain: Any) -> list[Statement]:
        """`0 <= x < 2` gives the two statements `x >= 0` and `x < 2`."""
        terms, symbols = chain[::2], chain[1::2]
        links = list(map(self.binary, terms, symbols, terms[1:]))
        advice = "write, for example, `assume g <= 0` or `assume 0 <= beta <= 2`"
        for link, symbol in zip(links, symbols, strict=True):
            if link.text not in MIRRORED:
                raise fault("an assumption is a bound: < <= > or >=", span_of(symbol), advice)
            if link.text[0] != links[0].text[0]:
                raise fault("a chain of bounds goes one way", span_of(symbol), advice)
        if len(links) > 2:
            raise fault("an assumption has at most two bounds", span_of(symbols[2]), advice)
        if len(links) == 2 or not is_current(terms[0]):
            links[0] = mirror(links[0])
        subject = links[0].args[0]
        if not is_current(subject):
            raise fault("an assumption is about one name", terms[0].span.to(terms[-1].span), advice)
        name = subject._replace(form="name")
        links = [link._replace(args=(name, link.args[1])) for link in links]
        return [Statement("assume", name.text, name.span, None, link) for link in links]

    def equation(self, *children: Any) -> list[Statement]:
        *targets, value = children
        parts = tuple(targets) if len(targets) > 1 else ()
        statement = targets[0]._replace(value=value, parts=parts)
        if not statement.kept:
            raise fault("this equation discards all its results", statement.span, "name one")
        return [statement._replace(name=statement.kept[0].name)]

    def target(self, left: Expression, complex: Any, axes: Any) -> Statement:
        if left.args:
            advice = f"write `{left.text}[t] = ...`; `init {left.text} = ...` gives earlier steps"
            raise fault("an equation defines the current step", left.span, advice)
        shape = Annotation(axes, complex=bool(complex)) if axes else None
        return Statement("equation", left.text, left.span, shape)

    def function(self, name: Token, *children: Any) -> list[Statement]:
        *tokens, body = children
        formals: dict[str, Statement] = {}
        for token in tokens:
            formal = Statement("argument", _undotted(token, "an argument"), span_of(token))
            if formals.setdefault(formal.name, formal) is not formal:
                raise fault(f"two arguments are named `{formal.name}`", formal.span)
        named = Statement("def", _undotted(name, "a function"), span_of(name))
        return [named._replace(value=body, parts=tuple(formals.values()))]

    def use(self, what: Token) -> list[Statement]:
        if what.type == "NAME" and "." in what:
            raise fault("a path goes in quotes", span_of(what), f'write `use "{what}"`')
        name = identifier(what) if what.type == "NAME" else what.value
        return [Statement("use", name, span_of(what))]

    def binary(self, left: Expression, symbol: Token, right: Expression) -> Expression:
        text = _SPELLINGS.get(symbol.value, symbol.value)
        return Expression("operator", left.span.to(right.span), text, (left, right))

    def signed(self, sign: Token, operand: Expression) -> Expression:
        span = span_of(sign).to(operand.span)
        if sign == "+":
            return operand._replace(span=span)
        return Expression("operator", span, "-", (operand,))

    def plain_name(self, name: Token) -> Expression:
        return Expression("name", span_of(name), identifier(name))

    def name(self, name: Token) -> Expression:
        """The lexer reads `W.T` as one name, like `u.c`."""
        text, span = identifier(name), span_of(name)
        spans = []
        while text.endswith(".T"):
            spans.append(span)
            text, span = text[:-2], span._replace(end_column=span.end_column - 2)
        term = Expression("name", span, text)
        for span in reversed(spans):
            term = Expression("transposed", span, "", (term,))
        return term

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
        now, shifts = step, []  # `t - i - 1` has been parsed as `(t - i) - 1`.
        while now.form == "operator" and now.text in ("+", "-") and len(now.args) == 2:
            shifts.append(now)
            now = now.args[0]
        if (now.form, now.text) != ("name", "t"):
            advice = "k is a whole number or a constant; `at(v, K, i)` takes one coordinate"
            raise fault("a step is written `[t]` or `[t-k]`", step.span, advice)
        if not shifts:
            return Expression("timed", span, name)
        if shifts[-1].text == "+":
            advice = f"a cell reads `{name}[t]` and earlier steps, such as `{name}[t-1]`"
            raise fault(f"`{name}` is read at a future step", step.span, advice)
        back = shifts.pop().args[1]
        for shift in reversed(shifts):
            symbol, more = "+" if shift.text == "-" else "-", shift.args[1]
            back = Expression("operator", back.span.to(more.span), symbol, (back, more))
        return Expression("timed", span, name, (back,))

    def transposed(self, matrix: Expression, _: Token, last: Token) -> Expression:
        return Expression("transposed", matrix.span.to(span_of(last)), "", (matrix,))

    def call(self, name: Token, *rest: Any) -> Expression:
        if "." in name:
            last = name.rpartition(".")[2]
            span = span_of(name)._replace(column=span_of(name).end_column - len(last))
            raise fault("functions have no prefix", span, f"write `{last}(...)`")
        call = _bracketed("call", (name, *rest), identifier(name))
        keywords: set[str] = set()
        for arg in call.args:
            if arg.form != "keyword":
                if keywords:
                    raise fault("arguments with a keyword come last", arg.span)
            elif arg.text in keywords:
                raise fault(f"`{arg.text}` is given twice", arg.span)
            else:
                keywords.add(arg.text)
        return call

    def arrow(self, source: Expression, target: Expression) -> Expression:
        return Expression("arrow", source.span.to(target.span), "", (source, target))

    def keyword(self, name: Token, value: Expression) -> Expression:
        return Expression("keyword", span_of(name).to(value.span), identifier(name), (value,))

    def join(self, *children: Any) -> Expression:
        return _bracketed("join", children)

    def group(self, *children: Any) -> Expression:
        group = _bracketed("tuple", children)
        return group if len(group.args) > 1 else group.args[0]._replace(span=group.span)
