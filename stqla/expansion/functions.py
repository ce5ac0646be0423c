"""Writes out the functions and each `iterate` in an expression, and gives its names in full.

An argument is expanded where the function first reads it. As a value, it becomes an equation with
a hidden name. It is substituted, or expanded `inline`, where no equation could stand: left of `@`,
as an axis, index or count, and in all statements other than equations.
"""

from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

from stqla.diagnostics import Span, counted, fault, suggest
from stqla.expansion.counts import Counts, is_arithmetic
from stqla.expansion.instances import TOO_MANY, Placement, Site
from stqla.expansion.library import CALLABLE
from stqla.ir.calls import BUILT_INS, DRAWS, FILLS, FUNCTIONS, GIVEN, not_a_value
from stqla.ir.scope import GIVEN_CONSTS
from stqla.syntax.limits import MAX_NESTING, MAX_STATEMENTS, MAX_TERMS
from stqla.syntax.tree import Expression, FreshNames, Statement, is_hidden, terms
from stqla.tasks import Task

LONGEST_NUMBER = 32  # terms; a longer argument that is made of numbers becomes a hidden constant
_BY_NAME = {"window": 0, "split": 0, "grad": 1}  # The argument at this position must be a name.


class Expanded(NamedTuple):
    term: Expression
    size: int = 1  # its terms, counting one that is shared each time that it appears
    fixed: bool = False  # whether it is made of numbers, constants and spaces alone
    transposes: int = 0  # how deep they nest


@dataclass
class CallFrame:
    """Where an expression is read: in a statement, or in one call of a function within it."""

    site: Site
    owner: str  # the name that the statement defines
    hidden: list[Statement]  # the hidden statements that it has needed so far
    arguments: dict[str, "Argument"] = field(default_factory=dict)
    sees_cell: bool = True  # A function outside any cell cannot read the cell's names.
    depth: int = 0  # of calls


@dataclass
class Argument:
    """What a call has passed: a term to read in the caller's `frame`, or an expanded value."""

    given: Expression | Expanded
    frame: CallFrame
    name: str = ""  # of its equation, if it gets one
    by_name: bool = False  # whether it needs an equation even if it is a number
    expanded: dict[bool, Expanded] = field(default_factory=dict)  # inline, and not


