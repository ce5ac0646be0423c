"""Writes out the functions and each `iterate` in an expression, and gives its names in full.

An argument is expanded where the function first reads it. As a value, it becomes an equation with
a hidden name. It is expanded `inline`, and so substituted, where no equation could stand: left of
`@`, as an axis, index or count, and in all statements other than equations.
"""

from collections import Counter

from stqla.diagnostics import Span, fault, suggest
from stqla.expansion.counts import Counts, is_arithmetic
from stqla.expansion.frames import Argument, CallFrame, Expanded, combined, whole_number
from stqla.expansion.instances import TOO_MANY, Placement, Site
from stqla.expansion.library import CALLABLE, GIVEN, counted
from stqla.ir.calls import DRAWS, FILLS, FUNCTIONS
from stqla.ir.resolve import NUMBERS
from stqla.ir.scope import GIVEN_CONSTS
from stqla.syntax.limits import MAX_NESTING, MAX_STATEMENTS, MAX_TERMS
from stqla.syntax.tree import Expression, Statement, terms
from stqla.tasks import Task

LONGEST_NUMBER = 32  # terms; a longer argument of numbers becomes a hidden constant
# How many arguments of a built-in are values. Axes, indices and options follow them.
_VALUES = {name: record.arity for name, record in FUNCTIONS.items()} | DRAWS
_VALUES |= dict.fromkeys(("dropout", "locked_dropout", "reshape", "at", "window", "split"), 1)
_VALUES |= {"grad": 2, "solve": 2}
_BY_NAME = {"window": 0, "split": 0, "grad": 1}  # the argument that must be a name


