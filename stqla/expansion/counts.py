"""Works out the numbers that expansion needs: the count of an `iterate`, and a computed delay."""

from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from stqla.diagnostics import Label, Span, fault
from stqla.expansion.instances import Placement
from stqla.ir.binding import Binding, how_to_size, show
from stqla.ir.calls import BUILT_INS, FUNCTIONS, NUMBERS, OPERATORS
from stqla.ir.numbers import Real, calculate, exact
from stqla.ir.scope import GIVEN_CONSTS
from stqla.ir.sizes import Key
from stqla.syntax.limits import MAX_DELAY, MAX_ITERATIONS
from stqla.syntax.tree import Expression, is_hidden, terms
from stqla.tasks import Task

# For a count with no default. It is the least at which a function meets its own result.
ASSUMED_COUNT = 2
_LONE_LAYER = Binding({}, {"layer": Fraction(0), "layers": Fraction(1)})


def is_arithmetic(term: Expression) -> bool:
    """Whether an operation gives a real number for real numbers."""
    if term.form == "call":
        name = term.text
        return name in FUNCTIONS and name != "outer" and "number" in BUILT_INS[name].places
    return term.form == "keyword" or (term.form == "operator" and term.text != "@")


class Choice(NamedTuple):
    """Which numbers an expansion is for: a layer's `binding`, or else the defaults."""

    binding: Binding | None = None
    # The defaults that are known only once spaces are inferred, such as the size of a port.
    inferred: Binding = _LONE_LAYER
    # Whether to use ASSUMED_COUNT for a count that is 0 here, but depends on a size or a constant.
    nonzero: bool = False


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
        self.read: dict[Key, Real | None] = {}  # the sizes and constants that the counts depend on
        self.found: list[int] = []  # the counts and delays, which decide what the expansion is
        self.skips = False  # whether some count is 0 that other numbers could change

    def check(self, count: Expression, what: str, label: Label) -> None:
        """Raises unless an expanded term is made of numbers, constants and sizes."""
        kinds = self._placement.kinds
        for term in terms(count):
            name = term.text
            if term.form == "name" and name not in kinds:
                if name not in (*NUMBERS, *GIVEN_CONSTS):
                    raise fault(f"`{name}` is not declared", term.span, "", label)
            elif not (
                term.form in ("number", "given")
                or is_arithmetic(term)
                or (term.form == "name" and kinds[name] in ("const", "size"))
            ):
                raise fault(f"{what} is made of numbers, constants and sizes", term.span, "", label)

    def rounds(self, term: Expression, span: Span, *labels: Label) -> Task[int]:
        """The count of an `iterate`, from its expanded term. `span` is where it is written."""
        count = yield self._whole(term, "the count of `iterate`", MAX_ITERATIONS, span, *labels)
        if count == 0 and _has_names(term):
            self.skips = True
            return ASSUMED_COUNT if self._choice.nonzero else 0
        return count

    def delay(self, term: Expression, span: Span) -> Task[int]:
        self.check(term, "a delay", (span, "in this delay"))
        return self._whole(term, "this delay", MAX_DELAY, span)

    def _whole(
        self, term: Expression, what: str, most: int, span: Span, *labels: Label
    ) -> Task[int]:
        value = yield self._evaluate(term)
        if value is None and _has_names(term) and not self._choice.binding:
            value = ASSUMED_COUNT
        if value is None or not (0 <= value <= most and value == int(value)):
            message = f"{what} is {'undefined' if value is None else show(value)}"
            advice = f"it must be a whole number from 0 to {most:,}"
            raise fault(message, span, advice, *labels, (term.span, ""), *self._declarations(term))
        self.found.append(int(value))
        return int(value)

    def _declarations(self, term: Expression) -> list[Label]:
        names = {each.text for each in terms(term) if each.form == "name"}
        return [
            (statement.span, "declared here")
            for statement, _ in self._placement.placed
            if statement.kind in ("const", "size") and statement.name in names
        ]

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
        op = FUNCTIONS[term.text].name if term.form == "call" else OPERATORS[term.text, len(args)]
        try:
            return calculate(op, *args)
        except (ArithmeticError, ValueError, TypeError):
            return None

    def _look_up(self, term: Expression) -> Task[Real | None]:
        name, placement = term.text, self._placement
        kind = placement.kinds.get(name) if term.form == "name" else None
        if not kind and name in NUMBERS:
            return exact(NUMBERS[name])
        is_space = name in placement.spaces and name not in GIVEN_CONSTS
        key = (kind or ("size" if is_space else "const"), name)
        # No caller can set a hidden constant. A size is always the binding's, even `u._N`.
        follows_default = key[0] == "const" and is_hidden(name)
        table = self._hidden if follows_default else self.read
        if key in table:
            return table[key]
        table[key] = None  # This stops a default that depends on itself. The resolver reports it.
        binding, inferred, _ = self._choice
        if binding and not follows_default:
            table[key] = binding.get(key)
            if table[key] is None:
                raise fault(f"the size of {name} is not given", term.span, how_to_size(name))
        elif name not in placement.from_arguments and (default := (yield self._default(key))):
            table[key] = yield self._evaluate(default)
        else:
            table[key] = inferred.get(key)
        return table[key]


def _has_names(term: Expression) -> bool:
    return any(each.form in ("name", "given") for each in terms(term))