class Inliner:
    """`names` has the name of each function, by its span, for the hidden names of its arguments."""

    def __init__(self, placement: Placement, counts: Counts, names: dict[Span, str]) -> None:
        self.library, self.placement, self.kinds = placement.library, placement, placement.kinds
        self.counts, self.names = counts, names
        self.constants: dict[str, Expression] = {}  # the hidden ones
        self.hidden_names = 0
        self._terms = 0
        # A cell that was printed written out has hidden names already.
        hidden = (name.split(".") for name in self.kinds if is_hidden(name))
        self._fresh = FreshNames(n for words in hidden for n in accumulate(words, "{}.{}".format))
        self._by_name: dict[Span, set[str]] = {}

    def charge(self, size: int, site: Site) -> None:
        """Counts some terms against the limit on what calls may add to a cell."""
        self._terms += size if site.copy else 0
        if self._terms > MAX_TERMS:
            raise site.too_large(f"written out, the calls come to more than {MAX_TERMS:,} terms")

    def expand(self, term: Expression, frame: CallFrame, inline: bool) -> Task[Expanded]:
        self.charge(1, frame.site)
        span = frame.site.stamp(term.span)
        match term.form:
            case "given":
                return Expanded(term._replace(span=span), fixed=True)
            case "name" | "timed" if term.text in frame.arguments:
                found = yield self._argument(frame.arguments[term.text], span, frame.site, inline)
                return (yield self._delay(term, found, frame)) if term.args else found
            case "name" | "timed":
                if self.library.callee(term):
                    raise not_a_value(term.text, span)
                found = self._name(term.text, span, frame)
                return (yield self._delay(term, found, frame)) if term.form == "timed" else found
            case "call" if isinstance(function := self.library.callee(term), Statement):
                arguments = [Argument(arg, frame) for arg in term.args]
                return (yield self._call(function, arguments, span, frame, inline))
            case "call" if term.text == "iterate":
                return (yield self._iterate(term, frame, inline))
            case "transposed" if name := self._name_ending_in_t(term, frame):
                return self._name(name, span, frame)
        parts: list[Expanded] = []
        for at, arg in enumerate(term.args):
            parts.append((yield self.expand(arg, frame, inline or not _is_value(term, at))))
        # `window` and `split` take a name, so any other first argument is given one.
        needs_name = term.form == "call" and _BY_NAME.get(term.text) == 0 and not inline
        if needs_name and parts and parts[0].term.form not in ("name", "timed"):
            parts[0] = self._hide(parts[0], f"{frame.owner}._{term.text}", frame)
        return _combined(term._replace(span=span), parts)

    def _name(self, name: str, span: Span, frame: CallFrame) -> Expanded:
        """A name in full, or as `given` if a declaration that it cannot see would capture it."""
        full = frame.site.prefix + name
        if name in ("X", "H") and not frame.sees_cell:
            form = "name" if self.kinds[full] == "size" else "given"
            return Expanded(Expression(form, span, full), fixed=True)
        if (name in GIVEN or name == "scalar") and not (frame.sees_cell and full in self.kinds):
            kind = self.kinds.get(name) if name in GIVEN else None
            # A `const layer` replaces the stack's, for the whole cell.
            is_captured = kind and not (kind == "const" and name in GIVEN_CONSTS)
            form = "given" if is_captured else "name"
            return Expanded(Expression(form, span, name), fixed=name not in FILLS)
        if not frame.sees_cell:
            raise not_a_value(name, span)
        # A name that is not declared stays as it is, for the resolver to report.
        fixed = self.kinds.get(full, "size") in ("const", "size")
        return Expanded(Expression("name", span, full), fixed=fixed)

    def _name_ending_in_t(self, term: Expression, frame: CallFrame) -> str:
        """`u.T` is no transpose if the instance `u` has a value named `T`."""
        suffix = ""
        while term.form == "transposed" and len(suffix) < MAX_NESTING:
            term, suffix = term.args[0], suffix + ".T"
        is_name = term.form == "name" and frame.sees_cell and term.text not in frame.arguments
        name = term.text + suffix
        return name if is_name and frame.site.prefix + name in self.kinds else ""

    def _delay(self, timed: Expression, value: Expanded, frame: CallFrame) -> Task[Expanded]:
        """In a function, a delay may be any expression of numbers, and may come to 0."""
        span = frame.site.stamp(timed.span)
        if value.term.form != "name":
            raise fault("a delay can only be used in an equation", span)
        steps = [(yield self.expand(timed.args[0], frame, inline=True))] if timed.args else []
        if steps and frame.depth and steps[0].fixed and steps[0].term.form != "name":
            back = steps[0].term
            number = yield self.counts.delay(back, span)
            steps = [_whole_number(number, back.span)] if number else []
        return _combined(Expression("timed", span, value.term.text), steps)

    def _argument(self, argument: Argument, use: Span, site: Site, inline: bool) -> Task[Expanded]:
        """What stands for an argument at one of its uses."""
        if found := argument.expanded.get(inline):
            self.charge(found.size - 1, site)  # Each further use is one more copy of it.
        else:
            given, frame = argument.given, argument.frame
            found = (
                given if isinstance(given, Expanded) else (yield self.expand(given, frame, inline))
            )
            assert isinstance(found, Expanded)
            if not inline and (argument.by_name or not found.fixed):
                found = self._hide(found, argument.name, frame)
            elif found.fixed and found.size > LONGEST_NUMBER and is_arithmetic(found.term):
                found = self._hide(found, argument.name, frame, "const")
            argument.expanded[inline] = found
        if found.term.form in ("name", "number") and found.term.text not in FILLS:
            # With the span of its use, a fault is shown both in the function and at its call.
            return found._replace(term=found.term._replace(span=use))
        return found

    def _call(
        self,
        function: Statement,
        arguments: list[Argument],
        at: Span,
        caller: CallFrame,
        inline: bool,
    ) -> Task[Expanded]:
        assert function.value
        site = self.placement.new_site(caller.site, at, function.span)
        if caller.depth == MAX_NESTING:
            raise site.too_large(f"calls may nest at most {MAX_NESTING} deep", "is one recursive?")
        self.charge(len(arguments), site)
        stem = self._fresh(f"{caller.owner}._{self.names[function.span]}")
        formals = {each.name: a for each, a in zip(function.parts, arguments, strict=True)}
        for name, argument in formals.items():
            argument.name, argument.by_name = f"{stem}.{name}", name in self._named_in(function)
        sees_cell = function.span in self.library.inner
        frame = CallFrame(site, caller.owner, caller.hidden, formals, sees_cell, caller.depth + 1)
        found = yield self.expand(function.value, frame, inline)
        for argument in arguments:
            if not argument.expanded and isinstance(argument.given, Expression):
                self._check_unread(argument.given, argument.frame, site)
        return found

    def _named_in(self, function: Statement) -> set[str]:
        """The names that a function delays, cuts or differentiates by."""
        if function.span not in self._by_name:
            names = self._by_name[function.span] = set()
            for term in terms(function.value):
                if term.form == "timed" and term.args:
                    names.add(term.text)
                elif term.form == "call" and (at := _BY_NAME.get(term.text)) is not None:
                    names.update(arg.text for arg in term.args[at : at + 1])
        return self._by_name[function.span]

    def _check_unread(self, root: Expression, frame: CallFrame, site: Site) -> None:
        """The resolver never sees an argument that is not read, so this checks its names."""
        for term in terms(root):
            self.charge(1, site)
            name, full = term.text, frame.site.prefix + term.text
            if term.form not in ("name", "timed", "call") or name in frame.arguments:
                continue
            known = name in GIVEN or name in CALLABLE or name == "scalar" or full in self.kinds
            if not (known or self.library.callee(term)):
                raise fault(f"`{full}` is not declared", frame.site.stamp(term.span))

    def _iterate(self, call: Expression, frame: CallFrame, inline: bool) -> Task[Expanded]:
        span = frame.site.stamp(call.span)
        if len(call.args) != 3 or call.args[-1].form == "keyword":
            message = "`iterate` takes a function, a start and a count, by position"
            raise fault(message, span, "write, for example, `iterate(f, start, 4)`")
        function, takes = self._iterated(call.args[0], frame)
        count = (yield self.expand(call.args[2], frame, inline=True)).term
        self.counts.check(count, "the count of `iterate`", (span, "in this `iterate`"))
        labels = [(function.span, "defined here")] if isinstance(function, Statement) else []
        times = yield self.counts.rounds(count, frame.site.stamp(call.args[2].span), *labels)
        if isinstance(function, Statement) and times:
            value = call.args[1]
            for step in range(times):
                arguments = [Argument(each, frame) for each in (value, _whole_number(step, span))]
                found = value = yield self._call(function, arguments[:takes], span, frame, inline)
            return found
        found = yield self.expand(call.args[1], frame, inline)
        for step in range(times):
            site = self.placement.new_site(frame.site, span, None)
            self.charge(takes, site)
            applied = Expression("call", site.stamp(call.span), str(function))
            found = _combined(applied, [found, _whole_number(step, span)][:takes])
        return found

    def _iterated(self, term: Expression, frame: CallFrame) -> tuple[Statement | str, int]:
        """The `def` or the built-in that `iterate` is given, and how many arguments it takes."""
        use = frame.site.stamp(term.span)
        # The function may have been passed down through other functions' arguments.
        while term.form == "name" and (argument := frame.arguments.get(term.text)):
            if not isinstance(argument.given, Expression):
                break
            term, frame = argument.given, argument.frame
        span = frame.site.stamp(term.span)
        labels = [(use, "`iterate` calls it here")] if use != span else []
        is_name = term.form == "name" and term.text not in frame.arguments
        function: Statement | str = term.text
        if is_name and isinstance(callee := self.library.callee(term), Statement):
            function, takes = callee, len(callee.parts)
            labels.append((callee.span, "defined here"))
        elif is_name and (term.text in FUNCTIONS or term.text in DRAWS):
            takes = BUILT_INS[term.text].arity
        else:
            advice = suggest(term.text, [*FUNCTIONS, *self.names.values()]) if is_name else ""
            advice = advice or "write `def f(v) = ...`, and pass `f`"
            raise fault("`iterate` needs the name of a function here", span, advice, *labels)
        if takes not in (1, 2):
            message = f"`{term.text}` takes {counted(takes, 'argument')}, so it cannot be iterated"
            advice = "`iterate` passes the value, and the count if there is a second"
            raise fault(message, span, advice, *labels)
        return function, takes

    def _hide(
        self, value: Expanded, stem: str, frame: CallFrame, kind: str = "equation"
    ) -> Expanded:
        """Gives a value a hidden statement of its own, and returns the name."""
        self.hidden_names += 1
        name, span = self._fresh(stem), value.term.span
        if self.hidden_names + len(self.placement.placed) > MAX_STATEMENTS:
            site = frame.site if frame.site.call else Site(call=span.call or span)
            raise site.too_large(TOO_MANY)
        frame.hidden.append(Statement(kind, name, span, None, value.term))
        if kind == "const":
            self.kinds[name], self.constants[name] = kind, value.term
        return Expanded(Expression("name", span, name), fixed=kind == "const")


def _is_value(term: Expression, at: int) -> bool:
    """Whether one of a term's arguments is a value, and not a matrix, an axis or an option."""
    if term.form == "call":
        values = BUILT_INS[term.text].values if term.text in BUILT_INS else 0
        return at < values and term.args[at].form != "keyword"
    return term.form != "transposed" and (term.text, at) != ("@", 0)


def _combined(term: Expression, parts: list[Expanded]) -> Expanded:
    """The term, with its arguments replaced by these."""
    transposes = max((part.transposes for part in parts), default=0) + (term.form == "transposed")
    if transposes > MAX_NESTING:
        raise fault(f"transposes may nest at most {MAX_NESTING} deep", term.span)
    keeps_fixed = is_arithmetic(term) or term.form in ("number", "tuple", "arrow")
    return Expanded(
        term._replace(args=tuple(part.term for part in parts)),
        1 + sum(part.size for part in parts),
        keeps_fixed and all(part.fixed for part in parts),
        transposes,
    )


def _whole_number(value: int, span: Span) -> Expanded:
    return Expanded(Expression("number", span, number=Fraction(value)), fixed=True)
