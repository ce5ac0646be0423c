"""Works out the numbers that expansion needs, such as the count of an `iterate`."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from stqla.diagnostics import Label, Span, fault
from stqla.expansion.instances import Placement
from stqla.ir.binding import Binding
from stqla.ir.calls import COMPLEX_PARTS, FUNCTIONS
from stqla.ir.numbers import Real, calculate, exact
from stqla.ir.resolve import NUMBERS, OPERATORS
from stqla.ir.sizes import Key
from stqla.syntax.limits import MAX_DELAY, MAX_ITERATIONS
from stqla.syntax.tree import Expression, is_hidden, terms
from stqla.tasks import Task

ASSUMED_COUNT = 2  # where there is no default: the least at which a function meets its own result
_LONE_LAYER = {"layer": Fraction(0), "layers": Fraction(1)}
_NOT_ARITHMETIC = ("dropout", "locked_dropout", "outer", *COMPLEX_PARTS)


def is_arithmetic(term: Expression) -> bool:
    """Whether an operation gives a real number for real numbers."""
    if term.form == "call":
        record = FUNCTIONS.get(term.text)
        return record is not None and not record.mixes and record.name not in _NOT_ARITHMETIC
    return term.form == "keyword" or (term.form == "operator" and term.text != "@")


def bound(binding: Binding, key: Key) -> Real | None:
    kind, name = key
    if kind == "const":
        return binding.consts.get(name)
    return Fraction(binding.sizes[name]) if name in binding.sizes else None


class Choice(NamedTuple):
    """Which numbers an expansion is for. They are the defaults, unless there is a `binding`."""

    binding: Binding | None = None
    settled: Binding | None = None  # the defaults that only inference finds, such as a port's
    nonzero: bool = False  # whether a count that is 0, and could be another, is ASSUMED_COUNT


class Counts:
    """`default` is the task that expands a constant's or a size's default, if it has one."""

    def __init__(
        self,
        placement: Placement,
        default: Callable[[Key], Task[Expression | None]],
        choice: Choice,
    ) -> None:
        self._placement, self._default, self._choice = placement, default, choice
        self._hidden: dict[Key, Real | None] = {}
        self.read: dict[Key, Real | None] = {}  # the numbers that the counts depend on
        self.found: list[int] = []  # the counts and delays, which decide what the expansion is
        self.skips = False  # whether a count is 0 that could be another

    def rounds(self, term: Expression, span: Span, *labels: Label) -> Task[int]:
        """The count of an `iterate`, given expanded. It is written at `span`."""
        count = yield self._whole(term, "the count of `iterate`", MAX_ITERATIONS, span, *labels)
        if count == 0 and _is_named(term):
            self.skips = True
            return ASSUMED_COUNT if self._choice.nonzero else 0
        return count

    def delay(self, term: Expression, span: Span) -> Task[int]:
        return self._whole(term, "this delay", MAX_DELAY, span)

    def _whole(
        self, term: Expression, what: str, most: int, span: Span, *labels: Label
    ) -> Task[int]:
        value = yield self._evaluate(term)
        if value is None and _is_named(term) and not self._choice.binding:
            value = ASSUMED_COUNT
        if value is None or not (0 <= value <= most and value == int(value)):
            shown = "undefined" if value is None else f"{float(value):.12g}"
            advice = f"it must be a whole number from 0 to {most:,}"
            labels += ((term.span, ""), *self._declarations(term))
            raise fault(f"{what} is {shown}", span, advice, *labels)
        self.found.append(int(value))
        return int(value)

    def _declarations(self, term: Expression) -> list[Label]:
        names = {each.text for each in terms(term) if each.form == "name"}
        placed = (statement for statement, _ in self._placement.placed)
        numbers = (each for each in placed if each.kind in ("const", "size"))
        return [(each.span, "declared here") for each in numbers if each.name in names]

    def _evaluate(self, term: Expression) -> Task[Real | None]:
        """None stands for a value that is not known, or not defined."""
        if term.form == "number":
            return term.number
        if term.form in ("name", "given"):
            return (yield self._look_up(term))
        args = []
        for arg in term.args:
            args.append((yield self._evaluate(arg)))
        if term.form == "keyword":
            return args[0]
        if not is_arithmetic(term) or None in args:
            return None
        is_call = term.form == "call"
        op = FUNCTIONS[term.text].name if is_call else OPERATORS[term.text, len(args)]
        try:
            return calculate(op, *args)
        except (ArithmeticError, ValueError, TypeError):
            return None

    def _look_up(self, term: Expression) -> Task[Real | None]:
        name, placement = term.text, self._placement
        kind = placement.kinds.get(name) if term.form == "name" else None
        if not kind and name in NUMBERS:
            return exact(NUMBERS[name])
        key = (kind or ("size" if name in placement.spaces else "const"), name)
        table = self._hidden if is_hidden(name) else self.read
        if key in table:
            return table[key]
        table[key] = None  # A default that depends on itself is a fault for the resolver.
        binding, settled, _ = self._choice
        if binding and not is_hidden(name):
            table[key] = bound(binding, key)
            if table[key] is None:
                advice = "pass hidden_size" if name == "H" else f'pass sizes={{"{name}": ...}}'
                raise fault(f"the size of {name} is not given", term.span, advice)
        elif name not in placement.from_arguments and (default := (yield self._default(key))):
            table[key] = yield self._evaluate(default)
        else:
            table[key] = bound(settled, key) if settled else _LONE_LAYER.get(name)
        return table[key]


def _is_named(term: Expression) -> bool:
    return any(each.form in ("name", "given") for each in terms(term))