class Inliner:
    """`counts` is set by whoever can expand the defaults that they may read."""

    counts: Counts

    def __init__(self, placement: Placement, labels: dict[Span, str]) -> None:
        self.library, self.placement, self.labels = placement.library, placement, labels
        self.kinds = placement.kinds
        self.constants: dict[str, Expression] = {}  # the hidden ones
        self.made = 0  # hidden names
        self._terms = 0
        self._numbers = Counter[str]()
        self._taken = {n[:at] for n in self.kinds if "._" in n for at in _ends_of_words(n)}
        self._by_name: dict[Span, set[str]] = {}

    def expand(self, term: Expression, frame: CallFrame, inline: bool) -> Task[Expanded]:
        self.charge(1, frame.site)
        span = frame.site.stamp(term.span)
        if term.form in ("name", "timed") and term.text in frame.arguments:
            argument = frame.arguments[term.text]
            if inline in argument.read:  # Each further use is one more copy of it.
                self.charge(argument.read[inline].size - 1, frame.site)
            found = yield self._read(argument, inline)
            if found.term.form in ("name", "number") and found.term.text not in FILLS:
                # A fault here is then shown both in the function and at its call.
                found = Expanded(found.term._replace(span=span), 1, found.fixed)
            return (yield self._delay(term, found, frame)) if term.args else found
        callee = self.library.callee(term) if term.form in ("name", "timed", "call") else None
        if term.form == "call" and isinstance(callee, Statement):
            arguments = [Argument(arg, frame) for arg in term.args]
            return (yield self._call(callee, arguments, span, frame, inline))
        if callee:
            message = f"`{term.text}` is a function, and no value has that name"
            raise fault(message, span, f"call it, as in `{term.text}(...)`")
        if term.form == "call" and term.text == "iterate":
            return (yield self._iterate(term, frame, inline))
        if term.form == "given":
            form = "name" if self.kinds[term.text] == "size" else "given"
            return Expanded(Expression(form, span, term.text), 1, True)
        if term.form == "name":
            return self._name(term.text, span, frame)
        if term.form == "timed":
            found = self._name(term.text, span, frame)
            return (yield self._delay(term, found, frame))
        if term.form == "transposed" and (member := self._member(term, frame)):
            return self._name(member, span, frame)
        values = _VALUES.get(term.text, 0) if term.form == "call" else len(term.args)
        parts: list[Expanded] = []
        for at, arg in enumerate(term.args):
            is_matrix = term.form == "transposed" or (term.text, at) == ("@", 0)
            is_value = at < values and not is_matrix and arg.form != "keyword"
            parts.append((yield self.expand(arg, frame, inline or not is_value)))
        is_cut = term.form == "call" and _BY_NAME.get(term.text) == 0 and not inline
        if is_cut and parts and parts[0].term.form not in ("name", "timed"):
            parts[0] = self._hide(parts[0], self._fresh(f"{frame.owner}._{term.text}"), frame)
        return combined(Expression(term.form, span, term.text, (), term.number), parts)

    def _name(self, name: str, span: Span, frame: CallFrame) -> Expanded:
        full = frame.site.prefix + name
        if (name in GIVEN or name == "scalar") and not (frame.sees_cell and full in self.kinds):
            # It keeps its built-in meaning, whatever the outermost cell has declared.
            kind = self.kinds.get(name) if name in GIVEN else None
            is_taken = kind and not (kind == "const" and name in GIVEN_CONSTS)
            fixed = name in (*NUMBERS, *GIVEN_CONSTS, "scalar")
            return Expanded(Expression("given" if is_taken else "name", span, name), 1, fixed)
        if not frame.sees_cell and name not in ("X", "H"):
            raise fault(f"`{name}` is a function, and no value has that name", span)
        # A name that is not declared stays as it is, for the resolver to report.
        fixed = self.kinds.get(full, "size") in ("const", "size")
        return Expanded(Expression("name", span, full), 1, fixed)

    def _member(self, term: Expression, frame: CallFrame) -> str:
        """The name that `u.T` is, if it is no transpose."""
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
        steps = [(yield self.expand(timed.args[0], frame, True))] if timed.args else []
        if steps and frame.depth and steps[0].fixed and steps[0].term.form != "name":
            back = steps[0].term
            number = yield self.counts.delay(back, span)
            steps = [whole_number(number, back.span)] if number else []
        return combined(Expression("timed", span, value.term.text), steps)

    def _read(self, argument: Argument, inline: bool) -> Task[Expanded]:
        if inline not in argument.read:
            found, frame = argument.given, argument.frame
            if isinstance(found, Expression):
                found = yield self.expand(found, frame, inline)
            assert isinstance(found, Expanded)
            if not inline and (argument.by_name or not found.fixed):
                found = self._hide(found, self._fresh(argument.name), frame)
            elif found.fixed and found.size > LONGEST_NUMBER and is_arithmetic(found.term):
                found = self._hide(found, self._fresh(argument.name), frame, "const")
            argument.read[inline] = found
        return argument.read[inline]

    def _call(
        self,
        function: Statement,
        arguments: list[Argument],
        span: Span,
        caller: CallFrame,
        inline: bool,
    ) -> Task[Expanded]:
        assert function.value
        site = caller.site
        site = site.enter(site.prefix, next(self.placement.copies), span, function.span)
        if caller.depth == MAX_NESTING:
            raise site.too_large(f"calls may nest at most {MAX_NESTING} deep", "is one recursive?")
        self.charge(len(arguments), site)
        stem = self._fresh(f"{caller.owner}._{self.labels[function.span]}")
        formals = {each.name: a for each, a in zip(function.parts, arguments, strict=True)}
        for name, argument in formals.items():
            argument.name, argument.by_name = f"{stem}.{name}", name in self._named_in(function)
        sees_cell = function.span in self.library.inner
        frame = CallFrame(site, caller.owner, caller.hidden, formals, sees_cell, caller.depth + 1)
        found = yield self.expand(function.value, frame, inline)
        for argument in arguments:
            if not argument.read and isinstance(argument.given, Expression):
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
        function, takes = self._function(call.args[0], frame)
        count = (yield self.expand(call.args[2], frame, True)).term
        for term in terms(count):
            if not (self._is_number(term) or is_arithmetic(term)):
                message = "the count of `iterate` is made of numbers, constants and sizes"
                if term.form == "name" and term.text not in self.kinds:
                    message = f"`{term.text}` is not declared"
                raise fault(message, term.span, "", (span, "in this `iterate`"))
        labels = [(function.span, "defined here")] if isinstance(function, Statement) else []
        times = yield self.counts.rounds(count, frame.site.stamp(call.args[2].span), *labels)
        if isinstance(function, Statement) and times:
            value = call.args[1]
            for step in range(times):
                arguments = [Argument(each, frame) for each in (value, whole_number(step, span))]
                found = value = yield self._call(function, arguments[:takes], span, frame, inline)
            return found
        found = yield self.expand(call.args[1], frame, inline)
        for step in range(times):
            site = frame.site.enter("", next(self.placement.copies), span, None)
            self.charge(takes, site)
            applied = Expression("call", site.stamp(call.span), str(function))
            found = combined(applied, [found, whole_number(step, span)][:takes])
        return found

    def _is_number(self, term: Expression) -> bool:
        if term.form == "name" and term.text in self.kinds:
            return self.kinds[term.text] in ("const", "size")
        is_given = term.form == "name" and term.text in (*NUMBERS, *GIVEN_CONSTS)
        return is_given or term.form in ("number", "given")

    def _function(self, term: Expression, frame: CallFrame) -> tuple[Statement | str, int]:
        """The `def` or the built-in that `iterate` is given, and how many arguments it takes."""
        use = frame.site.stamp(term.span)
        while term.form == "name" and (argument := frame.arguments.get(term.text)):
            if not isinstance(argument.given, Expression):
                break
            term, frame = argument.given, argument.frame
        span = frame.site.stamp(term.span)
        labels = [(use, "`iterate` calls it here")] * (use != span)
        is_name = term.form == "name" and term.text not in frame.arguments
        function: Statement | str = term.text
        if is_name and isinstance(callee := self.library.callee(term), Statement):
            function, takes = callee, len(callee.parts)
            labels.append((callee.span, "defined here"))
        elif is_name and (term.text in FUNCTIONS or term.text in DRAWS):
            takes = DRAWS.get(term.text) or FUNCTIONS[term.text].arity
        else:
            advice = suggest(term.text, [*FUNCTIONS, *self.labels.values()]) if is_name else ""
            advice = advice or "write `def f(v) = ...`, and pass `f`"
            raise fault("`iterate` needs the name of a function here", span, advice, *labels)
        if takes not in (1, 2):
            message = f"`{term.text}` takes {counted(takes, 'argument')}"
            advice = "`iterate` passes the value, and the count if there is a second"
            raise fault(f"{message}, so it cannot be iterated", span, advice, *labels)
        return function, takes

    def _hide(
        self, value: Expanded, name: str, frame: CallFrame, kind: str = "equation"
    ) -> Expanded:
        self.made += 1
        span = value.term.span
        if self.made + len(self.placement.placed) > MAX_STATEMENTS:
            raise (frame.site if frame.site.call else Site(call=span.call or span)).too_large(
                TOO_MANY
            )
        frame.hidden.append(Statement(kind, name, span, None, value.term))
        if kind == "const":
            self.kinds[name], self.constants[name] = kind, value.term
        return Expanded(Expression("name", span, name), 1, kind == "const")

    def _fresh(self, stem: str) -> str:
        """The stem, and then the stem with 2, 3 and so on."""
        name = stem
        while name in self._taken:
            self._numbers[stem] += 1
            name = f"{stem}{self._numbers[stem] + 1}"
        self._taken.add(name)
        return name

    def charge(self, size: int, site: Site) -> None:
        self._terms += size if site.copy else 0
        if self._terms > MAX_TERMS:
            message = f"written out, the calls come to more than {MAX_TERMS:,} terms"
            raise site.too_large(message)


def _ends_of_words(name: str) -> list[int]:
    return [at for at, character in enumerate(f"{name}.") if character == "."]
