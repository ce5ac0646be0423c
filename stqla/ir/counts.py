"""Works out the numbers that expansion needs, such as the count of an `iterate`."""

from collections.abc import Callable
from fractions import Fraction

from stqla.diagnostics import Span, fault
from stqla.ir.binding import Binding, Key
from stqla.ir.calls import COMPLEX_PARTS, FUNCTIONS
from stqla.ir.instances import Placement
from stqla.ir.numbers import Real, calculate
from stqla.ir.resolve import NUMBERS, OPERATORS
from stqla.ir.tasks import Task
from stqla.syntax.tree import Expression, is_hidden, terms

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
    size = binding.sizes.get(key[1])
    return binding.consts.get(key[1]) if key[0] == "const" else size and Fraction(size)


class Counts:
    """Evaluates with a binding's numbers, or else with the defaults.

    `default` is the task that expands a constant's or a size's default, if it has one. With
    `nonzero`, a count that is 0 and could be another is taken as ASSUMED_COUNT.
    """

    def __init__(
        self,
        placement: Placement,
        default: Callable[[Key], Task[Expression | None]],
        binding: Binding | None,
        nonzero: bool,
    ) -> None:
        self._placement, self._default = placement, default
        self._binding, self._nonzero = binding, nonzero
        self._hidden: dict[Key, Real | None] = {}
        self.read: dict[Key, Real | None] = {}  # the numbers that the counts depend on
        self.found: list[int] = []  # the counts, which decide what the expansion is
        self.skips = False  # whether a count is 0 that could be another

    def whole(self, term: Expression, what: str, most: int, span: Span) -> Task[int]:
        """The value of an expanded term, which is written at `span`."""
        value = yield self._evaluate(term)
        names = [t.text for t in terms(term) if t.form in ("name", "given")]
        if value is None and names and not self._binding:
            value = ASSUMED_COUNT
        if value is None or not (0 <= value <= most and value == int(value)):
            shown = "undefined" if value is None else f"{float(value):.12g}"
            advice = f"it must be a whole number from 0 to {most:,}"
            labels = [(term.span, "")] * (term.span != span)
            raise fault(f"{what} is {shown}", span, advice, *labels)
        if value == 0 and names and what.startswith("the count"):
            self.skips = True
            value = ASSUMED_COUNT if self._nonzero else 0
        self.found.append(int(value))
        return int(value)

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
            return NUMBERS[name]
        key = (kind or ("size" if name in placement.spaces else "const"), name)
        table = self._hidden if is_hidden(name) else self.read
        if key in table:
            return table[key]
        table[key] = None  # A default that depends on itself is a fault for the resolver.
        if self._binding and not is_hidden(name):
            table[key] = bound(self._binding, key)
            if table[key] is None:
                advice = "pass hidden_size" if name == "H" else f'pass sizes={{"{name}": ...}}'
                raise fault(f"the size of {name} is not given", term.span, advice)
        elif name not in placement.from_arguments:
            default = yield self._default(key)
            table[key] = (yield self._evaluate(default)) if default else _LONE_LAYER.get(name)
        return table[key]
